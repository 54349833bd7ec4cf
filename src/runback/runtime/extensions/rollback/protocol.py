"""The order of events in a rollback, which lets a killed rollback be finished safely.

A rollback checks all that it can, and only then writes that it has begun. Each undo is a step whose
intent is on disk before it runs. So a second rollback repeats no finished undo, and retries an
unfinished undo with the same idempotency key.

There are two phases. `undo_effects` runs inside the agent, where the undo functions are.
`finish_rollback` restores the files after the agent has exited, so that nothing the agent does on
its way out can change them again.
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
from runback.core.log.vocabulary import TRANSPORT_KINDS, WORKSPACE
from runback.core.replay.failures import classify
from runback.core.replay.modes.record import RecordMode
from runback.core.settings import Settings
from runback.runtime.base.concurrency import SYNC, Concurrency, run_sync
from runback.runtime.base.context import entered, unrecorded
from runback.runtime.extensions.approvals.deciders import authenticated
from runback.runtime.extensions.rollback.undo import PlannedUndo, Undoer, restore_files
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


def _steps_to_roll_back(recording: Recording, request: RollbackRequest) -> list[StepRecord]:
    """The steps that the run itself ran from the position on, and what earlier rollbacks left."""
    left = (step for step in ledger.outstanding(recording.timeline) if step.number >= request.at)
    steps = {step.number: step for step in (*beyond(recording.records, request.at), *left)}
    decided = {number for result in request.decided for number in result.covers}
    return [
        step
        for step in steps.values()
        if recording.has_performed(step) and step.number not in decided
    ]


def effects_to_reach(
    recording: Recording, request: RollbackRequest, settings: Settings
) -> list[int]:
    """The effects whose undo may be in the agent's code, so that the replay has to reach them."""
    undone = ledger.undone_by(recording.every_step)
    numbers = []
    for step in _steps_to_roll_back(recording, request):
        if not ledger.may_have_acted(step) or step.number < request.floor or step.number in undone:
            continue
        rule = settings.tool(program_of(step))
        if rule.effect in (False, WORKSPACE) or step.facts.get("undo") == WORKSPACE:
            continue
        # Only the settings can give an undo to a request or a process.
        if rule.undo or step.kind not in (*TRANSPORT_KINDS, "service", "model"):
            numbers.append(step.number)
    return numbers


def _effects_that_stay(recording: Recording, at: int, settings: Settings) -> tuple[UndoResult, ...]:
    """The effects that a rollback to this position leaves in place, latest first."""
    rolled_back = {step.number for step in _steps_to_roll_back(recording, RollbackRequest(at))}
    steps = (*recording.records, *ledger.outstanding(recording.timeline))
    numbers = {step.number for step in steps if recording.has_performed(step)} - rolled_back
    results = []
    for step, covers in ledger.effects_to_undo(recording.timeline.steps, numbers, lambda _: True):
        if settings.is_effect(program_of(step), True):
            arguments = recording.tree_or_none(step.input)
            result = UndoResult(step.number, step.name, "staying", covers=covers, input=arguments)
            results.append(result)
    return tuple(results)


@contextmanager
def _reopened(
    lease: Lease, settings: Settings, *, is_dry_run: bool = False
) -> Iterator[tuple[RunContext, Recording]]:
    """Opens the run's journal for the rollback's own steps and entries."""
    with unrecorded():
        recording = load(lease.store, lease.run)
        # A process that was suspended must not append to the journal after another took it over.
        if not is_dry_run and lease.store.lease(lease.run)[0] != lease.token:
            raise taken_over(lease.run)
        writer = Writer.reopen(lease.store, recording)
    mode = RecordMode(recording.id, max(recording.timeline.steps, default=0))
    run = RunContext(recording.opening, mode, settings, Destination(writer, lease), past=recording)
    add_standard_extensions(run, past=recording)
    try:
        with entered(main_task(run)):
            yield run, recording
    except Stop:
        if mode.diagnostics.failure:
            raise Error(*mode.diagnostics.failure) from None
        raise Error(str(mode.diagnostics.stopped)) from None
    finally:
        run.disown()


