"""The public threads and logs that are kept beside the project."""

import json

import pytest
from cases import SHARED

import trainmedic

pytestmark = pytest.mark.skipif(not SHARED.is_dir(), reason="../shared is absent")

THREADS = {
    "000": ("host-oom", "load", ["--use-sharded-state", "16 ranks", "Preparing to load"], "batch"),
    "001": ("host-oom", "startup", ["nvme", "LoRA", "2.8 billion", "stage3_"], "batch"),
    "002": ("livelock", "train", ["--fp16-scale-tolerance", "105,000"], "learning rate"),
    "003": ("gpu-oom", "startup", ["vocabulary", "3.83 billion", "hang: only 7 of 8"], "batch"),
    "004": ("resume-noop", "exit", ["--epochs 161", "--epochs 14873"], "max_tokens"),
}


@pytest.mark.parametrize("number", THREADS)
def test_thread(number):
    cause, phase, present, bad_advice = THREADS[number]
    report = trainmedic.explain(*SHARED.glob(f"reports/{number}_*"))
    assert (report.cause, report.phase) == (cause, phase)
    assert [text for text in present if text not in report.to_json()] == []
    assert not any(bad_advice in fix.text for fix in report.fixes)


@pytest.mark.parametrize("folder", ["rebuilt", "real"])
def test_labelled_logs(folder):
    labels = map(json.loads, (SHARED / "logs" / folder / "labels.jsonl").read_text().splitlines())
    wrong = {}
    for label in labels:
        cause = trainmedic.explain(SHARED / "logs" / folder / label["file"]).cause
        if cause not in (label["cause"], *label["also_ok"]):
            wrong[label["file"]] = (label["cause"], cause)
    assert wrong == {}
