"""What is known of a job's set-up, and how to say "change this" in the job's own terms."""

import re
import shlex
from collections.abc import Mapping

from ..events import Fact, FactName, OptionSet
from ..frameworks import FRAMEWORKS, Framework, Knob, knob_of
from ..report import Fix
from ..units import parse_count

Changes = Mapping[Knob, object]
_OFF = ("false", "none", "null", "0", "no", "[]", "''", '""')
# From this layer up, a framework owns the script's command line.
_OWNS_COMMAND = 5


class Settings:
    """The first value in a run counts. A later run starts with the values of the one before."""

    def __init__(self, inherited: "Settings | None" = None) -> None:
        self.command: list[str] = inherited.command if inherited else []
        self.frameworks: set[str] = set(inherited.frameworks) if inherited else set()
        self.facts: dict[FactName, Fact] = dict(inherited.facts) if inherited else {}
        self.options: dict[Knob, OptionSet] = dict(inherited.options) if inherited else {}
        self._own: set[str] = set()

    def add_fact(self, fact: Fact) -> None:
        if fact.name == "framework":
            self.frameworks.add(fact.value)
        elif fact.name not in self._own or (
            # A model's parts are often counted before the whole.
            fact.name == "parameters"
            and (parse_count(fact.value) or 0) > (self.count(fact.name) or 0)
        ):
            self._own.add(fact.name)
            self.facts[fact.name] = fact

    def add_option(self, option: OptionSet) -> None:
        knob = knob_of(option.name)
        if knob and (knob not in self._own or (_is_on(option) and not self.on(knob))):
            self._own.add(knob)
            self.options[knob] = option

    def set_command(self, command: list[str]) -> None:
        self.command = command
        for word, following in zip(command, [*command[1:], "-"], strict=True):
            name, equals, value = word.partition("=")
            if word.startswith("--") or equals:
                value = value if equals or following.startswith("-") else following
                self.add_option(
                    OptionSet(name=name, value=value, source="command", text=f"{name} {value}")
                )

    def absorb(self, other: "Settings") -> None:
        self.command = self.command or other.command
        self.frameworks = self.frameworks | other.frameworks
        self.facts = other.facts | self.facts
        self.options = other.options | self.options

    def count(self, name: FactName) -> int | None:
        return parse_count(self.facts[name].value) if name in self.facts else None

    def number(self, knob: Knob) -> int | None:
        return parse_count(self.options[knob].value) if knob in self.options else None

    def on(self, knob: Knob) -> bool:
        return knob in self.options and _is_on(self.options[knob])

    def value(self, knob: Knob) -> str:
        return self.options[knob].value if knob in self.options else ""

    @property
    def world_size(self) -> int | None:
        return self.count("world_size") or self.number("processes")

    @property
    def parameters(self) -> int | None:
        """As the job counted them, or else as the model's name implies."""
        name = self.facts["model_name"].value if "model_name" in self.facts else self.value("model")
        named = re.search(r"(?i)(?<![a-z\d.])(\d{1,4}(?:\.\d+)?b)\b", name)
        return self.count("parameters") or (parse_count(named[1]) if named else None)

    def spell(self, knob: Knob, value: object = "") -> str | None:
        """How this job sets `knob`: by its own flag, its framework's, or a config key."""
        seen = self.options.get(knob)
        # A switch has no value to give, so a flag that takes one is spelled the framework's way.
        is_switch = value == "" and seen and seen.value.lower() not in ("", *_OFF)
        if seen and seen.name.startswith("--") and not is_switch:
            return f"{seen.name} {value}".strip()
        if framework := self._framework_with(knob):
            return framework.options[knob].format(value).strip()
        return f"{seen.name}={True if value == '' else value}" if seen else None

    def fix(self, text: str, changes: Changes) -> Fix:
        """`text`, then the options that do it, and the whole command where that can be written."""
        spelled = [self.spell(knob, value) for knob, value in changes.items()]
        if not (spelled and all(spelled)):
            return Fix(f"{text}.")
        return Fix(f"{text}: {' and '.join(filter(None, spelled))}.", self._rewritten(changes))

    def _framework_with(self, knob: Knob) -> Framework | None:
        in_use = (framework for name, framework in FRAMEWORKS.items() if name in self.frameworks)
        return next((framework for framework in in_use if knob in framework.options), None)

    def _rewritten(self, changes: Changes) -> str | None:
        words = list(self.command)
        for knob, value in changes.items():
            seen, framework = self.options.get(knob), self._framework_with(knob)
            names = [word.partition("=")[0] for word in words]
            if seen and seen.name in names and seen.value:
                if value == "" and _is_on(seen):
                    return None
                at = names.index(seen.name)
                if "=" in words[at]:
                    words[at] = f"{seen.name}={True if value == '' else value}"
                else:
                    words[at + 1] = str(True if value == "" else value)
            elif framework and _takes_flag(framework, knob, names):
                words += framework.options[knob].format(value).split()
            else:
                return None
        line = shlex.join(words)
        return line if line.isprintable() else None


def _is_on(option: OptionSet) -> bool:
    return option.value.lower() not in _OFF


def _takes_flag(framework: Framework, knob: Knob, names: list[str]) -> bool:
    """Whether the command shows that it accepts this framework's flags."""
    flags = {template.split()[0] for template in framework.options.values()}
    return (
        framework.layer >= _OWNS_COMMAND
        and bool(re.fullmatch(r"--\S+(?: \S+)?", framework.options[knob]))
        and any(name in flags for name in names if name.startswith("--"))
    )
