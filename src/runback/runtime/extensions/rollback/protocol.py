"""The rollback protocol.

It checks all that it can, and only then writes that it has begun. Each undo is a step with its
intent on disk. So a rollback that is killed is finished by another, which repeats no finished undo
and makes an unfinished one under the same key.

The effects are undone where their functions are, inside the agent. The files are restored once the
agent has left, so that nothing it does on its way out can spoil them.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

from msgspec.structs import replace

from runback.core.errors import Error, Stop
from runback.core.log import ledger
from runback.core.log.checkpoints import name_of, position_of
from runback.core.log.entries import RollbackMarker, StepRecord
from runback.core.log.ledger import program_of
from runback.core.log.leftovers import REPORTS
from runback.core.log.recording import Recording
from runback.core.log.rollbacks import UNDER_WAY, Rollback, RollbackRequest, UndoResult
from runback.core.log.timeline import beyond
from runback.core.replay.failures import classify
from runback.core.replay.modes.record import RecordMode
from runback.core.settings import WORKSPACE, Settings
from runback.runtime.base.concurrency import SYNC, Concurrency, run_sync
from runback.runtime.base.context import entered, unrecorded
from runback.runtime.extensions.rollback.undo import Item, Undoer, restore_files
from runback.runtime.extensions.standard import add_standard_extensions
from runback.runtime.state.call import Call
from runback.runtime.state.recorder import Destination
from runback.runtime.state.run import RunContext
from runback.runtime.state.task import main_task
from runback.store.leases import Lease, taken_over
from runback.store.objects import Objects
from runback.store.reader import load
from runback.store.writer import Writer

if TYPE_CHECKING:
    from runback.runtime.extensions.workspace.restoring import Restorer


def _in_question(recording: Recording, wish: RollbackRequest) -> list[StepRecord]:
    """What the run itself did from the position on, and what earlier rollbacks left there."""
    left = (step for step in ledger.outstanding(recording.timeline) if step.number >= wish.at)
    steps = {step.number: step for step in (*beyond(recording.records, wish.at), *left)}
    decided = {number for fate in wish.decided for number in fate.covers}
    return [s for s in steps.values() if recording.has_performed(s) and s.number not in decided]


def effects_to_reach(recording: Recording, wish: RollbackRequest, settings: Settings) -> list[int]:
    """The effects for which the agent's code may have an undo."""
    undone = ledger.undone_by(recording.every_step)
    return [
        step.number
        for step in filter(ledger.may_have_acted, _in_question(recording, wish))
        for rule in [settings.tool(program_of(step))]
        if step.number >= wish.floor
        if step.number not in undone and rule.effect not in (False, WORKSPACE)
        if step.facts.get("undo") != WORKSPACE
        if step.kind not in ("http", "process", "model") or rule.undo
    ]


def staying(recording: Recording, at: int, settings: Settings) -> tuple[UndoResult, ...]:
    """The effects that a rollback to this position leaves in place, latest first."""
    going = {step.number for step in _in_question(recording, RollbackRequest(at))}
    standing = (*recording.records, *ledger.outstanding(recording.timeline))
    numbers = {step.number for step in standing if recording.has_performed(step)} - going
    return tuple(
        UndoResult(
            step.number,
            step.name,
            "staying",
            covers=covers,
            input=recording.tree_or_none(step.input),
        )
        for step, covers in ledger.effects_to_undo(
            recording.timeline.steps, numbers, lambda step: True
        )
        if settings.is_effect(program_of(step), True)
    )


@contextmanager
def _writing(
    lease: Lease, settings: Settings, *, is_dry: bool = False
) -> Iterator[tuple[RunContext, Recording]]:
    with unrecorded():
        recording = load(lease.store, lease.run)
        # A process that was frozen would otherwise pick the journal up after its successor.
        if not is_dry and lease.store.lease(lease.run)[0] != lease.token:
            raise taken_over(lease.run)
        writer = Writer.reopen(lease.store, recording)
    mode = RecordMode(recording.id, max(recording.timeline.steps, default=0))
    run = RunContext(recording.opening, mode, settings, Destination(writer, lease), past=recording)
    add_standard_extensions(run, past=recording)
    try:
        with entered(main_task(run)):
            yield run, recording
    except Stop:
        raise Error(*mode.diagnostics.failure or (str(mode.diagnostics.stopped),)) from None
    finally:
        run.disown()


