"""`Journal`, the Python interface to a store. Each command is a method of the same name.

The methods find the runs that they are given, and delegate the work. The other files of this
package hold the argument checks that are too long for a method.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack, overload

from runback.core.errors import Error
from runback.core.records import Run, Step
from runback.core.scores import Score, ScoreValue, checked_name, value_of
from runback.experiments.defaults import BLAME_SAMPLES, CHECK_SECONDS
from runback.query import indexing, listing, scores, selection
from runback.query.listing import ListedRun
from runback.query.selection import FilterOptions
from runback.runtime.base.labels import checked_tags
from runback.store import Store, open_store, reader

if TYPE_CHECKING:
    from runback.core.log.recording import Recording
    from runback.core.log.rollbacks import Restoring, Rollback
    from runback.core.replay.inbox import Pending
    from runback.core.replay.verdict import Replay
    from runback.experiments import checks
    from runback.experiments.blame import Blame
    from runback.experiments.changing import Changes, Functions
    from runback.experiments.cohort import Cohort
    from runback.experiments.diff.steps import Diff
    from runback.experiments.fork import Fork
    from runback.experiments.gate.results import GateReport
    from runback.experiments.loop import Options
    from runback.experiments.scoring import Scoring
    from runback.experiments.sweep.report import Sweep
    from runback.interop.collector import CollectedRun, Collector
    from runback.interop.copying import CopyReport
    from runback.interop.exporting import Export
    from runback.interop.importing import Import, Progress
    from runback.journal.experiments import CohortKeywords
    from runback.journal.gating import GateKeywords
    from runback.journal.recording import Batch, Command
    from runback.launch.supervision import Output
    from runback.maintenance.checking import Check
    from runback.maintenance.pruning import Prune
    from runback.reports.audit import Audit
    from runback.reports.claims import Claims
    from runback.reports.review import Review
    from runback.reports.scorecard import Scorecard
    from runback.reports.signoffs import Correction, Signoff
    from runback.reports.triage.report import Triage

FilePath = str | os.PathLike[str]


class Journal:
    """The runs in one store.

    Wherever a method takes a run, give a `Run`, an id, a unique prefix of an id, or `"last"`.
    Wherever it takes a step, give a number or a name, such as `14`, `"refund"` or `"refund#2"`.
    Every method raises `Error` if the run or step does not exist, or the store cannot be used.

    Args:
        url: The store's folder, or a PostgreSQL URL. The default is `RUNBACK_STORE`, or else the
            nearest `.runback` folder.

    Raises:
        Error: The URL is not valid.
    """

    def __init__(self, url: FilePath | None = None) -> None:
        self._store = open_store(url)

    def __repr__(self) -> str:
        return f"Journal({self.url!r})"

    @property
    def url(self) -> str:
        """The store's folder or URL, without any password."""
        return self._store.place

    # Record and read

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

    # Replay and experiment

    def replay(
        self,
        run: Run | str,
        *,
        live: bool = False,
        strict: bool = False,
        break_at: int | str | None = None,
        yes: bool = False,
        command: Command = (),
        agent: Callable[..., Any] | None = None,
        stdout: Output = None,
    ) -> Replay:
        """Runs the agent offline against its recording, and checks that it does the same.

        An `@agent` that is defined in this process runs here. Any other agent gets a new process.

        Args:
            run: The run to replay.
            live: Also run each read for real, and report results that differ from the recording.
            strict: Count different standard output as drift.
            break_at: Open the debugger in your own code, just before this step.
            yes: Agree to run an agent that may repeat real work. For example, an agent that was
                recorded by the proxy runs its own tools for real.
            command: A command to run instead of the recorded one.
            agent: An `@agent` function to call instead of the recorded one.
            stdout: Where the output of the agent's process goes, instead of standard output.

        Returns:
            The report. Its `verdict` is `"match"`, `"drift"` or `"unverifiable"`.

        Raises:
            Error: The agent cannot be started, or needs `yes=True`.
        """
        from runback.experiments import rerun
        from runback.journal.recording import words_of
        from runback.runtime.base.specs import ReplaySpec

        found = self._find(run)
        source = found._recording
        spec = ReplaySpec(
            store=self.url,
            source=source.id,
            command=words_of(command),
            compare_live=live,
            break_at=None if break_at is None else found._step_on_path(break_at).number,
        )
        rerun.require_consent(spec.command, source, yes=yes, is_offline=not live)
        return rerun.replay(spec, source, agent, stdout, strict=strict)

    def fork(
        self,
        run: Run | str,
        *,
        at: int | str | None = None,
        samples: int | None = None,
        base: str | None = None,
        check: checks.Check | None = None,
        check_timeout: float = CHECK_SECONDS,
        fork_timeout: float | None = None,
        jobs: int | None = None,
        from_checkpoint: bool = False,
        reads: Sequence[str] = (),
        fault: str | None = None,
        yes: bool = False,
        command: Command = (),
        agent: Callable[..., Any] | None = None,
        stdout: Output = None,
        **changes: Unpack[Changes],
    ) -> Fork:
        """Replays a run up to a step, changes something, and lets the agent continue.

        Args:
            run: The run to fork.
            at: The step before which the fork begins.
            samples: Run this many forks with the change and as many without, and compare them.
            base: With `code`, the commit whose code the controls run. The default is the commit
                at which the run was recorded, or else `HEAD`.
            check: What judges a run: an expression, a name from `[checks]`, a `CheckSpec`, or a
                function or shell command that gets the run as `describe` returns it.
            check_timeout: The seconds that a check may take.
            fork_timeout: With `samples`, the seconds after which a fork is stopped and left out.
            jobs: How many forks run at once.
            from_checkpoint: Start from the agent's last checkpoint before the step.
            reads: Names of tools that count as reads in this fork, and so run for real.
            fault: Give the step this fault, such as `"timeout"` or `"lost_answer"`.
            yes, command, agent, stdout: As for `replay`.
            result: The result that the step returns.
            state: New values for parts of the checkpoint's state, by path.
            model: The model to use from the step on, as `NAME` or `NAME@BASE_URL`.
            set: Settings for each model call from the step on.
            instructions: The system prompt from the step on.
            resample: Ask the model again from the step on.
            fresh: Run every model call and read live, by default from the first step.
            refresh: Names of reads to run for real instead of using their recorded results.
            tool: Replacements for tools, by name: functions, or `module:function`.
            policy: A settings file whose policy applies from the step on.
            code: Run the reads whose code or version has changed.
            allow_effects: Perform new effects for real.

        Returns:
            A report of what changed. The fork is stored as a run with the report's `id`.

        Raises:
            Error: No change is given, it does not fit the step, or the agent cannot be started.
        """
        from runback.experiments.runner import ForkOptions
        from runback.journal import experiments
        from runback.journal.recording import words_of

        return experiments.fork(
            self._find(run),
            at,
            changes,
            samples=samples,
            base=base,
            check=check,
            check_timeout=check_timeout,
            fork_timeout=fork_timeout,
            jobs=jobs,
            reads=reads,
            fault=fault,
            options=ForkOptions(self.url, words_of(command), from_checkpoint=from_checkpoint),
            yes=yes,
            agent=agent,
            stdout=stdout,
        )

    def diff(self, left: Run | str, right: Run | str) -> Diff:
        """Compares two runs step by step.

        Args:
            left: One run, called A in the report.
            right: The other run, called B.

        Returns:
            The aligned steps, the first difference, and its likely causes.

        Raises:
            Error: Either run does not exist.
        """
        from runback.experiments.diff import comparison

        one = self._find(left)._recording
        other = self._find(right)._recording
        return comparison.diff(one, other, self._store)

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
            runs: One run or several.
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
            self._find_all(runs),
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

    def blame(
        self,
        run: Run | str,
        *,
        check: checks.Check,
        against: Run | str | None = None,
        model: str | None = None,
        max_samples: int = BLAME_SAMPLES,
        allow_effects: bool = False,
        check_timeout: float = CHECK_SECONDS,
        fork_timeout: float | None = None,
        jobs: int | None = None,
        engine: str = "local",
        ray_address: str | None = None,
        yes: bool = False,
        command: Command = (),
        agent: Callable[..., Any] | None = None,
        progress: Callable[[int, int], object] | None = None,
    ) -> Blame:
        """Finds the step that makes a run fail a check, by forking it at different steps.

        Args:
            run: The run that fails.
            against: A run that passes. The forks use its results instead of new ones.
            model: For an imported run, the model that the forks ask, as `NAME` or `NAME@URL`.
            max_samples: The most forks to run.
            check, check_timeout, fork_timeout, jobs, allow_effects: As for `fork`.
            engine, ray_address: As for `cohort`.
            yes, command, agent: As for `replay`.
            progress: Called with the number of forks run, and the most that may be run.

        Returns:
            The report. Its `step` is None if the evidence does not point to one step.

        Raises:
            Error: The agent cannot be started, `against` does not pass the check, or the run was
                imported and no model is named.
        """
        from runback.journal import experiments
        from runback.journal.recording import words_of

        return experiments.find_blame(
            self._store,
            self._find(run),
            None if against is None else self._find(against),
            check=check,
            model=model,
            max_samples=max_samples,
            allow_effects=allow_effects,
            check_timeout=check_timeout,
            fork_timeout=fork_timeout,
            jobs=jobs,
            engine=engine,
            ray_address=ray_address,
            yes=yes,
            command=words_of(command),
            agent=agent,
            progress=progress,
        )

    # Resume and roll back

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

    # Decide for a waiting run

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

    # Report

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
        value = value_of(checked_name(name), value)
        by = by or scores.login_name()
        score = scores.score_for(
            self._find(run), name, value, source="person", by=by, step=step, reason=reason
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

        found = score_files.read(self._store, Path(file), name, by or scores.login_name())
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

    # Move runs in and out

    def import_(
        self,
        paths: FilePath | Iterable[FilePath],
        *,
        tags: Mapping[str, str] | None = None,
        progress: Progress | None = None,
    ) -> Import:
        """Imports bundles, and traces that other tools recorded, as runs.

        Args:
            paths: Files or folders. The format of each file is detected.
            tags: Tags for each new run.
            progress: Called with the number done, the total, and `"files"` or `"traces"`.

        Returns:
            The report. A bad file is listed in `refused`, and does not stop the others.

        Raises:
            Error: None of the files holds a run.
        """
        from runback.journal import transfer

        return transfer.import_traces(self._store, paths, checked_tags(tags), progress)

    def collect(
        self,
        *,
        port: int = 4318,
        tags: Mapping[str, str] | None = None,
        on_run: Callable[[CollectedRun], object] | None = None,
        on_problem: Callable[[str], object] | None = None,
    ) -> Collector:
        """Starts to receive OTLP over HTTP on loopback, and to store each trace as a run.

        Args:
            port: The port, or 0 for a free one.
            tags: Tags for each run.
            on_run: Called, in another thread, each time that a run is stored or has grown.
            on_problem: Called with the reason for a refusal. The default logs a warning.

        Returns:
            The collector, which serves at its `endpoint` until it is closed.

        Raises:
            Error: The port is taken, or the store cannot be written.
        """
        from runback.journal import transfer

        return transfer.collect(self._store, port, checked_tags(tags), on_run, on_problem)

    def export(
        self,
        runs: Run | str | Iterable[Run | str],
        file: FilePath | None = None,
        *,
        format: str | None = None,
        endpoint: str | None = None,
        content: bool = False,
        files: bool = False,
        **conditions: Unpack[FilterOptions],
    ) -> Export:
        """Writes runs to a file, or sends them to an OpenTelemetry collector.

        Args:
            runs: One run or several.
            file: The file to write.
            format: `"bundle"`, `"receipts"` or `"otlp"`. The default is `"receipts"` for a
                `.jsonl` file, `"otlp"` for an endpoint, and otherwise `"bundle"`.
            endpoint: The URL of an OTLP/HTTP collector, instead of a file.
            content: Include inputs and outputs in receipts or spans. A bundle always has them.
            files: Include the workspace's snapshots in a bundle. They are not redacted.
            **conditions: Also export the runs that these select, as for `runs`.

        Returns:
            What was exported, and where to.

        Raises:
            Error: The options do not fit the format, or the destination cannot be written.
        """
        from runback.journal import transfer

        selected = selection.list_if_filtered(self._store, selection.filter_of(conditions))
        found = self._find_all([*self._find_all(runs), *selected])
        return transfer.export_runs(
            self._store, found, file, format=format, endpoint=endpoint, content=content, files=files
        )

    def copy(
        self,
        runs: Run | str | Iterable[Run | str],
        to: Journal | FilePath,
        *,
        stay: bool = False,
    ) -> CopyReport:
        """Copies runs, with their files, to another store.

        A run can be resumed or rolled back in only one store, which becomes the other store. In
        both, it can be read, replayed and forked.

        Args:
            runs: One run or several.
            to: The other store: a `Journal`, a folder or a URL.
            stay: Keep this store as the one where the runs can be resumed or rolled back.

        Returns:
            The copied runs, each with the store in which it can be resumed.

        Raises:
            Error: No run is named, or the runs cannot be stored there.
        """
        from runback.journal import transfer

        target = to._store if isinstance(to, Journal) else to
        return transfer.copy_runs(self._store, self._find_all(runs), target, stay=stay)

    # Maintain the store

    def prune(
        self, *, content: str | None = None, hashes: str | None = None, dry_run: bool = False
    ) -> Prune:
        """Removes data that is older than its retention period. This cannot be undone.

        Args:
            content: How long to keep content, such as `"30d"`, instead of `[retention]`.
                `[retention.effects]` still applies.
            hashes: How long to keep hashes, likewise.
            dry_run: Only report what would be removed.

        Returns:
            The runs that were pruned, and the runs that were spared.

        Raises:
            Error: A period is not valid.
        """
        from runback.journal import retention

        return retention.prune_expired(self._store, content, hashes, dry_run=dry_run)

    def erase(
        self,
        runs: Run | str | Iterable[Run | str] = (),
        *,
        tags: Mapping[str, str] | None = None,
        forks: bool = False,
        dry_run: bool = False,
    ) -> Prune:
        """Removes the content, hashes and tags of runs now. This cannot be undone.

        Args:
            runs: One run or several.
            tags: Also erase the runs that have all these tags.
            forks: Also erase their forks, which otherwise keep the content that they share.
            dry_run: Only report what would be removed.

        Returns:
            The runs that were erased, and the runs that were spared.

        Raises:
            Error: No run is named, and none has the tags.
        """
        from runback.journal import retention

        found = self._find_all(runs)
        if tags:
            # An erasure cannot be undone, so `1.10` does not select `1.1` as it does in a list.
            found += reader.list_runs(self._store, checked_tags(tags), None, None)
        return retention.erase(self._store, found, by_tag=bool(tags), forks=forks, dry_run=dry_run)

    def pin(self, run: Run | str) -> Run:
        """Protects a run from being pruned or erased.

        Args:
            run: The run.

        Returns:
            The pinned run.

        Raises:
            Error: There is no such run.
        """
        from runback.store import maintenance

        id = self._find(run).id
        maintenance.pin(self._store, id, is_pinned=True)
        return self._find(id)

    def unpin(self, run: Run | str) -> Run:
        """Lets a pinned run be pruned or erased again.

        Args:
            run: The run.

        Returns:
            The run, no longer pinned.

        Raises:
            Error: There is no such run.
        """
        from runback.store import maintenance

        id = self._find(run).id
        maintenance.pin(self._store, id, is_pinned=False)
        return self._find(id)

    def check(
        self, *, reindex: bool = False, progress: Callable[[int, int], object] | None = None
    ) -> Check:
        """Checks the whole store for damage, and changes no run.

        Args:
            reindex: First discard the search index, and build it again from the runs.
            progress: Called with the number of runs checked, and the total.

        Returns:
            The report. Its `ok` is false if anything is damaged.
        """
        from runback.maintenance.checking import check

        if reindex:
            indexing.rebuild(self._store)
        return check(self._store, progress or (lambda done, total: None))

    def _find(self, run: Run | str) -> Run:
        return reader.find_run(self._store, run if isinstance(run, str) else run.id)

    def _find_all(self, runs: Run | str | Iterable[Run | str]) -> list[Run]:
        given = [runs] if isinstance(runs, Run | str) else runs
        return list({run.id: run for run in map(self._find, given)}.values())

    def _recording_if_stored(self, id: str) -> Recording | None:
        return self._find(id)._recording if self._store.run(id) else None


def store_of(journal: Journal) -> Store:
    """Returns the journal's store, for the functions of `runback.query`. This is not public."""
    return journal._store
