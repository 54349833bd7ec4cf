"""The methods of `Journal` that pause, resume and roll back a run."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from runback.core.records import Run
from runback.journal.methods.base import JournalBase

if TYPE_CHECKING:
    from runback.core.log.rollbacks import Restoring, Rollback
    from runback.journal.recording import Command
    from runback.launch.supervision import Output


class RecoveryMethods(JournalBase):
    """Pauses, resumes and rolls back runs."""

    def pause(self, run: Run | str) -> None:
        """Asks a running run to stop before its next step.

        Args:
            run: The run.

        Raises:
            Error: The run is not running.
        """
        from runback.recovery import operator_actions

        operator_actions.pause(self._store, self._find(run))

    def resume(
        self,
        run: Run | str,
        *,
        from_checkpoint: bool = False,
        yes: bool = False,
        command: Command = (),
        agent: Callable[..., Any] | None = None,
        stdout: Output = None,
    ) -> Run:
        """Continues a run. Finished steps return their recorded results, and the rest run for real.

        Args:
            run: The run.
            from_checkpoint: Start from the agent's last checkpoint.
            yes, command, agent, stdout: As for `replay`.

        Returns:
            The run, which may be `waiting` or `paused` again.

        Raises:
            Diverged: The agent no longer does what was recorded. Nothing was changed.
            Error: The run cannot be resumed, for example because it is running or is a fork.
        """
        from runback.journal import recovery
        from runback.journal.recording import words_of
        from runback.runtime.base.specs import ResumeSpec

        id = self._find(run).id
        spec = ResumeSpec(
            store=self.url, source=id, command=words_of(command), from_checkpoint=from_checkpoint
        )
        recovery.resume_run(spec, agent, stdout, yes=yes)
        return self._find(id)

    def rollback(
        self,
        run: Run | str,
        *,
        to: int | str | None = None,
        dry_run: bool = False,
        partial: bool = False,
        command: Command = (),
        agent: Callable[..., Any] | None = None,
    ) -> Rollback:
        """Undoes a run's effects, latest first, and restores its files.

        In a group, every run that used the undone work is rolled back too.

        Args:
            run: The run.
            to: A checkpoint, a step to go back before, or 0 for the start. The default is the
                latest checkpoint before the failure.
            dry_run: Only return the plan.
            partial: Roll back even if some effects cannot be undone.
            command, agent: As for `replay`.

        Returns:
            The report. Only the `status` `"done"` means that everything was undone.

        Raises:
            Error: The run is running or has no code, or the rollback was interrupted.
        """
        from runback.journal.recording import words_of
        from runback.recovery import group_rollback
        from runback.recovery.rollback import RollbackTarget, rollback
        from runback.store.groups import group_of

        id = self._find(run).id
        target = RollbackTarget(self.url, id, words_of(command))
        roll_back = group_rollback.rollback if group_of(self._store, id) else rollback
        return roll_back(target, to, agent, dry_run=dry_run, partial=partial)

    def restore(self, run: Run | str, snapshot: str, *, dry_run: bool = False) -> Restoring:
        """Restores the workspace's files from a snapshot, and undoes no effect.

        Args:
            run: The run.
            snapshot: The id of any of the run's snapshots.
            dry_run: Only report what would change.

        Returns:
            The files that changed, and in `saved` the snapshot of what was replaced.

        Raises:
            Error: The run has no workspace, or no such snapshot.
        """
        from runback.recovery.restore import restore

        return restore(self._store, self._find(run).id, snapshot, dry_run=dry_run)
