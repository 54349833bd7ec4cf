"""The methods of `Journal` with which a person decides for a run that waits."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from runback.core.records import Run, Step
from runback.journal.methods.reading import ReadingMethods

if TYPE_CHECKING:
    from runback.core.replay.inbox import Pending


class DecisionMethods(ReadingMethods):
    """Approves, rejects, answers and settles steps."""

    def inbox(self) -> list[Pending]:
        """Lists the steps that wait for a person.

        Returns:
            The approvals, questions, and effects to settle or undo, oldest first.
        """
        from runback.journal import recovery

        return recovery.inbox(self._store)

    def approve(self, run: Run | str, step: int | str, *, by: str, args: Any = None) -> Step:
        """Approves a waiting call. It runs once, with exactly these arguments, on the next resume.

        Args:
            run: The run.
            step: The waiting step.
            by: The name of the person who approves.
            args: New values for some of the call's arguments, by name.

        Returns:
            The step, with its approval.

        Raises:
            Error: The step is not waiting for approval, or `args` does not fit the call.
        """
        from runback.core.codec import parse
        from runback.experiments.changing import stored
        from runback.recovery import operator_actions
        from runback.runtime.extensions.approvals.deciders import decider

        id = self._find(run).id
        edits = None if args is None else parse(stored(args))
        person = decider(self._store, by)
        return self.show(id, operator_actions.approve(self._store, id, step, person, edits))

    def withdraw_approval(self, run: Run | str, step: int | str, *, by: str) -> Step:
        """Takes back an approval that has not been used. The call waits for a decision again.

        Args:
            run: The run.
            step: The approved step.
            by: The name of the person who takes the approval back.

        Returns:
            The step, with the agent's own arguments.

        Raises:
            Error: The step is not approved, the call has begun, or the run is being resumed.
        """
        from runback.recovery import operator_actions
        from runback.runtime.extensions.approvals.deciders import decider

        id = self._find(run).id
        person = decider(self._store, by)
        return self.show(id, operator_actions.withdraw(self._store, id, step, person))

    def reject(self, run: Run | str, step: int | str, *, by: str, reason: str) -> Step:
        """Rejects a waiting call. On the next resume, it raises `Denied` instead of running.

        Args:
            run: The run.
            step: The waiting step.
            by: The name of the person who rejects it.
            reason: The reason that the agent is given.

        Returns:
            The step, with its decision.

        Raises:
            Error: The step is not waiting for a person.
        """
        from runback.recovery import operator_actions
        from runback.runtime.extensions.approvals.deciders import decider

        id = self._find(run).id
        person = decider(self._store, by)
        return self.show(id, operator_actions.reject(self._store, id, step, person, reason))

    def answer(self, run: Run | str, step: int | str, answer: Any, *, by: str) -> Step:
        """Answers a question that the agent asked with `runback.ask`.

        Args:
            run: The run.
            step: The waiting step.
            answer: The value that `ask` returns on the next resume.
            by: The name of the person who answers.

        Returns:
            The step, with its answer.

        Raises:
            Error: The step is not waiting for an answer.
        """
        from runback.core.codec import Encoded
        from runback.experiments.changing import stored
        from runback.recovery import operator_actions
        from runback.runtime.extensions.approvals.deciders import decider

        id = self._find(run).id
        person = decider(self._store, by)
        number = operator_actions.answer(self._store, id, step, person, Encoded(stored(answer)))
        return self.show(id, number)

    def settle(
        self,
        run: Run | str,
        step: int | str,
        result: Any,
        *,
        by: str | None = None,
        replace: bool = False,
    ) -> Step:
        """Declares whether an effect whose outcome is unknown happened.

        Args:
            run: The run.
            step: The effect.
            result: Its result as JSON data if it happened, or `runback.NOT_DONE` if it did not.
            by: The name of the person who decides. The default is your login name.
            replace: Replace an earlier settlement. Both stay in the history.

        Returns:
            The settled step.

        Raises:
            Error: The step's outcome is known, or it is settled and `replace` is false.
        """
        from runback.journal import recovery

        id = self._find(run).id
        person = recovery.decider(self._store, by)
        number = recovery.settle(self._store, id, step, result, person, replace=replace)
        return self.show(id, number)

    def close_leftover(
        self, run: Run | str, step: int | str, *, undone: bool, by: str | None = None
    ) -> Step:
        """Removes from the inbox an effect that a rollback or an attempt could not undo.

        Args:
            run: The run.
            step: The effect.
            undone: True if you undid the effect by hand, and false if you are keeping it.
            by: The name of the person who decides. The default is your login name.

        Returns:
            The step.

        Raises:
            Error: No rollback left that step in place.
        """
        from runback.journal import recovery

        id = self._find(run).id
        person = recovery.decider(self._store, by)
        return self.show(id, recovery.close_leftover(self._store, id, step, person, undone=undone))
