"""A private, writable view of the file system, kept in a folder.

A path is either real or private. It becomes private, with everything below it, just before its
first change, when its content is copied to the same path under the overlay's folder. From then on
it is looked up there, so a private path with no copy is one that was removed. A real folder stays
real while files in it change, and its listing is merged with theirs.

Paths are resolved here, a name at a time, because a symbolic link may exist in one view only.
The methods use the real file system, so callers run them under `unrecorded()`.
"""

from __future__ import annotations

import errno
import io
import os
import shutil
import stat
import threading
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from runback.core.log.diagnostics import ContainedWrite
from runback.core.policy import containment
from runback.core.policy.containment import DATABASE_SIDE_FILES

_MAX_LINKS = 40
_BLOCK = 1 << 20

Signature = tuple[int, int, int]


def os_error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def signature_of(path: str) -> Signature | None:
    """Returns a value that changes with the file's content, or None if there is no such file."""
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def copy_content(path: str, copy: str) -> None:
    """Copies a file without the built-in `open`, which is gone while the interpreter exits."""
    with io.FileIO(path) as source, io.BufferedWriter(io.FileIO(copy, "w")) as target:
        shutil.copyfileobj(source, target, _BLOCK)


def is_within(path: str, roots: Container[str]) -> bool:
    """Whether the path is one of the roots, or lies below one."""
    while path:
        if path in roots:
            return True
        path = path.rpartition(os.sep)[0]
    return False


