"""Hugging Face Accelerate. Source: accelerator.py, commands/launch.py."""

from ..events import Fact, Launched, PhaseBegan, Resumed
from .base import PATH, Framework, Line

FRAMEWORK = Framework(
    "accelerate",
    marks=[
        r"[/\\]accelerate[/\\\"]",
        r"\baccelerate launch\b",
        r"\baccelerate\.(?:accelerator|checkpointing)",
    ],
    lines=[
        Line("The following values were not passed to `accelerate launch`", Launched),
        Line(r"Num processes: (?P<value>\d{1,6})", Fact, name="world_size"),
        Line(rf"Loading states from (?P<path>{PATH})", Resumed),
        Line(rf"Saving current state to (?P<path>{PATH})", PhaseBegan, phase="save"),
    ],
    options={
        "bf16": "`accelerate launch --mixed_precision bf16`",
        "shard": "`accelerate launch --use_fsdp`",
        "low_memory_load": "`accelerate launch --fsdp_cpu_ram_efficient_loading true`",
        "port": "--main_process_port {}",
        "processes": "--num_processes {}",
        "timeout": "InitProcessGroupKwargs(timeout=timedelta(seconds={}))",
        "find_unused": "DistributedDataParallelKwargs(find_unused_parameters=True)",
        "keep": "ProjectConfiguration(total_limit={})",
    },
    layer=2,
    packages=["accelerate"],
)
