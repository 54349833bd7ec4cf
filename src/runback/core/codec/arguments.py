"""Encodes a step's arguments in time proportional to what is new in them.

Every model call is passed the whole conversation again. So for each item of a long list, the
encoder caches the item's bytes and a *snapshot*: a copy of the item's lists and dicts that shares
its strings. An item that still equals its snapshot is not encoded again.

The comparison runs in C and skips shared strings by identity, yet it notices an old message that
was edited in place. The same comparison tells whether a step edited its arguments.

The bytes are always the same as those that `encode` gives for the same arguments.
"""

from __future__ import annotations

from itertools import accumulate
from typing import Any

import msgspec

from runback.core.codec.encode import INT_LIMIT, MAX_BYTES, TreeBuilder, has_plain_keys
from runback.core.values.nodes import TAG, Tree, UnserializableField, serialise
from runback.core.values.rope import Rope

_MIN_CACHED_ITEMS = 8
_ITEMS_PER_BLOCK = 32
_MAX_CACHED_LISTS = 64
_MAX_LIST_DEPTH = 3
"""How many dicts deep the encoder looks for long lists."""
_MAX_SNAPSHOT_DEPTH = 12

_BUILT_IN_TYPES = frozenset((str, bytes, int, float, tuple, dict, set, frozenset))
"""The built-in types that are stored as nodes, always or for some of their values."""

_LIST_MARKER = msgspec.Raw(b"\0")
"""Marks the position of a long list. Encoded JSON never holds a bare zero byte."""
_NO_SNAPSHOT = object()
"""The snapshot of anything but JSON data. It equals nothing, so such an item is always encoded."""

_split_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class Arguments(msgspec.Struct, frozen=True):
    """A step's arguments, with their encoding and their snapshot from the same moment."""

    step: str
    values: dict[str, Any]
    rope: Rope
    unserializable: tuple[UnserializableField, ...]
    snapshot: Any
    is_plain: bool
    """Whether the arguments hold nothing but built-in types."""


class ArgumentEncoder:
    """Encodes the arguments of one run's steps."""

    def __init__(self) -> None:
        self._cache: dict[tuple[str, ...], _CachedList] = {}
        """The latest long list at each path. A path is a step's name followed by dict keys."""

    def encode(self, step: str, values: dict[str, Any]) -> Arguments:
        builder = TreeBuilder()
        long_lists: list[list[_Block]] = []
        tree, snapshot = self._visit(builder, values, (step,), long_lists)
        outline = serialise(tree)
        rope = Rope(_with_lists_inserted(outline, long_lists) if long_lists else [outline])
        if builder.has_unserializable or rope.size > MAX_BYTES:
            encoded = builder.finish(msgspec.Raw(bytes(rope)))
            rope = Rope([encoded.data])
            return Arguments(step, values, rope, encoded.unserializable, snapshot, is_plain=False)
        is_plain = _BUILT_IN_TYPES.issuperset(builder.classes.values())
        return Arguments(step, values, rope, (), snapshot, is_plain)

    def edited(self, arguments: Arguments) -> dict[str, Any]:
        """Returns the arguments that have changed since they were encoded, by name."""
        if _matches(arguments.snapshot, arguments.values):
            return {}
        old = bytes(arguments.rope)
        new = bytes(self.encode(arguments.step, arguments.values).rope)
        if old == new:
            return {}
        old_fields, new_fields = _split_fields(old), _split_fields(new)
        return {
            name: value
            for name, value in arguments.values.items()
            if old_fields.get(name) != new_fields.get(name)
        }

    def _visit(
        self,
        builder: TreeBuilder,
        value: Any,
        path: tuple[str, ...],
        long_lists: list[list[_Block]],
    ) -> tuple[Tree, Any]:
        """Returns a value's tree and snapshot.

        Each long list is appended to `long_lists`, and leaves only a marker in the tree.
        """
        if type(value) is list and len(value) >= _MIN_CACHED_ITEMS:
            # The entry is taken out while it is in use, because another thread may want it too.
            cached = self._cache.pop(path, None) or _CachedList()
            blocks = cached.update(builder, value)
            if len(self._cache) >= _MAX_CACHED_LISTS:
                self._cache.clear()
            self._cache[path] = cached
            long_lists.append(blocks)
            return _LIST_MARKER, _ListSnapshot(blocks)
        tree = value.copy() if type(value) is dict and len(path) <= _MAX_LIST_DEPTH else None
        if tree is None or not has_plain_keys(tree):
            data, snapshot = _bytes_and_snapshot(builder, value)
            return msgspec.Raw(data), snapshot
        snapshot = tree.copy()
        for key, item in tree.items():
            # The most common arguments are their own trees, and need no visit.
            cls = type(item)
            if item is None or (cls is str and item.isascii()):
                continue
            if cls is bool or ((cls is int or cls is float) and abs(item) < INT_LIMIT):
                snapshot[key] = _NumberSnapshot(item)
            else:
                tree[key], snapshot[key] = self._visit(builder, item, (*path, key), long_lists)
        return tree, snapshot


