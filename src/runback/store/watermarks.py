"""Notes how far each run's journal has come, in a file beside the SQLite database.

SQLite takes a damaged frame in its log for the end of the log, and silently drops every commit from
there on. What is left looks like a run that was killed earlier, and resuming it would repeat the
effects that were dropped. Only something outside the database can show that.

A run's end is noted after each commit, and the file is never synced. So a crash or a power cut can
leave a note that is old, torn or absent, which raises no alarm, but never one that is ahead of what
was committed. Each run has a slot of fixed size, at the place that its key gives.
"""

from __future__ import annotations

import os
import struct
import threading
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_NOTE = struct.Struct("<I8s")
_SLOT = _NOTE.size + 4
_WRITE = os.O_WRONLY | os.O_CREAT | getattr(os, "O_BINARY", 0)


class End(NamedTuple):
    length: int
    link: bytes
    """The start of the last entry's link in the hash chain."""


class Ends:
    def __init__(self, file: Path, lock: threading.RLock) -> None:
        self.file = file
        self.lock = lock
        self.descriptor: int | None = None

    def open(self, mode: int) -> None:
        """A store works without the file, as one on a full disk has to."""
        with suppress(OSError):
            self.descriptor = os.open(self.file, _WRITE, mode)

    def close(self) -> None:
        descriptor, self.descriptor = self.descriptor, None
        if descriptor is not None:
            with suppress(OSError):
                os.close(descriptor)

    def note(self, key: int, length: int, link: bytes) -> None:
        """A length of 0 says that there is no such run."""
        note = _NOTE.pack(length, link)
        with self.lock:
            if self.descriptor is None:
                return
            try:
                os.lseek(self.descriptor, key * _SLOT, os.SEEK_SET)
                os.write(self.descriptor, note + zlib.crc32(note).to_bytes(4))
            except OSError:
                return

    def read(self, first: int = 0, count: int | None = None) -> dict[int, End]:
        """The sound notes from the key `first` on, by key."""
        try:
            with self.file.open("rb") as file:
                file.seek(first * _SLOT)
                data = file.read(-1 if count is None else count * _SLOT)
        except OSError:
            return {}
        ends = {}
        for key, start in enumerate(range(0, len(data) - _SLOT + 1, _SLOT), first):
            slot = data[start : start + _SLOT]
            note, checksum = slot[: _NOTE.size], slot[_NOTE.size :]
            end = End(*_NOTE.unpack(note))
            if end.length and checksum == zlib.crc32(note).to_bytes(4):
                ends[key] = end
        return ends
