"""How a snapshot is laid out in the store: a head, and under it one tree for each folder.

Names are bytes, since not every file name is text. Times are kept only for gaps, so that equal
folders have equal digests. A *gap* is an entry that could not be captured.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Literal, NamedTuple, TypeVar

import msgspec

from runback.store.database import Damaged
from runback.store.objects import Objects
from runback.workspace.names import is_allowed
from runback.workspace.rules import OuterRules

MAX_DEPTH = 128
"""Each level of a walk holds a few stack frames and an open folder."""

_T = TypeVar("_T")


class TreeEntry(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    name: bytes
    kind: Literal["file", "link", "folder", "gap"]
    data: bytes = b""
    """The digest of a file's content or of a folder's tree, or where a link points."""
    mode: int = 0
    reason: str = ""
    """Why a gap could not be captured."""
    size_and_time: tuple[int, int] | None = None
    """A gap's size and mtime, which show whether it has changed. None for a special file."""


class Tree(msgspec.Struct, frozen=True, array_like=True):
    entries: list[TreeEntry]
    ignored: list[bytes]
    rules: bytes
    """The text of the folder's .gitignore, which may itself be ignored."""
    repository: bytes | None
    """If a nested repository starts here, its rules, which replace the rules from above."""


class SnapshotHead(msgspec.Struct, frozen=True, array_like=True, tag="snapshot 1"):
    tree: bytes
    outer: OuterRules
    gaps: list[tuple[bytes, str]]


class Listing(NamedTuple):
    """A tree whose names were checked."""

    entries: Mapping[str, TreeEntry] = {}
    ignored: frozenset[str] = frozenset()
    rules: bytes = b""
    repository: bytes | None = None


encode = msgspec.msgpack.Encoder().encode


def read_head(objects: Objects, snapshot: bytes) -> SnapshotHead:
    return _read(objects, snapshot, SnapshotHead)


def read_root(objects: Objects, head: SnapshotHead) -> Listing:
    return _listing(objects, head.tree)


def read_folder(objects: Objects, entry: TreeEntry | None, path: str) -> Listing:
    """Returns the contents of this entry, which are empty unless it is a folder."""
    if entry is None or entry.kind != "folder":
        return Listing()
    if path.count("/") >= MAX_DEPTH:
        raise Damaged(objects.store.place, "a workspace snapshot is nested too deeply")
    return _listing(objects, entry.data)


def _listing(objects: Objects, digest: bytes) -> Listing:
    tree = _read(objects, digest, Tree)
    entries = {os.fsdecode(entry.name): entry for entry in tree.entries}
    ignored = frozenset(map(os.fsdecode, tree.ignored))
    for name in (*entries, *ignored):
        if not is_allowed(name):
            raise Damaged(objects.store.place, f"a workspace snapshot holds the name {name!r}")
    for name, entry in entries.items():
        is_bad_link = entry.kind == "link" and b"\0" in entry.data
        modes = 0o7777 if entry.kind == "folder" else 0o777
        if is_bad_link or entry.mode & ~modes or name in ignored:
            raise Damaged(
                objects.store.place, f"a workspace snapshot has an invalid entry {name!r}"
            )
    return Listing(entries, ignored, tree.rules, tree.repository)


def _read(objects: Objects, digest: bytes, form: type[_T]) -> _T:
    try:
        return msgspec.msgpack.decode(objects.read(digest), type=form)
    except (msgspec.MsgspecError, UnicodeError) as problem:
        what = f"a workspace snapshot cannot be read ({problem})"
        raise Damaged(objects.store.place, what) from None
