"""Forks a run cold and from parked processes, and describes each fork for a comparison."""

import logging
import os
import re
import subprocess
from contextlib import contextmanager

import msgspec

from runback.core.codec import serialise
from runback.core.replay.changes import Change
from runback.launch import launcher
from runback.runtime.base import log
from runback.runtime.base.specs import ForkSpec, new_id
from runback.store import open_store
from runback.store.reader import load


def result(at, value):
    return Change(at=at, result=serialise(value))


def scout(warm, recording):
    """Makes the first run of its kind, which is always cold."""
    fork(warm, recording, Change(at=1, resample=True))


def fork(runner, recording, change):
    """Returns all that a fork reports and stores, except for its id, its times and its keys."""
    store = os.environ["RUNBACK_STORE"]
    spec = ForkSpec(store=store, run=new_id(), source=recording.id, change=change)
    report = runner.run_again(spec, recording, subprocess.DEVNULL)
    made = load(open_store(), spec.run)
    steps = []
    for step in made.records:
        values = [made.tree_or_none(ref) for ref in (step.input, step.output, step.error)]
        facts = {name: value for name, value in step.facts.items() if name != "key"}
        is_own = step.started > made.opening.started
        place = step.number, step.parent, step.task, is_own
        steps.append((*place, step.name, step.status, step.origin, facts, *values))
    topics = {note.topic for note in made.timeline.notes}
    return {
        "report": msgspec.to_builtins(report),
        "start": (made.launch, made.opening.branch, made.opening.conditions, made.opening.tags),
        "end": (made.closing.status, made.outcome),
        "steps": steps,
        "notes": {topic: made.noted(topic) for topic in topics},
    }


def cold(recording, change):
    return fork(launcher, recording, change)


class Log(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines = []

    def emit(self, record):
        self.lines.append(record.getMessage())

    def _found(self, pattern):
        return re.findall(pattern, "\n".join(self.lines))

    @property
    def starts(self):
        """For each fork from a parked process, the step at which that was parked."""
        return list(map(int, self._found(r"starts parked at step (\d+)")))

    @property
    def parked(self):
        return list(map(int, self._found(r"is parked at step (\d+)")))

    @property
    def obstacles(self):
        return " ".join(self._found(r"cannot be parked.*: (.*)"))


@contextmanager
def logged():
    handler, level = Log(), log.logger.level
    log.logger.addHandler(handler)
    log.logger.setLevel(logging.DEBUG)
    try:
        yield handler
    finally:
        log.logger.removeHandler(handler)
        log.logger.setLevel(level)
