"""Decides which reruns the kernel contains, and puts the agent's process behind that fence."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import NamedTuple

from runback.core.errors import Error
from runback.isolation import fence, landlock, network_namespace
from runback.isolation.caches import PrivateFolders
from runback.launch import handoff
from runback.runtime.base import private_folder
from runback.runtime.base.specs import (
    ForkSpec,
    RecordSpec,
    RerunSpec,
    ResumeSpec,
    RollbackSpec,
    RunSpec,
    is_offline_replay,
)
from runback.store import open_store
from runback.store.addresses import is_url
from runback.store.sqlite import FILES


class Guards(NamedTuple):
    """What guards a process's network and files, in the words of the run's report."""

    network: str
    files: str
    has_namespace: bool


def should_fence(spec: RerunSpec) -> bool:
    """Whether the kernel is to refuse the rerun's writes.

    The fence cannot be lifted, so it cannot go around a rerun that has real writes to make.
    """
    match spec:
        case ResumeSpec():
            has_real_writes = True
        case ForkSpec():
            has_real_writes = spec.change.allow_effects
        case RollbackSpec():
            has_real_writes = not spec.request.dry_run
        case _:
            has_real_writes = False
    return spec.private_folder is not None and not has_real_writes and fence.is_available()


def can_isolate() -> bool:
    """Whether the kernel will keep a replay's processes from real files and from the network."""
    return fence.is_available() and landlock.version() >= landlock.TCP


def writable_paths(spec: RerunSpec, folders: PrivateFolders) -> list[str]:
    """Returns where a fenced rerun may write. A link out of a scratch copy stays read-only."""
    assert spec.private_folder
    paths = [spec.private_folder, *folders.shared]
    if mapping := spec.path_mapping:
        paths.append(mapping.copy)
        if mapping.moved_directory != mapping.directory:
            paths.append(mapping.moved_directory)
    return paths


def contain_this_process(
    spec: RunSpec, handoff_folder: str, wrapper: handoff.Wrapper | None = None
) -> Guards:
    """Applies the kernel's guards. The process must still have only one thread.

    An agent below a `wrapper` is behind that wrapper's guards already.
    """
    if isinstance(spec, RecordSpec):
        return Guards("python", "python", has_namespace=False)
    is_offline = is_offline_replay(spec)
    has_namespace = os.path.exists(os.path.join(handoff_folder, handoff.NAMESPACE))
    if is_offline and not has_namespace:
        has_namespace = network_namespace.cut_network()
    is_fenced = should_fence(spec) and _enclose(spec, handoff_folder, has_namespace, wrapper)
    network = "python"
    if has_namespace:
        network = "kernel"
    elif is_fenced and is_offline:
        if landlock.version() >= landlock.UDP:
            network = "kernel"
        elif landlock.version() >= landlock.TCP:
            network = "kernel-tcp"
    return Guards(network, "kernel" if is_fenced else "python", has_namespace)


def move_fence(spec: ForkSpec, handoff_folder: str) -> None:
    """Narrows the fence of a parked process's copy to its own folders, inside the original's.

    The kernel allows few layers, so a copy that is going to park again keeps the wider fence.
    """
    if not fence.is_in_force():
        return
    assert spec.private_folder
    folders = PrivateFolders(spec.private_folder, private_folder.real_temporary())
    private_folder.redirect_native_code(folders)
    if not spec.park_before:
        writable = [handoff_folder, *writable_paths(spec, folders), *_store_paths(spec)]
        fence.enclose_this_process(writable, refuse_internet=False, refuse_unix_sockets=False)


def _enclose(
    spec: RerunSpec, handoff_folder: str, has_namespace: bool, wrapper: handoff.Wrapper | None
) -> bool:
    assert spec.private_folder
    folders = PrivateFolders(spec.private_folder, wrapper.real_temporary if wrapper else None)
    is_offline = is_offline_replay(spec)
    is_fenced = fence.enclose_this_process(
        [handoff_folder, *writable_paths(spec, folders), *_store_paths(spec)],
        # A namespace has a private loopback, and counts the attempts to leave it.
        refuse_internet=is_offline and not has_namespace,
        refuse_unix_sockets=is_offline,
    )
    if is_fenced:
        private_folder.redirect_native_code(folders)
    return is_fenced


def _store_paths(spec: RerunSpec) -> list[str]:
    """Returns the store's files and not its folder, which may be the user's project."""
    if is_url(spec.store):
        return [spec.relay] if spec.relay else []
    # Reading the store creates those files. An error is reported when the recording is loaded.
    with suppress(Error):
        open_store(spec.store).run(spec.source)
    return [os.path.join(spec.store, name) for name in FILES]
