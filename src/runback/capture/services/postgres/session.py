"""One connection of the agent's, and the real connection behind it.

In a recording the two are the same. In any other run the agent's connection is offline, and the
real one is opened when a live step first needs it. Code that is not recorded statement by
statement, such as a tool, gets the real connection's libpq handle for as long as it needs it.
"""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import Any, NoReturn

import psycopg
from psycopg.pq import TransactionStatus

from runback.capture.guard.step_context import enclosing_step
from runback.capture.services.calls import resolved
from runback.capture.services.postgres.backlog import WRITES, Backlog, Replayed
from runback.capture.services.postgres.offline import OfflinePGconn, parameters_of
from runback.capture.services.postgres.sql import Role
from runback.capture.services.postgres.statements import Statement, stored_result
from runback.core.errors import Error
from runback.runtime.base.concurrency import Concurrency
from runback.runtime.state.run import RunContext
from runback.runtime.state.step import StepState
from runback.runtime.state.task import current_task

IDLE, OPEN, FAILED, CLOSED = "idle", "open", "failed", "closed"
_STATUSES = {
    IDLE: TransactionStatus.IDLE,
    OPEN: TransactionStatus.INTRANS,
    FAILED: TransactionStatus.INERROR,
    CLOSED: TransactionStatus.UNKNOWN,
}
_NAMES = {status: name for name, status in _STATUSES.items()}

_ROLLBACK = Statement.of_text(b"ROLLBACK")
_FAIL = Statement.of_text(b"SELECT 1/0")
_ISOLATION = Statement.of_text(b"SHOW transaction_isolation")


def status_of(pgconn: Any) -> str:
    return _NAMES.get(pgconn.transaction_status, OPEN)


