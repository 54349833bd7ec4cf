"""What a connection's replayed steps did, which a real connection has not seen.

The server rolls back a transaction whose client dies. So the statements of a transaction count as
done only once its COMMIT has been replayed too. Until then they are kept here, and a resume runs
them again in a new transaction before its first live statement.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from runback.capture.services.postgres.sql import Role
from runback.capture.services.postgres.statements import Statement

WRITES = (Role.WRITE, Role.SCRIPT, Role.UNSUPPORTED)

_COMMIT = Statement.of_text(b"COMMIT")


class Replayed(NamedTuple):
    number: int
    statement: Statement
    results: list[dict[str, Any]] | None
    """What the agent was given. It is None if the statement failed."""


class Transaction:
    def __init__(self) -> None:
        self.first_step = 0
        self.replayed: list[Replayed] = []
        """The statements that the real connection has not seen."""
        self.outline: list[Statement] = []
        """The statements that neither read nor write, which say what a commit does to settings."""
        self.is_real = False
        """Whether the real connection has begun this transaction."""
        self.has_written = False
        self.has_live_write = False
        self.unrepeatable: int | None = None
        """A replayed step whose part in the transaction cannot be made again."""

    @property
    def replayed_write(self) -> int | None:
        """The first replayed step that wrote in this transaction."""
        writes = (each.number for each in self.replayed if each.statement.role in WRITES)
        return next(writes, self.unrepeatable)


class Backlog:
    def __init__(self) -> None:
        self.transaction = Transaction()
        self.settings: list[Statement] = []
        """The statements that give a real connection the session's settings."""
        self.holds: list[int] = []
        """The replayed steps that left something in the session which cannot be made again."""

    def add(self, done: Replayed, *, was_real: bool, was_open: bool, is_open: bool) -> None:
        """Notes a statement. The last two say whether a transaction was open before and after."""
        statement, transaction = done.statement, self.transaction
        role, has_worked = statement.role, done.results is not None
        if not is_open:
            if was_open:
                is_commit = has_worked and role is not Role.ROLLBACK and not _was_rolled_back(done)
                self.end(is_commit=is_commit, was_real=was_real)
            if has_worked and not was_real:
                self._hold(done.number, statement.holds)
                if role is Role.SETTING:
                    self.settings.append(statement)
            return

        transaction.first_step = transaction.first_step or done.number
        transaction.has_written |= role in WRITES
        if has_worked and role in (Role.BEGIN, Role.SAVEPOINT, Role.SETTING):
            transaction.outline.append(statement)
        if was_real:
            transaction.is_real = True
            transaction.has_live_write |= role in WRITES
        elif role in (Role.SCRIPT, Role.UNSUPPORTED):
            transaction.unrepeatable = done.number
        else:
            transaction.replayed.append(done)

    def end(self, *, is_commit: bool, was_real: bool) -> None:
        transaction, self.transaction = self.transaction, Transaction()
        if was_real:
            return
        for each in transaction.replayed:
            # An advisory lock outlives a rollback too.
            if each.results is not None and (is_commit or each.statement.verb == "SELECT"):
                self._hold(each.number, each.statement.holds)
        if is_commit and any(each.role is Role.SETTING for each in transaction.outline):
            self.settings += [*transaction.outline, _COMMIT]

    def _hold(self, number: int, count: int) -> None:
        if count > 0:
            self.holds += [number] * count
        elif count:
            del self.holds[count:]


def _was_rolled_back(done: Replayed) -> bool:
    """The server answers the COMMIT of a failed transaction with ROLLBACK."""
    return bool(done.results and done.results[-1].get("status") == "ROLLBACK")
