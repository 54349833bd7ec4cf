"""Text with colours, for a terminal.

Importing rich's console takes longer than listing runs does, so of rich only the widths of
characters are used here.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from rich.cells import cell_len, set_cell_size

_ANSI_CODES = {
    "bold": "1",
    "dim": "2",
    "red": "31",
    "green": "32",
    "yellow": "33",
    "blue": "34",
    "magenta": "35",
    "cyan": "36",
}
_TAB_WIDTH = 8
_TAB_OR_NEWLINE = re.compile("([\t\n])")


class Text:
    """Pieces of text that each have a style, such as `bold red`. A `Text` never changes."""

    __slots__ = ("pieces",)

    def __init__(self, plain: str = "", style: str = "") -> None:
        self.pieces = [(plain, style)] if plain else []

    @classmethod
    def _of(cls, pieces: Iterable[tuple[str, str]]) -> Text:
        made = cls()
        made.pieces = [piece for piece in pieces if piece[0]]
        return made

    @property
    def plain(self) -> str:
        return "".join([plain for plain, _ in self.pieces])

    @property
    def width(self) -> int:
        """How many columns of a terminal the text takes."""
        return cell_len(self.plain)

    def __str__(self) -> str:
        return self.plain

    def __bool__(self) -> bool:
        return bool(self.pieces)

    def __add__(self, other: Text | str) -> Text:
        following = Text(other) if isinstance(other, str) else other
        return Text._of(self.pieces + following.pieces)

    def join(self, texts: Iterable[Text]) -> Text:
        pieces: list[tuple[str, str]] = []
        for index, text in enumerate(texts):
            if index:
                pieces += self.pieces
            pieces += text.pieces
        return Text._of(pieces)

    def lines(self) -> list[Text]:
        """Splits the text at its newlines. One at the very end does not begin another line."""
        lines: list[list[tuple[str, str]]] = [[]]
        for plain, style in self.pieces:
            first, *others = plain.split("\n")
            lines[-1].append((first, style))
            lines += [[(other, style)] for other in others]
        if self.plain.endswith("\n"):
            lines.pop()
        return list(map(Text._of, lines))

    def stripped(self) -> Text:
        """Returns the text without the white space at its end."""
        return self._replaced(self.plain.rstrip())

    def shortened(self, width: int) -> Text:
        """Returns the text, cut off with an ellipsis if it takes more columns than this."""
        if self.width <= width:
            return self
        return self._replaced(set_cell_size(self.plain, width - 1) + "…")

    def render(self, *, has_colour: bool) -> str:
        """Returns what to write to the terminal."""
        pieces = self._without_tabs() if "\t" in self.plain else self.pieces
        if has_colour:
            return "".join([_coloured(plain, style) for plain, style in pieces])
        return "".join([plain for plain, _ in pieces])

    def _replaced(self, new: str) -> Text:
        """Gives a text that is no longer than this one the same style at each position."""
        pieces = []
        start = 0
        for plain, style in self.pieces:
            pieces.append((new[start : start + len(plain)], style))
            start += len(plain)
        return Text._of(pieces)

    def _without_tabs(self) -> list[tuple[str, str]]:
        pieces = []
        column = 0
        for plain, style in self.pieces:
            for part in _TAB_OR_NEWLINE.split(plain):
                written = " " * (_TAB_WIDTH - column % _TAB_WIDTH) if part == "\t" else part
                column = 0 if part == "\n" else column + cell_len(written)
                pieces.append((written, style))
        return pieces


def _coloured(plain: str, style: str) -> str:
    """Colours each line by itself, so that a pager can show any one of them."""
    codes = ";".join(code for name, code in _ANSI_CODES.items() if name in style.split())
    if not codes:
        return plain
    return "\n".join(f"\x1b[{codes}m{line}\x1b[0m" if line else "" for line in plain.split("\n"))
