"""Executors run the forks of an experiment. Another engine only has to implement `Executor`."""

from __future__ import annotations

import os
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from msgspec.structs import replace

from runback.core.errors import Error
from runback.core.log.recording import Recording
from runback.experiments import rerun
from runback.experiments.base_code import BaseCode
from runback.experiments.changing import Functions
from runback.launch.supervision import Output
from runback.runtime.base.specs import ExperimentSpec, RunReport

if TYPE_CHECKING:
    from runback.launch.warm import Warm


class Executor(Protocol):
    width: int
    """How many jobs can run at once."""

    def run(self, spec: ExperimentSpec, recording: Recording) -> RunReport:
        """Runs a replay or a fork, and returns once it is stored. Several threads call this.

        Raises `Lost` if the worker was lost, and `Outage` if no more jobs can be run.
        """


class SingleForkExecutor:
    """Runs one fork, and shows its output to the user."""

    width = 1

    def __init__(
        self, agent: Callable[..., Any] | None, stdout: Output, functions: Functions
    ) -> None:
        self._agent = agent
        self._stdout = stdout
        self._functions = functions

    def run(self, spec: ExperimentSpec, recording: Recording) -> RunReport:
        agent = rerun.local_agent(spec, recording, self._agent)
        return rerun.rerun(spec, recording, agent, self._stdout, self._functions)


class _LocalExecutor:
    def __init__(
        self, width: int, warm: Warm, agent: Callable[..., Any] | None, functions: Functions
    ) -> None:
        self.width = width
        self._warm = warm
        self._agent = agent
        self._functions = functions
        self._in_scratch = threading.Lock()

    def run(self, spec: ExperimentSpec, recording: Recording) -> RunReport:
        agent = rerun.local_agent(spec, recording, self._agent)
        # A fork in this process changes the working directory, so such forks run one at a time.
        with self._in_scratch if agent and recording.workspace else nullcontext():
            launch = self._warm.run_again
            return rerun.rerun(spec, recording, agent, subprocess.DEVNULL, self._functions, launch)


class _BaseExecutor:
    """Runs each job in the copy of an earlier commit, and so always in a process of its own."""

    def __init__(
        self, width: int, warm: Warm, base: BaseCode, agent: Callable[..., Any] | None
    ) -> None:
        self.width = width
        self._warm = warm
        self._base = base
        self._agent = agent

    def run(self, spec: ExperimentSpec, recording: Recording) -> RunReport:
        paths = self._base.paths
        if self._agent and recording.is_foreign and not spec.command:
            from runback.launch.named_agent import command_for

            # The function that a bundle names is never loaded, so the user's own is looked up.
            spec = replace(spec, command=command_for(self._agent))
        self._base.require_inside(recording, spec.command)
        command = tuple(map(paths.moved, spec.command))
        spec = replace(spec, worker_paths=paths, is_base=True, command=command)
        recording = replace(recording, worker_paths=paths)
        return rerun.rerun(spec, recording, None, subprocess.DEVNULL, None, self._warm.run_again)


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
    base: BaseCode | None = None,
) -> Iterator[Executor]:
    """`seconds` limits each job that has its own process. `address` is that of a Ray cluster.

    With `base`, the jobs run that code instead of the working tree's.
    """
    if engine not in ("local", "ray"):
        raise Error(f"There is no engine {engine!r}.", 'Use `engine="local"` or `engine="ray"`.')
    if address and engine != "ray":
        raise Error("`ray_address=` needs the Ray engine.", 'Add `engine="ray"`.')
    if width is not None and width < 1:
        raise Error(f"Forks cannot run with {width} jobs.", "Use `jobs=1` or more.")
    if seconds is not None and not seconds > 0:
        raise Error(f"No fork can finish in {seconds} seconds.", "Set `fork_timeout=` above 0.")
    if engine == "ray":
        from runback.experiments.cluster.executor import open_cluster, require_importable

        require_importable(agent, functions)
        code = Path(base.paths.moved(os.getcwd())) if base else None
        with open_cluster(address, store, width, seconds, code) as cluster:
            yield cluster
        return
    # This loads all of the capture code, which a reader of runs does not need.
    from runback.launch.warm import Warm

    with Warm(seconds) as warm:
        width = width or min(2 * (os.cpu_count() or 1), 8)
        if base:
            yield _BaseExecutor(width, warm, base, agent)
        else:
            yield _LocalExecutor(width, warm, agent, functions)
