"""Continues a run from where it stopped."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from runback.core.errors import Waiting
from runback.core.identity import Outdated
from runback.core.log.diagnostics import RunDiagnostics
from runback.core.replay import outcomes
from runback.core.replay.checkpoint_skip import plan_skip, require_known_outcomes
from runback.core.replay.resume_plan import open_steps, resume_plan_of
from runback.experiments import rerun
from runback.launch.supervision import Output
from runback.runtime.base.specs import ResumeSpec, with_lease
from runback.runtime.extensions.approvals.deciders import authenticated
from runback.runtime.extensions.resume.lost_work import require_no_losses
from runback.runtime.extensions.resume.repeated_work import require_no_repeats
from runback.sdk.workspaces import bring_workspace
from runback.store import open_store
from runback.store.leases import Lease
from runback.store.reader import load


def resume(
    spec: ResumeSpec,
    agent: Callable[..., Any] | None,
    stdout: Output,
    *,
    yes: bool,
    seen: str | None = None,
) -> RunDiagnostics:
    """Raises `Diverged` if the agent no longer does what its history says.

    `seen` is the hash of the run's latest entry when a person was shown what the resume would do.
    """
    store = open_store(spec.store)
    recording = load(store, spec.run)
    outcomes.require_code(recording, "resumed")
    if outcomes.is_finished(recording):
        return RunDiagnostics()
    with Lease.held(store, spec.run) as lease:
        recording = load(store, spec.run)
        if outcomes.is_finished(recording):
            return RunDiagnostics()
        if seen is not None and seen != recording.link.hex():
            raise Outdated(
                f"Run {spec.run} has changed since it was shown to you, and was not resumed.",
                "Look at the run as it is now.",
            )
        outcomes.require_resumable(recording)
        # Whoever types a script's command to continue a run expects the script to run.
        is_typed = bool(spec.command) and not recording.launch.is_proxied
        rerun.require_consent(spec.command, recording, yes=yes or is_typed)
        if not yes:
            outcomes.require_no_cleanup(recording)
            require_no_repeats(recording)
            require_no_losses(recording, skips_steps=bool(spec.from_checkpoint))
        if spec.from_checkpoint:
            resumed = recording.resumed(*resume_plan_of(recording)[:2])
            require_known_outcomes(resumed, plan_skip(resumed, None), open_steps(resumed))
        bring_workspace(store, recording)
        resume_count = len(recording.timeline.resumes)
        spec = replace(
            with_lease(spec, lease),
            resume_count=resume_count,
            has_consent=yes,
            authenticated=authenticated(store),
        )
        report = rerun.rerun(spec, recording, rerun.local_agent(spec, recording, agent), stdout)
        after = load(store, spec.run)
    is_killed_later = report.died is not None and len(after.timeline.resumes) > resume_count
    has_failed = after.closing is not None and after.closing.status == "failed"
    report.diagnostics.is_repetition = has_failed and after.records == recording.records
    if not report.diagnostics.stopped:
        outcomes.note_exit(report.diagnostics, report.outcome)
    error = outcomes.error_for(spec.run, report.diagnostics)
    if error and not (is_killed_later or isinstance(error, Waiting)):
        raise error
    return report.diagnostics
