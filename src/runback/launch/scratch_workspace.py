"""Sets up the scratch copy in which a recorded agent runs again."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType

from runback.core.log.recording import Recording
from runback.core.values.path_mapping import PathMapping
from runback.runtime.base.call_sites import is_users
from runback.runtime.base.context import unrecorded
from runback.store import Store
from runback.store.objects import Objects


@contextmanager
def scratch_copy(
    store: Store, recording: Recording, directory: str
) -> Iterator[PathMapping | None]:
    if (start := recording.workspace) is None:
        yield None
        return
    from runback.workspace import make_scratch

    root, directory = os.fsdecode(start.root), os.path.realpath(directory)
    stood = recording.launch.directory
    inner = os.path.relpath(root, stood)
    is_inside, today = not inner.startswith(".."), os.path.normpath(os.path.join(directory, inner))
    is_gone = not (recording.worker_paths or os.path.isdir(stood) or os.path.isdir(root))
    has_moved = is_gone and (is_inside or os.path.isdir(today))
    elsewhere = (root, stood) if recording.is_foreign or has_moved else None
    if elsewhere:
        # The user chooses the workspace of a bundle, or of a project that moved, by standing in it.
        # Only a bundle is not trusted to lead out of there.
        root = directory if recording.is_foreign and not is_inside else today
    if worker_paths := recording.worker_paths:
        elsewhere = (
            os.fsdecode(start.root),
            worker_paths.back.moved(stood if elsewhere else directory),
        )
        root = worker_paths.moved(root)
    # A step of another run may have started this rerun, and must not record the copy's sweeper.
    with ExitStack() as stack:
        with unrecorded():
            copy = make_scratch(Objects(store), start.digest, root, directory)
            scratch = stack.enter_context(copy)
        try:
            yield PathMapping(root, scratch.root, directory, scratch.directory, elsewhere)
        finally:
            with unrecorded():
                stack.close()


def command_in_copy(command: Sequence[str], moved: PathMapping) -> list[str]:
    """The command with its paths in the copy, to which today's script is brought."""
    program, *words = command
    if os.sep in program:
        program = os.path.join(moved.directory, program)
    script = next((word for word in words if not word.startswith("-")), "")
    today = os.path.realpath(os.path.join(moved.directory, script))
    if today.startswith(moved.root + os.sep) and os.path.isfile(today):
        copy = moved.copy + today.removeprefix(moved.root)
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        # A folder that was only lent leads back to the original.
        if os.path.realpath(copy).startswith(moved.copy + os.sep):
            shutil.copy(today, copy)
    return [program, *(moved.moved(word) if _may_move(word, moved) else word for word in words)]


def _may_move(word: str, moved: PathMapping) -> bool:
    return moved.root in word or os.path.lexists(moved.moved(word))


class TodaysCode:
    """Imports the agent's modules as they are today, but lets them think that they lie in the copy,
    so that a path made from `__file__` leads there. A module that the run itself `changed` is data,
    and comes from the copy."""

    def __init__(self, moved: PathMapping, changed: set[str]) -> None:
        self._moved, self._changed = moved, changed

    def install(self) -> None:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        root, copy = self._moved.root + os.sep, self._moved.copy + os.sep
        places = [os.path.abspath(place) + os.sep for place in (path or sys.path)]
        originals = [root + p.removeprefix(copy) if p.startswith(copy) else p for p in places]
        if not any(place.startswith(root) and is_users(place) for place in originals):
            return None
        spec = PathFinder.find_spec(name, [os.path.normpath(place) for place in originals])
        today = spec.origin if spec and isinstance(spec.loader, SourceFileLoader) else None
        if not (spec and today and today.startswith(root) and is_users(today)):
            return None
        if today.removeprefix(root) in self._changed:
            return None
        spec.origin = copy + today.removeprefix(root)
        spec.loader = _Loader(name, today)
        if spec.submodule_search_locations:
            spec.submodule_search_locations = [os.path.dirname(spec.origin)]
        return spec


class _Loader(SourceFileLoader):
    """Leaves no bytecode, in the copy or in the original."""

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)
