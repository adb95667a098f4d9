"""torchtitan. Source: torchtitan/trainer.py, components/checkpoint.py; options as of 0.2."""

from ..events import Fact, Launched, PhaseBegan, Resumed
from .base import INT, Framework, Line

FRAMEWORK = Framework(
    "torchtitan",
    marks=[r"\[titan\] ", r"[/\\]torchtitan[/\\]"],
    lines=[
        Line(r"\[titan\] .{0,60} Starting job: ", Launched),
        Line(rf"size: (?P<value>{INT}) total parameters", Fact, name="parameters"),
        Line(r"Training starts at step 1\b", PhaseBegan, phase="train"),
        Line(r"Training starts at step (?!1\b)(?P<step>\d{1,12})", Resumed),
    ],
    options={
        "batch": "--training.local_batch_size {}",
        "eval_batch": "--validation.local_batch_size {}",
        "activation_checkpointing": "--activation_checkpoint.mode full",
        "shard": "--parallelism.data_parallel_shard_degree -1",
        "offload": "--training.enable_cpu_offload",
        "learning_rate": "--optimizer.lr {}",
        "clip": "--training.max_norm {}",
        "steps": "--training.steps {}",
        "weights_only": "--checkpoint.initial_load_path {}",
        "keep": "--checkpoint.keep_latest_k {}",
        "save_interval": "--checkpoint.interval {}",
        "timeout": "--comm.train_timeout_seconds {}",
    },
    layer=6,
    packages=["torchtitan"],
)
