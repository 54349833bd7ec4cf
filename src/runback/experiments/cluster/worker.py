"""A Ray actor that runs jobs as the local engine does, in the shipped copy of the agent's code."""

from __future__ import annotations

import os
import platform
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack
from importlib.metadata import version

import msgspec
from msgspec.structs import replace

from runback.core.errors import Error
from runback.core.values.path_mapping import PathMapping
from runback.experiments import rerun
from runback.experiments.cluster.messages import PROJECT, ErrorMessage, Result, WorkerConfig
from runback.launch.warm import Warm
from runback.runtime.base.redacting import redactor_for
from runback.runtime.base.specs import ExperimentSpec, ForkSpec, RunReport
from runback.store import open_store, use_relay
from runback.store.reader import load

_MAX_PRINTED = 1 << 16


class Worker:
    """No exception is raised to Ray, which would write it to its logs unredacted."""

    def begin(self, worker_config: bytes) -> bytes:
        """Returns JSON: an `ErrorMessage` if this machine cannot do the work, or else null."""
        config = msgspec.json.decode(worker_config, type=WorkerConfig)
        machine = platform.node()
        error = config.error_for(machine)
        try:
            if not error:
                self._prepare(config)
        except Exception as problem:
            message, hint = _error_message(problem)
            error = ErrorMessage(f"The worker on {machine} cannot start: {message}", hint)
        return msgspec.json.encode(error)

    def run(self, spec: bytes) -> bytes:
        """Returns a `Result` as JSON."""
        try:
            result = Result(self._run(msgspec.json.decode(spec, type=ExperimentSpec)))
        except Exception as problem:
            result = Result(error=_error_message(problem))
        return msgspec.json.encode(replace(result, printed=self._errors.take()))

    def ping(self) -> None:
        pass

    def end(self) -> None:
        self._stack.close()

    def _prepare(self, config: WorkerConfig) -> None:
        self._stack = ExitStack()
        self._errors = _StandardError()
        own = version("runback")
        if own != config.version:
            raise Error(
                f"It has Runback {own}.", f"Install Runback {config.version} on every node."
            )
        os.chdir(PROJECT)
        copy = os.getcwd()
        self._paths = PathMapping(config.root, copy, config.root, copy)
        paths = [os.path.normpath(os.path.join(copy, path)) for path in config.paths]
        os.environ["PYTHONPATH"] = os.pathsep.join([*paths, *_inherited_paths(copy)])
        sys.path += paths
        if config.relay:
            use_relay(config.store, config.relay)
        try:
            open_store(config.store).run("")
        except Error as problem:
            hint = "Every worker has to reach the store, with a password from its own environment."
            raise Error(problem.message, hint) from None
        self._warm = self._stack.enter_context(Warm(config.seconds))

    def _run(self, spec: ExperimentSpec) -> RunReport:
        worker_paths = self._paths
        move = self._paths.moved
        recording = replace(load(open_store(spec.store), spec.source), worker_paths=worker_paths)
        if isinstance(spec, ForkSpec):
            change = spec.change
            tools = {name: move(tool) for name, tool in change.tools.items()}
            policy = move(change.policy) if change.policy else None
            spec = replace(spec, change=replace(change, tools=tools, policy=policy))
        spec = replace(spec, worker_paths=worker_paths, command=tuple(map(move, spec.command)))
        return rerun.rerun(spec, recording, None, subprocess.DEVNULL, None, self._warm.run_again)


def _inherited_paths(copy: str) -> list[str]:
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return [path for path in paths if path and os.path.realpath(path) != os.path.dirname(copy)]


def _error_message(problem: Exception) -> ErrorMessage:
    error = problem if isinstance(problem, Error) else Error(f"{type(problem).__name__}: {problem}")
    return ErrorMessage(*map(redactor_for().redact_text, (error.message, error.hint)))


class _StandardError:
    """Keeps the agents' standard error, which may quote a key, out of Ray's logs."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._lock = threading.Lock()
        self._taken = 0
        os.dup2(self._file.fileno(), 2)

    def take(self) -> str:
        """Returns the new lines. Only whole lines are taken, as half a key is not recognised."""
        with self._lock:
            descriptor = self._file.fileno()
            new = os.pread(descriptor, os.fstat(descriptor).st_size - self._taken, self._taken)
            new = new[: new.rfind(b"\n") + 1]
            self._taken += len(new)
        if not new:
            return ""
        return redactor_for().redact_text(new.decode(errors="replace"))[-_MAX_PRINTED:]
