"""The messages between the caller, the driver and the workers.

No message holds the store's password, or any variable of the caller's environment.
"""

from __future__ import annotations

from typing import NamedTuple

import msgspec

from runback.runtime.base.specs import ExperimentSpec, RunReport

JOBS_PER_WORKER = 2
"""The jobs that one worker runs at once, on one core: a fork mostly waits for a model."""
PROJECT = "project"
"""The shipped folder's name. Ray puts the folder above it on the worker's own search path."""


class ErrorMessage(NamedTuple):
    message: str
    hint: str = ""


class WorkerConfig(msgspec.Struct, frozen=True):
    """The first message to every worker."""

    version: str
    store: str
    machine: str | None
    """If the store is a folder, the only machine that can reach it."""
    relay: str | None
    """The socket through which a local cluster uses the caller's database connections."""
    root: str
    """The caller's folder, of which the worker has a copy."""
    paths: tuple[str, ...]
    """The folders within it from which the caller imports."""
    seconds: float | None

    def error_for(self, machine: str) -> ErrorMessage | None:
        """Returns an error if a worker on `machine` cannot reach the store."""
        if self.machine in (None, machine):
            return None
        return ErrorMessage(
            f"The store {self.store} is a SQLite folder, which works on one machine only, and the "
            f"cluster has a worker on {machine}.",
            "Use a postgresql:// store that every worker can reach.",
        )


class DriverConfig(msgspec.Struct, frozen=True):
    """The first message to the driver."""

    address: str | None
    """None to start a cluster on this machine."""
    package: str
    folder: str
    """The folder for Ray's own files."""
    width: int | None
    worker_config: WorkerConfig


class JobRequest(msgspec.Struct, frozen=True):
    number: int
    spec: ExperimentSpec


class Result(msgspec.Struct, frozen=True):
    """A worker's result for one job."""

    report: RunReport | None = None
    error: ErrorMessage | None = None
    printed: str = ""
    """What agents have written to standard error there, since the last result."""


class Ready(msgspec.Struct, frozen=True, tag=True):
    width: int


class JobResponse(msgspec.Struct, frozen=True, tag=True):
    number: int
    result: Result | None
    """None if the worker was lost."""


class Failure(msgspec.Struct, frozen=True, tag=True):
    """The driver's last message, after a fatal error."""

    error: ErrorMessage
