"""The forks, resumes and rollbacks that the page has started. They outlast any request."""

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
from runback.viewer.worker import Order, Result

_AT_ONCE = 8
_REMEMBERED = 200


class Task:
    def __init__(self, store: str, order: Order) -> None:
        self.id, self.order = secrets.token_hex(6), order
        self.result: Result | None = None
        self._thread = threading.Thread(target=self._work, args=[store], daemon=True)
        self._thread.start()

    def wait(self, seconds: float) -> Result | None:
        self._thread.join(seconds)
        return self.result

    def _work(self, store: str) -> None:
        # Without -P, a file in the working folder could take the place of a library.
        command = [sys.executable, "-P", "-m", "runback.viewer.worker"]
        try:
            given = msgspec.json.encode((with_secrets(store), self.order))
            done = subprocess.run(command, input=given, stdout=subprocess.PIPE, check=False)
            self.result = msgspec.json.decode(done.stdout, type=Result)
        except (OSError, ValueError, msgspec.MsgspecError):
            hint = "The terminal that runs the viewer may say why."
            self.result = Result(problem="Its process ended without an answer.", hint=hint)


class Tasks:
    def __init__(self, store: str) -> None:
        self._store, self._lock = store, threading.Lock()
        self._known: dict[str, Task] = {}

    def start(self, run: Run, order: Order) -> Task:
        """An order that is under way is not started again, so a double click does no harm."""
        if obstacle := obstacle_to_running(run._recording):
            raise Error(obstacle)
        with self._lock:
            going = [task for task in self._known.values() if task.result is None]
            if same := next((task for task in going if task.order == order), None):
                return same
            if len(going) >= _AT_ONCE:
                raise Error(f"{len(going)} agents are running already.", "Wait for one to end.")
            task = Task(self._store, order)
            kept = [*list(self._known.values())[-_REMEMBERED:], *going, task]
            self._known = {each.id: each for each in kept}
            return task

    def get(self, id: str) -> Task | None:
        return self._known.get(id)
