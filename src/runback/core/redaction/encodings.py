"""Finds a known text inside base64, hex or compressed bytes, and replaces it there.

The replacement is encoded in the same way. So the stored value is what the agent would have made of
the placeholder, whatever the agent's key is, and the secret can be put back later.

Base64 writes three bytes as four characters, so a text has three forms, one for each position that
it can have in the first group. Searching for those forms is much faster than decoding everything
that looks like base64.
"""

from __future__ import annotations

import base64
import gzip
import re
import zlib
from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

import zstandard

Change = Callable[[str], str]
Replacement = tuple[int, int, str]
"""The start and end of a span, and the text that replaces the span."""

_KEYWORD_LENGTH = 12
_MAX_DECOMPRESSED_BYTES = 128 << 20
_BASE64_RUN = re.compile(r"[A-Za-z0-9+/_-]+={0,2}")
_LINE_BREAK = r"(?:\r?\n *|(?:\\+r)?\\+n)?"
# How base64's two symbols look in its URL-safe alphabet, in URLs and in JSON.
_ALTERNATIVES = {"+": r"(?:[+-]|%2[Bb]|\\+u002[Bb])", "/": r"(?:_|\\*/|%2[Ff])"}


def as_text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def as_bytes(text: str) -> bytes:
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        return text.encode(errors="replace")


class EncodedForm:
    """The characters that a text always has in one encoding."""

    def __init__(self, characters: str) -> None:
        self.characters = characters
        length = min(len(characters) // 2, _KEYWORD_LENGTH)
        halves = characters[:length], characters[length : 2 * length]
        self.keywords = [max(re.split("[+/]", half), key=len) for half in halves]
        """There are two, because a line break may split one of them."""

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        return re.compile(
            _LINE_BREAK.join(
                _ALTERNATIVES.get(character, character) for character in self.characters
            )
        )

    def search(self, text: str, start: int = 0) -> re.Match[str] | None:
        if self.keywords[0] in text or self.keywords[1] in text:
            return self._pattern.search(text, start)
        return None

    def rewrite(self, match: re.Match[str], change: Change) -> Replacement | None:
        """Decodes the text at a match, changes it and encodes it again. None if it is invalid."""
        raise NotImplementedError


class _Hex(EncodedForm):
    def __init__(self, data: bytes, *, is_upper: bool) -> None:
        self._case = str.upper if is_upper else str.lower
        self._run = self._case("(?:[0-9a-f]{2})+")
        super().__init__(self._case(data.hex()))

    def rewrite(self, match: re.Match[str], change: Change) -> Replacement | None:
        run = re.compile(self._run).match(match.string, match.start())
        if run is None or run.end() < match.end():
            return None
        changed = as_bytes(change(as_text(bytes.fromhex(run[0]))))
        return run.start(), run.end(), self._case(changed.hex())


class _Base64(EncodedForm):
    def __init__(self, data: bytes, position: int) -> None:
        # The characters at either end also depend on the neighbouring bytes, and are left out.
        self._skipped = (0, 2, 3)[position]
        end = (position + len(data)) * 8 // 6
        super().__init__(base64.b64encode(bytes(position) + data).decode()[self._skipped : end])

    def rewrite(self, match: re.Match[str], change: Change) -> Replacement | None:
        start = match.start() - self._skipped
        run = _BASE64_RUN.match(match.string, start) if start >= 0 else None
        if run is None or run.end() < match.end():
            return None
        digits = run[0].rstrip("=")
        if len(digits) % 4 == 1:
            return None
        data = base64.urlsafe_b64decode(digits + "==")
        is_url_safe = "-" in digits or "_" in digits
        encode = base64.urlsafe_b64encode if is_url_safe else base64.b64encode
        changed = encode(as_bytes(change(as_text(data)))).decode()
        is_padded = len(run[0]) % 4 == 0
        if not is_padded:
            changed = changed.rstrip("=")
        return start, run.end(), changed


def encoded_forms(text: str) -> list[EncodedForm]:
    data = as_bytes(text)
    in_base64 = [_Base64(data, position) for position in range(3)]
    return [*in_base64, _Hex(data, is_upper=False), _Hex(data, is_upper=True)]


def replace_encoded(
    text: str, form: EncodedForm, replace: Callable[[re.Match[str]], Replacement | None]
) -> str:
    """Calls `replace` for each occurrence of the form, and applies the replacements."""
    pieces = []
    position = 0
    match = form.search(text)
    while match:
        start, end, new = replace(match) or (match.start(), match.end(), match[0])
        if start >= position:
            pieces += [text[position:start], new]
            position = end
        match = form.search(text, max(position, match.end()))
    return "".join([*pieces, text[position:]])


def decoded_parts(text: str, form: EncodedForm) -> list[str]:
    """Returns the decoded text that starts at each occurrence of the form."""
    parts: list[str] = []

    def collect(part: str) -> str:
        parts.append(part)
        return part

    replace_encoded(text, form, partial(form.rewrite, change=collect))
    return parts


class Decompressed(NamedTuple):
    text: str
    compress: Callable[[bytes], bytes] | None
    """Compresses in the format that the bytes had. None if they were not compressed."""


def _inflate(data: bytes) -> bytes:
    """Decompresses a series of gzip or zlib streams. Empty if one is truncated, or too long."""
    plain = bytearray()
    while data:
        stream = zlib.decompressobj(wbits=32 + zlib.MAX_WBITS)
        plain += stream.decompress(data, _MAX_DECOMPRESSED_BYTES - len(plain))
        if not stream.eof or len(plain) >= _MAX_DECOMPRESSED_BYTES:
            return b""
        data = stream.unused_data
    return bytes(plain)


def decompress(data: bytes) -> Decompressed:
    """Returns bytes as text, decompressed if they start with a known format's magic number."""
    compress: Callable[[bytes], bytes]
    try:
        if data.startswith(b"\x1f\x8b"):
            plain = _inflate(data)
            compress = partial(gzip.compress, compresslevel=6, mtime=0)
        elif data.startswith(b"\x28\xb5\x2f\xfd"):
            reader = zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True)
            plain = reader.read(_MAX_DECOMPRESSED_BYTES)
            compress = zstandard.compress
        elif data.startswith((b"x\x01", b"x\x5e", b"x\x9c", b"x\xda")):
            plain = _inflate(data)
            compress = zlib.compress
        else:
            plain = b""
    except (zlib.error, zstandard.ZstdError):
        plain = b""
    if 0 < len(plain) < _MAX_DECOMPRESSED_BYTES:
        return Decompressed(as_text(plain), compress)
    return Decompressed(as_text(data), None)
