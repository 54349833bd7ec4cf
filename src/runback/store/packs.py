"""How values lie on disk.

A value is stored once in a run, with the first entry that refers to it, as a delta against the
value it grew from. The deltas of a run are one zstd stream, flushed after every entry: so a model's
answer, which comes back in the next request, costs almost nothing the second time, and no
dictionary has to be loaded for each step. The stream restarts now and then, to bound the work of
reading one value. Large values, and those that many runs share, are blobs of their own.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import TypeAlias

import msgspec
import zstandard

from runback.core.codec.encode import MAX_BYTES
from runback.core.log.entries import ContentPruned, Entry
from runback.core.values import delta
from runback.core.values.hashing import NOT_CAPTURED, Ref, Value

_FIRST_FRAME_BYTES, _FRAME_BYTES = 128 << 10, 8 << 20
_BLOB_BYTES = 256 << 10
_SIP = 2048
_KEY = 9
"""A delta names its base by this much of the digest. Reading checks the result's whole digest."""
_NEW_FRAME, _SAME_FRAME = b"\x01", b"\x00"
_level = zstandard.ZstdCompressionParameters.from_level
_SHORT_RUN = _level(7, window_log=17, hash_log=15, chain_log=15)
_LONG_RUN = _level(8, window_log=22, hash_log=19, chain_log=16)
"""Its tables take some megabytes, which thousands of short runs at once must not."""

Packed: TypeAlias = tuple[bytes | None, list[delta.Piece]]
"""A base, if any, and pieces. An entry's content has one, or None, for each of its refs."""

_pack = msgspec.msgpack.Encoder().encode
_unpack = msgspec.msgpack.Decoder(list[Packed | None]).decode


def refs_of(entry: Entry) -> list[Ref]:
    return [ref for ref in entry.refs() if ref and ref.state != NOT_CAPTURED]


def compress_blob(data: bytes) -> bytes:
    return zstandard.compress(data, 3)


def decompress_blob(data: bytes) -> bytes:
    """As a stream and with a limit, because a damaged or forged one may claim any size."""
    parts, size = [], 0
    for part in zstandard.ZstdDecompressor().read_to_iter(data, write_size=1 << 20):
        if (size := size + len(part)) > MAX_BYTES:
            raise zstandard.ZstdError("it is larger than any value")
        parts.append(part)
    return b"".join(parts)


def unpacked_size(runs: Iterable[Iterable[bytes]], blobs: Iterable[bytes], limit: int) -> int:
    """Of the contents of some runs, and of blobs. It stops counting once it is past the limit."""
    size = 0
    stream = zstandard.ZstdDecompressor().decompressobj()
    for content in chain(*runs, (_NEW_FRAME + blob for blob in blobs)):
        if content[:1] == _NEW_FRAME:
            stream = zstandard.ZstdDecompressor().decompressobj()
        # A few bytes can stand for a hundred thousand.
        for start in range(1, len(content), _SIP):
            if (size := size + len(stream.decompress(content[start : start + _SIP]))) > limit:
                return size
    return size


