"""transformer-lm, whose `gpt-2` command counts its progress in tokens."""

from ..events import Fact
from .base import INT, Framework, Line

FRAMEWORK = Framework(
    "transformer-lm",
    marks=["Resuming from seen_tokens"],
    lines=[Line(rf"Train dataset has (?P<value>{INT}) tokens", Fact, name="dataset_tokens")],
    options={
        "batch": "--batch-size {}",
        "accumulation": "--g-accum-gradients {}",
        "activation_checkpointing": "--gradient-checkpointing",
        "epochs": "--epochs {}",
    },
    layer=5,
)
