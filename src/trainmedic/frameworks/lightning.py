"""PyTorch Lightning. Source: trainer/connectors, loops/fit_loop.py, strategies/launchers."""

from ..events import (
    Fact,
    JobStopped,
    Launched,
    PhaseBegan,
    ProcessEnded,
    RanksHeard,
    Resumed,
    TrainingFinished,
)
from .base import PATH, Framework, Line

FRAMEWORK = Framework(
    "lightning",
    marks=[
        r"(?:pytorch_lightning|lightning[/\\.]pytorch)",
        r"GPU available: \w+.{0,12}, used: ",
        r"\bv_num=",
        "`Trainer.fit`",
        r"GLOBAL_RANK: \d+, MEMBER",
    ],
    lines=[
        Line(r"GPU available: \w+.{0,12}, used: ", Launched, sign="repeat"),
        Line(
            r"GLOBAL_RANK: (?P<rank>\d{1,6}), MEMBER: \d+/(?P<expected>\d{1,6})",
            RanksHeard,
            heard=0,
            waiting=True,
        ),
        Line(
            r"processes registered\. Starting (?:ddp )?with (?P<heard>\d{1,6}) processes",
            RanksHeard,
        ),
        Line(r"LOCAL_RANK: \d+ - CUDA_VISIBLE_DEVICES", RanksHeard, heard=0),
        Line(r"^(?P<value>[\d.]{1,9} [KMB]) +Total params", Fact, name="parameters"),
        # trainer.test() prints this too, so only the next one is a resume.
        Line(
            rf"Restoring states from the checkpoint (?:path|file) at (?P<path>{PATH})",
            PhaseBegan,
            phase="load",
        ),
        Line("Restoring states from the checkpoint", None),
        Line(
            r"Restored all states from the checkpoint (?:file )?at "
            r"(?P<path>\S{0,400}?(?:epoch=(?P<epoch>\d{1,9}))?(?:-step=(?P<step>\d{1,12}))?"
            r"(?:\.ckpt)?)$",
            Resumed,
        ),
        Line(
            r"`Trainer\.fit` stopped: `max_steps=(?P<value>\d{1,12})` reached",
            Fact,
            name="budget_steps",
        ),
        Line(
            r"`Trainer\.fit` stopped: `max_epochs=(?P<value>\d{1,9})` reached",
            Fact,
            name="budget_epochs",
        ),
        Line(r"`Trainer\.fit` stopped: |Signaling Trainer to stop", TrainingFinished),
        Line(r"Handling auto-requeue signal|handling SIGUSR1", JobStopped, reason="time-limit"),
        Line(
            r"Child process with PID (?P<pid>\d{1,9}) terminated with code (?P<status>-?\d{1,3})\b",
            ProcessEnded,
            first=True,
        ),
    ],
    options={
        "accumulation": "Trainer(accumulate_grad_batches={})",
        "shard": 'Trainer(strategy="fsdp")',
        "low_memory_load": 'FSDPStrategy(state_dict_type="sharded")',
        "bf16": 'Trainer(precision="bf16-mixed")',
        "clip": "Trainer(gradient_clip_val={})",
        "steps": "Trainer(max_steps={})",
        "epochs": "Trainer(max_epochs={})",
        "resume": 'trainer.fit(ckpt_path="{}")',
        "weights_only": 'load_from_checkpoint("{}")',
        "keep": "ModelCheckpoint(save_top_k={})",
        "save_interval": "ModelCheckpoint(every_n_train_steps={})",
        "timeout": "DDPStrategy(timeout=timedelta(seconds={}))",
        "find_unused": 'Trainer(strategy="ddp_find_unused_parameters_true")',
        "processes": "Trainer(devices={})",
    },
    layer=5,
    packages=["lightning", "pytorch_lightning", "lightning_fabric"],
)
