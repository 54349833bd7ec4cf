"""The contract between the shared SQL and a database engine."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

from runback.core.errors import Error
from runback.core.stored_names import stored_as

Statement: TypeAlias = tuple[str, Sequence[Any]]
"""SQL with `?` for each parameter, and the parameters."""

BEING_READ = "another process is reading the store"


class Concurrent(list[Statement]):
    """The statements of a write that may overlap with other `Concurrent` writes, though never with
    a plain write. Such statements can rely only on unique keys and on their own WHERE clauses."""


@stored_as("runback.store.database:Conflict")
class Conflict(Exception):
    """A write would have repeated a unique key, so none of its statements was applied."""


@stored_as("runback.store.database:Damaged")
class Damaged(Error):
    """The store does not hold what was written to it. `what` describes the damage."""

    def __init__(self, place: str, what: str) -> None:
        super().__init__(
            f"The store at {place} is damaged: {what}.",
            "See what is still usable with: runback check. Nothing was changed.",
        )
        self.what = what


class Database(Protocol):
    """A database engine. It is safe to share between threads, and every failure is a `Conflict` or
    an `Error`. No lock or cursor outlives a call, so none is held while the user's code runs."""

    place: str
    """The folder, or the URL without its secrets."""

    def read(self, sql: str, parameters: Sequence[Any] = ()) -> list[tuple[Any, ...]]:
        """Returns every row of a query. A store that does not exist yet has no rows."""

    def write(self, statements: Sequence[Statement]) -> None:
        """Applies all the statements or none, durably, and creates the store if need be. Writes do
        not overlap, so what the first statement finds still holds at the last."""

    def compact(self, *, is_erasure: bool) -> str | None:
        """Frees the space of deleted rows. For an erasure, it also removes every trace of them from
        the tables' files. Returns what prevented that, or None."""

    def size(self) -> int:
        """Returns the size in bytes, which is 0 for a store that does not exist yet."""

    def faults(self) -> list[str]:
        """Returns what the engine finds wrong with its own structures."""

    def close(self) -> None:
        """Closes the connections. The next call opens new ones."""


def seconds_in(variable: str, default: float) -> float:
    """Reads a number of seconds from an environment variable."""
    try:
        seconds = float(os.environ.get(variable) or default)
    except ValueError:
        seconds = 0
    if not 0 < seconds < 1e6:
        raise Error(
            f"{variable} is not a number of seconds.", "Set it to a number above 0, or unset it."
        )
    return seconds


def log_background_failure(what: str, error: Exception) -> None:
    """Logs at the debug level, because a warning would appear in the agent's own output."""
    import logging

    logging.getLogger("runback.store").debug("%s: %s", what, error)
