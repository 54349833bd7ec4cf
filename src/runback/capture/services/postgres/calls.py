"""The steps of a PostgreSQL connection: opening it, and each statement."""

from __future__ import annotations

import os
from typing import Any

import psycopg
from psycopg._preparing import Prepare

from runback.capture.guard.step_context import note_or_refuse
from runback.capture.services.calls import HIDDEN, ServiceCall
from runback.capture.services.postgres.backlog import WRITES, Replayed
from runback.capture.services.postgres.offline import describe_server, parameters_of
from runback.capture.services.postgres.session import CLOSED, FAILED, IDLE, OPEN, Session, status_of
from runback.capture.services.postgres.sql import Role
from runback.capture.services.postgres.statements import (
    Statement,
    StoredResult,
    stored_notice,
    stored_result,
)
from runback.core.codec import Tree
from runback.core.errors import Error, Stop
from runback.core.replay.decision import Source
from runback.core.replay.faults.kinds import Failure
from runback.runtime.base.context import unrecorded
from runback.runtime.state.task import TaskContext

_BEGIN_READ_ONLY = Statement.of_text(b"BEGIN READ ONLY")
_SET_READ_ONLY = Statement.of_text(b"SET TRANSACTION READ ONLY")
_COMMIT = Statement.of_text(b"COMMIT")
_REFUSED_AS_READ_ONLY = "25006"


class _PostgresCall(ServiceCall):
    """psycopg's own errors hold libpq's connection, with its password. The step stores a copy."""

    _live_error: psycopg.Error | None = None

    async def exchange(self) -> Any:
        raise NotImplementedError

    def error_for(self, failure: Failure) -> BaseException:
        return psycopg.OperationalError(str(super().error_for(failure)))

    async def perform(self) -> Any:
        try:
            return await self.exchange()
        except psycopg.Error as error:
            self._live_error = error
            raise type(error)(*error.args) from None

    async def run(self, task: TaskContext) -> Any:
        try:
            return await super().run(task)
        except psycopg.Error:
            if self._live_error is None or (self.step and self.step.is_replayed):
                raise
        raise self._live_error


class ConnectCall(_PostgresCall):
    def __init__(self, session: Session, user: str | None) -> None:
        given = {"server": session.server, "user": user}
        super().__init__("postgres.connect", given, session.io, effect=False)
        self._session = session

    async def exchange(self) -> dict[str, Any]:
        pgconn = (await self._session.open()).pgconn
        self.live_facts["session"] = {"id": os.urandom(6).hex(), "backend_pid": pgconn.backend_pid}
        return describe_server(pgconn)


