"""Checks a document against the shape that its format gives it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import msgspec

from runback.core.errors import Error
from runback.core.stored_names import stored_as

T = TypeVar("T")


@stored_as("runback.exchange.trajectories.shapes:Malformed")
class Malformed(Error):
    """A file is in a known format, and breaks it."""

    document = 0
    """Which of the file's documents, from 0."""


def shaped(value: Any, shape: type[T]) -> T:
    try:
        return msgspec.convert(value, shape, strict=False)
    except msgspec.ValidationError as problem:
        raise Malformed(f"{str(problem).replace('`$.', '`')}.") from None


@contextmanager
def within(place: str = "", *, document: int | None = None) -> Iterator[None]:
    """Adds to a complaint where it arose."""
    try:
        yield
    except Malformed as error:
        error.message = f"{place}: {error.message}" if place else error.message
        error.document = error.document if document is None else document
        raise


def records(documents: list[Any]) -> Iterator[tuple[int, str, Any]]:
    """Each document, or each item of one that is a list, with the document's index and a place."""
    for index, document in enumerate(documents):
        if isinstance(document, list):
            for number, item in enumerate(document, 1):
                yield index, f"Item {number:,}", item
        else:
            yield index, "", document


def first_record(documents: list[Any]) -> dict[str, Any]:
    """What a format is told by. Empty if it is no object."""
    first = next((record for _, _, record in records(documents)), None)
    return first if isinstance(first, dict) else {}


def without(record: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in record.items() if key not in keys and value is not None}
