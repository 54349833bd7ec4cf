"""Reads scores from a CSV or JSON Lines file.

A row names a run. It has either a `name` and a `value`, or one column for each score.
"""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, cast

from runback.core.errors import Error
from runback.core.records import Run
from runback.core.scores import Score, ScoreSource, value_of
from runback.interop.identity import id_prefix
from runback.query.scores import score_for
from runback.store import Store
from runback.store.reader import find_run

MAX_BYTES = 64 << 20

_MIN_PREFIX = 6
"""A shorter text, such as the number of a task, could start some run's id by chance."""
_SPELLINGS = {
    "run": ("run", "run_id", "trace_id", "id"),
    "name": ("name",),
    "value": ("value", "score"),
    "step": ("step",),
    "reason": ("reason", "comment", "explanation", "note", "notes"),
    "by": ("by",),
    "source": ("source",),
}
_SOURCES = ("person", "check", "model", "import")
_DECIMAL_COMMA = re.compile(r"\s*[+-]?\d+,\d+\s*%?\s*")
_COLUMNS_HINT = "Give each row a run, and either a name and a value or one column for each score."

_Row = dict[str, Any]


def read(store: Store, path: Path, name: str | None, by: str) -> list[Score]:
    """Returns the file's scores. `name` and `by` are for the rows that lack their own."""
    text = _text_of(path)
    rows = _json_rows(text) if text.lstrip().startswith(("{", "[")) else _csv_rows(text)
    find = lru_cache(maxsize=64)(partial(_find, store))
    scores: list[Score] = []
    try:
        for line, row in rows:
            try:
                scores += _scores_in(row, find, name, by)
            except Error as error:
                raise _on_line(line, error.message, error.hint) from None
    except Error as error:
        raise Error(f"{path}, {error.message} No score was added.", error.hint) from None
    if not scores:
        raise Error(f"{path} holds no score.", _COLUMNS_HINT)
    return scores


def _on_line(line: int, message: str, hint: str) -> Error:
    return Error(f"line {line:,}: {message}", hint)


def _text_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise Error(f"{path} is over the limit of {MAX_BYTES >> 20} MB.", "Split it.")
        return data.decode("utf-8-sig")
    except OSError as problem:
        raise Error(f"{path} cannot be read: {problem.strerror}.", "Check the path.") from None
    except UnicodeDecodeError:
        raise Error(f"{path} is not text in UTF-8.", "Save it as CSV in UTF-8.") from None


def _json_rows(text: str) -> Iterator[tuple[int, _Row]]:
    hint = "Write one JSON object on each line."
    for line, content in enumerate(text.split("\n"), 1):
        if not content.strip():
            continue
        try:
            row = json.loads(content)
        except (ValueError, RecursionError):
            raise _on_line(line, "It is not valid JSON.", hint) from None
        if not isinstance(row, dict):
            raise _on_line(line, "It is not a JSON object.", hint)
        yield line, row


def _csv_rows(text: str) -> Iterator[tuple[int, _Row]]:
    # Where a comma is the decimal mark, a spreadsheet separates cells with semicolons.
    first_line = text.lstrip().partition("\n")[0]
    delimiter = max(",;\t", key=first_line.count)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True)
    header: list[str] = []
    try:
        for cells in reader:
            if not "".join(cells).strip():
                continue
            if not header:
                header = cells
                _require_distinct(header, reader.line_num)
                continue
            if "".join(cells[len(header) :]).strip():
                hint = f"Put double quotes around a cell that holds {delimiter!r}."
                raise _on_line(reader.line_num, "It has more cells than the header.", hint)
            if delimiter != ",":
                cells = [c.replace(",", ".") if _DECIMAL_COMMA.fullmatch(c) else c for c in cells]
            yield reader.line_num, dict(zip(header, cells, strict=False)) | _absent(header, cells)
    except csv.Error as problem:
        raise _on_line(
            reader.line_num, f"It is not CSV ({problem}).", "Check its quotes."
        ) from None


def _absent(header: list[str], cells: list[str]) -> _Row:
    """Returns the empty cells that a short row leaves out at its end."""
    return dict.fromkeys(header[len(cells) :], "")


def _require_distinct(header: list[str], line: int) -> None:
    names = [_column(name) for name in header if name.strip()]
    if len(set(names)) < len(names):
        raise _on_line(line, "Two columns have the same name.", "Rename or remove one of them.")


def _column(heading: str) -> str:
    return heading.strip().lower().replace(" ", "_")


def _is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def _scores_in(row: _Row, find: Callable[[str], Run], name: str | None, by: str) -> Iterator[Score]:
    """Yields a row's scores. An empty cell is a score that nobody has given yet."""
    headings = {_column(heading): heading for heading in row}
    others = dict(row)
    present = set()
    fields: _Row = {}
    for field, spellings in _SPELLINGS.items():
        for spelling in (each for each in spellings if each in headings):
            present.add(field)
            cell = others.pop(headings[spelling])
            if not _is_blank(cell):
                fields.setdefault(field, cell)
    if "run" not in present:
        raise Error("It has no column `run`.", _COLUMNS_HINT)

    if "value" in present or "name" in present:
        name = fields.get("name", name)
        if name is None and "name" not in present and "value" not in headings:
            name = "score"
        values = {} if "value" not in fields else {str(name or ""): fields["value"]}
    else:
        values = {heading: cell for heading, cell in others.items() if not _is_blank(cell)}
    if values and "run" not in fields:
        raise Error("It names no run.", _COLUMNS_HINT)
    source = str(fields.get("source")).strip().lower()
    for heading, value in values.items():
        if not heading.strip():
            raise Error("Its score has no name.", "Name it in the file, or with `name=`.")
        yield score_for(
            find(str(fields["run"]).strip()),
            heading,
            value_of(heading, value),
            source=cast(ScoreSource, source) if source in _SOURCES else "person",
            by=str(fields.get("by", by)),
            # A table with empty cells in a column of numbers writes step 3 as 3.0.
            step=str(fields["step"]).strip().removesuffix(".0") if "step" in fields else None,
            reason=fields.get("reason"),
        )


def _find(store: Store, name: str) -> Run:
    """Finds a run by its id, by the id that it had in its source, or by a prefix of its id."""
    if not name.isprintable():
        raise Error(f"There is no run {name!r:.60}.", "List the runs with: runback runs")
    if store.run(name):
        return find_run(store, name)
    if store.runs_starting(id_prefix(name), 1):
        return find_run(store, id_prefix(name))
    if len(name) < _MIN_PREFIX and name.lower() != "last":
        hint = f"In a file, give at least {_MIN_PREFIX} characters of a run's id."
        raise Error(f"There is no run {name!r} in {store.place}.", hint)
    return find_run(store, name)
