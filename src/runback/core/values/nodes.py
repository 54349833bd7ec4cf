"""The stored shape of a value, and paths into it.

A value is stored as JSON. A part that JSON cannot represent is a *node*: an object such as
`{"$runback": "tuple", "value": [1, 2]}`, whose tag says how to rebuild the part.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, TypeAlias

import msgspec

TAG = "$runback"
UNSTORABLE = "unstorable"

Tree: TypeAlias = Any
"""A stored value as plain JSON data."""

Path: TypeAlias = tuple[str | int, ...]

parse = msgspec.json.Decoder().decode
serialise = msgspec.json.Encoder().encode


class UnserializableField(msgspec.Struct, frozen=True, array_like=True):
    """A part of a value that could not be stored."""

    path: str
    reason: str


class Encoded(msgspec.Struct, frozen=True):
    """A value as it is stored. When it is part of another value, its bytes are inserted as is."""

    data: bytes
    unserializable: tuple[UnserializableField, ...] = ()


def tag_of(tree: Tree) -> str | None:
    """The tag of a node, or None if the tree is not a node."""
    if type(tree) is dict and TAG in tree:
        return str(tree[TAG])
    return None


def descend(tree: dict[str, Tree], key: str, path: Path) -> Path:
    """The path to `tree[key]`. A node's `value` adds nothing, so paths read like Python's."""
    return path if key == "value" and TAG in tree else (*path, key)


def format_path(path: Path) -> str:
    """Formats a path as people write it: `messages[0].content`."""
    text = ""
    for part in path:
        if isinstance(part, str) and part.isidentifier():
            text += f".{part}" if text else part
        else:
            text += f"[{serialise(part).decode()}]"
    return text


def path_pattern(path: str) -> str:
    """A regular expression for a formatted path in which `*` stands for any key or index."""
    return re.escape(path).replace(r"\*", r"[^.\[\]]*")


def join_path(part: str, path: str) -> str:
    """Puts `part` in front of a formatted path."""
    if not path or path.startswith("["):
        return part + path
    return f"{part}.{path}"


def unserializable_fields(tree: Tree, path: Path = ()) -> Iterator[UnserializableField]:
    if tag_of(tree) == UNSTORABLE:
        yield UnserializableField(format_path(path), tree["value"])
    elif type(tree) is dict:
        for key, child in tree.items():
            yield from unserializable_fields(child, descend(tree, key, path))
    elif type(tree) is list:
        for index, child in enumerate(tree):
            yield from unserializable_fields(child, (*path, index))


def nests_deeper_than(tree: Tree, limit: int) -> bool:
    """Whether parsed JSON has more than `limit` levels of lists and objects.

    The check goes level by level, so it is safe for a tree that would overflow Python's stack.
    """
    if type(tree) not in (dict, list):
        return False
    level: list[Any] = [tree]
    for _ in range(limit):
        groups = (each.values() if type(each) is dict else each for each in level)
        level = [child for group in groups for child in group if type(child) in (dict, list)]
        if not level:
            return False
    return True
