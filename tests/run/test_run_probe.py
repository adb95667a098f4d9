"""The probe changes nothing in the job's interpreter, and says when it is not there."""

import os
import re
import shutil
from pathlib import Path

import pytest
from harness import JOBS, PYTHON, call, events, python, report, run, until, watched

WITH_SITE = ["sh", "-c", 'PYTHONPATH=${PYTHONPATH:+$PYTHONPATH:}site exec "$@"', "wrapper"]


def other_pythons():
    found = [*map(shutil.which, (f"python3.{minor}" for minor in range(6, 16)))]
    found += Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv")).glob(
        "versions/*/bin/python"
    )
    # pyenv's shims stand for versions that are listed in their own right.
    return sorted(str(path) for path in found if path and "shims" not in str(path))


def test_tracebacks_and_warnings_are_the_same():
    job = [PYTHON, JOBS / "mistakes.py"]
    bare, result = call(job), run(job, "--quiet")
    address = re.compile(rb"0x[0-9a-f]+")
    assert address.sub(b"", result.stderr).decode() == address.sub(b"", bare.stderr).decode()
    assert b"UserWarning" in bare.stderr


def test_weights_and_compiled_graphs_are_the_same():
    job = [PYTHON, JOBS / "compiled.py"]
    result = run(job)
    assert result.stdout.decode() == call(job).stdout.decode()
    assert not events("StepsCounted")[-1].get("skipped")


def test_a_resume_into_a_compiled_step_is_healthy():
    assert run([PYTHON, JOBS / "compiled.py", "resume"]).report["cause"] == "healthy"
    assert events("Resumed")


@pytest.mark.parametrize("interpreter", [PYTHON, *other_pythons()])
def test_every_python_runs_as_before_with_its_own_sitecustomize(interpreter):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("print('mine')")
    code = (
        "import sys, sitecustomize; print(sys.version_info >= (3, 8))\n"
        "print((sys.path, sitecustomize.__file__.rstrip('c'), sys.excepthook)); {}['key']"
    )
    job = [*WITH_SITE, interpreter, "-c", code]
    bare, result = call(job), run(job, "--quiet")
    assert (result.status, result.stdout, result.stderr) == (1, bare.stdout, bare.stderr)
    assert result.report["cause"] == "user-exception"
    assert bool(events("ProbeAttached")) == bare.stdout.startswith(b"mine\nTrue")


def test_a_broken_sitecustomize_fails_as_before():
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("import missing")
    job = [*WITH_SITE, *python("")]
    assert run(job, "--quiet").stderr == call(job).stderr != b""


@pytest.mark.parametrize(
    "code",
    [
        "raise KeyboardInterrupt",
        "def recur(): recur()\nrecur()",
        r"raise ValueError('\0\x1b \" \\ \udcff \u20ac\n' * 999)",
    ],
    ids=["interrupt", "recursion", "odd-message"],
)
def test_an_uncaught_exception_is_reported_and_ends_the_job_as_before(code):
    bare, result = call(python(code)), run(python(code), "--quiet")
    assert result.stderr == bare.stderr
    assert result.status == (bare.returncode if bare.returncode > 0 else 128 - bare.returncode)
    assert [event["source"] for event in events("ErrorRaised")].count("probe") == 1


@pytest.mark.parametrize(
    "prefix",
    [[PYTHON, "-I"], ["env", "PYTHONPATH=.", PYTHON], ["env", "-i", PYTHON]],
    ids=["isolated", "reset", "emptied"],
)
def test_a_lost_probe_is_reported_and_the_verdict_holds(prefix):
    result = run([*prefix, "-c", "import no_such_package"])
    assert result.verdict == ("missing-dependency", "certain")
    assert "The probe did not reach the job" in result.report["warnings"][0]


@pytest.mark.parametrize("job", [python("", "-I"), ["ls", JOBS / "train.py"]], ids=["python", "ls"])
def test_a_plain_command_is_healthy_with_no_warning(job):
    result = run(job, "--strict")
    assert (result.status, result.verdict) == (0, ("healthy", "certain"))
    assert not result.report["warnings"]


def test_an_exception_that_was_printed_and_survived_is_no_failure():
    job = python("import traceback\ntry: 1 / 0\nexcept Exception: traceback.print_exc()")
    assert run(job).report["cause"] == "healthy"


def test_an_exception_that_was_printed_and_survived_does_not_hide_the_last(start):
    code = "import traceback\ntry: open('optional')\nexcept OSError: traceback.print_exc()\n"
    process = start(watched(python(code + "input(); 1 / 0")))
    until(lambda: events("ErrorRaised"))
    process.communicate(b"\n")
    assert "ZeroDivisionError" in report()["summary"]
