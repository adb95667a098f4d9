"""Time and memory of each tool's whole command, side by side, and of trainmedic's library call."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import big_logs
import tools
from accuracy import SHARED

# In a process of its own: a child's peak memory starts from that of the process that forked it.
LIBRARY = """
import sys, time, statistics, trainmedic
def timed(log):
    start = time.perf_counter(); trainmedic.explain(log); return time.perf_counter() - start
print(statistics.median(map(timed, sys.argv[1:])))
"""


def small_logs(chosen: list[tools.Tool]) -> None:
    print("| Logs | " + " | ".join(tool.name for tool in chosen) + " | `trainmedic.explain()` |")
    print("|---" * (len(chosen) + 2) + "|")
    for folder in filter(Path.is_dir, (SHARED / "rebuilt", SHARED / "real")):
        logs = sorted(folder.glob("*.log"))
        times = zip(*([tool.ask(log).seconds for tool in chosen] for log in logs), strict=True)
        cells = [f"{statistics.median(row) * 1e3:.0f} / {max(row) * 1e3:.0f}" for row in times]
        call = float(subprocess.check_output([sys.executable, "-c", LIBRARY, *logs]))
        print(
            f"| {folder.name}, median / slowest ms | {' | '.join(cells)} | {call * 1e3:.1f} |",
            flush=True,
        )


def large_logs(chosen: list[tools.Tool], megabytes: int, causes: list[str]) -> None:
    print(f"\n| {megabytes} MB log | Cause | " + " | ".join(tool.name for tool in chosen) + " |")
    print("|---" * (len(chosen) + 2) + "|")
    with tempfile.TemporaryDirectory() as scratch:
        log = Path(scratch, "train.log")
        for style in big_logs.STYLES:
            for cause in causes:
                line = big_logs.write(log, style, cause, megabytes * 10**6)
                answers = [tool.ask(log) for tool in chosen]
                report = json.loads(answers[0].output)
                assert report["cause"] == cause, report
                assert line in [evidence["line"] for evidence in report["evidence"]], report
                cells = [
                    f"{megabytes / one.seconds:.1f} MB/s, {one.peak_bytes >> 20} MiB"
                    for one in answers
                ]
                print(f"| {style} | {cause} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    tools.add_options(parser)
    chosen = tools.chosen(parser.parse_args())
    small_logs(chosen)
    large_logs(chosen, 30, ["gpu-oom"])  # the peers would take minutes over more
    large_logs(chosen[:1], 500, ["gpu-oom", "nonfinite-loss"])


if __name__ == "__main__":
    main()
