"""Records how far each run's journal has come, in a file beside the SQLite database.

SQLite takes a damaged frame in its log for the end of the log, and silently drops every commit from
there on. What is left looks like a run that was killed earlier, and resuming it would repeat the
effects that were dropped. Only something outside the database can show that.

A run's watermark is written after each commit, and the file is never synced. So a crash or a power
cut can leave a watermark that is old, torn or absent, which raises no alarm, but never one that is
ahead of the commits. Each run has a slot of fixed size, at an offset that follows from its key.
"""

from __future__ import annotations

import os
import struct
import threading
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_WATERMARK = struct.Struct("<I8s")
_CHECKSUM_BYTES = 4
_SLOT_BYTES = _WATERMARK.size + _CHECKSUM_BYTES
_OPEN_FLAGS = os.O_WRONLY | os.O_CREAT | getattr(os, "O_BINARY", 0)


class Watermark(NamedTuple):
    length: int
    """How many entries the run had."""
    link: bytes
    """The start of the last entry's link in the hash chain."""


class Watermarks:
    def __init__(self, file: Path, lock: threading.RLock) -> None:
        self.file = file
        self.lock = lock
        self.descriptor: int | None = None

    def open(self, mode: int) -> None:
        # A store has to work without this file, for example on a full disk.
        with suppress(OSError):
            self.descriptor = os.open(self.file, _OPEN_FLAGS, mode)

    def close(self) -> None:
        descriptor, self.descriptor = self.descriptor, None
        if descriptor is not None:
            with suppress(OSError):
                os.close(descriptor)

    def write(self, key: int, length: int, link: bytes) -> None:
        """A length of 0 says that there is no such run."""
        packed = _WATERMARK.pack(length, link)
        with self.lock:
            if self.descriptor is None:
                return
            try:
                os.lseek(self.descriptor, key * _SLOT_BYTES, os.SEEK_SET)
                os.write(self.descriptor, packed + zlib.crc32(packed).to_bytes(_CHECKSUM_BYTES))
            except OSError:
                return

    def read(self, first: int = 0, count: int | None = None) -> dict[int, Watermark]:
        """Returns the intact watermarks from the key `first` on, by key."""
        try:
            with self.file.open("rb") as file:
                file.seek(first * _SLOT_BYTES)
                data = file.read(-1 if count is None else count * _SLOT_BYTES)
        except OSError:
            return {}
        found = {}
        for index in range(len(data) // _SLOT_BYTES):
            slot = data[index * _SLOT_BYTES : (index + 1) * _SLOT_BYTES]
            packed, checksum = slot[: _WATERMARK.size], slot[_WATERMARK.size :]
            watermark = Watermark(*_WATERMARK.unpack(packed))
            if watermark.length and int.from_bytes(checksum) == zlib.crc32(packed):
                found[first + index] = watermark
        return found