class _Block(msgspec.Struct, frozen=True):
    """Consecutive items of a long list. A comma precedes each item's bytes, except at index 0."""

    item_ids: list[int]
    snapshots: list[Any]
    parts: list[bytes]
    """One part for each item, so that redaction searches a message once even if it moves."""
    offsets: list[int] | None = None
    """Where each item starts, if the parts have been joined into one."""

    def joined(self) -> _Block:
        offsets = [0, *accumulate(map(len, self.parts))]
        return _Block(self.item_ids, self.snapshots, [b"".join(self.parts)], offsets)

    def item_bytes(self, index: int) -> bytes:
        if self.offsets:
            return self.parts[0][self.offsets[index] : self.offsets[index + 1]]
        return self.parts[index]


_EMPTY_BLOCK = _Block([], [], [])


def _with_lists_inserted(outline: bytes, long_lists: list[list[_Block]]) -> list[bytes]:
    """Returns the parts of a value, with each marker in its outline replaced by a long list."""
    first, *rest = outline.replace(b"\0", b"[\0]").split(b"\0")
    parts = [first]
    for blocks, following in zip(long_lists, rest, strict=True):
        for block in blocks:
            parts += block.parts
        parts.append(following)
    return parts


class _CachedList(msgspec.Struct):
    """The list that was last encoded at one path."""

    blocks: list[_Block] = []
    settled: list[Any] = []
    """The snapshots of the leading blocks that have stopped changing, for a single comparison."""

    def update(self, builder: TreeBuilder, values: list[Any]) -> list[_Block]:
        """Returns the blocks of the list as it now is, and keeps them."""
        if not self._is_start_of(values):
            self.settled = []
        cached = self.blocks
        blocks = cached[: len(self.settled) // _ITEMS_PER_BLOCK]
        for start in range(len(self.settled), len(values), _ITEMS_PER_BLOCK):
            index = len(blocks)
            items = values[start : start + _ITEMS_PER_BLOCK]
            old = cached[index] if index < len(cached) else _EMPTY_BLOCK
            old_count = len(old.snapshots)
            if old_count == _ITEMS_PER_BLOCK and _matches(old.snapshots, items):
                # A full block that has not changed is unlikely to change, so its parts are joined.
                blocks.append(old if old.offsets else old.joined())
                if start == len(self.settled):
                    self.settled += old.snapshots
            elif old_count < _ITEMS_PER_BLOCK and _matches(old.snapshots, items[:old_count]):
                blocks.append(_extend_block(builder, old, items[old_count:], start + old_count, {}))
            else:
                # Items were edited, inserted or removed. The others are probably in a nearby block.
                old_positions = {
                    item_id: (block, position)
                    for block in cached[max(index - 1, 0) : index + 2]
                    for position, item_id in enumerate(block.item_ids)
                }
                blocks.append(_extend_block(builder, _EMPTY_BLOCK, items, start, old_positions))
        self.blocks = blocks
        return blocks

    def _is_start_of(self, values: list[Any]) -> bool:
        """Pads the snapshots to the list's length, which is cheaper than slicing the long list."""
        settled = self.settled
        count = len(settled)
        if not count:
            return True
        settled += values[count:]
        is_start = _matches(settled, values)
        del settled[count:]
        return is_start


def _extend_block(
    builder: TreeBuilder,
    block: _Block,
    items: list[Any],
    first_index: int,
    old_positions: dict[int, tuple[_Block, int]],
) -> _Block:
    """Returns a copy of the block with `items` appended.

    `first_index` is the index of `items[0]` in the whole list. `old_positions` says, by `id`, where
    the cache holds an item that has moved.
    """
    snapshots = block.snapshots.copy()
    if block.offsets:
        parts = list(map(block.item_bytes, range(len(snapshots))))
    else:
        parts = block.parts.copy()
    for index, item in enumerate(items, first_index):
        old_block, position = old_positions.get(id(item), (None, 0))
        if old_block and _matches(old_block.snapshots[position], item):
            snapshot = old_block.snapshots[position]
            data = old_block.item_bytes(position)
        else:
            data, snapshot = _bytes_and_snapshot(builder, item)
        if index == 0:
            data = data.removeprefix(b",")
        elif not data.startswith(b","):
            data = b"," + data
        snapshots.append(snapshot)
        parts.append(data)
    extended = _Block(block.item_ids + list(map(id, items)), snapshots, parts)
    # A string can reveal that the next string is a secret, as in `"api_key", "..."`. Redaction
    # searches each part on its own, so such items have to share a part.
    return extended.joined() if str in map(type, snapshots) else extended


class _NumberSnapshot(msgspec.Struct, eq=False):
    """Unlike a bare number, this tells `1` from `1.0` and `True`, and `0.0` from `-0.0`."""

    number: float

    def __eq__(self, other: object) -> bool:
        number = self.number
        if other is number:
            return True
        return type(other) is type(number) and other == number and number != 0


class _ListSnapshot(msgspec.Struct, eq=False):
    """The snapshot of a long list, which its blocks hold between them."""

    blocks: list[_Block]

    def __eq__(self, other: object) -> bool:
        if type(other) is not list:
            return False
        start = 0
        for block in self.blocks:
            if block.snapshots != other[start : start + _ITEMS_PER_BLOCK]:
                return False
            start += _ITEMS_PER_BLOCK
        return start >= len(other)


class _NotJson(Exception):
    """The value has a part that is stored as a node, or it nests too deeply for a snapshot."""


def _bytes_and_snapshot(builder: TreeBuilder, value: Any) -> tuple[bytes, Any]:
    try:
        snapshot = _snapshot(value, 0)
    except _NotJson:
        return serialise(builder.build(value)), _NO_SNAPSHOT
    try:
        # Taking the snapshot has shown that the value is its own tree, unless a string is invalid.
        return serialise(value), snapshot
    except (ValueError, TypeError, RuntimeError):
        data = serialise(builder.build(value))
        return data, _NO_SNAPSHOT if builder.has_unserializable else snapshot


def _snapshot(value: Any, depth: int) -> Any:
    cls = type(value)
    if cls is dict and depth < _MAX_SNAPSHOT_DEPTH:
        snapshot = value.copy()
        for key, item in snapshot.items():
            if type(key) is not str or key == TAG:
                raise _NotJson
            if type(item) is not str and item is not None:
                snapshot[key] = _snapshot(item, depth + 1)
        return snapshot
    if cls is list and depth < _MAX_SNAPSHOT_DEPTH:
        snapshot = value.copy()
        for index, item in enumerate(snapshot):
            if type(item) is not str:
                snapshot[index] = _snapshot(item, depth + 1)
        return snapshot
    if cls is str or value is None:
        return value
    if cls in (int, float, bool) and abs(value) < INT_LIMIT:
        return _NumberSnapshot(value)
    raise _NotJson


def _matches(snapshot: Any, value: Any) -> bool:
    """Compares safely with a value whose `__eq__` may raise, or may return an array."""
    try:
        return (snapshot == value) is True
    except Exception:
        return False
