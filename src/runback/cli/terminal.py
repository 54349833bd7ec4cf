"""Prints for people. Recorded text is never read as markup, and control characters are escaped."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.text import Text

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_PIPE_WIDTH = 160

STYLES = {
    "pass": "green",
    "fail": "red",
    **dict.fromkeys(("ok", "match", "added", "done", "undone", "improvement"), "green"),
    **dict.fromkeys(
        ("failed", "error", "drift", "removed", "denied", "refused", "irreversible", "regression"),
        "red",
    ),
    **dict.fromkeys(("interrupted", "stopped", "cancelled", "withheld", "unknown"), "yellow"),
    **dict.fromkeys(("unverifiable", "changed", "override", "simulated", "effect"), "yellow"),
    **dict.fromkeys(("running", "model", "assistant"), "cyan"),
    **dict.fromkeys(("recorded", "same", "system"), "dim"),
    **dict.fromkeys(
        ("asked", "waiting", "paused", "incomplete", "modified", "inconclusive"), "yellow"
    ),
    **dict.fromkeys(("agent", "undo", "rolled_back", "checkpoint"), "magenta"),
    **dict.fromkeys(("user", "preserved", "current"), "green"),
    **dict.fromkeys(("missing", "stale"), "red"),
    **dict.fromkeys(("partial", "retry", "staying", "partly_rolled_back"), "yellow"),
    **dict.fromkeys(("approved", "rejected", "answered", "fallback"), "cyan"),
}


def text(content: object, style: str = "") -> Text:
    return Text(_CONTROL.sub(lambda found: ascii(found[0])[1:-1], str(content)), style)


def word(name: str, style: str = "") -> Text:
    """Returns a status, kind or verdict in its colour."""
    return text(name, f"{STYLES.get(name, '')} {style}".strip())


def join(*parts: Text | str) -> Text:
    return Text.assemble(*(part if isinstance(part, Text) else text(part) for part in parts))


class Terminal:
    def __init__(self, *, stderr: bool = False) -> None:
        self._file = sys.stderr if stderr else sys.stdout
        self._console = Console(
            file=self._file,
            color_system=None if os.environ.get("NO_COLOR") else "auto",
            width=None if self._file.isatty() or "COLUMNS" in os.environ else _PIPE_WIDTH,
            markup=False,
            emoji=False,
            highlight=False,
        )

    @property
    def width(self) -> int:
        return self._console.width

    def line(self, *parts: Text | str) -> None:
        self._write(join(*parts))

    def fields(self, rows: Iterable[tuple[str, Text | str | None]]) -> None:
        """Prints labelled values in two columns, and skips each value that is None."""
        shown = [(label, join(value)) for label, value in rows if value is not None]
        width = max((len(label) for label, _ in shown), default=0)
        for label, value in shown:
            for index, part in enumerate(value.split("\n")):
                self.line("  ", text((label if index == 0 else "").ljust(width + 2), "dim"), part)

    def table(
        self,
        headings: Sequence[str],
        rows: Iterable[Sequence[Text | str]],
        below: Sequence[Sequence[Text]] = (),
    ) -> None:
        """Prints one line for each row. Only the last column is shortened to fit.

        `below` has, for each row, the lines to print under it.
        """
        lines = [[text(heading, "dim") for heading in headings]] if any(headings) else []
        lines += [[join(cell) for cell in row] for row in rows]
        widths = [max(line[column].cell_len for line in lines) for column in range(len(headings))]
        page = []
        first_row = 1 if any(headings) else 0
        lines_below = dict(enumerate(below, first_row))
        for index, (*cells, last) in enumerate(lines):
            row = Text()
            for cell, width in zip(cells, widths, strict=False):
                if width:
                    row += cell + " " * (width - cell.cell_len + 2)
            last.truncate(max(self.width - row.cell_len, 24), overflow="ellipsis")
            page.append(row + last)
            page[-1].rstrip()
            for line in lines_below.get(index, ()):
                page.append(join("  ", line))
                page[-1].truncate(self.width, overflow="ellipsis")
        self._write(Text("\n").join(page))

    def _write(self, content: Text) -> None:
        with self._console.capture() as capture:
            self._console.print(content, soft_wrap=True)
        encoding = self._file.encoding or "utf-8"
        self._file.write(capture.get().encode(encoding, "replace").decode(encoding))
        self._file.flush()
