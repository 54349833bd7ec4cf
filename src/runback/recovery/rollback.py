"""Chooses where a rollback goes, and takes it to where the undo functions are."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Callable
from typing import Any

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
from runback.runtime.base.specs import Job
from runback.runtime.extensions.rollback.protocol import conclude, to_reach, undo_effects
from runback.runtime.extensions.rollback.undo import is_due
from runback.store import open_store
from runback.store.groups import group_of
from runback.store.leases import Lease
from runback.store.reader import find_run, load


def rollback(
    job: Job,
    to: int | str | None,
    agent: Callable[..., Any] | None,
    *,
    dry_run: bool,
    partial: bool,
) -> Rollback:
    store, run = open_store(job.store), str(job.source)
    require_code(load(store, run), "rolled back")
    with Lease.held(store, run) as lease:
        # Whoever fetches its result links first and then looks at the lease, so one sees the other.
        if group_of(store, run):
            raise Error(f"Run {run} has just joined a group.", "Run the command again.")
        found = find_run(store, run)
        report = undo(job, RollbackRequest(position(found, to), dry_run, partial), agent, lease)
        return conclude(report, lease, settings_for(job, found._recording))


def settings_for(job: Job, recording: Recording) -> Settings:
    launch = recording.launch
    directory = os.getcwd() if job.command else launch.directory
    return find_settings(directory, launch.policy, recording.settings)


def undo(
    job: Job, wish: RollbackRequest, agent: Callable[..., Any] | None, lease: Lease
) -> Rollback:
    """All of a rollback but its conclusion."""
    while True:
        recording = load(lease.store, lease.run)
        settings = settings_for(job, recording)
        if recording.launch.is_proxied or not to_reach(recording, wish, settings):
            last = replace(wish, is_last_pass=True)
            report = run_sync(undo_effects(last, lease, settings, {}, SYNC))
        else:
            report = _in_the_agent(replace(job.under(lease), wish=wish), agent)
        # A pass ends early where an async undo needs the event loop that it is blocking.
        decided = tuple(fate for fate in report.effects if not is_due(fate))
        if report.status != UNDER_WAY or len(decided) == len(report.effects):
            return report
        wish = replace(wish, decided=decided)


@stored_as("runback.recovery.rollback:CutShort")
class CutShort(Error):
    """The process that was undoing the effects died."""


def _in_the_agent(job: Job, agent: Callable[..., Any] | None) -> Rollback:
    recording = load(open_store(job.store), str(job.source))
    local = rerun.local_agent(job, recording, agent)
    if local is None:
        _require_no_native_write(job, recording)
    diagnostics = _reach(job, recording, local)
    if diagnostics.rollback:
        return replace(
            diagnostics.rollback, guard=diagnostics.guard, file_guard=diagnostics.file_guard
        )
    raise CutShort(
        f"The rollback of run {job.source} was cut short: the agent's process ended.",
        "Run the same command again to go on.",
    )


def _reach(job: Job, recording: Recording, agent: Callable[..., Any] | None) -> RunDiagnostics:
    """Runs the agent as far as its undo functions. Raises `Error` if it fails on the way there."""
    report = rerun.rerun(job, recording, agent, subprocess.DEVNULL)
    diagnostics, missing = report.diagnostics, report.diagnostics.mismatch
    has_begun = diagnostics.rollback is not None and diagnostics.rollback.status == UNDER_WAY
    if missing and missing.reason == "missing" and not (has_begun or diagnostics.refusal):
        note_exit(diagnostics, report.outcome)
        if diagnostics.agent_error:
            raise failed_early(recording.id, "rolled back", missing, diagnostics.agent_error)
    return diagnostics


def _require_no_native_write(job: Job, recording: Recording) -> None:
    """The replay that reaches the undos cannot be fenced, so a fenced one goes first."""
    wish = job.wish
    if wish is None or wish.dry_run or wish.decided or not fence.is_available():
        return
    trial = replace(job, wish=replace(wish, dry_run=True))
    refusal = _reach(trial, recording, None).refusal
    if refusal:
        raise Error(
            f"The rollback has to replay run {job.source}, which would repeat a write of native "
            f"code outside any step: {refusal}",
            "Nothing was undone. If that write is safe to repeat, set RUNBACK_GUARD=python.",
        )


def position(run: Run, to: int | str | None) -> int:
    recording = run._recording
    branch, earlier = recording.opening.branch, recording.timeline.rewind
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
            f"Run {run.id} is already going back to before step {earlier.at}.",
            "Choose an earlier step, or leave --to out.",
        )
    for around in ancestors(recording.timeline.steps, step):
        if around.effect:
            raise Error(
                f"Step {step.number} lies inside the effect {around.name}, which is undone whole.",
                f"Go back to that with: --to {around.number}",
            )
    at = attempt_around(recording.records, position_of(step))
    # Going back to an attempt's own checkpoint is going back to before the attempt.
    if at < step.number:
        raise Error(
            f"Step {step.number} lies inside an attempt whose effects have been undone.",
            f"Go back to its start with: --to {at}",
        )
    return at
