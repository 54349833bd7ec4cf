"""Applies a restore plan. Each edit first checks that it would replace only what was saved."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from runback.core.errors import Error
from runback.store.objects import Objects
from runback.workspace.disk import EntryReader, open_folder, opened
from runback.workspace.names import partial_name
from runback.workspace.planning import Edit, RestorePlan
from runback.workspace.scanning import Bounds
from runback.workspace.trees import TreeEntry

_CHANGED = "it changed after the restore was planned"
_NO_PARENT = "a folder above it is missing or was replaced"
_REASONS = {
    errno.ENOTEMPTY: "it is a folder that still holds something",
    errno.ENOENT: _NO_PARENT,
    errno.ENOTDIR: _NO_PARENT,
    errno.ELOOP: _NO_PARENT,
}


def apply_plan(
    bounds: Bounds, objects: Objects, plan: RestorePlan, *, in_place: bool
) -> list[tuple[str, str]]:
    """Returns the paths that could not be restored, each with the reason."""
    editor = _Editor(bounds, objects, in_place)
    failures = dict(plan.skipped)
    for path in plan.leftovers:
        with suppress(OSError):
            editor.discard(path)
    for edit in plan.edits:
        try:
            editor.make(edit)
        except Error as problem:
            failures.setdefault(edit.path, problem.message)
        except OSError as problem:
            reason = _REASONS.get(problem.errno or 0, f"it cannot be written ({problem.strerror})")
            if edit.new or problem.errno != errno.ENOENT:
                failures.setdefault(edit.path, reason)
    return sorted({**editor.sync(), **failures}.items())


def create(
    objects: Objects,
    entry: TreeEntry,
    name: str,
    folder: int | None = None,
    *,
    is_durable: bool = False,
) -> None:
    """Creates a file or a link at a name that is free."""
    if entry.kind == "link":
        os.symlink(entry.data, os.fsencode(name), dir_fd=folder)
    else:
        _write(objects, entry, name, folder, os.O_CREAT | os.O_EXCL, is_durable=is_durable)


def _write(
    objects: Objects,
    entry: TreeEntry,
    name: str,
    folder: int | None,
    flags: int,
    *,
    is_durable: bool,
) -> None:
    content = objects.read(entry.data, f"the content of {os.fsdecode(entry.name)!r}")
    file = os.open(name, os.O_WRONLY | os.O_NOFOLLOW | flags, 0o600, dir_fd=folder)
    try:
        rest = memoryview(content)
        while rest:
            rest = rest[os.write(file, rest) :]
        os.fchmod(file, entry.mode)
        if is_durable:
            os.fsync(file)
    finally:
        os.close(file)


class _Editor:
    def __init__(self, bounds: Bounds, objects: Objects, in_place: bool) -> None:
        self._bounds = bounds
        self._in_place = in_place
        self._objects = objects
        self._reader = EntryReader(bounds.max_bytes)
        self._is_durable = bounds.original is None
        self._touched: set[str] = set()

    def discard(self, path: str) -> None:
        with self._parent_of(path) as (folder, name):
            os.unlink(name, dir_fd=folder)

    def make(self, edit: Edit) -> None:
        path, old, new = edit
        with self._parent_of(path) as (folder, name):
            if new and new.kind != "folder":
                self._replace(folder, name, old, new)
                return
            if not self._is_needed(folder, name, old, new):
                return
            if new:
                if not old:
                    os.mkdir(name, new.mode, dir_fd=folder)
                _set_mode(folder, name, new.mode)
                self._touched.add(path)
            elif old and old.kind == "folder":
                os.rmdir(name, dir_fd=folder)
            else:
                os.unlink(name, dir_fd=folder)

    def sync(self) -> dict[str, str]:
        """Returns the folders whose entries may not have reached the disk."""
        if not self._is_durable:
            return {}
        failures = {}
        for path in self._touched:
            try:
                with opened(self._bounds.root, path) as folder:
                    os.fsync(folder)
            except OSError as problem:
                # Other errors mean that the folder is gone, or that folders cannot be synced here.
                if problem.errno in (errno.EIO, errno.ENOSPC, errno.EDQUOT):
                    failures[path or "."] = f"it cannot be synced to disk ({problem.strerror})"
        return failures

    def _replace(self, folder: int, name: str, old: TreeEntry | None, new: TreeEntry) -> None:
        is_writable_file = old is not None and old.kind == "file" and old.mode & stat.S_IWUSR
        if self._in_place and is_writable_file and new.kind == "file":
            if not self._is_needed(folder, name, old, new):
                return
            if os.lstat(name, dir_fd=folder).st_nlink == 1:
                _write(self._objects, new, name, folder, os.O_TRUNC, is_durable=self._is_durable)
                return
        # Even a change of mode replaces the file, which may be a hard link to a file elsewhere.
        partial = partial_name()
        try:
            create(self._objects, new, partial, folder, is_durable=self._is_durable)
            if old:
                with suppress(OSError):
                    status = os.lstat(name, dir_fd=folder)
                    owner = status.st_uid, status.st_gid
                    os.chown(partial, *owner, dir_fd=folder, follow_symlinks=False)
            if self._is_needed(folder, name, old, new):
                os.rename(partial, name, src_dir_fd=folder, dst_dir_fd=folder)
        finally:
            with suppress(OSError):
                os.unlink(partial, dir_fd=folder)

    def _is_needed(
        self, folder: int, name: str, old: TreeEntry | None, new: TreeEntry | None
    ) -> bool:
        """Returns False if the edit's result is there already, and raises `Error` if the entry is
        neither that result nor what the plan found."""
        found = self._reader.read(folder, name)
        present = _comparable(found[0] if found else None)
        if present == _comparable(new):
            return False
        if present != _comparable(old):
            raise Error(_CHANGED)
        return True

    @contextmanager
    def _parent_of(self, path: str) -> Iterator[tuple[int, str]]:
        """Yields the path's open parent folder, made writable for the moment, and the path's last
        name."""
        parent, _, name = path.rpartition("/")
        with opened(self._bounds.root, parent) as folder:
            self._touched.add(parent)
            status = os.fstat(folder)
            user = os.geteuid()
            is_read_only = not status.st_mode & stat.S_IWUSR and status.st_uid == user and user != 0
            if is_read_only:
                os.fchmod(folder, stat.S_IMODE(status.st_mode) | stat.S_IWUSR)
            try:
                yield folder, name
            finally:
                if is_read_only:
                    os.fchmod(folder, stat.S_IMODE(status.st_mode))


def _comparable(entry: TreeEntry | None) -> object:
    """Returns the part of an entry that its edit changes. A folder's contents have edits of their
    own."""
    return entry.mode if entry and entry.kind == "folder" else entry


def _set_mode(parent: int, name: str, mode: int) -> None:
    folder = open_folder(name, parent)
    try:
        os.fchmod(folder, mode)
    finally:
        os.close(folder)
