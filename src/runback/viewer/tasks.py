"""Runs the forks, resumes and rollbacks that a page starts, which outlast the HTTP request."""

from __future__ import annotations

import secrets
import subprocess
import sys
import threading

import msgspec

from runback.core.errors import Error
from runback.core.records import Run
from runback.query.overview import obstacle_to_running
from runback.store import with_secrets
from runback.viewer.worker import TaskResult, TaskSpec

_AT_ONCE = 8
_REMEMBERED = 200


class Task:
    def __init__(self, store: str, spec: TaskSpec) -> None:
        self.id = secrets.token_hex(6)
        self.spec = spec
        self.result: TaskResult | None = None
        self._thread = threading.Thread(target=self._work, args=[store], daemon=True)
        self._thread.start()

    def wait(self, seconds: float) -> TaskResult | None:
        self._thread.join(seconds)
        return self.result

    def _work(self, store: str) -> None:
        # Without -P, a file in the working folder could take the place of a library.
        command = [sys.executable, "-P", "-m", "runback.viewer.worker"]
        try:
            given = msgspec.json.encode((with_secrets(store), self.spec))
            done = subprocess.run(command, input=given, stdout=subprocess.PIPE, check=False)
            self.result = msgspec.json.decode(done.stdout, type=TaskResult)
        except (OSError, ValueError, msgspec.MsgspecError):
            hint = "The terminal that runs the viewer may say why."
            self.result = TaskResult(
                problem="The task's process ended without a result.", hint=hint
            )


class Tasks:
    def __init__(self, store: str) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._known: dict[str, Task] = {}

    def start(self, run: Run, spec: TaskSpec) -> Task:
        """Returns the same task if it is still running, so that a double click does no harm."""
        if obstacle := obstacle_to_running(run):
            raise Error(obstacle)
        with self._lock:
            running = [task for task in self._known.values() if task.result is None]
            if same := next((task for task in running if task.spec == spec), None):
                return same
            if len(running) >= _AT_ONCE:
                raise Error(f"{len(running)} agents are running already.", "Wait for one to end.")
            task = Task(self._store, spec)
            kept = [*list(self._known.values())[-_REMEMBERED:], *running, task]
            self._known = {each.id: each for each in kept}
            return task

    def get(self, id: str) -> Task | None:
        return self._known.get(id)
