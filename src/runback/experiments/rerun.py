"""Chooses where a recorded agent runs again: in this process if it is defined here."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Mapping
from contextlib import chdir, nullcontext
from typing import Any

from msgspec.structs import replace

from runback import proxy
from runback.core.errors import Error, NeedsConsent
from runback.core.log.diagnostics import Gap, RunDiagnostics
from runback.core.log.entries import to_datetime
from runback.core.log.recording import Recording
from runback.core.replay.verdict import Replay, judge
from runback.launch import launcher
from runback.launch.inprocess import call_agent
from runback.launch.scratch_workspace import staged
from runback.launch.supervision import Output
from runback.runtime.base.redacting import in_recorded_terms
from runback.runtime.base.specs import Job, RunReport
from runback.sdk import agents
from runback.sdk.bootstrap import start_again
from runback.store import open_store


def require_consent(job: Job, recording: Recording, *, yes: bool) -> None:
    if recording.launch.is_proxied and not yes:
        command, _ = launcher.command_of(job, recording)
        raise NeedsConsent(
            f"Run {recording.id} was recorded through the proxy, so the agent's own tools are out "
            f"of Runback's reach: running `{shlex.join(command)}` again runs them for real. Only "
            "their writes to files are refused, and only on Linux, in a replay or a fork.",
            "If that is safe, pass `yes=True`.",
        )


def local_agent(
    job: Job, recording: Recording, agent: Callable[..., Any] | None
) -> Callable[..., Any] | None:
    function = recording.launch.function
    if agent and (job.command or not function):
        raise Error(
            f"Run {recording.id} cannot take `agent=`: it is run by a command.",
            "Leave `agent=` out, and give `command=` if the command has changed.",
        )
    if job.command or not function:
        return None
    return agent or (None if recording.is_foreign else agents.defined.get(function))


def rerun(
    job: Job,
    recording: Recording,
    agent: Callable[..., Any] | None,
    stdout: Output,
    functions: Mapping[str, Callable[..., Any]] | None = None,
    launch: Callable[[Job, Recording, Output], RunReport] = launcher.run_again,
) -> RunReport:
    recording.require_content()
    if recording.launch.imported:
        from runback.experiments import synthetic_agent

        with launcher.with_private_folder(job) as job:
            return synthetic_agent.run(job, recording, functions or {})
    tools = job.change.tools if job.change else {}
    if not agent and (inner := [name for name in functions or () if "<" in tools.get(name, "")]):
        raise Error(
            f"The agent runs in a process of its own, which cannot import the new {inner[0]}.",
            "Define that function at the top level of a module.",
        )
    directory = os.getcwd() if agent else launcher.command_of(job, recording)[1]
    is_fork = recording.opening.branch is not None
    # An undo function has to reach the real files, by whatever path or handle it holds.
    is_real = job.lives is not None or (job.wish and not job.wish.dry_run and not is_fork)
    with nullcontext() if is_real else staged(open_store(job.store), recording, directory) as moved:
        job = replace(job, path_mapping=moved, directory=os.getcwd())
        if agent:
            with launcher.with_private_folder(job) as job:
                run = start_again(job, recording, functions)
                # Today's version of an agent may go by another name.
                run.control.awaited_agent = agents.path_of(agent) or run.control.awaited_agent
                with chdir(moved.moved_directory) if moved else nullcontext():
                    report = call_agent(run, agent)
        elif recording.launch.is_proxied:
            with launcher.with_private_folder(job) as job:
                report = proxy.run(job, recording, stdout)
        else:
            report = launch(job, recording, stdout)
    if report.diagnostics.failure and not report.diagnostics.rollback:
        raise Error(*report.diagnostics.failure)
    if report.died is not None:
        reason = f"the agent's process died with status {report.died}"
        report.diagnostics.gaps.append(Gap(None, None, reason))
        report.diagnostics.stopped = reason
    return report


def replay(
    job: Job,
    recording: Recording,
    agent: Callable[..., Any] | None,
    stdout: Output,
    *,
    strict: bool,
) -> Replay:
    if recording.pruning:
        day = to_datetime(recording.pruning.time).date()
        reason = f"its content has expired, and was pruned on {day}"
        diagnostics = RunDiagnostics(
            gaps=[Gap(None, None, reason)], stopped=reason, guard="none", file_guard="none"
        )
        return judge(recording, diagnostics, {}, strict=strict)
    report = rerun(job, recording, local_agent(job, recording, agent), stdout)
    outcome = in_recorded_terms(recording, report.outcome)
    return judge(recording, report.diagnostics, outcome, strict=strict)
