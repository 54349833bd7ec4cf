"""Redacts encoded values in time proportional to what is new in them.

Each model request repeats the conversation so far. Three caches avoid searching it again:

1. The result for each part of a rope, which is usually one message.
2. The edits for the latest large values that arrive in one piece, such as HTTP bodies. A search of
   the next such value starts where the two values stop agreeing.
3. The hashes of JSON objects that hold no secret, so that a result is not searched again when it
   comes back inside the next request.

When a secret becomes known, whatever the caches hold that may contain the secret is dropped.
"""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Sequence
from itertools import compress, filterfalse, repeat
from operator import not_
from typing import NamedTuple

from runback.core.redaction.json_strings import Edit, apply_edits, find_edits, has_base64_node
from runback.core.redaction.secrets import ENCODING_KEYWORDS, SecretFinder
from runback.core.redaction.streams import may_hold_stream
from runback.core.values.delta import common_length

_LARGE_BYTES = 16 << 10
_MAX_LARGE_VALUES = 8
_GENERATION_BYTES = 1 << 20
_BYTES_PER_CACHE_ENTRY = 100
_MAX_CLEAN_HASHES = 50_000
_START_OF_OBJECT = re.compile(rb'\{"[A-Za-z_]')
"""This cannot match inside a string, where quotes are escaped, or at the end of a string."""


class _LargeValue(NamedTuple):
    data: bytes
    edits: list[Edit]
    """One edit for each string that holds a placeholder once it is redacted."""


class IncrementalRedactor:
    def __init__(self, finder: SecretFinder) -> None:
        self._finder = finder
        self._results: dict[bytes, bytes] = {}
        """Maps a recent part to its redacted form, or to `b""` if it has no placeholder."""
        self._older_results: dict[bytes, bytes] = {}
        """The previous generation of `_results`. A part that is used again moves to the new one."""
        self._generation_bytes = 0
        self._large_values: deque[_LargeValue] = deque(maxlen=_MAX_LARGE_VALUES)
        self._clean_hashes: set[int] = set()

    def redact(self, parts: Sequence[bytes]) -> list[bytes]:
        """Returns the redacted form of each part, or `b""` for a part that has no placeholder."""
        new_keywords = self._finder.known.new_keywords
        while True:
            if new_keywords:
                self._drop_outdated_results()
            is_single = len(parts) == 1
            results = [self._redact_part(parts[0])] if is_single else self._redact_parts(parts)
            # A later part may have revealed a secret that an earlier part holds.
            if not new_keywords:
                return results

    def _drop_outdated_results(self) -> None:
        new_keywords = self._finder.known.new_keywords
        keywords = {keyword.encode() for keyword in ENCODING_KEYWORDS}
        while new_keywords:
            keywords.add(new_keywords.pop().encode())
        for results in (self._results, self._older_results):
            for keyword in keywords:
                for part in [part for part in results if keyword in part]:
                    del results[part]
        # The edits of a large value stay valid up to the first keyword.
        for index, (data, edits) in enumerate(list(self._large_values)):
            offsets = [offset for offset in map(data.find, keywords) if offset >= 0]
            self._large_values[index] = _LargeValue(data[: min(offsets, default=len(data))], edits)
        self._clean_hashes.clear()

    def _redact_parts(self, parts: Sequence[bytes]) -> list[bytes]:
        if self._generation_bytes > _GENERATION_BYTES:
            self._older_results = self._results
            self._results = {}
            self._generation_bytes = 0
        results = self._results
        for part in filterfalse(results.__contains__, parts):
            result = self._older_results.get(part)
            if result is None:
                result = self._redact_part(part)
                self._generation_bytes += len(part) + _BYTES_PER_CACHE_ENTRY
            results[part] = result
        return list(map(results.__getitem__, parts))

    def _redact_part(self, data: bytes) -> bytes:
        if len(data) < _LARGE_BYTES:
            edits = self._search(data, 0)
        else:
            start, edits = self._reuse_earlier_search(data)
            edits += self._search(data, start)
            self._large_values.appendleft(_LargeValue(data, edits))
        return apply_edits(data, edits) if edits else b""

    def _reuse_earlier_search(self, data: bytes) -> tuple[int, list[Edit]]:
        """Returns an offset between two strings, and the known edits before that offset."""
        prefix = data[:64]
        longest = 0
        edits: list[Edit] = []
        for earlier in list(self._large_values):
            if not earlier.data.startswith(prefix):
                continue
            common = common_length(earlier.data, data)
            if common > longest:
                longest = common
                edits = earlier.edits
            # The new value takes the place of an earlier value that it continues.
            is_extended = common > len(earlier.data) * 7 // 8
            if is_extended or earlier.data[-1024:-512] in data[-_LARGE_BYTES * 4 :]:
                self._large_values.remove(earlier)
        start = data.rfind(b'{"', 0, longest)
        while start > 0 and not _START_OF_OBJECT.match(data, start, longest):
            start = data.rfind(b'{"', 0, start)
        return max(start, 0), [edit for edit in edits if edit.end <= start]

    def _search(self, data: bytes, start: int) -> list[Edit]:
        """Returns the edits from `start` on. Objects that are known to be clean are skipped."""
        clean_hashes = self._clean_hashes
        if len(clean_hashes) > _MAX_CLEAN_HASHES:
            clean_hashes.clear()
        whole_hash = hash(data.lstrip(b",")) if start == 0 else None
        if whole_hash in clean_hashes:
            return []
        # A conversation has thousands of objects, so they are hashed and filtered in C.
        objects = data[start:].split(b'{"')
        hashes = list(map(hash, map(bytes.rstrip, objects, repeat(b"}],"))))
        is_suspect = bool(may_hold_stream(data, start))
        if not clean_hashes.issuperset(hashes):
            is_new = map(not_, map(clean_hashes.__contains__, hashes))
            new_data = b'{"'.join([b"", *compress(objects, is_new)])
            may_hold_secret = self._finder.may_be_in(new_data.decode("latin-1"))
            # In `[name, {"value": ...}]`, a new value may follow a name that was seen before.
            may_follow_name = b'{"value":"' in new_data and b'",{"value":"' in data
            if may_hold_secret or may_follow_name or has_base64_node(new_data):
                is_suspect = True
        edits = list(find_edits(data, start, self._finder.redact)) if is_suspect else []
        if not edits:
            clean_hashes.update(hashes)
            if whole_hash is not None:
                clean_hashes.add(whole_hash)
        return edits
