"""Makes a scratch copy and the workspace that it stands for count as one place."""

from __future__ import annotations

import re
from collections.abc import Mapping

import msgspec

from runback.core.values.nodes import Tree, parse, serialise

_ESCAPED = re.compile('[\x00-\x1f"\\\\\ud800-\udfff]')


class PathMapping(msgspec.Struct, frozen=True):
    root: str
    copy: str
    directory: str
    """The agent's working folder."""
    moved_directory: str
    elsewhere: tuple[str, str] | None = None
    """For a run from another machine: the root and the working folder that its recording names."""
    aliases: dict[str, str] = {}
    """Private folders, each with the real one that it is recorded as. Nothing is moved there."""

    @property
    def _moves(self) -> dict[str, str]:
        return self._moves_from(*self.elsewhere or (self.root, self.directory))

    def _moves_from(self, root: str, directory: str) -> dict[str, str]:
        moves = {directory: self.moved_directory, root: self.copy}
        return {old: new for old, new in moves.items() if old not in (new, "/")}

    def moved(self, text: str) -> str:
        """The text with its paths in the copy."""
        raw = text.encode(errors="surrogateescape")
        moved = _substituted(raw, self._moves_from(self.root, self.directory))
        return moved.decode(errors="surrogateescape")

    @property
    def back(self) -> PathMapping:
        """From the copy to the original."""
        return PathMapping(self.copy, self.root, self.moved_directory, self.directory)

    def to_copy(self, data: bytes) -> bytes:
        return _substituted(data, self._moves)

    def to_original(self, data: bytes) -> bytes:
        return _substituted(data, {new: old for old, new in self._moves.items()} | self.aliases)

    def recorded(self, tree: Tree) -> Tree:
        return parse(self.to_original(serialise(tree)))


def _substituted(data: bytes, moves: Mapping[str, str]) -> bytes:
    # A path that JSON would escape cannot be swapped within encoded data.
    plain = {o.encode(): n.encode() for o, n in moves.items() if not _ESCAPED.search(o + n)}
    if not any(old in data for old in plain):
        return data
    olds = b"|".join(map(re.escape, sorted(plain, key=len, reverse=True)))
    whole = rb"(?:(?<![\w.-])|(?<=\\[nt]))(?:" + olds + rb")(?![\w-]|\.\w)"
    return re.sub(whole, lambda found: plain[found[0]], data)
