"""Finds the secrets that lie across the chunks of a response that is still arriving.

Each chunk is stored before the agent sees it, and a crash leaves those chunks in the store. The
first pieces of a secret cannot be recognised when they arrive. So once the secret can be, every
chunk that holds a piece of it is replaced.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from runback.core.redaction import streams
from runback.core.redaction.spans import Span

_WINDOW = 256
"""How many characters are searched again with each chunk, besides the word in which they begin."""
_MAX_WINDOW = 8192


class _Piece(NamedTuple):
    chunks: range
    """The chunks in which the text arrived. One event may be spread over several."""
    text: str


class _Window:
    """The end of a text that arrives in pieces."""

    def __init__(self, find: Callable[[str], list[Span]]) -> None:
        self._find = find
        self._pieces: deque[_Piece] = deque()
        self._size = 0

    def add(self, new: _Piece) -> set[int]:
        """Returns the chunks that hold the pieces of a secret."""
        if not new.text:
            return set()
        self._pieces.append(new)
        self._size += len(new.text)
        found: set[int] = set()
        for start, end in self._find("".join(piece.text for piece in self._pieces)):
            chunks = self._chunks_in(start, end)
            if len(chunks) > 1:
                found |= chunks
        self._drop_old_pieces()
        return found

    def _chunks_in(self, start: int, end: int) -> set[int]:
        chunks: set[int] = set()
        position = 0
        for piece in self._pieces:
            if position < end and position + len(piece.text) > start:
                chunks.update(piece.chunks)
            position += len(piece.text)
        return chunks

    def _drop_old_pieces(self) -> None:
        """Cuts the window only at a space, so that a long token stays whole."""
        droppable = 0
        left = self._size
        for count, piece in enumerate(self._pieces):
            if left < _WINDOW:
                break
            if " " in piece.text or left > _MAX_WINDOW:
                droppable = count
            left -= len(piece.text)
        for _ in range(droppable):
            self._size -= len(self._pieces.popleft().text)


class SplitSecrets:
    """Follows one response: its raw text, and the text that its server-sent events add up to."""

    def __init__(self, find: Callable[[str], list[Span]]) -> None:
        self._raw = _Window(find)
        self._streamed = _Window(find)
        self._unfinished_line = ""
        self._line_began_in = 0
        self._reported: set[int] = set()

    def add(self, chunk: int, text: str) -> set[int]:
        """Returns the chunks, this one or earlier ones, that have turned out to hold a secret."""
        first = self._line_began_in if self._unfinished_line else chunk
        lines, newline, rest = (self._unfinished_line + text).rpartition("\n")
        self._unfinished_line = rest[-_MAX_WINDOW:]
        self._line_began_in = chunk if newline else first
        found = self._raw.add(_Piece(range(chunk, chunk + 1), text))
        found |= self._streamed.add(_Piece(range(first, chunk + 1), streams.joined_chunks(lines)))
        found -= self._reported
        self._reported |= found
        return found
