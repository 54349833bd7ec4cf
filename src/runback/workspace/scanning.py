"""Turns the disk into a snapshot, reading only the files that may have changed since the last scan.

A file is taken to be unchanged if its *stamp* (mode, inode, size and times) is the same. File times
have a limited resolution, so a file that was written just before a scan could be written again
without a new stamp. Such a file's stamp is not trusted, and the next scan reads the file again.
"""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from runback.store.filesystems import devices_with_reliable_folder_times
from runback.store.objects import Additions, Objects
from runback.workspace.credentials import is_private_key
from runback.workspace.disk import (
    EntryReader,
    Stamp,
    gap,
    open_folder,
    read_rules_file,
    stamp_of,
    unreadable,
)
from runback.workspace.index import Tracked, tracked_in
from runback.workspace.names import RULES_FILE, is_reserved, joined
from runback.workspace.repository import Repositories, outer_rules
from runback.workspace.rules import Rules, at_root, below, inside
from runback.workspace.selection import Selection, selection_for
from runback.workspace.trees import MAX_DEPTH, SnapshotHead, Tree, TreeEntry, encode

_SECOND = 1_000_000_000
_FINE_TICK = _SECOND // 20
_COARSE_TICK = 2 * _SECOND + _FINE_TICK
"""How long a file's times may stand still while it is written again. On FAT that is 2 seconds."""

_NOTHING: frozenset[str] = frozenset()
_PRIVATE_KEY = b"\0"
"""Stands for the digest of a private key, which is not stored."""


class Bounds(NamedTuple):
    """What a workspace includes. `original` is set if the workspace is a scratch copy of that
    folder."""

    root: str
    max_bytes: int
    excluded: frozenset[str]
    original: str | None


class _Contents(NamedTuple):
    """The entries of one folder, without the contents of its subfolders."""

    stamps: list[Stamp | None]
    """If the next scan finds equal stamps, nothing has changed. A gap or a file that was written
    just now adds no stamp, so that the lists differ."""
    files: dict[str, tuple[Stamp, TreeEntry]]
    """The files and links whose stamps can be trusted."""
    leaves: list[TreeEntry]
    folders: list[tuple[str, TreeEntry, os.stat_result]]
    ignored: list[bytes]


class _Names(NamedTuple):
    """What a folder lists."""

    stamp: Stamp | None
    """The folder's own stamp, or None if an equal stamp would not prove an equal listing."""
    found: list[str]
    ordinary: list[str]
    """The names that are not untouchable, sorted."""
    untouchable: list[str]
    """The names that are reserved or excluded."""


class _Inherited(NamedTuple):
    """What a folder inherits from the folders above it."""

    rules: Rules
    tracked: Tracked
    is_hidden: bool


class ScannedFolder(NamedTuple):
    """One folder, as a scan found it."""

    names: _Names
    selection: Selection
    contents: _Contents
    tree: Tree
    digest: bytes
    inherited: _Inherited

    def is_unchanged(
        self, names: list[str], selection: Selection, stamps: list[Stamp | None]
    ) -> bool:
        """Whether `contents` still describes a folder with these names, selection and stamps."""
        return (
            self.names.ordinary is names
            and self.selection is selection
            and self.contents.stamps == stamps
        )


class Scan(NamedTuple):
    snapshot: bytes
    folders: Mapping[str, ScannedFolder]


def scan(
    bounds: Bounds,
    objects: Objects,
    root: int,
    repositories: Repositories,
    ignore: Sequence[str],
    last: Scan | None,
) -> Scan:
    """Takes a snapshot of the open folder `root`. `ignore` holds the patterns of the settings."""
    # The last scan can be reused only if the store still has its snapshot, and so all its files.
    known = last.folders if last and objects.has(last.snapshot) else {}
    original = bounds.original or bounds.root
    repository = repositories.around(original)
    outer = outer_rules(original, repository, ignore)
    inherited = _Inherited(at_root(outer), tracked_in(repository), is_hidden=False)
    with objects.adding() as additions:
        walk = _Walk(bounds, additions, repositories, known)
        tree = walk.tree(root, os.fstat(root), "", inherited)
        snapshot = additions.tree(encode(SnapshotHead(tree, outer, sorted(walk.gaps))))
    return Scan(snapshot, walk.folders)


