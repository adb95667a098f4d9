"""Prints the traceback or warning of a mistake near each place where the probe hooks torch."""

import sys
import traceback
from pathlib import Path

import torch

weight = torch.ones(2, requires_grad=True)
optimizer = torch.optim.Adam([weight])
Path("torn.pt").write_bytes(b"PK\x03\x04 torn")
torch.save(torch.nn.Linear(1, 1), "module.pt")


class Failing(torch.autograd.Function):
    forward = staticmethod(lambda context, value: value.clone())
    backward = staticmethod(lambda context, gradient: 1 / 0)


mistakes = [
    lambda: torch.load("missing.pt"),
    lambda: torch.load("torn.pt"),
    lambda: torch.load("module.pt"),
    lambda: torch.save(weight, "missing/folder.pt"),
    lambda: torch.save(lambda: 0, "function.pt"),
    lambda: torch.nn.Linear(1, 1).load_state_dict({}),
    lambda: optimizer.load_state_dict({"state": {}, "param_groups": []}),
    lambda: weight.backward(),
    lambda: Failing.apply(weight).sum().backward(),
    lambda: weight.sum().backward(create_graph=True),
    lambda: torch.optim.lr_scheduler.StepLR(optimizer, 1).step(),
    lambda: optimizer.step(lambda: 1 / 0),
]
if sys.version_info >= (3, 11):  # these fail inside the very functions that are hooked
    mistakes += [lambda: weight.backward(1), lambda: torch.amp.GradScaler("cpu").update()]
for mistake in mistakes:
    try:
        mistake()
    except Exception:
        traceback.print_exc()
torch.load("torn.pt")
