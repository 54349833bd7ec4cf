"""Makes a scratch copy of a snapshot, in which a replay or a fork can run.

The copy holds the snapshot's files. What the snapshot left out is copied from the original if it is
small, and linked otherwise. If the agent's working directory is in or near the workspace, it is
recreated too, with links to its other entries, so that relative paths still work.
"""

from __future__ import annotations

import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import msgspec

from runback.core.errors import Error
from runback.isolation.temporary_folder import remove_tree, swept_folder
from runback.store.objects import Objects
from runback.workspace.applying import create
from runback.workspace.disk import names_in
from runback.workspace.names import is_reserved, is_within, joined
from runback.workspace.trees import Listing, read_folder, read_head, read_root

_FILES = "files"
_SMALL_FILES, _SMALL_BYTES = 200, 10_000_000
_MAX_LEVELS_AWAY = 2
"""A working directory beside the workspace moves with it, unless it is further away than this."""


class Scratch(msgspec.Struct, frozen=True):
    root: str
    directory: str
    """The agent's working directory."""


@contextmanager
def make_scratch(objects: Objects, snapshot: bytes, root: str, directory: str) -> Iterator[Scratch]:
    """Yields a scratch copy, and removes it afterwards. `root` is the original workspace, which
    need not exist any more, and `directory` is the agent's original working directory."""
    listing = read_root(objects, read_head(objects, snapshot))
    with ExitStack() as stack:
        try:
            temporary = str(stack.enter_context(swept_folder()))
            builder = _Builder(
                objects, temporary, os.path.realpath(root), os.path.realpath(directory)
            )
            scratch = builder.build(listing)
        except OSError as problem:
            raise Error(
                f"A scratch copy of the workspace {root} cannot be made: {problem}.",
                "Free some space, or set TMPDIR to another folder.",
            ) from None
        yield scratch if builder.moves_directory else Scratch(scratch.root, directory)


class _Builder:
    def __init__(self, objects: Objects, temporary: str, root: str, directory: str) -> None:
        self._objects = objects
        self._temporary = temporary
        self._root = root
        self._directory = directory
        self._store = os.path.realpath(objects.store.place)
        common = os.path.commonpath([root, directory])
        is_near = common != "/" and os.path.relpath(directory, common).count("/") < _MAX_LEVELS_AWAY
        self.moves_directory = common in (root, directory) or is_near
        self._top = common if self.moves_directory else root

    def build(self, listing: Listing) -> Scratch:
        os.makedirs(self._moved(self._root))
        self._fill("", listing)
        if self.moves_directory:
            os.makedirs(self._moved(self._directory), exist_ok=True)
            self._mirror(self._top)
        return Scratch(self._moved(self._root), self._moved(self._directory))

    def _moved(self, path: str) -> str:
        """Returns the path in the copy that stands for this original path."""
        inner = os.path.relpath(path, os.path.dirname(self._top))
        return os.path.normpath(os.path.join(self._temporary, _FILES, inner))

    def _fill(self, path: str, listing: Listing) -> None:
        source = os.path.join(self._root, path)
        copy = self._moved(source)
        for name, entry in listing.entries.items():
            place, inner = os.path.join(copy, name), joined(path, name)
            if entry.kind == "folder":
                os.mkdir(place)
                self._fill(inner, read_folder(self._objects, entry, inner))
                os.chmod(place, entry.mode)
            elif entry.kind == "gap":
                self._add_uncaptured(os.path.join(source, name))
            else:
                create(self._objects, entry, place)
        for name in listing.ignored:
            self._add_uncaptured(os.path.join(source, name))

    def _add_uncaptured(self, source: str) -> None:
        """Adds something that the snapshot left out and the agent still needs, such as keys and
        packages."""
        place = self._moved(source)
        if self._is_off_limits(source) or not os.path.lexists(source) or os.path.lexists(place):
            return
        if os.path.islink(source):
            os.symlink(self._destination(source), place)
        elif is_within(self._store, source) or is_within(self._directory, source):
            # One link to this folder would expose the store, or leave the agent in the original.
            os.mkdir(place)
            for name in names_in(source):
                self._add_uncaptured(os.path.join(source, name))
        elif not self._copy_if_small(source):
            os.symlink(source, place)

    def _copy_if_small(self, source: str) -> bool:
        found = [source]
        size = 0
        try:
            for path in found:
                status = os.lstat(path)
                if stat.S_ISDIR(status.st_mode):
                    with os.scandir(path) as entries:
                        for entry in entries:
                            if not is_reserved(entry.name):
                                found.append(entry.path)
                            if len(found) > _SMALL_FILES + 1:
                                return False
                elif stat.S_ISREG(status.st_mode):
                    size += status.st_size
                elif not stat.S_ISLNK(status.st_mode):
                    return False
                if size > _SMALL_BYTES:
                    return False
            for path in found:
                if os.path.islink(path):
                    os.symlink(self._destination(path), self._moved(path))
                elif os.path.isdir(path):
                    os.mkdir(self._moved(path))
                else:
                    shutil.copy2(path, self._moved(path))
        except OSError:
            remove_tree(self._moved(source))
            return False
        return True

    def _mirror(self, folder: str) -> None:
        """Fills in the folders on the way to the workspace and to the agent's directory."""
        if folder == self._root:
            return
        for name in names_in(folder):
            source = os.path.join(folder, name)
            place = self._moved(source)
            if is_within(self._root, source) or is_within(self._directory, source):
                self._mirror(source)
            elif not self._is_off_limits(source):
                os.symlink(self._destination(source), place)

    def _destination(self, source: str) -> str:
        """Returns the target for a link that stands for this entry. A link into the workspace must
        lead to the copy, not to the original."""
        real = os.path.realpath(source) if os.path.islink(source) else source
        return self._moved(real) if is_within(real, self._root) else source

    def _is_off_limits(self, source: str) -> bool:
        return bool(is_reserved(os.path.basename(source))) or source in (
            self._store,
            self._temporary,
        )
