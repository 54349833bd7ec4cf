"""Sets up the scratch copy of a workspace, in which a recorded agent runs again.

The copy has the files as they were when the run started, but the rerun has to test the current
code. So the current script is put into the copy, and modules are imported from the original.
"""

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
    """Yields the paths of a new copy, or None if the run has no workspace.

    `directory` is where the agent would run if there were no copy.
    """
    start = recording.workspace
    if start is None:
        yield None
        return
    from runback.workspace import make_scratch

    directory = os.path.realpath(directory)
    root, recorded_paths = _locate_workspace(recording, os.fsdecode(start.root), directory)
    # A step of another run may have started this rerun, and must not record the copy's sweeper.
    with ExitStack() as stack:
        with unrecorded():
            copy = make_scratch(Objects(store), start.digest, root, directory)
            scratch = stack.enter_context(copy)
        try:
            yield PathMapping(root, scratch.root, directory, scratch.directory, recorded_paths)
        finally:
            with unrecorded():
                stack.close()


def _locate_workspace(
    recording: Recording, recorded_root: str, directory: str
) -> tuple[str, tuple[str, str] | None]:
    """Returns where the workspace is now, and if it has moved, the recorded root and directory."""
    recorded_directory = recording.launch.directory
    relative_root = os.path.relpath(recorded_root, recorded_directory)
    is_inside = not relative_root.startswith("..")
    current_root = os.path.normpath(os.path.join(directory, relative_root))
    still_exists = (
        recording.worker_paths or os.path.isdir(recorded_directory) or os.path.isdir(recorded_root)
    )
    has_moved = not still_exists and (is_inside or os.path.isdir(current_root))

    # The working directory chooses the workspace of a bundle, or of a project that has moved.
    if recording.is_foreign and not is_inside:
        # A bundle is not trusted to lead out of the working directory.
        root = directory
    elif recording.is_foreign or has_moved:
        root = current_root
    else:
        root = recorded_root

    is_elsewhere = recording.is_foreign or has_moved
    if worker_paths := recording.worker_paths:
        users_directory = worker_paths.back.moved(recorded_directory if is_elsewhere else directory)
        return worker_paths.moved(root), (recorded_root, users_directory)
    if is_elsewhere:
        return root, (recorded_root, recorded_directory)
    return root, None


def command_in_copy(command: Sequence[str], mapping: PathMapping) -> list[str]:
    """Returns the command with its paths in the copy, and puts the current script there."""
    program, *words = command
    if os.sep in program:
        program = os.path.join(mapping.directory, program)
    script = next((word for word in words if not word.startswith("-")), "")
    copy_current_script(script, mapping)
    return [program, *(_word_in_copy(word, mapping) for word in words)]


def wrapper_in_copy(command: Sequence[str], mapping: PathMapping) -> list[str]:
    """Like `command_in_copy`, for a command that starts the agent. A script may write next to
    itself, so it runs from the copy too."""
    words = list(command)
    for word in (*words, "Makefile"):
        if word == words[0] or word.endswith((".sh", "Makefile")):
            copy_current_script(word, mapping)
    if os.sep in words[0]:
        words[0] = os.path.normpath(os.path.join(mapping.directory, words[0]))
    return [_word_in_copy(word, mapping) for word in words]


def copy_current_script(script: str, mapping: PathMapping) -> None:
    original = os.path.realpath(os.path.join(mapping.directory, script))
    if original.startswith(mapping.root + os.sep) and os.path.isfile(original):
        copy = mapping.copy + original.removeprefix(mapping.root)
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        # A folder that was linked instead of copied leads back to the original.
        if os.path.realpath(copy).startswith(mapping.copy + os.sep):
            shutil.copy(original, copy)


def copy_data_files(
    files: Sequence[str], store: Store, recording: Recording, mapping: PathMapping
) -> None:
    """Puts the current form of these files into the copy, unless the recorded run changed them."""
    from runback.workspace import changes

    snapshots = recording.timeline.snapshots
    changed = changes(Objects(store), snapshots[0].digest, snapshots[-1].digest)
    own = recording.files("wrote") | {change.path for change in changed}
    for file in files:
        if os.path.relpath(file, mapping.root) not in own:
            copy_current_script(file, mapping)


def _word_in_copy(word: str, mapping: PathMapping) -> str:
    moved = mapping.moved(word)
    if mapping.root in word or os.path.lexists(moved):
        return moved
    return word


class CurrentCodeFinder:
    """Imports the current version of the agent's modules, but gives them a `__file__` in the copy.

    A path that the agent derives from `__file__` then leads into the copy. A module that the run
    itself `changed` counts as data, and is imported from the copy.
    """

    def __init__(self, mapping: PathMapping, changed: set[str]) -> None:
        self._root = mapping.root + os.sep
        self._copy = mapping.copy + os.sep
        self._changed = changed

    def install(self) -> None:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        folders = [self._original_folder(folder) for folder in path or sys.path]
        if not any(map(self._is_in_workspace, folders)):
            return None
        spec = PathFinder.find_spec(name, [os.path.normpath(folder) for folder in folders])
        if not (spec and spec.origin and isinstance(spec.loader, SourceFileLoader)):
            return None
        original = spec.origin
        relative = original.removeprefix(self._root)
        if not self._is_in_workspace(original) or relative in self._changed:
            return None
        spec.origin = self._copy + relative
        spec.loader = _UncachedLoader(name, original)
        if spec.submodule_search_locations:
            spec.submodule_search_locations = [os.path.dirname(spec.origin)]
        return spec

    def _original_folder(self, folder: str) -> str:
        folder = os.path.abspath(folder) + os.sep
        if folder.startswith(self._copy):
            return self._root + folder.removeprefix(self._copy)
        return folder

    def _is_in_workspace(self, path: str) -> bool:
        """Whether the path is the user's own code there, and not an installed package's."""
        return path.startswith(self._root) and is_users(path)


class _UncachedLoader(SourceFileLoader):
    """Writes no bytecode, in the copy or in the original."""

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)