async def undo_effects(
    wish: RollbackRequest,
    lease: Lease,
    settings: Settings,
    calls: Mapping[int, Call | None],
    io: Concurrency,
    *,
    is_blind: bool = False,
) -> Rollback:
    """The first part. `is_blind` says that a dry run could not get as far as the functions."""
    with _writing(lease, settings, is_dry=wish.dry_run) as (run, recording):
        undoer = Undoer(main_task(run), recording, calls, io, wish.handed, is_blind=is_blind)
        steps = [step.number for step in _in_question(recording, wish)]
        items = undoer.plan(steps, has_files=recording.workspace is not None)
        items = [item for item in items if item.effect.number >= wish.floor]
        files = _restorer(run, recording, wish.at, keeps=not wish.dry_run)
        preview = files.preview() if files else None
        marks = (s for s in recording.records if name_of(s) and position_of(s) == wish.at)
        report = Rollback(
            run=recording.id,
            status="planned",
            failure=classify(recording),
            at=wish.at,
            checkpoint=next(map(name_of, marks), None),
            effects=tuple(item.plan for item in items),
            files=preview,
            staying=staying(recording, wish.at, settings),
        )
        earlier = recording.timeline.rollback
        is_agreed = wish.partial or (earlier is not None and earlier.at == wish.at)
        if not is_agreed and (any(map(_is_obstacle, items)) or (preview and preview.skipped)):
            return replace(report, status="refused")
        if wish.dry_run:
            return report
        if files:
            files.save(run.recorder.commit_alone)
        run.recorder.commit_alone(RollbackMarker(wish.at, run.control.tick()))
        fates = await undoer.undo(items, may_stop=not wish.is_last_pass)
        return replace(report, status=UNDER_WAY, effects=(*wish.decided, *fates))


def finish_rollback(report: Rollback, lease: Lease, settings: Settings) -> Rollback:
    """The second part."""
    if report.status != UNDER_WAY:
        return report
    with _writing(lease, settings) as (run, recording):
        fates, restored = sorted(report.effects, key=lambda fate: -fate.step), None
        if files := _restorer(run, recording, report.at, keeps=True):
            fates, restored = run_sync(restore_files(main_task(run), files, fates, report.at, SYNC))
        left = tuple(fate.step for fate in fates if fate.status != "undone")
        end = RollbackMarker(
            report.at, run.control.tick(), left, bool(restored and restored.skipped)
        )
        status = "done" if end.is_clean else "incomplete"
        report = replace(report, status=status, effects=tuple(fates), files=restored)
        run.recorder.note(REPORTS, report.to_json())
        run.recorder.write_last(end, ())
        run.recorder.commit()
    return report


def _restorer(run: RunContext, recording: Recording, at: int, *, keeps: bool) -> Restorer | None:
    # A fork's files were a copy.
    if recording.workspace is None or recording.opening.branch:
        return None
    from runback.runtime.extensions.workspace.restoring import Restorer, snapshot_before
    from runback.runtime.extensions.workspace.tracking import open_workspace

    objects, root = Objects(run.recorder.store, keeps=keeps), os.fsdecode(recording.workspace.root)
    with unrecorded():
        workspace = open_workspace(root, objects, run.settings)
    target = snapshot_before(recording, at)
    return Restorer(recording, run.settings, workspace, objects, target, at)


def _is_obstacle(item: Item) -> bool:
    """An effect in doubt does not hold up the others if it raised, and so may well not have taken
    place, or if its undo only waits for a person's word."""
    if item.plan.status == "unknown":
        return item.effect.status != "error" and item.plan.by is None
    return item.plan.status != "planned"
