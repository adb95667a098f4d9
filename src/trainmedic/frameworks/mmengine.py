"""MMEngine and mmcv, under the OpenMMLab projects. Source: mmengine/runner."""

from ..events import Launched, Resumed
from .base import Framework, Line

FRAMEWORK = Framework(
    "mmengine",
    marks=[r" - mm(?:engine|det|seg|cls|pose) - ", r"[/\\]mmengine[/\\]"],
    lines=[
        Line(r"^System environment:$| - INFO - Environment info:", Launched),
        Line(r"resumed epoch:? (?P<epoch>\d{1,9}), iter:? (?P<step>\d{1,12})", Resumed),
    ],
    options={
        "batch": "--cfg-options train_dataloader.batch_size={}",
        "accumulation": "--cfg-options optim_wrapper.accumulative_counts={}",
        "workers": "--cfg-options train_dataloader.num_workers={}",
        "learning_rate": "--cfg-options optim_wrapper.optimizer.lr={}",
        "steps": "--cfg-options train_cfg.max_iters={}",
        "epochs": "--cfg-options train_cfg.max_epochs={}",
        "resume": "--resume {}",
        "weights_only": "--cfg-options load_from={}",
        "keep": "--cfg-options default_hooks.checkpoint.max_keep_ckpts={}",
        "timeout": "--cfg-options env_cfg.dist_cfg.timeout={}",
        "find_unused": "--cfg-options find_unused_parameters=True",
    },
    layer=5,
    packages=["mmengine", "mmcv"],
)
