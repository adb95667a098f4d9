"""How often each tool names the labelled cause. Each folder holds logs and a labels.jsonl."""

import argparse
import json
from collections import Counter
from pathlib import Path

import tools

SHARED = Path(__file__).parents[2] / "shared" / "logs"


def score(tool: tools.Tool, folder: Path) -> Counter:
    counts = Counter()
    for line in (folder / "labels.jsonl").read_text().splitlines():
        label = json.loads(line)
        causes = tool.ask(folder / label["file"]).causes
        right = causes & {label["cause"], *label["also_ok"]}
        outcome = "right" if right else "unknown" if "unknown" in causes else "wrong"
        counts.update(["logs", outcome])
        if label["cause"] == "healthy":
            counts.update(healthy=1, blamed=outcome == "wrong")
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folders", nargs="*", type=Path, default=[SHARED / "rebuilt", SHARED / "real"]
    )
    tools.add_options(parser)
    options = parser.parse_args()
    print(
        "| Logs | Tool | Right | Wrong | No cause named | Healthy logs blamed "
        "|\n|---|---|---|---|---|---|"
    )
    for folder in options.folders:
        for tool in tools.chosen(options):
            n = score(tool, folder)
            print(
                f"| {folder.name} ({n['logs']}) | {tool.name} | {n['right']} | {n['wrong']} "
                f"| {n['unknown']} | {n['blamed']} of {n['healthy']} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
