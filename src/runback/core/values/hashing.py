"""Names encoded values by their hash, and pairs each with the earlier value that it grew from.

A model request is usually the previous request with a little appended. `DeltaBases` keeps a run's
recent large values, and finds the one that a new value continues. The store then writes only the
difference. Hashing also resumes from a saved state, so the shared start is not hashed again.
"""

from __future__ import annotations

import msgspec
from blake3 import blake3

from runback.core.values.nodes import Encoded, UnserializableField
from runback.core.values.rope import Rope

# The states of a value, other than present.
REDACTED = "redacted"
NOT_CAPTURED = "not_captured"
EXPIRED = "expired"

_BLAKE3 = b"\x1e"
"""A digest starts with its algorithm's multihash code."""

_MIN_DELTA_BYTES = 4096
"""A smaller value gets no base, because compression finds what repeats in it."""
_PREFIX_BYTES = 1024
_SAMPLE_BYTES = 128
_SECOND_SAMPLE_OFFSET = 160
_MAX_CANDIDATES = 64
_SPARE_BYTES = 8 << 20
"""How much the candidates may hold in all, beyond the size of the run's largest value."""


def digest_of(data: bytes) -> bytes:
    return _BLAKE3 + blake3(data).digest()


def digest_from(hasher: blake3) -> bytes:
    """Returns the digest of the bytes that a hasher has been given."""
    return _BLAKE3 + hasher.digest()


class Ref(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    """What an entry holds in place of a value. The order of the fields is stored."""

    digest: bytes
    size: int
    unserializable: tuple[UnserializableField, ...] = ()
    state: str = ""
    """`redacted`, `not_captured` or empty. Only the recording knows whether a value has expired."""

    @property
    def hash(self) -> str | None:
        return f"blake3:{self.digest[1:].hex()}" if self.digest else None

    @property
    def availability(self) -> str:
        if self.state == NOT_CAPTURED:
            return NOT_CAPTURED
        if self.unserializable:
            return "capture_failed"
        return self.state or "present"


UNCAPTURED = Ref(b"", 0, (), NOT_CAPTURED)
"""Stands for a value of which not even the hash was recorded."""


class Base(msgspec.Struct, frozen=True):
    """The earlier value against which a new value is stored as a delta."""

    digest: bytes
    rope: Rope
    common: int
    """How many leading bytes the two values share."""


class Value(msgspec.Struct, frozen=True):
    """An encoded and hashed value that is ready to be stored."""

    ref: Ref
    rope: Rope
    base: Base | None = None
    is_common: bool = False
    """Whether many runs are likely to hold the same value."""

    @classmethod
    def of(cls, encoded: Encoded, *, is_common: bool = False, state: str = "") -> Value:
        """Hashes Runback's own data. Data from an agent or a person goes through a `Redactor`."""
        data = encoded.data
        ref = Ref(digest_of(data), len(data), encoded.unserializable, state)
        return cls(ref, Rope([data]), None, is_common)

    @property
    def data(self) -> bytes:
        return b"".join(self.rope.parts)


class _Candidate(msgspec.Struct, frozen=True, eq=False):
    """The latest value in a series of similar values."""

    digest: bytes
    rope: Rope
    prefix: bytes
    hasher: blake3
    """The state of the hash after the first `hashed_bytes` bytes."""
    hashed_bytes: int
    near_end: int
    """A new value that agrees with this value up to this offset continues the series."""


class DeltaBases:
    """A run's recent values, newest first. Several are kept, because sub-agents take turns."""

    def __init__(self) -> None:
        self._candidates: list[_Candidate] = []
        self._largest_size = 0

    def add(
        self, rope: Rope, unserializable: tuple[UnserializableField, ...] = (), state: str = ""
    ) -> Value:
        """Hashes a value and finds its base. The value may then be the base of a later value."""
        if rope.size < _MIN_DELTA_BYTES:
            digest = digest_of(b"".join(rope.parts))
            return Value(Ref(digest, rope.size, unserializable, state), rope)
        prefix = rope.slice(0, _PREFIX_BYTES)
        closest, common = self._find_closest(rope, prefix)
        if closest and closest.hashed_bytes <= common:
            hasher = closest.hasher.copy().update(rope.slice(closest.hashed_bytes, common))
        else:
            hasher = blake3(rope.slice(0, common))
        digest = _BLAKE3 + hasher.copy().update(rope.slice(common)).digest()
        near_end = rope.size * 7 // 8
        self._remember(_Candidate(digest, rope, prefix, hasher, common, near_end), closest)
        base = Base(closest.digest, closest.rope, common) if closest else None
        return Value(Ref(digest, rope.size, unserializable, state), rope, base)

    def _find_closest(self, rope: Rope, prefix: bytes) -> tuple[_Candidate | None, int]:
        """Returns the best base for a value, and how many leading bytes the two share.

        The first choice is the newest candidate that the value continues. The second is a candidate
        that shares over half of the value's start. The third is the newest candidate that contains
        the value's middle, as happens when the prompt holds a clock.
        """
        best = None
        longest = 0
        for candidate in self._candidates:
            if candidate.prefix != prefix:
                continue
            common = candidate.rope.common_length(rope)
            if common >= candidate.near_end:
                return candidate, common
            if common > longest:
                best = candidate
                longest = common
        if longest * 2 <= rope.size:
            for candidate in self._candidates:
                has_similar_size = rope.size < candidate.rope.size * 2 < rope.size * 8
                if has_similar_size and _contains_sample(candidate.rope, rope, rope.size // 2):
                    return candidate, candidate.rope.common_length(rope)
        return best, longest

    def _remember(self, new: _Candidate, base: _Candidate | None) -> None:
        # A value that continues its base replaces the base. A value that shares only the start,
        # such as another conversation with the same instructions, is kept beside the base.
        if base and (
            new.hashed_bytes >= base.near_end
            or _contains_sample(new.rope, base.rope, base.near_end)
        ):
            self._candidates.remove(base)
        self._candidates.insert(0, new)
        self._largest_size = max(self._largest_size, new.rope.size)
        budget = _SPARE_BYTES + self._largest_size
        for count, candidate in enumerate(self._candidates):
            budget -= candidate.rope.size
            if budget < 0 or count == _MAX_CANDIDATES:
                del self._candidates[count:]
                break


def _contains_sample(rope: Rope, source: Rope, offset: int) -> bool:
    """Whether `rope` contains the bytes that `source` has around `offset`.

    Two samples are tried, because a sample that spans two parts of `rope` is not found.
    """
    for start in (offset, offset + _SECOND_SAMPLE_OFFSET):
        if rope.holds(source.slice(start, start + _SAMPLE_BYTES)):
            return True
    return False
