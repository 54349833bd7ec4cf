"""Records, replays or forks a command that is not Python, by pointing it at a proxy."""

from __future__ import annotations

import os
import subprocess
import threading
from collections.abc import Mapping, Sequence
from functools import partial

from msgspec.structs import replace

from runback.core.errors import Error
from runback.core.log.recording import Recording
from runback.core.policy.guard_levels import refusal_in
from runback.core.values.path_mapping import PathMapping
from runback.isolation import fence
from runback.isolation.caches import PrivateFolders
from runback.launch import fencing
from runback.launch.launcher import AgentCommand, command_of, recorded_environment
from runback.launch.scratch_workspace import command_in_copy
from runback.launch.supervision import Output, Tee, leased, start_process, supervise
from runback.proxy.server import Proxy
from runback.runtime.base.commands import find_program
from runback.runtime.base.context import unrecorded
from runback.runtime.base.environment import describe_launch
from runback.runtime.base.specs import RecordSpec, RerunSpec, RunReport, RunSpec, is_offline_replay
from runback.runtime.pipeline.lifecycle import close_run
from runback.runtime.state.run import RunContext
from runback.sdk import child_policy
from runback.sdk.bootstrap import start_again, start_recording

_SECONDS_TO_EXIT = 10.0
"""How long an agent may continue after its run has stopped."""

_STDOUT, _STDERR = 1, 2
_CANNOT_EXECUTE = 126


def record(spec: RecordSpec, stdout: Output) -> RunReport:
    find_program(spec.command, os.getcwd())
    return _run(spec, None, AgentCommand(spec.command, os.getcwd(), {}), os.environ, stdout)


def run_again(spec: RerunSpec, recording: Recording, stdout: Output) -> RunReport:
    command, directory = command_of(spec, recording)
    find_program(command, directory)
    if spec.path_mapping:
        command = command_in_copy(command, spec.path_mapping)
        directory = spec.path_mapping.moved_directory
    is_offline = is_offline_replay(spec)
    added = recorded_environment(recording.launch, is_offline=is_offline)
    # A replay sends nothing, and has to name the addresses as the recording did.
    base_urls = recording.launch.base_urls if is_offline else os.environ | added
    return _run(spec, recording, AgentCommand(command, directory, added), base_urls, stdout)


def start_run(spec: RunSpec, recording: Recording | None) -> RunContext:
    if isinstance(spec, RecordSpec):
        return start_recording(spec, replace(describe_launch(spec.command), is_proxied=True))
    return start_again(spec, recording)


def _run(
    spec: RunSpec,
    recording: Recording | None,
    invocation: AgentCommand,
    base_urls: Mapping[str, str],
    stdout: Output,
) -> RunReport:
    environment = os.environ | invocation.environment
    with unrecorded(), leased(spec) as spec, Proxy(base_urls) as proxy:
        run = start_run(spec, recording)
        proxy.begin(run)
        environment |= proxy.variables | no_proxy_variables(environment)
        environment |= child_policy.policy_variables(run, environment.get("PYTHONPATH"))
        try:
            process = _start(spec, run, invocation.command, invocation.directory, environment)
        except Error:
            close_run(run, {"exit_code": _CANNOT_EXECUTE, "stdout": ""}, "failed", {})
            raise
        run.control.on_stop = partial(terminate_later, process)
        output = Tee(process.stdout, _STDOUT if stdout is None else stdout)
        errors = Tee(process.stderr, _STDERR) if process.stderr else None

        def collect(code: int) -> RunReport:
            redactor = run.values.redactor
            outcome = {"exit_code": code, "stdout": redactor.redact_text(output.text())}
            if run.values.path_mapping:
                outcome = run.values.path_mapping.recorded(outcome)
            diagnostics = proxy.end()
            if errors and code:
                diagnostics.refusal = refusal_in(redactor.redact_text(errors.text()))
            # Another writer adds the run's last entry, and a late request must not collide with it.
            run.disown()
            return RunReport(diagnostics, outcome)

        return supervise(spec, process, collect)


def _start(
    spec: RunSpec,
    run: RunContext,
    command: Sequence[str],
    directory: str,
    environment: dict[str, str],
) -> subprocess.Popen[bytes]:
    """Starts the agent. If it is fenced, its standard error is piped, to look for refusals."""
    pipe = subprocess.PIPE
    if not isinstance(spec, RecordSpec) and fencing.should_fence(spec):
        assert spec.private_folder
        folders = PrivateFolders(spec.private_folder)
        folders.fill()
        # The agent sees the private folders, and must not drift by naming one in a request.
        mapping = run.values.path_mapping or PathMapping(directory, directory, directory, directory)
        run.values.path_mapping = replace(mapping, aliases=folders.aliases)
        variables = environment | folders.variables
        start = partial(start_process, command, directory, variables, pipe, pipe)
        process = fence.start_enclosed(fencing.writable_paths(spec, folders), unrecorded()(start))
        if process:
            run.mode.diagnostics.file_guard = "kernel"
            return process
    return start_process(command, directory, environment, pipe)


def terminate_later(process: subprocess.Popen[bytes]) -> None:
    """Ends the agent of a stopped run, which might otherwise retry its failing calls for ever."""
    timer = threading.Timer(_SECONDS_TO_EXIT, process.terminate)
    timer.daemon = True
    with unrecorded():
        timer.start()


def no_proxy_variables(environment: dict[str, str]) -> dict[str, str]:
    """Keeps the agent's calls to Runback's proxy from going through the network's own proxy."""
    if not any(name.lower() in ("http_proxy", "all_proxy") for name in environment):
        return {}
    hosts = environment.get("no_proxy") or environment.get("NO_PROXY")
    if not hosts:
        hosts = "127.0.0.1"
    elif hosts != "*":
        hosts += ",127.0.0.1"
    return {"no_proxy": hosts, "NO_PROXY": hosts}
