"""How values are laid out on disk.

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
_MEASURING_BYTES = 2048
_KEY_BYTES = 9
"""A delta names its base by this much of the digest. Reading checks the result's whole digest."""
_NEW_FRAME, _SAME_FRAME = b"\x01", b"\x00"
_level = zstandard.ZstdCompressionParameters.from_level
_SHORT_RUN = _level(7, window_log=17, hash_log=15, chain_log=15)
_LONG_RUN = _level(8, window_log=22, hash_log=19, chain_log=16)
"""These tables take some megabytes, which would be too much for thousands of short runs at once."""

Packed: TypeAlias = tuple[bytes | None, list[delta.Piece]]
"""A value as the key of its base, if any, and pieces. An entry's content has a `Packed` for each of
its refs, or None where the value is stored elsewhere."""

_pack = msgspec.msgpack.Encoder().encode
_unpack = msgspec.msgpack.Decoder(list[Packed | None]).decode


def refs_of(entry: Entry) -> list[Ref]:
    """Returns the entry's refs that name a captured value."""
    refs = []
    for ref in entry.refs():
        if ref and ref.state != NOT_CAPTURED:
            refs.append(ref)
    return refs


def compress_blob(data: bytes) -> bytes:
    return zstandard.compress(data, 3)


def decompress_blob(data: bytes) -> bytes:
    """Unpacks a blob as a stream and with a limit, because a damaged or forged blob may claim any
    size."""
    parts = []
    size = 0
    for part in zstandard.ZstdDecompressor().read_to_iter(data, write_size=1 << 20):
        size += len(part)
        if size > MAX_BYTES:
            raise zstandard.ZstdError("it is larger than any value")
        parts.append(part)
    return b"".join(parts)


def unpacked_size(runs: Iterable[Iterable[bytes]], blobs: Iterable[bytes], limit: int) -> int:
    """Measures how large some runs' contents and some blobs are when unpacked. It stops counting
    once it is past the limit."""
    size = 0
    stream = zstandard.ZstdDecompressor().decompressobj()
    for content in chain(*runs, (_NEW_FRAME + blob for blob in blobs)):
        if content[:1] == _NEW_FRAME:
            stream = zstandard.ZstdDecompressor().decompressobj()
        # A few bytes can unpack to a hundred thousand, so only a little is unpacked at a time.
        for start in range(1, len(content), _MEASURING_BYTES):
            size += len(stream.decompress(content[start : start + _MEASURING_BYTES]))
            if size > limit:
                return size
    return size


