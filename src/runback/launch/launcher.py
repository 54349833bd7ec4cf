"""Runs an agent in a Python process of its own.

The launcher writes the `RunSpec` to a temporary folder (`handoff.py`), and starts the command with
`boot/` on its PYTHONPATH. Python imports the `sitecustomize.py` there before any of the agent's
code, and that attaches Runback (`child.py`). The process leaves its report in the same folder.
A command that starts Python by way of other programs goes through `wrapper_process.py`.
"""

from __future__ import annotations

import json
import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple, TypeAlias

import msgspec
from msgspec.structs import replace

from runback.core.credentials import REDACTED
from runback.core.errors import Error
from runback.core.log.recording import Launch, Recording
from runback.core.redaction import variable_placeholder
from runback.core.stored_names import stored_as
from runback.core.values.hashing import digest_of
from runback.core.values.path_mapping import PathMapping
from runback.isolation.temporary_folder import swept_folder
from runback.launch import handoff
from runback.launch.scratch_workspace import command_in_copy, wrapper_in_copy
from runback.launch.supervision import Output, Process, leased, start_process, supervise
from runback.launch.wrapper_commands import is_wrapper, python_part, repeats_script
from runback.launch.wrapper_process import WrapperProcess
from runback.runtime.base.commands import check_command, check_options, is_interpreter, is_python
from runback.runtime.base.configuration import find_settings
from runback.runtime.base.environment import runback_import_paths
from runback.runtime.base.private_folder import with_private_folder_in
from runback.runtime.base.redacting import redactor_of, settings_of
from runback.runtime.base.specs import (
    RecordSpec,
    RerunSpec,
    RollbackSpec,
    RunReport,
    RunSpec,
    sends_nothing,
    working_directory,
)
from runback.store import locate, open_store
from runback.store.addresses import is_url

_CALL_RECORDED_AGENT = "from runback.launch.child import call_recorded_agent as call; call()"


class AgentCommand(NamedTuple):
    """How to start the agent's process."""

    command: Sequence[str]
    directory: str
    environment: dict[str, str]
    """The variables to add to this process's environment."""
    is_wrapper: bool = False
    """Whether the command is not the agent, but starts it."""
    policy: Mapping[str, str] = MappingProxyType({})
    """The variables that put a wrapper's other Python processes under the run's policy."""


@stored_as("runback.launch.launcher:Unattached")
class Unattached(Error):
    """Runback could not be loaded into the agent's Python, so the agent has not run."""


ProcessStarter: TypeAlias = Callable[[RunSpec, AgentCommand, Path], Process]
"""Starts the agent's process, given the handoff folder."""


def record(spec: RecordSpec, stdout: Output) -> RunReport:
    # A mistake in the settings is reported before any process starts.
    find_settings(os.getcwd(), spec.policy)
    is_wrapped = is_wrapper(spec.command, os.getcwd())
    invocation = AgentCommand(spec.command, os.getcwd(), hash_seed_for(spec), is_wrapped)
    return run(spec, invocation, partial(start_cold, stdout))


def hash_seed_for(spec: RecordSpec) -> dict[str, str]:
    seed = os.environ.get("PYTHONHASHSEED", "")
    return {"PYTHONHASHSEED": seed if seed.isdecimal() else _seed_of(spec.store)}


def _seed_of(store: str) -> str:
    """Returns a hash seed that is fixed for this store on this machine.

    Runs with one seed can share a preloaded process. One seed for everybody would let an outsider
    choose keys that collide.
    """
    machine = platform.node().encode()
    with suppress(OSError):
        machine += Path("/etc/machine-id").read_bytes()
    return str(int.from_bytes(digest_of(machine + os.fsencode(store))[-3:]) + 1)


def run_again(spec: RerunSpec, recording: Recording, stdout: Output) -> RunReport:
    invocation = invocation_of(spec, recording)
    return run(spec, invocation, partial(start_cold, stdout), recording=recording)


