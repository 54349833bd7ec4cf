"""Turns the disk into a snapshot, reading only the files that may have changed since the last."""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from runback.store.objects import Additions, Objects
from runback.workspace.credentials import is_private_key
from runback.workspace.disk import Reader, Stamp, gap, open_folder, rule_text, stamp_of, unreadable
from runback.workspace.index import Tracked, tracked_in
from runback.workspace.mounts import faithful_devices
from runback.workspace.names import RULES_FILE, is_reserved, joined
from runback.workspace.repository import repository_around, repository_rules
from runback.workspace.rules import Outer, Rules, at_root, below, inside
from runback.workspace.selection import Selection, selection_for
from runback.workspace.trees import MAX_DEPTH, SnapshotHead, Tree, TreeEntry, encode

_SECOND = 1_000_000_000
_FINE_TICK = _SECOND // 20
_COARSE_TICK = 2 * _SECOND + _FINE_TICK
"""How long a file's times may stand still while it is written again. FAT counts in twos."""

_NOTHING: frozenset[str] = frozenset()
_A_KEY = b"\0"
"""Stands for the digest of a private key, which is not stored."""


class Scope(NamedTuple):
    """What a workspace takes in."""

    root: str
    max_bytes: int
    excluded: frozenset[str]
    original: str | None


class _Sorting(NamedTuple):
    """The entries of one folder, short of what is in its subfolders."""

    stamps: list[Stamp | None]
    """Equal stamps prove that all this still holds. A gap or a file that was written just now
    adds none, so that the lists differ."""
    files: dict[str, tuple[Stamp, TreeEntry]]
    """Those files and links for which an equal stamp proves an equal content."""
    leaves: list[TreeEntry]
    folders: list[tuple[str, TreeEntry, os.stat_result]]
    ignored: list[bytes]


class _Names(NamedTuple):
    """What a folder lists."""

    stamp: Stamp | None
    """The folder's own, if an equal one proves that it lists the same."""
    found: list[str]
    ordinary: list[str]
    """Sorted."""
    untouchable: list[str]
    """Reserved or excluded."""


class Seen(NamedTuple):
    """One folder, as a scan found it."""

    names: _Names
    selection: Selection
    sorting: _Sorting
    tree: Tree
    digest: bytes

    def holds(self, names: list[str], selection: Selection, stamps: list[Stamp | None]) -> bool:
        """Whether its sorting is that of a folder with these."""
        return (
            self.names.ordinary is names
            and self.selection is selection
            and self.sorting.stamps == stamps
        )


class _Above(NamedTuple):
    """What reaches a folder from those above it."""

    rules: Rules
    tracked: Tracked
    is_hidden: bool


class Survey(NamedTuple):
    snapshot: bytes
    folders: Mapping[str, Seen]


def scan(scope: Scope, objects: Objects, root: int, outer: Outer, last: Survey | None) -> Survey:
    # Whatever a survey knows is under its snapshot, so a store that has that has all of it.
    known = last.folders if last and objects.has(last.snapshot) else {}
    with objects.adding() as additions:
        walk = _Walk(scope, additions, known)
        tracked = tracked_in(repository_around(scope.original or scope.root)[0])
        tree = walk.tree(root, os.fstat(root), "", _Above(at_root(outer), tracked, False))
        snapshot = additions.tree(encode(SnapshotHead(tree, outer, sorted(walk.gaps))))
    return Survey(snapshot, walk.folders)


