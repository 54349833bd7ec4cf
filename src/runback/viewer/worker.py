"""Carries out one order of the page, in a process of its own.

Running an agent again changes the working folder and hooks libraries, which a server cannot share.
An order has no field for a command, a function, a file or consent, so none can come from a request.
"""

from __future__ import annotations

import os
import sys
import warnings
from functools import partial
from typing import Any

import msgspec

from runback.core.errors import Error
from runback.core.log.rollbacks import Rollback
from runback.core.values.hashing import digest_of
from runback.experiments.changing import as_shown
from runback.journal import Journal


class Edits(msgspec.Struct, frozen=True, omit_defaults=True):
    """The changes that the page may make in a fork."""

    result: Any = msgspec.UNSET
    state: dict[str, Any] = {}
    model: str | None = None
    set: dict[str, Any] = {}
    instructions: str | None = None
    resample: bool = False
    refresh: str | None = None
    code: bool = False


class Order(msgspec.Struct, frozen=True):
    verb: str
    """`fork`, `resume`, `plan` or `rollback`."""
    run: str
    step: int | None = None
    edits: Edits = Edits()
    partial: bool = False
    seen: str = ""
    """The fingerprint of the plan that a person has confirmed."""


class Result(msgspec.Struct, frozen=True):
    fork: str | None = None
    rollback: Rollback | None = None
    seen: str = ""
    problem: str | None = None
    hint: str = ""


def carry_out(journal: Journal, order: Order) -> Result:
    run = journal.show(order.run)
    if order.verb == "fork":
        return _fork(journal, order)
    if order.verb == "resume":
        with warnings.catch_warnings(record=True) as notes:
            journal.resume(run)
        said = [str(note.message) for note in notes if note.category is UserWarning]
        return Result(problem=" ".join(said) or None)
    go_back = partial(journal.rollback, run, to=order.step, partial=order.partial)
    plan = go_back(dry_run=True)
    seen = _fingerprint(journal, plan)
    if order.verb == "plan":
        return Result(rollback=plan, seen=seen)
    if order.seen != seen:
        raise Error("The run has changed since that plan.", "Look at the plan again.")
    return Result(rollback=go_back())


def _fingerprint(journal: Journal, plan: Rollback) -> str:
    """Of where each run stands, and of all that would be taken back."""
    parts = [
        (
            journal.show(part.run)._recording.link,
            part.at,
            part.effects,
            part.files and part.files.changes,
        )
        for part in (plan, *plan.others)
    ]
    return digest_of(msgspec.json.encode(parts)).hex()


def _fork(journal: Journal, order: Order) -> Result:
    changes = msgspec.to_builtins(order.edits)
    if "result" in changes:
        changes["result"] = as_shown(changes["result"])
    for name in changes.keys() & {"state", "set"}:
        changes[name] = {key: as_shown(value) for key, value in changes[name].items()}
    fork = journal.fork(order.run, at=order.step or 0, **changes)
    if fork.first_mismatch is None:
        return Result(fork.id)
    problem = f"The agent left the recording before it got there: {fork.first_mismatch}."
    return Result(fork.id, problem=problem, hint="\n".join(map(str, fork.gaps)))


def main() -> None:
    store, order = msgspec.json.decode(sys.stdin.buffer.read(), type=tuple[str, Order])
    with os.fdopen(os.dup(1), "wb") as answer:
        # What the agent prints goes to the terminal, with the viewer's notes.
        os.dup2(2, 1)
        try:
            result = carry_out(Journal(store), order)
        except Error as error:
            result = Result(problem=error.message, hint=error.hint)
        except KeyboardInterrupt:
            result = Result(problem="It was interrupted.")
        answer.write(msgspec.json.encode(result))


if __name__ == "__main__":
    main()