class Packer:
    """Makes the content of a run's entries, one after another."""

    def __init__(self, inherited: Container[bytes] = ()) -> None:
        self._inherited = inherited
        self._stored: set[bytes] = set()
        self._unconfirmed: set[bytes] = set()
        self._stream: zstandard.ZstdCompressionObj | None = None
        self._room = _FIRST_FRAME_BYTES
        self._parameters = _SHORT_RUN

    def pack(
        self, entry: Entry, values: Mapping[bytes, Value], blobs: dict[bytes, bytes]
    ) -> bytes | None:
        """The entry's content. Values that are better kept apart are added to `blobs`."""
        content = [self._packed(values.get(ref.digest), blobs) for ref in refs_of(entry)]
        if not any(content):
            return None
        data, marker = _pack(content), _SAME_FRAME
        if self._room < 0:
            self._stream, self._room, self._parameters = None, _FRAME_BYTES, _LONG_RUN
        if self._stream is None:
            compressor = zstandard.ZstdCompressor(compression_params=self._parameters)
            self._stream, marker = compressor.compressobj(), _NEW_FRAME
        self._room -= len(data)
        start = self._stream.compress(data)
        return marker + start + self._stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)

    def confirm(self) -> None:
        """Everything packed so far is in the store."""
        self._stored |= self._unconfirmed
        self._unconfirmed.clear()

    def retract(self) -> None:
        """What was packed since the last confirmation never reached the store."""
        self._unconfirmed.clear()
        self._stream = None

    def _has(self, digest: bytes) -> bool:
        return digest in self._stored or digest in self._unconfirmed or digest in self._inherited

    def _packed(self, value: Value | None, blobs: dict[bytes, bytes]) -> Packed | None:
        if value is None or self._has(value.ref.digest):
            return None
        packed: Packed
        if (base := value.base) and self._has(base.digest):
            rests = base.rope.slice(base.common), value.rope.slice(base.common)
            packed = base.digest[:_KEY], delta.pieces(base.common, *rests)
        else:
            packed = None, [value.data]
        self._unconfirmed.add(value.ref.digest)
        new = sum(len(piece) for piece in packed[1] if isinstance(piece, bytes))
        if value.is_common or new > max(_BLOB_BYTES, value.ref.size // 2):
            blobs[value.ref.digest] = compress_blob(value.data)
            return None
        return packed


class Unpacker:
    """Finds the values of one run, and through `parent`, those it shares with its ancestors."""

    def __init__(
        self,
        entries: Sequence[Entry],
        contents: Sequence[bytes | None],
        blob: Callable[[bytes], bytes | None],
        parent: Unpacker | None,
    ) -> None:
        self._contents = contents
        self._blob = blob
        self._parent = parent
        self._places: dict[bytes, tuple[int, int, Ref]] = {}
        self._is_pruned = isinstance(entries[-1], ContentPruned)
        for row, entry in list(enumerate(entries))[-self._is_pruned :]:
            for index, ref in enumerate(refs_of(entry)):
                self._places.setdefault(ref.digest[:_KEY], (row, index, ref))
        self._unpacked: dict[int, list[Packed | None]] = {}
        self._cursor: tuple[int, zstandard.ZstdDecompressionObj | None] = -1, None
        self._lock = threading.RLock()
        self._latest = b"", b""

    def __contains__(self, digest: object) -> bool:
        """Whether a new entry can count on it. What a pruned run holds may go at any time."""
        if self._is_pruned or not isinstance(digest, bytes):
            return False
        place = self._places.get(digest[:_KEY])
        return (place is not None and place[2].digest == digest) or digest in (self._parent or ())

    def bases(self) -> Iterator[bytes]:
        """The digests of the values that this run's own are stored as changes to."""
        for row in (row for row, content in enumerate(self._contents) if content):
            for packed in self._content(row):
                if packed and packed[0]:
                    yield from self._digests(packed[0])

    def _digests(self, key: bytes) -> list[bytes]:
        if place := self._places.get(key):
            return [place[2].digest]
        return self._parent._digests(key) if self._parent else []

    def read(self, ref: Ref) -> bytes:
        """The bytes that are stored for this ref. It is for the caller to check them."""
        if not 0 <= ref.size <= MAX_BYTES:
            raise LookupError("it is larger than any value")
        links = self._chain(ref.digest[:_KEY], self._latest)
        first = next(links)
        if len(first) == 1 and isinstance(first[0], bytes) and len(first[0]) == ref.size:
            return first[0]
        data = delta.rebuild(ref.size, chain([first], links))
        # Steps are mostly read in order, and then the next delta is against this value.
        self._latest = ref.digest[:_KEY], data
        return data

    def _chain(self, key: bytes | None, known: tuple[bytes, bytes]) -> Iterator[list[delta.Piece]]:
        seen = set()
        while key is not None and key not in seen:
            seen.add(key)
            packed: Packed = (None, [known[1]]) if key == known[0] else self._find(key)
            key = packed[0]
            yield packed[1]

    def _find(self, key: bytes) -> Packed:
        if place := self._places.get(key):
            row, index, ref = place
            if self._contents[row] and (packed := self._content(row)[index]):
                return packed
            if (blob := self._blob(ref.digest)) is not None:
                return None, [decompress_blob(blob)]
        if self._parent is None:
            raise LookupError("it is missing")
        return self._parent._find(key)

    def _content(self, row: int) -> list[Packed | None]:
        """Unpacks its frame as far as this row, going on from where it last stopped if it can."""
        with self._lock:
            if row not in self._unpacked:
                (done, stream), self._cursor, start = self._cursor, (-1, None), row
                while start and start != done and (self._contents[start] or b"")[:1] != _NEW_FRAME:
                    start -= 1
                if stream is None or start != done:
                    stream, done = zstandard.ZstdDecompressor().decompressobj(), start - 1
                for at in range(done + 1, row + 1):
                    if content := self._contents[at]:
                        self._unpacked[at] = _unpack(stream.decompress(content[1:]))
                self._cursor = row, stream
            return self._unpacked[row]
