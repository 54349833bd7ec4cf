"""Lets an agent's process use its launcher's connections to a database, over a Unix socket.

The agent's process thus gets no password and loads no driver, a hundred forks share one pool, and a
replay can read its recording although it is cut off from the network. The socket is in a folder
that only this user can enter.

Each message is its length and then MessagePack. `multiprocessing.connection` frames messages too,
but it cannot suppress SIGPIPE, which kills an agent that has restored the signal's default action,
and importing it adds `__mp_main__` to the agent's modules.
"""

from __future__ import annotations

import _thread
import os
import socket
import tempfile
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

import msgspec

from runback.core.errors import Error
from runback.store.database import (
    Concurrent,
    Conflict,
    Damaged,
    Database,
    Statement,
    log_background_failure,
)

_LONGEST_FOLDER = 70
"""A socket's whole path may have about 100 bytes."""


def _send(connection: socket.socket, *message: Any) -> None:
    data = msgspec.msgpack.encode(message)
    connection.sendall(len(data).to_bytes(8) + data, getattr(socket, "MSG_NOSIGNAL", 0))


def _receive(connection: socket.socket) -> Any:
    return msgspec.msgpack.decode(
        _receive_exactly(connection, int.from_bytes(_receive_exactly(connection, 8)))
    )


def _receive_exactly(connection: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        count = connection.recv_into(rest)
        if not count:
            raise ConnectionResetError
        rest = rest[count:]
    return data


def _new_socket() -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    # The agent may have set a default timeout.
    connection.settimeout(None)
    return connection


class RelayServer:
    """The launcher's end, with a thread for each connection."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._connections: set[socket.socket] = set()
        self._changed = threading.Condition()
        self._is_closed = False
        self._stack = ExitStack()
        within = "/tmp" if len(os.fsencode(tempfile.gettempdir())) > _LONGEST_FOLDER else None
        folder = self._stack.enter_context(tempfile.TemporaryDirectory("", "runback-", within))
        self.path = os.path.join(folder, "store")
        listener = _new_socket()
        listener.bind(self.path)
        listener.listen(socket.SOMAXCONN)
        _thread.start_new_thread(self._accept, (listener,))

    def close(self) -> None:
        """Returns once none of the agent's writes is still on its way to the database."""
        with self._stack, self._changed:
            if not self._is_closed:
                self._is_closed = True
                # Closing the listener would not wake the thread that waits on it.
                with suppress(OSError), _new_socket() as connection:
                    connection.connect(self.path)
            for connection in self._connections:
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
            self._changed.wait_for(lambda: not self._connections)

    def _accept(self, listener: socket.socket) -> None:
        with listener:
            while True:
                try:
                    connection, _ = listener.accept()
                except OSError as error:
                    log_background_failure("The store's relay stopped accepting connections", error)
                    return
                with self._changed:
                    if self._is_closed:
                        connection.close()
                        return
                    self._connections.add(connection)
                _thread.start_new_thread(self._serve, (connection,))

    def _serve(self, connection: socket.socket) -> None:
        try:
            connection.settimeout(None)
            # An `OSError` means that the agent has closed the connection, which is the normal end.
            with suppress(OSError):
                while True:
                    _send(connection, *self._execute(*_receive(connection)))
        finally:
            with self._changed:
                self._connections.remove(connection)
                connection.close()
                self._changed.notify_all()

    def _execute(self, method: str, *arguments: Any) -> tuple[Any, ...]:
        database = self._database
        try:
            match method, arguments:
                case "write", (statements, is_concurrent):
                    database.write(Concurrent(statements) if is_concurrent else statements)
                    return "done", None
                case "compact", (is_erasure,):
                    return "done", database.compact(is_erasure=is_erasure)
                case _:
                    return "done", getattr(database, method)(*arguments)
        except Conflict:
            return ("conflict",)
        except Damaged as damage:
            return "damaged", damage.what
        except Error as error:
            return "error", error.message, error.hint


class RelayClient:
    """The agent's end, which is a `Database`."""

    def __init__(self, place: str, path: str) -> None:
        self.place = place
        self._path = path
        self._idle: list[socket.socket] = []
        self._interrupted: list[socket.socket] = []
        os.register_at_fork(after_in_child=self.close)

    def read(self, sql: str, parameters: Sequence[Any] = ()) -> list[tuple[Any, ...]]:
        return list(map(tuple, self._call("read", sql, parameters)))

    def write(self, statements: Sequence[Statement]) -> None:
        self._call("write", list(statements), isinstance(statements, Concurrent))

    def compact(self, *, is_erasure: bool) -> str | None:
        obstacle: str | None = self._call("compact", is_erasure)
        return obstacle

    def size(self) -> int:
        return int(self._call("size"))

    def faults(self) -> list[str]:
        return list(self._call("faults"))

    def close(self) -> None:
        for connections in (self._idle, self._interrupted):
            while connections:
                connections.pop().close()

    def _call(self, *request: Any) -> Any:
        try:
            reply = self._exchange(request)
        except OSError:
            raise Error(
                f"The store at {self.place} cannot be reached: the runback command has ended.",
                "Keep the agent in the foreground, so that the runback command waits for it.",
            ) from None
        match reply:
            case "done", result:
                return result
            case "damaged", what:
                raise Damaged(self.place, what)
            case "error", message, hint:
                raise Error(message, hint)
        raise Conflict

    def _exchange(self, request: tuple[Any, ...]) -> Any:
        self._wait_for_interrupted()
        connection = self._take_connection()
        try:
            _send(connection, *request)
            reply = _receive(connection)
        except BaseException:
            self._interrupted.append(connection)
            raise
        self._idle.append(connection)
        return reply

    def _take_connection(self) -> socket.socket:
        with suppress(IndexError):
            return self._idle.pop()
        with ExitStack() as undo:
            connection = undo.enter_context(_new_socket())
            connection.connect(self._path)
            undo.pop_all()
        return connection

    def _wait_for_interrupted(self) -> None:
        """Waits for requests that Ctrl-C interrupted in this process. The launcher finishes each of
        them, and then closes its connection."""
        for connection in list(self._interrupted):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_WR)
                while connection.recv(1 << 16):
                    pass
            with suppress(ValueError):
                self._interrupted.remove(connection)
            connection.close()
