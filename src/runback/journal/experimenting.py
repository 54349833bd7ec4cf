"""Replay, fork, cohort, blame and diff."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Unpack

from msgspec.structs import replace

from runback.core.errors import Error
from runback.core.records import Run
from runback.core.replay.fork_checks import check_change, require_change
from runback.core.replay.verdict import Replay
from runback.experiments import checks, cohort, cohort_runner, rerun
from runback.experiments.blame import MAX_SAMPLES, Blame, blame
from runback.experiments.blame_results import keep_blame
from runback.experiments.changing import Changes, Functions, change_of
from runback.experiments.checks import Check
from runback.experiments.cohort import Cohort
from runback.experiments.cohort_runner import CohortOptions
from runback.experiments.diff import comparison
from runback.experiments.diff.steps import Diff
from runback.experiments.executors import SingleForkExecutor, open_executor
from runback.experiments.fork import Fork
from runback.experiments.plans import with_secrets
from runback.experiments.runner import ExperimentRunner
from runback.experiments.samples import sample
from runback.journal.reading import Command, Reading, words_of
from runback.launch.supervision import Output
from runback.query.selection import Moment, select
from runback.runtime.base.clock import now
from runback.runtime.base.redacting import redactor_for
from runback.runtime.base.specs import Job, checked_tags, new_id
from runback.store.experiments import plans


class Experimenting(Reading):
    def replay(
        self,
        run: Run | str,
        *,
        live: bool = False,
        strict: bool = False,
        yes: bool = False,
        command: Command = (),
        agent: Callable[..., Any] | None = None,
        stdout: Output = None,
    ) -> Replay:
        """Runs the agent against its recording, offline, and judges whether it did the same. With
        `live`, each recorded read is also asked of today's world.

        An `@agent` that is defined in this process, or given as `agent`, runs here. Anything else
        runs in a process of its own, whose output goes to `stdout`. An agent that was recorded
        through the proxy runs its own tools for real, and `yes` agrees to that.
        """
        recording = self._find(run)._recording
        job = Job(store=self.url, source=recording.id, command=words_of(command), is_live=live)
        rerun.require_consent(job, recording, yes=yes)
        return rerun.replay(job, recording, agent, stdout, strict=strict)

    def fork(
        self,
        run: Run | str,
        *,
        at: int | str,
        samples: int | None = None,
        check: Check | None = None,
        check_timeout: float = checks.SECONDS,
        fork_timeout: float | None = None,
        jobs: int | None = None,
        from_checkpoint: bool = False,
        reads: Sequence[str] = (),
        yes: bool = False,
        command: Command = (),
        agent: Callable[..., Any] | None = None,
        stdout: Output = None,
        **changes: Unpack[Changes],
    ) -> Fork:
        """Replays up to just before the step `at`, and goes on with something changed.

        With `samples`, that many forks are set against as many in which the model is only asked
        again, and one that takes more than `fork_timeout` seconds is left out. The tools named
        in `reads` count as reads in this fork, as if `runback.toml` said so.
        """
        if fork_timeout is not None and samples is None:
            raise Error("--fork-timeout is for --samples.", "Add --samples N, or leave it out.")
        found, (change, functions) = self._find(run), change_of(**changes)
        parent, change = found._recording, replace(change, at=found._step_on_path(at).number)
        change = replace(change, reads=(reads,) if isinstance(reads, str) else tuple(reads))
        job = Job(store=self.url, command=words_of(command), from_checkpoint=from_checkpoint)
        rerun.require_consent(job, parent, yes=yes)
        check_change(parent, change)
        if samples is not None:
            opened = open_executor("local", jobs, agent, functions, fork_timeout, store=job.store)
            with opened as executor:
                return sample(
                    ExperimentRunner(job, executor, check, check_timeout), parent, change, samples
                )
        lab = ExperimentRunner(
            job, SingleForkExecutor(agent, stdout, functions), check, check_timeout
        )
        return lab.checked(lab.fork(parent, change, new_id()))

    def cohort(
        self,
        *,
        at: int | str,
        check: Check,
        tags: Mapping[str, str] | None = None,
        status: str | None = None,
        since: Moment = None,
        until: Moment = None,
        name: str | None = None,
        calling: str | None = None,
        limit: int | None = None,
        from_checkpoint: bool = False,
        command: Command = (),
        **options: Unpack[CohortOptions],
    ) -> Cohort:
        """Tries one change on every recorded run that fits, at a position found in each. `name` is
        the agent's, and `calling` a step's. `confirm` gets the report with its estimate before
        anything is spent, and may raise. `progress` gets how many runs are done, of how many."""
        changes: Any = {key: options.pop(key) for key in Changes.__annotations__ if key in options}  # type: ignore[misc]
        change, functions = change_of(**changes)
        require_change(change)
        checks.require_check(check)
        runs = select(self._store, checked_tags(tags), status, since, until, name, calling, limit)
        plan = cohort.Plan(
            id=new_id(),
            started=now(),
            runs=tuple(run.id for run in runs),
            at=str(at),
            change=change,
            check=check if isinstance(check, str) else None,
            directory=os.getcwd(),
            command=words_of(command),
            from_checkpoint=from_checkpoint,
        )
        return cohort_runner.run_cohort(self._store, plan, check, functions, options)

    def resume_cohort(
        self,
        id: str,
        *,
        retry: bool = False,
        check: Check | None = None,
        tool: Functions | None = None,
        **options: Unpack[cohort_runner.Options],
    ) -> Cohort:
        """Tries the runs that are still pending, and with `retry` those that could not be judged.
        A check or a tool that was given as a function has to be given again."""
        plan = with_secrets(cohort.read_plan(self._store, id), redactor_for())
        return cohort_runner.run_cohort(
            self._store, plan, check or plan.check, tool or {}, options, retry=retry
        )

    def experiments(self) -> list[Cohort]:
        """The stored cohorts, newest first."""
        return list(map(self.experiment, plans(self._store)))

    def experiment(self, id: str) -> Cohort:
        """A stored cohort."""
        return cohort.report(self._store, cohort.read_plan(self._store, id))

    def blame(
        self,
        run: Run | str,
        *,
        check: Check,
        against: Run | str | None = None,
        max_samples: int = MAX_SAMPLES,
        allow_effects: bool = False,
        check_timeout: float = checks.SECONDS,
        fork_timeout: float | None = None,
        jobs: int | None = None,
        engine: str = "local",
        ray_address: str | None = None,
        yes: bool = False,
        command: Command = (),
        agent: Callable[..., Any] | None = None,
        progress: Callable[[int, int], object] | None = None,
    ) -> Blame:
        """Searches by forks for the step that makes a run fail the check. They take fresh answers,
        or those of the passing run `against`. `progress` gets how many forks have been run, and
        how many may be."""
        checks.require_check(check)
        failed = self._find(run)._recording
        passing = None if against is None else self._find(against)._recording
        job = Job(store=self.url, command=words_of(command), tags={"blame": failed.id})
        rerun.require_consent(job, failed, yes=yes)
        with open_executor(
            engine, jobs, agent, {}, fork_timeout, store=job.store, address=ray_address
        ) as executor:
            lab = ExperimentRunner(job, executor, check, check_timeout)
            found = blame(lab, failed, passing, max_samples, progress, allow_effects=allow_effects)
        keep_blame(self._store, found, redactor_for())
        return found

    def diff(self, left: Run | str, right: Run | str) -> Diff:
        """Lines two runs up, and names what makes them differ."""
        return comparison.diff(
            self._find(left)._recording, self._find(right)._recording, self._store
        )
