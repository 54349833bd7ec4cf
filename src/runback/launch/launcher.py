"""Runs a job in a Python process of its own."""

from __future__ import annotations

import json
import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple, TypeAlias

import msgspec

from runback.core.credentials import REDACTED
from runback.core.errors import Error
from runback.core.log.recording import Launch, Recording
from runback.core.redaction import variable_placeholder
from runback.core.values.hashing import digest_of
from runback.isolation.temporary_folder import swept_folder
from runback.launch import child
from runback.launch.scratch_workspace import moved_command
from runback.launch.supervision import Output, Process, leased, start, supervise
from runback.runtime.base.commands import check_command, is_interpreter
from runback.runtime.base.configuration import find_settings
from runback.runtime.base.context import unrecorded
from runback.runtime.base.redacting import redactor_of
from runback.runtime.base.specs import Job, RunReport
from runback.store import locate, open_store
from runback.store.addresses import is_url

BOOT = str(Path(__file__).with_name("boot"))
_REACH = "from runback.launch.child import reach; reach()"


class Start(NamedTuple):
    command: Sequence[str]
    directory: str
    environment: dict[str, str]
    """What is added to this process's."""


Begin: TypeAlias = Callable[[Start, Path], Process]
"""Starts the process of the job that lies in a folder."""


def record(job: Job, stdout: Output) -> RunReport:
    find_settings(os.getcwd(), job.policy)
    seed = os.environ.get("PYTHONHASHSEED", "")
    environment = {"PYTHONHASHSEED": seed if seed.isdecimal() else _seed_of(job.store)}
    return run(job, Start(job.command, os.getcwd(), environment), partial(start_cold, stdout))


def _seed_of(store: str) -> str:
    """Runs with one seed can share a warm process. One seed for everybody would let an outsider
    choose keys that collide."""
    machine = platform.node().encode()
    with suppress(OSError):
        machine += Path("/etc/machine-id").read_bytes()
    return str(int.from_bytes(digest_of(machine + os.fsencode(store))[-3:]) + 1)


def run_again(job: Job, recording: Recording, stdout: Output) -> RunReport:
    return run(job, start_of(job, recording), partial(start_cold, stdout))


def start_of(job: Job, recording: Recording) -> Start:
    launch = recording.launch
    command, directory = command_of(job, recording)
    if launch.function and not job.command:
        command = (command[0] if os.path.exists(command[0]) else sys.executable, "-c", _REACH)
    return Start(command, directory, recorded_environment(launch, is_frozen=job.is_replay))


def command_of(job: Job, recording: Recording | None) -> tuple[Sequence[str], str]:
    """What is to run, and where."""
    if recording:
        recording.require_content()
    if job.command or recording is None:
        return _on_this_machine(job, job.command, os.getcwd())
    launch, hint = recording.launch, "Give the command that runs the agent, after --."
    if launch.is_foreign:
        raise Error(f"Run {recording.id} came in a bundle, whose command is never run.", hint)
    if not launch.command:
        standing = f"{hint} Or serve it: runback proxy --replay {recording.id}"
        raise Error("The run was recorded by a standing proxy, so it has no command.", standing)
    may_send = not job.is_replay or launch.is_proxied
    command = launch.command
    if any(REDACTED in word for word in command):
        command = tuple(map(redactor_of(recording).restore_text, command))
    if may_send and any(REDACTED in word for word in command):
        raise Error("The recorded command held a credential, which was not stored.", hint)
    if not os.path.isdir(launch.directory):
        raise Error(f"The run was recorded in {launch.directory}, which is gone.", hint)
    return _on_this_machine(job, command, launch.directory)


def _on_this_machine(job: Job, command: Sequence[str], directory: str) -> tuple[Sequence[str], str]:
    """A virtual environment is not shipped to a worker, whose own then has to do."""
    if not (job.worker_paths and command):
        return command, directory
    places = command[0], job.worker_paths.back.moved(os.path.join(directory, command[0]))
    found = (p for p in places if shutil.which(os.path.join(directory, p) if os.sep in p else p))
    own = sys.executable if is_interpreter(command[0]) else os.path.basename(command[0])
    return (next(found, own), *command[1:]), directory


