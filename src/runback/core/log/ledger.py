"""Which effects a run has made, and which of them still have to be undone.

These functions look at every step that was ever recorded, because a rollback removes steps from the
run's path but not their effects from the world.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from runback.core.log.entries import StepRecord
from runback.core.log.facts import REFUSING_RULINGS
from runback.core.log.timeline import Timeline, ancestors
from runback.core.log.vocabulary import REFUSED_STATUSES

NOT_DONE = "not_done"
"""The value of the fact `settled` for an effect that is known not to have happened."""


def undone_by(steps: Iterable[StepRecord]) -> dict[int, int]:
    """Maps each effect that was undone to the `undo` step that undid it."""
    return {effect: step.number for step in steps if step.status == "ok" for effect in step.undoes}


def may_have_acted(step: StepRecord) -> bool:
    """Whether the step is an effect that happened, or may have.

    A request or a process inside an effect has no key. It counts as a part of that effect.
    """
    facts = step.facts
    if not step.effect or step.kind == "undo" or "key" not in facts:
        return False
    was_refused = step.status in REFUSED_STATUSES or facts.get("ruling") in REFUSING_RULINGS
    return not (was_refused or "waits_for" in facts or facts.get("settled") == NOT_DONE)


class EffectToUndo(NamedTuple):
    effect: StepRecord
    covers: tuple[int, ...]
    """The effect's own number, and those of the inner effects that its undo also undoes."""


def effects_to_undo(
    steps: Mapping[int, StepRecord], among: Iterable[int], has_undo: Callable[[StepRecord], bool]
) -> list[EffectToUndo]:
    """Returns the effects among these steps that still have to be undone, latest first.

    If an effect finished and has an undo function, that function covers every effect inside it.
    """
    undone = undone_by(steps.values())
    covers: dict[int, list[int]] = {}
    for number in sorted(among):
        if number in undone:
            continue
        step = steps[number]
        around = list(ancestors(steps, step))
        if not step.effect or any(outer.kind == "undo" for outer in around):
            continue
        is_part = "key" not in step.facts
        covering = [
            outer
            for outer in around
            if outer.number in covers and (is_part or (outer.status == "ok" and has_undo(outer)))
        ]
        if covering:
            covers[covering[0].number].append(number)
        elif may_have_acted(step):
            covers[number] = [number]
    return [EffectToUndo(steps[number], tuple(covers[number])) for number in reversed(covers)]


def outstanding(timeline: Timeline) -> list[StepRecord]:
    """Returns the effects that were not undone, although the run was rolled back past them."""
    steps = timeline.steps
    left = set(timeline.left)
    for step in steps.values():
        left.update(step.facts.get("left", ()))
    numbers = sorted((left & steps.keys()) - undone_by(steps.values()).keys())
    return [steps[number] for number in numbers if may_have_acted(steps[number])]


def unresolved_effects(timeline: Timeline) -> dict[str, list[int]]:
    """Maps each tool to the outstanding effects that its next calls might repeat.

    Each later call of the tool that a person approved resolves one of them.
    """
    by_tool: dict[str, list[int]] = {}
    for step in outstanding(timeline):
        by_tool.setdefault(step.name, []).append(step.number)
    for step in timeline.path:
        unresolved = by_tool.get(step.name)
        used_approval = "approved_by" in step.facts and "waits_for" not in step.facts
        if used_approval and unresolved and unresolved[0] < step.number:
            del unresolved[0]
    return by_tool


def attempt_around(steps: Iterable[StepRecord], at: int) -> int:
    """Moves a position that lies inside a rolled-back attempt to the start of that attempt.

    From a position inside it, a resumed agent would get the results of effects that were undone.
    """
    undos = [step for step in steps if step.kind == "undo" and "of" in step.facts]
    for undo in sorted(undos, key=lambda step: -step.facts["of"]):
        if undo.facts["of"] < at <= undo.number:
            at = undo.facts["of"]
    return at


def program_of(step: StepRecord) -> str:
    """Returns the name under which the settings list the step.

    An operation on a child process, such as writing to its standard input, is listed under the name
    of the process.
    """
    if step.kind != "process" or step.name.startswith("os."):
        return step.name
    for operation in (".stdin.", ".communicate", ".send_signal", ".terminate", ".kill"):
        if operation in step.name:
            return step.name.rpartition(operation)[0]
    return step.name
