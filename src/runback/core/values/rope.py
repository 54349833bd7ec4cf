"""Bytes held as a series of parts, so that a long conversation is not copied on every step."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate, compress, count
from operator import ne

from runback.core.values.delta import common_length


class Rope:
    """A rope can have thousands of parts, so the methods that every step uses loop in C."""

    __slots__ = ("_offsets", "parts", "size")

    def __init__(self, parts: Sequence[bytes]) -> None:
        self.parts = parts
        self._offsets = [0, *accumulate(map(len, parts))]
        self.size = self._offsets[-1]

    def __bytes__(self) -> bytes:
        return b"".join(self.parts)

    def slice(self, start: int, end: int | None = None) -> bytes:
        if end is None or end > self.size:
            end = self.size
        if start >= end:
            return b""
        parts = self.parts
        first = bisect_right(self._offsets, start) - 1
        last = bisect_left(self._offsets, end) - 1
        start -= self._offsets[first]
        end -= self._offsets[last]
        if first == last:
            return parts[first][start:end]
        return b"".join([parts[first][start:], *parts[first + 1 : last], parts[last][:end]])

    def common_length(self, other: Rope) -> int:
        """How many leading bytes the two ropes share. A part that both hold is not read."""
        differing_indices = compress(count(), map(ne, self.parts, other.parts))
        index = next(differing_indices, None)
        if index is None:
            return min(self.size, other.size)
        own_part, other_part = self.parts[index], other.parts[index]
        within_part = common_length(own_part, other_part)
        common = self._offsets[index] + within_part
        if within_part < min(len(own_part), len(other_part)):
            return common
        # One part is a prefix of the other, so the ropes may agree beyond it.
        return common + common_length(self.slice(common), other.slice(common))

    def holds(self, sample: bytes) -> bool:
        """Whether a single part contains the sample. A sample that spans two parts is missed."""
        return any(sample in part for part in reversed(self.parts))
