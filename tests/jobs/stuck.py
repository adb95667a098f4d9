"""Trains in short steps until one rank gets stuck, or is only slow, in the way that it is told."""

import ctypes
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time

import torch
import torch.distributed as dist

WAY, AT, SECONDS = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])
RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
ODD_ONE = RANK == WORLD - 1


def for_a_while():
    end = time.monotonic() + SECONDS
    while time.monotonic() < end:
        yield


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        if WAY == "worker" and ODD_ONE and index == AT:
            begin()
            time.sleep(SECONDS)  # worker
        return torch.ones(4)


class SlowToSave:
    def __reduce__(self):
        time.sleep(SECONDS)
        return int, ()


def begin():
    with open("began", "w") as file:
        file.write(str(time.time()))


def hang():
    if WAY == "sleep":
        time.sleep(SECONDS)  # sleep
    if WAY == "spin":
        turns = 0
        while turns >= 0: turns += 1  # spin  # fmt: skip  # noqa: E701
    if WAY == "poll":
        while not os.path.exists("never"):
            time.sleep(0.1)  # poll
    if WAY == "gil":
        re.match(r"(a+)+$", "a" * 64 + "b")  # gil
    if WAY == "gil-asleep":
        ctypes.PyDLL(None).sleep(int(SECONDS))  # gil-asleep
    if WAY == "stop":
        os.kill(os.getpid(), signal.SIGSTOP)  # stop
    if WAY == "lock":
        subprocess.run(
            "setsid sleep 300 >/dev/null 2>&1 &", shell=True
        )  # --stop-after must find it
        threading.Event().wait()  # lock
    if WAY == "mismatch":
        dist.barrier()  # mismatch
    if WAY == "crash":
        threading.Thread(target=time.sleep, args=[SECONDS]).start()
        raise ValueError("bad batch")  # crash


def work(model):
    if WAY == "evaluate":
        with torch.no_grad():
            for _ in for_a_while():
                model(torch.ones(4))
                time.sleep(0.2)
    if WAY == "multiply":
        matrix, end = torch.rand(300, 300), time.time() + SECONDS
        while time.time() < end:
            torch.mm(matrix, matrix)
    if WAY == "save":
        torch.save(SlowToSave(), "slow.pt")
    if WAY == "prepare":
        for _ in for_a_while():
            sorted(str(number) for number in range(1000))
    if WAY == "child":
        subprocess.run(
            [
                sys.executable,
                "-c",
                f"import time\nend = time.time() + {SECONDS}\nwhile time.time() < end: pass",
            ]
        )
    if WAY == "download":

        def download():
            with tempfile.TemporaryFile(buffering=0) as file:
                for _ in for_a_while():
                    file.write(bytes(1000))
                    time.sleep(0.3)

        thread = threading.Thread(target=download)
        thread.start()
        thread.join()
    if WAY == "debugger":
        breakpoint()


def misbehave(model):
    begin()
    hang()
    work(model)


def main():
    if WORLD > 1:
        dist.init_process_group("gloo")
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    if ODD_ONE and AT < 0:
        misbehave(model)
    wrapped = torch.nn.parallel.DistributedDataParallel(model) if WORLD > 1 else model
    loader = torch.utils.data.DataLoader(Samples(), num_workers=WAY == "worker")
    for step, batch in zip(range(int(SECONDS * 10) if WAY == "slow" else 40), loader, strict=False):
        if ODD_ONE and step == AT and WAY != "worker":
            misbehave(model)
        time.sleep(0.1 if ODD_ONE and WAY == "slow" else 0.005)
        loss = wrapped(batch).sum()
        loss.backward()  # backward
        optimizer.step()
        if WORLD > 1 and not (ODD_ONE and WAY == "skip" and step == AT):
            dist.all_reduce(torch.ones(5))
    if WORLD > 1:
        dist.barrier()
        dist.destroy_process_group()


main()