class Packer:
    """Makes the content of a run's entries, one after another."""

    def __init__(self, inherited: Container[bytes] = ()) -> None:
        self._inherited = inherited
        self._stored: set[bytes] = set()
        """The digests of all values that were packed, including the unconfirmed ones."""
        self._unconfirmed: set[bytes] = set()
        self._stream: zstandard.ZstdCompressionObj | None = None
        self._room = _FIRST_FRAME_BYTES
        self._parameters = _SHORT_RUN

    def pack(
        self, entry: Entry, values: Mapping[bytes, Value], blobs: dict[bytes, bytes]
    ) -> bytes | None:
        """Returns the entry's content. Values that are better kept apart are added to `blobs`."""
        content: list[Packed | None] = []
        for ref in refs_of(entry):
            value = values.get(ref.digest)
            if value is None or ref.digest in self._stored or ref.digest in self._inherited:
                content.append(None)
            else:
                content.append(self._pack_value(value, blobs))
        if not any(content):
            return None

        if self._room < 0:
            self._stream = None
            self._room = _FRAME_BYTES
            self._parameters = _LONG_RUN
        marker = _SAME_FRAME
        if self._stream is None:
            compressor = zstandard.ZstdCompressor(compression_params=self._parameters)
            self._stream = compressor.compressobj()
            marker = _NEW_FRAME
        data = _pack(content)
        self._room -= len(data)
        compressed = self._stream.compress(data)
        return marker + compressed + self._stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)

    def confirm(self) -> None:
        """Notes that everything packed so far is in the store."""
        self._unconfirmed.clear()

    def retract(self) -> None:
        """Forgets what was packed since the last confirmation, which never reached the store."""
        self._stored -= self._unconfirmed
        self._unconfirmed.clear()
        self._stream = None

    def _pack_value(self, value: Value, blobs: dict[bytes, bytes]) -> Packed | None:
        """Returns None if the value became a blob."""
        digest, base = value.ref.digest, value.base
        packed: Packed
        if base and (base.digest in self._stored or base.digest in self._inherited):
            old_rest = base.rope.slice(base.common)
            new_rest = value.rope.slice(base.common)
            packed = base.digest[:_KEY_BYTES], delta.pieces(base.common, old_rest, new_rest)
        else:
            packed = None, [value.data]
        self._unconfirmed.add(digest)
        self._stored.add(digest)

        new_bytes = 0
        for piece in packed[1]:
            if isinstance(piece, bytes):
                new_bytes += len(piece)
        if value.is_common or new_bytes > max(_BLOB_BYTES, value.ref.size // 2):
            blobs[digest] = compress_blob(value.data)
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
        """For each key: the first entry that refers to the value, the ref's index, and the ref."""
        self._is_pruned = isinstance(entries[-1], ContentPruned)
        # All that is left of a pruned run's values is in its last entry.
        first_row = len(entries) - 1 if self._is_pruned else 0
        for row in range(first_row, len(entries)):
            for index, ref in enumerate(refs_of(entries[row])):
                self._places.setdefault(ref.digest[:_KEY_BYTES], (row, index, ref))
        self._unpacked: dict[int, list[Packed | None]] = {}
        self._cursor: tuple[int, zstandard.ZstdDecompressionObj | None] = -1, None
        """The last row that was unpacked, and the stream that can continue from there."""
        self._lock = threading.RLock()
        self._latest = b"", b""

    def __contains__(self, digest: object) -> bool:
        """Whether a new entry can rely on this value. A pruned run's values may be deleted at any
        time."""
        if self._is_pruned or not isinstance(digest, bytes):
            return False
        place = self._places.get(digest[:_KEY_BYTES])
        if place is not None and place[2].digest == digest:
            return True
        return self._parent is not None and digest in self._parent

    def bases(self) -> Iterator[bytes]:
        """Yields the digests of the values that this run's deltas are based on."""
        for row, content in enumerate(self._contents):
            if not content:
                continue
            for packed in self._content(row):
                if packed and packed[0]:
                    yield from self._digests(packed[0])

    def _digests(self, key: bytes) -> list[bytes]:
        if place := self._places.get(key):
            return [place[2].digest]
        return self._parent._digests(key) if self._parent else []

    def read(self, ref: Ref) -> bytes:
        """Returns the bytes that are stored for this ref. The caller has to check them against the
        hash."""
        if not 0 <= ref.size <= MAX_BYTES:
            raise LookupError("it is larger than any value")
        key, latest = ref.digest[:_KEY_BYTES], self._latest
        if key == latest[0] and len(latest[1]) == ref.size:
            return latest[1]
        base, first = self._find(key)
        if len(first) == 1 and isinstance(first[0], bytes) and len(first[0]) == ref.size:
            return first[0]
        data = delta.rebuild(ref.size, chain([first], self._chain(base, latest)))
        # Steps are mostly read in order, and then the next delta is against this value.
        self._latest = key, data
        return data

    def delta_from(self, base: bytes, ref: Ref) -> list[delta.Piece] | None:
        """Returns a value's pieces, if they can be read and refer to the value with this digest."""
        try:
            key, pieces = self._find(ref.digest[:_KEY_BYTES], reads_blobs=False)
        except (LookupError, TypeError, ValueError, zstandard.ZstdError, msgspec.MsgspecError):
            return None
        if key != base[:_KEY_BYTES]:
            return None
        size = sum(len(piece) if isinstance(piece, bytes) else abs(piece[1]) for piece in pieces)
        return pieces if size == ref.size <= MAX_BYTES else None

    def _chain(self, key: bytes | None, known: tuple[bytes, bytes]) -> Iterator[list[delta.Piece]]:
        """Yields the pieces of a value, then of its base, and so on. `known` is the key and data of
        a value that need not be unpacked again."""
        seen = set()
        while key is not None and key not in seen:
            seen.add(key)
            packed: Packed = (None, [known[1]]) if key == known[0] else self._find(key)
            key = packed[0]
            yield packed[1]

    def _find(self, key: bytes, *, reads_blobs: bool = True) -> Packed:
        if place := self._places.get(key):
            row, index, ref = place
            packed = self._content(row)[index] if self._contents[row] else None
            if packed:
                return packed
            if reads_blobs and (blob := self._blob(ref.digest)) is not None:
                return None, [decompress_blob(blob)]
        if self._parent is None:
            raise LookupError("it is missing")
        return self._parent._find(key, reads_blobs=reads_blobs)

    def _content(self, row: int) -> list[Packed | None]:
        """Unpacks the row's frame as far as the row, from where it last stopped if possible."""
        with self._lock:
            if row in self._unpacked:
                return self._unpacked[row]
            done, stream = self._cursor
            # A stream that fails halfway must not be used again.
            self._cursor = -1, None
            start = row
            while start and start != done and (self._contents[start] or b"")[:1] != _NEW_FRAME:
                start -= 1
            if stream is None or start != done:
                stream = zstandard.ZstdDecompressor().decompressobj()
                done = start - 1
            for at in range(done + 1, row + 1):
                if content := self._contents[at]:
                    self._unpacked[at] = _unpack(stream.decompress(content[1:]))
            self._cursor = row, stream
            return self._unpacked[row]
