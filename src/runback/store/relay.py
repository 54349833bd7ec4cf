"""Lets an agent's process use its launcher's connections to a database, over a Unix socket.

So the agent's process is handed no password and loads no driver, a hundred forks share one pool,
and a replay reads its recording although it is cut off from the network. The socket lies in a
folder that only this user can enter.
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
from runback.store.database import Concurrent, Conflict, Damaged, Database, Statement

_LONGEST_FOLDER = 70
"""A socket's whole path may have about 100 bytes."""


def _send(line: socket.socket, *message: Any) -> None:
    data = msgspec.msgpack.encode(message)
    line.sendall(len(data).to_bytes(8) + data, getattr(socket, "MSG_NOSIGNAL", 0))


def _receive(line: socket.socket) -> Any:
    return msgspec.msgpack.decode(_exactly(line, int.from_bytes(_exactly(line, 8))))


def _exactly(line: socket.socket, size: int) -> bytearray:
    rest = memoryview(data := bytearray(size))
    while rest:
        if not (count := line.recv_into(rest)):
            raise ConnectionResetError
        rest = rest[count:]
    return data


def _new_line() -> socket.socket:
    line = socket.socket(socket.AF_UNIX)
    # The agent may have set a default.
    line.settimeout(None)
    return line


class RelayServer:
    """The launcher's end."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._lines: set[socket.socket] = set()
        self._changed = threading.Condition()
        self._is_closed = False
        self._stack = ExitStack()
        within = "/tmp" if len(os.fsencode(tempfile.gettempdir())) > _LONGEST_FOLDER else None
        folder = self._stack.enter_context(tempfile.TemporaryDirectory("", "runback-", within))
        self.path = os.path.join(folder, "store")
        listener = _new_line()
        listener.bind(self.path)
        listener.listen(socket.SOMAXCONN)
        _thread.start_new_thread(self._accept, (listener,))

    def close(self) -> None:
        """Returns once no write of the agent's is still on its way to the database."""
        with self._stack, self._changed:
            if not self._is_closed:
                self._is_closed = True
                # Closing the listener would not wake the thread that waits on it.
                with suppress(OSError), _new_line() as line:
                    line.connect(self.path)
            for line in self._lines:
                with suppress(OSError):
                    line.shutdown(socket.SHUT_RDWR)
            self._changed.wait_for(lambda: not self._lines)

    def _accept(self, listener: socket.socket) -> None:
        with listener, suppress(OSError):
            while True:
                line, _ = listener.accept()
                with self._changed:
                    if self._is_closed:
                        return line.close()
                    self._lines.add(line)
                _thread.start_new_thread(self._serve, (line,))

    def _serve(self, line: socket.socket) -> None:
        try:
            line.settimeout(None)
            with suppress(OSError):
                while True:
                    _send(line, *self._answer(*_receive(line)))
        finally:
            with self._changed:
                self._lines.remove(line)
                line.close()
                self._changed.notify_all()

    def _answer(self, verb: str, *arguments: Any) -> tuple[Any, ...]:
        database = self._database
        try:
            match verb, arguments:
                case "write", (statements, is_concurrent):
                    database.write(Concurrent(statements) if is_concurrent else statements)
                    return "done", None
                case "compact", (is_erasure,):
                    return "done", database.compact(is_erasure=is_erasure)
                case _:
                    return "done", getattr(database, verb)(*arguments)
        except Conflict:
            return ("conflict",)
        except Damaged as damage:
            return "damaged", damage.what
        except Error as error:
            return "error", error.message, error.hint


class RelayClient:
    """The agent's end: a `Database`."""

    def __init__(self, place: str, path: str) -> None:
        self.place, self._path = place, path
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
        for lines in (self._idle, self._interrupted):
            while lines:
                lines.pop().close()

    def _call(self, *request: Any) -> Any:
        try:
            answer = self._exchange(request)
        except OSError:
            raise Error(
                f"The store at {self.place} cannot be reached: the runback command has ended.",
                "Keep the agent in the foreground, so that the command stays.",
            ) from None
        match answer:
            case "done", result:
                return result
            case "damaged", what:
                raise Damaged(self.place, what)
            case "error", message, hint:
                raise Error(message, hint)
        raise Conflict

    def _exchange(self, request: tuple[Any, ...]) -> Any:
        self._wait_for_interrupted()
        line = self._line()
        try:
            _send(line, *request)
            answer = _receive(line)
        except BaseException:
            self._interrupted.append(line)
            raise
        self._idle.append(line)
        return answer

    def _line(self) -> socket.socket:
        with suppress(IndexError):
            return self._idle.pop()
        with ExitStack() as undo:
            line = undo.enter_context(_new_line())
            line.connect(self._path)
            undo.pop_all()
        return line

    def _wait_for_interrupted(self) -> None:
        """The launcher goes on with a write that Ctrl-C cut short here, and then hangs up."""
        for line in list(self._interrupted):
            with suppress(OSError):
                line.shutdown(socket.SHUT_WR)
                while line.recv(1 << 16):
                    pass
            with suppress(ValueError):
                self._interrupted.remove(line)
            line.close()
