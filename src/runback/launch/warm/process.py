"""The caller's side of a warm process, and of its forks."""

from __future__ import annotations

import json
import os
import signal
import socket
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from runback.launch import handoff, launcher
from runback.launch.warm.server import READY, REQUEST, Setup
from runback.runtime.base.environment import runback_import_paths

_PROGRAM = os.path.join(handoff.BOOT_FOLDER, "runback_warm.py")
_SECONDS_TO_WARM = 120
_TRIES = 3


def _pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair(type=socket.SOCK_SEQPACKET)
    for end in pair:
        # The caller may have set a default timeout.
        end.settimeout(None)
    return pair


def _hear(line: socket.socket) -> bytes:
    try:
        return line.recv(64)
    except OSError:
        return b""


class Fork:
    def __init__(self, line: socket.socket, pid: int) -> None:
        self._line, self._pid, self._has_ended = line, pid, False

    def wait(self) -> int:
        with self._line:
            status = _hear(self._line)
            self._has_ended = True
        # The kernel kills a fork whose warm process has died.
        return int(status or -signal.SIGKILL)

    def send_signal(self, number: int) -> None:
        if not self._has_ended:
            with suppress(ProcessLookupError):
                os.kill(self._pid, number)


class WarmProcess:
    def __init__(
        self, setup: Setup, options: Sequence[str], how: launcher.AgentCommand, root: Path
    ):
        self._setup, self._options, self._how, self._root = setup, options, how, root
        self._control: socket.socket | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._is_closed = False
        self._lock, self._settled = threading.Lock(), threading.Event()
        # A process dies with the thread that started it, so that thread must be its own.
        self._keeper = threading.Thread(target=self._keep, daemon=True)
        self._keeper.start()

    def fork(self, folder: Path, directory: str, words: Sequence[str]) -> Fork | None:
        """None if the job has not begun, and will not."""
        self._settled.wait()
        (folder / REQUEST).write_bytes(b"\0".join(map(os.fsencode, (directory, *words))))
        line, theirs = _pair()
        with theirs, self._lock, suppress(OSError):
            if self._control:
                socket.send_fds(self._control, [bytes(folder)], [theirs.fileno()])
        if int(pid := _hear(line) or 0) > 1:
            return Fork(line, int(pid))
        line.close()
        return None

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._control:
                self._control.shutdown(socket.SHUT_RDWR)
            elif self._process:
                self._process.kill()
        self._keeper.join()

    def _keep(self) -> None:
        setup = self._setup
        try:
            for _ in range(_TRIES):
                safe = self._serve(setup)
                if not safe.isdigit():
                    break
                plan = replace(setup.plan, imports=setup.plan.imports[: int(safe)])
                setup = replace(setup, plan=plan)
        except OSError:
            pass
        finally:
            self._settled.set()

    def _serve(self, setup: Setup) -> bytes:
        """Stays until the process has ended, and gives its answer to the plan."""
        control, theirs = _pair()
        with control, theirs, tempfile.NamedTemporaryFile(dir=self._root) as file:
            Path(file.name).write_bytes(msgspec.msgpack.encode(setup))
            with self._lock:
                if self._is_closed:
                    return b""
                process = self._process = self._start(setup, theirs.fileno(), file.name)
            theirs.close()
            control.settimeout(_SECONDS_TO_WARM)
            if (answer := _hear(control)) == READY:
                with self._lock:
                    self._control = control
                self._settled.set()
            else:
                process.kill()
            process.wait()
            with self._lock:
                self._control = None
        return answer

    def _start(self, setup: Setup, control: int, file: str) -> subprocess.Popen[bytes]:
        with ExitStack() as stack:
            # What an import prints is caught, so that it is known and not shown twice.
            output = stack.enter_context(tempfile.TemporaryFile(dir=self._root))
            stack.callback(os.close, errors := os.dup(2))
            words = (json.dumps(runback_import_paths()), str(control), str(errors), file)
            return subprocess.Popen(
                [setup.plan.executable, *self._options, _PROGRAM, *words],
                cwd=self._how.directory,
                env={**os.environ, **self._how.environment, **setup.plan.environment},
                stdout=output,
                stderr=output,
                pass_fds=(control, errors),
            )
