"""Sends each use of a SQLite connection to the private copy or to the real database.

`connect` opens the copy during a rerun. But connections cross the edge of containment: one that a
module opened at import is used by a replay in the same process, and a pool keeps one that the
replay opened for later, real work. So every statement asks where it belongs. If its connection was
opened on the other side, it runs on a counterpart that is set up in the same way.

Connections that exist already are plain objects of a C type, so the methods of that type itself
are replaced. A cursor is moved to another connection by initialising it again.
"""

from __future__ import annotations

import ctypes
import functools
import os
import re
import sqlite3
import weakref
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

from runback.capture.guard import operations, redirection
from runback.capture.guard.containment import database_overlay
from runback.capture.guard.overlay import Overlay
from runback.capture.guard.sqlite_copies import DatabaseName, private_name
from runback.runtime.base import patching
from runback.runtime.base.context import unrecorded
from runback.store.sqlite import StoreConnection

Original = Callable[..., Any]
Connection = sqlite3.Connection

_CONNECT_PARAMETERS = (
    *("timeout", "detect_types", "isolation_level", "check_same_thread"),
    *("factory", "cached_statements", "uri"),
)
_ROUTED = ("commit", "rollback", "__exit__", "blobopen", "serialize", "deserialize", "interrupt")
_SETTING_UP = (
    *("create_function", "create_aggregate", "create_window_function", "create_collation"),
    *("enable_load_extension", "load_extension", "setlimit"),
    *("set_authorizer", "set_progress_handler", "set_trace_callback"),
)
_SHARED_ATTRIBUTES = ("row_factory", "text_factory", "isolation_level", "autocommit")
_SHARED_PRAGMAS = ("foreign_keys", "recursive_triggers", "busy_timeout", "query_only")

_LOCATOR = "runback_locate"
_QUOTED = r"""'[^']*'|"[^"]*"|`[^`]*`|\[[^\]]*\]|--[^\n]*|/\*.*?\*/"""
_MAY_NAME_A_FILE = re.compile("attach|vacuum", re.IGNORECASE)
_FILE_CLAUSE = re.compile(
    rf"""{_QUOTED}
    | \b(?P<head>ATTACH\b\s*(?:DATABASE\b)?) (?P<file>(?:{_QUOTED}|[^;])+?) (?=\bAS\b)
    | \b(?P<vacuum>VACUUM\s+(?:\S+\s+)?INTO\b) (?P<into>(?:{_QUOTED}|[^;])+)""",
    re.IGNORECASE | re.DOTALL | re.VERBOSE,
)

_execute = sqlite3.Cursor.execute
_create_function = Connection.create_function


class _Route:
    """One of the agent's connections, with its counterparts on the other side.

    It is also the SQL function that tells ATTACH and VACUUM INTO where a file is. By that function
    the connection keeps it alive, and lets it go when it is closed.
    """

    def __init__(self, name: str, options: dict[str, Any], home: Overlay | None) -> None:
        """`name` is the real database's, and empty where there is nothing to contain. `home` is the
        overlay in which the connection was opened."""
        self.name = name
        self.options = options
        self.home = weakref.ref(home) if home else None
        self.too_large: str | None = None
        self.set_up: list[Callable[[Connection], object]] = []
        self.real: Connection | None = None
        self.copies: weakref.WeakKeyDictionary[Overlay, Connection] = weakref.WeakKeyDictionary()

    def __call__(self, name: str) -> str:
        overlay = database_overlay()
        if overlay is None:
            return name
        with unrecorded():
            return self.locate(overlay, name)

    def locate(self, overlay: Overlay, name: str) -> str:
        located, too_large = private_name(overlay, name)
        self.too_large = self.too_large or too_large
        return located

    def belongs_to(self, connection: Connection) -> None:
        _create_function(connection, _LOCATOR, 1, self)
        _routes[id(connection)] = self

    def choose(self, own: Connection, overlay: Overlay | None) -> Connection:
        """Returns the connection to use in an overlay, or outside containment if `overlay` is
        None."""
        if not self.name or self.home == (weakref.ref(overlay) if overlay else None):
            return own
        chosen = self.copies.get(overlay) if overlay else self.real
        if chosen is None:
            chosen = self._open_counterpart(own, overlay)
        for name in _SHARED_ATTRIBUTES:
            if getattr(own, name, None) != getattr(chosen, name, None):
                setattr(chosen, name, getattr(own, name))
        return chosen

    def _open_counterpart(self, own: Connection, overlay: Overlay | None) -> Connection:
        with unrecorded():
            name = self.locate(overlay, self.name) if overlay else self.name
            options: dict[str, Any] = {
                "check_same_thread": False,
                "factory": _CounterpartConnection,
                "uri": True,
            }
            opened: Connection = sqlite3.connect(name, **(self.options | options))
            for pragma in _SHARED_PRAGMAS:
                _query(opened, f"PRAGMA {pragma} = {_query(own, f'PRAGMA {pragma}')[0][0]}")
            for schema, file in _files_of(own).items():
                if schema not in ("main", "temp"):
                    home = self.home() if self.home else None
                    path = home.original_of(file) if home else file
                    path = self.locate(overlay, path) if overlay else path
                    _query(opened, "ATTACH ? AS ?", path, schema)
            for set_up in self.set_up:
                set_up(opened)
        if overlay:
            _create_function(opened, _LOCATOR, 1, functools.partial(_locate, weakref.ref(self)))
            self.copies[overlay] = opened
        else:
            self.real = opened
        return opened

    def counterparts(self) -> list[Connection]:
        opened = list(self.copies.values())
        if self.real is not None:
            opened.append(self.real)
        return opened