class _Walk:
    def __init__(
        self,
        bounds: Bounds,
        additions: Additions,
        repositories: Repositories,
        known: Mapping[str, ScannedFolder],
    ) -> None:
        self._bounds = bounds
        self._additions = additions
        self._repositories = repositories
        self._known = known
        self._reader = EntryReader(bounds.max_bytes, self._store_unless_private_key)
        self._forced_reader = EntryReader(bounds.max_bytes, additions.content)
        self._started = time.time_ns()
        self.folders: dict[str, ScannedFolder] = {}
        self.gaps: list[tuple[bytes, str]] = []

    def tree(self, folder: int, status: os.stat_result, path: str, above: _Inherited) -> bytes:
        """Stores the tree of an open folder, and returns its digest."""
        last = self._known.get(path)
        if last and last.names.stamp == stamp_of(status):
            listed = last.names
            if self._is_as_it_was(last, folder, above):
                self.folders[path] = last
                return last.digest
        else:
            listed = self._list(folder, status, path, last)
        names = listed.ordinary
        text = (
            read_rules_file(RULES_FILE, folder, follow_link=False) if RULES_FILE in names else b""
        )
        repository = self._nested_repository_rules(path, listed.untouchable)
        rules = inside(above.rules, text, repository)
        original = self._bounds.original or self._bounds.root
        place = f"{original}/{path}" if path else original
        if repository is None:
            tracked = above.tracked
            is_hidden = above.is_hidden
        else:
            tracked = tracked_in(self._repositories.at(place))
            is_hidden = False
        selection = selection_for(rules, tracked.get(place, _NOTHING), is_hidden)

        stamps = _stamps(folder, names)
        if last and last.is_unchanged(names, selection, stamps):
            contents = last.contents
        else:
            contents = self._read_contents(
                folder, path, selection, zip(names, stamps, strict=True), last
            )

        entries = contents.leaves
        if contents.folders:
            entries = [*entries]
            has_same_rules = bool(last and last.selection is selection)
            for name, entry, found in contents.folders:
                known = self._known.get(joined(path, name)) if has_same_rules else None
                if known and known.inherited.tracked is tracked:
                    inherited = known.inherited
                else:
                    is_ignored = selection.is_ignored(name, True)
                    inherited = _Inherited(below(rules, name), tracked, is_ignored)
                if inner := self._folder(folder, path, inherited, name, entry, found):
                    entries.append(inner)
        tree = Tree(entries, contents.ignored, text, repository)
        digest = last.digest if last and last.tree == tree else self._additions.tree(encode(tree))
        self.folders[path] = ScannedFolder(listed, selection, contents, tree, digest, above)
        return digest

    def _is_as_it_was(self, last: ScannedFolder, folder: int, above: _Inherited) -> bool:
        """Whether a folder with the same names has the same tree, judging by its stamps alone.

        That can be told if it has no subfolders and no rules of its own, as most folders do not.
        """
        names = last.names
        if last.inherited is not above or last.contents.folders or self._bounds.original:
            return False
        if names.untouchable or RULES_FILE in names.ordinary:
            return False
        return last.contents.stamps == _stamps(folder, names.ordinary)

    def _list(
        self, folder: int, status: os.stat_result, path: str, last: ScannedFolder | None
    ) -> _Names:
        """Lists a folder. `status` was taken earlier, so a change in between shows in the next
        scan."""
        stamp = None
        if status.st_dev in devices_with_reliable_folder_times() and self._is_old_enough(status):
            stamp = stamp_of(status)
        found = os.listdir(folder)
        if last and last.names.found == found:
            return last.names._replace(stamp=stamp)
        untouchable = [name for name in found if self._is_untouchable(path, name)]
        return _Names(stamp, found, sorted(set(found).difference(untouchable)), untouchable)

    def _read_contents(
        self,
        folder: int,
        path: str,
        selection: Selection,
        found: Iterable[tuple[str, Stamp | None]],
        last: ScannedFolder | None,
    ) -> _Contents:
        known = last.contents.files if last else {}
        has_same_rules = last is not None and last.selection is selection
        contents = _Contents([], {}, [], [], [])
        for name, stamp in found:
            unchanged = known.get(name)
            if unchanged and unchanged[0] != stamp:
                unchanged = None
            may_be_ignored = not (unchanged and has_same_rules)
            if may_be_ignored and self._is_ignored(folder, path, name, stamp, selection):
                contents.ignored.append(os.fsencode(name))
                contents.stamps.append(stamp)
            elif unchanged:
                contents.files[name] = unchanged
                contents.stamps.append(stamp)
                contents.leaves.append(unchanged[1])
            else:
                self._add_from_disk(contents, folder, path, name, selection)
        return contents

    def _add_from_disk(
        self, contents: _Contents, folder: int, path: str, name: str, selection: Selection
    ) -> None:
        try:
            found = self._reader.read(folder, name)
            if found and found[0].data == _PRIVATE_KEY and selection.is_forced(name):
                found = self._forced_reader.read(folder, name)
        except OSError as problem:
            contents.leaves.append(self._note_gap(path, gap(name, unreadable(problem), None)))
            return
        if found is None:
            return
        entry, status = found
        stamp = stamp_of(status)
        if entry.data == _PRIVATE_KEY:
            contents.ignored.append(os.fsencode(name))
            if self._is_old_enough(status):
                contents.stamps.append(stamp)
        elif entry.kind == "folder":
            contents.folders.append((name, entry, status))
            contents.stamps.append(stamp)
        elif entry.kind == "gap":
            contents.leaves.append(self._note_gap(path, entry))
        else:
            contents.leaves.append(entry)
            if self._is_old_enough(status):
                contents.files[name] = stamp, entry
                contents.stamps.append(stamp)

    def _store_unless_private_key(self, content: bytes) -> bytes:
        return _PRIVATE_KEY if is_private_key(content) else self._additions.content(content)

    def _folder(
        self,
        parent: int,
        path: str,
        above: _Inherited,
        name: str,
        entry: TreeEntry,
        status: os.stat_result,
    ) -> TreeEntry | None:
        inner = joined(path, name)
        if inner.count("/") >= MAX_DEPTH:
            reason = f"it lies more than {MAX_DEPTH} folders deep"
            return self._note_gap(path, gap(name, reason, status))
        try:
            folder = open_folder(name, parent)
            try:
                if entry.mode & 0o111 != 0o111:
                    # A folder that can be listed but not entered becomes a single gap.
                    os.lstat(".", dir_fd=folder)
                digest = self.tree(folder, status, inner, above)
            finally:
                os.close(folder)
        except FileNotFoundError:
            return None
        except OSError as problem:
            return self._note_gap(path, gap(name, unreadable(problem), status))
        return TreeEntry(entry.name, "folder", digest, entry.mode)

    def _note_gap(self, path: str, entry: TreeEntry) -> TreeEntry:
        self.gaps.append((os.fsencode(joined(path, os.fsdecode(entry.name))), entry.reason))
        return entry

    def _is_ignored(
        self, folder: int, path: str, name: str, stamp: Stamp | None, selection: Selection
    ) -> bool:
        mode = stamp[0] if stamp else stat.S_IFDIR
        if selection.leaves_out(name, stat.S_ISDIR(mode)):
            return True
        return stat.S_ISLNK(mode) and self._links_to_original(folder, path, name)

    def _is_untouchable(self, path: str, name: str) -> bool:
        return bool(is_reserved(name)) or joined(path, name) in self._bounds.excluded

    def _nested_repository_rules(self, path: str, untouchable: list[str]) -> bytes | None:
        """Returns None unless a repository starts in this folder, below the workspace's root."""
        if not path:
            return None
        if ".git" in untouchable:
            return self._repositories.at(os.path.join(self._bounds.root, path)).read_rules()
        # A scratch copy has no `.git`, so it follows the repositories of its original.
        original = self._bounds.original
        if original and os.path.lexists(os.path.join(original, path, ".git")):
            return self._repositories.at(os.path.join(original, path)).read_rules()
        return None

    def _links_to_original(self, folder: int, path: str, name: str) -> bool:
        """Whether this is a scratch copy's link to its original, which stands for something that
        was not captured."""
        original = self._bounds.original
        if not original:
            return False
        try:
            return os.readlink(name, dir_fd=folder) == os.path.join(original, path, name)
        except OSError:
            return False

    def _is_old_enough(self, status: os.stat_result) -> bool:
        """Whether any write since this scan began is sure to change the stamp."""
        tick = _FINE_TICK if status.st_ctime_ns % _SECOND else _COARSE_TICK
        age = min(self._started - status.st_ctime_ns, abs(self._started - status.st_mtime_ns))
        return age > tick


def _stamps(folder: int, names: list[str]) -> list[Stamp | None]:
    lstat = os.lstat
    try:
        return [stamp_of(lstat(name, dir_fd=folder)) for name in names]
    except OSError:
        return [_stamp_or_none(folder, name) for name in names]


def _stamp_or_none(folder: int, name: str) -> Stamp | None:
    try:
        return stamp_of(os.lstat(name, dir_fd=folder))
    except OSError:
        return None