class StatementCall(_PostgresCall):
    def __init__(self, session: Session, connection: Any, statement: Statement) -> None:
        transaction = session.backlog.transaction
        self._before = status_of(connection.pgconn)
        given = {"server": session.server, **statement.shown}
        if self._before != IDLE:
            given["transaction"] = self._before
        role = statement.role
        effect = role in WRITES or (role is Role.COMMIT and transaction.has_written)
        super().__init__(f"postgres.{statement.verb}", given, session.io, effect=effect)
        # The server has rolled back a write that was cut off in a transaction.
        self.is_idempotent = role is Role.WRITE and self._before != IDLE
        self.follows_live_write = transaction.has_live_write
        self.default_result = {"results": [{"status": statement.verb}]}
        self._session = session
        self._connection = connection
        self._statement = statement
        self._live_results: list[Any] = []

    def has_failed(self, output: Any) -> bool:
        return output is not None and any("error" in result for result in output["results"])

    def from_override(self, result: Tree, recorded: Tree) -> Any:
        """A list stands for the rows of the result."""
        last = recorded["results"][-1] if recorded else {}
        if isinstance(result, list) and "columns" in last and "binary" not in last:
            width = len(last["columns"])
            if all(isinstance(row, list) and len(row) == width for row in result):
                return {"results": [{**last, "rows": result}]}
        elif result is None and self.effect:
            return self.default_result
        elif isinstance(result, dict) and isinstance(result.get("results"), list):
            return super().from_override(result, recorded)
        raise Error(
            f"That is not a result for {self.name}.",
            'Give a list of rows with a value for each column, such as [[1, "Ann"]], or an object '
            'such as {"results": [{"status": "UPDATE 1"}]}.',
        )

    async def exchange(self) -> dict[str, Any]:
        session = self._session
        await _catch_up(session, self._statement)
        real = session.real or self._connection
        pgconn = real.pgconn
        notices: list[Any] = []
        handler = pgconn.notice_handler
        pgconn.notice_handler = lambda each: notices.append(stored_notice(each, pgconn._encoding))
        try:
            results = await self._send(real)
        finally:
            pgconn.notice_handler = handler
            self._note_status(status_of(pgconn))
        # A statement such as DROP makes psycopg forget the statements that tools have prepared.
        self._connection._prepared.validate(None, Prepare.NO, b"", results)
        self._live_results = results

        output: dict[str, Any] = {
            "results": [stored_result(result, pgconn._encoding) for result in results]
        }
        if HIDDEN in self.input["sql"] and self.has_failed(output):
            # The message goes on to quote the statement, with its password.
            failure = output["results"][-1]
            failure["error"] = failure["error"].partition("\n")[0]
            for quoting in ("context", "internal_query"):
                failure["fields"].pop(quoting, None)
        if notices:
            output["notices"] = notices
        if not real.closed and (parameters := parameters_of(pgconn)) != session.parameters:
            output["parameters"] = parameters
        return output

    async def _send(self, real: Any) -> list[Any]:
        """Where effects are barred, the server itself is told to refuse any write."""
        session, statement = self._session, self._statement
        status = status_of(real.pgconn)
        is_query = statement.role is Role.READ or statement.verb in ("SELECT", "WITH")
        if session.run.mode.allows_effects or not is_query or status == FAILED:
            return await session.send(real, statement)
        await session.send(real, _BEGIN_READ_ONLY if status == IDLE else _SET_READ_ONLY)
        results = await session.send(real, statement)
        if status == IDLE:
            await session.send(real, _COMMIT)
        fields = stored_notice(results[-1], real.pgconn._encoding)["fields"]
        if fields.get("sqlstate") == _REFUSED_AS_READ_ONLY:
            session.stop(f"a query that seemed to be a read writes ({fields['message_primary']})")
        return results

    def _note_status(self, status: str) -> None:
        has_written = self._session.backlog.transaction.has_written or self.effect
        state = {"status": status, "has_written": has_written and status in (OPEN, FAILED)}
        self.live_facts["transactions"] = {self._session.id: state}

    async def results(self, task: TaskContext) -> list[Any]:
        """Takes the step, and returns the statement's results as psycopg expects them."""
        session, connection, run = self._session, self._connection, task.run
        if self._statement.role is Role.UNSUPPORTED:
            what = f"a connection to PostgreSQL at {session.server} for {self._statement.verb}"
            note_or_refuse(task, "network", what)
        output = None
        try:
            if run.replayer and run.mode.is_live and not run.replayer.mode.next_expected():
                # If this fails before the step has begun, the step is not left in doubt.
                run.control.require_running()
                with unrecorded():
                    await _catch_up(session, self._statement)
            output = await self.run(task)
        except Stop:
            # The agent cannot roll back any more, and its transaction may hold locks.
            connection.pgconn.finish()
            raise
        finally:
            self._follow(output)

        encoding = connection.pgconn._encoding
        for notice in output.get("notices", ()):
            connection.pgconn.notice_handler(StoredResult(notice, encoding))
        if session.offline is None:
            return self._live_results
        return [StoredResult(result, encoding) for result in output["results"]]

    def _follow(self, output: dict[str, Any] | None) -> None:
        """Brings the session in line with what the agent was given."""
        session, step = self._session, self.step
        if step is None:
            return
        states = list(self.known_facts.get("transactions", {}).values())
        has_worked = output is not None and not self.has_failed(output)
        if states and step.decision.source is not Source.OVERRIDE:
            status = states[0]["status"]
        elif output is not None:
            status = self._likely_status(has_worked)
        else:
            return
        if output and "parameters" in output:
            session.parameters = output["parameters"]
            if session.offline:
                session.offline.parameters = output["parameters"]
        results = output["results"] if output and has_worked else None
        session.backlog.add(
            Replayed(step.number, self._statement, results),
            was_real=self.was_performed,
            was_open=self._before != IDLE,
            is_open=status not in (IDLE, CLOSED),
        )
        session.set_status(status)

    def _likely_status(self, has_worked: bool) -> str:
        """Returns the transaction's status after a statement whose result a person gave."""
        role = self._statement.role
        if role in (Role.COMMIT, Role.ROLLBACK, Role.SCRIPT):
            return IDLE
        if self._before == IDLE and role is not Role.BEGIN:
            return IDLE
        return OPEN if has_worked else FAILED


async def _catch_up(session: Session, following: Statement) -> None:
    """The agent made no call that could fail in this way, so it is not given the error."""
    try:
        await session.catch_up(following)
    except psycopg.Error as error:
        session.stop(f"it could not be opened again ({error})")
