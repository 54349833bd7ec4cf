"""The caller's side of a warm process."""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import msgspec
from msgspec.structs import replace

from runback.launch import forking, handoff, launcher
from runback.launch.warm.server import READY, Setup
from runback.runtime.base import log
from runback.runtime.base.environment import runback_import_paths

_PROGRAM = os.path.join(handoff.BOOT_FOLDER, "runback_warm.py")
_SECONDS_TO_WARM = 120
_TRIES = 3


class WarmProcess:
    def __init__(
        self, setup: Setup, options: Sequence[str], how: launcher.AgentCommand, root: Path
    ):
        self._setup, self._options, self._how, self._root = setup, options, how, root
        self._client: forking.ForkClient | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._is_closed = False
        self._lock, self._settled = threading.Lock(), threading.Event()
        # A process dies with the thread that started it, so that thread must be its own.
        self._keeper = threading.Thread(target=self._keep, daemon=True)
        self._keeper.start()

    def client(self) -> forking.ForkClient | None:
        """Waits for the libraries to load. Returns None if the process has failed or ended."""
        self._settled.wait()
        return self._client

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._client:
                self._client.close()
            elif self._process:
                self._process.kill()
        self._keeper.join()

    def _keep(self) -> None:
        setup = self._setup
        try:
            for _ in range(_TRIES):
                safe, _, reason = self._serve(setup).decode().partition(" ")
                if not safe.isdigit():
                    break
                for stopped in setup.plan.imports[int(safe) :][:1]:
                    log.debug("%s cannot be preloaded: %s", stopped.name, reason)
                plan = replace(setup.plan, imports=setup.plan.imports[: int(safe)])
                setup = replace(setup, plan=plan)
        except OSError:
            pass
        finally:
            self._settled.set()

    def _serve(self, setup: Setup) -> bytes:
        """Stays until the process has ended, and gives its answer to the plan."""
        control, theirs = forking.socket_pair()
        with control, theirs, tempfile.NamedTemporaryFile(dir=self._root) as file:
            Path(file.name).write_bytes(msgspec.msgpack.encode(setup))
            with self._lock:
                if self._is_closed:
                    return b""
                process = self._process = self._start(setup, theirs.fileno(), file.name)
            theirs.close()
            control.settimeout(_SECONDS_TO_WARM)
            answer = forking.receive(control)
            if answer == READY:
                with self._lock:
                    self._client = forking.ForkClient(control)
                self._settled.set()
            else:
                process.kill()
            process.wait()
            with self._lock:
                if self._client:
                    self._client.close()
                self._client = None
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
