"""Translates paths between a workspace and the scratch copy in which a rerun works.

A rerun's values are translated back before they are matched or stored, so that they name the same
files as the recording does.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

import msgspec

from runback.core.values.nodes import Tree, parse, serialise

_ESCAPED_IN_JSON = re.compile('[\x00-\x1f"\\\\\ud800-\udfff]')
_START_OF_PATH = rb"(?:(?<![\w.-])|(?<=\\[nt]))"
_END_OF_NAME = rb"(?![\w-]|\.\w)"


class PathMapping(msgspec.Struct, frozen=True):
    root: str
    """The real workspace."""
    copy: str
    """The scratch copy of `root`."""
    directory: str
    """The agent's real working folder."""
    moved_directory: str
    """The agent's working folder in the rerun."""
    elsewhere: tuple[str, str] | None = None
    """For a run from another machine: the root and the working folder that its recording names."""
    aliases: dict[str, str] = {}
    """Maps private folders to the real folders that they are recorded as, but not back."""

    @property
    def back(self) -> PathMapping:
        """The mapping from the copy to the original."""
        return PathMapping(self.copy, self.root, self.moved_directory, self.directory)

    def moved(self, text: str) -> str:
        """Returns the text with this machine's real paths replaced by paths in the copy."""
        replacements = self._replacements(self.root, self.directory)
        data = _replace_paths(text.encode(errors="surrogateescape"), replacements)
        return data.decode(errors="surrogateescape")

    def to_copy(self, data: bytes) -> bytes:
        """Returns an encoded value with the recording's paths replaced by paths in the copy."""
        return _replace_paths(data, self._recorded_to_copy())

    def to_original(self, data: bytes) -> bytes:
        """Returns an encoded value with the paths in the copy replaced by the recording's paths."""
        copy_to_recorded = {new: old for old, new in self._recorded_to_copy().items()}
        return _replace_paths(data, copy_to_recorded | self.aliases)

    def recorded(self, tree: Tree) -> Tree:
        """Does for JSON data what `to_original` does for bytes."""
        return parse(self.to_original(serialise(tree)))

    def _recorded_to_copy(self) -> dict[str, str]:
        root, directory = self.elsewhere or (self.root, self.directory)
        return self._replacements(root, directory)

    def _replacements(self, root: str, directory: str) -> dict[str, str]:
        pairs = {directory: self.moved_directory, root: self.copy}
        return {old: new for old, new in pairs.items() if old not in (new, "/")}


def _replace_paths(data: bytes, replacements: Mapping[str, str]) -> bytes:
    # A path that JSON would escape cannot be replaced inside encoded data.
    usable = {
        old.encode(): new.encode()
        for old, new in replacements.items()
        if not _ESCAPED_IN_JSON.search(old + new)
    }
    if not any(map(data.__contains__, usable)):
        return data
    longest_first = b"|".join(map(re.escape, sorted(usable, key=len, reverse=True)))
    pattern = _START_OF_PATH + b"(?:" + longest_first + b")" + _END_OF_NAME
    return re.sub(pattern, lambda match: usable[match[0]], data)
