"""Reads from a fork with a fault which effects would have taken place. None of them has."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from typing import Literal, NamedTuple, TypeAlias

from runback.core.log.entries import StepRecord
from runback.core.log.ledger import undone_by
from runback.core.log.recording import Recording
from runback.core.log.timeline import ancestors
from runback.core.replay.faults import kinds
from runback.core.replay.faults.retries import key_among
from runback.core.replay.faults.words import subject_of, title_of
from runback.experiments.sweep.effects import is_safe_to_repeat

Status: TypeAlias = Literal[
    "done",  # It would have taken place.
    "failed",  # The fault kept it from taking place.
    "undone",  # It would have taken place, and then been undone.
    "deduplicated",  # It repeats an earlier one under the same key, and so changes nothing.
    "unknown",  # A step inside it failed, and nothing shows how far it got.
]
_ID_IN_PATH = re.compile(r"(?<=/)(?!v\d+(?:/|$))[^/]*\d[^/]*")
_ANY_KEY = "any"


class Entry(NamedTuple):
    step: StepRecord
    name: str
    """The tool's name, or a request's method and path."""
    status: Status
    call: tuple[str, bytes] | None
    """What equal calls in the recording have in common. None for a call that it lacks."""
    subject: frozenset[str]
    """The stems of the words that say what the effect does."""
    is_answered: bool
    """Whether the agent was told that it took place."""

    @property
    def is_changed(self) -> bool:
        """Whether the recorded agent did not ask for this."""
        return self.call is None or "other_input" in self.step.facts

    @property
    def is_alternative(self) -> bool:
        """Whether it is new, and may be another way to do what has failed."""
        return self.call is None and "assumed" not in self.step.facts


def ledger_of(parent: Recording, run: Recording, effects: Collection[int]) -> list[Entry]:
    """Returns the effects of `run`, which is `parent` or a fork of it that has a fault.

    `effects` holds the numbers of the parent's steps that changed something.
    """
    steps = run.timeline.steps
    undone = undone_by(run.records).keys() | _rolled_back(run)
    faulted = [step for step in run.records if _has_failed_by_fault(step)]
    around_fault = {outer.number for step in faulted for outer in ancestors(steps, step)}
    reading_key = {step.name for step in run.records if "reads_key" in step.facts}
    seen: dict[tuple[str, bytes], set[str | None]] = {}
    entries = []
    for step in run.records:
        original = _original_of(parent, run, step)
        if original is None or original.number not in effects:
            if original is None and _is_new_effect(step):
                name, subject = title_of(run, step), subject_of(run, step)
                entries.append(Entry(step, name, "done", None, subject, is_answered=True))
            continue
        if step.status == "withheld" and step.number not in around_fault:
            continue
        lineage = [step, *ancestors(steps, step)]
        call = original.name, original.request.digest
        key = _ANY_KEY if is_safe_to_repeat(parent, original) else _key(run, lineage, reading_key)
        earlier = seen.setdefault(call, set())
        status: Status = "done"
        if step.number in around_fault:
            status = "unknown"
        elif step.status != "ok" and step.facts.get("fault") not in kinds.TAKING_PLACE:
            status = "failed"
        elif step.number in undone:
            status = "undone"
        elif (key and key in earlier) or (earlier and _has_changed_nothing(step, original)):
            status = "deduplicated"
        else:
            earlier.add(key)
        tools = [each for each in lineage if each.kind == "tool"]
        name = tools[0].name if tools else _ID_IN_PATH.sub("*", title_of(run, step))
        subject = subject_of(run, step).union(*(subject_of(run, tool) for tool in tools))
        entries.append(Entry(step, name, status, call, subject, not _has_failed_by_fault(step)))
    return entries


def standing(entries: Iterable[Entry]) -> list[Entry]:
    return [entry for entry in entries if entry.status == "done"]


def _original_of(parent: Recording, run: Recording, step: StepRecord) -> StepRecord | None:
    branch = run.opening.branch
    if run is parent or branch is None or step.number < branch.at:
        return parent.step(step.number)
    return parent.step(step.facts.get("stands_for"))


def _has_failed_by_fault(step: StepRecord) -> bool:
    return step.facts.get("fault") not in (None, "reorder", *kinds.DEATHS)


def _is_new_effect(step: StepRecord) -> bool:
    return step.effect and step.kind in ("tool", "http") and step.origin == "simulated"


def _has_changed_nothing(step: StepRecord, original: StepRecord) -> bool:
    """Whether a tool that ran again, contained, left alone the files and memory that it changes."""
    if "contained" not in step.facts or "unlabelled" not in step.facts:
        return False
    if "writes" in original.facts:
        return "writes" not in step.facts
    return original.edits is not None and step.edits is None


def _key(run: Recording, lineage: list[StepRecord], reading_key: Collection[str]) -> str | None:
    """Returns the idempotency key that is nearest to the effect: its own, or else its tool's."""
    for step in lineage:
        if step.kind == "agent":
            break
        given = step.facts.get("request_key") or key_among(run.tree_or_none(step.input))
        if given:
            return str(given)
        if "idempotent" in step.facts:
            return step.facts.get("key") if step.name in reading_key else _ANY_KEY
    return None


def _rolled_back(run: Recording) -> set[int]:
    """Returns the effects that `@agent(rollback=True)` would undo, which in a fork it does not."""
    if not (run.closing and run.closing.status == "failed" and run.noted(kinds.ROLLS_BACK)):
        return set()
    undone = set()
    for step in run.records:
        for each in (step, *ancestors(run.timeline.steps, step)):
            if each.status == "ok" and ("undo" in each.facts or run.settings.tool(each.name).undo):
                undone.add(step.number)
    return undone
