"""DeepSpeed and its launcher. Source: runtime/engine.py, fp16/loss_scaler.py, launcher/."""

from ..events import (
    CheckpointMissing,
    Fact,
    Launched,
    PhaseBegan,
    PhaseEnded,
    ProcessEnded,
    StepSkipped,
    TrainingFinished,
)
from .base import FLOAT, PATH, Framework, Line

FRAMEWORK = Framework(
    "deepspeed",
    marks=[
        r"[/\\]deepspeed[/\\]runtime",
        r"\[deepspeed\]",
        "DeepSpeed info",
        "sigkill_handler",
        "zero_optimization",
        "--deepspeed",
    ],
    lines=[
        Line(r"\] cmd = \S+ -u -m deepspeed\.launcher", Launched),
        Line(r"dist_world_size=(?P<value>\d{1,6})", Fact, name="world_size"),
        Line(r"num_elems = (?P<value>[\d.]{1,9}B)", Fact, name="parameters"),
        Line(r"partition count \[1\] and sizes\[\((?P<value>\d{1,13}),", Fact, name="parameters"),
        Line("Before initializing optimizer states", PhaseBegan, phase="startup"),
        Line(
            rf"\[Torch\] (?:Begin Load|Loading) checkpoint from (?P<path>{PATH})",
            PhaseBegan,
            phase="load",
        ),
        Line(r"\[Torch\] (?:End Load|Loaded) checkpoint from", PhaseEnded, phase="load"),
        Line(rf"Unable to find latest file at (?P<path>{PATH})", CheckpointMissing),
        Line(r"\[Torch\] Checkpoint \S+ is ready now", PhaseEnded, phase="save"),
        Line(
            rf"(?i)Skipping step\. Attempted loss scale: (?:{FLOAT}, reducing to )?"
            rf"(?P<loss_scale>{FLOAT})",
            StepSkipped,
            reason="overflow",
        ),
        Line(r"Process \d+ exits successfully", TrainingFinished),
        # The command on this line is the last one started, whichever rank failed.
        Line(r"exits with return code = (?P<status>-?\d{1,3})\b", ProcessEnded, first=True),
    ],
    options={
        "batch": '"train_micro_batch_size_per_gpu": {} in the DeepSpeed config',
        "accumulation": '"gradient_accumulation_steps": {} in the DeepSpeed config',
        "shard": '"zero_optimization": {{"stage": 3}} in the DeepSpeed config',
        "offload": '"offload_optimizer": {{"device": "cpu"}} in the DeepSpeed config',
        "bf16": '"bf16": {{"enabled": true}} in place of "fp16" in the DeepSpeed config',
        "clip": '"gradient_clipping": {} in the DeepSpeed config',
        "port": "--master_port {}",
        "processes": "--num_gpus {}",
    },
    layer=3,
    packages=["deepspeed"],
)
