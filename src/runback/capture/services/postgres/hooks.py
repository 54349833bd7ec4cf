"""Hooks psycopg 3, so that each statement outside a tool is a step.

psycopg writes each operation once, as a generator, which a connection's `wait` runs for both the
sync and the async client. For an operation that is recorded, `wait` is replaced by `_take_steps`,
and the generator yields each `Statement` and is sent its results. So psycopg's own code still
begins transactions, names savepoints, loads rows and raises errors.

Any other operation runs on the real connection, where the guard notes or refuses it.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Generator, Iterable
from functools import partial
from types import SimpleNamespace
from typing import Any

import psycopg
from psycopg import _py_transformer
from psycopg._connection_base import BaseConnection
from psycopg._cursor_base import BaseCursor

from runback.capture.guard.network import is_the_stores
from runback.capture.guard.step_context import note_or_refuse
from runback.capture.services.calls import finish, resolved, task_for_service
from runback.capture.services.postgres.calls import ConnectCall, StatementCall
from runback.capture.services.postgres.offline import (
    OfflinePGconn,
    offline_connection,
    use_python_adapters,
)
from runback.capture.services.postgres.session import Session, Work
from runback.capture.services.postgres.sql import Role, meaning_of
from runback.capture.services.postgres.statements import (
    Query,
    Statement,
    StoredResult,
    shown_parameters,
)
from runback.core.outcome import Outcome
from runback.runtime.base.concurrency import ASYNC, SYNC, Concurrency
from runback.runtime.base.context import unrecorded
from runback.runtime.base.patching import patch, replace
from runback.runtime.state.extension_points import StepObserver
from runback.runtime.state.run import RunContext, RunLocal
from runback.runtime.state.step import StepState
from runback.runtime.state.task import TaskContext

_OPTIONS = ("autocommit", "prepare_threshold", "context", "row_factory", "cursor_factory")
_CONTROL = {
    "BaseConnection._commit_gen": Role.COMMIT,
    "BaseConnection._rollback_gen": Role.ROLLBACK,
    "BaseTransaction._enter_gen": Role.BEGIN,
    "BaseTransaction._exit_gen": Role.COMMIT,
    "BaseConnection._set_autocommit_gen": Role.READ,
    "BaseConnection._set_isolation_level_gen": Role.READ,
    "BaseConnection._set_read_only_gen": Role.READ,
    "BaseConnection._set_deferrable_gen": Role.READ,
}
_RECORDED = (*_CONTROL, "_execute", "_execute_many")
_LOCAL_SETTINGS = ([b"LOCAL"], [b"TRANSACTION"], [b"CONSTRAINTS"])
_UNRECORDED_USE = "a connection to PostgreSQL at "

_waits: dict[Concurrency, Callable[..., Any]] = {}


def install() -> None:
    patch(BaseConnection, "_exec_command", _command)
    patch(BaseConnection, "_deallocate", _deallocate)
    patch(BaseConnection, "_should_cancel", _should_cancel)
    patch(BaseCursor, "_execute_gen", _execute)
    patch(BaseCursor, "_start_query", _start_query)
    patch(BaseCursor, "_select_current_result", _select_result)
    patch(psycopg.Cursor, "executemany", _executemany)
    patch(psycopg.AsyncCursor, "executemany", _executemany_async)
    for cls, io in ((psycopg.Connection, SYNC), (psycopg.AsyncConnection, ASYNC)):
        _waits[io] = cls.wait
        patch(cls, "wait", partial(_wait, io))
        _hook_connect(cls, io)
    replace(psycopg, "connect", psycopg.Connection.connect)


def _session_of(connection: Any) -> Session | None:
    session: Session | None = vars(connection).get("_runback_session")
    return session


def _task_for(connection: Any) -> TaskContext | None:
    """A connection has steps only in the run that opened it, and only if that was a step."""
    session = _session_of(connection)
    if session is None or connection._pipeline:
        return None
    task = task_for_service()
    return task if task and task.run is session.run else None


# Opening a connection


def _hook_connect(base: Any, io: Concurrency) -> None:
    """`patch` would bind a class method to `base`, and a subclass has to get its own instances."""
    unbound = SimpleNamespace(connect=vars(base)["connect"].__func__)
    patch(unbound, "connect", partial(_connect, io))
    base.connect = classmethod(unbound.connect)


def _connect(
    io: Concurrency, connect: Callable[..., Any], cls: Any, /, conninfo: str = "", **kwargs: Any
) -> Any:
    real = partial(connect, cls, conninfo, **kwargs)
    task = task_for_service()
    if task is None or is_the_stores():
        return real()
    options = {name: kwargs.pop(name) for name in _OPTIONS if name in kwargs}
    given = psycopg.conninfo.conninfo_to_dict(conninfo, **kwargs)
    return finish(_open(task, io, cls, real, given, options), io)


async def _open(
    task: TaskContext,
    io: Concurrency,
    cls: Any,
    real: Callable[[], Any],
    given: dict[str, Any],
    options: dict[str, Any],
) -> Any:
    run = task.run
    host = given.get("host") or given.get("hostaddr") or "localhost"
    server = f"{host}:{given.get('port') or 5432}/{given.get('dbname') or ''}"
    session = Session(run, io, server, real, _waits[io])
    call = ConnectCall(session, given.get("user"))
    if _stands_for_an_unrecorded_connection(run, call):
        note_or_refuse(task, "network", f"{_UNRECORDED_USE}{server}")
    described = await call.run(task)

    recorded = call.known_facts.get("session", {})
    session.id = recorded.get("id", "")
    session.parameters = described["parameters"]
    if run.replayer is None:
        connection, session.real = session.real, None
    else:
        connection = offline_connection(cls, described, given, options)
        session.offline = offline = connection.pgconn
        offline.backend_pid = recorded.get("backend_pid", 0)
        offline.real = session.real.pgconn if session.real else None
        _ReplayedUses.of(run).connections.add(connection)
    connection._runback_session = session
    return connection


def _stands_for_an_unrecorded_connection(run: RunContext, call: ConnectCall) -> bool:
    """A pool may have given the recorded agent a connection that a tool had opened.

    A replay skips that tool, so the pool connects now. That is not a change in the agent.
    """
    if run.replayer is None or not run.mode.is_frozen:
        return False
    mode = run.replayer.mode
    with run.control.lock:
        if not any(gap.reason.startswith(_UNRECORDED_USE) for gap in mode.recording.gaps):
            return False
        return all(step.name != call.name for step in mode.matcher.unmatched())


class _ReplayedUses(StepObserver):
    """Tells each connection what a replayed tool did to its transaction."""

    def __init__(self) -> None:
        self.connections: weakref.WeakSet[Any] = weakref.WeakSet()

    @classmethod
    def of(cls, run: RunContext) -> _ReplayedUses:
        with run.control.lock:
            if run not in _observers:
                _observers[run] = cls()
                run.extensions.add_observer(_observers[run])
        return _observers[run]

    def after_replay(self, step: StepState) -> None:
        if step.recorded is None or step.call.kind == "service":
            return
        facts = step.recorded.facts
        for connection in list(self.connections):
            session: Session = connection._runback_session
            transaction = session.backlog.transaction
            if state := facts.get("transactions", {}).get(session.id):
                session.replay_use(connection, step.number, state)
            elif "settled" in facts and step.call.kind == "tool" and transaction.replayed_write:
                # The tool was cut off, so nothing says whether it committed.
                transaction.unrepeatable = step.number


_observers: RunLocal[_ReplayedUses] = RunLocal()


# Running an operation


def _wait(
    io: Concurrency, wait: Callable[..., Any], connection: Any, /, gen: Work, *args: Any, **kw: Any
) -> Any:
    session = _session_of(connection)
    real = partial(wait, connection, gen, *args, **kw)
    if session is None:
        return real()
    task = _task_for(connection)
    if task and _name_of(gen) in _RECORDED:
        return finish(_take_steps(task, session, connection, gen), io)
    return finish(_pass_through(session, connection, gen, real), io)


def _name_of(gen: Work) -> str:
    return getattr(gen, "__qualname__", "")


async def _take_steps(task: TaskContext, session: Session, connection: Any, gen: Work) -> Any:
    session.go_offline(connection)
    reply = Outcome()
    while True:
        session.is_stepping = True
        try:
            wanted = gen.throw(reply.error) if reply.error else gen.send(reply.value)
        except StopIteration as done:
            return done.value
        finally:
            session.is_stepping = False
        try:
            if isinstance(wanted, Statement):
                reply = Outcome(await StatementCall(session, connection, wanted).results(task))
            else:
                reply = Outcome(await _tidy_up(session, connection, wanted))
        except BaseException as error:
            reply = Outcome(error=error)


async def _tidy_up(session: Session, connection: Any, work: Callable[[Any], Work]) -> Any:
    """Does psycopg's own housekeeping, which the agent does not see."""
    real = session.real or connection
    with unrecorded():
        return await resolved(session.wait(real, work(real)))


