"""Validates the records of a trajectory file, and names the location of an error."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import msgspec

from runback.core.errors import Error
from runback.core.stored_names import stored_as
from runback.interop.documents import DamagedLine

T = TypeVar("T")


@stored_as("runback.exchange.trajectories.shapes:Malformed")
class MalformedFile(Error):
    """A file is in a known format, but breaks the format's rules."""

    document = 0
    """The index of the JSON document that has the error."""


def validated(value: Any, shape: type[T]) -> T:
    try:
        return msgspec.convert(value, shape, strict=False)
    except msgspec.ValidationError as problem:
        raise MalformedFile(f"{str(problem).replace('`$.', '`')}.") from None


@contextmanager
def error_location(place: str = "", *, document: int | None = None) -> Iterator[None]:
    """Adds a location to a `MalformedFile` error that the block raises."""
    try:
        yield
    except MalformedFile as error:
        if place:
            error.message = f"{place}: {error.message}"
        if document is not None:
            error.document = document
        raise


def records(documents: list[Any]) -> Iterator[tuple[int, str, Any]]:
    """Yields what `events` does without the damaged lines, for records that each hold a run."""
    return (event for event in events(documents) if not isinstance(event[2], DamagedLine))


def events(documents: list[Any]) -> Iterator[tuple[int, str, Any]]:
    """Yields each document, or each item of a list, with the document's index and a location."""
    for index, document in enumerate(documents):
        if isinstance(document, list):
            for number, item in enumerate(document, 1):
                yield index, f"Item {number:,}", item
        else:
            yield index, "", document


def first_record(documents: list[Any]) -> dict[str, Any]:
    """Returns the record by which a format is recognised. It is empty if it is not an object."""
    first = next((record for _, _, record in records(documents)), None)
    return first if isinstance(first, dict) else {}


def without(record: dict[str, Any], *keys: str) -> dict[str, Any]:
    """Returns the record without these keys, and without any key whose value is null."""
    return {key: value for key, value in record.items() if key not in keys and value is not None}
