"""A resume that went wrong without an error: it trained nothing, or it started again from zero."""

import re

from ...events import CheckpointMissing, Event, Resumed, StepFinished
from ...frameworks import Knob
from ...report import Fix
from ..cause import Advice, Cause, Finding, Sign, Weight
from ..run import Run
from ..wording import counted

_EVALUATING = (
    r"(?:^|[/\\_.-])(?:eval|evaluate|evaluation|test|validate|predict|infer|inference|generate"
    r"|sample|export|convert)(?:$|[_.-])"
)
_MORE_EPOCHS = 10


def _budget(run: Run) -> tuple[int, int, Knob] | None:
    """What the checkpoint has done, what the job allows, and in which unit, once that is spent."""
    assert run.resumed
    resumed, settings = run.resumed.event, run.settings
    steps = settings.count("budget_steps") or settings.number("steps")
    epochs = settings.count("budget_epochs") or settings.number("epochs")
    if steps and resumed.step and resumed.step >= steps:
        set_in_epochs = epochs and not settings.on("steps") and "trainer" in settings.frameworks
        return (
            (epochs, epochs, "epochs")
            if epochs and set_in_epochs and settings.on("epochs")
            else (resumed.step, steps, "steps")
        )
    if done := _epochs_done_by_tokens(run):
        bar = next((bar for label, bar in run.progress.bars.items() if "epoch" in label), None)
        # tqdm drops its total once the count is past it.
        if epochs := epochs or ((bar.total or bar.step) if bar else None):
            return (done, epochs, "epochs") if done >= epochs else None
    # Some store the last epoch done, counted from 0, and some the next, counted from 1. So only a
    # job that also says that it has finished gets the benefit of the doubt.
    if epochs and resumed.epoch and resumed.epoch >= epochs + (-1 if run.finished else 1):
        return resumed.epoch, epochs, "epochs"
    return None


def _epochs_done_by_tokens(run: Run) -> int | None:
    assert run.resumed
    tokens, settings = run.resumed.event.tokens, run.settings
    if not tokens:
        return None
    # A bar that starts where the checkpoint left off gives the epoch's exact size.
    for bar in run.progress.bars.values():
        if bar.total and bar.step == tokens % bar.total != 0:
            return tokens // bar.total
    size = settings.count("dataset_tokens")
    if not size:
        return None
    step = (
        (settings.number("batch") or 1)
        * (settings.number("sequence_length") or 1)
        * (settings.number("accumulation") or 1)
    )
    return tokens // max(1, size // step * step)


def _only_evaluates(run: Run) -> bool:
    settings = run.settings
    scripts = [word for word in settings.command[1:] if word.endswith(".py")][:1]
    bare_words = [word for word in settings.command[1:] if re.fullmatch(r"(?:\w+=)?[a-z]+", word)]
    named = any(
        re.search(_EVALUATING, re.split(r"[/=]", word)[-1]) and "train" not in word
        for word in scripts + bare_words
    )
    return named or (settings.on("evaluate") and not settings.on("train"))


def _detect_noop(run: Run) -> Finding | None:
    if (
        not (run.resumed and run.resumed.event.stated)
        or run.running
        or run.failed
        or _only_evaluates(run)
    ):
        return None
    spent, resumed = _budget(run), run.resumed.event
    counts = [seen.event for seen in run.counts.values()]
    # Trainer and fairseq take one stray step before they notice.
    stray = 1 if spent else 0
    if any(
        count.steps + count.skipped > stray or (count.backwards and not spent) for count in counts
    ):
        return None
    watched = resumed.pid is not None and run.end is not None and run.end.status == 0
    last = run.progress.last_counted
    went_further = last and (
        None in (last.step, resumed.step) or (last.step or 0) > (resumed.step or 0) + stray
    )
    if went_further and not (watched or spent):
        return None
    ended = (
        watched or run.finished or (run.end and run.end.status == 0 and not run.probed and spent)
    )
    if not spent and not (ended and (watched or not run.advances)):
        return None
    if spent and not watched and run.progress.advances > 3:
        return None
    finding = Finding(
        RESUME_NOOP,
        resumed,
        run.resumed.order,
        likely=not (spent and ended) and not watched,
        phase="exit",
    )
    budget = run.settings.facts.get("budget_steps") or run.settings.facts.get("dataset_tokens")
    finding.before = [budget] if budget and spent else []
    ending: list[Event | None] = [run.finished, *run.progress.bars.values()]
    finding.after = [*filter(None, ending)][:2]
    if watched:
        steps = max((count.steps for count in counts), default=0)
        finding.after.append(
            Event(
                source="probe",
                text=f"{counted(steps, 'optimizer step')} after that, then the command returned 0",
            )
        )
    return finding


def _advise_on_noop(finding: Finding, run: Run) -> Advice:
    settings, spent = run.settings, _budget(run) if run.resumed else None
    advice = Advice("the job resumed with its budget already spent, so it trained nothing.")
    advice.explanation = "The budget counts from the very start of training, not from the resume."
    if spent:
        done, allowed, unit = spent
        advice.explanation = (
            f"The checkpoint has done {done:,} {unit}, and the budget counts from the very start "
            "of "
            f"training, not from the resume."
        )
        more = allowed if unit == "steps" else min(allowed, _MORE_EPOCHS)
        partial = isinstance(finding.event, Resumed) and bool(finding.event.tokens)
        advice.fixes.append(
            settings.fix(
                f"Raise the budget past that; for {more:,} more {unit}",
                {unit: max(done, allowed) + more + partial},
            )
        )
        if partial:
            advice.explanation += (
                " Progress is kept in tokens, so on a smaller dataset it counts as more epochs; a "
                "bar only shows where that count starts."
            )
            if settings.on("token_batch"):
                advice.no_help.append(
                    f"{settings.options['token_batch'].name}: it can only shorten a run."
                )
    else:
        advice.fixes.append(_raise_unknown_budget(run))
    weights = settings.spell("weights_only", "CHECKPOINT")
    advice.fixes.append(
        Fix(
            "To start a new schedule from these weights, load them without the "
            f"counters{f': {weights}' if weights else ''}."
        )
    )
    return advice


