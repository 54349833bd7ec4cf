"""Refuses a conversation with too many messages before they are all in memory."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any

import msgspec
from msgspec import Raw, Struct, defstruct
from msgspec.structs import astuple

from runback.core.errors import Error
from runback.interop.documents import Document, check_size, first_character
from runback.interop.trajectories.builder import MAX_MESSAGES, check_length
from runback.interop.trajectories.message_lists import LIST_KEYS
from runback.interop.trajectories.speakers import with_role

MAX_LINES = 1_000_000

_SMALL_BYTES = 1 << 20


def check_one_document(data: bytes) -> None:
    """Checks a file that is one list of messages, bare or under a key. Any other file passes."""
    if len(data) <= _SMALL_BYTES:
        return
    list_start, wrapper = _outline_types()
    with suppress(msgspec.MsgspecError, ValueError, RecursionError):
        if first_character(data) == "[":
            lists = [msgspec.json.decode(data, type=list_start)]
        else:
            lists = list(filter(None, astuple(msgspec.json.decode(data, type=wrapper))))
        for items in lists:
            present = list(filter(None, astuple(items)))
            if len(present) > MAX_MESSAGES and _is_message(bytes(present[0])):
                check_length(len(present))


def check_line_count(data: bytes) -> None:
    """Refuses JSON Lines with too many records, whatever they hold, without parsing any."""
    if data.count(b"\n{") + data.count(b"\n[") >= MAX_LINES:
        raise Error(
            f"It has more than the limit of {MAX_LINES:,} lines, such as messages.",
            "Split it into several files, and a long conversation into shorter ones.",
        )


def checked_lines(first: Document, rest: Iterator[Document]) -> Iterator[Document]:
    """Yields the remaining documents, and counts them if the first is a message."""
    is_message = with_role(first.value) is not None
    for count, document in enumerate(rest, 2):
        if is_message:
            check_length(count)
        yield document


def _is_message(data: bytes) -> bool:
    check_size(data)
    return with_role(msgspec.json.decode(data)) is not None


@cache
def _outline_types() -> tuple[Any, Any]:
    """Returns the types of a list's first items, and of an object that has such lists.

    A struct that is read from a list skips the items for which it has no field, at no cost in
    memory. This one has a field for one item more than the limit.
    """
    fields = [(f"item_{index}", Raw, Raw()) for index in range(MAX_MESSAGES + 1)]
    list_start: type[Struct] = defstruct("ListStart", fields, array_like=True)
    return list_start, defstruct("Wrapper", [(key, list_start, None) for key in LIST_KEYS])
