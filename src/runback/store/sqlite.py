"""A store in a folder: one SQLite file, shared by any number of processes.

It uses a write-ahead log where that is safe, and a rollback journal elsewhere. The log needs shared
memory, which a network file system does not give. Before SQLite 3.51.3, a checkpoint of the log
that overlaps with another process's commit can lose data (sqlite.org/wal.html#walresetbug). SQLite
checkpoints as a commit ends, after it has given up its own write lock, so every write here holds a
file lock until that is over too.
"""

from __future__ import annotations

import atexit
import os
import sqlite3
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from runback.core.errors import Error
from runback.store.database import BEING_READ, Conflict, Damaged, Statement
from runback.store.filesystems import is_on_a_network
from runback.store.schema import stand_ins, upgrade
from runback.store.watermarks import Watermarks

try:
    import fcntl
except ImportError:
    fcntl = None  # type: ignore[assignment]

T = TypeVar("T")

FILE = "journal.db"
FILES = tuple(FILE + ending for ending in ("", "-wal", "-shm", "-journal", "-ends"))
"""All the files that a process writes in an existing store."""
_FIRST_WITHOUT_CHECKPOINT_RACE = (3, 51, 3)
_BUSY_SECONDS = 120
_READERS_SECONDS = 10
_OLDEST_SUPPORTED = (3, 25)
"""The first version with window functions."""
_WRITES_BEFORE_PREALLOCATING = 32
_LOG_BYTES, _CACHE_BYTES = 4_000_000, 2_000_000
"""SQLite's defaults: the size at which its log restarts, and the size of its page cache."""

_sleep = time.sleep
"""The original function, taken before a run patches it."""


class StoreConnection(sqlite3.Connection):
    """Keeps the original methods, taken before a run patches the base class to follow the
    agent's statements."""

    execute = sqlite3.Connection.execute
    create_function = sqlite3.Connection.create_function

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.create_function("decompress", 1, lambda data: zlib.decompress(data).decode())


