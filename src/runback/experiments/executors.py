"""Where the forks of an experiment run. This is the one seam for another engine."""

from __future__ import annotations

import os
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Protocol

from runback.core.errors import Error
from runback.core.log.recording import Recording
from runback.experiments import rerun
from runback.experiments.changing import Functions
from runback.launch.supervision import Output
from runback.launch.warm import Warm
from runback.runtime.base.specs import Job, RunReport


class Executor(Protocol):
    width: int
    """How many jobs it takes at once."""

    def run(self, job: Job, recording: Recording) -> RunReport:
        """Carries out a replay or a fork, and returns when the store has it. It is called from
        several threads. It raises `Lost` if the job's worker was, and `Outage` if no job can be
        run any more."""


class SingleForkExecutor:
    """For a single fork, whose output the user wants to see."""

    width = 1

    def __init__(
        self, agent: Callable[..., Any] | None, stdout: Output, functions: Functions
    ) -> None:
        self._agent, self._stdout, self._functions = agent, stdout, functions

    def run(self, job: Job, recording: Recording) -> RunReport:
        agent = rerun.local_agent(job, recording, self._agent)
        return rerun.rerun(job, recording, agent, self._stdout, self._functions)


class _Local:
    def __init__(
        self, width: int, warm: Warm, agent: Callable[..., Any] | None, functions: Functions
    ) -> None:
        self.width, self._warm, self._agent, self._functions = width, warm, agent, functions
        self._in_scratch = threading.Lock()

    def run(self, job: Job, recording: Recording) -> RunReport:
        agent = rerun.local_agent(job, recording, self._agent)
        # A process has one working folder.
        with self._in_scratch if agent and recording.workspace else nullcontext():
            launch = self._warm.run_again
            return rerun.rerun(job, recording, agent, subprocess.DEVNULL, self._functions, launch)


@contextmanager
def open_executor(
    engine: str,
    width: int | None,
    agent: Callable[..., Any] | None,
    functions: Functions,
    seconds: float | None = None,
    *,
    store: str,
    address: str | None = None,
) -> Iterator[Executor]:
    """`seconds` is what a job in a process of its own may take, and `address` is a cluster's."""
    if engine not in ("local", "ray"):
        raise Error(f"There is no engine {engine!r}.", "Use --engine local or --engine ray.")
    if address and engine != "ray":
        raise Error("--ray-address is for the engine ray.", "Add: --engine ray")
    if width is not None and width < 1:
        raise Error(f"{width} jobs cannot do anything.", "Give --jobs 1 or more.")
    if seconds is not None and not seconds > 0:
        raise Error(f"No fork is done in {seconds} seconds.", "Give a --fork-timeout above 0.")
    if engine == "ray":
        from runback.experiments.cluster.executor import open_cluster, require_importable

        require_importable(agent, functions)
        with open_cluster(address, store, width, seconds) as cluster:
            yield cluster
        return
    with Warm(seconds) as warm:
        yield _Local(width or min(2 * (os.cpu_count() or 1), 8), warm, agent, functions)
