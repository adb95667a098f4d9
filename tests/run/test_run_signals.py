"""The job gets each signal exactly once."""

import os
import signal

import psutil
import pytest
from harness import JOBS, PYTHON, call, events, python, report, run, until, watched

NAMES = ["SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGWINCH", "SIGRTMIN"]
SIGNALLED = [PYTHON, JOBS / "signalled.py", *NAMES]


def settle(process):
    """trainmedic takes signals in turn, so once this one is through, the earlier ones are."""
    process.send_signal(signal.SIGRTMIN)
    assert process.stdout.readline() == b"SIGRTMIN\n"


@pytest.mark.parametrize("sends", [[os.kill], [os.killpg], [os.killpg, os.kill, os.killpg]])
def test_each_signal_arrives_once(start, sends):
    process = start(watched(SIGNALLED))
    process.stdout.readline()
    for name in NAMES[:-1]:
        for send in sends:
            send(process.pid, signal.Signals[name])
            assert process.stdout.readline().decode() == f"{name}\n"
            settle(process)
    process.send_signal(signal.SIGRTMAX)
    assert process.communicate()[0] == b""
    assert process.returncode == 0


def test_a_job_in_a_group_of_its_own_still_gets_the_groups_signal(start):
    process = start(watched(["setsid", *SIGNALLED]))
    process.stdout.readline()
    os.killpg(process.pid, signal.SIGTERM)
    process.send_signal(signal.SIGRTMAX)
    assert process.communicate()[0] == b"SIGTERM\n"


def test_a_signal_that_the_job_sent_to_its_group_does_not_hide_the_next(start):
    prefix = ["sh", "-c", 'trap : USR1; kill -USR1 0; exec "$@"', "job"]
    process = start(watched([*prefix, *SIGNALLED]))
    process.stdout.readline()
    settle(process)
    process.send_signal(signal.SIGUSR1)
    process.send_signal(signal.SIGRTMAX)
    assert process.communicate()[0] == b"SIGUSR1\n"


def test_blocked_and_ignored_signals_are_inherited():
    job = ["grep", "^Sig[BI]", "/proc/self/status"]

    def masks(output):
        # glibc keeps signals 32 and 33 to itself.
        return [int(word, 16) & ~(3 << 31) for word in output.split()[1::2]]

    def prepare():
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
        signal.signal(signal.SIGINT, signal.SIG_IGN)

    bare = call(["nohup", *job], preexec_fn=prepare)
    assert masks(run(job, inside=["nohup"], preexec_fn=prepare).stdout) == masks(bare.stdout)


def test_a_hangup_under_nohup_is_not_blamed_for_a_later_failure(start):
    job = python(
        "import signal as s; s.pthread_sigmask(s.SIG_BLOCK, {s.SIGRTMAX})\n"
        "print(); s.sigwait({s.SIGRTMAX}); {}['key']"
    )
    process = start(["nohup", *watched(job)])
    process.stdout.readline()
    os.killpg(process.pid, signal.SIGHUP)
    process.send_signal(signal.SIGRTMAX)
    assert process.wait() == 1
    assert report()["cause"] == "user-exception"


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_that_ends_the_job_is_the_verdict(start, send):
    process = start(watched(python("print(); input()")))
    process.stdout.readline()
    send(process.pid, signal.SIGTERM)
    assert process.wait() == 143
    assert (report()["cause"], report()["confidence"]) == ("external-signal", "certain")
    assert f"SIGTERM from pid {os.getpid()}" in str(report()["evidence"])


def test_a_sigkill_with_memory_to_spare_is_from_outside(start):
    process = start(watched(SIGNALLED))
    job = psutil.Process(int(process.stdout.readline().split()[1]))
    until(lambda: events("MemorySampled"))
    job.kill()
    assert process.wait() == 137
    assert report()["cause"] == "external-signal"


def test_a_sigkill_near_the_limit_with_no_counter_is_likely_for_memory(start, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "200")
    process = start(
        watched(python("import os; held = b'x' * (190 << 20); input(); os.kill(os.getpid(), 9)"))
    )
    until(lambda: any(sample["held"] > 190 << 20 for sample in events("MemorySampled")))
    process.communicate(b"\n")
    assert (report()["cause"], report()["confidence"]) == ("host-oom", "likely")
