"""Runs an agent in a Python process of its own.

The launcher writes the `RunSpec` to a temporary folder (`handoff.py`), and starts the command with
`boot/` on its PYTHONPATH. Python imports the `sitecustomize.py` there before any of the agent's
code, and that attaches Runback (`child.py`). The process leaves its report in the same folder.
"""

from __future__ import annotations

import json
import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeAlias

import msgspec
from msgspec.structs import replace

from runback.core.credentials import REDACTED
from runback.core.errors import Error
from runback.core.log.recording import Launch, Recording
from runback.core.redaction import variable_placeholder
from runback.core.values.hashing import digest_of
from runback.core.values.path_mapping import PathMapping
from runback.isolation.temporary_folder import swept_folder
from runback.launch import handoff
from runback.launch.scratch_workspace import command_in_copy
from runback.launch.supervision import Output, Process, leased, start_process, supervise
from runback.runtime.base.commands import check_command, is_interpreter
from runback.runtime.base.configuration import find_settings
from runback.runtime.base.environment import runback_import_paths
from runback.runtime.base.private_folder import with_private_folder_in
from runback.runtime.base.redacting import redactor_of
from runback.runtime.base.specs import RecordSpec, RerunSpec, RunReport, RunSpec, is_offline_replay
from runback.store import locate, open_store
from runback.store.addresses import is_url

BOOT = str(Path(__file__).with_name("boot"))
_CALL_RECORDED_AGENT = "from runback.launch.child import call_recorded_agent as call; call()"


class Invocation(NamedTuple):
    """How to start the agent's process."""

    command: Sequence[str]
    directory: str
    environment: dict[str, str]
    """The variables to add to this process's environment."""


ProcessStarter: TypeAlias = Callable[[Invocation, Path], Process]
"""Starts the agent's process, given the handoff folder."""


def record(spec: RecordSpec, stdout: Output) -> RunReport:
    # A mistake in the settings is reported before any process starts.
    find_settings(os.getcwd(), spec.policy)
    seed = os.environ.get("PYTHONHASHSEED", "")
    if not seed.isdecimal():
        seed = _seed_of(spec.store)
    invocation = Invocation(spec.command, os.getcwd(), {"PYTHONHASHSEED": seed})
    return run(spec, invocation, partial(start_cold, stdout))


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
    return run(spec, invocation_of(spec, recording), partial(start_cold, stdout))


def invocation_of(spec: RerunSpec, recording: Recording) -> Invocation:
    launch = recording.launch
    command, directory = command_of(spec, recording)
    if launch.function and not spec.command:
        python = command[0] if os.path.exists(command[0]) else sys.executable
        command = (python, "-c", _CALL_RECORDED_AGENT)
    environment = recorded_environment(launch, is_offline=is_offline_replay(spec))
    return Invocation(command, directory, environment)


def command_of(spec: RerunSpec, recording: Recording) -> tuple[Sequence[str], str]:
    """Returns the command of a rerun, and the directory in which to run it."""
    recording.require_content()
    if spec.command:
        command: Sequence[str] = spec.command
        directory = os.getcwd()
    else:
        may_send = not is_offline_replay(spec) or recording.launch.is_proxied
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
    spec: RunSpec, invocation: Invocation, start: ProcessStarter, within: Path | None = None
) -> RunReport:
    """Runs the agent to its end. `within` is a swept folder in which to make the handoff folder."""
    check_command(invocation.command, invocation.directory)
    if not isinstance(spec, RecordSpec) and spec.path_mapping:
        command = command_in_copy(invocation.command, spec.path_mapping)
        invocation = Invocation(command, spec.path_mapping.moved_directory, invocation.environment)
    with leased(spec) as spec, _handoff_folder(spec, within) as name, ExitStack() as relay:
        folder = Path(name)
        if not isinstance(spec, RecordSpec):
            spec = with_private_folder_in(spec, folder)
        store = locate(spec.store)
        _write_handoff(folder, replace(spec, store=store, relay=_start_relay(store, relay)))

        def collect(code: int) -> RunReport:
            # The run's last entry has to follow whatever a killed agent was writing.
            relay.close()
            return _read_report(spec, folder, invocation.command, code)

        return supervise(spec, start(invocation, folder), collect)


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


def start_cold(stdout: Output, invocation: Invocation, folder: Path) -> Process:
    """Starts a new interpreter for the agent."""
    python_path = BOOT
    if inherited := os.environ.get("PYTHONPATH"):
        python_path += os.pathsep + inherited
    environment = {
        **os.environ,
        **invocation.environment,
        "RUNBACK_JOB": str(folder),
        "PYTHONPATH": python_path,
    }
    return start_process(invocation.command, invocation.directory, environment, stdout)


def _write_handoff(folder: Path, spec: RunSpec) -> None:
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


def _read_report(spec: RunSpec, folder: Path, command: Sequence[str], code: int) -> RunReport:
    unattached = folder / handoff.UNATTACHED
    if unattached.exists():
        raise Error(
            f"Runback could not be loaded into {unattached.read_text()}.",
            "Install Runback in the agent's environment, which needs Python 3.11 or newer.",
        )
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
