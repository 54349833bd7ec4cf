"""Finds a known text inside base64, hex or compressed bytes, and replaces it there.

The replacement is encoded in the same way. So the stored value is what the agent would have made of
the placeholder, whichever key it has today, and the secret can be put back later.

Base64 spells three bytes as four characters, so a text has three spellings, one for each position
that it can have in the first group. Searching for those is much quicker than decoding everything
that looks like base64.
"""

from __future__ import annotations

import base64
import gzip
import re
import zlib
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import NamedTuple

import zstandard

Change = Callable[[str], str]

_SIGN_LENGTH = 12
_MAX_UNPACKED = 128 << 20
_BASE64_RUN = re.compile(r"[A-Za-z0-9+/_-]+={0,2}")
_LINE_BREAK = r"(?:\r?\n *|(?:\\+r)?\\+n)?"
_RESPELT = {"+": r"(?:[+-]|%2[Bb]|\\+u002[Bb])", "/": r"(?:_|\\*/|%2[Ff])"}


def as_text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def as_bytes(text: str) -> bytes:
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        return text.encode(errors="replace")


class Spelling:
    """The characters that a text always has in one encoding."""

    def __init__(self, characters: str) -> None:
        self.characters = characters
        length = min(len(characters) // 2, _SIGN_LENGTH)
        halves = characters[:length], characters[length : 2 * length]
        self.signs = [max(re.split("[+/]", half), key=len) for half in halves]
        """Wherever the spelling occurs, one of these does. A line break may split the other."""

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        return re.compile(_LINE_BREAK.join(_RESPELT.get(each, each) for each in self.characters))

    def search(self, text: str, start: int = 0) -> re.Match[str] | None:
        if self.signs[0] in text or self.signs[1] in text:
            return self._pattern.search(text, start)
        return None

    def rewrite(self, found: re.Match[str], change: Change) -> tuple[int, int, str] | None:
        """The stretch of text to replace, and its replacement. None if it cannot be decoded."""
        raise NotImplementedError


class _Hex(Spelling):
    def __init__(self, data: bytes, *, is_upper: bool) -> None:
        self._case = str.upper if is_upper else str.lower
        self._run = self._case("(?:[0-9a-f]{2})+")
        super().__init__(self._case(data.hex()))

    def rewrite(self, found: re.Match[str], change: Change) -> tuple[int, int, str] | None:
        run = re.compile(self._run).match(found.string, found.start())
        if run is None or run.end() < found.end():
            return None
        changed = as_bytes(change(as_text(bytes.fromhex(run[0]))))
        return run.start(), run.end(), self._case(changed.hex())


class _Base64(Spelling):
    def __init__(self, data: bytes, position: int) -> None:
        # The characters at either end also depend on the neighbouring bytes, and are left out.
        self._skipped = (0, 2, 3)[position]
        end = (position + len(data)) * 8 // 6
        super().__init__(base64.b64encode(bytes(position) + data).decode()[self._skipped : end])

    def rewrite(self, found: re.Match[str], change: Change) -> tuple[int, int, str] | None:
        start = found.start() - self._skipped
        run = _BASE64_RUN.match(found.string, start) if start >= 0 else None
        if run is None or run.end() < found.end():
            return None
        digits = run[0].rstrip("=")
        if len(digits) % 4 == 1:
            return None
        data = base64.urlsafe_b64decode(digits + "==")
        is_url_safe = "-" in digits or "_" in digits
        encode = base64.urlsafe_b64encode if is_url_safe else base64.b64encode
        changed = encode(as_bytes(change(as_text(data)))).decode()
        is_unpadded = len(run[0]) % 4 != 0
        return start, run.end(), changed.rstrip("=") if is_unpadded else changed


def spellings_of(text: str) -> list[Spelling]:
    data = as_bytes(text)
    in_base64 = [_Base64(data, position) for position in range(3)]
    return [*in_base64, _Hex(data, is_upper=False), _Hex(data, is_upper=True)]


def replace_encoded(
    text: str, spelling: Spelling, replace: Callable[[re.Match[str]], tuple[int, int, str] | None]
) -> str:
    """`replace` is asked about each place where the spelling occurs."""
    pieces, done = [], 0
    found = spelling.search(text)
    while found:
        start, end, new = replace(found) or (found.start(), found.end(), found[0])
        if start >= done:
            pieces += [text[done:start], new]
            done = end
        found = spelling.search(text, max(done, found.end()))
    return "".join([*pieces, text[done:]])


def decoded_parts(text: str, spelling: Spelling) -> Iterator[str]:
    """What follows each occurrence of the spelling, decoded."""
    parts: list[str] = []

    def note(part: str) -> str:
        parts.append(part)
        return part

    replace_encoded(text, spelling, partial(spelling.rewrite, change=note))
    return iter(parts)


class Unpacked(NamedTuple):
    text: str
    pack: Callable[[bytes], bytes] | None
    """Compresses as the bytes were compressed, if they were."""


def _inflated(data: bytes) -> bytes:
    """Of gzip or zlib streams, one after another. Empty if one is cut off, or they are too long."""
    plain = bytearray()
    while data:
        stream = zlib.decompressobj(wbits=32 + zlib.MAX_WBITS)
        plain += stream.decompress(data, _MAX_UNPACKED - len(plain))
        if not stream.eof or len(plain) >= _MAX_UNPACKED:
            return b""
        data = stream.unused_data
    return bytes(plain)


def unpack(data: bytes) -> Unpacked:
    """Bytes as text, without their compression. Each format is told by its first bytes."""
    pack: Callable[[bytes], bytes]
    try:
        if data.startswith(b"\x1f\x8b"):
            plain = _inflated(data)
            pack = partial(gzip.compress, compresslevel=6, mtime=0)
        elif data.startswith(b"\x28\xb5\x2f\xfd"):
            reader = zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True)
            plain, pack = reader.read(_MAX_UNPACKED), zstandard.compress
        elif data.startswith((b"x\x01", b"x\x5e", b"x\x9c", b"x\xda")):
            plain, pack = _inflated(data), zlib.compress
        else:
            plain = b""
    except (zlib.error, zstandard.ZstdError):
        plain = b""
    if 0 < len(plain) < _MAX_UNPACKED:
        return Unpacked(as_text(plain), pack)
    return Unpacked(as_text(data), None)
