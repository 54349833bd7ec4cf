"""Reads the JSON documents in a file, within limits that are checked before anything is parsed."""

from __future__ import annotations

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import zstandard

from runback.core.errors import Error
from runback.core.stored_names import stored_as
from runback.core.values.nodes import nests_deeper_than

MAX_BYTES = 512 << 20
MAX_DEPTH = 128
MAX_VALUES = 5_000_000
"""The limit on the JSON values that are in memory at once. Each takes about 100 bytes."""
MAX_DAMAGED_LINES = 100

_CHUNK = 1 << 20
_GZIP = b"\x1f\x8b"
_ZSTD = b"\x28\xb5\x2f\xfd"
_ZSTD_CHUNK = 1 << 14
_FRAGMENT_BYTES = 2000
_MAX_SHAPES = 50
_MAX_GUESSES = 8
_LINE_START = re.compile(rb"[^\s]")
# Files that were concatenated can have a byte order mark between two documents.
_BETWEEN_DOCUMENTS = re.compile(r"[\s\ufeff]*")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_decode = json.JSONDecoder().raw_decode


class Document(NamedTuple):
    value: Any
    line: int
    """The number of the line on which the document starts."""


@dataclass(frozen=True)
class DamagedLine:
    """Stands for a line of JSON Lines that is not JSON, as when its writer was stopped."""

    number: int
    start: str

    @property
    def description(self) -> str:
        return f"line {self.number:,} of the source is damaged"

    @property
    def warning(self) -> str:
        return f"Its source is damaged at line {self.number:,}, so steps or tokens may be missing."


