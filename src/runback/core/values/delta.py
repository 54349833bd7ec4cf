"""Describes a value as spans of an earlier value, its base, and new bytes.

A request is usually the previous request with something added near its end. But a clock in the
system prompt, or a sliding window, also changes its start. So after a mismatch, the search looks
for the offset at which the two values agree again. It looks only for long matches, because
compression finds the short ones.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import TypeAlias

Span: TypeAlias = tuple[int, int]
"""A start and a length."""

Piece: TypeAlias = bytes | Span
"""New bytes, or a span of the base."""

_MIN_MATCH_BYTES = 256
_DIRECT_COMPARISON_BYTES = 128
_SEARCH_WINDOW_BYTES = 1 << 19


def common_length(old: bytes, new: bytes, old_start: int = 0, new_start: int = 0) -> int:
    """For how many bytes the two values agree, from the given offsets on."""
    view = memoryview(new)[new_start:]
    agreed = 0
    limit = min(len(old) - old_start, len(view))
    # A comparison ends at the first difference, so this bisection reads each byte about twice.
    while limit - agreed > _DIRECT_COMPARISON_BYTES:
        middle = (agreed + limit) // 2
        if old.startswith(view[agreed:middle], old_start + agreed):
            agreed = middle
        else:
            limit = middle
    # Read as big-endian integers, the remainders differ first at the highest bit of their XOR.
    old_rest = int.from_bytes(old[old_start + agreed : old_start + limit])
    new_rest = int.from_bytes(view[agreed:limit])
    return limit - ((old_rest ^ new_rest).bit_length() + 7) // 8


def pieces(common: int, old: bytes, new: bytes) -> list[Piece]:
    """Describes a value in terms of its base.

    The two share their first `common` bytes. `old` is the rest of the base, and `new` is the rest
    of the value.
    """
    result: list[Piece] = [(0, common)] if common else []
    old_offset = new_offset = 0
    while match := _next_match(old, new, old_offset, new_offset):
        old_start, new_start, length = match
        if new_start > new_offset:
            result.append(new[new_offset:new_start])
        result.append((common + old_start, length))
        old_offset = old_start + length
        new_offset = new_start + length
    if new_offset < len(new):
        result.append(new[new_offset:])
    return result


def _next_match(
    old: bytes, new: bytes, old_offset: int, new_offset: int
) -> tuple[int, int, int] | None:
    """Finds a long stretch that both values have. Returns its start in each, and its length."""
    if len(old) - old_offset < _MIN_MATCH_BYTES:
        return None
    for probe_start in _probe_offsets(new_offset, len(new) - _MIN_MATCH_BYTES):
        probe = new[probe_start : probe_start + _MIN_MATCH_BYTES]
        skipped = probe_start - new_offset
        hit = old.find(probe, old_offset, old_offset + _SEARCH_WINDOW_BYTES + skipped)
        if hit < 0:
            continue
        # The match may begin before the probe, so it is extended in both directions.
        room = min(hit - old_offset, skipped)
        old_reversed = old[hit - room : hit][::-1]
        new_reversed = new[probe_start - room : probe_start][::-1]
        backward = common_length(old_reversed, new_reversed)
        forward = common_length(old, new, hit, probe_start)
        return hit - backward, probe_start - backward, backward + forward
    return None


def _probe_offsets(first: int, last: int) -> Iterator[int]:
    """Yields offsets from `first` to `last`, at doubling distances."""
    distance = 0
    while first + distance < last:
        yield first + distance
        distance = max(64, distance * 2)
    if last >= first:
        yield last


def rebuild(size: int, chain: Iterable[list[Piece]]) -> bytes:
    """Rebuilds a value from its own pieces, then its base's pieces, and so on down the chain.

    Only the spans that are still missing are carried down the chain, so the cost is the chain's
    length plus the value's size. Rebuilding every value on the way would cost their product.
    """
    result = bytearray(size)
    # Each missing span is a start and an end in the current delta, and a start in the result.
    missing = [(0, size, 0)]
    for delta in chain:
        wanted = missing
        missing = []
        ends = list(
            accumulate(len(piece) if isinstance(piece, bytes) else piece[1] for piece in delta)
        )
        for start, end, target in wanted:
            index = bisect_right(ends, start)
            while start < end:
                piece = delta[index]
                piece_start = ends[index - 1] if index else 0
                offset = start - piece_start
                length = min(end, ends[index]) - start
                if isinstance(piece, bytes):
                    result[target : target + length] = memoryview(piece)[offset : offset + length]
                else:
                    missing.append((piece[0] + offset, piece[0] + offset + length, target))
                start += length
                target += length
                index += 1
        if not missing:
            break
    return bytes(result)
