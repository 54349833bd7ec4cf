"""Says what a resume would do: the decisions that it acts on, and the effects that it repeats."""

from __future__ import annotations

from typing import NamedTuple

from runback.core.codec import Tree
from runback.core.log import ledger
from runback.core.log.entries import RunEnded, RunResumed
from runback.core.log.timeline import ancestors, beyond
from runback.core.policy import approvals
from runback.core.policy.decisions import HumanDecision, decisions_of
from runback.core.records import Run, Step
from runback.core.replay.resume_plan import resume_plan_of
from runback.runtime.base.clock import now

_GIVEN_TO_THE_AGENT = ("rejected", "answered", "done", "not_done")


class UnusedDecision(NamedTuple):
    """A decision that takes effect at the next resume."""

    made: HumanDecision
    input: Tree
    """The call's arguments. If it is approved, these are what it runs with."""
    asked: Tree
    """The agent's own arguments, if a person changed them."""
    result: Tree
    """The answer, the settled result or the rejection that the agent gets."""
    has_expired: bool
    fingerprint: str


class RepeatedEffect(NamedTuple):
    step: int
    name: str
    input: Tree
    was_undone: bool


def fingerprint(step: Step) -> str:
    return approvals.fingerprint(step._record)


def latest_decision(run: Run, number: int) -> HumanDecision | None:
    made = [each for each in decisions_of(run._recording.entries) if each.step == number]
    return made[-1] if made else None


def unused_decisions(run: Run) -> list[UnusedDecision]:
    recording = run._recording
    if run.status in ("ok", "asked", "running") or recording.pruning or recording.is_foreign:
        return []
    entries = recording.entries
    decisions = decisions_of(entries)
    bounds = (n for n, entry in enumerate(entries) if isinstance(entry, RunEnded | RunResumed))
    since_it_ran = decisions[len(decisions_of(entries[: max(bounds, default=0)])) :]
    found = []
    for made in {each.step: each for each in decisions}.values():
        step = recording.timeline.steps[made.step]
        is_approved = approvals.is_unused(step)
        is_given = made.decision in _GIVEN_TO_THE_AGENT and made in since_it_ran
        if recording.timeline.is_lapsed(made.step) or not (is_approved or is_given):
            continue
        deadline = approvals.deadline(step) if is_approved else None
        unused = UnusedDecision(
            made,
            input=recording.tree_or_none(step.input),
            asked=recording.tree_or_none(step.asked),
            result=recording.tree_or_none(step.error or step.output),
            has_expired=deadline is not None and now() > deadline,
            fingerprint=approvals.fingerprint(step),
        )
        found.append(unused)
    return found


def repeated_effects(run: Run) -> list[RepeatedEffect]:
    """Returns the effects after the point that a resume starts again from, if it goes back."""
    recording = run._recording
    timeline = recording.timeline
    at = timeline.rollback.at if timeline.rollback else resume_plan_of(recording).at
    if at is None:
        return []
    undone = ledger.undone_by(recording.every_step)
    repeated = []
    for step in beyond(recording.records, at):
        is_part = any(outer.effect for outer in ancestors(timeline.steps, step))
        if step.kind != "undo" and ledger.may_have_acted(step) and not is_part:
            arguments = recording.tree_or_none(step.input)
            repeated.append(
                RepeatedEffect(step.number, step.name, arguments, step.number in undone)
            )
    return repeated
