"""Finds where two stored values differ."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import zip_longest

import msgspec

from runback.core.values.nodes import UNSTORABLE, Path, Tree, descend, format_path, tag_of

ABSENT: Tree = {"$runback": "absent"}
"""Stands for the side of a difference that has no such key or item."""

_UNORDERED_TAGS = ("set", "frozenset", "dict")

canonical = msgspec.json.Encoder(order="sorted").encode
"""Encodes JSON data so that the order of a dict's keys does not affect the bytes."""


class Difference(msgspec.Struct, frozen=True):
    path: str
    expected: Tree
    got: Tree


def first_difference(
    expected: Tree,
    got: Tree,
    path: Path = (),
    is_ignored: Callable[[str, Tree, Tree], bool] | None = None,
) -> Difference | None:
    """Returns the first field in which two values differ, or None if they agree.

    The order of a dict's keys or of a set's members does not count, but `1`, `1.0` and `True` all
    differ. `is_ignored` receives the path and both sides of each difference, and can dismiss it.
    """
    from runback.core.redaction import differ_only_by_redaction

    if type(expected) is type(got) and canonical(expected) == canonical(got):
        return None
    if _have_same_structure(expected, got):
        for expected_child, got_child, child_path in _paired_children(expected, got, path):
            if difference := first_difference(expected_child, got_child, child_path, is_ignored):
                return difference
        return None
    if differ_only_by_redaction(expected, got) or _has_become_storable(expected, got):
        return None
    difference = Difference(format_path(path), expected, got)
    if is_ignored and is_ignored(difference.path, expected, got):
        return None
    return difference


def _have_same_structure(expected: Tree, got: Tree) -> bool:
    """Whether both are lists, both are plain dicts, or both are nodes of the same tag and class."""
    if type(expected) is list:
        return type(got) is list
    if type(expected) is not dict or type(got) is not dict:
        return False
    tag = tag_of(expected)
    return tag == tag_of(got) and (tag is None or expected.get("class") == got.get("class"))


def _paired_children(expected: Tree, got: Tree, path: Path) -> Iterator[tuple[Tree, Tree, Path]]:
    if type(expected) is list:
        for index, (expected_item, got_item) in enumerate(
            zip_longest(expected, got, fillvalue=ABSENT)
        ):
            yield expected_item, got_item, (*path, index)
        return
    if tag_of(expected) in _UNORDERED_TAGS:
        expected, got = _sorted_node(expected), _sorted_node(got)
    for key in expected | got:
        yield expected.get(key, ABSENT), got.get(key, ABSENT), descend(expected, key, path)


def _has_become_storable(expected: Tree, got: Tree) -> bool:
    """Whether `got` is of a class that could not be stored when `expected` was recorded.

    The recording holds only the class's name, and already reports the missing value as a gap.
    """
    if tag_of(expected) != UNSTORABLE or tag_of(got) is None:
        return False
    return str(expected.get("value")).startswith(f"{got.get('class')} is not a type")


def _sorted_node(node: dict[str, Tree]) -> dict[str, Tree]:
    return {**node, "value": sorted(node["value"], key=canonical)}
