"""What a run has done to the world, and what taking it back requires. The ledger never rewinds."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from runback.core.log.entries import StepRecord
from runback.core.log.timeline import Timeline, ancestors

NOT_DONE = "not_done"
"""As the fact `settled`: the effect is known not to have taken place."""


def undone_by(steps: Iterable[StepRecord]) -> dict[int, int]:
    """For each effect that was taken back, the `undo` step that did it."""
    return {n: step.number for step in steps if step.status == "ok" for n in step.undoes}


def may_have_acted(step: StepRecord) -> bool:
    """Only an effect with a key counts: a request or a process inside it is part of it."""
    never_began = step.status in ("denied", "withheld") or "waits_for" in step.facts
    never_began |= step.facts.get("ruling") in ("denied", "fallback")
    is_cleared = never_began or step.facts.get("settled") == NOT_DONE
    return step.effect and step.kind != "undo" and "key" in step.facts and not is_cleared


class EffectToUndo(NamedTuple):
    """An effect that is to be taken back."""

    effect: StepRecord
    covers: tuple[int, ...]
    """Its own number, and those of the effects inside it that its undo answers for."""


def effects_to_undo(
    steps: Mapping[int, StepRecord], among: Iterable[int], has_undo: Callable[[StepRecord], bool]
) -> list[EffectToUndo]:
    """Latest first. The undo of an effect that finished answers for everything inside it."""
    undone = undone_by(steps.values())
    covers: dict[int, list[int]] = {}
    for step in (steps[number] for number in sorted(among) if number not in undone):
        around = list(ancestors(steps, step))
        if not step.effect or any(above.kind == "undo" for above in around):
            continue
        next_expected = [above for above in around if above.number in covers]
        is_part = "key" not in step.facts
        whole = [
            above
            for above in next_expected
            if is_part or (above.status == "ok" and has_undo(above))
        ]
        if whole:
            covers[whole[0].number].append(step.number)
        elif may_have_acted(step):
            covers[step.number] = [step.number]
    return [EffectToUndo(steps[number], tuple(covers[number])) for number in reversed(covers)]


def outstanding(timeline: Timeline) -> list[StepRecord]:
    """The effects that still stand although the run went back to before them."""
    steps = timeline.steps
    left = timeline.left.union(*(step.facts.get("left", ()) for step in steps.values()))
    numbers = sorted((left & steps.keys()) - undone_by(steps.values()).keys())
    return [steps[number] for number in numbers if may_have_acted(steps[number])]


def unresolved_effects(timeline: Timeline) -> dict[str, list[int]]:
    """For each tool, the effects that its next calls might repeat. An approval answers for one."""
    found: dict[str, list[int]] = {}
    for step in outstanding(timeline):
        found.setdefault(step.name, []).append(step.number)
    for step in timeline.path:
        standing = found.get(step.name, [])
        is_used = "approved_by" in step.facts and "waits_for" not in step.facts
        if is_used and standing and standing[0] < step.number:
            del standing[0]
    return found


def attempt_around(steps: Iterable[StepRecord], at: int) -> int:
    """The position, or the start of the attempt that it lies in, if that was taken back. From in
    between, a resumed agent would be served effects that have been undone."""
    for step in sorted(steps, key=lambda step: -step.facts.get("of", 0)):
        if step.kind == "undo" and step.facts.get("of", at) < at <= step.number:
            at = step.facts["of"]
    return at


def program_of(step: StepRecord) -> str:
    """Returns the name under which the settings list the step. An operation on a child process,
    such as writing to its standard input, is listed under the name of the process."""
    for operation in (".stdin.", ".communicate", ".send_signal", ".terminate", ".kill"):
        if step.kind == "process" and operation in step.name and not step.name.startswith("os."):
            return step.name.rpartition(operation)[0]
    return step.name