class _CounterpartConnection(Connection):
    """A connection that Runback opened on the other side. Nothing is routed from it."""

    def __del__(self) -> None:
        """Closes without a warning, since the agent does not know of this connection."""
        with suppress(sqlite3.Error):
            self.close()


_routes: weakref.WeakValueDictionary[int, _Route] = weakref.WeakValueDictionary()
"""Each route, by the id of the agent's connection, which allows no weak reference."""

_moved_cursors: weakref.WeakKeyDictionary[sqlite3.Cursor, Connection] = weakref.WeakKeyDictionary()
"""The cursors that are on a counterpart, and the connection that each was made from."""


def install() -> None:
    redirection.replace(sqlite3, "connect", _connect)
    for name in ("execute", "executemany", "executescript"):
        patching.patch_builtin_type(sqlite3.Cursor, name, _run_statement)
        patching.patch_builtin_type(Connection, name, _run_on_a_new_cursor)
    # The agent may open some other Runback store, and its writes there are contained too.
    patching.patch_builtin_type(StoreConnection, "execute", _run_on_a_new_cursor)
    for name in _ROUTED:
        patching.patch_builtin_type(Connection, name, _call_routed)
    for name in _SETTING_UP:
        if hasattr(Connection, name):  # Not every build can load extensions.
            patching.patch_builtin_type(Connection, name, _set_up)
    for name in ("in_transaction", "total_changes"):
        patching.patch_builtin_type(Connection, name, _call_routed)
    patching.patch_builtin_type(Connection, "backup", _back_up)


def _locate(route: Callable[[], _Route | None], name: str) -> str | None:
    found = route()
    return found(name) if found else None


def _connect(original: Original, database: Any, *args: Any, **kwargs: Any) -> Any:
    overlay = database_overlay()
    if overlay is None:
        return original(database, *args, **kwargs)
    options = dict(zip(_CONNECT_PARAMETERS, args, strict=False)) | kwargs
    given = DatabaseName(os.fsdecode(database))
    route = _Route("", options, overlay)
    with unrecorded():
        located = route.locate(overlay, os.fsdecode(database))
        if given.path:
            path = operations.resolve(overlay, given.path)
            if not overlay.is_free(path):
                route.name = given.at(path)
    connection = original(located, **(options | {"uri": True}))
    route.belongs_to(connection)
    return connection


def _query(connection: Connection, sql: str, *parameters: Any) -> list[Any]:
    """Runs a statement on this very connection."""
    return _execute(sqlite3.Cursor(connection), sql, parameters).fetchall()


def _files_of(connection: Connection) -> dict[str, str]:
    rows = _query(connection, "PRAGMA database_list")
    return {os.fsdecode(schema): os.fsdecode(file) for _, schema, file in rows}


def _route_existing(connection: Connection, overlay: Overlay) -> _Route:
    """Makes the route of a connection that was opened outside any rerun."""
    files = _files_of(connection)
    # Python does not tell `detect_types`. It follows the header and two pointers in the object.
    offset = object.__basicsize__ + 2 * ctypes.sizeof(ctypes.c_void_p)
    detect_types = ctypes.c_int.from_address(id(connection) + offset).value
    is_real = any(file and not overlay.is_free(file) for file in files.values())
    name = (files["main"] or ":memory:") if is_real else ""
    route = _Route(name, {"detect_types": detect_types}, None)
    if is_real:
        route.set_up += _borrowed_functions(connection)
    route.belongs_to(connection)
    return route


