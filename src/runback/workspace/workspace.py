"""A folder whose files can be saved and put back."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from weakref import WeakSet

from runback.core.errors import Error
from runback.store.objects import Objects
from runback.workspace.applying import apply_plan
from runback.workspace.disk import open_folder
from runback.workspace.names import is_within
from runback.workspace.planning import RestorePlan, make_plan
from runback.workspace.repository import Repositories
from runback.workspace.scanning import Bounds, Scan, scan


class Workspace:
    """A folder that can be snapshotted and restored.

    `ignore` holds gitignore patterns that outrank all others. `exclude` holds absolute paths that
    are never read or touched, and the store is always excluded. `original` makes this a scratch
    copy of that folder.
    """

    def __init__(
        self,
        root: str,
        objects: Objects,
        *,
        ignore: Sequence[str] = (),
        max_bytes: int = 50_000_000,
        exclude: Sequence[str] = (),
        original: str | None = None,
    ) -> None:
        if os.name != "posix":
            raise Error("Workspaces need a POSIX system.", "On Windows, run the agent in WSL.")
        self.root = os.path.realpath(root)
        excluded = frozenset(_inside(self.root, [*exclude, objects.store.place]))
        if "." in excluded:
            raise Error(
                f"The workspace {self.root} is also the store.",
                "Give `store=` a folder of its own. It may lie inside the workspace.",
            )
        if original:
            original = os.path.realpath(original)
        self._bounds = Bounds(self.root, max_bytes, excluded, original)
        self._repositories = Repositories()
        self._objects = objects
        self._ignore = tuple(ignore)
        self._shared = _shared_state(objects.store.place, objects.keeps, self._bounds)
        # A workspace that cannot be opened is reported at once.
        with self._opened():
            pass

    def snapshot(self) -> bytes:
        """Saves the files as they are, and returns the snapshot's digest. No file is changed."""
        with self._shared.lock:
            return self._scan().snapshot

    def plan(self, target: bytes, select: Callable[[str], bool] | None = None) -> RestorePlan:
        """Saves the current files, and plans the restore of the target's selected paths."""
        with self._shared.lock:
            accepts = select or (lambda path: True)
            return make_plan(self._bounds, self._objects, self._scan(), target, accepts)

    def apply(self, plan: RestorePlan, *, in_place: bool = False) -> list[tuple[str, str]]:
        """Applies a plan, and returns the paths that could not be restored, each with the reason.

        With `in_place`, a file that has no other hard link is overwritten and not replaced, so that
        a process which has it open sees the restored content. That is not atomic.
        """
        if not self._objects.keeps and self._bounds.original is None:
            raise Error(
                f"The files in {self.root} cannot be restored without saving them first.",
                "Restore a scratch copy, or use a store that is written to.",
            )
        with self._shared.lock, self._opened():
            return apply_plan(self._bounds, self._objects, plan, in_place=in_place)

    def _scan(self) -> Scan:
        with self._opened() as root:
            scan_result = scan(
                self._bounds,
                self._objects,
                root,
                self._repositories,
                self._ignore,
                self._shared.last,
            )
        self._shared.last = scan_result
        return scan_result

    @contextmanager
    def _opened(self) -> Iterator[int]:
        try:
            root = open_folder(self.root)
        except OSError as problem:
            if isinstance(problem, PermissionError):
                what, hint = "cannot be read", "Check its permissions."
            elif os.path.lexists(self.root) and not os.path.isdir(self.root):
                what, hint = "is not a folder", "Give `workspace=` the path of a folder."
            elif isinstance(problem, FileNotFoundError):
                what, hint = "does not exist", "Create it, or give `workspace=` another folder."
            else:
                what, hint = f"cannot be opened ({problem.strerror})", "Check what is at that path."
            raise Error(f"The workspace {self.root} {what}.", hint) from None
        try:
            yield root
        finally:
            os.close(root)


class _SharedState:
    """What all the `Workspace` objects for one folder and store share in a process."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.last: Scan | None = None
        _shared_states.add(self)


_shared_states: WeakSet[_SharedState] = WeakSet()


@lru_cache(maxsize=16)
def _shared_state(store: str, keeps: bool, bounds: Bounds) -> _SharedState:
    return _SharedState()


def _renew_locks() -> None:
    """The thread that held a lock does not exist in a forked child."""
    for state in _shared_states:
        state.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)


def _inside(root: str, paths: Sequence[str]) -> Iterator[str]:
    """Yields the paths that are in the root, relative to it. Both a link and its target count."""
    for path in filter(os.path.isabs, paths):
        parent, name = os.path.split(os.path.normpath(path))
        for real in (os.path.realpath(path), os.path.join(os.path.realpath(parent), name)):
            if is_within(real, root):
                yield os.path.relpath(real, root)
