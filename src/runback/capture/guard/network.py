"""Notes or refuses the connections that the agent opens or uses outside any step."""

from __future__ import annotations

import os
import socket
import sys
import weakref
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

from runback.capture.guard.step_context import contained_step, is_watched, note_or_refuse
from runback.core.log.diagnostics import Gap
from runback.runtime.base import call_sites, patching
from runback.runtime.base.context import unrecorded
from runback.runtime.state.run import RunContext
from runback.runtime.state.task import TaskContext, current_task

_LOCAL = (None, "", "localhost", "127.0.0.1", "::1", "0.0.0.0", "::")
NATIVE_CLIENTS = (
    *("psycopg2", "MySQLdb", "pyodbc", "oracledb", "duckdb"),
    *("grpc", "pycurl", "curl_cffi", "primp", "confluent_kafka", "zmq", "uvloop"),
)
_OWN_CONNECTIONS = ("runback.store.postgres", "runback.store.relay")

_accepted: weakref.WeakSet[socket.socket] = weakref.WeakSet()
"""The sockets that the agent did not connect: those that a server accepted, and pairs."""


def install() -> None:
    patching.when_imported("psycopg", _hook_psycopg)
    patching.when_imported("psycopg2", _hook_psycopg2)
    # A connection from before the run raises no audit event when it is used.
    patching.patch(socket.socket, "accept", _accept)
    patching.patch(socket, "socketpair", _socket_pair)
    for method in ("send", "sendall"):
        patching.patch(socket.socket, method, _send)
    patching.when_imported("ssl", lambda ssl: patching.patch(ssl.SSLSocket, "send", _send))


def is_the_stores() -> bool:
    """Whether the caller is Runback itself, connecting to its store."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not call_sites.is_users(frame.f_code.co_filename):
        if f"{frame.f_globals.get('__name__')}".startswith(_OWN_CONNECTIONS):
            return True
        frame = frame.f_back
    return False


def _connect(task: TaskContext, sock: Any, address: Any) -> None:
    if address is not None and not is_the_stores():
        place = f"{address[0]}:{address[1]}" if isinstance(address, tuple) else repr(address)
        note_or_refuse(task, "network", f"a connection to {place}")


def _look_up(task: TaskContext, host: Any, *_: Any) -> None:
    host = os.fsdecode(host) if isinstance(host, bytes) else host
    is_free = task.run.mode.allows_effects or host in (*_LOCAL, socket.gethostname())
    if not (is_free or is_the_stores()):
        note_or_refuse(task, "network", f"a connection to {host}")


def _accept(accept: Callable[..., Any], sock: socket.socket) -> Any:
    connection, address = accept(sock)
    _accepted.add(connection)
    return connection, address


def _socket_pair(socketpair: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Makes a pair of sockets, such as an event loop wakes itself with, unseen by the guard.

    On Windows, `socket` makes the pair by connecting to itself on the loopback interface.
    """
    with unrecorded():
        pair = socketpair(*args, **kwargs)
    if pair[0].family != getattr(socket, "AF_UNIX", None):
        _accepted.update(pair)
    return pair


def _is_event_loops(sock: socket.socket) -> bool:
    """Whether an event loop, which may be older than the hooks, is waking itself."""
    caller = next(iter(call_sites.frames()), None)
    if caller is None or caller.f_code.co_name != "_write_to_self":
        return False
    return getattr(caller.f_locals.get("self"), "_csock", None) is sock


def _send(send: Callable[..., Any], sock: socket.socket, *args: Any) -> Any:
    task = current_task()
    if task and sock not in _accepted and is_watched(task):
        is_unix = sock.family == getattr(socket, "AF_UNIX", None)
        # The two ends of a pair, which event loops use to wake themselves, have no names.
        if is_unix:
            is_guarded = bool(contained_step(task) and sock.getpeername())
        else:
            is_guarded = not _is_event_loops(sock)
        if is_guarded:
            _connect(task, sock, sock.getpeername())
    return send(sock, *args)


def _hook_psycopg(psycopg: Any) -> None:
    """Watches psycopg, whose sockets belong to libpq and raise no audit event.

    Every connection begins with `_get_connection_params`, and every use goes through `wait`.
    """

    def connect(original: Callable[..., Any], conninfo: str, **options: Any) -> Any:
        if task := _watched_task():
            _reach_postgres(task, psycopg.conninfo.conninfo_to_dict(conninfo, **options))
        return original(conninfo, **options)

    def wait(original: Callable[..., Any], connection: Any, *args: Any, **kwargs: Any) -> Any:
        task = _watched_task()
        if task and not connection.closed:
            _reach_postgres(task, {"host": connection.info.host, "port": connection.info.port})
        return original(connection, *args, **kwargs)

    for cls in (psycopg.Connection, psycopg.AsyncConnection):
        # It is a class method that makes no use of its class, so it can stay bound to this one.
        patching.patch(cls, "_get_connection_params", connect)
        patching.patch(cls, "wait", wait)


def _hook_psycopg2(psycopg2: Any) -> None:
    """Watches psycopg2 open its connections. They are written in C, so their use is unseen."""

    def connect(original: Callable[..., Any], dsn: str, *args: Any, **kwargs: Any) -> Any:
        if task := _watched_task():
            _reach_postgres(task, psycopg2.extensions.parse_dsn(dsn))
        return original(dsn, *args, **kwargs)

    patching.patch(psycopg2, "_connect", connect)


def _watched_task() -> TaskContext | None:
    task = current_task()
    return task if task and is_watched(task) else None


def _reach_postgres(task: TaskContext, parameters: Mapping[str, Any]) -> None:
    if not is_the_stores():
        host = parameters.get("host") or "localhost"
        port = parameters.get("port") or 5432
        note_or_refuse(task, "network", f"a connection to PostgreSQL at {host}:{port}")


def note_native_clients(run: RunContext) -> None:
    for client in NATIVE_CLIENTS:
        if client in sys.modules:
            reason = f"{client} is loaded, and what it does outside a step cannot be seen"
            run.recorder.note_gap(Gap(None, None, reason, "native"))


HANDLERS: dict[str, Callable[..., None]] = {
    **dict.fromkeys(("socket.connect", "socket.sendto", "socket.sendmsg"), _connect),
    **dict.fromkeys(("socket.getaddrinfo", "socket.gethostbyname"), _look_up),
}
