"""The methods of `Journal` that record a program."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from runback.core.records import Run
from runback.journal.methods.base import FilePath
from runback.journal.methods.recovery import RecoveryMethods

if TYPE_CHECKING:
    from runback.journal.recording import Batch, Command
    from runback.launch.supervision import Output


class RecordingMethods(RecoveryMethods):
    """Records programs. Recording with an id that exists resumes that run."""

    def record(
        self,
        command: Command,
        *,
        id: str | None = None,
        tags: Mapping[str, str] | None = None,
        identity: str | None = None,
        group: str | None = None,
        policy: FilePath | None = None,
        workspace: FilePath | None = None,
        stdout: Output = None,
        proxy: bool = False,
    ) -> Run:
        """Runs a command and records it. An agent that is not Python is recorded by the proxy.

        Args:
            command: The program and its arguments, such as `["python", "agent.py"]`.
            id: The run's id. If that run exists, it is resumed, or returned if it has finished.
            tags: Names and values to find the run by.
            identity: The user or role on whose behalf the agent acts.
            group: The name of a group of runs that are rolled back together.
            policy: A settings file to use instead of the nearest `runback.toml`.
            workspace: A folder whose files are saved at each step.
            stdout: Where the agent's output goes, instead of standard output.
            proxy: Whether to record through the proxy even if the command starts Python.

        Returns:
            The run. Its `status` says whether the agent succeeded.

        Raises:
            Error: The command cannot be started, or the id belongs to another command.
            Diverged: The run was resumed, and the agent did not do what was recorded.
        """
        from runback.journal import recording

        spec = recording.new_spec(self._store, command, tags, identity, group, policy, workspace)
        spec = recording.with_id(spec, id)
        if id and self._store.run(id):
            run = self._find(id)
            recording.require_same_command(run, spec)
            is_proxied = run._recording.launch.is_proxied
            return self.resume(run, command=command, stdout=stdout, yes=is_proxied)
        recording.record(spec, stdout, proxy=proxy)
        return self._find(spec.run)

    def record_each(
        self,
        function: str,
        command: Command,
        *,
        tags: Mapping[str, str] | None = None,
        identity: str | None = None,
        group: str | None = None,
        policy: FilePath | None = None,
        workspace: FilePath | None = None,
        stdout: Output = None,
    ) -> Batch:
        """Runs a Python server until it exits, and records each call of one function as a run.

        Args:
            function: The function, as `module:function`.
            command: The command that starts the server.
            tags, identity, group, policy, workspace, stdout: As for `record`.

        Returns:
            The server's `exit_code`, and its `runs`.

        Raises:
            Error: The command cannot be started, or the function cannot be found.
        """
        from runback.journal import recording

        spec = recording.new_spec(self._store, command, tags, identity, group, policy, workspace)
        return recording.record_each(self._store, spec, function, stdout)
