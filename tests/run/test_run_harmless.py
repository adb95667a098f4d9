"""Whatever goes wrong with trainmedic, a training job runs to its end with its output intact."""

import json
from pathlib import Path

import pytest
from harness import PYTHON, TRAIN, TRAINMEDIC, call, events, python, run, until, watched

JOB = [TRAIN, "--steps=200", "--scaler", "--save=last.pt"]
RUN_JOB = "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
# Every hook ends by sending something, and all that it sends goes through these.
BREAK_THE_PROBE = """
import sys
def fail(*args, **kwargs): raise RuntimeError("a fault in the probe")
probe = sys.modules["_trainmedic_probe"]
probe.channel.encode = probe.training._counted = fail
"""


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    return call([PYTHON, *JOB], cwd=tmp_path_factory.mktemp("bare"))


def test_the_supervisor_is_killed_as_the_probe_reports(start, bare):
    process = start(watched(python(f"import torch; input()\n{RUN_JOB}", *JOB)))
    until(lambda: any(event.get("torch") for event in events("ProbeAttached")))
    process.kill()
    process.wait()
    assert process.communicate(b"\n") == (bare.stdout, bare.stderr)
    assert Path("last.pt").exists()


def test_the_records_disk_is_full(bare):
    Path("full").mkdir()
    script = 'mount -t tmpfs -o size=4k full full && head -c 4096 /dev/zero >full/fill && "$@"'
    inside = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "full"]
    if call([*inside, "true"]).returncode:
        pytest.skip("cannot make a mount namespace")
    options = ["--run-dir=full/run", "--json=report.json", "--quiet"]
    done = call([*inside, *TRAINMEDIC, "run", *options, "--", PYTHON, *JOB])
    assert (done.returncode, done.stdout, done.stderr) == (0, bare.stdout, bare.stderr)
    report = json.loads(Path("report.json").read_text())
    assert report["cause"] == "healthy"
    assert "record is incomplete: No space left" in report["warnings"][0]


def test_the_probes_hooks_raise(bare):
    result = run(python(BREAK_THE_PROBE + RUN_JOB, *JOB), "--quiet")
    assert (result.status, result.stdout, result.stderr) == (0, bare.stdout, bare.stderr)
    assert not events("StepsCounted")
