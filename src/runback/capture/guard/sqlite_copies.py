"""Copies a SQLite database for a rerun, without changing a byte of it or beside it."""

from __future__ import annotations

import os
import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from runback.capture.guard import operations
from runback.capture.guard.overlay import Overlay, copy_content, signature_of

_LOGS = ("-wal", "-journal")
_BUSY_SECONDS = 30


class DatabaseName:
    """What `connect` or ATTACH was given: a path, or a `file:` URI."""

    def __init__(self, name: str) -> None:
        self._is_uri = name.startswith("file:")
        self._options: dict[str, str] = {}
        path = name
        if self._is_uri:
            parts = urlsplit(name)
            path = unquote(parts.path, errors="surrogateescape")
            self._options = dict(parse_qsl(parts.query))
            if os.name == "nt":
                path = path.lstrip("/")
        is_in_memory = self._options.get("mode") == "memory" or self._options.get("vfs") == "memdb"
        self.path = None if is_in_memory or path in ("", ":memory:") else path

    def at(self, path: str, **options: str) -> str:
        """Returns the name of the database at another path, with these options added to its own."""
        if not (self._is_uri or options):
            return path
        return f"{Path(path).as_uri()}?{urlencode(self._options | options)}"


def private_name(overlay: Overlay, name: str) -> tuple[str, str | None]:
    """Returns the name under which to open a database in the overlay.

    A database that is too large to copy is opened read-only, and its path is then the second
    result.
    """
    database = DatabaseName(name)
    if database.path is None:
        return name, None
    try:
        path = operations.resolve(overlay, database.path, to_change=True)
        if overlay.is_free(path):
            return database.at(path), None
        if os.path.isdir(overlay.locate(path)):
            raise IsADirectoryError
        if overlay.is_too_large(path):
            return database.at(path, **_reading_options(path)), path
        return database.at(overlay.database(path, lambda *ends: _copy(overlay, *ends))), None
    except OSError:
        raise sqlite3.OperationalError("unable to open database file") from None


def _reading_options(path: str) -> dict[str, str]:
    """Returns the URI options that read a database without creating files beside it.

    Even a read-only connection in WAL mode creates two files, and writes to one of them. With no
    log, all of the data is in the main file.
    """
    if any(os.path.exists(path + ending) for ending in _LOGS):
        return {"mode": "ro", "readonly_shm": "1"}
    return {"mode": "ro", "immutable": "1"}


def _copy(overlay: Overlay, path: str, copy: str) -> None:
    before = signature_of(path)
    options = _reading_options(path)
    try:
        _back_up(path, copy, options)
        has_changed = signature_of(path) != before or _reading_options(path) != options
        if has_changed and "immutable" in options:
            # A writer has come meanwhile. An immutable database is read without locks.
            _back_up(path, copy, {"mode": "ro"})
    except sqlite3.Error as problem:
        if problem.sqlite_errorname.startswith(("SQLITE_BUSY", "SQLITE_FULL")):
            overlay.refuse(f"opening {path} was refused: it cannot be copied ({problem})")
        # It was left in the middle of a write, or is no database. No connection has it in use,
        # so its files can be copied, and SQLite does with the copy what it would have done here.
        copy_content(path, copy)
        for ending in _LOGS:
            with suppress(FileNotFoundError):
                copy_content(path + ending, copy + ending)


def _back_up(path: str, copy: str, options: dict[str, str]) -> None:
    name = DatabaseName(path).at(path, **options)
    with (
        closing(sqlite3.connect(name, uri=True, timeout=_BUSY_SECONDS)) as source,
        closing(sqlite3.connect(copy)) as target,
    ):
        # This takes the read lock with a time limit. `backup` would wait for it for ever.
        source.execute("BEGIN")
        source.execute("SELECT count(*) FROM sqlite_master").fetchall()
        target.execute("PRAGMA synchronous = OFF")
        source.backup(target)
