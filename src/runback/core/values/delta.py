"""Describes new bytes as pieces of older ones.

A request usually is the previous request with something added near its end, but a clock in the
system prompt or a sliding window also changes its start. So after a mismatch the search looks for
the place where the two agree again. It seeks only long runs; compression finds the short ones.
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

_MIN_RUN = 256
_FEW = 128
_REACH = 1 << 19


def common_length(old: bytes, new: bytes, old_at: int = 0, new_at: int = 0) -> int:
    """How far the two agree from these offsets on."""
    view = memoryview(new)[new_at:]
    agreed, limit = 0, min(len(old) - old_at, len(view))
    # A comparison ends at the first difference, so halving reads each byte about twice.
    while limit - agreed > _FEW:
        middle = (agreed + limit) // 2
        if old.startswith(view[agreed:middle], old_at + agreed):
            agreed = middle
        else:
            limit = middle
    one, two = old[old_at + agreed : old_at + limit], view[agreed:limit]
    differing = int.from_bytes(one) ^ int.from_bytes(two)
    return limit - (differing.bit_length() + 7) // 8


def pieces(common: int, old: bytes, new: bytes) -> list[Piece]:
    """A value in terms of its base. They share `common` bytes, then go on as `old` and `new`."""
    found: list[Piece] = [(0, common)] if common else []
    old_at = new_at = 0
    while run := _next_run(old, new, old_at, new_at):
        old_start, new_start, length = run
        found += [new[new_at:new_start], (common + old_start, length)]
        old_at, new_at = old_start + length, new_start + length
    found.append(new[new_at:])
    return [piece for piece in found if piece]


def _next_run(old: bytes, new: bytes, old_at: int, new_at: int) -> tuple[int, int, int] | None:
    """Probes ever further into `new` for a long run that `old` has too."""
    if len(old) - old_at < _MIN_RUN:
        return None
    for probe_at in _probe_offsets(new_at, len(new) - _MIN_RUN):
        probe = new[probe_at : probe_at + _MIN_RUN]
        hit = old.find(probe, old_at, old_at + _REACH + probe_at - new_at)
        if hit >= 0:
            back = min(hit - old_at, probe_at - new_at)
            back = common_length(old[hit - back : hit][::-1], new[probe_at - back : probe_at][::-1])
            return hit - back, probe_at - back, back + common_length(old, new, hit, probe_at)
    return None


def _probe_offsets(start: int, last: int) -> Iterator[int]:
    skip = 0
    while start + skip < last:
        yield start + skip
        skip = max(64, skip * 2)
    if last >= start:
        yield last


def rebuild(size: int, chain: Iterable[list[Piece]]) -> bytes:
    """The bytes of a value, from its own pieces, then its base's, then that base's, and so on.

    Only the spans still missing are carried down the chain, so the cost is the chain's length plus
    the value's size. Rebuilding every value on the way would cost their product.
    """
    result = bytearray(size)
    missing = [(0, size, 0)]  # Start and end in the current link, and start in the result.
    for link in chain:
        wanted, missing = missing, []
        ends = list(accumulate(len(p) if isinstance(p, bytes) else p[1] for p in link))
        for start, end, target in wanted:
            index = bisect_right(ends, start)
            while start < end:
                piece = link[index]
                offset = start - (ends[index - 1] if index else 0)
                length = min(end, ends[index]) - start
                if isinstance(piece, bytes):
                    result[target : target + length] = memoryview(piece)[offset : offset + length]
                else:
                    missing.append((piece[0] + offset, piece[0] + offset + length, target))
                start, target, index = start + length, target + length, index + 1
        if not missing:
            break
    return bytes(result)
