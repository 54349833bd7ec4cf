"""The difference that a tool's call made to memory, as a value that can be stored and applied.

The value is a list with one entry for each object that changed, under that object's label:

    {"object": "shop:cart", "items": [{"kept": [0, 2]}, {"value": "hat"}]}
    {"object": "shop:", "attributes": [["total", {"value": 30}]], "removed": []}

A new member is normally written as a `value`. A member that is also held somewhere else is written
as a reference, `{"same_as": label}`, so that it stays one object. If the shared object is itself
new, an earlier entry says how to `create` it.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from runback.core.codec import encode_checked
from runback.core.codec.classes import find_class, has_finaliser, native_base
from runback.core.credentials import is_secret
from runback.core.stored_names import name_of
from runback.runtime.extensions.memory import objects
from runback.runtime.extensions.memory.snapshot import MAX_OBJECTS, MemorySnapshot, SavedMembers

Entry = dict[str, Any]

_ABSENT = object()
_PART_OF_CONTAINER: dict[type, str] = {dict: "entries", list: "items", set: "elements"}


class Unrepeatable(Exception):
    """A change that cannot be stored, or cannot be applied. The exception's argument is a label."""


class _KeptRange(NamedTuple):
    """A stretch of a list that stays as it was."""

    start: int
    stop: int


class _ObjectEdit(NamedTuple):
    saved: SavedMembers
    part: str
    """Which part of the object changed: its attributes, entries, items or elements."""
    removed: list[Any]
    members: Any
    """The members that are new or have changed."""