async def _pass_through(
    session: Session, connection: Any, gen: Work, real: Callable[[], Any]
) -> Any:
    task = task_for_service()
    if task and session.offline and not connection.closed:
        note_or_refuse(task, "network", f"{_UNRECORDED_USE}{session.server.rpartition('/')[0]}")
        with unrecorded():
            await session.lend(connection)
    else:
        await session.lend(connection)
    name = _name_of(gen)
    if name == "_execute":
        # That generator knows its statement, and notes the use itself.
        return await resolved(real())
    try:
        return await resolved(real())
    finally:
        session.note_use(connection, _CONTROL.get(name, Role.WRITE), holds=False)


def _is_stepping(connection: Any) -> bool:
    session = _session_of(connection)
    return session is not None and session.is_stepping


def _command(
    original: Callable[..., Work], connection: Any, command: Any, *args: Any, **options: Any
) -> Work:
    if not _is_stepping(connection):
        return (yield from original(connection, command, *args, **options))
    connection._check_connection_ok()
    encoding = connection.pgconn._encoding
    [result] = yield Statement([Query(bytes(command))], encoding)
    if result.status == psycopg.pq.ExecStatus.FATAL_ERROR:
        raise psycopg.errors.error_from_result(result, encoding=encoding)
    return result


def _deallocate(original: Callable[..., Work], connection: Any, name: bytes | None) -> Work:
    if _is_stepping(connection):
        yield lambda real: original(real, name)
    else:
        yield from original(connection, name)


