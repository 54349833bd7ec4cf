"""Remembers which changes to memory have already been made in this process.

A run can be resumed or replayed in the process that recorded it. Its globals and long-lived objects
then still hold what its steps did, and making those changes again would double or rewind them. So a
change to such an object is made only if the object has been reset to the state that the step found.
In a replay or a fork the agent's own code must have reset it, because a replay or a fork leaves its
caller's data alone.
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
from runback.runtime.extensions.memory.snapshot import MemorySnapshot

_MAX_STEPS = 50_000
_MAX_OBJECTS = 2_000
_ABSENT = object()


class _Place(NamedTuple):
    """One member of an object, or the whole of a list or a set."""

    object_id: int
    part: str | None
    key: Any


_lock = threading.RLock()
_places_by_step: OrderedDict[tuple[str, int], dict[_Place, int]] = OrderedDict()
"""The places that each step changed, each with the outline of what the step found there."""
_changed_objects: dict[int, Any] = {}
"""The objects of those places, by `id`. A list or a dict cannot be referred to weakly."""


def is_known(step: StepRecord) -> bool:
    """Whether this process has run or replayed the step before."""
    return (step.name, step.started) in _places_by_step


def note(step: StepRecord, entries: list[Entry], snapshot: MemorySnapshot) -> None:
    """Notes that the step's changes have been made to the memory in this snapshot."""
    places = list(_places(entries, snapshot))
    containers = {place.object_id for place, _, _ in places if place.part != "attributes"}
    if containers:
        # The caller may put a new list or dict in the attribute that held the changed container.
        for saved in snapshot.attributes:
            for name, value in saved.before.items():
                if id(value) in containers:
                    holder = _Place(id(saved.target), "attributes", name)
                    places.append((holder, _outline(saved.before, holder), saved.target))
    with _lock:
        _places_by_step[step.name, step.started] = {place: outline for place, outline, _ in places}
        _changed_objects.update((place.object_id, target) for place, _, target in places)
        if len(_places_by_step) > _MAX_STEPS:
            _places_by_step.popitem(last=False)
        while len(_changed_objects) > _MAX_OBJECTS:
            del _changed_objects[next(iter(_changed_objects))]


def release_unused() -> None:
    """Forgets the objects that nothing else refers to."""
    with _lock:
        for object_id in list(_changed_objects):
            # One reference is the table's, and one is the argument of `getrefcount`.
            if sys.getrefcount(_changed_objects[object_id]) <= 2:
                del _changed_objects[object_id]


class PendingChanges:
    """Tells, for one rerun, which of the recorded changes still have to be made."""

    def __init__(self, steps: Iterable[StepRecord], *, is_resume: bool) -> None:
        self._is_resume = is_resume
        self._changed_by_rerun: set[_Place] = set()
        """Once the rerun has changed a place, all later changes to that place are made too."""
        self._outlines_at_start: dict[_Place, int] = {}
        self._first_step_to_change: dict[_Place, int] = {}
        self._callers_objects: dict[int, Any] = {}
        """What the attributes of surviving objects held before the rerun began, by `id`."""
        with _lock:
            release_unused()
            for step in steps:
                for place in _places_by_step.get((step.name, step.started), ()):
                    self._first_step_to_change.setdefault(place, step.number)
            self._surviving_objects = {
                place.object_id: _changed_objects.get(place.object_id)
                for place in self._first_step_to_change
            }
        self._read_surviving_objects()

    def _read_surviving_objects(self) -> None:
        contents_by_part: dict[tuple[int, str | None], Any] = {}
        for place in self._first_step_to_change:
            target = self._surviving_objects[place.object_id]
            if target is None:
                continue
            is_attribute = place.part == "attributes"
            part = place.object_id, place.part
            if part not in contents_by_part:
                read = objects.read_attributes if is_attribute else objects.read_items
                contents_by_part[part] = read(target)
            contents = contents_by_part[part]
            self._outlines_at_start[place] = _outline(contents, place)
            if is_attribute and not self._is_resume:
                held = contents.get(place.key)
                self._callers_objects[id(held)] = held

    def pending_part(
        self, step: StepRecord, entry: Entry, snapshot: MemorySnapshot
    ) -> Entry | None:
        """Returns the entry without the changes that must not be made again."""
        skipped_keys = []
        for place, outline, _ in _places([entry], snapshot):
            if self._is_pending(step, place, outline):
                self._changed_by_rerun.add(place)
            else:
                skipped_keys.append(place.key)
        part = _keyed_part(entry)
        if part is None:
            return None if skipped_keys else entry
        return entry | {
            part: [pair for pair in entry[part] if pair[0] not in skipped_keys],
            "removed": [key for key in entry["removed"] if key not in skipped_keys],
        }

    def _is_pending(self, step: StepRecord, place: _Place, outline: int) -> bool:
        if place not in self._outlines_at_start:
            return place.object_id not in self._callers_objects
        if place in self._changed_by_rerun:
            return True
        found_by_step = _places_by_step.get((step.name, step.started), {})
        if found_by_step.get(place, outline) != outline:
            return False
        if self._is_resume:
            return True
        # After the first step that changes the place, a live step may be what has reset it.
        is_first = self._first_step_to_change[place] == step.number
        return is_first and self._outlines_at_start[place] != outline


def _keyed_part(entry: Entry) -> str | None:
    for part in ("attributes", "entries"):
        if part in entry:
            return part
    return None


def _places(entries: list[Entry], snapshot: MemorySnapshot) -> Iterator[tuple[_Place, int, Any]]:
    """Yields each place that the entries change, its outline in the snapshot, and its object."""
    for entry in entries:
        part = _keyed_part(entry)
        saved = snapshot.saved_members(entry["object"], of_attributes=part == "attributes")
        if saved is None:
            continue
        keys = [None]
        if part:
            keys = [pair[0] for pair in entry[part]] + entry["removed"]
        for key in keys:
            place = _Place(id(saved.target), part, key)
            yield place, _outline(saved.before, place), saved.target


def _outline(contents: Any, place: _Place) -> int:
    """A rough hash that tells whether a place has been reset, without keeping its value alive."""
    value = contents
    if place.part and isinstance(contents, dict):
        value = contents.get(place.key, _ABSENT)
    if type(value) in objects.SCALARS:
        return hash((value,))
    length = len(value) if type(value) in (list, tuple, dict, set) else 0
    return hash((type(value), length))
