"""Whatever the input, the answer is a report or a clear error."""

import json
import random
import re

import pytest
from cases import CASES
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from trainmedic import TrainmedicError
from trainmedic.diagnosis import CAUSES
from trainmedic.frameworks import LINES
from trainmedic.patterns import anchors

PATTERNS = [line.pattern for line in LINES]
PATTERNS += [sign.pattern for cause in CAUSES.values() for sign in cause.signs]
NUMBERS = ["0", "-1", "9" * 30, "9" * 5000, "1e999", "nan", "1,,2", "1.2.3", "٣", "²", ""]


def check(explain, content):
    try:
        report = explain(content)
    except TrainmedicError:
        return
    assert json.loads(report.to_json())["cause"] in CAUSES
    assert str(report).count("\n") < 80


def mutated(rng):
    lines = [line for case in rng.sample(CASES, rng.randint(1, 3)) for line in case.log.split("\n")]
    for _ in range(rng.randrange(6)):
        at, other = rng.randrange(len(lines)), rng.choice(lines)
        cut = rng.randint(0, len(lines[at]))
        lines[at] = rng.choice(
            [
                other,
                lines[at][:cut],
                lines[at][cut:],
                lines[at][:cut] + other,
                re.sub(
                    r"\d+", lambda number: rng.choice([number[0], rng.choice(NUMBERS)]), lines[at]
                ),
            ]
        )
    return rng.choice(["\n", "\n", "\r", " "]).join(lines)


@pytest.mark.parametrize("seed", range(8))
def test_mutated_logs(seed, explain):
    rng = random.Random(seed)
    for _ in range(250):
        check(explain, mutated(rng))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(content=st.binary() | st.text().map(lambda text: text.encode(errors="replace")))
def test_arbitrary_bytes(content, explain):
    check(explain, content)


def parsed_matches(pattern, rng):
    """Strings that the pattern may match, built from its syntax tree."""
    parser = getattr(re, "_parser", None) or __import__("sre_parse")

    def build(nodes):
        text = ""
        for operation, value in nodes:
            match str(operation):
                case "LITERAL":
                    text += chr(value)
                case "ANY" | "NOT_LITERAL" | "NEGATE":
                    text += "x"
                case "RANGE":
                    text += chr(value[-1])
                case "CATEGORY":
                    text += {"DIGIT": "7", "SPACE": " ", "NOT_WORD": ":"}.get(
                        str(value).removeprefix("CATEGORY_"), "x"
                    )
                case "IN":
                    text += "x" if str(value[0][0]) == "NEGATE" else build([rng.choice(value)])
                case "BRANCH":
                    text += build(rng.choice(value[1]))
                case "SUBPATTERN":
                    text += build(value[-1])
                case "MAX_REPEAT" | "MIN_REPEAT":
                    text += "".join(
                        build(value[2])
                        for _ in range(rng.randint(value[0], min(value[1], value[0] + 2)))
                    )
        return text

    tree = parser.parse(pattern)
    return [build(tree) for _ in range(40)]


def test_every_match_holds_an_anchor_and_is_handled(explain):
    rng, checked = random.Random(0), 0
    for pattern in PATTERNS:
        texts = sorted({text for text in parsed_matches(pattern, rng) if re.search(pattern, text)})
        for text in texts:
            assert any(anchor in text.lower() for anchor in anchors(pattern)), pattern
        for text in rng.sample(texts, min(3, len(texts))):
            check(explain, f"{text}\n")
            check(explain, f"RuntimeError: {text}\n")
        checked += bool(texts)
    assert checked > 0.9 * len(PATTERNS)
