"""Reports how a recorded or resumed run ended, and chooses the exit code."""

from __future__ import annotations

import datetime as dt
import shlex
import sys
import warnings
from collections.abc import Callable

import msgspec

from runback.cli import gaps, options
from runback.cli.hints import HOW_TO_SETTLE, hint, with_flags
from runback.cli.terminal import Terminal, text, word
from runback.cli.verdicts import EXIT_CODES, explain
from runback.core.errors import Diverged
from runback.core.records import Run, Step
from runback.core.replay.outcomes import FAILED_AGAIN
from runback.query import formatting, status, threads
from runback.query.description import summarise
from runback.query.summaries import gaps_in_words

WAITING = 75
_GAPS_SHOWN = 5


def report(execute: Callable[[], Run], as_json: bool) -> int:
    """Calls `execute`, which records or resumes a run, and reports how the run ended."""
    notes = Terminal(stderr=True)
    began = dt.datetime.now(dt.UTC)
    try:
        with warnings.catch_warnings(record=True) as cautions:
            run = execute()
    except Diverged as stop:
        return _report_divergence(notes, stop, as_json)
    outcome = status.stored_outcome(run)
    commands = status.next_commands(run)
    had_ended = run.ended is not None and run.ended < began
    if as_json:
        options.print_json({**summarise(run), "outcome": outcome, "next": commands})
    elif had_ended:
        sys.stdout.write(outcome.get("stdout", ""))

    gaps.say_if_nothing_was_recorded(notes, len(run.steps), run.gaps)
    title = text(f"{_verb(run, had_ended)} run ", "dim")
    steps = formatting.count(len(run.steps), "step")
    notes.line(title, text(run.id, "bold"), ": ", word(run.status), f", {steps}")
    if status.is_function_call(run) and run.status in ("ok", "asked", "failed"):
        notes.line(f"The agent {formatting.outcome(outcome)}")
    warned = [str(caution.message) for caution in cautions]
    denial = status.uncaught_denial(run)
    if denial and denial not in warned:
        warned.append(denial)
    for warning in warned:
        notes.line(text(with_flags(warning), "yellow"))
    for gap in gaps_in_words(run.gaps)[:_GAPS_SHOWN]:
        notes.line(text("Not captured: ", "yellow"), with_flags(gap))
    gaps.explain_databases(notes, run.gaps)
    gaps.suggest_steps(notes, run.gaps)
    for warning in status.unmatched_rules(run):
        notes.line(text(with_flags(warning), "yellow"))
    for wait in status.waits_of(run):
        notes.line(text("Waiting for a person: ", "yellow"), f"{wait}.")
    for question in threads.questions_of(run):
        notes.line(text("Interrupted for a person: ", "yellow"), question)
    if any(wait.needs == "settle" for wait in status.waits_of(run)):
        notes.line(HOW_TO_SETTLE)
    quoted = shlex.quote(run.id)
    notes.line(hint(f"See it with: runback show {quoted}"))
    if denial:
        notes.line(hint(f"Once the agent catches it: runback resume {quoted}"))
    elif FAILED_AGAIN in warned:
        _suggest(notes, [f"runback rollback {quoted}"])
        notes.line(hint(f"Or, once you have fixed the agent's code: runback resume {quoted}"))
    else:
        _suggest(notes, commands)
    return _exit_code(run)


def _verb(run: Run, had_ended: bool) -> str:
    if had_ended:
        return "Found"
    return "Resumed" if status.resume_count(run) else "Recorded"


def _exit_code(run: Run) -> int:
    if run.status in ("waiting", "paused"):
        return WAITING
    code = run.outcome.get("exit_code")
    if code is not None:
        return int(code)
    return 0 if run.status in ("ok", "asked") else 1


def report_decision(step: Step, decision: str, as_json: bool) -> None:
    """Confirms what a person has decided about a step, and says how to continue the run."""
    journal = options.journal()
    notes = Terminal(stderr=True)
    if as_json:
        options.print_json(journal.describe(step.run, step.number))
    notes.line(f"Step {step.number} ({step.name}) of run {step.run} is {decision}.")
    _suggest(notes, status.next_commands(journal.show(step.run)))


def _suggest(notes: Terminal, commands: list[str]) -> None:
    label = "Continue with"
    for command in commands:
        notes.line(hint(f"{label}: {command}"))
        label = "or".rjust(len(label))


def _report_divergence(notes: Terminal, stop: Diverged, as_json: bool) -> int:
    verdict = "drift" if stop.mismatch else "unverifiable"
    if as_json:
        mismatch = msgspec.to_builtins(stop.mismatch)
        options.print_json({"verdict": verdict, "first_mismatch": mismatch, "reason": stop.message})
    notes.line(with_flags(stop.message))
    explain(notes, stop.mismatch, ())
    notes.line(hint(stop.hint))
    return EXIT_CODES[verdict]
