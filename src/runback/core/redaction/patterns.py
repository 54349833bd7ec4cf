"""Finds matches of the user's patterns in a text, even where the text holds escaped JSON."""

from __future__ import annotations

import json
import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence

from runback.core.redaction.spans import Span

_JSON_ESCAPE = re.compile(r'\\(?:u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|u\w{4}|[nrt"\\/])', re.ASCII)


class Patterns:
    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns = [re.compile(pattern) for pattern in patterns]

    def find(self, text: str) -> list[Span]:
        """Returns the span of each match, or the spans of the match's groups if it has any."""
        literal_spans = list(self._search(text))
        if not _JSON_ESCAPE.search(text):
            return literal_spans
        unescaped = _UnescapedText(text)
        spans = [
            (unescaped.original_offset(start), unescaped.original_offset(end))
            for start, end in self._search(unescaped.text)
        ]
        # In `\nann@example.com`, the literal match wrongly includes the `n` of the escape.
        ends = {end for _, end in spans}
        for start, end in literal_spans:
            if start not in unescaped.offsets_inside_escapes or end not in ends:
                spans.append((start, end))
        return spans

    def _search(self, text: str) -> Iterator[Span]:
        for pattern in self._patterns:
            for match in pattern.finditer(text):
                groups = [span for span in match.regs[1:] if span[0] >= 0]
                yield from groups or [match.span()]


class _UnescapedText:
    """A text with its JSON escapes decoded, and a map from its offsets back to the original's."""

    def __init__(self, original: str) -> None:
        self.offsets_inside_escapes: set[int] = set()
        """These are offsets in the original."""
        self._decoded_offsets: list[int] = []
        self._shifts = [0]
        """How many characters the text has lost after each number of decoded escapes."""
        self.text = _JSON_ESCAPE.sub(self._unescape, original)

    def original_offset(self, offset: int) -> int:
        return offset + self._shifts[bisect_left(self._decoded_offsets, offset)]

    def _unescape(self, match: re.Match[str]) -> str:
        try:
            character = str(json.loads(f'"{match[0]}"'))
        except ValueError:
            return match[0]
        self.offsets_inside_escapes.update(range(match.start() + 1, match.end()))
        self._decoded_offsets.append(match.start() - self._shifts[-1])
        self._shifts.append(self._shifts[-1] + len(match[0]) - len(character))
        return character
