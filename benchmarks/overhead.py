"""Measures what `trainmedic run` adds to a job: python benchmarks/overhead.py. Needs torch."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

RUN = [sys.executable, "-m", "trainmedic", "run", "--quiet", "--"]
REPEATS = 15
# The fastest of many short stretches, which a busy machine disturbs least.
STEPS = """
import timeit, torch
weight = torch.ones(1, requires_grad=True)
optimizer = torch.optim.SGD([weight])
def step():
    weight.sum().backward()
    optimizer.step()
print(min(timeit.repeat(step, number=200, repeat=100)) / 200)
"""
# What its parent, the supervisor, uses while a job of eight processes prints ten lines a second.
WATCHING = """
import os, subprocess, time, psutil
workers = [subprocess.Popen(["sleep", "12"]) for _ in range(7)]
parent, used = psutil.Process(os.getppid()), []
for step in range(120):
    os.write(2, b"step %d loss 0.5\\n" % step)
    used.append((time.monotonic(), sum(parent.cpu_times()[:2])))
    time.sleep(0.1)
(began, before), (ended, after) = used[20], used[-1]
print((after - before) / (ended - began), parent.memory_info().rss)
"""


def numbers(command: list[str]) -> list[float]:
    return list(map(float, subprocess.check_output(command, stderr=subprocess.DEVNULL).split()))


def duration(command: list[str]) -> float:
    began = time.perf_counter()
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - began


def delay(prefix: list[str]) -> float:
    began = time.time()
    return numbers([*prefix, "date", "+%s.%N"])[0] - began


def main() -> None:
    one_second = ["sh", "-c", "echo step 1 loss 0.5; sleep 1"]
    start = "import time; print(time.process_time())"
    added = {
        "before the job starts": delay,
        "a job that ends at once": lambda prefix: duration([*prefix, "true"]),
        "a job of one second": lambda prefix: duration([*prefix, *one_second]),
        "each Python's start": lambda prefix: numbers([*prefix, sys.executable, "-c", start])[0],
    }
    for name, measure in added.items():
        extra = statistics.median(measure(RUN) - measure([]) for _ in range(REPEATS))
        print(f"{name:26} +{1e3 * extra:.1f} ms")

    job = [sys.executable, "-c", STEPS]
    pairs = [(numbers(job)[0], numbers([*RUN, *job])[0]) for _ in range(3)]
    bare, watched = map(min, zip(*pairs, strict=True))
    print(f"{'each step':26} +{1e6 * (watched - bare):.1f} µs, on {1e6 * bare:.0f} µs")

    share, resident = numbers([*RUN, sys.executable, "-c", WATCHING])
    print(f"{'the supervisor':26} {share:.1%} of a core, {resident / 2**20:.0f} MiB")

    flood = "yes 'step 1 loss 0.5' | head -c 500000000; date +%s.%N >&2"
    began = time.time()
    done = subprocess.run(
        [*RUN, "sh", "-c", flood], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, check=True
    )
    written = float(done.stderr)
    print(
        f"{'a flood of output':26} {500 / (written - began):.0f} MB/s, "
        f"and the report {time.time() - written:.1f} s later"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(XDG_STATE_HOME=scratch, PYTHONPYCACHEPREFIX=scratch, OMP_NUM_THREADS="1")
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
        main()
