"""What the forms that record a person's word have in common.

Each form carries `seen`, the fingerprint of the state that it was drawn from, and the script adds
`seconds`, the time that the person worked in it.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from flask import current_app, redirect, request
from werkzeug import Response

from runback.core.errors import Error
from runback.core.identity import Decider, Outdated
from runback.runtime.extensions.approvals import deciders
from runback.store.database import Damaged
from runback.viewer.access import current_user
from runback.viewer.addresses import href
from runback.viewer.pages.common import store

_NAME_COOKIE = "runback-name"
_MAX_NAME = 200
_MAX_SECONDS = 24 * 3600
_DOUBLE_CLICK_SECONDS = 5


class FieldError(Error):
    """A mistake in one field, which the page shows beside that field."""

    def __init__(self, field: str, message: str, hint: str = "") -> None:
        super().__init__(message, hint)
        self.field = field


@contextmanager
def about(field: str) -> Iterator[None]:
    """Shows an error of this block beside the field."""
    try:
        yield
    except (Damaged, Outdated, FieldError):
        raise
    except Error as error:
        raise FieldError(field, error.message, error.hint) from None


class Draft(NamedTuple):
    """What a form starts with: nothing, or what was typed before it was refused."""

    typed: Mapping[str, str] = {}
    error: Error | None = None

    @property
    def field(self) -> str | None:
        """The field that the error is about. None if it is about the whole form."""
        return self.error.field if isinstance(self.error, FieldError) else None


class RecentSubmissions:
    """Gives the second request of a double click the answer of the first."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._landings: dict[object, tuple[float, str]] = {}

    def once(self, key: object, act: Callable[[], str]) -> str:
        # The second request waits here for the first, and so does not find the run in use.
        with self._lock:
            now = time.monotonic()
            self._landings = {k: known for k, known in self._landings.items() if known[0] > now}
            if key not in self._landings:
                landing = act()
                self._landings[key] = time.monotonic() + _DOUBLE_CLICK_SECONDS, landing
            return self._landings[key][1]


def submit(act: Callable[[], str]) -> Response:
    """Calls `act` unless the same form has just been sent, and goes to the address it returns."""
    recent: RecentSubmissions = current_app.extensions["submissions"]
    fields = frozenset(pair for pair in request.form.items() if pair[0] != "seconds")
    response = redirect(recent.once((request.path, current_user(), fields), act), 303)
    if name := request.form.get("by", "").strip():
        response.set_cookie(
            _NAME_COOKIE, name[:_MAX_NAME], path=href(), httponly=True, samesite="Strict"
        )
    return response


def usual_name() -> str:
    """Returns the name that a form starts with."""
    return request.cookies.get(_NAME_COOKIE) or current_user().name or ""


def decider() -> Decider:
    """Returns the person who sent the form, with what they saw and how long they worked."""
    name = request.form.get("by", "").strip()
    if not (name and name.isprintable() and len(name) <= _MAX_NAME):
        raise FieldError("by", "Give your name, on one line.")
    seen = request.form.get("seen", "")
    return Decider(name, deciders.authenticated(store()), _seconds(), seen)


def required(field: str, message: str) -> str:
    text = request.form.get(field, "").replace("\r\n", "\n").strip()
    if not text:
        raise FieldError(field, message)
    return text


def _seconds() -> float | None:
    seconds = request.form.get("seconds", type=float)
    return seconds if seconds is not None and 0 < seconds <= _MAX_SECONDS else None
