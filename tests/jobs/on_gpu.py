"""Small jobs for a GPU, chosen by name. The second argument is the device."""

import sys
import time

import torch

DEVICE = sys.argv[2] if sys.argv[2:] else "cuda"
torch.manual_seed(0)
model = torch.nn.Linear(1024, 1024, bias=False, device=DEVICE)
batch = torch.randn(8, 1024, device=DEVICE)
optimizer = torch.optim.Adam(model.parameters(), fused=True, capturable=DEVICE == "cuda")


def train(steps, scaler=None, loss_factor=1.0, gradient_factor=1.0, pause=0.0):
    scaler = scaler or torch.amp.GradScaler(DEVICE, enabled=False)
    for _ in range(steps):
        optimizer.zero_grad()
        scaler.scale(model(batch).square().mean() * loss_factor).backward()
        model.weight.grad.mul_(gradient_factor)
        scaler.step(optimizer)
        scaler.update()
        time.sleep(pause)


def healthy():
    scaler = torch.amp.GradScaler(DEVICE)
    train(100, scaler, pause=0.05)
    print(model.weight.double().sum().item().hex())


def nan():
    train(5)
    train(60, loss_factor=torch.nan, pause=0.05)


def collapse():
    train(80, torch.amp.GradScaler(DEVICE), gradient_factor=torch.inf, pause=0.05)


def skip():
    for step in range(140):
        model.zero_grad()
        model(batch).sum().backward()
        if step < 5:
            optimizer.step()
        time.sleep(0.05)


def busy():
    """Prints how long steps take while seconds of work are queued ahead of them."""
    train(10, pause=0.05)
    torch.cuda._sleep(10**10)
    began = time.monotonic()
    train(10, pause=0.05)
    print(time.monotonic() - began)


def graph():
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        train(3)
    torch.cuda.current_stream().wait_stream(side)
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        train(3, pause=0.6)  # long enough for every part of the probe to have its turn
    captured.replay()
    print(model.weight.double().sum().item().hex())


def oom():
    torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.mem_get_info()[1])
    train(3)
    values = torch.randn(4096, 1024, device=DEVICE)
    while True:
        values = model(values)


globals()[sys.argv[1]]()
