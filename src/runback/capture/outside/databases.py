"""SQLite statements outside any step: noted while recording, and left out of a resume.

A resume uses the real database from the start. So the connection that a live tool gets later is the
real one, and nothing has to be switched. Each write that the run has made already is skipped
instead, and the agent is told what it was told then. The replay inside a rollback skips them too,
in its private copy.

A write counts as made once its transaction is committed. One that the kill rolled back runs again.

Of a query's rows only a hash is kept, or the row itself if there is just one, of numbers. That is
enough to give the first result again for a count, and for a table that has only grown.
"""

from __future__ import annotations

import sqlite3
from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from runback.capture.outside import sql
from runback.capture.outside.connections import (
    MAX_ROWS,
    RowObserver,
    SqlCall,
    commits_at_once,
    original_execute,
    outcome_of,
    path_of,
    peek,
    short_hash,
    skipped_outcomes,
    writes_only_temporary_tables,
)
from runback.capture.outside.sql import StatementKind
from runback.capture.outside.tracker import AccessTracker, CodeRegion, Role, region_of
from runback.capture.outside.transactions import Transactions
from runback.core.log.accesses import Access
from runback.core.replay.modes.replay import ReplayMode
from runback.runtime.base import call_sites
from runback.runtime.base.context import unrecorded
from runback.runtime.extensions.resume.repeated_work import database_stamp, stamp_before_commit
from runback.runtime.state.task import TaskContext

if TYPE_CHECKING:
    from runback.capture.guard.overlay import Overlay

_SKIPPED = ""
"""An empty statement, which leaves a cursor with no rows."""


