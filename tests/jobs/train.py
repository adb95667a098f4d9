"""A small real training job, on one process or several, that can be told how to go wrong."""

import argparse
import ctypes
import os
import signal
import sys

import torch
import torch.distributed as dist


def misbehave(fault):
    if fault == "exception":
        raise ValueError("sample 17 has no label")
    if fault == "segfault":
        ctypes.string_at(0)
    if fault == "sigkill":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "exit":
        sys.exit(3)


def train(rank, args):
    if args.spawn:
        dist.init_process_group(
            "gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=args.spawn
        )
    elif "RANK" in os.environ:
        dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.Linear(args.width, 1)
    optimizer = torch.optim.Adam(
        model.parameters(), lr=0.01, **({"fused": True} if args.fused else {})
    )
    step = 0
    if args.resume:
        state = torch.load(args.resume)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        step = state["step"]
    wrapped = torch.nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    scaler = torch.amp.GradScaler("cpu") if args.scaler else None
    while step < args.steps and not args.evaluate:
        if step == args.at and rank == args.rank:
            misbehave(args.fault)
        loss = wrapped(torch.randn(8, args.width)).square().mean()
        if args.fault == "nan" and step >= args.at:
            loss = loss * float("nan")
        optimizer.zero_grad()
        if scaler:
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        else:
            loss.backward()
            optimizer.step()
        step += 1
        if rank == 0 and not args.silent:
            print(f"step {step}/{args.steps} loss {loss.item():.4f}", flush=True)
    if args.save and rank == 0:
        torch.save(
            {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step},
            args.save,
        )
    if args.restore_best:
        optimizer.load_state_dict(torch.load(args.save)["optimizer"])
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name in ("fault", "save", "resume"):
        parser.add_argument(f"--{name}")
    for name, default in {"steps": 10, "at": 5, "rank": 0, "width": 4, "spawn": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    for name in ("silent", "evaluate", "scaler", "fused", "restore-best"):
        parser.add_argument(f"--{name}", action="store_true")
    args = parser.parse_args()
    if args.spawn:
        torch.multiprocessing.spawn(train, (args,), args.spawn)
    else:
        train(int(os.environ.get("RANK", 0)), args)