async def undo_effects(
    request: RollbackRequest,
    lease: Lease,
    settings: Settings,
    calls: Mapping[int, Call | None],
    io: Concurrency,
    *,
    trusts_recording: bool = False,
) -> Rollback:
    """The first phase: plans the rollback, and runs the undo functions unless that is refused.

    `trusts_recording` is for a dry run whose replay stopped before it reached the undo functions.
    """
    with _reopened(lease, settings, is_dry_run=request.dry_run) as (run, recording):
        undoer = Undoer(
            main_task(run), recording, calls, io, request.handed, trusts_recording=trusts_recording
        )
        steps = [step.number for step in _steps_to_roll_back(recording, request)]
        undos = undoer.plan(steps, has_files=recording.workspace is not None)
        undos = [undo for undo in undos if undo.effect.number >= request.floor]
        restorer = _restorer(run, recording, request.at, saves_files=not request.dry_run)
        preview = restorer.preview() if restorer else None
        report = Rollback(
            run=recording.id,
            status="planned",
            failure=classify(recording),
            at=request.at,
            checkpoint=_checkpoint_at(recording, request.at),
            effects=tuple(undo.plan for undo in undos),
            files=preview,
            staying=_effects_that_stay(recording, request.at, settings),
        )
        earlier = recording.timeline.rollback
        continues_earlier = earlier is not None and earlier.at == request.at
        has_obstacles = any(map(_is_obstacle, undos)) or (preview and preview.skipped)
        if has_obstacles and not (request.partial or continues_earlier):
            return replace(report, status="refused")
        if request.dry_run:
            return report
        if restorer:
            restorer.save(run.recorder.commit_alone)
        run.recorder.commit_alone(RollbackMarker(request.at, run.control.tick()))
        results = await undoer.undo(undos, may_stop=not request.is_last_pass)
        return replace(report, status=UNDER_WAY, effects=(*request.decided, *results))


def finish_rollback(report: Rollback, lease: Lease, settings: Settings) -> Rollback:
    """The second phase: restores the workspace, and writes that the rollback has ended."""
    if report.status != UNDER_WAY:
        return report
    report = replace(report, authenticated=authenticated(lease.store))
    with _reopened(lease, settings) as (run, recording):
        results = sorted(report.effects, key=lambda result: -result.step)
        restored = None
        if restorer := _restorer(run, recording, report.at, saves_files=True):
            restoring = restore_files(main_task(run), restorer, results, report.at, SYNC)
            results, restored = run_sync(restoring)
        left = tuple(result.step for result in results if result.status != "undone")
        has_files_left = bool(restored and restored.skipped)
        end = RollbackMarker(report.at, run.control.tick(), left, has_files_left)
        status = "done" if end.is_clean else "incomplete"
        report = replace(report, status=status, effects=tuple(results), files=restored)
        run.recorder.note(REPORTS, report.to_json())
        run.recorder.write_last(end, ())
        run.recorder.commit()
    return report


def _checkpoint_at(recording: Recording, at: int) -> str | None:
    for step in recording.records:
        name = name_of(step)
        if name and position_of(step) == at:
            return name
    return None


def _restorer(
    run: RunContext, recording: Recording, at: int, *, saves_files: bool
) -> Restorer | None:
    # A fork worked in a copy, so it has no files to restore.
    if recording.workspace is None or recording.opening.branch:
        return None
    # A run without a workspace does not load the code for snapshots.
    from runback.runtime.extensions.workspace.restoring import Restorer, snapshot_before
    from runback.runtime.extensions.workspace.tracking import open_workspace

    objects = Objects(run.recorder.store, keeps=saves_files)
    with unrecorded():
        workspace = open_workspace(os.fsdecode(recording.workspace.root), objects, run.settings)
    target = snapshot_before(recording, at)
    return Restorer(recording, run.settings, workspace, objects, target, at)


def _is_obstacle(undo: PlannedUndo) -> bool:
    """Whether this effect makes the whole rollback be refused.

    An effect whose outcome is unknown does not if it raised, since it may well not have taken
    place. Nor does it if it has an undo that only waits for a person's decision.
    """
    if undo.plan.status == "unknown":
        return undo.effect.status not in ("error", "asked") and undo.plan.by is None
    return undo.plan.status != "planned"
