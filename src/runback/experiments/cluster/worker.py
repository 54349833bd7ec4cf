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
from runback.experiments.cluster.messages import PROJECT, Briefing, Complaint, Result
from runback.launch.warm import Warm
from runback.runtime.base.redacting import redactor_for
from runback.runtime.base.specs import Job, RunReport
from runback.store import open_store, use_relay
from runback.store.reader import load

_MAX_PRINTED = 1 << 16


class Worker:
    """Nothing is raised to Ray, which would write it to its logs unredacted."""

    def begin(self, briefing: bytes) -> bytes:
        """Gives a `Complaint` if this machine cannot do the work, and otherwise null."""
        told, machine = msgspec.json.decode(briefing, type=Briefing), platform.node()
        complaint = told.bars(machine)
        try:
            if not complaint:
                self._settle_in(told)
        except Exception as problem:
            message, hint = _complaint(problem)
            complaint = Complaint(f"The worker on {machine} cannot begin: {message}", hint)
        return msgspec.json.encode(complaint)

    def run(self, job: bytes) -> bytes:
        """Gives a `Result`."""
        try:
            result = Result(self._run(msgspec.json.decode(job, type=Job)))
        except Exception as problem:
            result = Result(complaint=_complaint(problem))
        return msgspec.json.encode(replace(result, printed=self._errors.take()))

    def ping(self) -> None:
        pass

    def end(self) -> None:
        self._stack.close()

    def _settle_in(self, told: Briefing) -> None:
        self._stack, self._errors = ExitStack(), _StandardError()
        if (own := version("runback")) != told.version:
            raise Error(f"It has Runback {own}.", f"Install Runback {told.version} on every node.")
        os.chdir(PROJECT)
        copy = os.getcwd()
        self._shipment = PathMapping(told.root, copy, told.root, copy)
        paths = [os.path.normpath(os.path.join(copy, path)) for path in told.paths]
        os.environ["PYTHONPATH"] = os.pathsep.join([*paths, *_inherited_paths(copy)])
        sys.path += paths
        if told.relay:
            use_relay(told.store, told.relay)
        try:
            open_store(told.store).run("")
        except Error as error:
            hint = "Every worker has to reach the store, with a password from its own environment."
            raise Error(error.message, hint) from None
        self._warm = self._stack.enter_context(Warm(told.seconds))

    def _run(self, job: Job) -> RunReport:
        assert job.source
        worker_paths, move = self._shipment, self._shipment.moved
        recording = replace(load(open_store(job.store), job.source), worker_paths=worker_paths)
        if change := job.change:
            tools = {name: move(tool) for name, tool in change.tools.items()}
            change = replace(change, tools=tools, policy=change.policy and move(change.policy))
        job = replace(
            job, worker_paths=worker_paths, change=change, command=tuple(map(move, job.command))
        )
        return rerun.rerun(job, recording, None, subprocess.DEVNULL, None, self._warm.run_again)


def _inherited_paths(copy: str) -> list[str]:
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return [path for path in paths if path and os.path.realpath(path) != os.path.dirname(copy)]


def _complaint(problem: Exception) -> Complaint:
    error = problem if isinstance(problem, Error) else Error(f"{type(problem).__name__}: {problem}")
    return Complaint(*map(redactor_for().redact_text, (error.message, error.hint)))


class _StandardError:
    """Takes what agents write there, which may quote a key, away from Ray's logs."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._lock, self._taken = threading.Lock(), 0
        os.dup2(self._file.fileno(), 2)

    def take(self) -> str:
        """The whole lines that are new: half a key would not be recognised."""
        with self._lock:
            descriptor = self._file.fileno()
            new = os.pread(descriptor, os.fstat(descriptor).st_size - self._taken, self._taken)
            new = new[: new.rfind(b"\n") + 1]
            self._taken += len(new)
        return (
            redactor_for().redact_text(new.decode(errors="replace"))[-_MAX_PRINTED:] if new else ""
        )
