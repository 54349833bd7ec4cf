"""Reads the JSON documents in a file, within limits on size and depth."""

from __future__ import annotations

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from runback.core.errors import Error
from runback.core.values.nodes import nests_deeper_than

MAX_BYTES = 512 << 20
MAX_DEPTH = 128

_CHUNK = 1 << 20
_GZIP = b"\x1f\x8b"
# Files that were concatenated can have a byte order mark between two documents.
_BETWEEN_DOCUMENTS = re.compile(r"[\s\ufeff]*")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_decode = json.JSONDecoder().raw_decode


class Document(NamedTuple):
    value: Any
    line: int
    """The number of the line on which the document starts."""


def read_bytes(path: Path) -> bytes:
    """Returns the content of a file or pipe, decompressed if it is gzipped."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise _too_large("It is")
        with path.open("rb") as file:
            data = _drain(file)
    except OSError as problem:
        raise Error(f"It cannot be read: {problem.strerror}.", "Check the path.") from None
    if not data.startswith(_GZIP):
        return data
    try:
        # The size is measured first, so that content that is too large never takes up memory.
        with gzip.GzipFile(fileobj=io.BytesIO(data)) as file_within:
            if file_within.seek(MAX_BYTES + 1) > MAX_BYTES:
                raise _too_large("Decompressed, it is")
            file_within.seek(0)
            return file_within.read()
    except EOFError:
        raise Error(f"Its gzip stream is cut off at byte {len(data):,}.") from None
    except (OSError, zlib.error) as problem:
        raise Error(f"Its gzip stream is damaged ({problem}).") from None


def _drain(file: io.BufferedIOBase) -> bytes:
    gathered = io.BytesIO()
    while chunk := file.read(_CHUNK):
        if gathered.tell() + len(chunk) > MAX_BYTES:
            raise _too_large("It is")
        gathered.write(chunk)
    return gathered.getvalue()


def _too_large(subject: str) -> Error:
    return Error(
        f"{subject} larger than the limit of {MAX_BYTES >> 20} MB.",
        "Split it into several files, and import them together.",
    )


def first_character(data: bytes) -> str:
    """Returns the first character that is not white space, or an empty string."""
    head = data[:_CHUNK].decode(json.detect_encoding(data), "replace")
    return head[_skip_space(head, 0) :][:1]


def parse(data: bytes) -> Iterator[Document]:
    """Yields the documents in a file: one, JSON Lines, or several one after another.

    While each line holds whole documents, only that line is kept as text, because text can take
    four times the memory of its bytes.
    """
    file = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data))
    try:
        for number, line in enumerate(file, 1):
            try:
                documents = list(_documents(line, number))
            except Error:
                # The document may continue on the next lines.
                yield from _documents(line + file.read(), number)
                return
            yield from documents
    except UnicodeDecodeError as problem:
        raise Error(
            f"It is not valid {problem.encoding.upper()} text: {problem.reason}.",
            "Save the file as UTF-8. If it was cut off, export it again.",
        ) from None


def parse_one(data: bytes) -> Any:
    """Parses one value that was cut out of a document in UTF-8."""
    return next(_documents(data.decode(), 1)).value


def _documents(text: str, first_line: int) -> Iterator[Document]:
    start = _skip_space(text, 0)
    line = first_line + text.count("\n", 0, start)
    while start < len(text):
        subject = f"The JSON that starts on line {line:,}"
        try:
            value, end = _decode(text, start)
            is_too_deep = nests_deeper_than(value, MAX_DEPTH)
        except json.JSONDecodeError as problem:
            position = f"line {first_line + problem.lineno - 1:,}, column {problem.colno:,}"
            cause = problem.msg.removesuffix(" at").removesuffix(" starting")
            raise Error(
                f"{subject} is not valid at {position}: {cause[0].lower()}{cause[1:]}.",
                "Fix that line. If the file was cut off, export it again.",
            ) from None
        except RecursionError:
            is_too_deep = True
        except ValueError:
            raise Error(f"{subject} has a number that is too long.") from None
        if is_too_deep:
            raise Error(f"{subject} nests deeper than the limit of {MAX_DEPTH}.")
        if _ESCAPED_SURROGATE.search(text, start, end):
            value = _without_lone_surrogates(value)
        yield Document(value, line)
        next_start = _skip_space(text, end)
        line += text.count("\n", start, next_start)
        start = next_start


def _skip_space(text: str, position: int) -> int:
    match = _BETWEEN_DOCUMENTS.match(text, position)
    return match.end() if match else position


def _without_lone_surrogates(value: Any) -> Any:
    """Exporters that shorten text cut surrogate pairs in half, and no encoding can hold a half."""
    if isinstance(value, str):
        return _SURROGATE.sub("\ufffd", value)
    if isinstance(value, list):
        return [_without_lone_surrogates(item) for item in value]
    if isinstance(value, dict):
        return {
            _without_lone_surrogates(key): _without_lone_surrogates(item)
            for key, item in value.items()
        }
    return value
