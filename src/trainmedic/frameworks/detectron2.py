"""Detectron2. Source: detectron2/engine."""

from ..events import Launched, Resumed
from .base import Framework, Line

FRAMEWORK = Framework(
    "detectron2",
    marks=[r" d2\.(?:engine|utils|data)\.", r"[/\\]detectron2[/\\]"],
    lines=[
        Line(r"Rank of current process: 0\. World size", Launched),
        Line(r"Starting training from iteration (?P<step>[1-9]\d{0,11})", Resumed),
    ],
    options={
        "batch": "SOLVER.IMS_PER_BATCH {}",
        "learning_rate": "SOLVER.BASE_LR {}",
        "clip": "SOLVER.CLIP_GRADIENTS.ENABLED True",
        "workers": "DATALOADER.NUM_WORKERS {}",
        "steps": "SOLVER.MAX_ITER {}",
        "resume": "--resume",
        "weights_only": "MODEL.WEIGHTS {} without --resume",
        "save_interval": "SOLVER.CHECKPOINT_PERIOD {}",
    },
    layer=5,
    packages=["detectron2", "fvcore"],
)
