"""Rolls back one run.

Undo functions may need the agent's open clients. If so, the agent is replayed up to its last
effect, and the undo functions run there. Otherwise they run in this process.
"""

from __future__ import annotations

import os
import subprocess
from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec.structs import replace

from runback.core.errors import Error
from runback.core.log.checkpoints import position_of
from runback.core.log.diagnostics import RunDiagnostics
from runback.core.log.ledger import attempt_around
from runback.core.log.recording import Recording
from runback.core.log.rollbacks import UNDER_WAY, Rollback, RollbackRequest
from runback.core.log.timeline import ancestors
from runback.core.records import Run
from runback.core.replay.failures import classify, latest_viable
from runback.core.replay.outcomes import failed_early, note_exit, require_code
from runback.core.settings import Settings
from runback.core.stored_names import stored_as
from runback.experiments import rerun
from runback.isolation import fence
from runback.runtime.base.concurrency import SYNC, run_sync
from runback.runtime.base.configuration import find_settings
from runback.runtime.base.specs import RollbackSpec, with_lease
from runback.runtime.extensions.rollback.protocol import (
    effects_to_reach,
    finish_rollback,
    undo_effects,
)
from runback.runtime.extensions.rollback.undo import is_due
from runback.store import open_store
from runback.store.groups import group_of
from runback.store.leases import Lease
from runback.store.reader import find_run, load


class RollbackTarget(NamedTuple):
    """The run to roll back, and the command that starts its agent if the user gave one."""

    store: str
    run: str
    command: tuple[str, ...] = ()


def rollback(
    target: RollbackTarget,
    to: int | str | None,
    agent: Callable[..., Any] | None,
    *,
    dry_run: bool,
    partial: bool,
) -> Rollback:
    store = open_store(target.store)
    run = target.run
    require_code(load(store, run), "rolled back")
    with Lease.held(store, run) as lease:
        # A run that fetches this run's result adds its link first and checks the lease second.
        # This code does the reverse, so one of the two always sees the other.
        if group_of(store, run):
            raise Error(f"Run {run} has just joined a group.", "Run the command again.")
        found = find_run(store, run)
        report = undo(target, RollbackRequest(position(found, to), dry_run, partial), agent, lease)
        return finish_rollback(report, lease, settings_for(target, found._recording))


def settings_for(target: RollbackTarget, recording: Recording) -> Settings:
    launch = recording.launch
    directory = os.getcwd() if target.command else launch.directory
    return find_settings(directory, launch.policy, recording.settings)


def undo(
    target: RollbackTarget, request: RollbackRequest, agent: Callable[..., Any] | None, lease: Lease
) -> Rollback:
    """Undoes the effects. The caller concludes the rollback."""
    while True:
        recording = load(lease.store, lease.run)
        settings = settings_for(target, recording)
        if recording.launch.is_proxied or not effects_to_reach(recording, request, settings):
            # This loads all of the capture code, which a reader of runs does not need.
            from runback.sdk.bootstrap import install_hooks

            last = replace(request, is_last_pass=True)
            install_hooks()
            report = run_sync(undo_effects(last, lease, settings, {}, SYNC))
        else:
            spec = RollbackSpec(
                store=target.store, source=target.run, command=target.command, request=request
            )
            report = _undo_in_agent(with_lease(spec, lease), agent)
        # A pass ends early where an async undo needs the event loop that it is blocking.
        decided = tuple(result for result in report.effects if not is_due(result))
        if report.status != UNDER_WAY or len(decided) == len(report.effects):
            return report
        request = replace(request, decided=decided)


@stored_as("runback.recovery.rollback:CutShort")
class CutShort(Error):
    """The process that was undoing the effects died."""


def _undo_in_agent(spec: RollbackSpec, agent: Callable[..., Any] | None) -> Rollback:
    recording = load(open_store(spec.store), spec.source)
    local = rerun.local_agent(spec, recording, agent)
    if local is None:
        _require_no_native_write(spec, recording)
    diagnostics = _replay_to_undo(spec, recording, local)
    if diagnostics.rollback:
        return replace(
            diagnostics.rollback, guard=diagnostics.guard, file_guard=diagnostics.file_guard
        )
    raise CutShort(
        f"The rollback of run {spec.source} was interrupted: the agent's process ended.",
        "Run the same command again to continue.",
    )


def _replay_to_undo(
    spec: RollbackSpec, recording: Recording, agent: Callable[..., Any] | None
) -> RunDiagnostics:
    """Replays the agent up to its undo functions. Raises `Error` if the agent fails earlier."""
    report = rerun.rerun(spec, recording, agent, subprocess.DEVNULL)
    diagnostics = report.diagnostics
    missing = report.diagnostics.mismatch
    has_begun = diagnostics.rollback is not None and diagnostics.rollback.status == UNDER_WAY
    if missing and missing.reason == "missing" and not (has_begun or diagnostics.refusal):
        note_exit(diagnostics, report.outcome)
        if diagnostics.agent_error:
            raise failed_early(recording.id, "rolled back", missing, diagnostics.agent_error)
    return diagnostics


def _require_no_native_write(spec: RollbackSpec, recording: Recording) -> None:
    """The replay that runs the undo functions cannot be sandboxed, so a sandboxed dry run first
    checks that it repeats no write."""
    request = spec.request
    if request.dry_run or request.decided or not fence.is_available():
        return
    trial = replace(spec, request=replace(request, dry_run=True))
    refusal = _replay_to_undo(trial, recording, None).refusal
    if refusal:
        raise Error(
            f"The rollback has to replay run {spec.source}, which would repeat a write of native "
            f"code outside any step: {refusal}",
            "Nothing was undone. If that write is safe to repeat, set RUNBACK_GUARD=python.",
        )


def position(run: Run, to: int | str | None) -> int:
    """Returns the first step to roll back, given the step or checkpoint that the user named."""
    recording = run._recording
    branch = recording.opening.branch
    earlier = recording.timeline.rollback
    if to is None and earlier:
        return earlier.at
    if to is None:
        checkpoint = latest_viable(recording, classify(recording))
        at = attempt_around(recording.records, position_of(checkpoint) if checkpoint else 1)
        return max(at, branch.at if branch else 1)
    if str(to).strip() == "0":
        return 1
    step = run._step_on_path(to)._record
    if earlier and position_of(step) > earlier.at:
        raise Error(
            f"Run {run.id} is already being rolled back to before step {earlier.at}.",
            "Choose an earlier step, or leave out `to=`.",
        )
    for around in ancestors(recording.timeline.steps, step):
        if around.effect:
            raise Error(
                f"Step {step.number} lies inside the effect {around.name}, which is undone whole.",
                f"Roll back that effect with `to={around.number}`.",
            )
    at = attempt_around(recording.records, position_of(step))
    # Naming the attempt's own checkpoint is allowed, and rolls back the whole attempt.
    if at < step.number:
        raise Error(
            f"Step {step.number} lies inside an attempt whose effects have been undone.",
            f"Roll back to the start of the attempt with `to={at}`.",
        )
    return at
