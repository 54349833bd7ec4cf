"""Bytes held as a series of parts, so that a long conversation is not copied on every step."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate, compress, count
from operator import ne

from runback.core.values.delta import common_length


class Rope:
    """What it does for every part, it does in C."""

    __slots__ = ("_starts", "parts", "size")

    def __init__(self, parts: Sequence[bytes]) -> None:
        self.parts = parts
        self._starts = [0, *accumulate(map(len, parts))]
        self.size = self._starts[-1]

    def __bytes__(self) -> bytes:
        return b"".join(self.parts)

    def slice(self, start: int, end: int | None = None) -> bytes:
        end = self.size if end is None or end > self.size else end
        if start >= end:
            return b""
        starts, parts = self._starts, self.parts
        first, last = bisect_right(starts, start) - 1, bisect_left(starts, end) - 1
        start, end = start - starts[first], end - starts[last]
        if first == last:
            return parts[first][start:end]
        return b"".join([parts[first][start:], *parts[first + 1 : last], parts[last][:end]])

    def common_length(self, other: Rope) -> int:
        """How many leading bytes the two share. Parts that they share are not even read."""
        at = next(compress(count(), map(ne, self.parts, other.parts)), None)
        if at is None:
            return min(self.size, other.size)
        one, two, agreed = self.parts[at], other.parts[at], self._starts[at]
        if (within := common_length(one, two)) < min(len(one), len(two)):
            return agreed + within
        agreed += within
        return agreed + common_length(self.slice(agreed), other.slice(agreed))

    def holds(self, sample: bytes) -> bool:
        """May miss a sample that straddles two parts."""
        return any(sample in part for part in reversed(self.parts))
