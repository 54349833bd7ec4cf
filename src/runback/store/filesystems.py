"""Tells which file system a folder is on, where the operating system says."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

_MOUNTS = Path("/proc/self/mountinfo")
_SHARED = {
    *("nfs", "nfs4", "cifs", "smb3", "smbfs", "afs", "ceph", "lustre", "gpfs", "beegfs"),
    *("gfs2", "ocfs2", "wekafs", "9p", "virtiofs", "vboxsf", "prl_fs", "fakeowner", "fuse"),
}
"""The file systems that another machine, or the host of a virtual one, may be using too."""
_LOCAL_FUSE = {"fuse.fuse-overlayfs", "fuse.gocryptfs", "fuse.encfs"}
_RELIABLE_FOLDER_TIMES = {"ext3", "ext4", "xfs", "btrfs", "tmpfs"}


def kinds_by_device() -> dict[int, str]:
    """Returns the type of file system on each device. Only Linux tells; elsewhere this is empty."""
    kinds = {}
    with suppress(OSError, ValueError, IndexError):
        for fields in map(bytes.split, _MOUNTS.read_bytes().splitlines()):
            major, minor = map(int, fields[2].split(b":"))
            kinds[os.makedev(major, minor)] = os.fsdecode(fields[fields.index(b"-") + 1])
    return kinds


def is_on_a_network(folder: Path) -> bool:
    """Always false on macOS, where SQLite finds this out itself and declines to use a write-ahead
    log."""
    if folder.resolve().drive.startswith("\\\\"):
        return True
    kind = kinds_by_device().get(folder.stat().st_dev, "")
    return kind.partition(".")[0] in _SHARED and kind not in _LOCAL_FUSE


@cache
def devices_with_reliable_folder_times() -> frozenset[int]:
    """Returns the devices on which adding, removing or renaming an entry changes its folder's time.

    POSIX asks for that, but FAT, network drives and the shared folders of virtual machines do not
    all comply. So only the file systems that are known to comply are trusted.
    """
    kinds = kinds_by_device()
    return frozenset(device for device, kind in kinds.items() if kind in _RELIABLE_FOLDER_TIMES)
