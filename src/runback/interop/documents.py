"""From a file to the JSON documents in it, however it was saved, and within limits."""

from __future__ import annotations

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from runback.core.errors import Error

MAX_BYTES = 512 << 20
MAX_DEPTH = 128

_CHUNK = 1 << 20
_GZIP = b"\x1f\x8b"
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Files that were joined have a byte order mark at each seam. DOS tools end a file with Ctrl-Z.
_BETWEEN = re.compile(r"[\s\ufeff\x1a\x1e]*")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_decode = json.JSONDecoder().raw_decode


class Document(NamedTuple):
    value: Any
    line: int
    """The one on which it begins."""


def read_bytes(path: Path) -> bytes:
    """The file's content, decompressed. It may be a pipe."""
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
        # Measured first, so that what is too large never takes up memory.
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


def _encoding(data: bytes) -> str:
    marked = next((name for mark, name in _MARKS if data.startswith(mark)), None)
    # JSON starts with ASCII, so the place of the zero bytes gives away UTF-16 without a mark.
    zeros = tuple(byte == 0 for byte in data[:4])
    wide: dict[object, str] = {(False, True) * 2: "utf-16-le", (True, False) * 2: "utf-16-be"}
    return marked or wide.get(zeros, "utf-8")


def first_character(data: bytes) -> str:
    """The first that is no white space, or none."""
    head = data[:_CHUNK].decode(_encoding(data), "replace")
    return head[_skip(head, 0) :][:1]


def parse(data: bytes) -> Iterator[Document]:
    """One document, JSON Lines, or documents one after another. For as long as each line is whole
    documents, only that line is held as text, which can take four times the room of its bytes."""
    count = 0
    if _encoding(data) == "utf-8":
        try:
            for number, line in enumerate(io.BytesIO(data)):
                for value, own in _documents(_text(line)):
                    count += 1
                    yield Document(value, number + own)
            return
        except Error:
            pass
    yield from islice(_documents(_text(data)), count, None)


def parse_one(data: bytes) -> Any:
    """A value that was cut out of a document."""
    return next(_documents(data.decode())).value


def _documents(text: str) -> Iterator[Document]:
    start, previous, line, last_line = _skip(text, 0), 0, 1, None
    while start < len(text):
        line += text.count("\n", previous, start)
        try:
            value, end = _decode(text, start)
            _require_shallow(value)
        except json.JSONDecodeError as problem:
            raise _invalid(text, problem, line if last_line == line - 1 else 0) from None
        except RecursionError:
            raise Error(
                f"The JSON that starts on line {line:,} nests deeper than the limit of {MAX_DEPTH}."
            ) from None
        except ValueError:
            raise Error(f"The JSON that starts on line {line:,} has too long a number.") from None
        yield Document(
            _whole(value) if _ESCAPED_SURROGATE.search(text, start, end) else value, line
        )
        previous, start, last_line = start, _skip(text, end), line


def _text(data: bytes) -> str:
    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as problem:
        line = data[: problem.start].decode(encoding, "replace").count("\n") + 1
        if problem.end == len(data):
            raise Error(f"It is cut off on line {line:,}, inside a character.") from None
        raise Error(
            f"Line {line:,} is not {encoding.upper()} text (byte {problem.start:,}).",
            "Save the file as UTF-8.",
        ) from None
    return text if "\n" in text.rstrip() else text.replace("\r", "\n")


def _skip(text: str, at: int) -> int:
    found = _BETWEEN.match(text, at)
    return found.end() if found else at


def _invalid(text: str, problem: json.JSONDecodeError, own_line: int) -> Error:
    """In JSON Lines, a line that is cut short is only noticed on the next, so it has `own_line`."""
    if own_line and problem.lineno > own_line:
        return Error(f"Line {own_line:,} is cut off.", "Mend or remove that line.")
    rest = text[problem.pos : problem.pos + 64].strip()
    is_in_word = problem.pos + 8 > len(text) and re.fullmatch(r"[\w\\.+-]*", rest)
    if (
        is_in_word
        or problem.msg.startswith("Unterminated")
        or _skip(text, problem.pos) == len(text)
    ):
        last = text.rstrip().count("\n") + 1
        return Error(f"It is cut off on line {last:,}: the JSON does not end.", "Export it again.")
    place = f"line {problem.lineno:,}, column {problem.colno:,}"
    what = problem.msg.removesuffix(" at")
    return Error(
        f"The JSON is not valid at {place}: {what[0].lower()}{what[1:]}.", "Mend that line."
    )


def _require_shallow(value: Any) -> None:
    level = [value] if type(value) in (dict, list) else []
    for _ in range(MAX_DEPTH):
        children = (each.values() if type(each) is dict else each for each in level)
        level = [child for some in children for child in some if type(child) in (dict, list)]
        if not level:
            return
    raise RecursionError


def _whole(value: Any) -> Any:
    """Exporters that shorten text cut surrogate pairs in half, and no encoding can hold a half."""
    if isinstance(value, str):
        return _SURROGATE.sub("\ufffd", value)
    if isinstance(value, dict):
        return {_whole(key): _whole(item) for key, item in value.items()}
    return list(map(_whole, value)) if isinstance(value, list) else value