class MemoryChanges:
    """Compares memory with a snapshot. `result` is what the tool returned."""

    def __init__(self, snapshot: MemorySnapshot, result: Any) -> None:
        self.entries: list[Entry] = []
        self.changed: set[int] = set()
        """The `id` of each object that changed."""
        self.unstored: str | None = None
        """The label of something that did change, and that the entries lack."""
        self.unrepeatable = snapshot.unknown or snapshot.new_module()
        """Like `unstored`, or else the label of something that may have changed unseen."""
        self.opened: str | None = None
        """The label under which a new connection or client is kept."""
        self._connection_holders: set[str] = set()
        self._snapshot = snapshot
        self._labels = {id(value): label for label, value in parts_of_result(result, snapshot)}
        self._labels.update(snapshot.labels)

        self._compare_states()
        edits = self._find_edits()
        self._holder_counts = self._count_holders(edits)
        for saved, part, removed, members in edits:
            self.changed.add(id(saved.target))
            try:
                self.entries.append(self._entry(saved.label, part, removed, members))
            except (Unrepeatable, RecursionError):
                self.unstored = saved.label
        self.unrepeatable = self.unrepeatable or self.unstored

    def without_connection_flags(self) -> list[Entry]:
        """Returns the entries for a step whose function never runs again.

        A connection that the step opened will not exist in a rerun, so a flag such as `is_ready`
        must not say that it does.
        """
        entries = []
        for entry in self.entries:
            if entry["object"] in self._connection_holders and "attributes" in entry:
                kept = [pair for pair in entry["attributes"] if pair[1].get("value") is not True]
                entry = entry | {"attributes": kept}
            entries.append(entry)
        return entries

    def _compare_states(self) -> None:
        """Of the states that can only be compared, just a counter's change can be stored."""
        snapshot = self._snapshot
        for label, read, before in snapshot.states:
            if read() == before:
                continue
            target = snapshot.objects.get(label)
            position = objects.position_of_counter(target)
            if position is not None:
                self.changed.add(id(target))
                self.entries.append({"object": label, "counted_to": position})
            else:
                self.unrepeatable = self.unrepeatable or label
                if label not in snapshot.caches:
                    self.unstored = label
        if snapshot.iterator and not snapshot.names.isdisjoint(("next", "anext", "__next__")):
            self.unstored = snapshot.iterator

    def _find_edits(self) -> list[_ObjectEdit]:
        of_items = map(_edit_of_items, self._snapshot.items)
        of_attributes = map(self._edit_of_attributes, self._snapshot.attributes)
        return [edit for edit in (*of_items, *of_attributes) if edit is not None]

    def _edit_of_attributes(self, saved: SavedMembers) -> _ObjectEdit | None:
        before, after = saved.before, objects.read_attributes(saved.target)
        if _is_identical(before, after):
            return None
        is_used = self._snapshot.is_used
        removed = [name for name in before if name not in after and is_used(saved, name)]
        members = {}
        for name, value in after.items():
            if before.get(name, _ABSENT) is value or not is_used(saved, name):
                continue
            if objects.is_resource(type(value)) and not objects.state_reader(value):
                self.opened = saved.label_of(name)
                self._connection_holders.add(saved.label)
            else:
                members[name] = value
        if removed or members:
            return _ObjectEdit(saved, "attributes", removed, members)
        return None

    def _count_holders(self, edits: list[_ObjectEdit]) -> Counter[int]:
        """Counts, for the `id` of each new object, the places in which the object is held."""
        counts: Counter[int] = Counter()
        queue = [member for edit in edits for member in _new_values(edit.members)]
        for value in queue:
            if id(value) in self._labels or objects.is_constant(type(value)):
                continue
            counts[id(value)] += 1
            if counts[id(value)] == 1 and len(counts) < MAX_OBJECTS:
                queue.extend(member for _, member in _members(value))
        return counts

    def _entry(self, label: str, part: str, removed: list[Any], members: Any) -> Entry:
        if part == "items":
            return {"object": label, part: [self._stored(item) for item in members]}
        if part == "elements":
            return {"object": label, part: _by_value(members), "removed": _by_value(removed)}
        pairs = []
        for key, value in members.items():
            try:
                # In a pair, redaction would not see that the key names the value as a secret.
                if type(key) is str and type(value) is str and is_secret(key):
                    raise Unrepeatable(key)
                pairs.append([_by_value(key), self._stored(value)])
            except Unrepeatable:
                is_attribute = part == "attributes"
                self.unstored = f"{label.removesuffix(':')}.{key}" if is_attribute else label
        return {"object": label, part: pairs, "removed": _by_value(removed)}

    def _stored(self, value: Any) -> Entry:
        if type(value) is _KeptRange:
            return {"kept": [value.start, value.stop]}
        if objects.is_constant(type(value)):
            return {"value": _by_value(value)}
        if id(value) in self._labels:
            return {"same_as": self._labels[id(value)]}
        if self._shares_nothing(value) and not encode_checked(value).unserializable:
            return {"value": value}
        if type(value) is tuple:
            return {"tuple": [self._stored(item) for item in value]}
        return {"same_as": self._create(value)}

    def _shares_nothing(self, value: Any) -> bool:
        """Whether no mutable part of the value is also held somewhere else."""
        if objects.is_constant(type(value)):
            return True
        is_shared = id(value) in self._labels or self._holder_counts[id(value)] > 1
        if is_shared and type(value) not in (tuple, frozenset):
            return False
        return all(self._shares_nothing(member) for _, member in _members(value))

    def _create(self, value: Any) -> str:
        """Adds the entries that create and fill a new object, and returns the object's label."""
        cls = type(value)
        if not _can_create(cls):
            raise Unrepeatable(name_of(cls))
        label = self._labels[id(value)] = f"new {len(self._labels)}"
        self.entries.append({"object": label, "create": name_of(cls)})
        items = objects.read_items(value)
        if items is not None:
            self.entries.append(self._entry(label, _PART_OF_CONTAINER[type(items)], [], items))
        if cls not in _PART_OF_CONTAINER:
            attributes = objects.read_attributes(value)
            self.entries.append(self._entry(label, "attributes", [], attributes))
        return label


def _is_identical(before: Any, after: Any) -> bool:
    if len(before) != len(after):
        return False
    if type(before) is set:
        return bool(before == after)
    has_same_keys = all(map(operator.is_, before, after))
    if type(before) is list:
        return has_same_keys
    return has_same_keys and all(map(operator.is_, before.values(), after.values()))


def _edit_of_items(saved: SavedMembers) -> _ObjectEdit | None:
    before, after = saved.before, objects.read_items(saved.target)
    if _is_identical(before, after):
        return None
    if isinstance(after, set):
        return _ObjectEdit(saved, "elements", list(before - after), list(after - before))
    if isinstance(after, list):
        return _ObjectEdit(saved, "items", [], _with_kept_ends(before, after))
    assert after is not None
    kept = [key for key in before if key in after]
    if kept != list(after)[: len(kept)]:
        # The order changed, so every key is set again.
        return _ObjectEdit(saved, "entries", list(before), after)
    changed = {key: item for key, item in after.items() if before.get(key, _ABSENT) is not item}
    return _ObjectEdit(saved, "entries", [key for key in before if key not in after], changed)


def _with_kept_ends(before: list[Any], after: list[Any]) -> list[Any]:
    """Returns the new list, with a range in place of its unchanged start and end."""
    head = _common_length(before, after)
    tail = _common_length(reversed(before[head:]), reversed(after[head:]))
    items = after[head : len(after) - tail]
    if head:
        items.insert(0, _KeptRange(0, head))
    if tail:
        items.append(_KeptRange(len(before) - tail, len(before)))
    return items


