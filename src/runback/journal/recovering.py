"""Resume, rollback, and what a person decides."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from runback.core.codec import Encoded, parse
from runback.core.log.rollbacks import Restoring, Rollback
from runback.core.policy.inbox import Pending
from runback.core.records import Run, Step
from runback.experiments.changing import stored
from runback.journal.reading import Command, Reading, words_of
from runback.launch.supervision import Output
from runback.recovery import group_rollback, leftovers, operator_actions
from runback.recovery.restore import restore
from runback.recovery.resume import resume
from runback.recovery.rollback import rollback
from runback.runtime.base.specs import Job
from runback.runtime.extensions.approvals import prompts
from runback.runtime.extensions.rollback.compensation import NOT_DONE
from runback.store.groups import group_of

_SERVED_AGAIN = "It failed as before, and nothing was tried again. For that, roll it back first."
_NEVER_RESTORED = "The agent did not call runback.restore(), so it ran from the top."


class Recovering(Reading):
    def pause(self, run: Run | str) -> None:
        """Asks a run that is going to stop before its next step."""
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
        """Serves the steps that have finished, and runs the rest. The run that it gives may be
        `waiting` or `paused`. Raises `Diverged`, having changed nothing, if the code no longer does
        what the history says."""
        job = Job(store=self.url, run=self._find(run).id, command=words_of(command))
        diagnostics = resume(replace(job, from_checkpoint=from_checkpoint), agent, stdout, yes=yes)
        if diagnostics.is_repetition:
            warnings.warn(_SERVED_AGAIN, stacklevel=2)
        if from_checkpoint and diagnostics.matched and diagnostics.started_from is None:
            warnings.warn(_NEVER_RESTORED, stacklevel=2)
        return self._find(job.run)

    def settle(
        self,
        run: Run | str,
        step: int | str,
        result: Any,
        *,
        by: str | None = None,
        replace: bool = False,
    ) -> Step:
        """Says what became of an effect in doubt: its result as JSON data, or `NOT_DONE`. `by` is
        your login name unless given. A step is settled once, unless `replace` overrules that."""
        run, encoded = self._find(run).id, None if result is NOT_DONE else Encoded(stored(result))
        name = prompts.name() if by is None else by
        number = operator_actions.settle(self._store, run, step, encoded, name, replaces=replace)
        leftovers.finish_if_clean(self._store, run)
        return self.show(run, number)

    def close_leftover(
        self, run: Run | str, step: int | str, *, undone: bool, by: str | None = None
    ) -> Step:
        """Takes what a rollback or an attempt has left out of the inbox: you have either `undone`
        it by hand, or decided to keep it."""
        run, name = self._find(run).id, prompts.name() if by is None else by
        operator_actions.require_name(name)
        number = leftovers.close(self._store, run, step, name, is_undone=undone)
        leftovers.finish_if_clean(self._store, run)
        return self.show(run, number)

    def inbox(self) -> list[Pending]:
        """What waits for a person, oldest first."""
        requests = (*leftovers.inbox(self._store), *operator_actions.inbox(self._store))
        one_a_step = {(request.run, request.step): request for request in requests}
        return sorted(one_a_step.values(), key=lambda request: request.since)

    def approve(self, run: Run | str, step: int | str, *, by: str, args: Any = None) -> Step:
        """Lets the waiting step run once, on the next resume: with exactly its arguments, but for
        those that `args` names."""
        run, edits = self._find(run).id, None if args is None else parse(stored(args))
        return self.show(run, operator_actions.approve(self._store, run, step, by, edits))

    def answer(self, run: Run | str, step: int | str, answer: Any, *, by: str) -> Step:
        """What the agent's `ask` gives on the next resume."""
        run = self._find(run).id
        return self.show(
            run, operator_actions.answer(self._store, run, step, by, Encoded(stored(answer)))
        )

    def reject(self, run: Run | str, step: int | str, *, by: str, reason: str) -> Step:
        """On the next resume, the agent gets `Denied` in place of the step's answer."""
        run = self._find(run).id
        return self.show(run, operator_actions.reject(self._store, run, step, by, reason))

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
        """Takes the run back to a checkpoint, or to just before a step: effects and files. Look at
        the report's `status`: only `done` means that everything was taken back. In a group, every
        run that took from the undone work goes back too."""
        job = Job(store=self.url, source=self._find(run).id, command=words_of(command))
        go_back = group_rollback.rollback if group_of(self._store, str(job.source)) else rollback
        return go_back(job, to, agent, dry_run=dry_run, partial=partial)

    def restore(self, run: Run | str, snapshot: str, *, dry_run: bool = False) -> Restoring:
        """Puts only the files back, to any snapshot of the run."""
        return restore(self._store, self._find(run).id, snapshot, dry_run=dry_run)
