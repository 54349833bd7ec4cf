"""Prints for people. Recorded text is never read as markup, and control characters are escaped."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress

import click

from runback.cli.styled import Text

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_PIPE_WIDTH, _USUAL_WIDTH = 160, 80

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
    return Text().join(part if isinstance(part, Text) else text(part) for part in parts)


class Terminal:
    def __init__(self, *, stderr: bool = False) -> None:
        self._file = sys.stderr if stderr else sys.stdout
        self._has_colour = _wants_colour(is_terminal=self._file.isatty())
        self.width = _PIPE_WIDTH
        if self._file.isatty() or "COLUMNS" in os.environ:
            self.width = _terminal_width()

    def line(self, *parts: Text | str) -> None:
        self._write(join(*parts))

    def fields(self, rows: Iterable[tuple[str, Text | str | None]]) -> None:
        """Prints labelled values in two columns, and skips each value that is None."""
        shown = [(label, join(value)) for label, value in rows if value is not None]
        width = max((len(label) for label, _ in shown), default=0)
        for label, value in shown:
            for index, part in enumerate(value.lines()):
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
        widths = [max(line[column].width for line in lines) for column in range(len(headings) - 1)]
        page = []
        first_row = 1 if any(headings) else 0
        lines_below = dict(enumerate(below, first_row))
        for index, (*cells, last) in enumerate(lines):
            row = Text()
            for cell, width in zip(cells, widths, strict=False):
                if width:
                    row += cell + " " * (width - cell.width + 2)
            row += last.shortened(max(self.width - row.width, 24))
            page.append(row.stripped())
            page += [join("  ", line).shortened(self.width) for line in lines_below.get(index, ())]
        self._write(Text("\n").join(page))

    def _write(self, content: Text) -> None:
        encoding = self._file.encoding or "utf-8"
        encoded = content.render(has_colour=self._has_colour).encode(encoding, "replace")
        click.echo(encoded.decode(encoding), self._file, color=True)


def _wants_colour(*, is_terminal: bool) -> bool:
    if os.environ.get("NO_COLOR") or os.environ.get("TERM") in ("dumb", "unknown"):
        return False
    return bool(os.environ.get("FORCE_COLOR", is_terminal))


def _terminal_width() -> int:
    columns = os.environ.get("COLUMNS", "")
    if columns.isdecimal():
        return int(columns) or _USUAL_WIDTH
    for descriptor in (0, 1, 2):
        with suppress(OSError):
            return os.get_terminal_size(descriptor).columns or _USUAL_WIDTH
    return _USUAL_WIDTH
