"""The methods of `Journal` that list and show runs."""

from __future__ import annotations

from typing import Any, Unpack, overload

from runback.core.records import Run, Step
from runback.journal.methods.base import JournalBase
from runback.query import listing, selection
from runback.query.listing import ListedRun
from runback.query.selection import FilterOptions


class ReadingMethods(JournalBase):
    """Lists and shows runs."""

    def runs(self, **conditions: Unpack[FilterOptions]) -> list[Run]:
        """Lists runs, including forks.

        Args:
            tags: Select only runs that have all these tags. Numbers are compared as numbers.
            status: Select only runs with this status, such as `"failed"`.
            since, until: Select runs by their start: a datetime, `"2026-03-01"`, or `"7d"` ago.
            name: Select only runs of this agent.
            calling: Select only runs that called this tool.
            model: Select only runs that called this model.
            thread: Select only runs in this thread.
            search: Select only runs whose messages, arguments, results or errors hold all these
                words, in any case. Put a phrase in double quotes.
            score: Select only runs whose scores meet this condition, or each of a list of them.
            failed: Select only runs that crashed or have a failing score.
            limit: Keep only this many of the selected runs, newest first.

        Returns:
            The runs, newest first.

        Raises:
            Error: A condition is not valid.
        """
        return selection.list_runs(self._store, selection.filter_of(conditions))

    def listing(self, **conditions: Unpack[FilterOptions]) -> list[ListedRun]:
        """Lists runs with what each was about, and where a search matched it.

        Args:
            **conditions: Select runs, as for `runs`.

        Returns:
            For each run, newest first: the `run`, its first `request`, its `outcome`, its
            `scores`, and the search's `hit` with a `step` and a `snippet`.

        Raises:
            Error: A condition is not valid.
        """
        return listing.describe(self._store, self.runs(**conditions), conditions.get("search"))

    @overload
    def show(self, run: Run | str) -> Run: ...
    @overload
    def show(self, run: Run | str, step: int | str) -> Step: ...
    def show(self, run: Run | str, step: int | str | None = None) -> Run | Step:
        """Finds a run, or one of its steps.

        Args:
            run: The run.
            step: The step, if one is wanted.

        Returns:
            The `Run` as it is now, or the `Step`.

        Raises:
            Error: There is no such run or step, or the prefix fits several runs.
        """
        found = self._find(run)
        return found if step is None else found.step(step)

    def describe(self, run: Run | str, step: int | str | None = None) -> dict[str, Any]:
        """Describes a run, or one of its steps, as JSON data.

        Args:
            run: The run.
            step: The step, if one is wanted.

        Returns:
            What `runback show --json` prints.

        Raises:
            Error: There is no such run or step.
        """
        from runback.query import description

        found = self._find(run)
        if step is None:
            steps = description.describe_steps(found, self._store, may_share=False)
            return {**description.describe_head(found, self._store), "steps": list(steps)}
        return description.describe_scored_step(found.step(step), self._store)
