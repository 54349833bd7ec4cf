"""Phoenix's spans: downloaded, listed by its API, or as the rows of its data frame.

Phoenix moves the span's kind out of the attributes, and nests some of the others. This puts them
back as OpenInference has them.
"""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Iterator
from math import isnan
from typing import Any

from runback.core.errors import Error
from runback.interop.spans.file_formats import flat
from runback.interop.spans.file_formats.fields import convert, items
from runback.interop.spans.span import Span
from runback.interop.spans.values import literal, with_prefix
from runback.interop.traces import TraceScore
from runback.providers.loose import Object, as_dict, as_str, first, objects, show, structured
from runback.query.source_scores import evaluation

_KIND = "openinference.span.kind"
_TRACE_COLUMN = "context.trace_id"
_WHOLE_ATTRIBUTES = (
    "metadata",
    "input.value",
    "output.value",
    "tool.parameters",
    "json_schema",
    "invocation_parameters",
    "function.arguments",
)
"""OpenInference writes these as JSON text, which Phoenix may have parsed."""
_TEXT_COLUMNS = ("name", "status_message", "attributes.input.value", "attributes.output.value")
_ANNOTATION_COLUMNS = {
    "name": ("annotation_name",),
    "annotator_kind": ("annotator_kind",),
    "identifier": ("identifier",),
    "score": ("result.score", "score"),
    "label": ("result.label", "label"),
    "explanation": ("result.explanation", "explanation"),
}
_HEADER = re.compile(r'(^|[,;\t])[ "]*context\.trace_id[ "]*($|[,;\t])', re.IGNORECASE)
_MAX_HEADER = 1 << 16


def recognises(record: Any) -> bool:
    listed = objects(first(record, "data"))
    return _is_span(as_dict(record)) or any(map(_is_span, listed)) or _is_otlp_page(record)


def read(record: Any, position: str) -> Iterator[Span]:
    if _is_otlp_page(record):
        for item, item_position in items(record, ["data"], position):
            yield from flat.read(convert(item, Object, item_position), item_position)
    elif "data" in record:
        for item, item_position in items(record, ["data"], position):
            yield _span(convert(item, Object, item_position), item_position)
    elif isinstance(record.get(_TRACE_COLUMN), dict):
        # By default, pandas writes an object for each column, with a key for each row.
        for index in record[_TRACE_COLUMN]:
            row = {column: first(cells, index) for column, cells in record.items()}
            yield _span(row, f"row {index}: {position}")
    else:
        yield _span(record, position)


def read_table(data: bytes) -> Iterator[Span] | None:
    """Returns the spans of a data frame that was saved as CSV, or None for any other data."""
    encoding = json.detect_encoding(data)
    lines = data[:_MAX_HEADER].decode(encoding, "replace").splitlines()
    header = next((line for line in lines if _HEADER.search(line)), None)
    if header is None:
        return None
    text = io.TextIOWrapper(io.BytesIO(data), encoding, newline="")
    # One cell can hold a whole conversation.
    csv.field_size_limit(max(csv.field_size_limit(), len(data)))
    delimiter = max(",;\t", key=header.count)
    return _table_spans(csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True))


def _table_spans(reader: Any) -> Iterator[Span]:
    columns: list[str] = []
    try:
        for row in reader:
            # A spreadsheet can put other rows above the header.
            if _TRACE_COLUMN not in columns:
                columns = [name.strip().lower() for name in row]
            elif any(map(str.strip, row)):
                if len(row) != len(columns):
                    raise csv.Error(f"the row has {len(row)} cells, and the header {len(columns)}")
                cells = {name: _cell(name, text) for name, text in zip(columns, row, strict=True)}
                yield _span(cells, f"line {reader.line_num:,}: $")
    except csv.Error as problem:
        raise Error(
            f"It is not valid CSV at line {reader.line_num:,}: {problem}.",
            "Fix that line. If the file was cut off, export it again.",
        ) from None
    except UnicodeDecodeError as problem:
        raise Error(f"It is not valid UTF-8 text: {problem.reason}.", "Save it as UTF-8.") from None


def _cell(column: str, text: str) -> Any:
    """pandas writes a missing value as nothing, and a list or a dict as Python prints it."""
    if not text or column in _TEXT_COLUMNS:
        return text or None
    if ".token_count." in column or column in _ANNOTATION_COLUMNS["score"]:
        try:
            return float(text)
        except ValueError:
            raise csv.Error(f"{column} should be a number, but is {text[:40]!r}") from None
    return literal(text)


def _is_span(record: Object) -> bool:
    if _TRACE_COLUMN in record:
        return "span_kind" in record or any(key.startswith("attributes.") for key in record)
    has_kind = "span_kind" in record or "openinference" in as_dict(record.get("attributes"))
    return has_kind and "trace_id" in as_dict(record.get("context"))


def _is_otlp_page(record: Any) -> bool:
    return any("start_time_unix_nano" in each for each in objects(first(record, "data")))


def _span(record: Object, position: str) -> Span:
    fields = {key: value for key, value in record.items() if not _is_missing(value)}
    nested = {**as_dict(structured(fields.get("attributes"))), **with_prefix(fields, "attributes")}
    attributes: Object = {}
    _flatten(nested, "", attributes)
    # These two are what Phoenix calls a span with no OpenInference kind.
    if as_str(fields.get("span_kind")) not in ("", "UNKNOWN", "INTERNAL"):
        attributes.setdefault(_KIND, fields["span_kind"])
    fields |= {"attributes": attributes, "events": structured(fields.get("events"))}
    span = flat.read_span(fields, position, None, format="phoenix")
    span.scores = list(_annotation_scores(fields))
    return span


def _is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and isnan(value))


def _flatten(value: Any, key: str, into: Object) -> None:
    if isinstance(value, dict | list) and key.endswith(_WHOLE_ATTRIBUTES):
        into[key] = show(value)
    elif isinstance(value, dict):
        for name, item in value.items():
            _flatten(item, f"{key}.{name}" if key else name, into)
    elif value and objects(value) == value:
        for index, item in enumerate(value):
            _flatten(item, f"{key}.{index}", into)
    elif not _is_missing(value):
        into[key] = value


def _annotation_scores(row: Object) -> Iterator[TraceScore]:
    """Reads the annotation of a row in the join of the spans with their annotations."""
    fields = {name: first(row, *columns) for name, columns in _ANNOTATION_COLUMNS.items()}
    for score in evaluation(fields, None):
        yield TraceScore(name=score.name, value=score.value, by=score.by, reason=score.reason)
