"""What the caller, the driver and the workers tell each other. None of it holds the store's
password, or any variable of the caller's environment."""

from __future__ import annotations

from typing import NamedTuple

import msgspec

from runback.runtime.base.specs import Job, RunReport

LANES = 2
"""The jobs that one worker runs at once, on one core: a fork mostly waits for a model."""
PROJECT = "project"
"""The shipped folder's name. Ray puts the folder above it on the worker's own search path."""


class Complaint(NamedTuple):
    message: str
    hint: str = ""


class Briefing(msgspec.Struct, frozen=True):
    """What every worker is told first."""

    version: str
    store: str
    machine: str | None
    """The only one from which the store can be reached, if it is a folder."""
    relay: str | None
    """Where the caller lends its connections to a cluster that it started itself."""
    root: str
    """The caller's folder, of which the worker has a copy."""
    paths: tuple[str, ...]
    """The folders within it from which the caller imports."""
    seconds: float | None

    def bars(self, machine: str) -> Complaint | None:
        if self.machine in (None, machine):
            return None
        return Complaint(
            f"The store {self.store} is a SQLite folder, which works on one machine only, and the "
            f"cluster has a worker on {machine}.",
            "Use a postgresql:// store that every worker can reach.",
        )


class Setup(msgspec.Struct, frozen=True):
    """What the driver is told first."""

    address: str | None
    """None to start a cluster on this machine."""
    package: str
    folder: str
    """For Ray's own files."""
    width: int | None
    briefing: Briefing


class Order(msgspec.Struct, frozen=True):
    number: int
    job: Job


class Result(msgspec.Struct, frozen=True):
    """What a worker made of a job."""

    report: RunReport | None = None
    complaint: Complaint | None = None
    printed: str = ""
    """What agents have written to standard error there, since the last result."""


class Ready(msgspec.Struct, frozen=True, tag=True):
    width: int


class Answer(msgspec.Struct, frozen=True, tag=True):
    number: int
    result: Result | None
    """None if the worker was lost."""


class Failure(msgspec.Struct, frozen=True, tag=True):
    """The driver's last word."""

    complaint: Complaint
