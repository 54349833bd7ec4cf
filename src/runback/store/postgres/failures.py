"""Tells PostgreSQL's transient errors from the others, and explains the others to the user."""

from __future__ import annotations

import re

import psycopg

from runback.core.errors import Error
from runback.store.database import Conflict, Damaged

# libpq gives no code for a connection that was refused, only words.
_REFUSED = re.compile(
    r"authentication failed|no password supplied|pg_hba\.conf|does not exist|permission denied"
    r"|not permitted|invalid |certificate|SSL was required"
)
_BUSY = re.compile(r"the database system is|too many|slots are reserved|hot standby|read-only")
_CONNECTION_ENDED = ("08", "57P", "25P03")
_LOCK_CONFLICT = ("40001", "40P01", "55P03")
_UNREACHABLE_HINT = (
    "Check the URL, the password, and that the server is up. Resume a run that this interrupted "
    "with: runback resume RUN"
)
_DAMAGE = ("XX001", "XX002", "42P01", "42703")
_READ_ONLY, _FORBIDDEN, _DISK_FULL, _TOO_LARGE = "25006", "42501", "53100", "54000"


def is_lost(problem: psycopg.Error) -> bool:
    """Whether the connection ended, or never began."""
    if problem.sqlstate is None:
        return isinstance(problem, psycopg.OperationalError)
    return problem.sqlstate.startswith(_CONNECTION_ENDED)


def is_busy(problem: psycopg.Error) -> bool:
    """Whether the server is up but refuses connections for the moment."""
    return bool(_BUSY.search(str(problem)))


def is_transient(problem: psycopg.Error) -> bool:
    is_refused = problem.sqlstate is None and _REFUSED.search(str(problem))
    return (is_lost(problem) and not is_refused) or problem.sqlstate in _LOCK_CONFLICT


def explain(problem: psycopg.Error, place: str, verb: str) -> Exception:
    if isinstance(problem, psycopg.IntegrityError):
        return Conflict()
    cause = problem.diag.message_primary or str(problem).strip().partition("\n")[0]
    cause = " ".join(re.split(r"failed: (?:FATAL: )?", cause)[-1].split()).rstrip(".")
    if problem.sqlstate in _DAMAGE:
        return Damaged(place, cause)
    if problem.sqlstate is None or is_lost(problem):
        verb = "reached"
        hint = _UNREACHABLE_HINT
    else:
        hint = {
            _READ_ONLY: "Name the primary in the URL, or all of the servers.",
            _FORBIDDEN: "Use a role with permission, as docs/reference/postgresql.md describes.",
            _DISK_FULL: "Free some space on the server's disk.",
            _TOO_LARGE: "PostgreSQL cannot index a tag of more than about 2,600 bytes. Shorten it.",
        }.get(problem.sqlstate, "The server's log may say more.")
    return Error(f"The store at {place} cannot be {verb}: {cause}.", hint)
