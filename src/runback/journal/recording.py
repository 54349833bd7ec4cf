"""Recording a command."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from runback import proxy
from runback.core.errors import Error
from runback.core.records import Run
from runback.core.replay.outcomes import id_taken
from runback.journal.reading import Command, words_of
from runback.journal.recovering import Recovering
from runback.launch import launcher
from runback.launch.supervision import Output
from runback.query.description import summarise
from runback.runtime.base import environment
from runback.runtime.base.commands import is_python, main_file
from runback.runtime.base.configuration import project_settings
from runback.runtime.base.import_reference import check_reference
from runback.runtime.base.specs import Job, checked_group, checked_identity, checked_tags, new_id
from runback.sdk.bootstrap import check_workspace
from runback.store import reader
from runback.store.leases import new_token


class Batch(msgspec.Struct, frozen=True):
    """How a server ended, and the runs that it made."""

    exit_code: int
    runs: tuple[Run, ...]

    def to_json(self) -> dict[str, Any]:
        return {"exit_code": self.exit_code, "runs": list(map(summarise, self.runs))}


class Recording(Recovering):
    def record(
        self,
        command: Command,
        *,
        id: str | None = None,
        tags: Mapping[str, str] | None = None,
        identity: str | None = None,
        group: str | None = None,
        policy: str | os.PathLike[str] | None = None,
        workspace: str | os.PathLike[str] | None = None,
        stdout: Output = None,
    ) -> Run:
        """Runs a command to its end, as one run. One that is not Python goes through the proxy.

        `policy` is a settings file to use instead of the nearest `runback.toml`. If the `id`
        exists, that run is resumed, or if it has finished, returned.
        """
        job = replace(
            self._recording_job(command, tags, identity, group, policy, workspace), run=new_id(id)
        )
        if id and self._store.run(id):
            run = self._find(id)
            _require_same_command(run, job)
            return self.resume(
                run, command=command, stdout=stdout, yes=run._recording.launch.is_proxied
            )
        can_attach = is_python(job.command, os.getcwd())
        report = launcher.record(job, stdout) if can_attach else proxy.run(job, None, stdout)
        if failure := report.diagnostics.failure:
            raise Error(*failure)
        return self._find(job.run)

    def record_each(
        self,
        function: str,
        command: Command,
        *,
        tags: Mapping[str, str] | None = None,
        identity: str | None = None,
        group: str | None = None,
        policy: str | os.PathLike[str] | None = None,
        workspace: str | os.PathLike[str] | None = None,
        stdout: Output = None,
    ) -> Batch:
        """Runs a Python server to its end, with each call of `module:function` as a run."""
        job = self._recording_job(command, tags, identity, group, policy, workspace)
        job = replace(job, each=check_reference(function), token=new_token())
        self._store.database.write([])
        report = launcher.record(job, stdout)
        if failure := report.diagnostics.failure:
            raise Error(*failure)
        return Batch(report.outcome["exit_code"], (*reader.runs_under(self._store, job.token),))

    def _recording_job(
        self,
        command: Command,
        tags: Mapping[str, str] | None,
        identity: str | None,
        group: str | None,
        policy: str | os.PathLike[str] | None,
        workspace: str | os.PathLike[str] | None,
    ) -> Job:
        words = words_of(command)
        if workspace is not None:
            check_workspace(os.path.abspath(workspace), self.url)
        if policy is None:
            policy = project_settings(main_file(words))
        return Job(
            store=self.url,
            name=_name(words),
            tags=checked_tags(tags),
            identity=checked_identity(identity),
            group=checked_group(group),
            command=words,
            policy=None if policy is None else os.path.abspath(policy),
            workspace=None if workspace is None else os.path.abspath(workspace),
        )


def _require_same_command(run: Run, job: Job) -> None:
    """The program may have moved, as into another environment."""
    launch = run._recording.launch
    typed = environment.launch(job.command).command
    if launch.function or run.parent or launch.command[1:] != typed[1:] or run.name != job.name:
        raise id_taken(run.id, "of another command")


def _name(command: Sequence[str]) -> str:
    """The script, module or program, without its arguments, which may hold anything."""
    program, *rest = [os.path.basename(word) for word in command] or [""]
    if not program.lower().startswith(("python", "pypy")) or rest[:1] == ["-c"]:
        return program
    return next((word for word in rest if not word.startswith("-")), program)
