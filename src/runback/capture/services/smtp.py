"""Records `smtplib`. Each method that talks to the server is a step, and sending is an effect.

`send_message`, `noop` and `rset` need no hook, because they call methods that have one.
"""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from runback.capture.guard.step_context import note_or_refuse
from runback.capture.services.calls import HIDDEN, ServiceCall, readable, task_for_service
from runback.core.log.diagnostics import Gap
from runback.core.replay.faults.kinds import Failure
from runback.runtime.base.concurrency import SYNC, run_sync
from runback.runtime.base.context import unrecorded
from runback.runtime.base.patching import patch
from runback.runtime.state.task import TaskContext, current_task

_SETUP = ("open", "connect", "ehlo", "helo", "starttls", "login", "auth")
_ENVELOPE = ("mail", "rcpt")
_READS = (*_SETUP, *_ENVELOPE, "noop", "rset", "quit", "help", "verify", "vrfy", "expn")
_METHODS = (
    *("connect", "ehlo", "helo", "starttls", "login", "auth", "mail", "rcpt", "data", "sendmail"),
    *("docmd", "help", "verify", "vrfy", "expn", "quit", "__exit__"),
)
_NOT_STORED = ("password", "authobject", "context", "keyfile", "certfile", "timeout")
_GREETING = ("ehlo_resp", "helo_resp", "does_esmtp", "esmtp_features", "local_hostname")
_ASKS_FOR_CREDENTIALS = 334

# The `email` package makes these up from the clock and from random numbers, which are recorded only
# when the user's own code reads them.
_BOUNDARY = re.compile(r"={15}\d{10,}==")
_MESSAGE_ID = re.compile(r"\d{11,}\.\d+\.\d+(\.[^@\s]+)?@[\w.-]+")
_DATE = re.compile(r"^((?:Resent-)?Date:) .*?(?=\r?$)", re.IGNORECASE | re.MULTILINE)
_END_OF_HEADERS = re.compile(r"\r?\n\r?\n|\Z")


class _Replayed(NamedTuple):
    """A replayed call that a real connection still has to see."""

    name: str
    repeat: Callable[[], Any]
    result: Any


class _Session:
    def __init__(self) -> None:
        self.server = ""
        self.backlog: list[_Replayed] = []
        self.real_greeting: dict[str, Any] = {}
        """What the real connection had learnt of the server when the backlog began."""
        self.envelope: list[Any] = []
        """The addresses that `mail` and `rcpt` have given for the next `data`."""
        self.is_logging_in = False
        """Whether the server has asked for credentials, so that the next line is a secret."""


def hook(smtplib: Any) -> None:
    patch(smtplib.SMTP, "__init__", _open)
    for method in _METHODS:
        patch(smtplib.SMTP, method, partial(_call, method))
    patch(smtplib.LMTP, "connect", partial(_call, "connect"))
    patch(smtplib.SMTP, "send", _send)
    patch(smtplib.SMTP, "close", _close)


def _session_of(smtp: Any) -> _Session:
    session: _Session = vars(smtp).setdefault("_runback_session", _Session())
    return session


class _SmtpCall(ServiceCall):
    def __init__(self, smtp: Any, name: str, given: dict[str, Any], real: Callable[[], Any]):
        super().__init__(f"smtp.{name}", given, SYNC, effect=name not in _READS)
        self.default_result = {} if name == "sendmail" else (250, b"")
        self.needs_connection = True
        self._smtp = smtp
        self._real = real

    def error_for(self, failure: Failure) -> Any:
        """Once it is connected, smtplib reports any failure of its socket as a disconnection."""
        error = super().error_for(failure)
        if self.name == "smtp.connect":
            return error
        disconnected = sys.modules["smtplib"].SMTPServerDisconnected
        return disconnected(f"Connection unexpectedly closed: {error}")

    async def perform(self) -> Any:
        smtp = self._smtp
        try:
            if not self.needs_connection and smtp.sock is None:
                return None
            _catch_up(smtp)
            return self._real()
        finally:
            greeting = {
                name: value.decode("latin-1") if isinstance(value, bytes) else value
                for name, value in _greeting_of(smtp).items()
            }
            self.live_facts["session"] = {**greeting, "is_open": smtp.sock is not None}


def _greeting_of(smtp: Any) -> dict[str, Any]:
    greeting = {name: getattr(smtp, name, None) for name in _GREETING}
    greeting["esmtp_features"] = dict(greeting["esmtp_features"] or {})
    return greeting


def _open(init: Callable[..., None], smtp: Any, /, *args: Any, **kwargs: Any) -> None:
    """The constructor is a step even without a host, because it looks up this machine's name."""
    task = task_for_service()
    if task is None:
        init(smtp, *args, **kwargs)
        return
    arguments = _by_name(init, smtp, args, kwargs)
    host = arguments.get("host", "")
    init(smtp, **{**arguments, "host": "", "local_hostname": "localhost"})
    smtp._host = host
    real = partial(init, smtp, *args, **kwargs)
    _run(task, smtp, "connect" if host else "open", arguments, real)


