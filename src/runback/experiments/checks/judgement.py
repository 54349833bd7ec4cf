"""What a check says of one run, and how long it may take to say it."""

from __future__ import annotations

import contextvars
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from runback.query.cost import Spending

_POLL_INTERVAL = 0.1


class Judgement(NamedTuple):
    verdict: str
    """`pass`, `fail`, or `unverifiable`."""
    reason: str | None = None
    """Why the verdict is `unverifiable`."""
    spent: Spending = Spending()
    """What a judge's model used."""
    steps: tuple[int, ...] = ()
    """The steps that a judge cited."""
    explanation: str | None = None
    """A judge's own words for its verdict."""


def broken(how: str) -> Judgement:
    return Judgement("unverifiable", f"the check {how}")


class TimeLimit(NamedTuple):
    seconds: float
    stop: threading.Event | None = None
    """Abandons the check, because Ctrl-C reaches neither a thread nor another session."""

    def waits(self) -> Iterator[float]:
        """Yields short times to wait, until the time is up or the check is abandoned."""
        deadline = time.monotonic() + self.seconds
        while not (self.stop and self.stop.is_set()):
            left = deadline - time.monotonic()
            if left <= 0:
                return
            yield min(left, _POLL_INTERVAL)

    def call(self, check: Callable[[], Judgement]) -> Judgement:
        """Calls the check in a thread. A thread cannot be killed, so one that hangs is left."""
        found: list[Judgement] = []

        def ask() -> None:
            try:
                found.append(check())
            except Exception as problem:
                found.append(broken(f"raised {problem!r}"))

        thread = threading.Thread(target=contextvars.copy_context().run, args=[ask], daemon=True)
        thread.start()
        for seconds in self.waits():
            thread.join(seconds)
            if found:
                return found[0]
        return self.exceeded()

    def exceeded(self) -> Judgement:
        if self.stop and self.stop.is_set():
            return broken("was interrupted")
        return broken(f"took over {self.seconds:g} seconds")
