import subprocess
import sys

import pytest

import trainmedic


@pytest.fixture
def explain(tmp_path, monkeypatch):
    """The report on some text or bytes, saved as train.log."""
    monkeypatch.chdir(tmp_path)

    def explain(content, name="train.log"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return trainmedic.explain(name)

    return explain


@pytest.fixture
def cli(tmp_path):
    def cli(*arguments, **options):
        command = [sys.executable, "-m", "trainmedic", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, cwd=tmp_path, timeout=60, **options)

    return cli
