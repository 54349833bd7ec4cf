"""Decides which reruns the kernel contains, and fits an agent's process to life behind the fence.

The agent's Python code goes on seeing the real temporary folder and the real environment, because
either may end up in a step's input. Its writes there are redirected like any other. Only native
code and child processes are pointed at the private folders.
"""

from __future__ import annotations

import inspect
import os
import sqlite3
import subprocess
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any, NamedTuple

from runback.core.errors import Error
from runback.isolation import fence, landlock, network_namespace
from runback.isolation.caches import PrivateFolders
from runback.runtime.base import patching
from runback.runtime.base.context import unrecorded
from runback.runtime.base.specs import Job
from runback.store import open_store
from runback.store.addresses import is_url
from runback.store.sqlite import FILES

_folders: PrivateFolders | None = None


class Guards(NamedTuple):
    network: str
    files: str
    has_namespace: bool


def is_to_be_fenced(job: Job) -> bool:
    """The fence stays for good, so it cannot go around a rerun that has real writes to make: a
    resume, a rollback with its undo functions, or a fork that may perform effects."""
    if not job.private or job.lives is not None:
        return False
    if job.change and job.change.allow_effects:
        return False
    if job.wish and not job.wish.dry_run:
        return False
    return fence.is_available()


def writable_paths(job: Job, folders: PrivateFolders) -> list[str]:
    """What a scratch copy borrows is a link to the original, which stays out of reach."""
    assert job.private
    paths = [job.private, *folders.shared]
    if moved := job.path_mapping:
        paths.append(moved.copy)
        if moved.moved_directory != moved.directory:
            paths.append(moved.moved_directory)
    return paths


def contain_this_process(job: Job, job_folder: str) -> Guards:
    """Must be called while the process still has one thread."""
    has_namespace = job.is_replay and network_namespace.cut_network()
    is_fenced = is_to_be_fenced(job) and _enclose(job, job_folder, has_namespace)
    network = "kernel" if has_namespace else "python"
    if is_fenced and job.is_replay and not has_namespace:
        if landlock.version() >= landlock.UDP:
            network = "kernel"
        elif landlock.version() >= landlock.TCP:
            network = "kernel-tcp"
    return Guards(network, "kernel" if is_fenced else "python", has_namespace)


def _enclose(job: Job, job_folder: str, has_namespace: bool) -> bool:
    global _folders
    assert job.private
    folders = PrivateFolders(job.private)
    is_fenced = fence.enclose_this_process(
        [job_folder, *writable_paths(job, folders), *_paths_of_the_store(job)],
        # A namespace has a private loopback, and counts the attempts to leave it.
        refuse_internet=job.is_replay and not has_namespace,
        refuse_unix_sockets=job.is_replay,
    )
    if is_fenced:
        _folders = folders
        _move_temporary_files(folders)
    return is_fenced


def _paths_of_the_store(job: Job) -> list[str]:
    """Its files and not its folder, which may be the user's project. Reading it makes them."""
    if is_url(job.store):
        return [job.relay] if job.relay else []
    # Whatever is wrong with the store is reported when the recording is loaded.
    with suppress(Error):
        open_store(job.store).run(str(job.source))
    return [os.path.join(job.store, name) for name in FILES]


def _move_temporary_files(folders: PrivateFolders) -> None:
    # Unlike `os.environ`, this is seen only by native code and by child processes.
    os.putenv("TMPDIR", folders.temporary)
    # SQLite has read the variable already. This setting holds for all of its connections.
    quoted = folders.temporary.replace("'", "''")
    with suppress(sqlite3.Error, UnicodeError), closing(sqlite3.connect(":memory:")) as connection:
        connection.execute(f"PRAGMA temp_store_directory = '{quoted}'")


def redirect_children() -> None:
    """Gives the private folders also to a child that is started with an environment of its own."""
    if _folders is None:
        return
    variables = _folders.variables
    before = {name: os.environ.get(name) for name in variables}
    signature = inspect.signature(subprocess.Popen._execute_child)  # type: ignore[attr-defined]

    def execute(original: Callable[..., None], *args: Any) -> None:
        call = signature.bind(*args)
        given = os.environ if call.arguments["env"] is None else call.arguments["env"]
        environment = {os.fsdecode(name): value for name, value in given.items()}
        for name, folder in variables.items():
            # A folder that the agent chose for its child stays.
            if environment.get(name) in (None, before[name]):
                environment[name] = folder
        call.arguments["env"] = environment
        prepare_for_a_child()
        original(*call.args)

    patching.patch(subprocess.Popen, "_execute_child", execute)


def prepare_for_a_child() -> None:
    if _folders is not None:
        with unrecorded():
            _folders.fill()
        if os.environ.get("XDG_CACHE_HOME") in (None, _folders.real_cache):
            os.putenv("XDG_CACHE_HOME", _folders.cache)
