"""A stored value that is turned, in place, into the next value of its series."""

from __future__ import annotations

from collections.abc import Sequence

from blake3 import blake3

from runback.core.values.delta import Piece, common_length
from runback.core.values.hashing import Ref, digest_from


class GrowingValue:
    """Holds a value that has been checked against its hash.

    A value *continues* this one if it starts with at least half of it.
    """

    def __init__(self, ref: Ref, data: bytes) -> None:
        self.digest = ref.digest
        self.data = bytearray(data)
        self._hasher = blake3()
        """The state of the hash after the first `_hashed` bytes."""
        self._hashed = 0

    def continue_with_delta(self, ref: Ref, pieces: Sequence[Piece]) -> int | None:
        """Becomes the value that these pieces describe, and returns how many bytes stayed.

        Returns None, and stays as it is, unless that value continues this one and matches its hash.
        """
        if not pieces or isinstance(pieces[0], bytes):
            return None
        start, common = pieces[0]
        if start or not self._is_enough(common):
            return None
        rest = b"".join(map(self._bytes_of, pieces[1:]))
        if common < self._hashed:
            self._restart_hash()
        self._hasher.update(bytes(self.data[self._hashed : common]))
        self._hashed = common
        if digest_from(self._hasher.copy().update(rest)) != ref.digest:
            return None
        self.digest = ref.digest
        self.data[common:] = rest
        return common

    def continue_with(self, ref: Ref, data: bytes) -> int | None:
        """Does the same with a whole value, which has been checked already."""
        if not data.startswith(memoryview(self.data)[: len(self.data) // 2]):
            return None
        common = common_length(data, bytes(self.data))
        if common < self._hashed:
            self._restart_hash()
        self.digest = ref.digest
        self.data[common:] = data[common:]
        return common

    def _is_enough(self, common: int) -> bool:
        return len(self.data) // 2 <= common <= len(self.data)

    def _restart_hash(self) -> None:
        self._hasher = blake3()
        self._hashed = 0

    def _bytes_of(self, piece: Piece) -> bytes | bytearray:
        if isinstance(piece, bytes):
            return piece
        start, length = piece
        return self.data[start : start + length]
