"""Reads how a run's last execution ended, to tell which steps a resume has to run again."""

from __future__ import annotations

from bisect import bisect_right
from typing import NamedTuple

from runback.core.log import ledger
from runback.core.log.entries import StepRecord
from runback.core.log.gaps import obstacle_to_replay
from runback.core.log.recording import Recording
from runback.core.log.timeline import ancestors
from runback.core.log.vocabulary import OPEN_STATUSES


class ResumePlan(NamedTuple):
    at: int | None = None
    """The first step of an attempt whose failure ended the run. The attempt was undone, so it
    starts again, as it would after a rollback. Or the model call whose reply failed in the
    background."""
    cleanup: tuple[int, ...] = ()
    """The steps that the agent took while exiting. A resumed agent need not repeat them."""
    fatal: frozenset[int] = frozenset()
    """The steps whose errors ended the run. They are retried, in case the errors were transient."""


def resume_plan_of(recording: Recording) -> ResumePlan:
    if recording.timeline.rollback:
        return ResumePlan()
    if not (recording.closing and recording.closing.status == "failed"):
        return ResumePlan(cleanup=_cleanup_steps(recording, ("signal",)))

    cleanup = _cleanup_steps(recording, ("signal", "error"))
    steps = recording.timeline.steps
    attempts = [steps[number].facts["of"] for number in cleanup if "of" in steps[number].facts]
    if attempts:
        at = min(attempts)
        return ResumePlan(at=at) if _is_safe_to_repeat(recording, at) else ResumePlan()
    if effects_among(recording, cleanup):
        # The agent may have reacted to the error by undoing its earlier work.
        return ResumePlan()
    fatal = _fatal_steps(recording, cleanup)
    if failed_call := _failed_in_background(recording, fatal):
        return ResumePlan(at=failed_call)
    return ResumePlan(cleanup=cleanup, fatal=fatal)


def _failed_in_background(recording: Recording, fatal: frozenset[int]) -> int | None:
    """Returns the model call to make again, since fetching its reply again would fail again."""
    fetched = {recording.timeline.steps[number].facts.get("reply_to") for number in fatal}
    for step in recording.records:
        if "background" in step.facts and step.facts["background"] in fetched:
            later = tuple(each.number for each in recording.records if each.number >= step.number)
            return None if effects_among(recording, later) else step.number
    return None


def effects_among(recording: Recording, numbers: tuple[int, ...]) -> list[StepRecord]:
    steps = (recording.timeline.steps[number] for number in numbers)
    return [step for step in steps if ledger.may_have_acted(step)]


def open_steps(recording: Recording) -> set[int]:
    """Returns the steps that had begun, and have no result to replay."""
    resumes = [resume.started for resume in recording.timeline.resumes]
    # For each execution: when its last step began, not counting cleanup steps.
    last_start: dict[int, int] = {}
    for step in recording.records:
        if step.number not in recording.timeline.optional:
            last_start[bisect_right(resumes, step.started)] = step.started

    def is_open(step: StepRecord) -> bool:
        ending = step.facts.get("ending")
        if step.status in OPEN_STATUSES or ending == "interrupted":
            return True
        if step.status == "cancelled" or (ending == "abandoned" and "whole" not in step.facts):
            # If the agent took later steps, it gave this step up by itself, and will do so again.
            ended = step.ended or 0
            return ended >= last_start.get(bisect_right(resumes, ended), 0)
        return not step.effect and step.kind != "agent" and obstacle_to_replay(step) is not None

    return {step.number for step in recording.records if is_open(step)}


def _cleanup_steps(recording: Recording, causes: tuple[str, ...]) -> tuple[int, ...]:
    """Returns the steps taken while handling one of the causes, if their task then did no more."""
    cleanup = []
    continued: set[str] = set()
    for step in reversed(recording.records):
        if step.number in recording.timeline.optional:
            continue
        lineage = (step, *ancestors(recording.timeline.steps, step))
        handling = [each for each in lineage if each.facts.get("handling") in causes]
        if not handling:
            continued.add(step.task)
        elif handling[-1].task not in continued:
            cleanup.append(step.number)
    return tuple(reversed(cleanup))


def _fatal_steps(recording: Recording, cleanup: tuple[int, ...]) -> frozenset[int]:
    """Returns the failed steps that no step followed, or whose very exception ended the run."""
    regular = [step for step in recording.records if step.number not in cleanup]
    last_start = max((step.started for step in regular), default=0)
    uncaught = set(recording.noted("fatal"))
    fatal = set()
    for step in recording.records:
        if step.status != "error":
            continue
        is_last = (step.ended or 0) >= last_start
        if is_last or (step.number in uncaught and _is_last_in_task(step, regular)):
            fatal.add(step.number)
    return frozenset(fatal)


def _is_last_in_task(step: StepRecord, steps: list[StepRecord]) -> bool:
    return all(other.task != step.task or other.started < (step.ended or 0) for other in steps)


def _is_safe_to_repeat(recording: Recording, at: int) -> bool:
    """Whether each effect from step `at` on was undone, or will make its tool need approval."""
    later = [step.number for step in recording.records if step.number >= at]
    to_undo = ledger.effects_to_undo(recording.timeline.steps, later, lambda step: False)
    outstanding = {step.number for step in ledger.outstanding(recording.timeline)}
    return all(each.effect.number in outstanding for each in to_undo)
