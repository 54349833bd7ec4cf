"""What every experiment over many runs shares: its bounds, its engine, and the user's consent."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypedDict

from msgspec.structs import replace

from runback.core.errors import Error
from runback.experiments import checks, rerun
from runback.experiments.base_code import BaseCode
from runback.experiments.changing import Functions
from runback.experiments.checks import Check
from runback.experiments.defaults import CHECK_SECONDS
from runback.experiments.executors import open_executor
from runback.experiments.plans import Plan, StoredRow, keep_plan, keep_row
from runback.experiments.runner import ExperimentRunner, ForkOptions
from runback.launch.wrapper_commands import repeats_script
from runback.query.cost import Budget, Spending
from runback.runtime.base.redacting import redactor_for
from runback.store import Store, experiments
from runback.store.reader import load

_INTERRUPT_DELAY = 0.05
"""Seconds to wait for a Ctrl-C that may have ended a fork before it reached this process."""


class Options(TypedDict, total=False):
    dry_run: bool
    budget: float | None
    """In US dollars, or in the currency of the prices in `runback.toml`."""
    max_tokens: int | None
    rate: float | None
    """Model calls a minute, at most."""
    jobs: int | None
    engine: str
    """`local` or `ray`."""
    ray_address: str | None
    check_timeout: float
    fork_timeout: float | None
    """Seconds after which a fork in a process of its own is killed."""
    yes: bool
    agent: Callable[..., Any] | None
    confirm: Callable[[Any], object] | None
    """Gets the report with its estimate before anything is spent, and may raise."""
    progress: Callable[[int, int], object] | None
    """Gets how many runs are done, and how many there are."""


class ExperimentLoop:
    """Works through an experiment's runs in parallel, for as long as its budget lasts."""

    def __init__(self, plan: Plan, runner: ExperimentRunner, options: Options) -> None:
        self.runner = runner
        self._plan = plan
        self._options = options
        self._budget = budget_of(options)
        self._redactor = redactor_for()
        if runner.check:
            label = self._redactor.redact_text(checks.label(runner.check))
            self._plan = replace(plan, checked_with=label)

    def begin(self, estimate: object) -> None:
        """Lets the user cancel on seeing this report, and then stores the plan."""
        if confirm := self._options.get("confirm"):
            confirm(estimate)
        if self._plan.id not in experiments.plans(self.runner.store):
            keep_plan(self.runner.store, self._plan, self._redactor)

    def each(self, expected: Mapping[str, Spending], work: Callable[[str], Spending]) -> bool:
        """Calls `work` for each key of `expected` whose estimate still fits the budget.

        `work` returns what it really spent. Returns whether the budget covered every key.
        """

        def within_budget(key: str) -> bool:
            if not self._budget.reserve(expected[key]):
                return False
            self._budget.record(expected[key], work(key))
            return True

        progress = self._options.get("progress") or (lambda done, total: None)
        total = max(len(self._plan.runs), len(expected))
        done = total - len(expected)
        progress(done, total)
        is_covered = True
        for count, has_run in enumerate(self.runner.map(within_budget, expected), done + 1):
            is_covered = is_covered and has_run
            progress(count, total)
        return is_covered

    def test_check(self, passing: Sequence[str]) -> Plan:
        """Finds out once whether the check is too weak, and returns the plan with the finding.

        `passing` lists runs that the check has passed. A judge is tested only within the budget.
        """
        runner = self.runner
        if not (runner.check and passing) or self._plan.weakness:
            return self._plan
        expected = checks.estimate_weakness(runner.check, runner.store, passing[0])
        if expected.model_calls and not self._budget.reserve(expected):
            return self._plan
        seconds = self._options.get("check_timeout", CHECK_SECONDS)
        found = checks.weakness(runner.check, runner.store, passing, seconds, runner.is_stopped)
        if found:
            self._plan = replace(self._plan, weakness=found)
            keep_plan(runner.store, self._plan, self._redactor, is_new=False)
        return self._plan

    def keep(self, row: StoredRow, *, is_judged: bool = True) -> None:
        """Stores a row at once, so that an interrupted experiment can be resumed."""
        # Ctrl-C also ends the running forks, which says nothing about the change.
        if not is_judged and self.runner.is_stopped.wait(_INTERRUPT_DELAY):
            return
        keep_row(self.runner.store, self._plan.id, row, self._redactor)


@contextmanager
def open_loop(
    store: Store,
    plan: Plan,
    check: Check | None,
    functions: Functions,
    options: Options,
    base: BaseCode | Callable[..., Any] | None = None,
) -> Iterator[ExperimentLoop]:
    """Starts the engine. `base` is the code of the controls: a commit's, or an `@agent`."""
    _require_consent(store, plan.command, plan.runs, yes=options.get("yes", False))
    open_engine = partial(
        open_executor,
        options.get("engine", "local"),
        options.get("jobs"),
        seconds=options.get("fork_timeout"),
        store=store.place,
        address=options.get("ray_address"),
    )
    with ExitStack() as stack:
        executor = stack.enter_context(open_engine(options.get("agent"), functions))
        fork_options = ForkOptions(
            store.place,
            plan.command,
            tags={"experiment": plan.id},
            from_checkpoint=plan.from_checkpoint,
            model_interval=_pace(options, executor.width),
        )
        seconds = options.get("check_timeout", CHECK_SECONDS)
        runner = ExperimentRunner(fork_options, executor, check, seconds)
        if isinstance(base, BaseCode):
            runner.add_base(stack.enter_context(open_engine(options.get("agent"), {}, base=base)))
        elif base:
            runner.add_base(stack.enter_context(open_engine(base, {})))
        yield ExperimentLoop(plan, runner, options)


def budget_of(options: Options) -> Budget:
    return Budget(options.get("budget"), options.get("max_tokens"))


def require_known_options(options: Mapping[str, object], kind: str) -> None:
    if unknown := options.keys() - Options.__annotations__.keys():
        raise Error(
            f"`{min(unknown)}` is not an option of a {kind}.", f"See: runback {kind} --help"
        )


def require_same_directory(plan: Plan) -> None:
    if plan.directory != os.getcwd() and os.path.isdir(plan.directory):
        hint = "Its check, command and tools are found from there. Go there, and run this again."
        raise Error(f"Experiment {plan.id} was started in {plan.directory}.", hint)


def _require_consent(
    store: Store, command: tuple[str, ...], runs: Sequence[str], *, yes: bool
) -> None:
    if yes:
        return
    for run in runs:
        try:
            recording = load(store, run)
            needs_consent = recording.launch.is_proxied or repeats_script(command, recording)
        except Error:
            continue
        if needs_consent:
            rerun.require_consent(command, recording, yes=yes)


def _pace(options: Options, width: int) -> float:
    """Returns the seconds between one job's model calls. Each job keeps to its own share of the
    rate, so the jobs need no coordination."""
    rate = options.get("rate")
    if rate is not None and not rate > 0:
        raise Error(f"A rate of {rate} allows no calls.", "Give `rate=` in model calls a minute.")
    return 60 * width / rate if rate else 0.0