def read_bytes(path: Path) -> bytes:
    """Returns the content of a file or pipe, decompressed if it is in gzip or zstd."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise _too_large("It is")
        with path.open("rb") as file:
            data = _drain(file)
    except OSError as problem:
        raise Error(f"It cannot be read: {problem.strerror}.", "Check the path.") from None
    if data.startswith(_ZSTD):
        return _from_zstd(data)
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


def _from_zstd(data: bytes) -> bytes:
    decompressor = zstandard.ZstdDecompressor()
    content = io.BytesIO()
    try:
        with decompressor.stream_reader(io.BytesIO(data), read_across_frames=True) as reader:
            if reader.seek(MAX_BYTES + 1) > MAX_BYTES:
                raise _too_large("Decompressed, it is")
        # That reader takes a frame that is cut off for a whole one, and this one does not.
        frame = decompressor.decompressobj()
        for start in range(0, len(data), _ZSTD_CHUNK):
            chunk = data[start : start + _ZSTD_CHUNK]
            while chunk:
                if frame.eof:
                    frame = decompressor.decompressobj()
                content.write(frame.decompress(chunk))
                chunk = frame.unused_data
    except zstandard.ZstdError as problem:
        raise Error(f"Its zstd stream is damaged ({problem}).") from None
    if not frame.eof:
        raise Error(f"Its zstd stream is cut off at byte {len(data):,}.")
    return content.getvalue()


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


def as_utf8(data: bytes) -> bytes:
    """Returns JSON text in UTF-8, with a line feed at the end of each line."""
    encoding = json.detect_encoding(data)
    if not encoding.startswith("utf-8"):
        data = data.decode(encoding, "replace").encode()
    return data if b"\n" in data else data.replace(b"\r", b"\n")


def check_size(data: bytes, start: int = 0, end: int | None = None) -> None:
    """Refuses a part of UTF-8 text that has too many JSON values, without parsing any."""
    end = len(data) if end is None else end
    if end - start <= MAX_VALUES or _count_marks(data, start, end) <= MAX_VALUES:
        return
    count = 0
    is_in_string = False
    while start < end:
        stop = min(start + _CHUNK, end)
        stop = data.rfind(b"\n", start, stop) + 1 or stop
        chunk = data[start:stop].replace(b"\\\\", b"").replace(b'\\"', b"")
        pieces = chunk.split(b'"')
        outside_strings = b"".join(pieces[int(is_in_string) :: 2])
        count += _count_marks(outside_strings, 0, len(outside_strings))
        if count > MAX_VALUES:
            raise Error(
                f"It has more than the limit of {MAX_VALUES:,} JSON values, such as messages "
                "and their fields.",
                "Split it into several files, and a long conversation into shorter ones.",
            )
        if chunk.endswith(b"\n"):
            is_in_string = False
        elif len(pieces) % 2 == 0:
            is_in_string = not is_in_string
        # A backslash at the end of the chunk escapes the next byte.
        start = stop + 1 if chunk.endswith(b"\\") else stop


def _count_marks(data: bytes, start: int, end: int) -> int:
    """Each value in a list or an object follows a comma or an opening bracket."""
    return sum(data.count(mark, start, end) for mark in (b",", b"{", b"["))


def parse(data: bytes) -> Iterator[Document]:
    """Yields the documents in UTF-8 text: one, JSON Lines, or several one after another.

    In JSON Lines, the value of a line that is not JSON is a `DamagedLine`. While each line holds
    whole documents, only that line is kept as text, because text can take four times the memory of
    its bytes.
    """
    has_whole_line = False
    damaged_count = 0
    shapes: set[tuple[str, ...]] = set()
    for number, start, end in _lines(data, 0):
        found = _whole_documents(data, start, end, number)
        if found is not None:
            has_whole_line = has_whole_line or bool(found)
            if found and isinstance(found[0].value, dict) and len(shapes) < _MAX_SHAPES:
                shapes.add(tuple(found[0].value))
            yield from found
            continue
        if not has_whole_line and not _precedes_whole_line(data, start, end):
            yield from _remaining_documents(data, start, number)
            return
        if not damaged_count:
            # A document that continues on the next lines can follow those that do not.
            with suppress(Error):
                found = list(_remaining_documents(data, start, number))
            if found:
                yield from found
                return
        damaged_count += 1
        if damaged_count > MAX_DAMAGED_LINES:
            raise Error(
                f"More than {MAX_DAMAGED_LINES} lines are not JSON, such as line {number:,}.",
                "Remove those lines, or export it again.",
            )
        fragment = data[start : min(end, start + _FRAGMENT_BYTES)].decode(errors="replace")
        yield Document(DamagedLine(number, fragment), number)
        yield from _appended_record(data[start:end], number, shapes)


def _appended_record(line: bytes, number: int, shapes: set[tuple[str, ...]]) -> list[Document]:
    """Returns the record that a restarted writer put straight after a half-written one.

    An object inside the half-written record can look whole too, so the record must have the keys
    of an earlier line. `shapes` holds those keys.
    """
    for first_key in sorted({keys[0] for keys in shapes if keys}):
        opening = b"{" + json.dumps(first_key).encode()
        start = 0
        for _ in range(_MAX_GUESSES):
            start = line.find(opening, start + 1)
            if start < 0:
                break
            with suppress(Error):
                found = _whole_documents(line, start, len(line), number)
                if found and tuple(found[0].value) in shapes:
                    return found
    return []


def has_whole_second_line(data: bytes) -> bool:
    """Whether the second line is a JSON object, as in a log that starts in the middle of a line."""
    start = data.find(b"\n") + 1
    if not start or not data.startswith(b'{"', start):
        return False
    return _precedes_whole_line(data, 0, start - 1)


def _lines(data: bytes, position: int) -> Iterator[tuple[int, int, int]]:
    """Yields the number, the start and the end of each line that is not blank."""
    number = 1
    while match := _LINE_START.search(data, position):
        start = max(position, data.rfind(b"\n", position, match.start()) + 1)
        number += data.count(b"\n", position, start)
        position = data.find(b"\n", start)
        if position < 0:
            position = len(data)
        yield number, start, position


def _whole_documents(data: bytes, start: int, end: int, number: int) -> list[Document] | None:
    """Returns the documents on one line, or None unless it has only whole objects and lists."""
    check_size(data, start, end)
    line = memoryview(data)[start:end]
    problem = None
    try:
        text = str(line, "utf-8")
    except UnicodeDecodeError as error:
        # A line that was cut inside a character is not valid JSON either.
        problem = error.reason
        text = str(line, "utf-8", "replace")
    found = []
    try:
        for document in _documents(text, number):
            if not isinstance(document.value, dict | list):
                return None
            found.append(document)
    except _InvalidJson:
        return None
    if problem:
        raise _not_utf8(number, problem)
    return found


def _precedes_whole_line(data: bytes, start: int, end: int) -> bool:
    """Whether a file whose first line is not whole is JSON Lines all the same."""
    if data[start:end].strip().endswith((b"[", b"{")) and b":" not in data[start:end]:
        return False
    for number, next_start, next_end in _lines(data, end):
        is_indented = data[next_start] not in b"{["
        return not is_indented and bool(_whole_documents(data, next_start, next_end, number))
    return False


def _remaining_documents(data: bytes, start: int, number: int) -> Iterator[Document]:
    check_size(data, start)
    try:
        text = str(memoryview(data)[start:], "utf-8")
    except UnicodeDecodeError as problem:
        if start + problem.end < len(data):
            line = number + data.count(b"\n", start, start + problem.start)
            raise _not_utf8(line, problem.reason) from None
        # The file was cut inside a character, and the parser says where.
        text = str(memoryview(data)[start:], "utf-8", "replace")
    return _documents(text, number)


def _not_utf8(line: int, reason: str) -> Error:
    return Error(f"Line {line:,} is not valid UTF-8 text: {reason}.", "Save it as UTF-8.")


@stored_as("runback.interop.documents:_InvalidJson")
class _InvalidJson(Error):
    """The text breaks JSON's syntax, as opposed to one of the limits."""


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
            brackets = text.count("{", start, end) + text.count("[", start, end)
            is_too_deep = brackets > MAX_DEPTH and nests_deeper_than(value, MAX_DEPTH)
        except json.JSONDecodeError as problem:
            position = f"line {first_line + problem.lineno - 1:,}, column {problem.colno:,}"
            cause = problem.msg.removesuffix(" at").removesuffix(" starting")
            raise _InvalidJson(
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
