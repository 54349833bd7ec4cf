"""HTTP content encodings.

A body is stored decoded, so that it can be read and redacted. A replay encodes it again, so that
the body agrees with its recorded headers.
"""

from __future__ import annotations

import sys
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import zstandard

_WBITS = {"gzip": 31, "x-gzip": 31, "deflate": 15}
_MAX_BYTES = 128 << 20
_MAX_MEMBERS = 1000
_INPUT_BYTES = 512
"""How much is decompressed at a time. A few bytes can expand to a hundred thousand."""


def decoded(encoding: str, chunks: Sequence[bytes]) -> list[bytes] | None:
    """Returns the decoded chunks, without the empty ones.

    Returns None if the encoding is unknown, the data is invalid, or the result is too large.
    """
    encoding = encoding.strip().lower()
    if encoding in ("", "identity"):
        return list(filter(None, chunks))
    plain = []
    size = 0
    try:
        decode = _decoder(encoding)
        for chunk in chunks:
            pieces = []
            for start in range(0, len(chunk), _INPUT_BYTES):
                pieces.append(decode(chunk[start : start + _INPUT_BYTES]))
                size += len(pieces[-1])
                if size > _MAX_BYTES:
                    return None
            plain.append(b"".join(pieces))
    except Exception:
        return None
    return list(filter(None, plain))


def decoded_request(encoding: str, body: bytes) -> bytes | None:
    """Returns the whole of a request's gzip or deflate body, decoded.

    Returns None for another encoding, and for data that is invalid, cut short or too large.
    """
    wbits = _WBITS.get(encoding.strip().lower())
    if wbits is None:
        return None
    plain = bytearray()
    # A gzip body may have several members, each a stream of its own.
    for _ in range(_MAX_MEMBERS):
        stream = zlib.decompressobj(wbits)
        try:
            plain += stream.decompress(body, _MAX_BYTES + 1 - len(plain))
        except zlib.error:
            return None
        if not stream.eof or len(plain) > _MAX_BYTES:
            return None
        body = stream.unused_data
        if not body:
            return bytes(plain)
    return None


def encoded_request(encoding: str, body: bytes) -> bytes:
    return zlib.compress(body, wbits=_WBITS[encoding.strip().lower()])


class Decoder:
    """Decodes chunk by chunk. From the first invalid byte on, every chunk decodes to nothing."""

    def __init__(self, encoding: str) -> None:
        encoding = encoding.strip().lower()
        self._bytes_left = _MAX_BYTES
        self._is_plain = encoding in ("", "identity")
        self._decode: Callable[[bytes], bytes] | None = None
        with suppress(KeyError):
            self._decode = None if self._is_plain else _decoder(encoding)

    def __call__(self, chunk: bytes) -> bytes:
        if self._is_plain:
            return chunk
        pieces = []
        try:
            for start in range(0, len(chunk), _INPUT_BYTES):
                if self._decode is None or self._bytes_left < 0:
                    break
                pieces.append(self._decode(chunk[start : start + _INPUT_BYTES]))
                self._bytes_left -= len(pieces[-1])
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
        """Returns the encoding's trailer the first time, and None after that."""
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
        stream = zstandard.ZstdCompressor(1).compressobj()
        mode = zstandard.COMPRESSOBJ_FLUSH_BLOCK
    else:
        stream = zlib.compressobj(1, wbits=_WBITS[encoding])
        mode = zlib.Z_SYNC_FLUSH
    return lambda chunk: stream.compress(chunk) + stream.flush(mode), stream.flush


def _brotli() -> Any:
    """A client asks for brotli only if it has loaded a library for it."""
    return sys.modules.get("brotli") or sys.modules["brotlicffi"]
