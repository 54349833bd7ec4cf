"""Remembers what steps did to objects in this very process.

A run can be resumed or replayed in the process that recorded it. Its globals and long-lived objects
then still hold what its steps did, and making those changes again would double or rewind them. So a
change is left out if its object is the one that the step changed, and is no longer as the step
found it. An object that the agent has made anew, or that somebody has reset, gets the change.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from runback.core.entries import Receipt
from runback.runtime.memory import objects
from runback.runtime.memory.changes import Entry
from runback.runtime.memory.snapshot import Snapshot

Place = tuple[int, str]
"""The `id` of an object, and the key or attribute in it. That is empty for a list or a set."""

_MAX_STEPS = 50_000
_ABSENT = object()

_found: OrderedDict[tuple[str, int], dict[Place, int]] = OrderedDict()
"""For each step: the places that it changed, each with a hash of what the step found there."""


def is_known(step: Receipt) -> bool:
    """Whether this process has taken or served the step before."""
    return (step.name, step.started) in _found


def note(step: Receipt, entries: list[Entry], snapshot: Snapshot) -> None:
    _found[step.name, step.started] = dict(_places(entries, snapshot))
    if len(_found) > _MAX_STEPS:
        _found.popitem(last=False)


def still_due(step: Receipt, entry: Entry, snapshot: Snapshot, made: set[Place]) -> Entry | None:
    """The part of an entry that is not left over from before. `made` collects the places that this
    rerun has changed, since its later changes to those are all due."""
    then = _found.get((step.name, step.started), {})
    left_over = set()
    for place, now in _places([entry], snapshot):
        if place not in made and then.get(place, now) != now:
            left_over.add(place[1])
        else:
            made.add(place)
    part = _keyed_part(entry)
    if part is None:
        return None if left_over else entry
    return entry | {
        part: [pair for pair in entry[part] if repr(pair[0]) not in left_over],
        "removed": [key for key in entry["removed"] if repr(key) not in left_over],
    }


def _keyed_part(entry: Entry) -> str | None:
    return next((part for part in ("attributes", "entries") if part in entry), None)


def _places(entries: list[Entry], snapshot: Snapshot) -> Iterator[tuple[Place, int]]:
    for entry in entries:
        part = _keyed_part(entry)
        copy = snapshot.copy_of(entry["object"], of_attributes=part == "attributes")
        if copy is None:
            continue
        if part is None:
            yield (id(copy.target), ""), len(copy.before)
        elif isinstance(copy.before, dict):
            for key in [pair[0] for pair in entry[part]] + entry["removed"]:
                yield (id(copy.target), repr(key)), _outline(copy.before.get(key, _ABSENT))


def _outline(value: Any) -> int:
    """Enough to tell whether a member has been reset, without keeping it alive."""
    if type(value) in objects.SCALARS:
        return hash((value,))
    return hash((type(value), len(value) if type(value) in (list, tuple, dict, set) else 0))
