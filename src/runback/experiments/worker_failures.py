"""What becomes of a fork whose worker is lost.

A worker that no longer answers may still be running. So before anything is concluded from the
fork's journal, that journal is closed from here. An effect's intent is written before it starts,
and the worker can write no more, so the effects that it holds by then are all that there will be.
"""

from __future__ import annotations

from msgspec.structs import replace

from runback.core.errors import Error
from runback.core.log.diagnostics import RunDiagnostics
from runback.core.log.ending import Ending
from runback.core.log.entries import ForkPoint
from runback.core.log.recording import Recording
from runback.core.stored_names import stored_as
from runback.runtime.base.clock import now
from runback.runtime.base.redacting import redactor_for, settings_of
from runback.runtime.base.specs import Job
from runback.store import Store, open_store
from runback.store.reader import load
from runback.store.sql import LeaseClaim
from runback.store.writer import Writer

TRIES = 3
"""How many workers one job may cost: it may be the job that brings them down."""


@stored_as("runback.experiments.losses:Lost")
class Lost(Error):
    """The worker of one job is gone, and others can go on."""

    def __init__(self, message: str, *, may_repeat: bool) -> None:
        super().__init__(message)
        self.may_repeat = may_repeat


@stored_as("runback.experiments.losses:Outage")
class Outage(Error):
    """No job can be run any more. That says nothing about any run, so it ends the experiment."""


def has_acted(fork: Recording) -> bool:
    return any(step.effect and fork.has_performed(step) for step in fork.records)


def write_off(job: Job, parent: Recording) -> Lost:
    """Fences the job's worker off, and says whether another may do the job again."""
    what, fork = "the fork's worker was lost", _left_by(job, parent)
    if fork and has_acted(fork):
        return Lost(f"{what} after it began an effect, which is not repeated", may_repeat=False)
    if parent.launch.is_proxied:
        return Lost(f"{what}, and the agent's own tools may have run", may_repeat=False)
    return Lost(f"{what}, {TRIES} times in a row", may_repeat=True)


def _left_by(job: Job, parent: Recording) -> Recording | None:
    """Gives the fork's journal, if there is one, once nothing can be added to it."""
    store = open_store(job.store)
    if not (job.change and (job.change.allow_effects or store.run(job.run))):
        return None
    try:
        _take_id(store, job, parent)
    except Error:
        if not store.run(job.run):
            raise
    return fence(store, job.run)


def fence(store: Store, run: str) -> Recording:
    """Closes the fork if it is open, and gives it as it then stands."""
    while not (fork := load(store, run)).closing:
        try:
            _close(store, fork)
        except Error:
            # Unless its worker got another entry in first.
            if load(store, run).length == fork.length:
                raise
    return fork


def _take_id(store: Store, job: Job, parent: Recording) -> None:
    """A worker that has yet to begin the fork then finds its id in use."""
    assert job.change
    branch = ForkPoint(parent.id, job.change.at, parent.length, parent.link)
    tags = parent.opening.tags | job.tags
    opening = replace(parent.opening, run=job.run, started=now(), branch=branch, tags=tags)
    Writer.create(store, opening, (), claim=LeaseClaim("", "", 0), parent=parent)


def _close(store: Store, fork: Recording) -> None:
    writer, settings = Writer.reopen(store, fork), settings_of(fork)
    ending = Ending(RunDiagnostics(), {}, "interrupted", {}, now())
    writer.add(*ending.entry(settings, redactor_for(settings)))
    writer.commit()
