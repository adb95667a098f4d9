import json
from html.parser import HTMLParser

import pytest

FAILED = "ValueError: <script>alert(1)</script> \x1b]0;title\x07\u009b2J\n"


def test_exit_status_and_json_contract(cli, tmp_path):
    (tmp_path / "bad.log").write_text(FAILED)
    (tmp_path / "good.log").write_text("step 1 loss 3.0\n")
    assert cli("explain", "good.log").returncode == 0
    result = cli("explain", "bad.log", "--json", "report.json")
    assert (result.returncode, result.stdout.startswith(b"user-exception (likely): ")) == (1, True)
    report = json.loads((tmp_path / "report.json").read_text())
    assert report.keys() >= {
        "cause",
        "confidence",
        "phase",
        "ranks",
        "summary",
        "retryable",
        "warnings",
    }
    assert report["schema"] == 1
    assert report["evidence"][0].keys() == {"source", "line", "text"}
    assert report["fixes"][0].keys() == {"text", "command", "verified"}
    assert report["memory"].keys() == {
        "gpu_allocated",
        "gpu_reserved",
        "gpu_total",
        "host",
        "phases",
    }


def test_log_text_stays_text(explain):
    report, tags = explain(FAILED), []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.append(tag)
    parser.feed(report.to_html())
    assert "table" in tags
    assert "script" not in tags
    assert all(character.isprintable() for character in str(report).replace("\n", ""))


@pytest.mark.parametrize("option", ["--json", "--html"])
def test_report_never_replaces_its_source(option, cli, tmp_path):
    (tmp_path / "train.log").write_text(FAILED)
    for source in ("train.log", "."):
        assert cli("explain", source, option, "./train.log").returncode == 2
        assert (tmp_path / "train.log").read_text() == FAILED


def test_report_folder_must_exist(cli, tmp_path):
    (tmp_path / "train.log").write_text(FAILED)
    result = cli("explain", "train.log", "--json", "nowhere/report.json")
    assert (result.returncode, b"no such folder" in result.stderr) == (2, True)


def test_a_terminal_that_has_only_ascii(cli, tmp_path):
    (tmp_path / "train.log").write_text("ValueError: naïve ██\n")
    result = cli("explain", "train.log", env={"PYTHONIOENCODING": "ascii"})
    assert (result.returncode, b"na?ve" in result.stdout) == (1, True)
