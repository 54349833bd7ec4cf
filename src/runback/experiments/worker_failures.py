"""Deals with a fork whose worker is lost.

A worker that no longer responds may still be running. So the fork's journal is closed from here
before anything is concluded from it. An effect is recorded before it starts, and the worker can
write nothing more, so the journal then lists every effect that the fork will ever start.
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
from runback.runtime.base.specs import ExperimentSpec, ForkSpec
from runback.store import Store, open_store
from runback.store.reader import load
from runback.store.sql import LeaseClaim
from runback.store.writer import Writer

TRIES = 3
"""How often a job is tried. The job itself may be what crashes the workers."""


@stored_as("runback.experiments.losses:Lost")
class Lost(Error):
    """The worker of one job is gone. Other jobs can continue."""

    def __init__(self, message: str, *, may_repeat: bool) -> None:
        super().__init__(message)
        self.may_repeat = may_repeat


@stored_as("runback.experiments.losses:Outage")
class Outage(Error):
    """No more jobs can be run. This says nothing about any run, and ends the experiment."""


def has_acted(fork: Recording) -> bool:
    return any(step.effect and fork.has_performed(step) for step in fork.records)


def write_off(spec: ExperimentSpec, parent: Recording) -> Lost:
    """Fences off the job's worker, and returns an error that says whether to try again."""
    what = "the fork's worker was lost"
    fork = _left_by(spec, parent) if isinstance(spec, ForkSpec) else None
    if fork and has_acted(fork):
        return Lost(f"{what} after it started an effect, which is not repeated", may_repeat=False)
    if parent.launch.is_proxied:
        return Lost(f"{what}, and the agent's own tools may have run", may_repeat=False)
    return Lost(f"{what}, {TRIES} times in a row", may_repeat=True)


def _left_by(spec: ForkSpec, parent: Recording) -> Recording | None:
    """Returns the fork's journal, if there is one, once nothing can be added to it."""
    store = open_store(spec.store)
    if not (spec.change.allow_effects or store.run(spec.run)):
        return None
    try:
        _take_id(store, spec, parent)
    except Error:
        if not store.run(spec.run):
            raise
    return fence(store, spec.run)


def fence(store: Store, run: str) -> Recording:
    """Closes the fork if it is open, and returns its final recording."""
    while not (fork := load(store, run)).closing:
        try:
            _close(store, fork)
        except Error:
            # If the worker added an entry first, try again.
            if load(store, run).length == fork.length:
                raise
    return fork


def _take_id(store: Store, spec: ForkSpec, parent: Recording) -> None:
    """Creates the fork, so that a worker which has not started it yet finds its id in use."""
    branch = ForkPoint(parent.id, spec.change.at, parent.length, parent.link)
    tags = parent.opening.tags | spec.tags
    opening = replace(parent.opening, run=spec.run, started=now(), branch=branch, tags=tags)
    Writer.create(store, opening, (), claim=LeaseClaim("", "", 0), parent=parent)


def _close(store: Store, fork: Recording) -> None:
    writer = Writer.reopen(store, fork)
    settings = settings_of(fork)
    ending = Ending(RunDiagnostics(), {}, "interrupted", {}, now())
    writer.add(*ending.entry(settings, redactor_for(settings)))
    writer.commit()
