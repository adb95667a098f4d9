"""A log gives the same answer however it was saved, prefixed or padded."""

import bz2
import gzip
import lzma
import random
import re

import pytest
from cases import CASES

from trainmedic.logs import BLOCK


def each_line(change):
    return lambda log: "".join(f"{change(line)}\n" for line in log.split("\n")[:-1]).encode()


def with_stray_bytes(log):
    data, rng = bytearray(log.encode()), random.Random(len(log))
    for _ in range(1 + len(data) // 200):
        at = rng.choice([at for at, byte in enumerate(data) if byte < 128])
        data[at:at] = rng.choice([b"\xff", b"\x00", b"\xc3", b"\x80\x81"])
    return bytes(data)


VARIANTS = {
    "crlf": lambda log: log.replace("\n", "\r\n").encode(),
    "no final newline": lambda log: log.rstrip("\n").encode(),
    "utf-8 with a mark": lambda log: log.encode("utf-8-sig"),
    "utf-16 from PowerShell": lambda log: log.replace("\n", "\r\n").encode("utf-16"),
    "colours": each_line(
        lambda line: "\x1b[1;31m" + line.replace(" ", "\x1b[0m \x1b[32m", 2) + "\x1b[0m"
    ),
    "srun --label": each_line(lambda line: f" 3: {line}"),
    "kubectl --prefix": each_line(lambda line: f"[pod/train-0/main] {line}"),
    "kubectl --timestamps": each_line(
        lambda line: f"[pod/t-0/c] 2026-03-01T10:00:00.123456789Z {line}"
    ),
    "torchrun --tee": each_line(lambda line: f"[default3]:{line}"),
    "stray bytes": with_stray_bytes,
    "a hole at the start": lambda log: bytes(5000) + log.encode(),
    "a hole after the first line": lambda log: log.encode().replace(
        b"\n", b"\n" + bytes(90_000), 1
    ),
    "gzip": lambda log: gzip.compress(log.encode()),
    "bzip2": lambda log: bz2.compress(log.encode()),
    "xz": lambda log: lzma.compress(log.encode()),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_same_cause(variant, explain):
    found = {str(case): explain(VARIANTS[variant](case.log)).cause for case in CASES}
    assert found == {str(case): case.cause for case in CASES}


def test_same_cause_wherever_a_block_ends(explain):
    rng = random.Random(0)
    for case in rng.sample([case for case in CASES if "thread" not in case.title], 30):
        filler = "reading one more of the input files\n"
        padding = filler * ((BLOCK - rng.randrange(len(case.log))) // len(filler))
        assert explain(padding + case.log).cause == case.cause, case


STYLES = {
    "regular": lambda step, loss, rng: f"step {step} loss {loss} lr 3e-4\n",
    "with a bar": lambda step, loss, rng: (
        f"\r 5%|█ | {step}/999999 [00:10<09:00, 2.0it/s]\r{{'loss': {loss}, 'epoch': 0.5}}\n"
    ),
    "with a metric that is NaN": lambda step, loss, rng: (
        f"step={step} auc=nan file={''.join(rng.choices('ghjklm', k=9))} loss={loss}\n"
    ),
    "no two alike": lambda step, loss, rng: (
        f"step={step} file={''.join(rng.choices('ghjklm', k=9))} loss={loss}\n"
    ),
}


def steps(style, first, count, loss=None):
    rng = random.Random(first)
    return "".join(
        STYLES[style](step, loss or f"{rng.uniform(1, 3):.3f}", rng)
        for step in range(first, first + count)
    )


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("loss", ["nan", "inf"])
def test_first_nonfinite_line_of_a_long_log(style, loss, explain):
    report = explain(steps(style, 1, 61_234) + steps(style, 61_235, 60_000, loss))
    assert report.cause == "nonfinite-loss"
    assert (
        next(
            evidence.line
            for evidence in report.evidence
            if re.search(rf"loss\W+{loss}", evidence.text)
        )
        == 61_235
    )


@pytest.mark.parametrize("style", STYLES)
def test_error_in_the_middle_of_a_long_log(style, explain):
    error = "RuntimeError: CUDA error: an illegal memory access was encountered\n"
    report = explain(steps(style, 1, 61_234) + error + "waiting for the other ranks\n" * 90_000)
    assert (report.cause, report.evidence[-1].line) == ("illegal-memory-access", 61_235)


@pytest.mark.parametrize("style", STYLES)
def test_long_healthy_log(style, explain):
    overflow = "Gradient overflow. Skipping step, loss scaler 0 reducing loss scale to 0.5\n"
    assert explain(
        "".join(steps(style, 1 + 2000 * part, 2000) + overflow for part in range(40))
    ).healthy
