"""Runs the forks, experiments, resumes and rollbacks of pages, which outlast a request."""

from __future__ import annotations

import secrets
import subprocess
import sys
import threading
from contextlib import suppress
from typing import IO

import msgspec

from runback.core.errors import Error
from runback.core.records import Run
from runback.query.overview import obstacle_to_running
from runback.store import with_secrets
from runback.viewer.experimenting import Progress
from runback.viewer.worker import TaskResult, TaskSpec

_AT_ONCE = 8
_REMEMBERED = 200


class Task:
    def __init__(self, store: str, spec: TaskSpec) -> None:
        self.id = secrets.token_hex(6)
        self.spec = spec
        self.result: TaskResult | None = None
        self.progress = Progress()
        self.is_stopped = False
        self._input: IO[bytes] | None = None
        self._thread = threading.Thread(target=self._work, args=[store], daemon=True)
        self._thread.start()

    def wait(self, seconds: float) -> TaskResult | None:
        self._thread.join(seconds)
        return self.result

    def stop(self) -> None:
        """Ends an experiment and all of its forks. `result` is set once they have ended."""
        if self.result is None:
            self.is_stopped = True
        if self._input:
            with suppress(OSError):
                self._input.close()

    def _work(self, store: str) -> None:
        hint = "The terminal that runs the viewer may say why."
        result = TaskResult(problem="The task's process ended without a result.", hint=hint)
        # Without -P, a file in the working folder could take the place of a library.
        command = [sys.executable, "-P", "-m", "runback.viewer.worker"]
        has_group = self.spec.experiment is not None
        with (
            suppress(OSError, ValueError, msgspec.MsgspecError),
            subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=has_group
            ) as process,
        ):
            assert process.stdin and process.stdout
            process.stdin.write(msgspec.json.encode((with_secrets(store), self.spec)) + b"\n")
            process.stdin.flush()
            self._input = process.stdin
            if self.is_stopped:
                self.stop()
            for line in process.stdout:
                message = msgspec.json.decode(line, type=Progress | TaskResult)
                if isinstance(message, Progress):
                    self.progress = message
                else:
                    result = message
        self.result = result


class Tasks:
    def __init__(self, store: str) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._known: dict[str, Task] = {}

    def start(self, run: Run, spec: TaskSpec) -> Task:
        if obstacle := obstacle_to_running(run):
            raise Error(obstacle)
        return self.launch(spec)

    def launch(self, spec: TaskSpec) -> Task:
        """Returns the same task if it is still running, so that a double click does no harm."""
        with self._lock:
            running = self.running()
            if same := next((task for task in running if task.spec == spec), None):
                return same
            if len(running) >= _AT_ONCE:
                raise Error(f"{len(running)} tasks are running already.", "Wait for one to end.")
            task = Task(self._store, spec)
            kept = [*list(self._known.values())[-_REMEMBERED:], *running, task]
            self._known = {each.id: each for each in kept}
            return task

    def get(self, id: str) -> Task | None:
        return self._known.get(id)

    def running(self) -> list[Task]:
        return [task for task in self._known.values() if task.result is None]
