"""Names encoded values by their hash, and pairs each with the earlier value it grew from."""

from __future__ import annotations

from typing import NamedTuple

import msgspec
from blake3 import blake3

from runback.core.values.nodes import Encoded, UnserializableField
from runback.core.values.rope import Rope

_BLAKE3 = b"\x1e"
"""A digest starts with its algorithm's multihash code."""

_SMALL = 4096
"""Below this size, compression finds what repeats."""
_OPENING = 1024
_MAX_STRANDS = 64
_SPARE_BYTES = 8 << 20


def digest_of(data: bytes) -> bytes:
    return _BLAKE3 + blake3(data).digest()


class Ref(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    """What a receipt holds in place of a value."""

    digest: bytes
    size: int
    unserializable: tuple[UnserializableField, ...] = ()
    state: str = ""
    """`redacted`, or `not_captured`. Whether it has `expired` is for its recording to say."""

    @property
    def hash(self) -> str | None:
        return f"blake3:{self.digest[1:].hex()}" if self.digest else None

    @property
    def availability(self) -> str:
        if self.state == NOT_CAPTURED:
            return self.state
        return "capture_failed" if self.unserializable else self.state or "present"


REDACTED, NOT_CAPTURED, EXPIRED = "redacted", "not_captured", "expired"
UNCAPTURED = Ref(b"", 0, (), NOT_CAPTURED)
"""Stands for a value of which not even the hash was taken down."""


class Base(NamedTuple):
    digest: bytes
    rope: Rope
    common: int
    """How many leading bytes the new value shares with this one."""


class Value(NamedTuple):
    ref: Ref
    rope: Rope
    base: Base | None = None
    is_common: bool = False
    """Whether many runs are likely to hold this very value."""

    @classmethod
    def of(cls, encoded: Encoded, *, is_common: bool = False, state: str = "") -> Value:
        """For Runback's own data. What an agent or a person gave comes through a `Redactor`."""
        data = encoded.data
        ref = Ref(digest_of(data), len(data), encoded.unserializable, state)
        return cls(ref, Rope([data]), None, is_common)

    @property
    def data(self) -> bytes:
        return bytes(self.rope)


class _Strand(NamedTuple):
    """The latest of a series of similar values, and the hash state at one offset in it."""

    digest: bytes
    rope: Rope
    opening: bytes
    hasher: blake3
    hashed: int

    @property
    def late(self) -> int:
        return self.rope.size * 7 // 8


class DeltaBases:
    """A run's recent values. Several are kept because sub-agents take turns."""

    def __init__(self) -> None:
        self._strands: list[_Strand] = []
        self._largest = 0

    def add(
        self, rope: Rope, unserializable: tuple[UnserializableField, ...] = (), state: str = ""
    ) -> Value:
        if rope.size < _SMALL:
            return Value(Ref(digest_of(bytes(rope)), rope.size, unserializable, state), rope)
        opening = rope.slice(0, _OPENING)
        strand, common = self._closest(rope, opening)
        if strand and strand.hashed <= common:
            mark = strand.hasher.copy().update(rope.slice(strand.hashed, common))
        else:
            mark = blake3(rope.slice(0, common))
        digest = _BLAKE3 + mark.copy().update(rope.slice(common)).digest()
        self._keep(_Strand(digest, rope, opening, mark, common), strand)
        base = Base(strand.digest, strand.rope, common) if strand else None
        return Value(Ref(digest, rope.size, unserializable, state), rope, base)

    def _closest(self, rope: Rope, opening: bytes) -> tuple[_Strand | None, int]:
        """The latest strand that the value continues; else the one that shares most of its start;
        else the latest that holds its middle."""
        best, longest = None, 0
        for strand in self._strands:
            if strand.opening == opening:
                common = strand.rope.common_length(rope)
                if common >= strand.late:
                    return strand, common
                if common > longest:
                    best, longest = strand, common
        if longest * 2 <= rope.size:
            for strand in self._strands:
                is_of_a_size = rope.size < strand.rope.size * 2 < rope.size * 8
                if is_of_a_size and _shares(rope, rope.size // 2, strand.rope):
                    return strand, strand.rope.common_length(rope)
        return best, longest

    def _keep(self, new: _Strand, base: _Strand | None) -> None:
        # A value that shares only an opening with its base (the same instructions, another
        # conversation) starts a strand beside it.
        if base and (new.hashed >= base.late or _shares(base.rope, base.late, new.rope)):
            self._strands.remove(base)
        self._strands.insert(0, new)
        self._largest = max(self._largest, new.rope.size)
        budget = _SPARE_BYTES + self._largest
        for count, strand in enumerate(self._strands):
            budget -= strand.rope.size
            if budget < 0 or count == _MAX_STRANDS:
                del self._strands[count:]
                break


def _shares(rope: Rope, at: int, other: Rope) -> bool:
    """Whether `other` holds what `rope` has at this offset. Either sample may straddle parts."""
    return any(other.holds(rope.slice(start, start + 128)) for start in (at, at + 160))
