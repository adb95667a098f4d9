"""Trains eagerly and under torch.compile, and prints the weights and all that dynamo did."""

import sys

import torch
from torch._dynamo.utils import counters


def train(part, resume=False):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    scaler = torch.amp.GradScaler("cpu", init_scale=4, enabled=part == "scaled step")
    if resume:
        optimizer.load_state_dict(optimizer.state_dict())

    def compiled(function, *parts):
        return torch.compile(function, backend="eager") if part in parts else function

    forward = compiled(model, "model")
    update = compiled(lambda: scaler.step(optimizer), "optimizer")

    def step(batch):
        optimizer.zero_grad()
        scaler.scale(forward(batch).square().mean()).backward()
        update()
        scaler.update()

    step = compiled(step, "step", "scaled step")
    for _ in range(5):
        step(torch.randn(8, 4))
    print(part, [weight.hex() for weight in model.weight[0].tolist()])
    print(dict(counters["frames"]), dict(counters["stats"]), sum(counters["graph_break"].values()))
    counters.clear()
    torch.compiler.reset()


if sys.argv[1:] == ["resume"]:
    train("step", resume=True)
else:
    for part in ("nothing", "model", "optimizer", "step", "scaled step"):
        train(part)
