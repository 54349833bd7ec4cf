"""The JSON file formats that hold spans.

Each format is a module with two functions: `recognises(record)`, and `read(record, position)`,
which yields spans. A record is a JSON document, or an item of a document that is a list.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from types import ModuleType
from typing import Any

import msgspec

from runback.core.errors import Error
from runback.interop.spans.file_formats import (
    flat,
    jaeger,
    langfuse,
    langsmith,
    mlflow,
    otlp,
    phoenix,
)
from runback.interop.spans.file_formats.fields import MAX_SPANS, check_counts, format_error
from runback.interop.spans.packing import PackedSpan, pack

_FILE_FORMATS = (otlp, jaeger, langfuse, langsmith, mlflow, phoenix, flat)
_TRACE_ID = re.compile(rb'"trace(?:Id|_id)"\s?:\s?"([^"]{1,64})"')


def has_spans(document: Any) -> bool:
    return any(_format_of(record) for record, _ in _records([document]))


def read_documents(documents: Iterable[Any]) -> list[PackedSpan] | None:
    """Returns the spans in the JSON documents of one file, or None if it is in no span format."""
    spans: list[PackedSpan] = []
    is_span_file = False
    unknown_position = None
    for record, position in _records(documents):
        file_format = _format_of(record)
        if file_format:
            is_span_file = True
        elif record != {}:
            # An empty object is an OTLP request that carries nothing.
            unknown_position = unknown_position or position
        if unknown_position and is_span_file:
            problem = "is neither a span nor a batch of spans, unlike the rest of the file"
            raise format_error(unknown_position, problem)
        if file_format:
            try:
                spans += map(pack, file_format.read(record, position))
            except RecursionError:
                raise format_error(position, "is nested too deeply") from None
    return spans if is_span_file else None


def read_request(data: bytes) -> list[PackedSpan] | None:
    """Returns the spans of a file that is one valid request in OTLP JSON.

    The spans are parsed one by one, so that the whole file is never in memory as objects. For any
    other file the result is None, and `read_documents` can say what is wrong with the file.
    """
    with suppress(Error, ValueError, msgspec.MsgspecError, RecursionError):
        if request := otlp.outline(data):
            return read_documents([request])
    return None


def read_table(data: bytes) -> list[PackedSpan] | None:
    """Returns the spans of a CSV file, or None if the data is something else."""
    spans = phoenix.read_table(data)
    return None if spans is None else list(map(pack, spans))


def check_span_count(data: bytes) -> None:
    """Refuses JSON text that has too many spans of one trace, without parsing the text."""
    if data.count(b'"trace') > MAX_SPANS:
        check_counts(Counter(match[1] for match in _TRACE_ID.finditer(data)).values())


def _format_of(record: Any) -> ModuleType | None:
    return next((each for each in _FILE_FORMATS if each.recognises(record)), None)


def _records(documents: Iterable[Any]) -> Iterator[tuple[Any, str]]:
    rest = iter(documents)
    first_two = list(islice(rest, 2))
    for number, document in enumerate(chain(first_two, rest), 1):
        position = f"document {number}: $" if len(first_two) > 1 else "$"
        if isinstance(document, list):
            for index, record in enumerate(document):
                yield record, f"{position}[{index}]"
        else:
            yield document, position
