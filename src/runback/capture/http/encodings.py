"""HTTP content encodings. Bodies are stored decoded, and encoded again when they are served, so
that the agent sees the headers that it saw."""

from __future__ import annotations

import sys
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import zstandard

_WBITS = {"gzip": 31, "x-gzip": 31, "deflate": 15}
_MAX_BYTES = 128 << 20
_SIP = 512
"""A few bytes can stand for a hundred thousand."""


def decoded(encoding: str, chunks: Sequence[bytes]) -> list[bytes] | None:
    """None if the chunks are not what the encoding says, it is one that we do not know, or they
    unpack to more than an agent would read."""
    encoding, plain, size = encoding.strip().lower(), [], 0
    if encoding in ("", "identity"):
        return list(filter(None, chunks))
    try:
        decode = _decoder(encoding)
        for chunk in chunks:
            pieces = []
            for start in range(0, len(chunk), _SIP):
                pieces.append(decode(chunk[start : start + _SIP]))
                if (size := size + len(pieces[-1])) > _MAX_BYTES:
                    return None
            plain.append(b"".join(pieces))
    except Exception:
        return None
    return list(filter(None, plain))


class Decoder:
    """Decodes chunk by chunk. What cannot be decoded, and all that follows it, reads as empty."""

    def __init__(self, encoding: str) -> None:
        encoding = encoding.strip().lower()
        self._room = _MAX_BYTES
        self._is_plain = encoding in ("", "identity")
        self._decode: Callable[[bytes], bytes] | None = None
        with suppress(KeyError):
            self._decode = None if self._is_plain else _decoder(encoding)

    def __call__(self, chunk: bytes) -> bytes:
        if self._is_plain:
            return chunk
        pieces = []
        try:
            for start in range(0, len(chunk), _SIP):
                if self._decode is None or self._room < 0:
                    break
                pieces.append(self._decode(chunk[start : start + _SIP]))
                self._room -= len(pieces[-1])
        except Exception:
            self._decode = None
        return b"".join(pieces)


class Encoder:
    """Encodes chunk by chunk, such that each chunk can be decoded as soon as it arrives."""

    def __init__(self, encoding: str) -> None:
        encoding = encoding.strip().lower()
        self._encode: Callable[[bytes], bytes] = bytes
        self._finish: Callable[[], bytes] | None = None
        if encoding in (*_WBITS, "zstd", "br"):
            self._encode, self._finish = _encoder(encoding)

    def __call__(self, chunk: bytes) -> bytes:
        return self._encode(chunk)

    def finish(self) -> bytes | None:
        """The trailer, once, if the encoding has one."""
        finish, self._finish = self._finish, None
        return finish() if finish else None


def _decoder(encoding: str) -> Callable[[bytes], bytes]:
    if encoding == "zstd":
        return zstandard.ZstdDecompressor().decompressobj(read_across_frames=True).decompress
    if encoding == "br":
        return _brotli().Decompressor().process  # type: ignore[no-any-return]
    return zlib.decompressobj(_WBITS[encoding]).decompress


def _encoder(encoding: str) -> tuple[Callable[[bytes], bytes], Callable[[], bytes]]:
    stream: Any
    if encoding == "br":
        stream = _brotli().Compressor(quality=1)
        return lambda chunk: stream.process(chunk) + stream.flush(), stream.finish
    if encoding == "zstd":
        stream, mode = zstandard.ZstdCompressor(1).compressobj(), zstandard.COMPRESSOBJ_FLUSH_BLOCK
    else:
        stream, mode = zlib.compressobj(1, wbits=_WBITS[encoding]), zlib.Z_SYNC_FLUSH
    return lambda chunk: stream.compress(chunk) + stream.flush(mode), stream.flush


def _brotli() -> Any:
    """A client asks for brotli only if it has loaded a library for it."""
    return sys.modules.get("brotli") or sys.modules["brotlicffi"]
