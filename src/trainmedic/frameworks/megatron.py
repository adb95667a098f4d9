"""Megatron-LM and its forks. Source: megatron/training/{training,checkpointing}.py."""

from ..events import (
    CheckpointMissing,
    Launched,
    PhaseBegan,
    PhaseEnded,
    Resumed,
    StepSkipped,
    TrainingFinished,
)
from .base import FLOAT, PATH, Framework, Line

FRAMEWORK = Framework(
    "megatron",
    marks=[
        r"[/\\]megatron[/\\]",
        "elapsed time per iteration",
        r"using world size: \d+, data-parallel",
    ],
    lines=[
        Line(r"using world size: \d+, data-parallel", Launched),
        Line(
            rf"successfully loaded checkpoint from (?P<path>{PATH}).{{0,60}} at iteration +"
            r"(?P<step>\d{1,12})",
            Resumed,
        ),
        Line(rf"could not find the metadata file (?P<path>{PATH})", CheckpointMissing),
        Line(r"\[before the start of training step\]", PhaseBegan, phase="train"),
        # An interval in which every step was skipped has no loss to print.
        Line(
            rf"^(?!.*lm.loss).*loss scale: (?P<loss_scale>{FLOAT}) \|.{{0,200}}number of skipped"
            r" iterations: +[1-9]",
            StepSkipped,
            reason="overflow",
        ),
        Line(
            r"successfully saved checkpoint (?:at|from) iteration +(?P<step>\d{1,12})",
            PhaseEnded,
            phase="save",
        ),
        Line(
            r"\[after training is done\]|\[exiting program (?:at iteration|after [\d.]+ minutes)",
            TrainingFinished,
        ),
    ],
    options={
        "batch": "--micro-batch-size {}",
        "activation_checkpointing": "--recompute-activations",
        "shard": "--use-distributed-optimizer",
        "offload": "--optimizer-cpu-offload",
        "low_memory_load": "--ckpt-format torch_dist",
        "bf16": "--bf16",
        "learning_rate": "--lr {}",
        "clip": "--clip-grad {}",
        "workers": "--num-workers {}",
        "steps": "--train-iters {}",
        "resume": "--load {}",
        "weights_only": "--finetune",
        "save_interval": "--save-interval {}",
        "timeout": "a larger --distributed-timeout-minutes",
    },
    layer=6,
    packages=["megatron"],
)
