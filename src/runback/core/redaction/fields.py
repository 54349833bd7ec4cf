"""Finds the fields that redaction paths name, in a value and in JSON inside the value's strings."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from contextlib import suppress

import msgspec

from runback.core.redaction.streams import EventStream, is_stream, may_hold_stream
from runback.core.values.nodes import TAG, Path, Tree, descend, format_path, parse, path_pattern

_PATH_SEGMENT = re.compile(r"""\.?(\*|[^.\[\]*\s:]+)|\[(\*|\d+|"(?:[^"\\]|\\.)*")\]""")


def is_path(path: str) -> bool:
    return bool(path) and not _PATH_SEGMENT.sub("", path)


class FieldPaths:
    """A path matches at any depth and in any letter case, and `*` stands for any key or index."""

    def __init__(self, paths: Sequence[str]) -> None:
        alternatives = "|".join(map(path_pattern, paths))
        self._pattern = re.compile(rf"(?:^|\.|(?=\[))(?:{alternatives})$", re.IGNORECASE)
        self._keywords = [_keyword_of(path) for path in paths]
        last_keys = {re.split(r"[.\[]", path)[-1].lower() for path in paths}
        self._last_keys = last_keys if all(map(str.isidentifier, last_keys)) else None
        """The keys in which the paths end. None if a path ends in a wildcard or an index."""

    def may_be_in(self, data: bytes) -> bool:
        return any(map(data.lower().__contains__, self._keywords)) or bool(may_hold_stream(data))

    def redact(self, tree: Tree, path: Path, redact_leaf: Callable[[Tree], Tree]) -> Tree:
        """Returns the tree with `redact_leaf` applied to each string and number in a named field.

        A string that holds JSON is returned unchanged, but `redact_leaf` is still called for the
        named fields inside it. That makes their values known secrets, which are replaced later.
        """
        may_match = path and (self._last_keys is None or str(path[-1]).lower() in self._last_keys)
        if may_match and self._pattern.search(format_path(path)):
            return _map_leaves(tree, redact_leaf)
        if type(tree) is dict:
            return {
                key: self.redact(item, descend(tree, key, path), redact_leaf)
                for key, item in tree.items()
            }
        if type(tree) is list:
            return [
                self.redact(item, (*path, index), redact_leaf) for index, item in enumerate(tree)
            ]
        if type(tree) is str and is_stream(tree):
            for content in EventStream(tree).contents():
                with suppress(RecursionError):
                    self.redact(content, path, redact_leaf)
        elif type(tree) is str and tree.lstrip().startswith(("{", "[")):
            with suppress(msgspec.MsgspecError, RecursionError):
                self.redact(parse(tree), path, redact_leaf)
        return tree


def _keyword_of(path: str) -> bytes:
    """A word that any value with this field contains. It is empty if the path has no word."""
    words = re.findall(r"[A-Za-z]+", re.sub("^(in|out)put", "", path))
    return words[-1].lower().encode() if words else b""


def _map_leaves(tree: Tree, function: Callable[[Tree], Tree]) -> Tree:
    if type(tree) is dict:
        structural_keys = (TAG, "class") if TAG in tree else ()
        return {
            key: item if key in structural_keys else _map_leaves(item, function)
            for key, item in tree.items()
        }
    if type(tree) is list:
        return [_map_leaves(item, function) for item in tree]
    return function(tree) if type(tree) in (str, int, float) else tree
