"""Carries out `Journal.record` and `Journal.record_each`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from runback.core.errors import Error
from runback.core.records import Run
from runback.core.replay.outcomes import id_taken
from runback.launch import launcher
from runback.launch.supervision import Output
from runback.launch.wrapper_commands import is_wrapper, python_part, starts_python
from runback.query.description import summarise
from runback.runtime.base import environment
from runback.runtime.base.commands import is_python, main_file
from runback.runtime.base.configuration import project_settings
from runback.runtime.base.import_reference import check_reference
from runback.runtime.base.labels import checked_group, checked_identity, checked_tags
from runback.runtime.base.specs import RecordSpec, new_id
from runback.sdk.workspaces import check_workspace
from runback.store import Store, reader
from runback.store.leases import new_token

Command = Sequence[str | os.PathLike[str]]


class Batch(msgspec.Struct, frozen=True):
    """The result of `Journal.record_each`: the server's exit code, and the runs that it made."""

    exit_code: int
    runs: tuple[Run, ...]

    def to_json(self) -> dict[str, Any]:
        """Returns what `runback record --each --json` prints."""
        return {"exit_code": self.exit_code, "runs": list(map(summarise, self.runs))}


def words_of(command: Command) -> tuple[str, ...]:
    if isinstance(command, str):
        raise Error("A command is a list of words.", 'For example: ["python", "agent.py"]')
    return tuple(os.fspath(word) for word in command)


def new_spec(
    store: Store,
    command: Command,
    tags: Mapping[str, str] | None,
    identity: str | None,
    group: str | None,
    policy: str | os.PathLike[str] | None,
    workspace: str | os.PathLike[str] | None,
) -> RecordSpec:
    """Checks the options of a recording, and returns them as the launcher takes them."""
    words = words_of(command)
    if workspace is not None:
        check_workspace(os.path.abspath(workspace), store.place)
    if policy is None:
        policy = project_settings(main_file(words))
    return RecordSpec(
        store=store.place,
        name=_agent_name(words),
        tags=checked_tags(tags),
        identity=checked_identity(identity),
        group=checked_group(group),
        command=words,
        policy=None if policy is None else os.path.abspath(policy),
        workspace=None if workspace is None else os.path.abspath(workspace),
    )


def with_id(spec: RecordSpec, id: str | None) -> RecordSpec:
    return replace(spec, run=new_id(id))


def record(spec: RecordSpec, stdout: Output, *, proxy: bool) -> None:
    # The proxy loads all of the capture code, which a reader of runs does not need.
    if not proxy and is_wrapper(spec.command, os.getcwd()):
        from runback.proxy import wrapper

        report = wrapper.record(spec, stdout)
    elif not proxy and is_python(spec.command, os.getcwd()):
        report = launcher.record(spec, stdout)
    else:
        from runback.proxy import command

        report = command.record(spec, stdout)
    if failure := report.diagnostics.failure:
        raise Error(*failure)


def record_each(store: Store, spec: RecordSpec, function: str, stdout: Output) -> Batch:
    spec = replace(spec, each=check_reference(function), token=new_token())
    # An empty write creates the store, or fails, before the server starts.
    store.database.write([])
    report = launcher.record(spec, stdout)
    if failure := report.diagnostics.failure:
        raise Error(*failure)
    return Batch(report.outcome["exit_code"], tuple(reader.runs_under(store, spec.token)))


def require_same_command(run: Run, spec: RecordSpec) -> None:
    """Compares the arguments but not the program's path, which differs between environments."""
    launch = run._recording.launch
    given = environment.describe_launch(spec.command).command
    # An earlier version named a run after its wrapper.
    is_same_name = run.name in (spec.name, os.path.basename(given[0]))
    if launch.function or run.parent or launch.command[1:] != given[1:] or not is_same_name:
        raise id_taken(run.id, "of another command")


def _agent_name(command: Sequence[str]) -> str:
    """Returns the script, module or program, without arguments, which may hold secrets."""
    if command and starts_python(command, os.getcwd()):
        command = python_part(command)
    program, *rest = [os.path.basename(word) for word in command] or [""]
    if not program.lower().startswith(("python", "pypy")) or rest[:1] == ["-c"]:
        return program
    return next((word for word in rest if not word.startswith("-")), program)
