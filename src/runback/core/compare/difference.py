"""Finds where two stored values differ."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import msgspec

from runback.core.redaction import are_alike
from runback.core.values.nodes import UNSTORABLE, Path, Tree, descend, format_path, tag_of

ABSENT: Tree = {"$runback": "absent"}
"""Stands for the side of a difference that has no such key or item."""

_UNORDERED = ("set", "frozenset", "dict")

canonical = msgspec.json.Encoder(order="sorted").encode
"""JSON that is the same whatever the order of a dict's keys."""

Excuse = Callable[[str, Tree, Tree], bool]
"""Given a path and both values, says whether that difference does not count."""


class Difference(msgspec.Struct, frozen=True):
    path: str
    expected: Tree
    got: Tree


def first_difference(
    expected: Tree, got: Tree, path: Path = (), mark_optional: Excuse | None = None
) -> Difference | None:
    """The first field that differs. The order of a dict's keys or a set's members is none, but
    `1`, `1.0` and `True` all differ."""
    if type(expected) is type(got) and canonical(expected) == canonical(got):
        return None
    if type(expected) is list and type(got) is list:
        pairs: Any = (
            (_item(expected, index), _item(got, index), (*path, index))
            for index in range(max(len(expected), len(got)))
        )
    elif type(expected) is dict and type(got) is dict and _alike(expected, got):
        if tag_of(expected) in _UNORDERED:
            expected, got = _sorted(expected), _sorted(got)
        pairs = (
            (expected.get(key, ABSENT), got.get(key, ABSENT), descend(expected, key, path))
            for key in {**expected, **got}
        )
    elif are_alike(expected, got) or _has_become_storable(expected, got):
        return None
    else:
        found = Difference(format_path(path), expected, got)
        return None if mark_optional and mark_optional(found.path, expected, got) else found
    return next(
        filter(None, (first_difference(one, two, at, mark_optional) for one, two, at in pairs)),
        None,
    )


def _item(items: list[Tree], index: int) -> Tree:
    return items[index] if index < len(items) else ABSENT


def _alike(expected: dict[str, Tree], got: dict[str, Tree]) -> bool:
    form = tag_of(expected)
    return form == tag_of(got) and (form is None or expected.get("class") == got.get("class"))


def _has_become_storable(expected: Tree, got: Tree) -> bool:
    """The recording names only the value's class, and reports the rest as a gap."""
    if tag_of(expected) != UNSTORABLE or tag_of(got) is None:
        return False
    return str(expected.get("value")).startswith(f"{got.get('class')} is not a type")


def _sorted(node: dict[str, Tree]) -> dict[str, Tree]:
    return {**node, "value": sorted(node["value"], key=canonical)}