class Session:
    def __init__(
        self,
        run: RunContext,
        io: Concurrency,
        server: str,
        connect: Callable[[], Any],
        wait: Callable[..., Any],
    ) -> None:
        self.run = run
        self.io = io
        self.server = server
        self.id = ""
        """Names the connection in the facts of steps. A replayed connection keeps its id."""
        self.backlog = Backlog()
        self.parameters: dict[str, str] = {}
        """The server's parameters as the steps so far have reported them."""
        self.offline: OfflinePGconn | None = None
        self.real: Any = None
        """The real connection behind an offline one."""
        self.is_stepping = False
        """Whether psycopg's code is running for a step, and so has to yield its statements."""
        self.wait = wait
        """psycopg's own `wait`, which takes a connection and a generator."""
        self._connect = connect

    # The real connection

    async def open(self) -> Any:
        self.real = await resolved(self._connect())
        if self.offline:
            self.offline.real = self.real.pgconn
        return self.real

    async def send(self, real: Any, statement: Statement) -> list[Any]:
        results: list[Any] = await resolved(self.wait(real, statement.send(real.pgconn)))
        return results

    async def catch_up(self, following: Statement | None = None) -> None:
        """Brings the real connection to where the agent takes its connection to be."""
        if self.offline is None:
            return
        backlog, transaction = self.backlog, self.backlog.transaction
        if following and following.role is Role.ROLLBACK and not transaction.is_real:
            # Nothing of the transaction is going to be kept.
            transaction.replayed = transaction.replayed[:1]
            transaction.unrepeatable = None
        self._require_repeatable()
        real = self.real or await self.open()
        handler, real.pgconn.notice_handler = real.pgconn.notice_handler, None
        try:
            if not transaction.is_real and status_of(real.pgconn) != IDLE:
                await self.send(real, _ROLLBACK)
            while backlog.settings:
                await self._repeat_setting(backlog.settings.pop(0))
            await self._repeat_transaction()
        except BaseException:
            self.offline.finish()
            raise
        finally:
            real.pgconn.notice_handler = handler

    def _require_repeatable(self) -> None:
        mode, transaction = self.run.mode, self.backlog.transaction
        if self.backlog.holds:
            self.stop(
                f"step {self.backlog.holds[0]} left something in its session that a new connection "
                "would lack, such as a temporary table, an advisory lock or a setting",
                self.backlog.holds[0],
            )
        if mode.is_live and transaction.unrepeatable:
            self.stop(
                f"step {transaction.unrepeatable} took part in a transaction that was open when "
                "the run stopped, and Runback cannot do that part again"
            )
        task = current_task()
        may_commit = mode.allows_effects or task is None or task.run is not self.run
        if not mode.is_live and may_commit and transaction.replayed_write:
            self.stop(
                f"step {transaction.replayed_write} wrote in the open transaction and was "
                "replayed, so only a part of the transaction would be committed"
            )

    async def _repeat_setting(self, statement: Statement) -> None:
        for result in await self.send(self.real, statement):
            error = stored_result(result, self.real.pgconn._encoding).get("error")
            if error:
                self.stop(f"a new connection refuses a setting of the session ({error})")

    async def _repeat_transaction(self) -> None:
        """A resume runs every statement again. A fork runs none that reads or writes."""
        transaction, real = self.backlog.transaction, self.real
        replayed, transaction.replayed = transaction.replayed, []
        is_resume = self.run.mode.is_live
        for number, statement, expected in replayed:
            transaction.is_real = True
            if expected is None:
                await self.send(real, _FAIL)
                continue
            if statement.role in (Role.READ, *WRITES) and not is_resume:
                continue
            transaction.has_live_write |= statement.role in WRITES
            results = await self.send(real, statement)
            got = [stored_result(result, real.pgconn._encoding) for result in results]
            has_failed = any("error" in result for result in got)
            if has_failed or (is_resume and got != expected and await self._must_agree(statement)):
                self.stop(
                    "a transaction was open when the run stopped, and in a new transaction step "
                    f"{number} gave another result than the agent had seen. Nothing was committed"
                )

    async def _must_agree(self, statement: Statement) -> bool:
        """At READ COMMITTED, nothing keeps the result of a plain read from going out of date."""
        if statement.role is not Role.READ or self.backlog.transaction.has_live_write:
            return True
        [isolation] = await self.send(self.real, _ISOLATION)
        return bytes(isolation.get_value(0, 0)) != b"read committed"

    def stop(self, reason: str, step: int = 0) -> NoReturn:
        run = self.run
        step = step or self.backlog.transaction.first_step
        if self.offline:
            self.offline.finish()
        message = f"The connection to PostgreSQL at {self.server} cannot continue: {reason}."
        task = current_task()
        if run.control.is_closed and (task is None or task.run is not run):
            raise psycopg.OperationalError(message)
        hint = ""
        if step and run.mode.is_live:
            command = f"runback rollback {run.id} --to {step} --partial"
            hint = f"To do that work afresh, first run: {command}"
        elif step:
            hint = "Fork at an earlier step, or do that work inside one tool."
        run.control.fail(Error(message, hint))

    # The agent's connection

    def go_offline(self, connection: Any) -> None:
        """Takes back the libpq handle that `lend` gave to the agent's connection."""
        if self.offline and connection.pgconn is not self.offline:
            self.set_status(status_of(connection.pgconn))
            connection.pgconn = self.offline

    def set_status(self, status: str) -> None:
        if self.offline and status == CLOSED:
            self.offline.finish()
        elif self.offline and status_of(self.offline) != CLOSED:
            self.offline.transaction_status = _STATUSES[status]

    async def lend(self, connection: Any) -> None:
        """Makes the agent's connection a real one, for code whose statements are not steps."""
        offline = self.offline
        if offline is None or connection.pgconn is not offline or connection.closed:
            return
        transaction = self.backlog.transaction
        step = self._enclosing_step()
        if step and step.recorded and self.run.mode.is_live and transaction.replayed_write:
            self.stop(f"step {step.number} was cut off, and may have committed the transaction")
        await self.catch_up()
        connection.pgconn = pgconn = self.real.pgconn
        pgconn.notice_handler = offline.notice_handler
        pgconn.notify_handler = offline.notify_handler
        if connection._pipeline:
            connection._pipeline.pgconn = pgconn

    def note_use(self, connection: Any, role: Role, *, holds: bool) -> None:
        """Notes what code other than a statement's step has just done with the connection."""
        status, transaction = status_of(connection.pgconn), self.backlog.transaction
        self.set_status(status)
        if self.offline and status != CLOSED:
            self.offline.parameters = parameters_of(connection.pgconn)
        ending = None
        if status in (IDLE, CLOSED):
            ending = "rollback" if role is Role.ROLLBACK or status == CLOSED else "commit"
            self.backlog.end(is_commit=False, was_real=True)
        else:
            transaction.is_real = True
            transaction.has_written |= role in WRITES
            transaction.has_live_write |= role in WRITES

        step = self._enclosing_step()
        for each in step.lineage() if step else ():
            if each.call.kind == "agent" or each.is_over:
                continue
            state = each.notes.facts.setdefault("transactions", {}).setdefault(self.id, {})
            state.update(status=status, has_written=self.backlog.transaction.has_written)
            if ending:
                state.setdefault("ended", ending)
                state.pop("wrote", None)
            elif role in WRITES:
                state["wrote"] = True
            if holds:
                state["holds"] = True

    def replay_use(self, connection: Any, number: int, state: dict[str, Any]) -> None:
        """Does to the session what a replayed tool's use of the connection did."""
        self.go_offline(connection)
        backlog = self.backlog
        was_open = status_of(connection.pgconn) != IDLE
        if "ended" in state:
            backlog.end(is_commit=state["ended"] == "commit", was_real=False)
        if state["status"] in (OPEN, FAILED) and ("ended" in state or not was_open):
            begin = Statement.of_text(connection._get_tx_start_command())
            done = Replayed(number, begin, [{"status": "BEGIN"}])
            backlog.add(done, was_real=False, was_open=False, is_open=True)
        if "wrote" in state or state["status"] == FAILED:
            backlog.transaction.has_written |= state["has_written"]
            backlog.transaction.unrepeatable = number
        if "holds" in state:
            backlog.holds.append(number)
        self.set_status(state["status"])

    def _enclosing_step(self) -> StepState | None:
        task = current_task()
        return enclosing_step(task) if task and task.run is self.run else None


Work = Generator[Any, Any, Any]
"""One of psycopg's operations. It yields whenever it has to wait for the server."""
