"""Runs one task of the viewer in a separate process.

Running an agent again changes the working folder and hooks libraries, which a server cannot share.
A task has no field for a command, a function, a file or consent, so no HTTP request can supply one.

The task is the first line of standard input. Each line of output is a `Progress`, and the last is
a `TaskResult`. An experiment leads a process group, and ends that group when its input is closed,
which happens when a person stops it and when the viewer ends in any way.
"""

from __future__ import annotations

import os
import signal
import sys
import threading
import time
import warnings
from contextlib import suppress
from functools import partial

import msgspec

from runback.core.errors import Error
from runback.core.identity import Authenticated
from runback.core.log.rollbacks import Rollback
from runback.core.values.hashing import digest_of
from runback.journal import Journal
from runback.journal.recovery import resume_run
from runback.query import status
from runback.runtime.base.specs import ResumeSpec
from runback.runtime.extensions.approvals.deciders import acting_as
from runback.viewer.edits import ForkEdits
from runback.viewer.experimenting import Experiment, Progress, carry_out

_SECONDS_TO_STOP = 3.0


class TaskSpec(msgspec.Struct, frozen=True):
    verb: str
    """`fork`, `resume`, `plan`, `rollback` or `experiment`."""
    run: str
    step: int | None = None
    edits: ForkEdits = ForkEdits()
    partial: bool = False
    seen: str = ""
    """The fingerprint of the plan that a person has confirmed, or of the run that they resume."""
    user: Authenticated | None = None
    """Whom the proxy signed in."""
    experiment: Experiment | None = None


class TaskResult(msgspec.Struct, frozen=True, tag=True):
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
        with warnings.catch_warnings(record=True) as notes, acting_as(spec.user):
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
    fork = journal.fork(spec.run, at=spec.step or 0, **spec.edits.as_keywords())
    if fork.first_mismatch is None:
        return TaskResult(fork.id)
    problem = f"The agent diverged from the recording before that step: {fork.first_mismatch}."
    return TaskResult(fork.id, problem=problem, hint="\n".join(map(str, fork.gaps)))


def _stop_when_closed(pipe: int) -> None:
    """Interrupts every fork as Ctrl-C would, and then kills those that do not end."""
    os.read(pipe, 1)
    if os.name != "posix":
        signal.raise_signal(signal.SIGINT)
        return
    os.killpg(os.getpid(), signal.SIGINT)
    time.sleep(_SECONDS_TO_STOP)
    os.killpg(os.getpid(), signal.SIGKILL)


def main() -> None:
    store, spec = msgspec.json.decode(sys.stdin.buffer.readline(), type=tuple[str, TaskSpec])
    pipe, output = os.dup(0), os.dup(1)
    # The agent reads nothing. What it prints goes to the terminal, with the viewer's notes.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    def tell(message: Progress | TaskResult) -> None:
        with suppress(BrokenPipeError), open(output, "wb", closefd=False) as file:
            file.write(msgspec.json.encode(message) + b"\n")

    try:
        if spec.experiment:
            # A viewer that was started in the background passes on that this signal is ignored.
            signal.signal(signal.SIGINT, signal.default_int_handler)
            threading.Thread(target=_stop_when_closed, args=[pipe], daemon=True).start()
            carry_out(Journal(store), spec.experiment, tell)
            tell(TaskResult())
        else:
            tell(run_task(Journal(store), spec))
    except Error as error:
        tell(TaskResult(problem=error.message, hint=error.hint))
    except KeyboardInterrupt:
        tell(TaskResult(problem="The task was interrupted."))
        if spec.experiment and os.name == "posix":
            # Whatever an agent has left running must not outlive the stop.
            os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