def invocation_of(spec: RerunSpec, recording: Recording) -> AgentCommand:
    launch = recording.launch
    command, directory = command_of(spec, recording)
    if launch.function and not spec.command:
        python = command[0] if os.path.exists(command[0]) else sys.executable
        command = (python, "-c", _CALL_RECORDED_AGENT)
    environment = recorded_environment(launch, is_offline=sends_nothing(spec))
    if spec.is_base:
        # The copy shares the user's environment, into which `uv run` would install the old code.
        environment["UV_NO_SYNC"] = "1"
    # An earlier version recorded a wrapper that is written in Python as if it were the agent.
    was_the_agent = not (spec.command or launch.capture_version) and is_python(command, directory)
    if was_the_agent or not is_wrapper(command, directory):
        return AgentCommand(command, directory, environment)
    if isinstance(spec, RollbackSpec) and repeats_script(spec.command, recording):
        raise Error(
            f"A rollback runs the agent again, and {command[0]} would repeat its other commands.",
            "Give the command that starts only the agent with `command=`.",
        )
    from runback.sdk.child_policy import variables_before_run

    policy = variables_before_run(recording.id, settings_of(recording))
    return AgentCommand(command, directory, environment, is_wrapper=True, policy=policy)


def command_of(spec: RerunSpec, recording: Recording) -> tuple[Sequence[str], str]:
    """Returns the command of a rerun, and the directory in which to run it."""
    recording.require_content()
    if spec.command:
        command: Sequence[str] = spec.command
        directory = working_directory(spec)
    else:
        may_send = not sends_nothing(spec) or recording.launch.is_proxied
        command = recorded_command(recording, may_send=may_send)
        directory = recording.launch.directory
    if spec.worker_paths:
        command = (_program_on_worker(command[0], directory, spec.worker_paths), *command[1:])
    return command, directory


def recorded_command(recording: Recording, *, may_send: bool) -> Sequence[str]:
    """Returns the recorded command, or raises `Error` if it cannot or must not be run again.

    A rerun that `may_send` requests must not be started with a placeholder for a credential.
    """
    launch = recording.launch
    hint = "Give the command that runs the agent with `command=`."
    if launch.is_foreign:
        raise Error(f"Run {recording.id} came in a bundle, whose command is never run.", hint)
    if not launch.command:
        raise Error(
            f"Run {recording.id} was recorded by `runback proxy`, so it has no command.",
            f"{hint} Or start the proxy again: runback proxy --replay {recording.id}",
        )
    command = launch.command
    if any(REDACTED in word for word in command):
        command = tuple(map(redactor_of(recording).restore_text, command))
    if may_send and any(REDACTED in word for word in command):
        raise Error("The recorded command held a credential, which was not stored.", hint)
    if not os.path.isdir(launch.directory):
        raise Error(f"The run was recorded in {launch.directory}, which is gone.", hint)
    return command


def _program_on_worker(program: str, directory: str, worker_paths: PathMapping) -> str:
    """Finds a program on a cluster's worker, to which no virtual environment is shipped."""
    original = worker_paths.back.moved(os.path.join(directory, program))
    for candidate in (program, original):
        path = os.path.join(directory, candidate) if os.sep in candidate else candidate
        if shutil.which(path):
            return candidate
    return sys.executable if is_interpreter(program) else os.path.basename(program)


def recorded_environment(launch: Launch, *, is_offline: bool) -> dict[str, str]:
    """Returns the variables that the recording had and the current environment lacks."""
    if is_offline:
        # An SDK refuses to start without a key. A placeholder will do, since nothing is sent.
        recorded = dict.fromkeys(launch.credentials, REDACTED)
        recorded |= {name: variable_placeholder(name) for name in launch.redacted}
        recorded |= launch.base_urls
    elif launch.is_foreign:
        # The user's key must not be sent to an address that a bundle names.
        recorded = {}
    else:
        recorded = {name: url for name, url in launch.base_urls.items() if REDACTED not in url}
    environment = {name: value for name, value in recorded.items() if name not in os.environ}
    if launch.hash_seed:
        environment["PYTHONHASHSEED"] = launch.hash_seed
    return environment


def run(
    spec: RunSpec,
    invocation: AgentCommand,
    start: ProcessStarter,
    within: Path | None = None,
    recording: Recording | None = None,
) -> RunReport:
    """Runs the agent to its end.

    `within` is a swept folder in which to make the handoff folder. `recording` is the run that a
    rerun follows, if the caller has loaded it.
    """
    _check(invocation)
    if not isinstance(spec, RecordSpec) and spec.path_mapping:
        in_copy = wrapper_in_copy if invocation.is_wrapper else command_in_copy
        command = in_copy(invocation.command, spec.path_mapping)
        directory = spec.path_mapping.moved_directory
        invocation = invocation._replace(command=command, directory=directory)
    with leased(spec) as spec, _handoff_folder(spec, within) as name, ExitStack() as stack:
        folder = Path(name)
        if not isinstance(spec, RecordSpec):
            spec = with_private_folder_in(spec, folder)
        relay = stack.enter_context(ExitStack())
        write_handoff(folder, spec, relay)
        process = start(spec, invocation, folder)
        wrapper = None
        if isinstance(process, WrapperProcess):
            wrapper = stack.enter_context(closing(process))

        def collect(code: int) -> RunReport:
            # The run's last entry has to follow whatever a killed agent was writing.
            relay.close()
            if wrapper and not (wrapper.has_agent or (folder / handoff.STDOUT).exists()):
                raise unattached_error(folder) or wrapper.no_agent_error()
            report = read_report(spec, folder, invocation.command, code)
            if wrapper:
                wrapper.add_findings(report.diagnostics)
            return report

        return supervise(spec, process, collect, recording)


