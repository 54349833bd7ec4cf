"""The methods of `Journal` that start, continue and read stored experiments."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Unpack

from runback.core.records import Run
from runback.journal.methods.base import FilePath, JournalBase
from runback.query import selection

if TYPE_CHECKING:
    from runback.experiments import checks
    from runback.experiments.changing import Functions
    from runback.experiments.cohort import Cohort
    from runback.experiments.gate.results import GateReport
    from runback.experiments.loop import Options
    from runback.experiments.sweep.report import Sweep
    from runback.journal.experiments import CohortKeywords
    from runback.journal.gating import GateKeywords
    from runback.journal.recording import Command


class ExperimentMethods(JournalBase):
    """Runs cohorts, gates and sweeps."""

    def cohort(
        self,
        *,
        at: int | str | None = None,
        check: checks.Check,
        base: str | None = None,
        from_checkpoint: bool = False,
        command: Command = (),
        **options: Unpack[CohortKeywords],
    ) -> Cohort:
        """Tries one change on many runs, and counts the runs that it fixes and breaks.

        Give the change with the same keywords as for `fork`. Forks and running runs are skipped.

        Args:
            at: The step before which each fork begins. It is looked up in each run.
            tags, status, since, until, name, calling, thread, search, score, failed, limit: Select
                runs, as for `runs`.
            recorded_model: Select only runs that called this model, since `model` is the change.
            check, check_timeout, fork_timeout, jobs, from_checkpoint, base: As for `fork`.
            yes, command, agent: As for `replay`.
            dry_run: Only estimate the cost.
            budget: Start no further run once about this much is spent.
            max_tokens: Start no further run once about this many tokens are used.
            rate: The most model calls to make in a minute.
            engine: Where the forks run: `"local"` or `"ray"`.
            ray_address: The address of the Ray cluster.
            confirm: Called with the estimate before anything is spent. It may raise to cancel.
            progress: Called with the number of runs done, and the total.

        Returns:
            The report, which is also stored as an experiment.

        Raises:
            Error: No change is given, no run is selected, or the cost is unknown despite a budget.
        """
        from runback.journal import experiments
        from runback.journal.recording import words_of

        run_filter = selection.take_experiment_filter(options)
        return experiments.start_cohort(
            self._store,
            run_filter,
            options,
            at=at,
            check=check,
            command=words_of(command),
            from_checkpoint=from_checkpoint,
            base=base,
        )

    def resume_cohort(
        self,
        id: str,
        *,
        retry: bool = False,
        check: checks.Check | None = None,
        tool: Functions | None = None,
        **options: Unpack[Options],
    ) -> Cohort:
        """Continues a cohort with the runs that it has not tried yet.

        Args:
            id: The experiment's id, or `"last"`.
            retry: Also try again the runs that could not be judged.
            check, tool: Give these again if they were functions, which cannot be stored.
            **options: The limits and callbacks of `cohort`.

        Returns:
            The report of the whole cohort.

        Raises:
            Error: There is no such experiment, or a function that it needs is missing.
        """
        from runback.experiments import cohort_runner
        from runback.experiments.plans import read_plan, with_secrets
        from runback.runtime.base.redacting import redactor_for

        plan = with_secrets(read_plan(self._store, id, "cohort"), redactor_for())
        return cohort_runner.run_cohort(
            self._store, plan, check or plan.check, tool or {}, options, retry=retry
        )

    def gate(
        self,
        bundle: FilePath | None = None,
        *,
        base: str | Callable[..., Any],
        check: checks.Check | None = None,
        command: Command = (),
        keep: bool = False,
        sweep: bool = False,
        runs: Sequence[str] = (),
        accept: bool = False,
        **options: Unpack[GateKeywords],
    ) -> GateReport:
        """Tests the current code against recorded runs, without performing any effect.

        Each run is replayed. One that drifts is forked with live model calls, beside a control.

        Args:
            bundle: A bundle whose runs are tested instead of the store's. It needs `command` or
                `agent`.
            base: The code before the change: a git commit, branch or tag, or an `@agent` function.
            check: Judges each run that drifts, as for `fork`. A run that now passes is improved.
            command: A command to run instead of the recorded one. The word `{args}` stands for the
                arguments with which each run was recorded.
            keep: Import the bundle into this store, instead of into a temporary one.
            sweep: Also sweep each run, and fail if the change adds a finding.
            runs: Test only the runs with these ids.
            accept: Then rewrite the bundle, so that its runs are recordings of the current code.
            **options: The filter of `runs`, and the limits and callbacks of `cohort`.

        Returns:
            The report, whose `verdict` is `"pass"`, `"fail"` or `"inconclusive"`. It is also stored
            as an experiment.

        Raises:
            Error: `base` names no commit, or no run is selected.
        """
        from runback.journal import gating
        from runback.journal.recording import words_of

        words = words_of(command)
        return gating.start_gate(
            self._store,
            bundle,
            options,
            base=base,
            check=check,
            command=words,
            keep=keep,
            sweep=sweep,
            runs=runs,
            accept=accept,
        )

    def resume_gate(
        self,
        id: str,
        *,
        retry: bool = False,
        check: checks.Check | None = None,
        base: Callable[..., Any] | None = None,
        **options: Unpack[Options],
    ) -> GateReport:
        """Continues a gate that was interrupted, or that ran out of budget.

        Args:
            id: The experiment's id, or `"last"`.
            retry: Also try again the runs that could not be judged.
            check, base: Give these again if they were functions, which cannot be stored.
            **options: The limits and callbacks of `cohort`.

        Returns:
            The report of the whole gate.

        Raises:
            Error: There is no such gate, or the working tree has changed since it began.
        """
        from runback.journal import gating

        return gating.resume_gate(self._store, id, options, base=base, check=check, retry=retry)

    def experiments(self) -> list[Cohort | GateReport | Sweep]:
        """Lists the stored cohorts, gates and sweeps.

        Returns:
            The report of each, newest first.
        """
        from runback.store.experiments import plans

        return list(map(self.experiment, plans(self._store)))

    def experiment(self, id: str) -> Cohort | GateReport | Sweep:
        """Reads a stored cohort, gate or sweep.

        Args:
            id: The experiment's id, or `"last"`.

        Returns:
            Its report.

        Raises:
            Error: There is no such experiment.
        """
        from runback.experiments import cohort
        from runback.experiments.gate.verdict import read_gate
        from runback.experiments.plans import read_plan
        from runback.experiments.sweep.report import stored_report

        plan = read_plan(self._store, id)
        if plan.kind == "gate":
            return read_gate(self._store, plan)
        if plan.kind == "sweep":
            return stored_report(self._store, plan)
        return cohort.report(self._store, plan)

    def sweep(
        self,
        runs: Run | str | Iterable[Run | str],
        *,
        faults: str | Sequence[str] = (),
        at: int | str | None = None,
        check: checks.Check | None = None,
        offline: bool = False,
        command: Command = (),
        **options: Unpack[Options],
    ) -> Sweep:
        """Tries every fault at every step of good runs, and finds what the agent would get wrong.

        No effect is performed, and no service is called.

        Args:
            runs: One run or several. A bundle's path stands for its good runs, and imports them.
            faults: Try only these kinds of fault, such as `["timeout", "lost_answer"]`.
            at: Try only this step, and the steps inside it.
            offline: Never ask the model.
            yes: Ask the model where the recording has no answer. Otherwise as for `replay`.
            confirm: Called with the report so far if some cases need the model. If it is given,
                the model is asked only if it returns True.
            dry_run: Only list the cases, and estimate their cost.
            check, check_timeout, fork_timeout, jobs: As for `fork`.
            budget, max_tokens, rate, engine, ray_address, progress: As for `cohort`.
            command, agent: As for `replay`.

        Returns:
            The report, which is also stored as an experiment.

        Raises:
            Error: A run has failed or has no code, or none of the faults fits any step.
        """
        from runback.journal import sweeps
        from runback.journal.recording import words_of

        return sweeps.sweep(
            self._store,
            self._find_all(sweeps.with_bundles_imported(self._store, runs)),
            faults=faults,
            at=at,
            check=check,
            offline=offline,
            command=words_of(command),
            options=options,
        )

    def write_tests(self, sweep: Sweep, file: FilePath) -> None:
        """Writes a pytest file with a test for each finding, and a bundle of the runs beside it.

        Args:
            sweep: The report of a sweep of this store.
            file: The new file, such as `"tests/test_faults.py"`.

        Raises:
            Error: The sweep has no finding, or the file or its bundle exists already.
        """
        from runback.journal import sweeps

        sweeps.write_tests(self._store, sweep, file)
