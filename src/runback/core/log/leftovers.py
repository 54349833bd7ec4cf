"""What a rollback or an attempt could not undo, and what a person has decided about it.

A leftover is an effect that was rolled back past but not undone, or a restore that could not put
back every file. It stays in the inbox until it is undone, is settled as not done, or a person
decides to keep it. A person's decision is recorded as an `undo` step that is off the run's path.
"""

from __future__ import annotations

import shlex
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from runback.core.log import ledger
from runback.core.log.diagnostics import Wait
from runback.core.log.entries import StepRecord
from runback.core.log.recording import Recording
from runback.core.log.rollbacks import Rollback, UndoResult

REPORTS = "rollbacks"
"""The topic of the notes that hold the report of each finished rollback."""


def has_unknown_outcome(step: StepRecord) -> bool:
    """Whether the effect raised or has no outcome, and no person has said that it took place."""
    return step.status != "ok" and step.facts.get("settled") != "person"


def failed_restores(recording: Recording) -> list[StepRecord]:
    """Returns the restores that skipped files, unless they were closed or repeated since."""
    undone = ledger.undone_by(recording.every_step)
    failed: dict[int, StepRecord] = {}
    for step in recording.every_step:
        if step.kind == "undo" and "before" in step.facts:
            position = step.facts["before"]
            failed = {earlier: each for earlier, each in failed.items() if earlier < position}
            if step.status == "error":
                failed[position] = step
    return [step for step in failed.values() if step.number not in undone]


def leftovers(recording: Recording) -> list[Wait]:
    """Returns the open leftovers. Each needs `settle` if its outcome is unknown, or else `undo`."""
    timeline = recording.timeline
    if recording.pruning or recording.is_foreign or timeline.is_rolling_back:
        return []
    restores = failed_restores(recording)
    # A restore stands for all the effects that it was to undo.
    in_restores = {number for step in restores for number in step.undoes}
    effects = [step for step in ledger.outstanding(timeline) if step.number not in in_restores]
    results = _latest_undo_results(recording) if effects else {}
    waits = [
        _wait_for(step, results.get(step.number))
        for step in effects
        if recording.has_performed(step)
    ]
    if recording.parent is None:
        for step in restores:
            waits.append(Wait(step.number, step.name, "undo", _files_left_by(recording, step)))
    closed = _closing_steps(recording)
    return [wait for wait in waits if wait.step not in closed]


def commands_for(recording: Recording, wait: Wait) -> list[str]:
    """Returns the commands with which a person can close this leftover."""
    if wait.needs == "settle":
        return wait.commands(recording.id)
    run = shlex.quote(recording.id)
    rollback = recording.timeline.rollback
    commands = []
    if rollback and wait.step >= rollback.at:
        step = recording.timeline.steps[wait.step]
        if step.kind == "undo" or "undo" in step.facts or recording.settings.tool(step.name).undo:
            commands.append(f"runback rollback {run}")
    for flag in ("--undone", "--keep"):
        commands.append(f"runback settle {run} {wait.step} {flag} --by NAME")
    return commands


def covered_by(recording: Recording, step: StepRecord) -> tuple[int, ...]:
    """Returns the steps that count as undone once this leftover is undone."""
    if step.kind == "undo":
        return step.number, *step.undoes
    result = _latest_undo_results(recording).get(step.number)
    return result.covers if result and result.covers else (step.number,)


def latest_report(recording: Recording) -> Rollback | None:
    """Returns the last finished rollback's report, with what people have decided since."""
    reports = reports_of(recording)
    if not reports:
        return None
    report = reports[-1]
    closings = _closing_steps(recording)
    undone = ledger.undone_by(recording.every_step)

    def updated(result: UndoResult) -> UndoResult:
        step = recording.step(result.step)
        if result.status == "undone" or step is None:
            return result
        if not ledger.may_have_acted(step):
            return replace(result, status="undone", reason="it had not taken place")
        undo = recording.step(undone.get(result.step))
        if undo and "closed_by" in undo.facts:
            person = undo.facts["closed_by"]
            return replace(result, status="undone", reason=f"by hand, says {person}")
        if closing := closings.get(result.step):
            person = closing.facts.get("closed_by")
            return replace(result, reason=f"{result.reason}; {person} keeps it")
        if result.status == "unknown" and not has_unknown_outcome(step):
            return replace(result, status="failed", reason="it took place, and is not undone yet")
        return result

    effects = tuple(map(updated, report.effects))
    is_clean = all(result.status == "undone" for result in effects) and not has_files_left(
        recording
    )
    return replace(report, effects=effects, status="done" if is_clean else "incomplete")


def has_files_left(recording: Recording) -> bool:
    """Whether the restore of a rollback, as opposed to that of an attempt, left files behind."""
    return any(not step.parent for step in failed_restores(recording))


def _wait_for(step: StepRecord, result: UndoResult | None) -> Wait:
    status, reason = (result.status, result.reason) if result else ("unknown", None)
    if status == "unknown" and has_unknown_outcome(step):
        why = reason or "it is not known whether it took place"
        return Wait(step.number, step.name, "settle", f"was not undone: {why}")
    if status == "unknown":
        return Wait(step.number, step.name, "undo", "took place, and is not undone yet")
    return Wait(step.number, step.name, "undo", f"was not undone: {reason}")


def _files_left_by(recording: Recording, restore: StepRecord) -> str:
    output = _output_of(recording, restore) or {}
    paths = [str(each["path"]) for each in output.get("skipped", ())]
    if len(paths) > 10:
        paths[10:] = [f"and {len(paths) - 10:,} more"]
    return f"could not restore every file: {', '.join(paths) or 'see the step'}"


def _output_of(recording: Recording, step: StepRecord) -> Any:
    if step.output and recording.has(step.output):
        return recording.value(step.output)
    return None


def _closing_steps(recording: Recording) -> dict[int, StepRecord]:
    return {step.facts["closes"]: step for step in recording.every_step if "closes" in step.facts}


def reports_of(recording: Recording) -> list[Rollback]:
    """Returns the report of each finished rollback, oldest first."""
    # Anybody can write a bundle, so its notes may hold anything.
    with suppress(msgspec.ValidationError):
        return msgspec.convert(recording.noted(REPORTS), list[Rollback])
    return []


def _latest_undo_results(recording: Recording) -> dict[int, UndoResult]:
    results: list[UndoResult] = []
    for step in recording.every_step:
        if step.kind == "undo" and step.facts.get("left"):
            with suppress(msgspec.ValidationError):
                results += msgspec.convert(_output_of(recording, step), list[UndoResult])
    for report in reports_of(recording):
        results += report.effects
    return {result.step: result for result in results}
