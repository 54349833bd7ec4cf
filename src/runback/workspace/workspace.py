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
from runback.workspace.applying import carry_out
from runback.workspace.disk import open_folder
from runback.workspace.names import is_within
from runback.workspace.planning import RestorePlan, make_plan
from runback.workspace.repository import outer_rules
from runback.workspace.scanning import Scope, Survey, scan


class Workspace:
    """`ignore` holds gitignore patterns that outrank all others. `exclude` holds absolute paths
    that are never looked at or touched; the store is always one. `original` makes this a scratch
    copy of that folder."""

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
                "Give --store a folder of its own. It may lie inside the workspace.",
            )
        self._scope = Scope(self.root, max_bytes, excluded, original and os.path.realpath(original))
        self._objects = objects
        self._ignore = tuple(ignore)
        self._memory = _memory(objects.store.place, objects.keeps, self._scope)
        with self._opened():
            pass

    def snapshot(self) -> bytes:
        """Saves the files as they are, and returns the digest. It only reads the workspace."""
        with self._memory.lock:
            return self._survey().snapshot

    def plan(self, target: bytes, select: Callable[[str], bool] | None = None) -> RestorePlan:
        """Saves the present state, and says what restoring the target's selected paths would do."""
        with self._memory.lock:
            accepts = select or (lambda path: True)
            return make_plan(self._scope, self._objects, self._survey(), target, accepts)

    def apply(self, plan: RestorePlan, *, in_place: bool = False) -> list[tuple[str, str]]:
        """Returns the paths that it could not restore, each with the reason. `in_place` writes
        into a file that has no other name, for those who hold it open. That is not atomic."""
        if not self._objects.keeps and self._scope.original is None:
            raise Error(
                f"The files in {self.root} cannot be restored without saving them first.",
                "Restore a scratch copy, or use a store that is written to.",
            )
        with self._memory.lock, self._opened():
            return carry_out(self._scope, self._objects, plan, in_place=in_place)

    def _survey(self) -> Survey:
        outer = outer_rules(self._scope.original or self.root, self._ignore)
        with self._opened() as root:
            survey = scan(self._scope, self._objects, root, outer, self._memory.last)
        self._memory.last = survey
        return survey

    @contextmanager
    def _opened(self) -> Iterator[int]:
        try:
            root = open_folder(self.root)
        except OSError as problem:
            if isinstance(problem, PermissionError):
                what, hint = "cannot be read", "Check its permissions."
            elif os.path.lexists(self.root) and not os.path.isdir(self.root):
                what, hint = "is not a folder", "Give --workspace the path of a folder."
            elif isinstance(problem, FileNotFoundError):
                what, hint = "does not exist", "Create it, or give --workspace another folder."
            else:
                what, hint = f"cannot be opened ({problem.strerror})", "Check what is at that path."
            raise Error(f"The workspace {self.root} {what}.", hint) from None
        try:
            yield root
        finally:
            os.close(root)


class _Memory:
    """What all the `Workspace` objects for one folder and store share in a process."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.last: Survey | None = None
        _memories.add(self)


_memories: WeakSet[_Memory] = WeakSet()


@lru_cache(maxsize=16)
def _memory(store: str, keeps: bool, scope: Scope) -> _Memory:
    return _Memory()


def _unlock() -> None:
    """The thread that held a lock does not exist in a forked child."""
    for memory in _memories:
        memory.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock)


def _inside(root: str, paths: Sequence[str]) -> Iterator[str]:
    """Those paths that lie in the root, relative to it. Of a link, both ends count."""
    for path in filter(os.path.isabs, paths):
        parent, name = os.path.split(os.path.normpath(path))
        for real in (os.path.realpath(path), os.path.join(os.path.realpath(parent), name)):
            if is_within(real, root):
                yield os.path.relpath(real, root)
