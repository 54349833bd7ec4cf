"""Lists the effects that rollbacks and attempts could not undo, and lets people close them."""

from __future__ import annotations

import shlex
from contextlib import suppress

from msgspec.structs import replace

from runback.core.codec import encode
from runback.core.errors import Error
from runback.core.identity import Decider
from runback.core.log import ledger
from runback.core.log.diagnostics import Wait
from runback.core.log.entries import RollbackMarker, StepRecord
from runback.core.log.leftovers import commands_for, covered_by, has_files_left, leftovers
from runback.core.log.recording import Recording
from runback.core.records import PARTLY_ROLLED_BACK, Run
from runback.core.replay.inbox import Pending, pending
from runback.core.values.hashing import Value
from runback.recovery.operator_actions import require_unchanged
from runback.runtime.base.clock import now
from runback.store import Store
from runback.store.database import Damaged
from runback.store.leases import Lease
from runback.store.reader import find_run, list_runs, load
from runback.store.sql import HAS_LEFTOVERS
from runback.store.writer import Writer


def requests_of(recording: Recording) -> list[Pending]:
    return [
        replace(
            pending(recording, wait), commands=tuple(commands_for(recording, wait)), expires=None
        )
        for wait in leftovers(recording)
    ]


def inbox(store: Store) -> list[Pending]:
    # A run may have been resumed since, so its status alone does not show leftovers.
    tagged = [run for run in list_runs(store, dict([HAS_LEFTOVERS]), None, None) if not run.parent]
    runs = {run.id: run for run in (*tagged, *list_runs(store, {}, PARTLY_ROLLED_BACK, None))}
    found = []
    for run in runs.values():
        if not run.home and run.status != "running":
            with suppress(Damaged):
                found += requests_of(run._recording)
    return found


def close(store: Store, run: str, step: int | str, by: Decider, *, is_undone: bool) -> int:
    """Records that a person has undone a leftover by hand, or keeps it. Returns its step number."""
    with Lease.held(store, run):
        found = find_run(store, run)
        recording = found._recording
        left = recording.timeline.steps[_find(found, step).step]
        require_unchanged(left, by)
        arguments = Value.of(encode({"step": left.number}))
        result = Value.of(encode("undone by hand" if is_undone else "kept"))
        record = StepRecord(
            number=max(recording.timeline.steps) + 1,
            kind="undo",
            name=left.name,
            status="ok",
            started=_next_time(recording),
            input=arguments.ref,
            elapsed=1,
            output=result.ref,
            facts={"closes": left.number, "closed_by": by.name, "closer": by.details},
            origin="override",
            undoes=covered_by(recording, left) if is_undone else (),
        )
        writer = Writer.reopen(store, recording)
        writer.add(record, [arguments, result])
        writer.commit()
    return left.number


def finish_if_clean(store: Store, run: str) -> None:
    """Completes an incomplete rollback if people have dealt with all that it left."""
    if find_run(store, run).status != PARTLY_ROLLED_BACK:
        return
    with Lease.held(store, run):
        recording = load(store, run)
        marker = recording.timeline.rollback
        if marker is None or marker.left is None or has_files_left(recording):
            return
        if not any(step.number in marker.left for step in ledger.outstanding(recording.timeline)):
            clean = RollbackMarker(marker.at, _next_time(recording), ())
            Writer.reopen(store, recording).commit_alone(clean)


def _next_time(recording: Recording) -> int:
    return max(now(), recording.timeline.latest + 1)


def _find(run: Run, step: int | str) -> Wait:
    waits = leftovers(run._recording)
    matching = [wait for wait in waits if wait.name == step]
    if not matching:
        number = run.step(step).number
        matching = [wait for wait in waits if wait.step == number]
    if len(matching) > 1:
        numbers = ", ".join(str(wait.step) for wait in matching)
        raise Error(
            f"Each of the steps {numbers} is named {step}.", "Give the step's number instead."
        )
    if not matching:
        raise Error(
            f"Step {step} is not left over from a rollback or an attempt, or is already closed.",
            f"See where the run stands with: runback show {shlex.quote(run.id)}",
        )
    return matching[0]
