"""Knows the file systems on which a folder's times show that its names are the same.

POSIX asks for that, but FAT, network drives and the shared folders of virtual machines do not all
keep to it. So only those that are known to are believed, and only Linux says which is which.
"""

from __future__ import annotations

from functools import cache

from runback.store.filesystems import kinds_by_device

_FAITHFUL = {"ext3", "ext4", "xfs", "btrfs", "tmpfs"}


@cache
def faithful_devices() -> frozenset[int]:
    """Those on which adding, removing or renaming an entry always gives its folder a new time."""
    return frozenset(device for device, kind in kinds_by_device().items() if kind in _FAITHFUL)
