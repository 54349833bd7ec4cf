"""Builds the conditions of queries, each as SQL with its parameters."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from runback.store.database import Statement

T = TypeVar("T")

LAST_KEY = 1 << 31
_MAX_PARAMETERS = 500


def all_of(conditions: Iterable[Statement]) -> Statement:
    """Returns the condition that all of these hold."""
    tests = []
    parameters: list[Any] = []
    for test, values in conditions:
        tests.append(test)
        parameters += values
    return " AND ".join(tests) or "TRUE", parameters


def in_chunks(items: Sequence[T]) -> Iterator[Sequence[T]]:
    """Yields the items in groups that are small enough to be the parameters of one query."""
    for start in range(0, len(items), _MAX_PARAMETERS):
        yield items[start : start + _MAX_PARAMETERS]


def is_one_of(column: str, values: Sequence[Any]) -> Statement:
    """Returns the condition that a column has one of these values, of which there must be some."""
    return f"{column} IN ({', '.join('?' * len(values))})", values


def is_tagged(
    rows: Sequence[tuple[str, str]], newest: int | None = None, before: int = LAST_KEY
) -> Statement:
    """Returns the condition that the index of tags lists a run under one of these names and values.

    With `newest`, it looks only at that many runs for each, among those with keys below `before`.
    """
    query = "SELECT run FROM tags WHERE name = ? AND value = ? AND run < ?"
    if newest is not None:
        query = f"SELECT run FROM ({query} ORDER BY run DESC LIMIT {newest:d}) AS t"
    parameters = [part for row in rows for part in (*row, before)]
    return f"key IN ({' UNION ALL '.join(query for _ in rows)})", parameters
