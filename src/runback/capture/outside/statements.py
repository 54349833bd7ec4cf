"""Passes each SQLite statement of a run to its `DatabaseAccesses`, and to `step_writes`.

The methods of the C types themselves are replaced, which covers connections from before the run.
"""

from __future__ import annotations

import sqlite3
import sys
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

from runback.capture.outside import connections, step_writes
from runback.capture.outside.connections import RowObserver, SqlCall
from runback.capture.outside.databases import DatabaseAccesses
from runback.capture.outside.tracked_run import tracked_runs
from runback.capture.outside.transactions import outliving
from runback.runtime.base import patching
from runback.runtime.base.context import entered
from runback.runtime.state.process_runs import originating_task
from runback.runtime.state.task import TaskContext, current_task

Original = Callable[..., Any]

_WRAPPERS = ("runback.capture.", "runback.runtime.base.patching")


def install() -> None:
    for name in ("execute", "executemany", "executescript"):
        patching.patch_builtin_type(sqlite3.Cursor, name, partial(_execute, name))
        patching.patch_builtin_type(
            sqlite3.Connection, name, partial(_execute_on_a_new_cursor, name)
        )
    for name in ("lastrowid", "rowcount"):
        patching.patch_builtin_type(sqlite3.Cursor, name, partial(_attribute, name))
    patching.patch_builtin_type(sqlite3.Connection, "commit", _commit)
    patching.patch_builtin_type(sqlite3.Connection, "__exit__", _exit)
    for name in ("rollback", "close"):
        patching.patch_builtin_type(sqlite3.Connection, name, _roll_back)
    for name in ("create_function", "create_aggregate", "create_window_function"):
        patching.patch_builtin_type(sqlite3.Connection, name, _create_function)
    patching.when_imported("aiosqlite.core", _hook_aiosqlite)


def _tracker(
    connection: Any = None, text: Any = None
) -> tuple[TaskContext, DatabaseAccesses] | None:
    """Returns the current task and its run's databases, or None if the call needs no tracking."""
    task = current_task()
    tracked = tracked_runs.get(task.run) if task else None
    if task is None or tracked is None or sys.is_finalizing():
        return None
    if isinstance(text, str) and tracked.databases.is_idle(task, connection, text):
        return None
    return None if _is_the_stores() else (task, tracked.databases)


def _is_the_stores() -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame and f"{frame.f_globals.get('__name__')}".startswith(_WRAPPERS):
        frame = frame.f_back
    return frame is not None and f"{frame.f_globals.get('__name__')}".startswith("runback.store.")


def _show_to_steps(connection: sqlite3.Connection, text: Any) -> None:
    task = current_task()
    if not (task and isinstance(text, str) and step_writes.is_watching(task, text)):
        return
    if not _is_the_stores() and (path := connections.path_of(connection)):
        step_writes.note_statement(task, path, text)


def _execute(name: str, original: Original, cursor: sqlite3.Cursor, text: Any, *args: Any) -> Any:
    if connections.skipped_outcomes:
        connections.skipped_outcomes.pop(cursor, None)
    if type(cursor.row_factory) is RowObserver:
        cursor.row_factory = cursor.row_factory.factory
    _show_to_steps(cursor.connection, text)
    tracker = _tracker(cursor.connection, None if name == "executescript" else text)
    if tracker is None or not isinstance(text, str):
        return original(cursor, text, *args)
    task, watched = tracker
    run = partial(original, cursor, text, *args)
    is_many = name == "executemany"
    is_script = name == "executescript"
    watched.execute(SqlCall(task, cursor, text, args[0] if args else (), run, is_many, is_script))
    return cursor


def _execute_on_a_new_cursor(
    name: str, original: Original, connection: sqlite3.Connection, *args: Any
) -> Any:
    text = args[0] if args and name != "executescript" else None
    if _tracker(connection, text) is None:
        _show_to_steps(connection, args[0] if args else None)
        return original(connection, *args)
    return getattr(sqlite3.Connection.cursor(connection), name)(*args)


def _attribute(name: str, original: Original, cursor: sqlite3.Cursor) -> Any:
    if connections.skipped_outcomes and name in connections.skipped_outcomes.get(cursor, ()):
        return connections.skipped_outcomes[cursor][name]
    return original(cursor)


def _commit(original: Original, connection: sqlite3.Connection, *args: Any) -> Any:
    outliving.discard(id(connection))
    tracker = _tracker()
    if tracker is None:
        return original(connection, *args)
    task, watched = tracker
    return watched.commit(task, connection, partial(original, connection, *args))


def _exit(original: Original, connection: sqlite3.Connection, error: Any, *args: Any) -> Any:
    if error is None:
        return _commit(original, connection, error, *args)
    return _roll_back(original, connection, error, *args)


def _roll_back(original: Original, connection: sqlite3.Connection, *args: Any) -> Any:
    result = original(connection, *args)
    outliving.discard(id(connection))
    if tracker := _tracker():
        task, watched = tracker
        watched.note_rollback(task, connection)
    return result


def _create_function(original: Original, connection: Any, *args: Any, **kwargs: Any) -> Any:
    name = args[0] if args else kwargs.get("name")
    connections.unrepeatable_functions.add(f"{name}".lower())
    return original(connection, *args, **kwargs)


def _hook_aiosqlite(aiosqlite: Any) -> None:
    """Carries the caller's task over to aiosqlite's thread, which all callers share."""

    def execute(
        original: Original, connection: Any, function: Original, /, *args: Any, **kwargs: Any
    ) -> Any:
        return original(connection, entered(originating_task())(partial(function, *args, **kwargs)))

    patching.patch(aiosqlite.Connection, "_execute", execute)
