"""Stretches of a text, given by their offsets."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeAlias

Span: TypeAlias = tuple[int, int]
"""A start and an end."""


def merge_spans(spans: Iterable[Span]) -> list[Span]:
    """Sorts the spans, joins those that overlap, and drops those that are empty."""
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start < merged[-1][1]:
            last_start, last_end = merged[-1]
            merged[-1] = (last_start, max(last_end, end))
        elif start < end:
            merged.append((start, end))
    return merged