class SQLite:
    types: Mapping[str, str] = {
        "engine": "sqlite",
        "serial": "INTEGER PRIMARY KEY",
        "position": "INTEGER PRIMARY KEY",
        "bytes": "BLOB",
        "clustered": "WITHOUT ROWID",
        "now": "CAST((julianday('now') - 2440587.5) * 86400000000 AS INTEGER)",
    }

    def __init__(self, folder: Path) -> None:
        self.place = str(folder)
        self._file = folder / FILE
        self._path = str(self._file)
        self._log = folder / f"{FILE}-wal"
        self._lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None
        self._inode = 0
        self._writes = 0
        self._journal = folder / f"{FILE}-journal"
        self._unfinished = folder / f"{FILE}-new"
        """Exists while the database is being made, which is the only time that it is empty."""
        self.watermarks = Watermarks(folder / f"{FILE}-ends", self._lock)
        self._has_log = False
        self._holds_file_lock = False
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self._close_for_fork,
                after_in_parent=lambda: self._lock.release(),
                after_in_child=self._renew_lock,
            )
        atexit.register(self.close)

    def read(self, sql: str, parameters: Sequence[Any] = ()) -> list[tuple[Any, ...]]:
        with self._lock:
            try:
                if not self._refresh():
                    return []
                if self._connection is None and not self._is_writable():
                    with closing(self._connect_read_only()) as connection:
                        return connection.execute(sql, parameters).fetchall()
                connection = self._connection or self._connect()
                return connection.execute(sql, parameters).fetchall()
            except (sqlite3.Error, OSError) as problem:
                raise self._explain(problem, "read") from None

    def write(self, statements: Sequence[Statement]) -> None:
        with self._lock:
            try:
                connection = self._connection or self._connect()
                self._writes += 1
                if self._writes == _WRITES_BEFORE_PREALLOCATING:
                    self._under_file_lock(self._preallocate_log, connection)
                if len(statements) == 1:
                    self._under_file_lock(connection.execute, *statements[0])
                else:
                    self._under_file_lock(_execute_all, connection, statements)
            except sqlite3.IntegrityError as problem:
                raise Conflict from problem
            except (sqlite3.Error, OSError) as problem:
                raise self._explain(problem, "written") from None

    def compact(self, *, is_erasure: bool) -> str | None:
        # The full-text index keeps the words of a deleted row until its segments are merged.
        self.write([("INSERT INTO word_index (word_index) VALUES ('optimize')", ())])
        # A deleted row lingers in free pages, in the slack of used ones, and in the log.
        self.write([("VACUUM", ())])
        self.read(f"PRAGMA busy_timeout = {_READERS_SECONDS * 1000}")
        try:
            with self._lock:
                rows = self._under_file_lock(self.read, "PRAGMA wal_checkpoint(TRUNCATE)")
                is_blocked = rows[0][0]
                return BEING_READ if is_blocked else None
        finally:
            self.read(f"PRAGMA busy_timeout = {_BUSY_SECONDS * 1000}")

    def size(self) -> int:
        return sum(file.stat().st_size for file in (self._file, self._log) if file.exists())

    def faults(self) -> list[str]:
        return [fault for (fault,) in self.read("PRAGMA integrity_check(10)") if fault != "ok"]

    def _under_file_lock(self, work: Callable[..., T], *arguments: Any) -> T:
        """Keeps other processes from writing and from checkpointing while `work` runs. The caller
        holds the thread lock."""
        file = self.watermarks.descriptor
        if fcntl is None or file is None or not self._has_log or self._holds_file_lock:
            return work(*arguments)
        try:
            self._holds_file_lock = True
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._wait_for_file_lock(file)
            return work(*arguments)
        finally:
            self._holds_file_lock = False
            if self.watermarks.descriptor == file:
                fcntl.flock(file, fcntl.LOCK_UN)

    def _wait_for_file_lock(self, file: int) -> None:
        """Polls, because a blocking lock would wait for ever behind a suspended process."""
        waited = 0.0
        pause = 0.0005
        while waited < _BUSY_SECONDS:
            _sleep(pause)
            with suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            waited += pause
            pause = min(2 * pause, 0.02)
        raise Error(
            f"The store at {self.place} cannot be written: database is locked.",
            "Stop the process that keeps it locked, or choose another store with `store=`.",
        ) from None

    def _preallocate_log(self, connection: sqlite3.Connection) -> None:
        """Grows the log to its full size, because syncing a file that has grown takes twice as long
        as syncing one that was overwritten. A transaction that is rolled back changes only the
        log's size."""
        with suppress(sqlite3.Error, OSError):
            room = _LOG_BYTES - self._log.stat().st_size
            if room > 0:
                with _transaction(connection, "ROLLBACK"):
                    connection.execute("CREATE TABLE room (zeros BLOB)")
                    connection.execute(f"INSERT INTO room VALUES (zeroblob({room + _CACHE_BYTES}))")

    def _refresh(self) -> bool:
        """Returns whether the database file exists, and disconnects if it was deleted or
        replaced."""
        try:
            inode = os.stat(self._path).st_ino
        except (FileNotFoundError, NotADirectoryError):
            inode = None
        if inode != self._inode:
            self.close()
        if inode is None and self._file.parent.is_file():
            raise Error(f"The store {self.place} is a file.", "Give `store=` the path of a folder.")
        return inode is not None

    def close(self) -> None:
        with self._lock:
            if self._connection:
                self._connection.close()
            self._connection = None
            self.watermarks.close()

    def _close_for_fork(self) -> None:
        """Disconnects before `fork()`. A child inherits SQLite's record of its file locks, but not
        the locks. Even a new connection in the child would hold none, and would lose its commits
        once the parent has exited."""
        self._lock.acquire()
        self.close()

    def _renew_lock(self) -> None:
        self._lock = self.watermarks.lock = threading.RLock()

    def _is_writable(self) -> bool:
        return os.access(self._file, os.W_OK) and os.access(self._file.parent, os.W_OK)

    def _connect_read_only(self) -> sqlite3.Connection:
        self._require_content()
        # Without a log to read, SQLite would want to create one.
        mode = "mode=ro" if self._log.exists() or self._journal.exists() else "immutable=1"
        connection = sqlite3.connect(
            f"{self._file.as_uri()}?{mode}", uri=True, factory=StoreConnection
        )
        version = self._version(connection)
        statements = upgrade(self.place, version, self.types)
        if statements and version != 1:
            raise Error(
                f"The store at {self.place} is read-only and needs an upgrade.",
                "Copy it to a place where it can be written.",
            )
        if statements:
            connection.execute("PRAGMA temp_store = MEMORY")
            for sql in stand_ins(statements):
                connection.execute(sql)
        return connection

    def _connect(self) -> sqlite3.Connection:
        if sqlite3.sqlite_version_info < _OLDEST_SUPPORTED:
            raise Error(
                f"SQLite 3.25 or newer is needed, and this Python has {sqlite3.sqlite_version}.",
                "Use another Python, or a store in PostgreSQL.",
            )
        self._create_files()
        self._require_content()
        connection = sqlite3.connect(
            self._file,
            timeout=_BUSY_SECONDS,
            isolation_level=None,
            check_same_thread=False,
            factory=StoreConnection,
        )
        try:
            connection.execute("PRAGMA synchronous = FULL")
            # On macOS a plain fsync leaves the data in the drive's cache.
            connection.execute("PRAGMA fullfsync = ON")
            version = self._version(connection)
            is_outdated = bool(upgrade(self.place, version, self.types))
            self._choose_journal(connection, is_new=version == 0)
            self.watermarks.open(self._file.stat().st_mode & 0o666)
            if is_outdated:
                self._under_file_lock(self._upgrade, connection)
        except BaseException:
            connection.close()
            self.watermarks.close()
            raise
        if self._unfinished.exists():
            with suppress(OSError):
                self._unfinished.unlink()
        self._inode = self._file.stat().st_ino
        self._writes = 0
        self._connection = connection
        return connection

    def _upgrade(self, connection: sqlite3.Connection) -> None:
        with _transaction(connection):
            for sql in upgrade(self.place, self._version(connection), self.types):
                connection.execute(sql)

    def _create_files(self) -> None:
        folder = self._file.parent
        if not folder.is_dir():
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            (folder / ".gitignore").write_text("*\n")
        elif not self._file.exists() and not (folder / ".gitignore").exists():
            (folder / ".gitignore").write_text(f"/{FILE}*\n/.gitignore\n")
        if not self._file.exists():
            self._unfinished.touch()
            with suppress(FileNotFoundError):
                os.truncate(self.watermarks.file, 0)
            with suppress(FileExistsError):
                os.close(os.open(self._file, os.O_CREAT | os.O_EXCL, 0o600))

    def _require_content(self) -> None:
        """Refuses an empty file, which SQLite would take for a new database, deleting its log."""
        if self._file.stat().st_size or self._unfinished.exists():
            return
        # Another process may have finished making it just now.
        if not self._file.stat().st_size:
            raise Damaged(self.place, f"{FILE} is empty")

    def _choose_journal(self, connection: sqlite3.Connection, *, is_new: bool) -> None:
        """Chooses between the write-ahead log and a rollback journal. A store that has given up its
        log never gets it back, since other machines may be using the store."""
        has_race = fcntl is None and sqlite3.sqlite_version_info < _FIRST_WITHOUT_CHECKPOINT_RACE
        mode = connection.execute("PRAGMA journal_mode").fetchone()[0]
        if has_race or is_on_a_network(self._file.parent):
            mode = ""
        elif is_new:
            mode = _set_journal_mode(connection, "WAL")
        self._has_log = mode == "wal"
        if not self._has_log:
            # A fenced process can write to the journal, but can neither create nor delete it.
            _set_journal_mode(connection, "TRUNCATE")
            if not self._journal.exists():
                self._journal.touch(self._file.stat().st_mode & 0o666)

    def _version(self, connection: sqlite3.Connection) -> int:
        tables = {name for (name,) in connection.execute("SELECT name FROM sqlite_master")}
        if not tables:
            return 0
        row = None
        if "format" in tables:
            row = connection.execute("SELECT version FROM format").fetchone()
        if not row or type(row[0]) is not int:
            raise Damaged(self.place, f"{FILE} does not say which format it has")
        return row[0]

    def _explain(self, problem: Exception, verb: str) -> Error:
        code = getattr(problem, "sqlite_errorname", "")
        is_damage = not code or code.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR"))
        if isinstance(problem, sqlite3.Error) and is_damage:
            return Damaged(self.place, str(problem))
        cause = getattr(problem, "strerror", None) or str(problem)
        if code.startswith(("SQLITE_FULL", "SQLITE_IOERR")):
            hint = "Free some space on its disk"
        elif code.startswith("SQLITE_BUSY"):
            hint = "Stop the process that keeps it locked"
        else:
            cause = f"it is read-only or inaccessible ({cause})"
            hint = "Check its permissions"
        return Error(
            f"The store at {self.place} cannot be {verb}: {cause}.",
            f"{hint}, or choose another store with `store=`.",
        )


def _set_journal_mode(connection: sqlite3.Connection, mode: str) -> str:
    """Returns the mode that is in force. SQLite's busy timeout does not cover this statement."""
    deadline = time.monotonic() + _BUSY_SECONDS
    while True:
        try:
            return str(connection.execute(f"PRAGMA journal_mode = {mode}").fetchone()[0])
        except sqlite3.OperationalError as problem:
            if "BUSY" not in problem.sqlite_errorname or time.monotonic() > deadline:
                raise
            _sleep(0.01)


def _execute_all(connection: sqlite3.Connection, statements: Sequence[Statement]) -> None:
    with _transaction(connection):
        for statement in statements:
            connection.execute(*statement)


@contextmanager
def _transaction(connection: sqlite3.Connection, end: str = "COMMIT") -> Iterator[None]:
    try:
        connection.execute("BEGIN IMMEDIATE")
        yield
        connection.execute(end)
    finally:
        if connection.in_transaction:
            connection.execute("ROLLBACK")
