"""Finds the fields that the user's paths name, in a value and in JSON that its strings hold."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from contextlib import suppress

import msgspec

from runback.core.codec import TAG, Tree, parse
from runback.core.redaction.streams import Stream, is_stream, may_hold_stream
from runback.core.values.nodes import Path, descend, format_path

_STEP = re.compile(r"""\.?(\*|[^.\[\]*\s:]+)|\[(\*|\d+|"(?:[^"\\]|\\.)*")\]""")


def is_path(path: str) -> bool:
    return bool(path) and not _STEP.sub("", path)


class Fields:
    """A path fits at any depth and in any letter case, and `*` stands for any key or index."""

    def __init__(self, paths: Sequence[str]) -> None:
        patterns = [re.escape(path).replace(r"\*", r"[^.\[\]]*") for path in paths]
        self._fits = re.compile(rf"(?:^|\.|(?=\[))(?:{'|'.join(patterns)})$", re.IGNORECASE).search
        names = (re.findall(r"[A-Za-z]+", re.sub("^(in|out)put", "", path)) for path in paths)
        self._signs = [found[-1].lower().encode() if found else b"" for found in names]
        ends = {re.split(r"[.\[]", path)[-1].lower() for path in paths}
        self._ends = ends if all(end.isidentifier() for end in ends) else None

    def may_be_in(self, data: bytes) -> bool:
        lowered = data.lower()
        return any(sign in lowered for sign in self._signs) or bool(may_hold_stream(data))

    def hidden(self, tree: Tree, path: Path, hide: Callable[[Tree], Tree]) -> Tree:
        """The tree with `hide` applied to each string and number in such a field. Those within a
        string are only shown to it."""
        may_fit = path and (self._ends is None or str(path[-1]).lower() in self._ends)
        if may_fit and self._fits(format_path(path)):
            return _each_leaf(tree, hide)
        if type(tree) is dict:
            return {k: self.hidden(v, descend(tree, k, path), hide) for k, v in tree.items()}
        if type(tree) is list:
            return [self.hidden(item, (*path, at), hide) for at, item in enumerate(tree)]
        if type(tree) is str and is_stream(tree):
            for content in Stream(tree).contents():
                with suppress(RecursionError):
                    self.hidden(content, path, hide)
        elif type(tree) is str and tree.lstrip()[:1] in ("{", "["):
            try:
                self.hidden(parse(tree), path, hide)
            except (msgspec.MsgspecError, RecursionError):
                return tree
        return tree


def _each_leaf(tree: Tree, hide: Callable[[Tree], Tree]) -> Tree:
    if type(tree) is dict:
        kept = (TAG, "class") if TAG in tree else ()
        return {key: v if key in kept else _each_leaf(v, hide) for key, v in tree.items()}
    if type(tree) is list:
        return [_each_leaf(item, hide) for item in tree]
    return hide(tree) if type(tree) in (str, int, float) else tree