def _raise_unknown_budget(run: Run) -> Fix:
    settings, step = run.settings, run.resumed.event.step if run.resumed else None
    for knob in ("steps", "epochs"):
        if allowed := settings.number(knob):
            return settings.fix(
                "Raise the budget, for instance to twice what it is", {knob: 2 * allowed}
            )
    flag = settings.spell("steps", "N") or settings.spell("epochs", "N")
    return Fix(
        "Raise the number of steps or "
        f"epochs{f' past step {step:,}' if step else ''}{f': {flag}' if flag else ''}."
    )


def _starts_over(resumed: Resumed, first: StepFinished, last: StepFinished) -> bool:
    if first.epoch is not None and first.epoch > 1:
        return False
    if resumed.epoch is not None and resumed.epoch > 2 and first.epoch is not None:
        return True
    if not resumed.step or first.step is None or last.step is None or first.bar is not None:
        return False
    # A count within the epoch, or of the steps that remain, starts from zero in a sound resume.
    within_epoch = (
        first.epoch is not None
        and (resumed.epoch is not None or first.epoch == 1)
        and first.total is not None
    )
    return first.step < resumed.step / 4 and not within_epoch


def _detect_restart(run: Run) -> Finding | None:
    first = run.progress.first_counted or run.progress.first
    after: list[Event] = [first.event] if first else []
    if run.resumed and first and run.progress.last:
        resumed = run.resumed.event
        if resumed.line is not None and _starts_over(resumed, first.event, run.progress.last):
            return Finding(
                RESUME_RESTARTED,
                resumed,
                run.resumed.order,
                Weight.SYMPTOM,
                not resumed.stated,
                phase="load",
                after=after,
            )
    saved = run.history.last_save
    if run.missing and not run.failed and (saved or _asked_for(run.missing.event, run)):
        return Finding(
            RESUME_RESTARTED,
            run.missing.event,
            run.missing.order,
            Weight.SYMPTOM,
            True,
            phase="load",
            before=[saved] if saved else [],
            after=after,
        )
    stopped = run.history.interrupted_at
    if not (stopped and first and run.progress.advances > 1) or run.resumed or run.loaded:
        return None
    reached = Resumed(step=None if stopped.epoch else stopped.step, epoch=int(stopped.epoch or 0))
    if not _starts_over(reached, first.event, first.event):
        return None
    return Finding(
        RESUME_RESTARTED,
        first.event,
        first.order,
        Weight.SYMPTOM,
        True,
        phase="load",
        before=[stopped],
    )


def _asked_for(missing: CheckpointMissing, run: Run) -> bool:
    """Many jobs look for a checkpoint on their first run too, under a default name."""
    asked = run.settings.value("resume")
    explicit = "/" in asked and run.settings.options["resume"].name.startswith("--")
    path = missing.path or ""
    return explicit or bool(
        re.search(r"-shard\d|(?:step|epoch|iter|checkpoint)[-_=]?\d+", re.split(r"[/\\]", path)[-1])
    )


def _advise_on_restart(finding: Finding, run: Run) -> Advice:
    event, settings = finding.event, run.settings
    stop = Fix("Stop the job before it saves over or rotates away the older checkpoints.")
    if isinstance(event, Resumed):
        at = f"step {event.step:,}" if event.step else f"epoch {event.epoch}"
        flag = settings.spell("resume", "CHECKPOINT")
        return Advice(
            f"the job loaded a checkpoint from {at}, then counted from the start again.",
            "The weights may be restored, but the step, and with it the learning-rate schedule, "
            "is not. If you meant to fine-tune, this is as it should be.",
            [
                stop,
                Fix(
                    "Restore the step, optimizer and scheduler with the "
                    f"weights{f': {flag}' if flag else ''}."
                ),
            ],
        )
    saved = run.history.last_save
    path = event.path if isinstance(event, CheckpointMissing) else None
    advice = Advice(
        f"the job found no checkpoint{f' at {path}' if path else ''}, and started from scratch.",
        fixes=[stop],
    )
    if isinstance(event, StepFinished):
        advice.summary = "after the scheduler stopped it, the job started again from scratch."
    if path and "-shard" in path:
        advice.fixes.append(
            Fix(
                "--use-sharded-state reads only checkpoints that were saved with it: drop it to "
                "load this one."
            )
        )
    else:
        flag = settings.spell("resume", (saved and saved.path) or "CHECKPOINT")
        advice.fixes.append(
            Fix(f"Point it at the checkpoint that exists{f': {flag}' if flag else ''}.")
        )
    return advice


RESUME_NOOP = Cause(
    "resume-noop",
    _advise_on_noop,
    signs=[
        Sign(r"epochs is finished, nothing to resume|You restored a checkpoint with current_epoch=")
    ],
    detect=_detect_noop,
    phase="load",
)
RESUME_RESTARTED = Cause("resume-restarted", _advise_on_restart, detect=_detect_restart)
CAUSES = [RESUME_NOOP, RESUME_RESTARTED]
