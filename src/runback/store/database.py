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
    """A write that may overlap with others of this kind, though never with a plain one. Among
    themselves they can count only on unique keys, and on each statement's own WHERE."""


@stored_as("runback.store.database:Conflict")
class Conflict(Exception):
    """A write would have repeated a unique key. Nothing of it was applied."""


@stored_as("runback.store.database:Damaged")
class Damaged(Error):
    def __init__(self, place: str, what: str) -> None:
        super().__init__(
            f"The store at {place} is damaged: {what}.",
            "See what is still usable with: runback check. Nothing was changed.",
        )
        self.what = what


class Database(Protocol):
    """Safe to share between threads. No lock or cursor outlives a call, so none is ever held while
    the user's code runs. Every failure is a `Conflict` or an `Error`."""

    place: str
    """Where this is, fit to print."""

    def read(self, sql: str, parameters: Sequence[Any] = ()) -> list[tuple[Any, ...]]:
        """Every row of a query. A store that does not exist yet has none."""

    def write(self, statements: Sequence[Statement]) -> None:
        """Applies all the statements or none, durably, creating the store if need be. Writes take
        turns, so what one statement has found still holds at the last."""

    def compact(self, *, is_erasure: bool) -> str | None:
        """Frees the space of what was deleted, and for an erasure leaves nothing of it in the
        tables' files. Says what is in the way, if anything."""

    def size(self) -> int:
        """In bytes. 0 for a store that does not exist yet."""

    def faults(self) -> list[str]:
        """What the engine finds wrong with its own structures."""

    def close(self) -> None:
        """Lets go of its connections. The next call makes new ones."""


def seconds_in(variable: str, default: float) -> float:
    try:
        seconds = float(os.environ.get(variable) or default)
    except ValueError:
        seconds = 0
    if not 0 < seconds < 1e6:
        raise Error(f"{variable} is not a number of seconds.", "Mend it, or unset it.")
    return seconds