class DatabaseAccesses:
    """Notes, skips or compares one run's SQLite statements, as the run's role requires."""

    def __init__(
        self, tracker: AccessTracker, overlay: Overlay | None, transactions: Transactions
    ) -> None:
        self._tracker = tracker
        self._overlay = overlay
        self._transactions = transactions
        self._uncommitted: dict[int, list[int]] = defaultdict(list)
        """For each connection, the notes of the writes in its open transaction."""
        self._has_temporary_tables = False
        self._used: set[str] = set()
        self._unchanged: set[str] = set()
        """The databases that are still as the recording found them."""
        self._vanished: set[str] = set()
        """The databases that were gone when the resume reached them, and are built again."""
        self._schema_reads: dict[str, int] = {}
        self._first_stamps = {a.path: a.stamp for a in reversed(tracker.recorded("database"))}
        self._rows: dict[int, list[Access]] = defaultdict(list)
        for row in tracker.recorded("row"):
            self._rows[row.size].append(row)

    def is_idle(self, task: TaskContext, connection: sqlite3.Connection, text: str) -> bool:
        """Whether a single statement needs no tracking: a live step reads, or continues to
        write."""
        if not (self._tracker.takes_notes and region_of(task) is CodeRegion.LIVE_STEP):
            return False
        kind = sql.kind_of(text)
        if kind is StatementKind.WRITE:
            return self._transactions.is_pending(task, connection)
        return kind is StatementKind.QUERY

    def execute(self, statement: SqlCall) -> None:
        task = statement.task
        connection = statement.cursor.connection
        region = region_of(task)
        kind = statement.kind
        if statement.is_script and connection.in_transaction:
            self.commit(task, connection, partial(sqlite3.Connection.commit, connection))
        if kind in (StatementKind.COMMIT, StatementKind.ROLLBACK):
            self._end_transaction(statement)
        elif kind is StatementKind.OTHER or (
            region is CodeRegion.LIVE_STEP and self._tracker.takes_notes
        ):
            self._has_temporary_tables |= "temp" in statement.text.lower()
            statement.run()
            if kind in (StatementKind.WRITE, StatementKind.IDEMPOTENT):
                self._note_in_step(statement)
        elif path := path_of(connection):
            path = self._overlay.original_of(path) if self._overlay else path
            self._use(task, path)
            if kind is StatementKind.SCHEMA:
                self._schema_reads[path] = self._tracker.run.mode.met
                statement.run()
            elif kind is StatementKind.QUERY:
                self._query(statement, path)
            else:
                self._write(statement, path)
        else:
            statement.run()

    def _note_in_step(self, statement: SqlCall) -> None:
        connection = statement.cursor.connection
        is_harmless = statement.kind is StatementKind.IDEMPOTENT and not connection.in_transaction
        if not is_harmless and (path := path_of(connection)):
            task = statement.task
            is_script = statement.is_script
            self._transactions.note_write(task, connection, path, is_script=is_script)

    def commit(
        self, task: TaskContext, connection: sqlite3.Connection, run: Callable[[], Any]
    ) -> Any:
        if not connection.in_transaction:
            self.forget(connection)
        if not (self._uncommitted.get(id(connection)) or self._transactions.notes_of(connection)):
            result = run()
            if not connection.in_transaction:
                self._transactions.end(connection)
            return result
        if self._tracker.run.mode.diagnostics.stopped and self._tracker.is_behind(task):
            # A resume that cannot catch up changes nothing, not even on its way out.
            return sqlite3.Connection.rollback(connection)
        return self._committing(task, connection, run)

    def forget(self, connection: sqlite3.Connection) -> None:
        """Forgets the writes of a transaction that has been rolled back."""
        self._uncommitted.pop(id(connection), None)
        self._transactions.end(connection)

    def note_rollback(self, task: TaskContext, connection: sqlite3.Connection) -> None:
        self._transactions.roll_back(task, connection)
        self.forget(connection)

    def _committing(
        self, task: TaskContext, connection: sqlite3.Connection, run: Callable[[], Any]
    ) -> Any:
        """Commits between two notes, so that a resume can tell whether the commit happened."""
        tracker = self._tracker
        path = path_of(connection)
        with unrecorded():
            stamp = stamp_before_commit(path)
        intent = tracker.note(task, "commit", path, stamp=stamp, line=call_sites.location())
        tracker.sync(task, path)
        try:
            result = run()
        except sqlite3.Error:
            tracker.void(task, [intent])
            raise
        if not connection.in_transaction:
            notes = self._uncommitted.pop(id(connection), []) + self._transactions.end(connection)
            tracker.note(task, "committed", value=notes)
        tracker.void(task, [intent])
        tracker.sync(task, path)
        return result

    def _end_transaction(self, statement: SqlCall) -> None:
        connection = statement.cursor.connection
        if self._tracker.leaves_out and not connection.in_transaction:
            # The write that would have begun the transaction was skipped.
            original_execute(statement.cursor, _SKIPPED)
        elif statement.kind is StatementKind.COMMIT:
            self.commit(statement.task, connection, statement.run)
        else:
            statement.run()
            self.note_rollback(statement.task, connection)

    def _use(self, task: TaskContext, path: str) -> None:
        if path in self._used:
            return
        self._used.add(path)
        with unrecorded():
            stamp = database_stamp(path)
        if self._first_stamps.get(path) == stamp:
            self._unchanged.add(path)
        if path in self._first_stamps:
            is_empty = stamp.split()[1:2] in ([], ["0"]) and len(stamp.split()) <= 3
            if is_empty and self._tracker.role is Role.RESUME:
                self._vanished.add(path)
        elif self._tracker.takes_notes:
            self._tracker.note(task, "database", path, stamp=stamp)

    def _write(self, statement: SqlCall, path: str) -> None:
        """Runs a statement that writes, or skips it if the run has already made that write."""
        tracker = self._tracker
        task = statement.task
        if tracker.role is Role.REPLAY:
            self._write_in_replay(statement, path)
            return
        is_lost_in_a_step = self._transactions.redo(task, statement.cursor.connection, path)
        if is_lost_in_a_step or (
            statement.kind is StatementKind.IDEMPOTENT and tracker.takes_notes
        ):
            statement.run()
            return
        if self._has_temporary_tables and writes_only_temporary_tables(statement):
            statement.run()
            return
        earlier = None
        if tracker.claims and region_of(task) is CodeRegion.OUTSIDE:
            earlier = tracker.claim("statement", path, statement.key, statement.digest)
            earlier = earlier or tracker.claims.unnoted(path)
        if earlier is None:
            is_due = not tracker.is_behind(task)
        else:
            assert tracker.earlier
            is_lost = tracker.earlier.is_lost(earlier) or path in self._vanished
            is_due = is_lost and tracker.role is Role.RESUME
        if not is_due:
            self._skip(statement, earlier)
            return
        if earlier and earlier.verb == "statement":
            tracker.void(task, [earlier.id])
        if not statement.cursor.connection.in_transaction:
            self.forget(statement.cursor.connection)
        run = partial(self._run_and_note, statement, path)
        if commits_at_once(statement):
            self._committing(task, statement.cursor.connection, run)
        else:
            run()

    def _run_and_note(self, statement: SqlCall, path: str) -> None:
        tracker = self._tracker
        task = statement.task
        cursor = statement.cursor
        has_room = tracker.has_room(task, "statement")
        try:
            statement.run()
        except sqlite3.IntegrityError as error:
            # The agent may rely on it: to tell that it has seen a message before, say.
            if has_room:
                failure = self._note(statement, path, {"error": str(error)})
                tracker.note(task, "committed", value=[failure])
            raise
        uncommitted = self._uncommitted[id(cursor.connection)]
        if has_room:
            uncommitted.append(self._note_outcome(statement, path))
        elif tracker.is_first(task, f"unnoted {path}"):
            uncommitted.append(tracker.note(task, "unnoted", path, line=call_sites.location()))

    def _note(self, statement: SqlCall, path: str, outcome: dict[str, Any]) -> int:
        fields = {"key": statement.key, "digest": statement.digest, "value": outcome}
        return self._tracker.note(statement.task, "statement", path, **fields)

    def _note_outcome(self, statement: SqlCall, path: str) -> int:
        cursor = statement.cursor
        noted = self._note(statement, path, outcome_of(cursor))
        if cursor.description and self._tracker.keeps_content:
            note_row = partial(self._note_row, statement.task, noted)
            cursor.row_factory = RowObserver(cursor.row_factory, note_row)
        return noted

    def _note_row(
        self, task: TaskContext, statement: int, cursor: sqlite3.Cursor, row: Any
    ) -> None:
        if self._tracker.has_room(task, "row"):
            columns = [column[0] for column in cursor.description]
            self._tracker.note(task, "row", size=statement, value=[columns, list(row)])

    def _skip(self, statement: SqlCall, earlier: Access | None) -> None:
        cursor = statement.cursor
        if statement.is_many:
            deque(statement.parameters, maxlen=0)
        outcome = earlier.value if earlier and earlier.value else {}
        if "error" in outcome:
            raise sqlite3.IntegrityError(outcome["error"])
        self._restore_outcome(cursor, earlier)

    def _restore_outcome(self, cursor: sqlite3.Cursor, earlier: Access | None) -> None:
        """Gives the cursor the rows, row id and count that the write had the first time."""
        outcome = earlier.value if earlier and earlier.value else {}
        rows = self._rows.get(earlier.id) if earlier else None
        if rows:
            original_execute(
                cursor, *sql.returning(rows[0].value[0], [row.value[1] for row in rows])
            )
        else:
            original_execute(cursor, _SKIPPED)
        skipped_outcomes[cursor] = {"rowcount": 1, **outcome}

    def _write_in_replay(self, statement: SqlCall, path: str) -> None:
        """Writes to the private copy, where the write may clash with what the recorded run
        wrote."""
        tracker = self._tracker
        task = statement.task
        cursor = statement.cursor
        if region_of(task) is not CodeRegion.OUTSIDE:
            statement.run()
            return
        earlier = tracker.claim("statement", path, statement.key)
        try:
            statement.run()
        except sqlite3.DatabaseError:
            if earlier and "error" not in earlier.value:
                self._report_if_changed(path)
            raise
        if earlier and self._can_restore_outcome(statement, earlier):
            if cursor.description:
                # The statement is not over until its rows have been fetched.
                cursor.fetchall()
            self._restore_outcome(cursor, earlier)
        elif earlier and (cursor.description or earlier.value != outcome_of(cursor)):
            self._report_if_changed(path)
        if tracker.run.recorder.is_writing and tracker.has_room(task, "statement"):
            # A fork's own replay has to be told the same.
            self._note_outcome(statement, path)

    def _can_restore_outcome(self, statement: SqlCall, earlier: Access) -> bool:
        """Whether the write's outcome can differ only because the database has grown since.

        A recorded row id that the current table has not reached would name no row.
        """
        cursor = statement.cursor
        recorded = earlier.value
        if "error" in recorded or statement.digest != earlier.digest:
            return False
        if cursor.description and not self._tracker.keeps_content:
            return False
        has_shrunk = 0 < (cursor.lastrowid or 0) < (recorded["lastrowid"] or 0)
        mode = self._tracker.run.mode
        is_on_course = isinstance(mode, ReplayMode) and mode.is_on_course
        return is_on_course and not has_shrunk and earlier.path not in self._unchanged

    def _query(self, statement: SqlCall, path: str) -> None:
        tracker = self._tracker
        task = statement.task
        if region_of(task) is not CodeRegion.OUTSIDE:
            statement.run()
            return
        earlier = tracker.claim("query", path, statement.key)
        is_new = earlier is None and tracker.takes_notes and not tracker.is_behind(task)
        is_wanted = earlier is not None or (is_new and tracker.has_room(task, "query"))
        rows = peek(statement) if is_wanted else None
        is_as_before = earlier and rows is not None and short_hash(rows) == earlier.digest
        if is_new and rows is not None and len(rows) <= MAX_ROWS:
            self._note_query(statement, path, rows)
        elif tracker.role is Role.REPLAY and not is_as_before:
            self._report_if_changed(path)
        elif (
            earlier
            and not is_as_before
            and self._return_recorded_rows(statement, earlier, rows or [])
        ):
            return
        statement.run()

    def _note_query(self, statement: SqlCall, path: str, rows: list[Any]) -> None:
        is_figure = len(rows) == 1 and all(type(v) in (int, float, type(None)) for v in rows[0])
        value = list(rows[0]) if is_figure and self._tracker.keeps_content else None
        fields = {
            "key": statement.key,
            "size": len(rows),
            "digest": short_hash(rows),
            "value": value,
        }
        self._tracker.note(statement.task, "query", path, **fields)

    def _return_recorded_rows(
        self, statement: SqlCall, earlier: Access, current: list[Any]
    ) -> bool:
        """Gives the cursor the rows that the query had when recorded. Returns whether it could."""
        cursor = statement.cursor
        path = earlier.path
        if earlier.value is not None:
            statement.run()
            columns = [column[0] for column in cursor.description]
            original_execute(cursor, *sql.returning(columns, [earlier.value]))
            return True
        if self._schema_reads.get(path) == self._tracker.run.mode.met:
            # Code that looks at the schema is setting the database up, and has to find it done.
            return False
        if short_hash(current[: earlier.size]) == earlier.digest:
            original_execute(
                cursor, sql.first_rows(statement.text, earlier.size), statement.parameters
            )
            return True
        self._tracker.report_change(path)
        return False

    def _report_if_changed(self, path: str) -> None:
        with unrecorded():
            stamp = database_stamp(path)
        if self._first_stamps.get(path, stamp) != stamp or path in self._tracker.written_unnoted:
            self._tracker.report_change(path)