def recorded_environment(launch: Launch, *, is_frozen: bool) -> dict[str, str]:
    """What the recording had and today's environment lacks. An SDK refuses to start without a
    key, so a frozen replay, which sends nothing, gets a placeholder."""
    absent = dict.fromkeys(launch.credentials if is_frozen else (), REDACTED)
    absent |= {name: variable_placeholder(name) for name in launch.redacted if is_frozen}
    # Today's key is not sent to an address that a bundle names.
    usable = {n: u for n, u in launch.base_urls.items() if not (launch.is_foreign or REDACTED in u)}
    absent |= launch.base_urls if is_frozen else usable
    environment = {name: value for name, value in absent.items() if name not in os.environ}
    return environment | ({"PYTHONHASHSEED": launch.hash_seed} if launch.hash_seed else {})


def run(job: Job, how: Start, begin: Begin, within: Path | None = None) -> RunReport:
    check_command(how.command, how.directory)
    if moved := job.path_mapping:
        how = Start(moved_command(how.command, moved), moved.moved_directory, how.environment)
    with leased(job) as job, _job_folder(job, within) as name, ExitStack() as relaying:
        folder = Path(name)
        if job.source:
            job = _with_folder_in(job, folder)
        place = locate(job.store)
        _prepare(folder, msgspec.structs.replace(job, store=place, relay=_relay(place, relaying)))

        def collect(code: int) -> RunReport:
            # The closing has to follow whatever a killed agent was writing.
            relaying.close()
            return _collect(job, folder, how.command, code)

        return supervise(job, begin(how, folder), collect)


def _job_folder(job: Job, within: Path | None) -> AbstractContextManager[str | Path]:
    """`within` is a swept folder already."""
    if job.source and within is None:
        return swept_folder()
    return tempfile.TemporaryDirectory(prefix="runback-", dir=within)


@contextmanager
def with_private_folder(job: Job) -> Iterator[Job]:
    """The job with its private folder, for a rerun that `run` does not start."""
    with ExitStack() as stack:
        with unrecorded():
            job = _with_folder_in(job, stack.enter_context(swept_folder()))
        try:
            yield job
        finally:
            with unrecorded():
                stack.close()


def _with_folder_in(job: Job, parent: Path) -> Job:
    private = parent / "private"
    private.mkdir()
    return msgspec.structs.replace(job, private=str(private))


def _relay(place: str, stack: ExitStack) -> str | None:
    if not (is_url(place) and os.name == "posix"):
        return None
    from runback.store.relay import RelayServer

    return stack.enter_context(closing(RelayServer(open_store(place).database))).path


def start_cold(stdout: Output, how: Start, folder: Path) -> Process:
    path = os.pathsep.join(filter(None, (BOOT, os.environ.get("PYTHONPATH"))))
    environment = {**os.environ, **how.environment, "RUNBACK_JOB": str(folder), "PYTHONPATH": path}
    return start(how.command, how.directory, environment, stdout)


@cache
def lent_packages() -> list[str]:
    """The folders that are lent to an agent whose own environment has no Runback."""
    needed = ("runback", "msgspec", "zstandard", "blake3", "pathspec")
    files = (spec.origin for spec in map(find_spec, needed) if spec)
    return list({str(Path(file).parents[1]) for file in files if file})


def _prepare(folder: Path, job: Job) -> None:
    path = os.environ.get("PYTHONPATH")
    boot = {
        "environment": {} if path is None else {"PYTHONPATH": path},
        "packages": lent_packages(),
    }
    (folder / "boot.json").write_text(json.dumps(boot))
    try:
        (folder / child.JOB).write_bytes(msgspec.msgpack.encode(job))
    except UnicodeEncodeError as problem:
        raise Error(f"{problem.object!r} is not valid text.", "Rename it.") from None


def _collect(job: Job, folder: Path, command: Sequence[str], code: int) -> RunReport:
    if (note := folder / child.UNATTACHED).exists():
        raise Error(
            f"Runback could not be loaded into {note.read_text()}.",
            "Install Runback in the agent's environment, which needs Python 3.11 or newer.",
        )
    printed, written = folder / child.STDOUT, folder / child.REPORT
    report = RunReport()
    try:
        report = msgspec.json.decode(written.read_bytes(), type=RunReport)
    except (OSError, msgspec.MsgspecError):
        report.died = code
    if not printed.exists():
        raise Error(
            *report.diagnostics.failure
            or (f"{command[0]} ended before Runback could attach to it.", "Nothing was recorded.")
        )
    if job.each and not (folder / child.FOUND).exists():
        hint = "Name a function that the command loads, as module:function, and that is no step."
        raise Error(f"{job.each} was never found.", hint)
    if "stdout" not in report.outcome:
        stdout = printed.read_bytes().decode(errors="replace")
        report.outcome = {"exit_code": code, "stdout": stdout, **report.outcome}
    return report
