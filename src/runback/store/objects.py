"""Bytes kept under their own hash: the contents and trees of workspace snapshots."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import zstandard

from runback.core.errors import Error
from runback.core.values.hashing import digest_of
from runback.store.database import Damaged
from runback.store.packs import compress_blob, decompress_blob
from runback.store.sql import RunSource

_BATCH_BYTES = 16 << 20
_BATCH_OBJECTS = 2000


class Objects:
    """Reads and adds objects. With `keeps=False` the store is never written: new trees stay in
    memory, and new file contents are dropped."""

    def __init__(self, store: RunSource, *, keeps: bool = True) -> None:
        self.store = store
        self.keeps = keeps
        self._memory: dict[bytes, bytes | None] = {}
        """The objects that were added but not stored. A dropped file content is None."""

    def has(self, digest: bytes) -> bool:
        return self._memory.get(digest) is not None or bool(self.store.held_blobs([digest]))

    def read(self, digest: bytes, what: str = "a part of a workspace snapshot") -> bytes:
        """Returns an object, checked against its hash. `what` names the object in an error."""
        if (tree := self._memory.get(digest)) is not None:
            return tree
        data = self.store.blob(digest)
        if data is None and digest in self._memory:
            raise Error(
                f"A replay stores nothing, so there is no copy of {what}.",
                "Go back to a snapshot that was recorded.",
            )
        if data is None:
            raise Damaged(self.store.place, f"{what} is missing")
        if (raw := _unpacked(data)) is None:
            raise Damaged(self.store.place, f"{what} cannot be unpacked")
        if digest_of(raw) != digest:
            raise Damaged(self.store.place, f"{what} does not match its hash")
        return raw

    @contextmanager
    def adding(self) -> Iterator[Additions]:
        additions = Additions(self.store if self.keeps else None, self._memory)
        yield additions
        additions.flush()


def is_sound(digest: bytes, data: bytes) -> bool:
    """Whether a stored blob unpacks to bytes that have this digest."""
    raw = _unpacked(data)
    return raw is not None and digest_of(raw) == digest


def _unpacked(data: bytes) -> bytes | None:
    try:
        return decompress_blob(data)
    except (zstandard.ZstdError, TypeError, ValueError):
        return None


class Additions:
    """Writes new objects in batches, in the order in which they were added. A tree is added after
    everything that it names, so a store that has a tree has everything under it, even after a
    kill."""

    def __init__(self, store: RunSource | None, memory: dict[bytes, bytes | None]) -> None:
        self._store = store
        self._memory = memory
        self._waiting: dict[bytes, bytes] = {}
        self._bytes = 0

    def content(self, raw: bytes) -> bytes:
        digest = digest_of(raw)
        if not self._store:
            self._memory.setdefault(digest, None)
        elif digest not in self._waiting:
            self._waiting[digest] = raw
            self._bytes += len(raw)
            if self._bytes >= _BATCH_BYTES or len(self._waiting) >= _BATCH_OBJECTS:
                self.flush()
        return digest

    def tree(self, raw: bytes) -> bytes:
        digest = self.content(raw)
        if not self._store:
            self._memory[digest] = raw
        return digest

    def flush(self) -> None:
        waiting, self._waiting = self._waiting, {}
        self._bytes = 0
        if self._store and waiting:
            held = self._store.held_blobs(list(waiting))
            new = {key: compress_blob(raw) for key, raw in waiting.items() if key not in held}
            if new:
                self._store.add_blobs(new)
