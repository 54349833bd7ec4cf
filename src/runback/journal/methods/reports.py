"""The methods of `Journal` that report on runs, and add scores, notes and sign-offs to them."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from runback.core.errors import Error
from runback.core.records import Run
from runback.core.scores import Score, ScoreValue, checked_name, value_of
from runback.experiments.defaults import CHECK_SECONDS
from runback.journal.methods.base import FilePath, JournalBase
from runback.query import scores, selection
from runback.query.selection import FilterOptions
from runback.runtime.base.labels import login_name

if TYPE_CHECKING:
    from runback.experiments import checks
    from runback.experiments.scoring import Scoring
    from runback.journal.recording import Command
    from runback.launch.supervision import Output
    from runback.reports.audit import Audit
    from runback.reports.claims import Claims
    from runback.reports.review import Review
    from runback.reports.scorecard import Scorecard
    from runback.reports.signoffs import Correction, Signoff
    from runback.reports.triage.report import Triage


class ReportMethods(JournalBase):
    """Reviews, checks and scores runs."""

    def review(self, run: Run | str) -> Review:
        """Lists the actions of a run, who allowed each, and how to undo it.

        Args:
            run: The run.

        Returns:
            The actions, flags for what to look at first, and the notes and sign-offs.

        Raises:
            Error: There is no such run.
        """
        from runback.query.files import WorkspaceFiles
        from runback.reports.review import review

        found = self._find(run)
        source = found._recording
        files = WorkspaceFiles(source, self._store).of_step if source.workspace else lambda _: None
        return review(self._store, found, files, selection.later_runs(self._store, found))

    def claims(
        self,
        run: Run | str,
        *,
        live: bool = False,
        yes: bool = False,
        command: Command = (),
        agent: Callable[..., Any] | None = None,
        stdout: Output = None,
    ) -> Claims:
        """Checks the agent's `claim()` calls and its final answer against its steps' results.

        The check of the final answer is a heuristic. Other turns are not checked.

        Args:
            run: The run.
            live: Also replay the run with its reads run for real, and check against those results.
            yes, command, agent, stdout: With `live`, as for `replay`.

        Returns:
            A verdict for each claim, and the worst of them as `verdict`.

        Raises:
            Error: `command` or `agent` is given without `live`.
        """
        from runback.journal import experiments
        from runback.journal.recording import words_of
        from runback.reports.claims import check_claims

        found = self._find(run)
        diagnostics = None
        if live:
            diagnostics = experiments.replay_live(
                self._store, found, yes=yes, command=words_of(command), agent=agent, stdout=stdout
            )
        elif command or agent:
            raise Error(
                "Only a live check runs the agent, so the command or agent would not be used.",
                "Add `live=True`.",
            )
        return check_claims(found._recording, self._recording_if_stored, diagnostics)

    def audit(self, run: Run | str) -> Audit:
        """Checks whether a recording is complete enough to replay.

        Args:
            run: The run.

        Returns:
            What was recorded, what is missing, and how to close each gap.

        Raises:
            Error: There is no such run.
        """
        from runback.reports.audit import audit
        from runback.reports.contents import Contents

        return audit(Contents(self._find(run)._recording))

    def scorecard(self, **conditions: Unpack[FilterOptions]) -> Scorecard:
        """Sums up failures, cost and human effort over many runs.

        Args:
            **conditions: Select runs, as for `runs`. Forks and running runs are skipped.

        Returns:
            The figures. A figure that was not measured is None.

        Raises:
            Error: No run is selected.
        """
        from runback.reports.scorecard import scorecard
        from runback.runtime.base.configuration import find_settings

        runs = selection.select(self._store, selection.filter_of(conditions))
        scored = scores.scores_by_run(self._store, [run.id for run in runs])
        return scorecard(runs, find_settings(os.getcwd()).prices, scored)

    def score(
        self,
        run: Run | str,
        name: str,
        value: ScoreValue,
        *,
        step: int | str | None = None,
        by: str | None = None,
        reason: str | None = None,
    ) -> Score:
        """Gives a run or a step a person's score, which replaces their earlier one of that name.

        Args:
            run: The run, which may still be running.
            name: What is measured, such as `"correct"`.
            value: A number, True or `"pass"`, False or `"fail"`, or a label.
            step: The step to score instead of the whole run.
            by: The person's name. The default is the login name.
            reason: Why the score is given.

        Returns:
            The score.

        Raises:
            Error: The name or the value is not valid, or the run was erased.
        """
        from runback.runtime.extensions.approvals.deciders import authenticated

        value = value_of(checked_name(name), value)
        by = by or login_name()
        score = scores.score_for(
            self._find(run),
            name,
            value,
            source="person",
            by=by,
            step=step,
            reason=reason,
            authenticated=authenticated(self._store),
        )
        scores.add_scores(self._store, [score])
        return score

    def score_file(
        self, file: FilePath, *, name: str | None = None, by: str | None = None
    ) -> list[Score]:
        """Adds all the scores in a CSV or JSON Lines file, or none of them.

        Args:
            file: The file.
            name, by: As for `score`, for the rows that lack their own.

        Returns:
            The scores that were added.

        Raises:
            Error: The file cannot be read, or one of its lines is not valid.
        """
        from runback.interop import score_files

        found = score_files.read(self._store, Path(file), name, by or login_name())
        scores.add_scores(self._store, found)
        return found

    def score_runs(
        self,
        runs: Run | str | Iterable[Run | str],
        *,
        check: checks.Check,
        name: str | None = None,
        check_timeout: float = CHECK_SECONDS,
        jobs: int | None = None,
        progress: Callable[[int, int], object] | None = None,
    ) -> Scoring:
        """Gives each run a pass or a fail with a check. If the check crashes, the run gets neither.

        Args:
            runs: The runs, such as those that `runs` returns.
            check, check_timeout: As for `fork`.
            name: The name of the score. The default is the check's name, or else `"check"`.
            jobs: How many runs are checked at once.
            progress: Called with the number of runs done, and the total.

        Returns:
            The counts, and each run's verdict.

        Raises:
            Error: The check or the name is not valid.
        """
        from runback.experiments.scoring import score_runs

        ids = [run.id for run in self._find_all(runs)]
        return score_runs(self._store, ids, check, name, check_timeout, jobs, progress)

    def scores(self, run: Run | str, *, history: bool = False) -> list[Score]:
        """Lists the scores of a run and of its steps.

        Args:
            run: The run.
            history: Include the scores that later ones have replaced.

        Returns:
            The scores. A history is in the order in which they were given.

        Raises:
            Error: There is no such run.
        """
        id = self._find(run).id
        return scores.history(self._store, [id]) if history else scores.scores_of(self._store, id)

    def triage(self, run: Run | str | None = None, **conditions: Unpack[FilterOptions]) -> Triage:
        """Finds what goes wrong in many runs, or the suspect steps of one. It asks no model.

        Args:
            run: The run whose steps to rank. Without it, the selected runs are grouped.
            **conditions: Select runs, as for `runs`. Forks and running runs are skipped. Without
                `limit`, the newest 1,000 are read.

        Returns:
            The report, with `suspects` for one run and with `groups` otherwise.

        Raises:
            Error: No run is selected, or both a run and conditions are given.
        """
        from runback.reports.triage import triaging
        from runback.runtime.base.configuration import find_settings

        wanted = selection.filter_of(conditions)
        prices = find_settings(os.getcwd()).prices
        if run is None:
            return triaging.triage_runs(self._store, wanted, prices)
        if wanted != selection.RunFilter():
            raise Error("Triage takes one run or a filter, but not both.", "Leave one of them out.")
        return triaging.triage_run(self._store, self._find(run), prices)

    def note(self, run: Run | str, *, by: str, wrong: str, found: str, change: str) -> Correction:
        """Adds a note about a mistake to a run.

        Args:
            run: The run.
            by: The author's name.
            wrong: What was wrong.
            found: How the mistake was found.
            change: What should change.

        Returns:
            The note.

        Raises:
            Error: A text is empty.
        """
        from runback.reports import signoffs

        person = signoffs.author(self._store, by=by)
        return signoffs.correct(self._store, self._find(run).id, person, wrong, found, change)

    def signoff(self, run: Run | str, *, owner: str, version: str, fallback: str) -> Signoff:
        """Records that a person accepts the agent as it was in this run.

        Args:
            run: The run.
            owner: The person who is responsible for the agent.
            version: The version that is accepted.
            fallback: What to do if the agent goes wrong.

        Returns:
            The sign-off. It goes stale with another model, prompt, tool, policy, source or check.

        Raises:
            Error: A text is empty.
        """
        from runback.reports import signoffs
        from runback.reports.contents import Contents

        found = self._find(run)
        signoffs.sign(
            self._store, found.id, signoffs.author(self._store, owner=owner), version, fallback
        )
        later = selection.later_runs(self._store, found)
        return signoffs.signoffs_of(self._store, Contents(found._load()), later)[-1]
