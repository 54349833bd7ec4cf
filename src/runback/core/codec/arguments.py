"""Encodes a step's arguments in time that follows what is new in them.

Every model call is handed the whole conversation again. So the encoder keeps, for each item of a
long list, its bytes and a *shadow*: a copy of its containers that shares its strings. Comparing
an item with its shadow runs in C, skips shared strings by identity, and still notices an old
message that was edited in place. The same comparison tells whether the step edited an argument.
"""

from __future__ import annotations

from itertools import accumulate
from typing import Any, NamedTuple

import msgspec

from runback.core.codec.encode import MAX_BYTES, Walk, has_plain_keys
from runback.core.values.nodes import Tree, UnserializableField, serialise
from runback.core.values.rope import Rope

_LONG = 8
_BLOCK = 32
_SEARCH_DEPTH = 3
_SHADOW_DEPTH = 12
_MAX_LISTS = 64
_PLACE = msgspec.Raw(b"\0")
_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_UNKNOWN = object()
"""The shadow of anything but JSON data. It equals nothing, so such items are encoded afresh."""


class _Number:
    """Unlike a bare number, tells `1` from `1.0` and `True`."""

    __slots__ = ("_value",)

    def __init__(self, value: float) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        value = self._value
        return other is value or (type(other) is type(value) and other == value != 0)


def _shadow(value: Any, depth: int = 0) -> Any:
    cls = type(value)
    if cls is dict and depth < _SHADOW_DEPTH:
        shadow = value.copy()
        for key, item in shadow.items():
            if type(key) is not str:
                return _UNKNOWN
            if type(item) is not str:
                shadow[key] = _shadow(item, depth + 1)
        return shadow
    if cls is list and depth < _SHADOW_DEPTH:
        return [_shadow(item, depth + 1) for item in value]
    if cls is str or value is None:
        return value
    return _Number(value) if cls in (int, float, bool) else _UNKNOWN


def _same(shadow: Any, value: Any) -> bool:
    try:
        return (shadow == value) is True
    except Exception:
        return False


class _Block(msgspec.Struct, frozen=True):
    """Some neighbouring items of a long list, with a comma before each but the list's first."""

    identities: list[int]
    shadows: list[Any]
    parts: list[bytes]
    """One for each item, so that a message is searched for secrets once, wherever it moves."""
    starts: list[int] | None = None
    """Where the items lie, once they are joined into one part."""

    def joined(self) -> _Block:
        starts = [0, *accumulate(map(len, self.parts))]
        return _Block(self.identities, self.shadows, [b"".join(self.parts)], starts)

    def encoded(self, at: int) -> bytes:
        starts = self.starts
        return self.parts[0][starts[at] : starts[at + 1]] if starts else self.parts[at]


_NO_BLOCK = _Block([], [], [])


class Arguments(NamedTuple):
    step: str
    values: dict[str, Any]
    rope: Rope
    unserializable: tuple[UnserializableField, ...]
    shadow: Any


class _LongList:
    """The shadow of a long list."""

    __slots__ = ("_blocks",)

    def __init__(self, blocks: list[_Block]) -> None:
        self._blocks = blocks

    def __eq__(self, other: object) -> bool:
        if type(other) is not list:
            return False
        start = 0
        for block in self._blocks:
            if block.shadows != other[start : start + _BLOCK]:
                return False
            start += _BLOCK
        return start >= len(other)