class _Walk:
    def __init__(self, scope: Scope, additions: Additions, known: Mapping[str, Seen]) -> None:
        self._scope = scope
        self._additions = additions
        self._known = known
        self._reader = Reader(scope.max_bytes, self._keep_unless_a_key)
        self._reader_of_keys = Reader(scope.max_bytes, additions.content)
        self._started = time.time_ns()
        self.folders: dict[str, Seen] = {}
        self.gaps: list[tuple[bytes, str]] = []

    def tree(self, folder: int, status: os.stat_result, path: str, above: _Above) -> bytes:
        last = self._known.get(path)
        if last and last.names.stamp == stamp_of(status):
            listed = last.names
        else:
            listed = self._list(folder, status, path, last)
        _, _, names, untouchable = listed
        text = rule_text(RULES_FILE, folder, follows=False) if RULES_FILE in names else b""
        repository = self._repository(path, untouchable)
        rules = inside(above.rules, text, repository)
        original = self._scope.original or self._scope.root
        place = f"{original}/{path}" if path else original
        tracked = above.tracked if repository is None else tracked_in(place)
        is_hidden = above.is_hidden and repository is None
        selection = selection_for(rules, tracked.get(place, _NOTHING), is_hidden)

        stamps = _stamps(folder, names)
        if last and last.holds(names, selection, stamps):
            sorting = last.sorting
            if not sorting.folders and last.tree.rules == text and repository is None:
                self.folders[path] = last if last.names is listed else last._replace(names=listed)
                return last.digest
        else:
            sorting = self._sort(folder, path, selection, zip(names, stamps, strict=True), last)

        entries = sorting.leaves
        if sorting.folders:
            entries = [*entries]
            for name, entry, found in sorting.folders:
                reaching = _Above(below(rules, name), tracked, selection.is_ignored(name, True))
                if inner := self._folder(folder, path, reaching, name, entry, found):
                    entries.append(inner)
        tree = Tree(entries, sorting.ignored, text, repository)
        digest = last.digest if last and last.tree == tree else self._additions.tree(encode(tree))
        self.folders[path] = Seen(listed, selection, sorting, tree, digest)
        return digest

    def _list(self, folder: int, status: os.stat_result, path: str, last: Seen | None) -> _Names:
        """The status is older than the listing, so a change in between shows in the next scan."""
        is_proof = status.st_dev in faithful_devices() and self._has_settled(status)
        stamp, found = stamp_of(status) if is_proof else None, os.listdir(folder)
        if last and last.names.found == found:
            return last.names._replace(stamp=stamp)
        untouchable = [name for name in found if self._is_untouchable(path, name)]
        return _Names(stamp, found, sorted(set(found).difference(untouchable)), untouchable)

    def _sort(
        self,
        folder: int,
        path: str,
        selection: Selection,
        found: Iterable[tuple[str, Stamp | None]],
        last: Seen | None,
    ) -> _Sorting:
        known, has_same_rules = (
            (last.sorting.files, last.selection is selection) if last else ({}, False)
        )
        stamps, files, leaves, folders, ignored = sorting = _Sorting([], {}, [], [], [])
        for name, stamp in found:
            file = known.get(name)
            if file and file[0] != stamp:
                file = None
            if not (file and has_same_rules) and self._is_ignored(
                folder, path, name, stamp, selection
            ):
                ignored.append(os.fsencode(name))
                stamps.append(stamp)
                continue
            if not file:
                entry, status = self._look(self._reader, folder, name)
                if entry and entry.data == _A_KEY and selection.insists_on(name):
                    entry, status = self._look(self._reader_of_keys, folder, name)
                if entry and status and entry.data == _A_KEY:
                    ignored.append(os.fsencode(name))
                    stamps += [stamp_of(status)] if self._has_settled(status) else []
                    continue
                if entry and status and entry.kind == "folder":
                    folders.append((name, entry, status))
                    stamps.append(stamp_of(status))
                    continue
                if not (entry and status and entry.kind != "gap" and self._has_settled(status)):
                    leaves += [self._noted(path, entry)] if entry else []
                    continue
                file = stamp_of(status), entry
            files[name] = file
            stamps.append(file[0])
            leaves.append(file[1])
        return sorting

    def _keep_unless_a_key(self, content: bytes) -> bytes:
        return _A_KEY if is_private_key(content) else self._additions.content(content)

    def _look(
        self, reader: Reader, folder: int, name: str
    ) -> tuple[TreeEntry | None, os.stat_result | None]:
        try:
            return reader.look(folder, name) or (None, None)
        except OSError as problem:
            return gap(name, unreadable(problem), None), None

    def _folder(
        self,
        parent: int,
        path: str,
        above: _Above,
        name: str,
        entry: TreeEntry,
        status: os.stat_result,
    ) -> TreeEntry | None:
        inner = joined(path, name)
        if inner.count("/") >= MAX_DEPTH:
            reason = f"it lies more than {MAX_DEPTH} folders deep"
            return self._noted(path, gap(name, reason, status))
        try:
            folder = open_folder(name, parent)
            try:
                if entry.mode & 0o111 != 0o111:
                    # A folder that can be listed but not entered is one gap, not one for each.
                    os.lstat(".", dir_fd=folder)
                digest = self.tree(folder, status, inner, above)
            finally:
                os.close(folder)
        except FileNotFoundError:
            return None
        except OSError as problem:
            return self._noted(path, gap(name, unreadable(problem), status))
        return TreeEntry(entry.name, "folder", digest, entry.mode)

    def _noted(self, path: str, entry: TreeEntry) -> TreeEntry:
        if entry.kind == "gap":
            self.gaps.append((os.fsencode(joined(path, os.fsdecode(entry.name))), entry.reason))
        return entry

    def _is_ignored(
        self, folder: int, path: str, name: str, stamp: Stamp | None, selection: Selection
    ) -> bool:
        mode = stamp[0] if stamp else stat.S_IFDIR
        if selection.leaves_out(name, stat.S_ISDIR(mode)):
            return True
        return stat.S_ISLNK(mode) and self._is_lent(folder, path, name)

    def _is_untouchable(self, path: str, name: str) -> bool:
        return bool(is_reserved(name)) or joined(path, name) in self._scope.excluded

    def _repository(self, path: str, untouchable: list[str]) -> bytes | None:
        """A scratch copy has no `.git`, so it follows the repositories of its original."""
        root, _, _, original = self._scope
        if path and ".git" in untouchable:
            return repository_rules(os.path.join(root, path))[0]
        if path and original and os.path.lexists(os.path.join(original, path, ".git")):
            return repository_rules(os.path.join(original, path))[0]
        return None

    def _is_lent(self, folder: int, path: str, name: str) -> bool:
        """A scratch copy's link to its original stands for something that was not captured."""
        if not (original := self._scope.original):
            return False
        try:
            return os.readlink(name, dir_fd=folder) == os.path.join(original, path, name)
        except OSError:
            return False

    def _has_settled(self, status: os.stat_result) -> bool:
        """Whether any write since this scan began is sure to give it another stamp."""
        tick = _FINE_TICK if status.st_ctime_ns % _SECOND else _COARSE_TICK
        age = min(self._started - status.st_ctime_ns, abs(self._started - status.st_mtime_ns))
        return age > tick


def _stamps(folder: int, names: list[str]) -> list[Stamp | None]:
    lstat = os.lstat
    try:
        return [stamp_of(lstat(name, dir_fd=folder)) for name in names]
    except OSError:
        return [_stamps(folder, [name])[0] for name in names] if names[1:] else [None]
