import gzip
import json
import random
import subprocess
import sys

import pytest

import trainmedic

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.\n"
PEER = "RuntimeError: Connection closed by peer [10.0.0.2]:4000\n"
STEPS = "step 1 loss 3.0\nstep 2 loss 2.9\nstep 3 loss 2.8\n"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_folder_of_rank_logs(tmp_path):
    write(
        tmp_path,
        {
            "rank0.log": STEPS + PEER,
            "rank1.log": OOM,
            "rank2.log": "",
            "train.py": "raise KeyError",
        },
    )
    (tmp_path / "model.out").write_bytes(bytes(range(256)) * 9)
    report = trainmedic.explain(tmp_path)
    assert (report.cause, report.ranks) == ("gpu-oom", [1])


def test_one_ranks_file_ends_early(tmp_path):
    write(
        tmp_path,
        {f"rank{rank}.log": "building\n" + "wrapping in DDP\n" * (rank != 5) for rank in range(8)},
    )
    report = trainmedic.explain(tmp_path)
    assert (report.cause, report.ranks) == ("hang", [5])


def test_a_lora_rank_is_no_process(tmp_path):
    write(tmp_path, {"lora_rank64/train.log": OOM})
    assert trainmedic.explain(tmp_path).ranks == []


def test_order_of_files_does_not_matter(tmp_path):
    stop = (
        "slurmstepd: error: *** JOB 5 ON n1 CANCELLED AT 2026-03-01T10:00:00 DUE TO TIME LIMIT "
        "***\n"
    )
    write(tmp_path, {"a.err": stop, "a.out": STEPS + "step 4 loss nan\nstep 5 loss nan\n"})
    for names in (["a.err", "a.out"], ["a.out", "a.err"]):
        assert trainmedic.explain(*(tmp_path / name for name in names)).cause == "nonfinite-loss"


def test_trainers_table_in_a_notebook(explain):
    rows = "".join(
        f"<tr><td>{step}</td><td>{loss}</td></tr>" for step, loss in enumerate([2.5, "nan", "nan"])
    )
    table = {
        "text/plain": ["<HTML object>"],
        "text/html": [f"<tr><th>Step</th><th>Training Loss</th></tr>{rows}"],
    }
    notebook = {"cells": [{"cell_type": "code", "outputs": [{"data": table}]}]}
    assert explain(json.dumps(notebook), "a.ipynb").cause == "nonfinite-loss"


def test_last_of_torchruns_attempts(tmp_path):
    write(tmp_path, {"attempt_9/0/stderr.log": OOM, "attempt_10/0/stdout.log": STEPS})
    assert trainmedic.explain(tmp_path).healthy


def test_first_rank_to_fail_by_the_clock(tmp_path):
    def failure(clock, error):
        return (
            f'2026-03-01 {clock} failed\nTraceback (most recent call last):\n  File "a.py", line '
            f"1, in <module>\n{error}\n"
        )

    write(
        tmp_path,
        {
            "rank0.log": failure("10:05:00", "KeyError: 1"),
            "rank1.log": failure("10:00:00", "ValueError: first"),
        },
    )
    assert trainmedic.explain(tmp_path).ranks == [1]


def test_output_and_error_are_one_job(tmp_path):
    write(tmp_path, {"job.out": STEPS, "job.err": OOM, "empty.err": ""})
    for names in (["job.out", "job.err", "empty.err"], ["empty.err", "job.err", "job.out"]):
        report = trainmedic.explain(*(tmp_path / name for name in names))
        assert (report.cause, report.phase) == ("gpu-oom", "train")


def test_a_resume_in_one_file_and_its_steps_in_another(tmp_path):
    write(tmp_path, {"job.err": "Resuming from step 1\nTraining finished\n", "job.out": STEPS})
    assert trainmedic.explain(tmp_path).healthy


def test_only_empty_sources(tmp_path):
    write(tmp_path, {"a.log": "", "b.log": "\n"})
    with pytest.raises(trainmedic.TrainmedicError, match="empty"):
        trainmedic.explain(tmp_path / "a.log", tmp_path / "b.log")


def test_notebook(explain):
    traceback = [
        "\x1b[0;31m-------\x1b[0m",
        "\x1b[0;31mKeyError\x1b[0m      Traceback (most recent call last)",
        "Cell \x1b[0;32mIn[2], line 2\x1b[0m\n      1 x = 1\n\x1b[0;32m----> 2\x1b[0m "
        "row['label']\n",
        "\x1b[0;31mKeyError\x1b[0m: 'label'",
    ]
    cells = [
        {"cell_type": "markdown", "source": [OOM]},
        {
            "cell_type": "code",
            "execution_count": 2,
            "outputs": [{"output_type": "error", "traceback": traceback}],
        },
        {
            "cell_type": "code",
            "execution_count": 1,
            "outputs": [{"output_type": "stream", "text": [STEPS]}],
        },
    ]
    report = explain(json.dumps({"cells": cells}), "train.ipynb")
    assert report.cause == "user-exception"
    assert "In[2]:2: row['label']" in str(report)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_standard_input(pack, cli):
    result = cli("explain", "-", "--json", "-", input=pack(OOM.encode()))
    assert (result.returncode, json.loads(result.stdout)["cause"]) == (1, "gpu-oom")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b" \r\n\n", "is empty"),
        (random.Random(0).randbytes(5000), "is binary"),
        (bytes(3 << 20), "zeros"),
        (b"\x1f\x8b" + b"not gzip at all", "cannot read"),
        (gzip.compress(OOM.encode())[:-12], "ended before"),
        (b'{"cells": [{"cell_type": ', "not a readable notebook"),
        (b'{"cells": [{"cell_type": "code"}]}', "no saved output"),
        (None, "No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_source(content, message, cli, tmp_path):
    if content is not None:
        (tmp_path / "log").write_bytes(content)
    result = cli("explain", "log")
    assert (result.returncode, result.stdout) == (2, b"")
    assert message in result.stderr.decode()
    assert result.stderr.count(b"\n") == 1


def test_unreadable_source(cli):
    # Nobody can read this, root included.
    result = cli("explain", "/proc/self/mem")
    assert (result.returncode, b"cannot read" in result.stderr) == (2, True)


def test_endless_line_is_refused_in_bounded_memory():
    script = f"yes | tr -d '\\n' | (ulimit -d 150000; {sys.executable} -m trainmedic explain -)"
    result = subprocess.run(["bash", "-c", script], capture_output=True, timeout=60)
    assert (result.returncode, b"a line of more than" in result.stderr) == (2, True)


def test_error_inside_a_very_long_line(explain):
    assert explain("x " * 900_000 + OOM.strip() + " y" * 900_000).cause == "gpu-oom"
