"""Keeps workers on the cluster, and gives each request to the next free one.

Ray is told never to retry a call. Whether a job may run again depends on its journal, which only
the caller can fence and read.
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
    JOBS_PER_WORKER,
    ErrorMessage,
    Failure,
    JobRequest,
    JobResponse,
    Result,
    WorkerConfig,
)
from runback.experiments.cluster.worker import Worker
from runback.experiments.worker_failures import TRIES

_SECONDS_WITHOUT_WORKERS = 300
"""Enough for an autoscaler to bring a machine up."""
_SECONDS_TO_END = 5
_POLL_INTERVAL = 0.2

_Actor: Any = ray.remote(
    num_cpus=1,
    max_concurrency=JOBS_PER_WORKER + 1,
    max_restarts=0,
    max_task_retries=0,
    scheduling_strategy="SPREAD",
)(Worker)


class WorkerPool:
    def __init__(
        self, worker_config: WorkerConfig, tell: Callable[[JobResponse | Failure], None]
    ) -> None:
        self.requests: queue.SimpleQueue[JobRequest] = queue.SimpleQueue()
        self._worker_config = msgspec.json.encode(worker_config)
        self._tell = tell
        self._working: set[Any] = set()
        self._has_started = threading.Event()
        self._is_over = threading.Event()

    def begin(self, size: int) -> None:
        """Returns once one worker is ready. The others join as the cluster finds room for them."""
        for work in (self._watch, *[self._keep_a_worker] * size):
            threading.Thread(target=self._or_fail, args=[work], daemon=True).start()
        self._has_started.wait()

    def end(self) -> None:
        """Lets the workers stop their agents and remove their files."""
        self._is_over.set()
        if calls := [actor.end.remote() for actor in list(self._working)]:
            ray.wait(calls, num_returns=len(calls), timeout=_SECONDS_TO_END)

    def _or_fail(self, work: Callable[..., None], *arguments: object) -> None:
        try:
            work(*arguments)
        except Exception as problem:
            self._fail(ErrorMessage(f"The Ray cluster failed: {cause_of(problem)}"))

    def _fail(self, error: ErrorMessage) -> None:
        if not self._is_over.is_set():
            self._is_over.set()
            self._tell(Failure(error))
            self._has_started.set()

    def _watch(self) -> None:
        last = time.monotonic()
        while not self._is_over.wait(_POLL_INTERVAL):
            if self._working:
                last = time.monotonic()
            if time.monotonic() - last > _SECONDS_WITHOUT_WORKERS:
                what = (
                    f"The Ray cluster has had no free CPU for {_SECONDS_WITHOUT_WORKERS} seconds."
                )
                self._fail(ErrorMessage(what, "See why with: ray status"))

    def _keep_a_worker(self) -> None:
        while not self._is_over.is_set():
            actor = self._start_worker()
            if not actor:
                return
            self._working.add(actor)
            self._has_started.set()
            is_lost = threading.Event()
            for _ in range(JOBS_PER_WORKER):
                arguments = self._serve, actor, is_lost
                threading.Thread(target=self._or_fail, args=arguments, daemon=True).start()
            is_lost.wait()
            self._working.remove(actor)
            ray.kill(actor)

    def _start_worker(self) -> Any:
        for _ in range(TRIES):
            actor = _Actor.remote()
            try:
                response = ray.get(actor.begin.remote(self._worker_config))
            except RayError as problem:
                ray.kill(actor)
                what = f"A worker could not be started on the Ray cluster: {cause_of(problem)}"
                error = ErrorMessage(what, "Every node needs Runback and the agent's packages.")
                continue
            refusal = msgspec.json.decode(response, type=ErrorMessage | None)
            if not refusal:
                return actor
            error = refusal
            break
        self._fail(error)
        return None

    def _serve(self, actor: Any, is_lost: threading.Event) -> None:
        while not is_lost.is_set():
            request = self.requests.get()
            # A worker that was lost while idle must not cost the job one of its tries.
            if is_lost.is_set() or not _is_alive(actor):
                self.requests.put(request)
                break
            result = _run_on(actor, request)
            self._tell(JobResponse(request.number, result))
            if result is None:
                break
        is_lost.set()


def _run_on(actor: Any, request: JobRequest) -> Result | None:
    with suppress(RayError):
        response = ray.get(actor.run.remote(msgspec.json.encode(request.spec)))
        result = msgspec.json.decode(response, type=Result)
        if result.report and result.report.died is None:
            return result
        # A dying worker loses its agents first, and may still report that as their failure.
        time.sleep(_POLL_INTERVAL)
        return result if _is_alive(actor) else None
    return None


def _is_alive(actor: Any) -> bool:
    try:
        ray.get(actor.ping.remote())
    except RayError:
        return False
    return True


def cause_of(problem: BaseException) -> str:
    """Ray's errors run to many lines, of which the last names the cause."""
    lines = str(problem).strip().splitlines()
    return lines[-1].strip() if lines else type(problem).__name__