def _check(invocation: AgentCommand) -> None:
    if not invocation.is_wrapper:
        check_command(invocation.command, invocation.directory)
        return
    python = python_part(invocation.command)
    if python and is_interpreter(python[0]):
        check_options(python[1:])


def _handoff_folder(spec: RunSpec, within: Path | None) -> AbstractContextManager[str | Path]:
    if within is None and not isinstance(spec, RecordSpec):
        # A rerun's private files must be removed even if this process is killed.
        return swept_folder()
    return tempfile.TemporaryDirectory(prefix="runback-", dir=within)


def _start_relay(store: str, stack: ExitStack) -> str | None:
    """Shares this process's connections to a database server, and returns the socket's path."""
    if not (is_url(store) and os.name == "posix"):
        return None
    from runback.store.relay import RelayServer

    return stack.enter_context(closing(RelayServer(open_store(store).database))).path


def start_cold(stdout: Output, spec: RunSpec, invocation: AgentCommand, folder: Path) -> Process:
    """Starts a new interpreter for the agent, or the wrapper that will."""
    if invocation.is_wrapper:
        command, directory, variables, _, policy = invocation
        return WrapperProcess(spec, command, directory, folder, variables, policy, stdout)
    python_path = handoff.BOOT_FOLDER
    if inherited := os.environ.get("PYTHONPATH"):
        python_path += os.pathsep + inherited
    environment = {
        **os.environ,
        **invocation.environment,
        "RUNBACK_JOB": str(folder),
        "PYTHONPATH": python_path,
    }
    return start_process(invocation.command, invocation.directory, environment, stdout)


def write_handoff(folder: Path, spec: RunSpec, relay: ExitStack) -> None:
    """Writes what the agent's process needs. Closing `relay` ends its use of a database server."""
    store = locate(spec.store)
    spec = replace(spec, store=store, relay=_start_relay(store, relay))
    python_path = os.environ.get("PYTHONPATH")
    boot = {
        "environment": {} if python_path is None else {"PYTHONPATH": python_path},
        "packages": runback_import_paths(),
    }
    (folder / handoff.BOOT).write_text(json.dumps(boot))
    try:
        (folder / handoff.SPEC).write_bytes(msgspec.msgpack.encode(spec))
    except UnicodeEncodeError as problem:
        raise Error(f"{problem.object!r} is not valid text.", "Rename it.") from None


def unattached_error(folder: Path) -> Unattached | None:
    note = folder / handoff.UNATTACHED
    if not note.exists() or (folder / handoff.STDOUT).exists():
        return None
    return Unattached(
        f"Runback could not be loaded into {note.read_text()}.",
        "Install Runback in the agent's environment, which needs Python 3.11 or newer.",
    )


def read_report(spec: RunSpec, folder: Path, command: Sequence[str], code: int) -> RunReport:
    if error := unattached_error(folder):
        raise error
    try:
        report = msgspec.json.decode((folder / handoff.REPORT).read_bytes(), type=RunReport)
    except (OSError, msgspec.MsgspecError):
        report = RunReport(died=code)
    printed = folder / handoff.STDOUT
    if not printed.exists():
        if report.diagnostics.failure:
            raise Error(*report.diagnostics.failure)
        raise Error(
            f"{command[0]} ended before Runback could attach to it.", "Nothing was recorded."
        )
    if isinstance(spec, RecordSpec) and spec.each and not (folder / handoff.FOUND).exists():
        raise Error(
            f"The function {spec.each} was never found.",
            "Name a function that the command loads, as module:function. It must not be a step.",
        )
    if "stdout" not in report.outcome:
        stdout = printed.read_bytes().decode(errors="replace")
        report.outcome = {"exit_code": code, "stdout": stdout, **report.outcome}
    return report