def _common_length(one: Iterable[Any], other: Iterable[Any]) -> int:
    count = 0
    for is_same in map(operator.is_, one, other):
        if not is_same:
            break
        count += 1
    return count


def _new_values(members: Any) -> Iterable[Any]:
    values = members.values() if isinstance(members, dict) else members
    return (value for value in values if type(value) is not _KeptRange)


def _members(value: Any) -> Iterator[tuple[str, Any]]:
    """Yields each member of an object, with the suffix that the member adds to a label."""
    items = list(value) if type(value) is tuple else objects.read_items(value)
    if isinstance(items, dict):
        yield from ((f"[{index}]", item) for index, item in enumerate(items.values()))
    elif isinstance(items, list):
        yield from ((f"[{index}]", item) for index, item in enumerate(items))
    if type(value) not in (dict, list, tuple, set) and _can_create(type(value)):
        attributes = objects.read_attributes(value)
        yield from ((f".{name}", attributes[name]) for name in sorted(attributes))


def _can_create(cls: type) -> bool:
    """Whether an instance can be rebuilt by giving an empty instance the same members."""
    is_laid_out_plainly = native_base(cls) in (object, dict, list, set) and cls is not object
    return is_laid_out_plainly and not has_finaliser(cls) and not objects.is_resource(cls)


def _by_value(value: Any) -> Any:
    if encode_checked(value).unserializable:
        raise Unrepeatable(name_of(type(value)))
    return value


def parts_of_result(result: Any, snapshot: MemorySnapshot) -> Iterator[tuple[str, Any]]:
    """Yields the result and its mutable parts, with their labels.

    A tool often keeps what it returns. The replayed result then has to be that same object.
    """
    queue = [("the result", result)]
    seen: set[int] = set()
    for label, value in queue:
        is_known = id(value) in seen or id(value) in snapshot.labels
        if is_known or objects.is_constant(type(value)) or len(seen) > MAX_OBJECTS:
            continue
        seen.add(id(value))
        yield label, value
        queue.extend((label + suffix, member) for suffix, member in _members(value))


def apply(entries: list[Entry], snapshot: MemorySnapshot, result: Any) -> None:
    """Makes the recorded changes to the memory in this snapshot and to a replayed `result`."""
    _apply(entries, dict(parts_of_result(result, snapshot)) | snapshot.objects)


def apply_each(entries: list[Entry], snapshot: MemorySnapshot, result: Any) -> str | None:
    """Like `apply`, but skips a change that fails. Returns the label of the last such change."""
    known = dict(parts_of_result(result, snapshot)) | snapshot.objects
    missing = None
    for entry in entries:
        try:
            _apply([entry], known)
        except Unrepeatable as problem:
            missing = str(problem)
    return missing


def _apply(entries: list[Entry], known: dict[str, Any]) -> None:
    def find(label: str) -> Any:
        if label not in known:
            raise Unrepeatable(label)
        return known[label]

    def member_of(stored: Entry) -> Any:
        if "same_as" in stored:
            return find(stored["same_as"])
        if "tuple" in stored:
            return tuple(map(member_of, stored["tuple"]))
        return stored["value"]

    for entry in entries:
        label = entry["object"]
        if "create" in entry:
            cls = find_class(entry["create"])
            if cls is None or not _can_create(cls):
                raise Unrepeatable(entry["create"])
            known[label] = native_base(cls).__new__(cls)
            continue
        target = find(label)
        if "counted_to" in entry:
            if not objects.advance_counter(target, entry["counted_to"]):
                raise Unrepeatable(label)
            continue
        if "attributes" in entry:
            members = {name: member_of(stored) for name, stored in entry["attributes"]}
            objects.write_attributes(target, entry["removed"], members)
            continue
        current = objects.read_items(target)
        if "entries" in entry and isinstance(current, dict):
            members = {key: member_of(stored) for key, stored in entry["entries"]}
            objects.write_entries(target, entry["removed"], members)
        elif "elements" in entry and isinstance(current, set):
            objects.write_items(
                target, current.difference(entry["removed"]).union(entry["elements"])
            )
        elif "items" in entry and isinstance(current, list):
            items = []
            for stored in entry["items"]:
                if "kept" in stored:
                    start, stop = stored["kept"]
                    items += current[start:stop]
                else:
                    items.append(member_of(stored))
            objects.write_items(target, items)
        else:
            raise Unrepeatable(label)