def _execute(
    original: Callable[..., Work], cursor: Any, query: Any, params: Any = None, **options: Any
) -> Work:
    connection = cursor._conn
    session = _session_of(connection)
    if session and session.is_stepping:
        yield from _run_queries(cursor, query, [params], binary=options.get("binary"))
        return
    try:
        yield from original(cursor, query, params, **options)
    finally:
        if session:
            sent = cursor._query.query if cursor._query else b""
            meaning = meaning_of(sent.decode("latin-1"))
            # A setting that a tool makes is not stored, so another connection cannot be given it.
            is_local = meaning.verb == "SET" and sent.upper().split()[1:2] in _LOCAL_SETTINGS
            holds = meaning.holds > 0 or (meaning.role is Role.SETTING and not is_local)
            session.note_use(connection, meaning.role, holds=holds)


def _execute_many(cursor: Any, query: Any, params_seq: Iterable[Any], returning: bool) -> Work:
    yield from _run_queries(cursor, query, params_seq, returning=returning)


def _run_queries(
    cursor: Any,
    query: Any,
    params_seq: Iterable[Any],
    *,
    binary: bool | None = None,
    returning: bool | None = None,
) -> Generator[Any, Any, None]:
    """`returning` is None for `execute`, as it is in the cursor's own attribute."""
    connection = cursor._conn
    cursor._last_query = None
    yield from cursor._start_query(query)
    connection._check_connection_ok()
    cursor._execmany_returning = returning
    if returning is False:
        cursor._rowcount = 0
    queries, shown = [], []
    for params in params_seq:
        cursor._query = cursor._convert_query(query, params)
        queries.append(Query.of(cursor._query))
        if queries[-1].values:
            shown.append(shown_parameters(cursor._tx, params, cursor._query))
    if not queries:
        return
    is_binary = cursor.format == psycopg.pq.Format.BINARY if binary is None else binary
    is_many = returning is not None
    statement = Statement(queries, cursor._encoding, is_binary=is_binary, is_many=is_many)
    if shown:
        statement.shown["parameters"] = shown if is_many else shown[0]
    results = yield statement
    cursor._check_results(results)
    cursor._set_results(results)
    yield from connection._prepared.maintain_gen(connection)


def _executemany(
    original: Callable[..., None], cursor: Any, /, query: Any, params_seq: Any, **options: Any
) -> None:
    connection = cursor._conn
    if _task_for(connection) is None:
        original(cursor, query, params_seq, **options)
        return
    with connection.lock:
        connection.wait(_execute_many(cursor, query, params_seq, bool(options.get("returning"))))


async def _executemany_async(
    original: Callable[..., Any], cursor: Any, /, query: Any, params_seq: Any, **options: Any
) -> None:
    connection = cursor._conn
    if _task_for(connection) is None:
        await original(cursor, query, params_seq, **options)
        return
    async with connection.lock:
        returning = bool(options.get("returning"))
        await connection.wait(_execute_many(cursor, query, params_seq, returning))


# Keeping cursors in line with a connection that is offline at times


def _start_query(original: Callable[..., Work], cursor: Any, *args: Any) -> Work:
    cursor._pgconn = cursor._conn.pgconn
    if isinstance(cursor._pgconn, OfflinePGconn):
        # The agent may have registered adapters since it connected.
        use_python_adapters(cursor._adapters)
    return original(cursor, *args)


def _select_result(
    original: Callable[..., None], cursor: Any, i: int, *args: Any, **options: Any
) -> None:
    is_stored = isinstance(cursor._results[i], StoredResult)
    if is_stored and not isinstance(cursor._tx, _py_transformer.Transformer):
        use_python_adapters(cursor._adapters)
        cursor._tx = _py_transformer.Transformer(cursor)
    original(cursor, i, *args, **options)


def _should_cancel(original: Callable[[Any], bool], connection: Any) -> bool:
    pgconn = connection.pgconn
    if isinstance(pgconn, OfflinePGconn) and pgconn.real is None:
        return False
    return original(connection)
