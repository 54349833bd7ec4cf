"""Runs one task of the viewer in a separate process.

Running an agent again changes the working folder and hooks libraries, which a server cannot share.
A task has no field for a command, a function, a file or consent, so no HTTP request can supply one.
"""

from __future__ import annotations

import os
import sys
import warnings
from functools import partial
from typing import Any

import msgspec

from runback.core.errors import Error
from runback.core.identity import Authenticated
from runback.core.log.rollbacks import Rollback
from runback.core.values.hashing import digest_of
from runback.experiments.changing import as_shown
from runback.journal import Journal
from runback.journal.recovery import resume_run
from runback.query import status
from runback.runtime.base.specs import ResumeSpec
from runback.runtime.extensions.approvals.deciders import acting_as


class ForkEdits(msgspec.Struct, frozen=True, omit_defaults=True):
    """The changes that the page may make in a fork."""

    result: Any = msgspec.UNSET
    state: dict[str, Any] = {}
    model: str | None = None
    set: dict[str, Any] = {}
    instructions: str | None = None
    resample: bool = False
    refresh: str | None = None
    code: bool = False


class TaskSpec(msgspec.Struct, frozen=True):
    verb: str
    """`fork`, `resume`, `plan` or `rollback`."""
    run: str
    step: int | None = None
    edits: ForkEdits = ForkEdits()
    partial: bool = False
    seen: str = ""
    """The fingerprint of the plan that a person has confirmed, or of the run that they resume."""
    user: Authenticated | None = None
    """Whom the proxy signed in."""


class TaskResult(msgspec.Struct, frozen=True):
    fork: str | None = None
    rollback: Rollback | None = None
    seen: str = ""
    problem: str | None = None
    hint: str = ""


def run_task(journal: Journal, spec: TaskSpec) -> TaskResult:
    run = journal.show(spec.run)
    if spec.verb == "fork":
        return _fork(journal, spec)
    if spec.verb == "resume":
        with warnings.catch_warnings(record=True) as notes:
            resumed = ResumeSpec(store=journal.url, source=run.id)
            resume_run(resumed, None, None, yes=False, seen=spec.seen)
        said = [str(note.message) for note in notes if note.category is UserWarning]
        return TaskResult(problem=" ".join(said) or None)
    roll_back = partial(journal.rollback, run, to=spec.step, partial=spec.partial)
    plan = roll_back(dry_run=True)
    seen = _fingerprint(journal, plan)
    if spec.verb == "plan":
        return TaskResult(rollback=plan, seen=seen)
    if spec.seen != seen:
        raise Error("The run has changed since that plan.", "Look at the plan again.")
    with acting_as(spec.user):
        return TaskResult(rollback=roll_back())


def _fingerprint(journal: Journal, plan: Rollback) -> str:
    """Hashes the state of each run, and everything that the plan would undo."""
    parts = [
        (
            status.head_hash(journal.show(part.run)),
            part.at,
            part.effects,
            part.files.changes if part.files else None,
        )
        for part in (plan, *plan.others)
    ]
    return digest_of(msgspec.json.encode(parts)).hex()


def _fork(journal: Journal, spec: TaskSpec) -> TaskResult:
    changes = msgspec.to_builtins(spec.edits)
    if "result" in changes:
        changes["result"] = as_shown(changes["result"])
    for name in changes.keys() & {"state", "set"}:
        changes[name] = {key: as_shown(value) for key, value in changes[name].items()}
    fork = journal.fork(spec.run, at=spec.step or 0, **changes)
    if fork.first_mismatch is None:
        return TaskResult(fork.id)
    problem = f"The agent diverged from the recording before that step: {fork.first_mismatch}."
    return TaskResult(fork.id, problem=problem, hint="\n".join(map(str, fork.gaps)))


def main() -> None:
    store, spec = msgspec.json.decode(sys.stdin.buffer.read(), type=tuple[str, TaskSpec])
    with os.fdopen(os.dup(1), "wb") as output:
        # What the agent prints goes to the terminal, with the viewer's notes.
        os.dup2(2, 1)
        try:
            result = run_task(Journal(store), spec)
        except Error as error:
            result = TaskResult(problem=error.message, hint=error.hint)
        except KeyboardInterrupt:
            result = TaskResult(problem="The task was interrupted.")
        output.write(msgspec.json.encode(result))


if __name__ == "__main__":
    main()