def _call(
    method: str, original: Callable[..., Any], smtp: Any, /, *args: Any, **kwargs: Any
) -> Any:
    task = task_for_service()
    real = partial(original, smtp, *args, **kwargs)
    if task is None:
        _catch_up(smtp)
        return real()
    if method != "__exit__":
        return _run(task, smtp, method, _by_name(original, smtp, args, kwargs), real)
    call = _SmtpCall(smtp, "quit", {"server": _session_of(smtp).server}, real)
    call.needs_connection = False
    try:
        run_sync(call.run(task))
    finally:
        smtp.close()
    return None


def _by_name(
    method: Callable[..., Any], smtp: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    arguments = inspect.signature(method).bind(smtp, *args, **kwargs).arguments
    return dict(list(arguments.items())[1:])


def _run(
    task: TaskContext, smtp: Any, method: str, arguments: dict[str, Any], real: Callable[[], Any]
) -> Any:
    session = _session_of(smtp)
    name, given = _describe(smtp, session, method, arguments)
    call = _SmtpCall(smtp, name, given, real)
    try:
        result = run_sync(call.run(task))
        if not call.was_performed and name in (*_SETUP, *_ENVELOPE):
            if not session.backlog:
                session.real_greeting = _greeting_of(smtp)
            session.backlog.append(_Replayed(name, real, result))
    finally:
        if not call.was_performed:
            _restore(smtp, name, call.known_facts.get("session"))
        if name in ("data", "sendmail", "rset"):
            session.envelope = []
            _drop_envelope(smtp, session, was_real=call.was_performed)
    session.is_logging_in = isinstance(result, tuple) and result[0] == _ASKS_FOR_CREDENTIALS
    if name in _ENVELOPE:
        session.envelope.append(given)
    return result


def _describe(
    smtp: Any, session: _Session, method: str, arguments: dict[str, Any]
) -> tuple[str, dict[str, Any]]:
    """Returns the name and the input of the step."""
    name = method
    given = {key: value for key, value in arguments.items() if key not in _NOT_STORED}
    if method == "connect":
        host, port = given.get("host", "localhost"), given.get("port")
        session.server = f"{host}:{port}" if port else host
        given = {}
    elif method == "docmd":
        verb = str(given["cmd"]).partition(" ")[0].lower()
        if verb == "auth" or session.is_logging_in:
            name, given = "auth", {"cmd": HIDDEN}
        elif verb in _READS:
            name = verb
    elif method in ("sendmail", "data"):
        given["msg"] = _comparable(given["msg"])
        if method == "data":
            given["envelope"] = list(session.envelope)
    return name, {"server": session.server or getattr(smtp, "_host", ""), **given}


def _comparable(message: Any) -> Any:
    """Returns a message without the parts that differ each time that it is built."""
    if isinstance(message, bytes):
        text = readable(message)
        if isinstance(text, bytes):
            return _comparable(message.decode("latin-1")).encode("latin-1")
        message = text
    if not isinstance(message, str):
        return message
    end = _END_OF_HEADERS.search(message)
    assert end
    message = _DATE.sub(r"\1 *", message[: end.start()]) + message[end.start() :]
    return _MESSAGE_ID.sub("*@*", _BOUNDARY.sub("=*=", message))


def _restore(smtp: Any, name: str, recorded: dict[str, Any] | None) -> None:
    """Gives the client the attributes that it had after the recorded call."""
    if recorded is None:
        return
    if not recorded["is_open"] and name != "open":
        smtp.close()
    for attribute in _GREETING:
        value = recorded[attribute]
        if attribute.endswith("_resp") and value is not None:
            value = value.encode("latin-1")
        setattr(smtp, attribute, dict(value) if isinstance(value, dict) else value)


def _drop_envelope(smtp: Any, session: _Session, *, was_real: bool) -> None:
    session.backlog = [each for each in session.backlog if each.name not in _ENVELOPE]
    if smtp.sock is not None and not was_real:
        # Live steps may have given the server an envelope whose message was then replayed.
        if not session.backlog:
            session.real_greeting = _greeting_of(smtp)
        session.backlog.append(_Replayed("rset", smtp.rset, None))


def _catch_up(smtp: Any) -> None:
    session: _Session | None = vars(smtp).get("_runback_session")
    if session is None or not session.backlog:
        return
    backlog, session.backlog = session.backlog, []
    vars(smtp).update(session.real_greeting)
    for replayed in backlog:
        result = replayed.repeat()
        task = current_task()
        if task and replayed.name in _ENVELOPE and result[0] != replayed.result[0]:
            smtp.close()
            reason = (
                f"the mail server now answers {replayed.name.upper()} with {result[0]}, and the "
                f"agent was told {replayed.result[0]}, so the message was not sent"
            )
            task.run.control.refuse(Gap(None, None, reason))


def _send(send: Callable[..., None], smtp: Any, /, *args: Any, **kwargs: Any) -> None:
    """A direct `putcmd` or `send` is no step. The guard notes or refuses its use of the socket."""
    session: _Session | None = vars(smtp).get("_runback_session")
    task = task_for_service() if session and session.backlog else None
    if task:
        note_or_refuse(task, "network", "a connection to a mail server")
        with unrecorded():
            _catch_up(smtp)
    else:
        _catch_up(smtp)
    send(smtp, *args, **kwargs)


def _close(close: Callable[[Any], None], smtp: Any) -> None:
    if session := vars(smtp).get("_runback_session"):
        session.backlog = []
    close(smtp)
