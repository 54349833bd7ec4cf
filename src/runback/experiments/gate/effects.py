"""Compares the effects of a fork with those of its recording, whatever their order."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable

from runback.core.codec import Tree
from runback.core.compare.difference import first_difference
from runback.core.compare.volatile import Volatile
from runback.core.log.entries import END_OF_TIME, StepRecord
from runback.core.log.recording import Recording
from runback.core.log.usage import model_calls
from runback.core.replay.acting import acting_tools, acts
from runback.core.replay.faults.retries import is_same_request
from runback.core.replay.sandbox import CONTAINED
from runback.core.settings import Settings
from runback.experiments.conversations import is_read_in
from runback.experiments.gate.results import RunDifference

_MAX_FIELDS = 20
"""The most differing arguments that are listed for one call."""


def effects_of(run: Recording, tools: set[str] | None = None) -> list[StepRecord]:
    """Returns the run's outermost effects. `tools` names the unlabelled tools that act."""
    return _outermost(run.records, acting_tools(run.records) if tools is None else tools)


def _effects_inside(run: Recording, tool: StepRecord, tools: set[str]) -> list[StepRecord]:
    inside = []
    numbers = {tool.number}
    for step in run.records:
        if step.parent in numbers:
            numbers.add(step.number)
            inside.append(step)
    return _outermost(inside, tools)


def _outermost(steps: Iterable[StepRecord], tools: set[str]) -> list[StepRecord]:
    found = []
    within_effect: set[int] = set()
    for step in steps:
        if step.parent in within_effect:
            within_effect.add(step.number)
        elif acts(step, tools):
            within_effect.add(step.number)
            found.append(step)
    return found


def first_live_model_call(fork: Recording) -> int | None:
    live = filter(fork.has_performed, model_calls(fork.records))
    return next((step.number for step in live), None)


def ends_alike(recorded: Recording, fork: Recording) -> bool:
    """Whether the recording stops at a withheld effect too, after no more effects than the fork."""
    if not any(step.status == "withheld" for step in recorded.records):
        return False
    tools = acting_tools(recorded.records) | acting_tools(fork.records)
    return len(effects_of(recorded, tools)) <= len(effects_of(fork, tools))


def compare_effects(
    recorded: Recording, fork: Recording, settings: Settings
) -> list[RunDifference]:
    """Lists the effects that have other arguments, are new, or are missing.

    A withheld effect counts, since the agent asked for it. Nothing is missing from a fork that was
    stopped, because the agent might have got there. A tool that has the recorded arguments but ran
    again, because its other data has changed, is judged by the effects inside it.
    """
    tools = acting_tools(recorded.records) | acting_tools(fork.records)
    unpaired = effects_of(recorded, tools)
    if recorded.launch.imported:
        # No tool was seen at work, so each counts unless the agent labels it as a read.
        tools |= {step.name for step in fork.records if step.kind == "tool"}
        unpaired = [step for step in unpaired if not is_read_in(fork, step.name)]
    live_from = first_live_model_call(fork) or END_OF_TIME

    def differing_fields(old: StepRecord, new: StepRecord) -> list[tuple[str, Tree, Tree]]:
        return _differing_fields(recorded, old, fork, new, Volatile(new.name, settings.volatile))

    def is_equal(old: StepRecord, new: StepRecord) -> bool:
        if not differing_fields(old, new):
            return True
        if new.number not in inner or not (recorded.has(old.request) and fork.has(new.request)):
            return False
        # A tool that runs again draws its keys and timestamps afresh.
        return is_same_request(recorded.tree(old.request), fork.tree(new.request))

    new_effects = []
    inner: set[int] = set()
    waiting = deque(effects_of(fork, tools))
    while waiting:
        step = waiting.popleft()
        same_call = (old for old in unpaired if old.name == step.name)
        equal = next((old for old in same_call if is_equal(old, step)), None)
        if equal is None:
            new_effects.append(step)
            continue
        unpaired.remove(equal)
        if CONTAINED in step.facts and equal.status == "ok" and not recorded.launch.imported:
            unpaired += _effects_inside(recorded, equal, tools)
            inside = _effects_inside(fork, step, tools)
            inner.update(each.number for each in inside)
            waiting += inside

    found = []
    for step in new_effects:
        is_certain = step.number < live_from
        similar = [old for old in unpaired if old.name == step.name]
        if not similar:
            arguments = fork.tree_or_none(step.request)
            found.append(RunDifference("added", step.name, "", None, arguments, is_certain))
            continue
        closest = min(similar, key=lambda old: len(differing_fields(old, step)))
        unpaired.remove(closest)
        for path, before, after in differing_fields(closest, step)[:_MAX_FIELDS]:
            found.append(RunDifference("changed", step.name, path, before, after, is_certain))
    if fork.is_complete:
        is_certain = live_from == END_OF_TIME
        for step in unpaired:
            arguments = recorded.tree_or_none(step.request)
            found.append(RunDifference("missing", step.name, "", arguments, None, is_certain))
    return found


def _differing_fields(
    recorded: Recording, old: StepRecord, fork: Recording, new: StepRecord, volatile: Volatile
) -> list[tuple[str, Tree, Tree]]:
    fields: list[tuple[str, Tree, Tree]] = []
    if (old.status == "denied") != (new.status == "denied"):
        before, after = ("denied" if step.status == "denied" else "allowed" for step in (old, new))
        fields.append(("the policy's ruling", before, after))
    if old.request.digest == new.request.digest:
        return fields
    if not (recorded.has(old.request) and fork.has(new.request)):
        return [*fields, ("", old.request.hash, new.request.hash)]

    def collect(path: str, before: Tree, after: Tree) -> bool:
        if not volatile(path, before, after):
            fields.append((path, before, after))
        return True

    first_difference(recorded.tree(old.request), fork.tree(new.request), (), collect)
    return fields