class ArgumentEncoder:
    def __init__(self) -> None:
        self._lists: dict[tuple[str, ...], list[_Block]] = {}

    def encode(self, step: str, values: dict[str, Any]) -> Arguments:
        walk = Walk()
        lists: list[list[_Block]] = []
        tree, shadow = self._visit(walk, values, (step,), lists)
        parts = [serialise(tree)]
        if lists:
            # JSON never holds a bare zero byte, so one can mark the place of each long list.
            first, *rest = parts[0].replace(b"\0", b"[\0]").split(b"\0")
            parts = [first]
            for blocks, following in zip(lists, rest, strict=True):
                for block in blocks:
                    parts += block.parts
                parts.append(following)
        rope = Rope(parts)
        if walk.holed or rope.size > MAX_BYTES:
            encoded = walk.seal(msgspec.Raw(bytes(rope)))
            return Arguments(step, values, Rope([encoded.data]), encoded.unserializable, shadow)
        return Arguments(step, values, rope, (), shadow)

    def edited(self, arguments: Arguments) -> dict[str, Any]:
        """The arguments that no longer hold what they held when they were encoded."""
        if _same(arguments.shadow, arguments.values):
            return {}
        old, new = bytes(arguments.rope), bytes(self.encode(arguments.step, arguments.values).rope)
        if old == new:
            return {}
        before, after = _fields(old), _fields(new)
        return {
            name: value
            for name, value in arguments.values.items()
            if before.get(name) != after.get(name)
        }

    def _visit(
        self, walk: Walk, value: Any, place: tuple[str, ...], lists: list[list[_Block]]
    ) -> tuple[Tree, Any]:
        cls = type(value)
        if cls is list and len(value) >= _LONG:
            blocks = _blocks(walk, value, self._lists.get(place, []))
            if len(self._lists) >= _MAX_LISTS:
                self._lists.clear()
            self._lists[place] = blocks
            lists.append(blocks)
            return _PLACE, _LongList(blocks)
        if cls is dict and len(place) <= _SEARCH_DEPTH and has_plain_keys(tree := value.copy()):
            shadow = tree.copy()
            for key, item in tree.items():
                if type(item) is not str or not item.isascii():
                    tree[key], shadow[key] = self._visit(walk, item, (*place, key), lists)
            return tree, shadow
        return _visit_whole(walk, value)


def _blocks(walk: Walk, values: list[Any], last: list[_Block]) -> list[_Block]:
    blocks = []
    for index, start in enumerate(range(0, len(values), _BLOCK)):
        old, items = last[index] if index < len(last) else _NO_BLOCK, values[start : start + _BLOCK]
        known = len(old.shadows)
        if known == _BLOCK and _same(old.shadows, items):
            # It is full and has stayed as it was, so it is likely to stay.
            blocks.append(old if old.starts else old.joined())
        elif known < _BLOCK and _same(old.shadows, items[:known]):
            blocks.append(_extended(walk, old, items[known:], start + known, {}))
        else:
            near = last[max(index - 1, 0) : index + 2]
            moved = {key: (block, at) for block in near for at, key in enumerate(block.identities)}
            blocks.append(_extended(walk, _NO_BLOCK, items, start, moved))
    return blocks


def _extended(
    walk: Walk, block: _Block, items: list[Any], start: int, moved: dict[int, tuple[_Block, int]]
) -> _Block:
    """`moved` says where to look for an item that was in the list before, at another place."""
    identities, shadows = list(map(id, items)), block.shadows[:]
    parts = list(map(block.encoded, range(len(shadows)))) if block.starts else block.parts[:]
    for place, item in enumerate(items):
        source, at = moved.get(identities[place], (None, 0))
        if source and _same(source.shadows[at], item):
            shadow, data = source.shadows[at], source.encoded(at)
        else:
            tree, shadow = _visit_whole(walk, item)
            data = serialise(tree)
        shadows.append(shadow)
        if data.startswith(b",") != bool(start + place):
            data = b"," + data if start + place else data[1:]
        parts.append(data)
    block = _Block(block.identities + identities, shadows, parts)
    # A text may say that the next one is a secret, as in `"api_key", "..."`.
    return block.joined() if str in map(type, shadows) else block


def _visit_whole(walk: Walk, value: Any) -> tuple[Tree, Any]:
    tree = walk.whole(value)
    # A list or dict that came out as a hole may contain itself, and its shadow would not end.
    return tree, _shadow(value) if type(tree) is type(value) and not walk.holed else _UNKNOWN
