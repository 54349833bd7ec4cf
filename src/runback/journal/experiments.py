"""Carries out the `Journal` calls that run an agent again: fork, cohort, blame and live claims."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from msgspec.structs import replace

from runback.core.errors import Error
from runback.core.log.diagnostics import RunDiagnostics
from runback.core.records import Run
from runback.core.replay.changes import Change
from runback.core.replay.fork_checks import check_change, require_change
from runback.experiments import checks, cohort_runner, rerun
from runback.experiments.base_code import base_of_change, commit_for_change
from runback.experiments.blame import Blame, blame
from runback.experiments.blame_results import keep_blame
from runback.experiments.changing import Changes, change_of
from runback.experiments.checks import Check
from runback.experiments.cohort import Cohort
from runback.experiments.cohort_runner import CohortOptions
from runback.experiments.conversations import is_conversation, require_playable
from runback.experiments.executors import SingleForkExecutor, open_executor
from runback.experiments.fork import Fork
from runback.experiments.plans import Plan
from runback.experiments.runner import ExperimentRunner, ForkOptions
from runback.experiments.samples import sample
from runback.experiments.suspects import require_blamable
from runback.journal import sweeps
from runback.launch.supervision import Output
from runback.query.selection import ExperimentFilterOptions, RunFilter, select
from runback.runtime.base.clock import now
from runback.runtime.base.redacting import redactor_for
from runback.runtime.base.specs import ReplaySpec, new_id
from runback.store import Store

AgentFunction = Callable[..., Any]


class CohortKeywords(CohortOptions, ExperimentFilterOptions, total=False):
    """The keywords of a cohort: its change, its limits, and the runs that it selects."""


def fork(
    run: Run,
    at: int | str | None,
    changes: Changes,
    *,
    samples: int | None,
    base: str | None,
    check: Check | None,
    check_timeout: float,
    fork_timeout: float | None,
    jobs: int | None,
    reads: Sequence[str],
    fault: str | None,
    options: ForkOptions,
    yes: bool,
    agent: AgentFunction | None,
    stdout: Output,
) -> Fork:
    if base is not None and samples is None:
        samples = 1
    if fork_timeout is not None and samples is None:
        raise Error(
            "`fork_timeout=` applies only with `samples=`.", "Add `samples=N`, or leave it out."
        )
    change, functions = change_of(**changes)
    parent = run._recording
    names = (reads,) if isinstance(reads, str) else tuple(reads)
    change, at = _with_defaults(change, at, [run], options.command)
    change = replace(change, at=run._step_on_path(at).number, reads=names)
    if fault is not None:
        change = sweeps.with_fault(parent, change, fault)
    if is_conversation(parent, options.command):
        require_playable(parent, change)
    rerun.require_consent(options.command, parent, yes=yes)
    check_change(parent, change)
    commit = commit_for_change(change, base)
    if samples is None:
        runner = ExperimentRunner(
            options, SingleForkExecutor(agent, stdout, functions), check, check_timeout
        )
        made = runner.checked(runner.fork(parent, change, new_id()))
        return sweeps.with_ledger(runner.store, parent, change, made) if change.fault else made
    open_local = partial(open_executor, "local", jobs, seconds=fork_timeout, store=options.store)
    with ExitStack() as stack:
        executor = stack.enter_context(open_local(agent, functions))
        runner = ExperimentRunner(options, executor, check, check_timeout)
        code = stack.enter_context(base_of_change(runner.store, change, commit, [parent.id]))
        if code:
            runner.add_base(stack.enter_context(open_local(None, {}, base=code)))
        return sample(runner, parent, change, samples)


def _with_defaults(
    change: Change, at: int | str | None, runs: Sequence[Run], command: tuple[str, ...]
) -> tuple[Change, int | str]:
    """A fresh rerun starts at the first step. So does the user's agent on an imported run."""
    is_played = all(is_conversation(run._recording, command) for run in runs)
    if is_played and not change.parts():
        change = replace(change, fresh=True)
    if at is None and not (change.fresh or is_played):
        raise Error(
            "A fork needs the step at which it begins.",
            "Give `at=`, or `fresh=True` to run the whole agent again.",
        )
    return change, 1 if at is None else at


def start_cohort(
    store: Store,
    selected: RunFilter | Sequence[Run],
    options: CohortOptions,
    *,
    at: int | str | None,
    check: Check,
    command: tuple[str, ...],
    from_checkpoint: bool,
    base: str | None,
) -> Cohort:
    changes: Any = {key: options.pop(key) for key in Changes.__annotations__ if key in options}  # type: ignore[misc]
    change, functions = change_of(**changes)
    if not command:
        require_change(change)
    checks.parse(check)
    runs = select(store, selected) if isinstance(selected, RunFilter) else selected
    change, at = _with_defaults(change, at, runs, command)
    require_change(change)
    plan = Plan(
        id=new_id(),
        started=now(),
        runs=tuple(run.id for run in runs),
        at=str(at),
        change=change,
        check=checks.storable(check),
        directory=os.getcwd(),
        command=command,
        from_checkpoint=from_checkpoint,
        base=commit_for_change(change, base),
    )
    return cohort_runner.run_cohort(store, plan, check, functions, options)


def find_blame(
    store: Store,
    failed: Run,
    passing: Run | None,
    *,
    check: Check,
    model: str | None,
    max_samples: int,
    allow_effects: bool,
    check_timeout: float,
    fork_timeout: float | None,
    jobs: int | None,
    engine: str,
    ray_address: str | None,
    yes: bool,
    command: tuple[str, ...],
    agent: AgentFunction | None,
    progress: Callable[[int, int], object] | None,
) -> Blame:
    checks.parse(check)
    recording = failed._recording
    against = passing._recording if passing else None
    change, _ = change_of(model=model, allow_effects=allow_effects)
    require_blamable(recording, change, command)
    options = ForkOptions(store.place, command, tags={"blame": failed.id})
    rerun.require_consent(options.command, recording, yes=yes)
    with open_executor(
        engine, jobs, agent, {}, fork_timeout, store=options.store, address=ray_address
    ) as executor:
        runner = ExperimentRunner(options, executor, check, check_timeout)
        found = blame(
            runner,
            recording,
            against,
            max_samples,
            progress,
            edit=change.edit,
            allow_effects=allow_effects,
        )
    redactor = redactor_for()
    found = replace(found, checked_with=redactor.redact_text(checks.label(check)))
    keep_blame(store, found, redactor)
    return found


def replay_live(
    store: Store,
    run: Run,
    *,
    yes: bool,
    command: tuple[str, ...],
    agent: AgentFunction | None,
    stdout: Output,
) -> RunDiagnostics:
    """Replays a run with its reads run for real, for the check of its claims."""
    recording = run._recording
    spec = ReplaySpec(store=store.place, source=run.id, command=command, compare_live=True)
    rerun.require_consent(command, recording, yes=yes)
    local_agent = rerun.local_agent(spec, recording, agent)
    return rerun.rerun(spec, recording, local_agent, stdout).diagnostics
