"""Compares two series of requests, without comparing the messages that they repeat again."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeAlias

from runback.core.compare.difference import ABSENT, Difference, first_difference
from runback.core.series.requests import GrowingList, with_value_at
from runback.core.values.nodes import Path, Tree

IsIgnored: TypeAlias = Callable[[str, Tree, Tree], bool]

_AGREEMENTS_KEPT = 8
_MARK: Tree = {}
"""Stands for a conversation that differs, to find out whether another field differs before it."""


class Side(NamedTuple):
    """A value whose conversation is held apart. `path` is None if `outline` is all of it."""

    outline: Tree
    path: tuple[str, ...] | None
    messages: GrowingList[Any]


class _Agreement(NamedTuple):
    """How many leading messages of two conversations did not differ, at these versions."""

    key: tuple[GrowingList[Any], GrowingList[Any], Hashable]
    versions: tuple[int, int]
    length: int


class ConversationComparer:
    def __init__(self, as_tree: Callable[[Any], Tree] = lambda message: message) -> None:
        self._as_tree = as_tree
        self._agreements: deque[_Agreement] = deque(maxlen=_AGREEMENTS_KEPT)

    def first_difference(
        self,
        one: Side,
        other: Side,
        root: Path = (),
        is_ignored: IsIgnored = lambda *_: False,
        rules: Hashable = None,
    ) -> Difference | None:
        """Returns what `first_difference` gives for the two whole values.

        Calls with equal `rules` must have an `is_ignored` that ignores the same.
        """
        path = one.path
        if path is None or path != other.path:
            return first_difference(self._whole(one), self._whole(other), root, is_ignored)
        found = self._in_messages(one.messages, other.messages, (*root, *path), is_ignored, rules)
        if found is None:
            return first_difference(one.outline, other.outline, root, is_ignored)

        def is_ignored_unless_marked(place: str, expected: Tree, got: Tree) -> bool:
            return got is not _MARK and is_ignored(place, expected, got)

        marked = with_value_at(other.outline, path, [_MARK])
        first = first_difference(one.outline, marked, root, is_ignored_unless_marked)
        return first if first and first.got is not _MARK else found

    def _whole(self, side: Side) -> Tree:
        if side.path is None:
            return side.outline
        return with_value_at(side.outline, side.path, list(map(self._as_tree, side.messages.items)))

    def _in_messages(
        self,
        one: GrowingList[Any],
        other: GrowingList[Any],
        path: Path,
        is_ignored: IsIgnored,
        rules: Hashable,
    ) -> Difference | None:
        key = one, other, (path, rules)
        index = 0
        if known := next((each for each in self._agreements if each.key == key), None):
            self._agreements.remove(known)
            unchanged = map(GrowingList.unchanged_since, (one, other), known.versions)
            index = min(known.length, *unchanged)
        found = None
        while index < max(len(one.items), len(other.items)):
            pair = self._message(one, index), self._message(other, index)
            if found := first_difference(*pair, (*path, index), is_ignored):
                break
            index += 1
        self._agreements.append(_Agreement(key, (one.version, other.version), index))
        return found

    def _message(self, messages: GrowingList[Any], index: int) -> Tree:
        return self._as_tree(messages.items[index]) if index < len(messages.items) else ABSENT