def _borrowed_functions(connection: Connection) -> list[Callable[[Connection], object]]:
    """Returns callbacks that give a counterpart the SQL functions of this connection.

    SQLite does not return a registered function, so the counterpart asks the connection itself for
    each result.
    """

    def call(name: str, *values: Any) -> Any:
        marks = ", ".join("?" * len(values))
        return _query(connection, f'SELECT "{name}"({marks})', *values)[0][0]

    def borrow(name: str, count: int, counterpart: Connection) -> None:
        _create_function(counterpart, name, count, functools.partial(call, name))

    with unrecorded(), closing(sqlite3.connect(":memory:")) as fresh:
        added = _scalar_functions(connection) - _scalar_functions(fresh)
    return [functools.partial(borrow, name, count) for name, count in added]


def _scalar_functions(connection: Connection) -> set[tuple[str, int]]:
    """Returns the name and the number of arguments of each scalar function."""
    rows = _query(connection, "PRAGMA function_list")
    return {(os.fsdecode(row[0]), row[4]) for row in rows if os.fsdecode(row[2]) == "s"}


def _choose(connection: Connection, overlay: Overlay | None) -> Connection:
    route = _routes.get(id(connection))
    if route is None:
        if overlay is None or type(connection) is _CounterpartConnection:
            return connection
        route = _route_existing(connection, overlay)
    return route.choose(connection, overlay)


def _run_on_a_new_cursor(original: Original, connection: Connection, *args: Any) -> Any:
    """Runs `Connection.execute` through the cursor's patched method, which the original skips."""
    if database_overlay() is None and id(connection) not in _routes:
        return original(connection, *args)
    return getattr(Connection.cursor(connection), original.__name__)(*args)


def _run_statement(original: Original, cursor: sqlite3.Cursor, sql: Any, *args: Any) -> Any:
    overlay = database_overlay()
    own = cursor.connection
    if type(own) is _CounterpartConnection:
        own = _moved_cursors.get(cursor, own)
    elif overlay is None and id(own) not in _routes:
        return original(cursor, sql, *args)
    chosen = _choose(own, overlay)
    if chosen is not cursor.connection:
        row_factory = cursor.row_factory
        arraysize = cursor.arraysize
        sqlite3.Cursor.__init__(cursor, chosen)
        cursor.row_factory = row_factory
        cursor.arraysize = arraysize
        _moved_cursors[cursor] = own
    if overlay is None:
        return original(cursor, sql, *args)
    if isinstance(sql, str) and _MAY_NAME_A_FILE.search(sql):
        sql = _FILE_CLAUSE.sub(_with_located_file, sql)
    try:
        return original(cursor, sql, *args)
    except sqlite3.OperationalError as problem:
        route = _routes.get(id(own))
        if route and route.too_large and problem.sqlite_errorname == "SQLITE_READONLY":
            overlay.refuse_as_too_large(route.too_large)
        raise


def _with_located_file(found: re.Match[str]) -> str:
    head = found["head"] or found["vacuum"]
    file = found["file"] or found["into"]
    before = found.string[: found.start()]
    is_statement = head and re.sub(_QUOTED, "", before, flags=re.DOTALL).rstrip()[-1:] in ("", ";")
    if not is_statement:
        return found[0]
    if re.fullmatch(r'\s*([^\W\d]\w*|"[^"\']*")\s*', file):
        # ATTACH takes an identifier for a file's name.
        file = "'" + file.strip().strip('"') + "'"
    return f"{head} {_LOCATOR}({file}\n) "


def _call_routed(original: Original, connection: Connection, *args: Any, **kwargs: Any) -> Any:
    return original(_choose(connection, database_overlay()), *args, **kwargs)


def _back_up(original: Original, source: Connection, target: Any, **options: Any) -> Any:
    overlay = database_overlay()
    if isinstance(target, Connection):
        target = _choose(target, overlay)
    return original(_choose(source, overlay), target, **options)


def _set_up(original: Original, connection: Connection, *args: Any, **kwargs: Any) -> Any:
    result = original(connection, *args, **kwargs)
    if route := _routes.get(id(connection)):
        route.set_up.append(lambda counterpart: original(counterpart, *args, **kwargs))
        for counterpart in route.counterparts():
            original(counterpart, *args, **kwargs)
    return result
