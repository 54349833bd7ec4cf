"""Finds out who is deciding, from something that the person cannot simply type."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from runback.core.errors import Error
from runback.core.identity import DATABASE, SYSTEM, Authenticated, Decider
from runback.runtime.base.context import unrecorded
from runback.store import Store
from runback.store.sqlite import SQLite

_signed_in: ContextVar[Authenticated | None] = ContextVar("signed_in", default=None)


@contextmanager
def acting_as(user: Authenticated | None) -> Iterator[None]:
    """Attributes the decisions in this block to a user whom the viewer's proxy has signed in."""
    token = _signed_in.set(user)
    try:
        yield
    finally:
        _signed_in.reset(token)


def authenticated(store: Store) -> Authenticated:
    """Returns the signed-in user, or else the database's login role, or else the system user."""
    if user := _signed_in.get():
        return user
    if not isinstance(store.database, SQLite):
        with unrecorded():
            # Unlike current_user, this is not changed by SET ROLE.
            rows = store.database.read("SELECT CAST(session_user AS TEXT)")
        if rows:
            return Authenticated(rows[0][0], DATABASE)
    return Authenticated(_system_user(), SYSTEM)


def _system_user() -> str:
    """Asks for the name of the process's user id, because anyone can set the variable USER."""
    if os.name != "posix":
        return os.getlogin()
    import pwd

    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return f"uid {os.getuid()}"


def decider(store: Store, name: str) -> Decider:
    """Checks a typed name, and returns it with the identity behind it."""
    if not (isinstance(name, str) and name.strip() and name.isprintable()):
        raise Error(f"{name!r} is not a name.", "Say who decides with `by=NAME`.")
    return Decider(name, authenticated(store))
