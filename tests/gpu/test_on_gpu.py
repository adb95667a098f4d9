"""What only a real NVIDIA GPU can show. `scripts/test-gpu` runs these."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

JOB = [sys.executable, Path(__file__).parents[1] / "jobs" / "on_gpu.py"]
MIB = 2**20


@pytest.fixture(scope="module", autouse=True)
def _needs_a_gpu():
    check = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    if subprocess.run([sys.executable, "-c", check], capture_output=True).returncode:
        pytest.skip("needs an NVIDIA GPU")


def output(command, **options):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=300, **options).stdout


@pytest.fixture
def watch(tmp_path):
    def watch(name):
        """The job's output, its report, and the latest event of each kind."""
        run = [sys.executable, "-m", "trainmedic", "run", "--run-dir=run", "--json=report.json"]
        printed = output([*run, "--", *JOB, name], cwd=tmp_path)
        lines = (tmp_path / "run/events.jsonl").read_text().splitlines()[1:]
        latest = {event["type"]: event for event in map(json.loads, lines)}
        return printed, json.loads((tmp_path / "report.json").read_text()), latest

    return watch


@pytest.mark.parametrize("name", ["healthy", "graph"])
def test_the_weights_are_the_same(watch, name):
    printed, report, _ = watch(name)
    assert printed == output([*JOB, name], check=True)
    assert report["cause"] == "healthy"


def test_memory_and_the_scale_are_measured(watch):
    _, report, latest = watch("healthy")
    memory = report["memory"]
    assert 16 * MIB <= memory["gpu_allocated"] <= memory["gpu_reserved"] < memory["gpu_total"]
    assert latest["StepsCounted"]["gpu_allocated"] >= 12 * MIB
    assert latest["StepsCounted"]["loss_scale"] > 1


def test_the_probe_never_waits_for_the_gpu(watch):
    assert float(watch("busy")[0]) < 2


@pytest.mark.parametrize(
    ("name", "cause"),
    [("nan", "nonfinite-loss"), ("collapse", "loss-scale-collapse"), ("skip", "livelock")],
)
def test_a_silent_fault_is_found(watch, name, cause):
    assert watch(name)[1]["cause"] == cause


def test_running_out_of_memory_says_what_held_it(watch):
    _, report, latest = watch("oom")
    held = latest["GpuMemoryHeld"]
    assert (held["weights"], held["gradients"]) == (4 * MIB, 4 * MIB)
    assert held["optimizer"] == pytest.approx(8 * MIB, rel=0.01)
    assert held["activations"] > 800 * MIB
    assert report["cause"] == "gpu-oom"
    assert "optimizer state 8 MiB" in str(report["evidence"])
