"""Pairs the steps of two runs through insertions and deletions.

Steps are paired among siblings, so sub-agents that ran side by side do not get mixed up. Equal
requests anchor the pairing, and what lies between two anchors is paired by name.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from typing import TypeAlias

from runback.core.log.entries import StepRecord

Pair: TypeAlias = tuple[StepRecord | None, StepRecord | None]

_WINDOW = 8192
"""How far ahead a counterpart is looked for, which keeps time linear and memory bounded."""


def align(left: Sequence[StepRecord], right: Sequence[StepRecord]) -> Iterator[Pair]:
    """Yields every step once, paired where possible, each followed by the steps inside it."""
    inside_left, inside_right = _children(left), _children(right)

    def below(one: list[StepRecord], other: list[StepRecord]) -> Iterator[Pair]:
        for a, b in _siblings(one, other):
            yield a, b
            inner = inside_left[a.number] if a else [], inside_right[b.number] if b else []
            if any(inner):
                yield from below(*inner)

    return below(inside_left[0], inside_right[0])


def _children(steps: Sequence[StepRecord]) -> dict[int, list[StepRecord]]:
    numbers = {step.number for step in steps}
    children: dict[int, list[StepRecord]] = defaultdict(list)
    for step in steps:
        children[step.parent if step.parent in numbers else 0].append(step)
    return children


def _request(step: StepRecord) -> Hashable:
    return step.kind, step.name, step.request.digest


def _name(step: StepRecord) -> Hashable:
    return step.kind, step.name


def _siblings(left: list[StepRecord], right: list[StepRecord]) -> Iterator[Pair]:
    anchors = list(common([*map(_request, left)], [*map(_request, right)]))
    moved = _reordered(left, right, anchors)
    taken = {step.number for step in moved.values()}
    for lefts, rights, anchor in _stretches(left, right, anchors):
        yield from ((step, moved[step.number]) for step in lefts if step.number in moved)
        lefts = [step for step in lefts if step.number not in moved]
        rights = [step for step in rights if step.number not in taken]
        named = list(common([*map(_name, lefts)], [*map(_name, rights)]))
        for removed, added, pair in _stretches(lefts, rights, named):
            yield from ((step, None) for step in removed)
            yield from ((None, step) for step in added)
            yield from pair
        yield from anchor


def _stretches(
    left: list[StepRecord], right: list[StepRecord], matches: list[tuple[int, int]]
) -> Iterator[tuple[list[StepRecord], list[StepRecord], list[Pair]]]:
    """Yields the steps before each match, with the match, and then the steps after the last."""
    a = b = 0
    for i, j in matches:
        yield left[a:i], right[b:j], [(left[i], right[j])]
        a, b = i + 1, j + 1
    yield left[a:], right[b:], []


def _reordered(
    left: list[StepRecord], right: list[StepRecord], anchors: list[tuple[int, int]]
) -> dict[int, StepRecord]:
    """Pairs equal requests of concurrent tasks that started in a different order."""
    paired_left, paired_right = {i for i, _ in anchors}, {j for _, j in anchors}
    spare: dict[Hashable, deque[StepRecord]] = defaultdict(deque)
    is_concurrent = len({step.task for step in left}) > 1
    for j, step in enumerate(right):
        if is_concurrent and step.task and j not in paired_right:
            spare[_request(step)].append(step)
    return {
        step.number: spare[_request(step)].popleft()
        for i, step in enumerate(left)
        if step.task and i not in paired_left and spare[_request(step)]
    }


def common(left: Sequence[Hashable], right: Sequence[Hashable]) -> Iterator[tuple[int, int]]:
    """Yields the index pairs of a longest common subsequence, taking the earliest matches."""
    a = b = 0
    while a < len(left) and b < len(right):
        one, other = left[a : a + _WINDOW], right[b : b + _WINDOW]
        rows = _table(one, other)
        i = j = 0
        # Beyond a window's middle, the best choice depends on what the window does not show.
        end_i = len(one) if a + _WINDOW >= len(left) else _WINDOW // 2
        end_j = len(other) if b + _WINDOW >= len(right) else _WINDOW // 2
        while i < end_i and j < end_j:
            if one[i] == other[j]:
                yield a + i, b + j
                i, j = i + 1, j + 1
            elif rows[len(one) - i] >> (len(other) - 1 - j) & 1:
                j += 1
            else:
                i += 1
        a, b = a + i, b + j


def _table(left: Sequence[Hashable], right: Sequence[Hashable]) -> list[int]:
    """Builds the longest-common-subsequence table for suffixes, with each row in one integer.

    Bit `k` of `rows[n]` is set if the item `k` from the end of `right` can be skipped at no loss
    when it is matched against the last `n` items of `left`.
    """
    places: dict[Hashable, int] = defaultdict(int)
    for bit, key in enumerate(reversed(right)):
        places[key] |= 1 << bit
    full = (1 << len(right)) - 1
    rows = [full]
    for key in reversed(left):
        found = rows[-1] & places.get(key, 0)
        rows.append(((rows[-1] + found) | (rows[-1] - found)) & full)
    return rows
