"""Runs a recorded agent again: in this process if it is defined here, and otherwise in its own.

What runs an agent is imported inside the functions, because it loads all of the capture code. A
program that only reads runs also imports this module, by way of `Journal`.
"""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, chdir, nullcontext
from typing import Any

from msgspec.structs import replace

from runback.core.errors import Error, NeedsConsent
from runback.core.log.diagnostics import Gap, RunDiagnostics
from runback.core.log.entries import to_datetime
from runback.core.log.recording import Recording
from runback.core.replay.verdict import Replay, judge
from runback.core.values.path_mapping import PathMapping
from runback.launch import fencing, launcher
from runback.launch.scratch_workspace import copy_data_files, scratch_copy
from runback.launch.supervision import Output
from runback.launch.wrapper_commands import repeats_script
from runback.runtime.base.private_folder import with_private_folder
from runback.runtime.base.redacting import in_recorded_terms
from runback.runtime.base.specs import (
    ForkSpec,
    ReplaySpec,
    RerunSpec,
    ResumeSpec,
    RollbackSpec,
    RunReport,
    working_directory,
)
from runback.store import open_store


def require_consent(
    command: Sequence[str], recording: Recording, *, yes: bool, is_offline: bool = False
) -> None:
    """Raises `NeedsConsent` if a rerun would run the agent's tools, or its script, for real."""
    if yes:
        return
    if repeats_script(command, recording) and not (is_offline and fencing.can_isolate()):
        words = shlex.join(command or recording.launch.command)
        raise NeedsConsent(
            f"Running `{words}` again repeats whatever it does besides starting the agent, and "
            "Runback cannot keep those commands off the network here.",
            "If that is safe, pass `yes=True`. Or give the agent's own command with `command=`.",
        )
    if not recording.launch.is_proxied:
        return
    recording.require_content()
    command = command or launcher.recorded_command(recording, may_send=True)
    raise NeedsConsent(
        f"Run {recording.id} was recorded through the proxy, so the agent's own tools were not "
        f"recorded: running `{shlex.join(command)}` again runs them for real. Only their writes "
        "to files are refused, and only on Linux, in a replay or a fork.",
        "If that is safe, pass `yes=True`.",
    )


def local_agent(
    spec: RerunSpec, recording: Recording, agent: Callable[..., Any] | None
) -> Callable[..., Any] | None:
    """Returns the function to call in this process, or None if the rerun needs its own process."""
    from runback.sdk import agents

    function = recording.launch.function
    if spec.command or not function:
        if agent:
            raise Error(
                f"Run {recording.id} cannot take `agent=`: it is run by a command.",
                "Leave `agent=` out, and give `command=` if the command has changed.",
            )
        return None
    if agent or recording.is_foreign:
        return agent
    return agents.defined.get(function)


def rerun(
    spec: RerunSpec,
    recording: Recording,
    agent: Callable[..., Any] | None,
    stdout: Output,
    functions: Mapping[str, Callable[..., Any]] | None = None,
    launch: Callable[[RerunSpec, Recording, Output], RunReport] = launcher.run_again,
) -> RunReport:
    """Calls `agent`, or without one, has `launch` start the agent's process.

    `functions` holds the tools that a fork replaces, where the user gave them as objects.
    """
    recording.require_content()
    if recording.launch.imported and not (spec.command and isinstance(spec, ForkSpec)):
        from runback.experiments import synthetic_agent

        with with_private_folder(spec) as spec:
            return synthetic_agent.run(spec, recording, functions or {})
    if agent:
        directory = os.getcwd()
    else:
        _require_importable(spec, functions or {})
        _, directory = launcher.command_of(spec, recording)
    with _workspace_for(spec, recording, directory) as mapping:
        spec = replace(spec, path_mapping=mapping, directory=working_directory(spec))
        if mapping and spec.data_files:
            files = spec.data_files
            if spec.worker_paths:
                files = tuple(map(spec.worker_paths.moved, files))
            copy_data_files(files, open_store(spec.store), recording, mapping)
        if agent:
            report = _run_in_this_process(spec, recording, agent, functions)
        elif recording.launch.is_proxied:
            from runback.proxy import command

            with with_private_folder(spec) as spec:
                report = command.run_again(spec, recording, stdout)
        else:
            report = launch(spec, recording, stdout)
    if report.diagnostics.failure and not report.diagnostics.rollback:
        raise Error(*report.diagnostics.failure)
    if report.died is not None:
        reason = f"the agent's process died with status {report.died}"
        report.diagnostics.gaps.append(Gap(None, None, reason))
        report.diagnostics.stopped = reason
    return report


def _require_importable(spec: RerunSpec, functions: Mapping[str, Callable[..., Any]]) -> None:
    if not isinstance(spec, ForkSpec):
        return
    for tool in functions:
        # The name of a lambda or a nested function has a part in angle brackets.
        if "<" in spec.change.tools.get(tool, ""):
            raise Error(
                f"The agent runs in a process of its own, which cannot import the new {tool}.",
                "Define that function at the top level of a module.",
            )


def _workspace_for(
    spec: RerunSpec, recording: Recording, directory: str
) -> AbstractContextManager[PathMapping | None]:
    """Makes a scratch copy of the workspace, unless the rerun has to change the real files."""
    if isinstance(spec, ResumeSpec):
        return nullcontext()
    is_fork = recording.opening.branch is not None
    if isinstance(spec, RollbackSpec) and not spec.request.dry_run and not is_fork:
        # An undo function has to reach the real files, by whatever path or handle it holds.
        return nullcontext()
    return scratch_copy(open_store(spec.store), recording, directory)


def _run_in_this_process(
    spec: RerunSpec,
    recording: Recording,
    agent: Callable[..., Any],
    functions: Mapping[str, Callable[..., Any]] | None,
) -> RunReport:
    from runback.launch.inprocess import call_agent
    from runback.sdk import agents
    from runback.sdk.bootstrap import start_again

    with with_private_folder(spec) as spec:
        run = start_again(spec, recording, functions)
        # The agent may have been renamed since it was recorded.
        run.control.awaited_agent = agents.path_of(agent) or run.control.awaited_agent
        with chdir(spec.path_mapping.moved_directory) if spec.path_mapping else nullcontext():
            return call_agent(run, agent)


def replay(
    spec: ReplaySpec,
    recording: Recording,
    agent: Callable[..., Any] | None,
    stdout: Output,
    *,
    strict: bool,
) -> Replay:
    """Replays a run, and returns the verdict."""
    if spec.break_at is not None and (recording.launch.imported or recording.launch.is_proxied):
        raise Error(
            f"Run {recording.id} was imported or recorded through the proxy, so Runback has no "
            "Python code of yours in which to open the debugger.",
            f"Read the step instead: runback show {recording.id} {spec.break_at}",
        )
    if recording.pruning:
        date = to_datetime(recording.pruning.time).date()
        reason = f"its content has expired, and was pruned on {date}"
        diagnostics = RunDiagnostics(
            gaps=[Gap(None, None, reason)], stopped=reason, guard="none", file_guard="none"
        )
        return judge(recording, diagnostics, {}, strict=strict)
    report = rerun(spec, recording, local_agent(spec, recording, agent), stdout)
    outcome = in_recorded_terms(recording, report.outcome)
    return judge(recording, report.diagnostics, outcome, strict=strict)
