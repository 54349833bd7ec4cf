"""Tells how a live run ended, and gives the exit code."""

from __future__ import annotations

import datetime as dt
import shlex
import sys
import warnings
from collections.abc import Callable

import msgspec

from runback.cli import gaps, options
from runback.cli.hints import hint, with_flags
from runback.cli.terminal import Terminal, text, word
from runback.cli.verdicts import EXIT_CODES, explain
from runback.core.errors import Diverged
from runback.core.policy import rules
from runback.core.records import Run, Step
from runback.core.replay import outcomes
from runback.query import formatting
from runback.query.description import summarise
from runback.query.summaries import gaps_in_words

WAITING = 75
_GAPS_SHOWN = 5


def report(carry_out: Callable[[], Run], as_json: bool) -> int:
    notes, began = Terminal(stderr=True), dt.datetime.now(dt.UTC)
    try:
        with warnings.catch_warnings(record=True) as cautions:
            run = carry_out()
    except Diverged as stop:
        return _diverged(notes, stop, as_json)
    recording = run._recording
    commands = outcomes.next_commands(recording, run.status)
    was_over = run.ended is not None and run.ended < began
    if as_json:
        options.print_json({**summarise(run), "outcome": recording.outcome, "next": commands})
    elif was_over:
        sys.stdout.write(recording.outcome.get("stdout", ""))
    gaps.say_if_nothing_was_recorded(notes, len(run.steps), run.gaps)
    done = "Found" if was_over else "Resumed" if recording.timeline.lives else "Recorded"
    steps = f", {formatting.count(len(run.steps), 'step')}"
    notes.line(text(f"{done} run ", "dim"), text(run.id, "bold"), ": ", word(run.status), steps)
    if recording.launch.function and run.status in ("ok", "failed"):
        notes.line(f"It {formatting.outcome(recording.outcome)}")
    for caution in cautions:
        notes.line(text(with_flags(caution.message), "yellow"))
    for gap in gaps_in_words(run.gaps)[:_GAPS_SHOWN]:
        notes.line(text("Not captured: ", "yellow"), with_flags(gap))
    gaps.suggest_steps(notes, run.gaps)
    for rule in dict.fromkeys(recording.noted(rules.UNMATCHED)):
        notes.line(
            text(rules.unmatched_rule(rule, is_proxied=recording.launch.is_proxied), "yellow")
        )
    for wait in outcomes.waits_of(recording):
        notes.line(text("Waiting for a person: ", "yellow"), f"{wait}.")
    notes.line(hint(f"See it with: runback show {shlex.quote(run.id)}"))
    _advise(notes, commands)
    if run.status in ("waiting", "paused"):
        return WAITING
    code = run.outcome.get("exit_code")
    return int(run.status != "ok" if code is None else code)


def _diverged(notes: Terminal, stop: Diverged, as_json: bool) -> int:
    verdict = "drift" if stop.mismatch else "unverifiable"
    if as_json:
        mismatch = msgspec.to_builtins(stop.mismatch)
        options.print_json({"verdict": verdict, "first_mismatch": mismatch, "reason": stop.message})
    notes.line(with_flags(stop.message))
    explain(notes, stop.mismatch, ())
    notes.line(hint(stop.hint))
    return EXIT_CODES[verdict]


def ruled(step: Step, how: str, as_json: bool) -> None:
    journal, notes = options.journal(), Terminal(stderr=True)
    if as_json:
        options.print_json(journal.describe(step.run, step.number))
    notes.line(f"Step {step.number} ({step.name}) of run {step.run} is {how}.")
    run = journal.show(step.run)
    _advise(notes, outcomes.next_commands(run._recording, run.status))


def _advise(notes: Terminal, commands: list[str]) -> None:
    for index, command in enumerate(commands):
        notes.line(hint(f"{'        or' if index else 'Go on with'}: {command}"))
