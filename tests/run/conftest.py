import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import pytest
from harness import call

if sys.platform != "linux":
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """Each test has its own working, temporary and state folders."""
    monkeypatch.chdir(tmp_path)
    for variable, name in {"TMPDIR": "tmp", "XDG_STATE_HOME": "state"}.items():
        (tmp_path / name).mkdir()
        monkeypatch.setenv(variable, str(tmp_path / name))
    for variable in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(variable)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")
    return tmp_path


@pytest.fixture(scope="session")
def loopback():
    """A prefix for commands. torchrun and gloo listen on every interface, so they get only one."""
    script = 'ip link set lo up && hostname localhost && exec "$@"'
    for privilege in ([], ["--map-root-user"]):
        prefix = ["unshare", *privilege, "--net", "--uts", "sh", "-c", script, "loopback"]
        if shutil.which("unshare") and call([*prefix, "true"]).returncode == 0:
            return prefix
    pytest.skip("cannot make a network namespace")


@pytest.fixture
def start():
    """Starts a command in a process group of its own, which ends with the test."""
    started = []

    def default_signals():
        # A test runner in the background, or under nohup, has some ignored.
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
            signal.signal(number, signal.SIG_DFL)

    def start(command, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        options = {**pipes, "start_new_session": True, "preexec_fn": default_signals, **options}
        started.append(subprocess.Popen(command, **options))
        return started[-1]

    yield start
    for process in started:
        with suppress(ProcessLookupError), process:
            os.killpg(process.pid, signal.SIGKILL)
