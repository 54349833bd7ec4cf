"""Remembers what steps did to objects in this very process.

A run can be resumed or replayed in the process that recorded it. Its globals and long-lived objects
then still hold what its steps did, and making those changes again would double or rewind them. So a
change to such an object is made only if it has been put back as the step found it. In a replay or a
fork the agent's own code must have done that, since these leave their caller's data alone.
"""

from __future__ import annotations

import sys
import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from runback.core.log.entries import StepRecord
from runback.runtime.extensions.memory import objects
from runback.runtime.extensions.memory.changes import Entry
from runback.runtime.extensions.memory.snapshot import Snapshot

_MAX_STEPS = 50_000
_MAX_OBJECTS = 2_000
_ABSENT = object()


class Place(NamedTuple):
    """One member of an object, or all of a list or a set."""

    object_id: int
    part: str | None
    key: Any


_lock = threading.RLock()
_found: OrderedDict[tuple[str, int], dict[Place, int]] = OrderedDict()
"""For each step: the places that it changed, each with the outline of what it found there."""
_changed: dict[int, Any] = {}
"""The objects of those places, by `id`. A list or a dict cannot be referred to weakly."""


def is_known(step: StepRecord) -> bool:
    """Whether this process has taken or served the step before."""
    return (step.name, step.started) in _found


def note(step: StepRecord, entries: list[Entry], snapshot: Snapshot) -> None:
    places = list(_places(entries, snapshot))
    # The caller may put a new list or dict in the attribute that held the changed one.
    containers = {place.object_id for place, _, _ in places if place.part != "attributes"}
    for copy in snapshot.attributes if containers else ():
        for name, value in copy.before.items():
            if id(value) in containers:
                holder = Place(id(copy.target), "attributes", name)
                places.append((holder, _outline(copy.before, holder), copy.target))
    with _lock:
        _found[step.name, step.started] = {place: outline for place, outline, _ in places}
        _changed.update((place.object_id, target) for place, _, target in places)
        if len(_found) > _MAX_STEPS:
            _found.popitem(last=False)
        while len(_changed) > _MAX_OBJECTS:
            del _changed[next(iter(_changed))]


def release_unused() -> None:
    """Lets go of the objects that nothing else refers to."""
    with _lock:
        for object_id in list(_changed):
            # One reference is the table's, and one is the argument.
            if sys.getrefcount(_changed[object_id]) <= 2:
                del _changed[object_id]


class LeftOvers:
    """Tells, for one rerun, which of the recorded changes are still to be made."""

    def __init__(self, steps: Iterable[StepRecord], *, is_resume: bool) -> None:
        self._is_resume = is_resume
        self._made: set[Place] = set()
        """The places that this rerun has changed. Its later changes to those are all due."""
        self._at_start: dict[Place, int] = {}
        self._first_to_change: dict[Place, int] = {}
        with _lock:
            release_unused()
            for step in steps:
                for place in _found.get((step.name, step.started), ()):
                    self._first_to_change.setdefault(place, step.number)
            places = list(self._first_to_change)
            self._survivors = {p.object_id: _changed.get(p.object_id) for p in places}
        self._callers_own: dict[int, Any] = {}
        """What the attributes of surviving objects held before the rerun began, by `id`."""
        contents: dict[tuple[int, str | None], Any] = {}
        for place in places:
            if (target := self._survivors[place.object_id]) is None:
                continue
            if place[:2] not in contents:
                is_attribute = place.part == "attributes"
                read = objects.read_attributes if is_attribute else objects.read_items
                contents[place[:2]] = read(target)
            self._at_start[place] = _outline(contents[place[:2]], place)
            if place.part == "attributes" and not is_resume:
                held = contents[place[:2]].get(place.key)
                self._callers_own[id(held)] = held

    def still_due(self, step: StepRecord, entry: Entry, snapshot: Snapshot) -> Entry | None:
        then = _found.get((step.name, step.started), {})
        left_over = []
        for place, now, _ in _places([entry], snapshot):
            if place in self._at_start and place not in self._made:
                is_put_back = then.get(place, now) == now
                # Later on, it may be a step that ran live which has changed the place.
                is_first = self._first_to_change[place] == step.number
                is_by_agent = is_first and self._at_start[place] != now
                if not (is_put_back and (is_by_agent or self._is_resume)):
                    left_over.append(place.key)
                    continue
            elif place not in self._at_start and place.object_id in self._callers_own:
                left_over.append(place.key)
                continue
            self._made.add(place)
        part = _keyed_part(entry)
        if part is None:
            return None if left_over else entry
        return entry | {
            part: [pair for pair in entry[part] if pair[0] not in left_over],
            "removed": [key for key in entry["removed"] if key not in left_over],
        }


def _keyed_part(entry: Entry) -> str | None:
    return next((part for part in ("attributes", "entries") if part in entry), None)


def _places(entries: list[Entry], snapshot: Snapshot) -> Iterator[tuple[Place, int, Any]]:
    """Each place that the entries change, with its outline in the snapshot, and its object."""
    for entry in entries:
        part = _keyed_part(entry)
        copy = snapshot.copy_of(entry["object"], of_attributes=part == "attributes")
        if copy is None:
            continue
        keys = [pair[0] for pair in entry[part]] + entry["removed"] if part else [None]
        for key in keys:
            place = Place(id(copy.target), part, key)
            yield place, _outline(copy.before, place), copy.target


def _outline(contents: Any, place: Place) -> int:
    """Enough to tell whether a place has been put back, without keeping its value alive."""
    value = contents
    if place.part and isinstance(contents, dict):
        value = contents.get(place.key, _ABSENT)
    if type(value) in objects.SCALARS:
        return hash((value,))
    return hash((type(value), len(value) if type(value) in (list, tuple, dict, set) else 0))
