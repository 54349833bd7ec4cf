"""Reads how a run's last life ended, to tell what a resumed agent has to take up again."""

from __future__ import annotations

from bisect import bisect_right
from typing import NamedTuple

from runback.core.log import ledger
from runback.core.log.entries import StepRecord
from runback.core.log.gaps import obstacle_to_replay
from runback.core.log.recording import Recording
from runback.core.log.timeline import ancestors


class ResumePlan(NamedTuple):
    at: int | None = None
    """The start of the attempt that took the run down with it. All of that was undone, so it is
    made afresh, as after a rollback."""
    cleanup: tuple[int, ...] = ()
    """The steps taken on the way out. An agent that goes on need not take them."""
    fatal: frozenset[int] = frozenset()
    """The errors that the run failed on, which may have been passing ones."""


def resume_plan_of(recording: Recording) -> ResumePlan:
    if recording.timeline.rollback:
        return ResumePlan()
    if not (recording.closing and recording.closing.status == "failed"):
        return ResumePlan(cleanup=_trailing(recording, ("signal",)))
    cleanup = _trailing(recording, ("signal", "error"))
    steps = recording.timeline.steps
    if starts := [steps[n].facts["of"] for n in cleanup if "of" in steps[n].facts]:
        return (
            ResumePlan(at=min(starts)) if _is_all_answered(recording, min(starts)) else ResumePlan()
        )
    # What the agent did about the error may have been to take its earlier work back.
    if acts(recording, cleanup):
        return ResumePlan()
    going = [step for step in recording.records if step.number not in cleanup]
    begun = max((step.started for step in going), default=0)
    raised = set(recording.noted("fatal"))
    failed = (step for step in recording.records if step.status == "error")
    fatal = {
        step.number
        for step in failed
        if (step.ended or 0) >= begun or (step.number in raised and _is_last_in_task(step, going))
    }
    return ResumePlan(cleanup=cleanup, fatal=frozenset(fatal))


def acts(recording: Recording, numbers: tuple[int, ...]) -> list[StepRecord]:
    return [step for n in numbers if ledger.may_have_acted(step := recording.timeline.steps[n])]


def _trailing(recording: Recording, causes: tuple[str, ...]) -> tuple[int, ...]:
    """The steps taken while handling one of these, after which their task took no other."""
    found, went_on = [], set()
    steps, optional = recording.timeline.steps, recording.timeline.optional
    for step in reversed([step for step in recording.records if step.number not in optional]):
        lineage = [s for s in (step, *ancestors(steps, step)) if s.facts.get("handling") in causes]
        if not lineage:
            went_on.add(step.task)
        elif lineage[-1].task not in went_on:
            found.append(step.number)
    return tuple(reversed(found))


def _is_last_in_task(step: StepRecord, steps: list[StepRecord]) -> bool:
    return all(other.task != step.task or other.started < (step.ended or 0) for other in steps)


def _is_all_answered(recording: Recording, at: int) -> bool:
    """Whether each effect from there on was undone, or will make its tool wait for a person."""
    later = [step.number for step in recording.records if step.number >= at]
    next_expected = ledger.effects_to_undo(recording.timeline.steps, later, lambda step: False)
    held = {step.number for step in ledger.outstanding(recording.timeline)}
    return all(debt.effect.number in held for debt in next_expected)


def open_steps(recording: Recording) -> set[int]:
    """Those that were begun and have no answer to serve."""
    lives = [life.started for life in recording.timeline.resumes]
    optional = recording.timeline.optional
    going = (step for step in recording.records if step.number not in optional)
    latest = {bisect_right(lives, step.started): step.started for step in going}

    def is_open(step: StepRecord) -> bool:
        ending, ended = step.facts.get("ending"), step.ended or 0
        if step.status in ("unknown", "waiting") or ending == "interrupted":
            return True
        if step.status == "cancelled" or (ending == "abandoned" and "whole" not in step.facts):
            # Where the agent went on, it was the agent that gave the step up, and it will again.
            return ended >= latest.get(bisect_right(lives, ended), 0)
        return not step.effect and step.kind != "agent" and obstacle_to_replay(step) is not None

    return {step.number for step in recording.records if is_open(step)}
