"""Keeps workers on the cluster, and has whichever is free take the next order.

Ray is told never to repeat a call. Whether a job may be run again depends on its journal, which
only the caller can fence and read.
"""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
import ray
from ray.exceptions import RayError

from runback.experiments.cluster.messages import (
    LANES,
    Answer,
    Briefing,
    Complaint,
    Failure,
    Order,
    Result,
)
from runback.experiments.cluster.worker import Worker
from runback.experiments.worker_failures import TRIES

_SECONDS_WITHOUT_WORKERS = 300
"""Enough for an autoscaler to bring a machine up."""
_SECONDS_TO_END = 5
_TICK = 0.2

_Actor: Any = ray.remote(
    num_cpus=1,
    max_concurrency=LANES + 1,
    max_restarts=0,
    max_task_retries=0,
    scheduling_strategy="SPREAD",
)(Worker)


class WorkerPool:
    def __init__(self, briefing: Briefing, tell: Callable[[Answer | Failure], None]) -> None:
        self.orders: queue.SimpleQueue[Order] = queue.SimpleQueue()
        self._briefing, self._tell = msgspec.json.encode(briefing), tell
        self._working: set[Any] = set()
        self._has_begun, self._is_over = threading.Event(), threading.Event()

    def begin(self, size: int) -> None:
        """Returns once one worker is ready. The others join as the cluster finds room for them."""
        for work in (self._watch, *[self._keep_a_worker] * size):
            threading.Thread(target=self._or_fail, args=[work], daemon=True).start()
        self._has_begun.wait()

    def end(self) -> None:
        """Lets the workers stop their agents and remove their files."""
        self._is_over.set()
        if calls := [actor.end.remote() for actor in list(self._working)]:
            ray.wait(calls, num_returns=len(calls), timeout=_SECONDS_TO_END)

    def _or_fail(self, work: Callable[..., None], *arguments: object) -> None:
        try:
            work(*arguments)
        except Exception as problem:
            self._fail(Complaint(f"The Ray cluster failed: {cause_of(problem)}"))

    def _fail(self, complaint: Complaint) -> None:
        if not self._is_over.is_set():
            self._is_over.set()
            self._tell(Failure(complaint))
            self._has_begun.set()

    def _watch(self) -> None:
        last = time.monotonic()
        while not self._is_over.wait(_TICK):
            last = time.monotonic() if self._working else last
            if time.monotonic() - last > _SECONDS_WITHOUT_WORKERS:
                what = (
                    f"The Ray cluster has had no free CPU for {_SECONDS_WITHOUT_WORKERS} seconds."
                )
                self._fail(Complaint(what, "See why with: ray status"))

    def _keep_a_worker(self) -> None:
        while not self._is_over.is_set() and (actor := self._hire()):
            self._working.add(actor)
            self._has_begun.set()
            is_lost = threading.Event()
            for _ in range(LANES):
                arguments = self._serve, actor, is_lost
                threading.Thread(target=self._or_fail, args=arguments, daemon=True).start()
            is_lost.wait()
            self._working.remove(actor)
            ray.kill(actor)

    def _hire(self) -> Any:
        for _ in range(TRIES):
            actor = _Actor.remote()
            try:
                answer = ray.get(actor.begin.remote(self._briefing))
            except RayError as problem:
                ray.kill(actor)
                what = f"A worker could not be started on the Ray cluster: {cause_of(problem)}"
                complaint = Complaint(what, "Every node needs Runback and the agent's packages.")
                continue
            if not (refusal := msgspec.json.decode(answer, type=Complaint | None)):
                return actor
            complaint = refusal
            break
        self._fail(complaint)
        return None

    def _serve(self, actor: Any, is_lost: threading.Event) -> None:
        while not is_lost.is_set():
            order = self.orders.get()
            # A worker that was lost while idle must not cost the job one of its tries.
            if is_lost.is_set() or not _answers(actor):
                self.orders.put(order)
                break
            result = _carry_out(actor, order)
            self._tell(Answer(order.number, result))
            if result is None:
                break
        is_lost.set()


def _carry_out(actor: Any, order: Order) -> Result | None:
    with suppress(RayError):
        answer = ray.get(actor.run.remote(msgspec.json.encode(order.job)))
        result = msgspec.json.decode(answer, type=Result)
        if result.report and result.report.died is None:
            return result
        # A worker on its way down ends its agents first, and may live to blame them for it.
        time.sleep(_TICK)
        return result if _answers(actor) else None
    return None


def _answers(actor: Any) -> bool:
    try:
        ray.get(actor.ping.remote())
    except RayError:
        return False
    return True


def cause_of(problem: BaseException) -> str:
    """Ray's errors run to many lines, of which the last names the cause."""
    lines = str(problem).strip().splitlines()
    return lines[-1].strip() if lines else type(problem).__name__
