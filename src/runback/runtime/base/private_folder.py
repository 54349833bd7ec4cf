"""The temporary folder that receives what a rerun writes.

The agent's Python code still sees the real temporary folder and the real environment, because
either may end up in a step's input. Its writes there are redirected like any other. Only native
code and child processes are pointed at the private folder, which the functions here do.
"""

from __future__ import annotations

import inspect
import os
import sqlite3
import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from runback.isolation.caches import PrivateFolders
from runback.isolation.temporary_folder import swept_folder
from runback.runtime.base import patching
from runback.runtime.base.context import unrecorded
from runback.runtime.base.specs import RerunSpec

S = TypeVar("S", bound=RerunSpec)

_folders: PrivateFolders | None = None
"""Set once the kernel lets this process write nowhere else."""


@contextmanager
def with_private_folder(spec: S) -> Iterator[S]:
    """Yields the spec with a new private folder, and removes the folder afterwards."""
    with ExitStack() as stack:
        # A step of another run may have started this rerun, and must not record these writes.
        with unrecorded():
            spec = with_private_folder_in(spec, stack.enter_context(swept_folder()))
        try:
            yield spec
        finally:
            with unrecorded():
                stack.close()


def with_private_folder_in(spec: S, parent: Path) -> S:
    folder = parent / "private"
    folder.mkdir()
    return replace(spec, private_folder=str(folder))


def redirect_native_code(folders: PrivateFolders) -> None:
    """Sends the temporary files of native code and of child processes to the private folder."""
    global _folders
    _folders = folders
    # Unlike `os.environ`, this is seen only by native code and by child processes.
    os.putenv("TMPDIR", folders.temporary)
    # SQLite has read the variable already. This setting holds for all of its connections.
    quoted = folders.temporary.replace("'", "''")
    with suppress(sqlite3.Error, UnicodeError), closing(sqlite3.connect(":memory:")) as connection:
        connection.execute(f"PRAGMA temp_store_directory = '{quoted}'")


def real_temporary() -> str | None:
    """Returns the temporary folder that a fenced process would otherwise have."""
    return _folders.real_temporary if _folders else None


def mirrored_names() -> frozenset[str]:
    """Returns the names in the private temporary folder that Runback itself has put there."""
    return _folders.mirrored if _folders else frozenset()


def redirect_children() -> None:
    """Gives the private folders also to a child that is started with an environment of its own."""
    if _folders is None:
        return
    inherited = {name: os.environ.get(name) for name in _folders.variables}
    signature = inspect.signature(subprocess.Popen._execute_child)  # type: ignore[attr-defined]

    def execute(original: Callable[..., None], *args: Any) -> None:
        call = signature.bind(*args)
        given = os.environ if call.arguments["env"] is None else call.arguments["env"]
        environment = {os.fsdecode(name): value for name, value in given.items()}
        assert _folders
        for name, folder in _folders.variables.items():
            # A folder that the agent chose for its child stays.
            if environment.get(name) in (None, inherited[name]):
                environment[name] = folder
        call.arguments["env"] = environment
        prepare_for_a_child()
        original(*call.args)

    patching.patch(subprocess.Popen, "_execute_child", execute)


def prepare_for_a_child() -> None:
    """Fills the private cache folder, which is put off until a child process may need it."""
    if _folders is None:
        return
    with unrecorded():
        _folders.fill()
    if os.environ.get("XDG_CACHE_HOME") in (None, _folders.real_cache):
        os.putenv("XDG_CACHE_HOME", _folders.cache)
