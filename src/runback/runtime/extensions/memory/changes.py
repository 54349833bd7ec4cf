"""The difference that a tool's call made to memory, as a value that can be stored and applied.

It is a list with one entry for each object that changed, under that object's label:

    {"object": "shop:cart", "items": [{"kept": [0, 2]}, {"value": "hat"}]}
    {"object": "shop:", "attributes": [["total", {"value": 30}]], "removed": []}

A new member is written as a `value` if that says all about it. One that is also held somewhere else
is written as a reference, `{"same_as": label}`, so that it stays one object. If it is new too, it
gets an entry of its own that says how to `create` it.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from runback.core.codec import encode_checked
from runback.core.codec.classes import find_class, has_finaliser, name_of, native_base
from runback.core.credentials import is_secret
from runback.runtime.extensions.memory import objects
from runback.runtime.extensions.memory.snapshot import MAX_OBJECTS, Copy, Snapshot

Entry = dict[str, Any]

_ABSENT = object()


class Unrepeatable(Exception):
    """A change that cannot be stored, or cannot be applied. Its argument is a label."""


class Changes:
    """Compares memory with a snapshot. `result` is what the tool returned."""

    def __init__(self, snapshot: Snapshot, result: Any) -> None:
        self.entries: list[Entry] = []
        self.changed: set[int] = set()
        """The `id` of each object that changed."""
        self.unstored: str | None = None
        """The label of something that did change, and that the entries lack."""
        self.unrepeatable = snapshot.unknown or snapshot.new_module()
        """The same, or the label of something that may have changed unseen."""
        self._connected: set[str] = set()
        self.opened: str | None = None
        """The label under which a new connection or client is kept."""
        self._snapshot = snapshot
        self._labels = {id(value): label for label, value in parts_of_result(result, snapshot)}
        self._labels.update(snapshot.labels)

        for label, read, before in snapshot.states:
            if read() == before:
                continue
            target = snapshot.objects.get(label)
            if (position := objects.position_of_counter(target)) is not None:
                self.changed.add(id(target))
                self.entries.append({"object": label, "counted_to": position})
            else:
                self.unrepeatable = self.unrepeatable or label
                if label not in snapshot.caches:
                    self.unstored = label
        if snapshot.iterator and not snapshot.names.isdisjoint(("next", "anext", "__next__")):
            self.unstored = snapshot.iterator
        edits = [edit for copy in snapshot.items if (edit := _edit_of_items(copy))]
        edits += [edit for copy in snapshot.attributes if (edit := self._edit_of_attributes(copy))]
        self._holders = self._count_holders(edits)
        for copy, part, removed, members in edits:
            self.changed.add(id(copy.target))
            try:
                self.entries.append(self._entry(copy.label, part, removed, members))
            except (Unrepeatable, RecursionError):
                self.unstored = copy.label
        self.unrepeatable = self.unrepeatable or self.unstored

    def without_connection_flags(self) -> list[Entry]:
        """For a step that is never run again. The connection that it opened will not be there, so
        a flag such as `is_ready` must not say that it is."""
        entries = []
        for entry in self.entries:
            if entry["object"] in self._connected and "attributes" in entry:
                kept = [pair for pair in entry["attributes"] if pair[1].get("value") is not True]
                entry = entry | {"attributes": kept}
            entries.append(entry)
        return entries

    def _edit_of_attributes(self, copy: Copy) -> _Edit | None:
        before, after = copy.before, objects.read_attributes(copy.target)
        if _is_identical(before, after):
            return None
        is_used = self._snapshot.is_used
        removed = [name for name in before if name not in after and is_used(copy, name)]
        members = {}
        for name, value in after.items():
            if before.get(name, _ABSENT) is value or not is_used(copy, name):
                continue
            if objects.is_resource(type(value)) and not objects.state_reader(value):
                self.opened = f"{copy.label}{'' if copy.label.endswith(':') else '.'}{name}"
                self._connected.add(copy.label)
            else:
                members[name] = value
        return (copy, "attributes", removed, members) if removed or members else None

    def _count_holders(self, edits: list[_Edit]) -> Counter[int]:
        """For each new object, in how many places it is held."""
        counts: Counter[int] = Counter()
        queue = [member for *_, members in edits for member in _values(members)]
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
                # Redaction would not see this name beside its value.
                if type(key) is str and type(value) is str and is_secret(key):
                    raise Unrepeatable(key)
                pairs.append([_by_value(key), self._stored(value)])
            except Unrepeatable:
                is_name = part == "attributes"
                self.unstored = f"{label.removesuffix(':')}.{key}" if is_name else label
        return {"object": label, part: pairs, "removed": _by_value(removed)}

    def _stored(self, value: Any) -> Entry:
        if type(value) is _Kept:
            return {"kept": [value.start, value.stop]}
        if objects.is_constant(type(value)):
            return {"value": _by_value(value)}
        if id(value) in self._labels:
            return {"same_as": self._labels[id(value)]}
        if self._stands_alone(value) and not encode_checked(value).unserializable:
            return {"value": value}
        if type(value) is tuple:
            return {"tuple": [self._stored(item) for item in value]}
        return {"same_as": self._create(value)}

    def _stands_alone(self, value: Any) -> bool:
        if objects.is_constant(type(value)):
            return True
        is_shared = id(value) in self._labels or self._holders[id(value)] > 1
        if is_shared and type(value) not in (tuple, frozenset):
            return False
        return all(self._stands_alone(member) for _, member in _members(value))

    def _create(self, value: Any) -> str:
        cls = type(value)
        if not _can_create(cls):
            raise Unrepeatable(name_of(cls))
        label = self._labels[id(value)] = f"new {len(self._labels)}"
        self.entries.append({"object": label, "create": name_of(cls)})
        items = objects.read_items(value)
        if items is not None:
            part = {dict: "entries", list: "items", set: "elements"}[type(items)]
            self.entries.append(self._entry(label, part, [], items))
        if cls not in (dict, list, set):
            self.entries.append(
                self._entry(label, "attributes", [], objects.read_attributes(value))
            )
        return label


class _Kept:
    """A stretch of a list that stays as it was."""

    def __init__(self, start: int, stop: int) -> None:
        self.start, self.stop = start, stop


_Edit = tuple[Copy, str, list[Any], Any]
"""The object, which part of it changed, the keys that it lost, and its new members."""


def _is_identical(before: Any, after: Any) -> bool:
    if len(before) != len(after):
        return False
    if type(before) is set:
        return bool(before == after)
    has_same_keys = all(map(operator.is_, before, after))
    if type(before) is list:
        return has_same_keys
    return has_same_keys and all(map(operator.is_, before.values(), after.values()))


def _edit_of_items(copy: Copy) -> _Edit | None:
    before, after = copy.before, objects.read_items(copy.target)
    if _is_identical(before, after):
        return None
    if isinstance(after, set):
        return copy, "elements", list(before - after), list(after - before)
    if isinstance(after, list):
        return copy, "items", [], _with_kept_ends(before, after)
    assert after is not None
    kept = [key for key in before if key in after]
    if kept != list(after)[: len(kept)]:
        # The order changed, so every key is set again.
        return copy, "entries", list(before), after
    changed = {key: item for key, item in after.items() if before.get(key, _ABSENT) is not item}
    return copy, "entries", [key for key in before if key not in after], changed


def _with_kept_ends(before: list[Any], after: list[Any]) -> list[Any]:
    head = _common_length(before, after)
    tail = _common_length(reversed(before[head:]), reversed(after[head:]))
    items = after[head : len(after) - tail]
    if head:
        items.insert(0, _Kept(0, head))
    if tail:
        items.append(_Kept(len(before) - tail, len(before)))
    return items


def _common_length(one: Iterable[Any], other: Iterable[Any]) -> int:
    count = 0
    for is_same in map(operator.is_, one, other):
        if not is_same:
            break
        count += 1
    return count


def _values(members: Any) -> Iterable[Any]:
    values = members.values() if isinstance(members, dict) else members
    return (value for value in values if type(value) is not _Kept)


def _members(value: Any) -> Iterator[tuple[str, Any]]:
    """What an object holds, each with the text that it adds to a label."""
    items = list(value) if type(value) is tuple else objects.read_items(value)
    if isinstance(items, dict):
        yield from ((f"[{place}]", item) for place, item in enumerate(items.values()))
    elif isinstance(items, list):
        yield from ((f"[{place}]", item) for place, item in enumerate(items))
    if type(value) not in (dict, list, tuple, set) and _can_create(type(value)):
        attributes = objects.read_attributes(value)
        yield from ((f".{name}", attributes[name]) for name in sorted(attributes))


def _can_create(cls: type) -> bool:
    """Whether an empty instance, given its members, is all that there is to one."""
    is_laid_out_plainly = native_base(cls) in (object, dict, list, set) and cls is not object
    return is_laid_out_plainly and not has_finaliser(cls) and not objects.is_resource(cls)


def _by_value(value: Any) -> Any:
    if encode_checked(value).unserializable:
        raise Unrepeatable(name_of(type(value)))
    return value


def parts_of_result(result: Any, snapshot: Snapshot) -> Iterator[tuple[str, Any]]:
    """A tool often keeps what it returns. The served result then has to be that same object."""
    queue = [("the result", result)]
    seen: set[int] = set()
    for label, value in queue:
        is_known = id(value) in seen or id(value) in snapshot.labels
        if is_known or objects.is_constant(type(value)) or len(seen) > MAX_OBJECTS:
            continue
        seen.add(id(value))
        yield label, value
        queue.extend((label + place, member) for place, member in _members(value))


def apply(entries: list[Entry], snapshot: Snapshot, result: Any) -> None:
    """Makes the recorded changes to the memory in this snapshot, around a served `result`."""
    _apply(entries, dict(parts_of_result(result, snapshot)) | snapshot.objects)


def apply_each(entries: list[Entry], snapshot: Snapshot, result: Any) -> str | None:
    """Makes those changes that can be made, and names an object for which one cannot."""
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

    def revived(stored: Entry) -> Any:
        if "same_as" in stored:
            return find(stored["same_as"])
        return tuple(map(revived, stored["tuple"])) if "tuple" in stored else stored["value"]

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
            members = {name: revived(stored) for name, stored in entry["attributes"]}
            objects.write_attributes(target, entry["removed"], members)
            continue
        now = objects.read_items(target)
        if "entries" in entry and isinstance(now, dict):
            members = {key: revived(stored) for key, stored in entry["entries"]}
            objects.write_entries(target, entry["removed"], members)
        elif "elements" in entry and isinstance(now, set):
            objects.write_items(target, now.difference(entry["removed"]).union(entry["elements"]))
        elif "items" in entry and isinstance(now, list):
            items = []
            for stored in entry["items"]:
                items += now[slice(*stored["kept"])] if "kept" in stored else [revived(stored)]
            objects.write_items(target, items)
        else:
            raise Unrepeatable(label)