class Overlay:
    def __init__(self, folder: str, free: Iterable[str], refuse: Callable[[str], NoReturn]) -> None:
        """`free` lists the files and folders that may be changed for real. `refuse` is called with
        the reason when a change cannot be contained."""
        os.makedirs(folder, exist_ok=True)
        self.folder = os.path.realpath(folder)
        self.refuse = refuse
        self.can_be_lifted = False
        """Whether the rerun that uses this overlay may later write to real files."""
        self._lock = threading.RLock()
        self.holds_databases = True
        """False in a resume, which uses the real databases and leaves single statements out."""
        self.is_taken_over = False
        """Whether the run's own live steps or undos continue with the agent's files."""
        self._free = {self.folder, *map(os.path.realpath, free)}
        self._private: set[str] = set()
        self._private_names: dict[str, set[str]] = {}
        """For each real folder, the names in it that are private."""
        self._changed: dict[str, None] = {}
        self._changed_metadata: set[str] = set()
        self._as_copied: dict[str, Signature | None] = {}
        """Copies that may still have the real content: databases, and files with new metadata."""
        self._workspace: tuple[str, str] | None = None
        self._in_scratch: set[str] = set()

    def use_scratch_copy(self, root: str, copy: str, written: Iterable[str]) -> None:
        """Sends changes to the workspace at `root` into its scratch copy, where a replay compares
        them with the recording. The files that the recording has `written` are read there too."""
        self._free.add(os.path.realpath(copy))
        self._workspace = root, copy
        self._in_scratch = {os.path.join(root, path) for path in written}

    def move_to(self, private: str) -> None:
        """Copies the overlay's folder into another private folder, and continues there."""
        old = self.folder
        unchanged = [
            path
            for path, signature in self._as_copied.items()
            if signature == signature_of(self._copy_of(path))
        ]
        self.folder = os.path.join(private, os.path.basename(old))
        shutil.copytree(old, self.folder, symlinks=True)
        os.makedirs(os.path.join(private, "tmp"), exist_ok=True)
        self._as_copied = {path: signature_of(self._copy_of(path)) for path in unchanged}
        self._free = self._free - {old, os.path.dirname(old)} | {self.folder, private}

    @property
    def is_empty(self) -> bool:
        """Whether this view is still the same as the real one."""
        return not (self._private or self._changed_metadata or self._in_scratch)

    def set_free(self, path: str) -> None:
        """Lets this file or folder be changed for real from now on."""
        self._free.add(path)

    def discard(self, folder: str) -> None:
        """Drops the copies of what lies in a real folder."""
        with self._lock:
            inside = [path for path in self._private if path.startswith(folder + os.sep)]
            for path in inside:
                parent, name = os.path.split(path)
                self._private.discard(path)
                self._private_names[parent].discard(name)
            self._changed_metadata -= {*inside, folder}
            if inside:
                shutil.rmtree(self._copy_of(folder), ignore_errors=True)

    def is_free(self, path: str) -> bool:
        return is_within(path, self._free) or containment.is_system_path(path)

    def is_private(self, path: str) -> bool:
        return is_within(path, self._private) and not self.is_free(path)

    def locate(self, path: str) -> str:
        """Returns where this view's version of a resolved path is on disk."""
        if self.is_private(path) or path in self._changed_metadata:
            return self._copy_of(path)
        return path

    def original_of(self, location: str) -> str:
        """Returns the path that a location on disk stands for: the reverse of `locate`."""
        if not location.startswith(self.folder + os.sep):
            return location
        path = location.removeprefix(self.folder)
        if os.name == "nt":
            return f"{path[1]}:{path[2:]}"
        return path

    def _copy_of(self, path: str) -> str:
        drive, rest = os.path.splitdrive(path)
        return os.path.join(self.folder, drive.strip(":\\"), rest.lstrip(os.sep))

    def resolve(self, path: str, *, follow: bool = True, to_change: bool = False) -> str:
        """Returns the absolute path without links.

        `follow` says whether a link at the end is followed. Raises as the system would if a folder
        on the way is missing.
        """
        resolved = self._follow_links(self.original_of(path), follow)
        if self._workspace is None or self.is_free(resolved):
            return resolved
        root, copy = self._workspace
        is_wanted = to_change or is_within(resolved, self._in_scratch)
        if not (is_wanted and resolved.startswith(root + os.sep)):
            return resolved
        moved = copy + resolved.removeprefix(root)
        # What the snapshots ignore is only lent to the scratch copy, by a link to the original.
        if not os.path.realpath(moved).startswith(copy + os.sep):
            return resolved
        self._in_scratch.add(resolved)
        return moved

    def _follow_links(self, path: str, follow: bool) -> str:
        resolved, names = _split(path)
        links = 0
        while names:
            name = names.pop()
            if name == os.pardir:
                resolved = os.path.dirname(resolved)
                continue
            parent = resolved
            resolved = os.path.join(resolved, name)
            if containment.is_system_path(resolved) and resolved != "/dev/shm":
                return os.path.join(resolved, *reversed(names))
            if not (names or follow):
                break
            try:
                mode = os.lstat(self.locate(resolved)).st_mode
            except FileNotFoundError:
                if names:
                    raise
                break
            if stat.S_ISLNK(mode):
                links += 1
                if links > _MAX_LINKS:
                    raise os_error(errno.ELOOP)
                target = os.path.join(parent, os.readlink(self.locate(resolved)))
                resolved, first_names = _split(target)
                names += first_names
            elif names and not stat.S_ISDIR(mode):
                raise os_error(errno.ENOTDIR)
        return resolved

    def entries(self, folder: str) -> list[os.DirEntry[str]]:
        """Lists a resolved folder. Each entry's `path` is its location on disk."""
        if self.is_private(folder):
            return _scan(self._copy_of(folder))
        private = self._private_names.get(folder, set())
        found = [entry for entry in _scan(folder) if entry.name not in private]
        if private:
            found += [entry for entry in _scan(self._copy_of(folder)) if entry.name in private]
        return found

    @contextmanager
    def changing(self, path: str, *, keep_content: bool = True) -> Iterator[str]:
        """Makes a resolved path private, and yields the place at which to change it. Without
        `keep_content` a file's copy is empty, for a change that replaces or removes it."""
        if self.is_free(path):
            yield path
            return
        with self._lock:
            was_private = self.is_private(path)
            if not was_private:
                self._require_small(path, keep_content)
                self._copy(path, keep_content)
            try:
                yield self._copy_of(path)
            except OSError:
                if not (was_private or keep_content):
                    self._make_real_again(path)
                raise
            self._changed[path] = None
            self._as_copied.pop(path, None)

    @contextmanager
    def changing_metadata(self, path: str) -> Iterator[str]:
        """Like `changing`, for a mode, an owner or times. A real folder is not copied for that:
        an empty folder holds its metadata."""
        if self.is_free(path):
            yield path
            return
        with self._lock:
            copy = self._copy_of(path)
            is_as_copied = self._as_copied.get(path, False) == signature_of(copy)
            if self.locate(path) == path:
                is_as_copied = True
                if stat.S_ISDIR(os.lstat(path).st_mode):
                    self._make_folders(path)
                    shutil.copystat(path, copy)
                else:
                    self._require_small(path, keep_content=True)
                    self._copy(path, keep_content=True)
            yield copy
            self._changed[path] = None
            self._changed_metadata.add(path)
            if is_as_copied:
                self._as_copied[path] = signature_of(copy)

    def database(self, path: str, copy_database: Callable[[str, str], None]) -> str:
        """Makes a database private, and returns its place. Opening it is not yet a change."""
        if self.is_free(path):
            return path
        with self._lock:
            copy = self._copy_of(path)
            if not self.is_private(path):
                self._make_folders(os.path.dirname(path))
                if os.path.exists(path):
                    copy_database(path, copy)
                    shutil.copystat(path, copy)
                    self._as_copied[path] = signature_of(copy)
                for ending in ("", *DATABASE_SIDE_FILES):
                    self._mark_private(path + ending)
            self._changed[path] = None
            return copy

    def copy_whole_file(self, path: str, copy: str) -> None:
        self._require_small(path, keep_content=True)
        copy_content(path, copy)

    def is_too_large(self, path: str) -> bool:
        """Whether a real file or folder is over the limit for a copy."""
        if self.is_private(path) or self.is_free(path):
            return False
        size = 0
        waiting = [path]
        while waiting and size <= containment.MAX_COPY_BYTES:
            with suppress(OSError):
                status = os.lstat(current := waiting.pop())
                size += status.st_size
                if stat.S_ISDIR(status.st_mode):
                    waiting += [entry.path for entry in _scan(current)]
        return size > containment.MAX_COPY_BYTES

    def refuse_as_too_large(self, path: str) -> NoReturn:
        limit = f"{containment.MAX_COPY_BYTES / 1e9:g} GB"
        self.refuse(f"changing {path} was refused: it is too large to copy (over {limit})")

    def _require_small(self, path: str, keep_content: bool) -> None:
        if keep_content and self.is_too_large(path):
            self.refuse_as_too_large(path)

    def _copy(self, path: str, keep_content: bool) -> None:
        self._make_folders(os.path.dirname(path))
        copy = self._copy_of(path)
        if os.path.islink(path):
            os.symlink(os.readlink(path), copy)
        elif os.path.isdir(path):
            self._copy_folder(path)
        elif os.path.lexists(path):
            self._copy_file(path, keep_content)
        self._mark_private(path)

    def _copy_folder(self, path: str) -> None:
        self._make_folders(path)
        for entry in _scan(path):
            if not self.is_private(entry.path):
                self._copy(entry.path, keep_content=True)
        if path not in self._changed_metadata:
            shutil.copystat(path, self._copy_of(path))

    def _copy_file(self, path: str, keep_content: bool) -> None:
        copy = self._copy_of(path)
        try:
            if keep_content and os.path.isfile(path):
                copy_content(path, copy)
            else:
                os.close(os.open(copy, os.O_WRONLY | os.O_CREAT | os.O_TRUNC))
            shutil.copystat(path, copy)
        except OSError as problem:
            self.refuse(f"changing {path} was refused: it cannot be copied ({problem.strerror})")

    def _make_folders(self, path: str) -> None:
        if not os.path.isdir(self.folder):
            self.refuse(f"a change in {path} was refused: the rerun is over")
        os.makedirs(self._copy_of(path), exist_ok=True)

    def _mark_private(self, path: str) -> None:
        folder, name = os.path.split(path)
        self._private_names.setdefault(folder, set()).add(name)
        self._private.add(path)

    def _make_real_again(self, path: str) -> None:
        copy = self._copy_of(path)
        if os.path.isdir(copy) and not os.path.islink(copy):
            return  # A folder's copy is always whole.
        folder, name = os.path.split(path)
        self._private.discard(path)
        self._private_names[folder].discard(name)
        with suppress(FileNotFoundError):
            os.remove(copy)

    def changes(self) -> list[ContainedWrite]:
        """Lists how this view differs from the real one, in the order of the first changes."""
        found = [(path, self._change_of(path)) for path in list(self._changed)]
        return [
            ContainedWrite(os.fsencode(path).decode(errors="backslashreplace"), change)
            for path, change in found
            if change and containment.is_worth_reporting(path)
        ]

    def _change_of(self, path: str) -> str | None:
        copy = self._copy_of(path)
        now = signature_of(copy)
        is_real = os.path.lexists(path)
        if now is None:
            return "removed" if is_real else None
        if not is_real:
            return "created"
        is_real_folder = os.path.isdir(copy) and not self.is_private(path)
        has_log = os.path.isfile(copy + "-wal") and os.path.getsize(copy + "-wal") > 0
        if not is_real_folder and (has_log or self._as_copied.get(path) != now):
            return "written"
        return "metadata" if path in self._changed_metadata else None


def _split(path: str) -> tuple[str, list[str]]:
    """Returns the root of an absolute path, and its names with the last one first."""
    drive, rest = os.path.splitdrive(path)
    if os.altsep:
        rest = rest.replace(os.altsep, os.sep)
    names = [name for name in rest.split(os.sep) if name not in ("", os.curdir)]
    return drive + os.sep, names[::-1]


def _scan(folder: str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return list(entries)
