"""Tries one change on many runs.

Runs are often chosen because they failed, and a noisy model fixes some of those whatever is
changed. So whenever a fork has to call a model, a control fork calls the model from the same point
with nothing changed. The counts compare each fork with its recording, and the verdict compares the
forks with their controls.
"""

from __future__ import annotations

import csv
import datetime as dt
import io
from collections import Counter
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from runback.core.errors import Error
from runback.core.log.diagnostics import ContainedWrite
from runback.core.log.entries import to_datetime
from runback.core.log.recording import Recording
from runback.core.log.usage import model_calls
from runback.core.policy.containment import merged
from runback.core.policy.guard_levels import weakest
from runback.core.replay.changes import Change
from runback.core.reports import Reportable
from runback.core.settings import Price
from runback.experiments import checks, cohort_verdict
from runback.experiments.plans import Plan, read_rows
from runback.experiments.runner import ExperimentRunner
from runback.experiments.worker_failures import fence, has_acted
from runback.query.cost import Spending, from_position, total
from runback.query.intervals import Shift
from runback.store import Store
from runback.store.reader import find_run, list_runs

_RESULTS = {("fail", "pass"): "improved", ("pass", "fail"): "regressed"}
_STOPPED_EARLY = "the fork stopped at a withheld effect, and the check may need what would follow"


class Row(msgspec.Struct, frozen=True):
    """The result of the change on one run."""

    run: str
    result: str
    """`improved`, `regressed`, `unchanged` or `unverifiable`."""
    reason: str | None = None
    at: int | None = None
    fork: str | None = None
    control_fork: str | None = None
    recorded: str | None = None
    changed: str | None = None
    control: str | None = None
    """The check's verdict on each. If no control was needed, the recording stands for it."""
    is_withheld: bool = False
    before: Spending = Spending()
    after: Spending = Spending()
    spent: Spending = Spending()
    control_reason: str | None = None
    """Why the control is `unverifiable`."""
    is_code_edited: bool = False
    guard: str | None = None
    file_guard: str | None = None
    """The levels at which its fork was contained."""
    contained: tuple[ContainedWrite, ...] = ()
    """What its fork changed in a private copy of the files."""
    ran_contained: int = 0
    from_original_world: int = 0
    """How many steps its fork's report lists under each of these keys."""
    setting: str | None = None
    setting_place: str | None = None
    """If its fork stopped at an unlabelled tool: the line that makes it a read, and its place."""
    left_trace: str | None = None
    """For an imported conversation: how its fork left what the trace can answer."""


class Cohort(Reportable, frozen=True):
    """The result of trying one change on many runs, as `Journal.cohort` returns it.

    Attributes:
        id: The id of the experiment.
        started: When the experiment started.
        at: The step at which each run was forked, as it was given.
        changed: Each part of the change.
        confounded: Whether there are several changes, or the code also differs from a recording's.
        improved: How many runs failed the check as recorded, and pass with the change.
        regressed: How many runs passed as recorded, and fail with the change.
        unchanged: How many runs have the same verdict either way.
        unverifiable: How many runs could not be judged.
        pending: How many runs have not been tried yet.
        withheld: How many forks stopped at a new effect.
        control: How many runs were `asked` again with nothing changed, and how many of those
            `improved` or `regressed` by that alone.
        difference: The difference in pass rate between the change and the control.
        verdict: `improvement`, `regression` or `inconclusive`.
        before: What the judged runs cost as recorded, from the fork's position on.
        after: What the same part of their forks cost.
        spent: What the experiment itself cost.
        rows: The result for each run.
        estimate: In a dry run, roughly what the pending runs will cost.
        guard: The weakest level at which any fork was kept off the network.
        file_guard: The weakest level at which any fork was kept from changing real files.
        contained: What the forks changed in their private copies of the files.
        ran_contained: How many forks ran an unlabelled tool or a command, contained.
        from_original_world: How many forks got a recorded result after their effects or files had
            diverged from the recording's.
        checked_with: The check that was used.
        weakness: Whether the check is `too_weak`, and which alterations of effects it `missed`.
            None if no run that passed has an effect.
        agreement: For a judge, how often it `agreed` with people's scores of the same runs.
        reason: Why the verdict is what it is, in words.
        more_runs: If it is `inconclusive`, about how many more runs would decide at the same
            rates. None if the change did better exactly as often as worse.
        fewest_more_runs: If it is `inconclusive`, how many more runs could decide if all of them
            went the same way.
    """

    id: str
    started: dt.datetime
    at: str
    changed: tuple[dict[str, Any], ...]
    confounded: bool
    improved: int
    regressed: int
    unchanged: int
    unverifiable: int
    pending: int
    withheld: int
    control: dict[str, int]
    difference: Shift
    verdict: str
    before: Spending
    after: Spending
    spent: Spending
    rows: tuple[Row, ...]
    estimate: Spending | None = None
    guard: str | None = None
    file_guard: str | None = None
    contained: tuple[ContainedWrite, ...] = ()
    ran_contained: int = 0
    from_original_world: int = 0
    checked_with: str | None = None
    weakness: checks.Weakness | None = None
    agreement: checks.Agreement | None = None
    reason: str = ""
    more_runs: int | None = None
    fewest_more_runs: int | None = None

    def to_csv(self) -> str:
        """Returns the rows as CSV text, with a header and one line for each run."""
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow(_flat(Row("", "")))
        writer.writerows(map(_cell, _flat(row).values()) for row in self.rows)
        return text.getvalue()


def _flat(row: Row) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in msgspec.to_builtins(row).items():
        if isinstance(value, dict):
            flat |= {f"{name}_{key}": part for key, part in value.items()}
        else:
            flat[name] = value
    return flat


def _cell(value: object) -> object:
    """Quotes text that a spreadsheet would run as a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value


def report(store: Store, plan: Plan) -> Cohort:
    rows = read_rows(store, plan, Row)
    counts = Counter(row.result for row in rows)
    judged = [row for row in rows if row.result != "unverifiable"]
    pairs = [row for row in judged if row.control != "unverifiable"]
    against = Counter(_RESULTS.get((str(row.control), str(row.changed))) for row in pairs)
    verdict = cohort_verdict.of_pairs(against["improved"], against["regressed"], len(pairs))
    noise = Counter(_RESULTS.get((str(row.recorded), str(row.control))) for row in pairs)
    is_edited = any(row.is_code_edited for row in rows)
    return Cohort(
        id=plan.id,
        started=to_datetime(plan.started),
        at=plan.at,
        changed=tuple(plan.change.parts().values()),
        confounded=len(plan.change.parts()) > 1 or (is_edited and not plan.change.code),
        improved=counts["improved"],
        regressed=counts["regressed"],
        unchanged=counts["unchanged"],
        unverifiable=counts["unverifiable"],
        pending=len(plan.runs) - len(rows),
        withheld=sum(row.is_withheld for row in rows),
        control={
            "asked": sum(row.control_fork is not None for row in rows),
            **{name: noise[name] for name in _RESULTS.values()},
        },
        **verdict._asdict(),
        before=total(row.before for row in judged),
        after=total(row.after for row in judged),
        spent=total(each.spent for each in (*rows, plan.weakness) if each),
        rows=tuple(rows),
        guard=weakest(row.guard for row in rows),
        file_guard=weakest(row.file_guard for row in rows),
        contained=merged(row.contained for row in rows),
        ran_contained=sum(row.ran_contained > 0 for row in rows),
        from_original_world=sum(row.from_original_world > 0 for row in rows),
        checked_with=plan.check if isinstance(plan.check, str) else plan.checked_with,
        weakness=plan.weakness,
        agreement=checks.agreement(plan.check, store, plan.runs),
    )


def passing(store: Store, plan: Plan) -> list[str]:
    """Returns the recordings that have passed the check, and then the forks that have."""
    rows = read_rows(store, plan, Row)
    forks = [row.fork for row in rows if row.fork and row.changed == "pass"]
    return [row.run for row in rows if row.recorded == "pass"] + forks


def pending(so_far: Cohort, plan: Plan, *, retry: bool) -> list[str]:
    done = {row.run for row in so_far.rows if not (retry and is_unverifiable(row))}
    return [run for run in plan.runs if run not in done]


def is_unverifiable(row: Row) -> bool:
    return "unverifiable" in (row.result, row.control)


def acted_on(store: Store, plan: Plan, *, fences: bool = False) -> dict[str, str]:
    """Maps each run for which this experiment has started an effect to the fork that did.

    A fork on a cluster may outlive its command, so the result is final only with `fences`, which
    closes the forks that are still open.
    """
    if not plan.change.allow_effects:
        return {}
    found = {}
    for run in list_runs(store, {"experiment": plan.id}, None, None):
        try:
            may_have_acted = has_acted(fence(store, run.id) if fences else run._recording)
        except Error:
            may_have_acted = True
        if may_have_acted and run.parent:
            found[run.parent] = run.id
    return found


def estimate(store: Store, plan: Plan, run: str, prices: Mapping[str, Price]) -> Spending:
    """Estimates the cost of the fork and its control, if each uses as much as the recording."""
    try:
        found = find_run(store, run)
        at = found._step_on_path(plan.at).number
        edits = (plan.change.edit, None)
        forks = total(from_position(found._recording, at, prices, edit) for edit in edits)
        # The check is put to the recording, the fork and the control.
        return forks + total([checks.estimate(plan.check, store, run)] * 3)
    except Error:
        return Spending()


def try_on(runner: ExperimentRunner, plan: Plan, run: str, prices: Mapping[str, Price]) -> Row:
    """Forks one run with the change, and with a control if that is needed."""
    found = find_run(runner.store, run)
    parent = found._recording
    at = found._step_on_path(plan.at).number
    recorded = runner.judge(run)
    row = Row(run, "unverifiable", recorded.reason, at, recorded=recorded.verdict)
    if recorded.reason:
        return row
    trial = runner.trial(parent, replace(plan.change, at=at))
    fork, spent = runner.fork_and_cost(trial, prices)
    row = replace(row, fork=fork.id if fork else None, changed=trial.verdict, spent=spent)
    if trial.fork:
        row = replace(row, guard=trial.fork.guard, file_guard=trial.fork.file_guard)
        row = replace(row, contained=trial.fork.contained)
        if trial.fork.conversation:
            row = replace(row, left_trace=trial.fork.conversation.reason)
    if not (fork and trial.fork) or trial.reason:
        return replace(row, reason=trial.reason)
    withheld = trial.fork.withheld[0] if trial.fork.withheld else {}
    row = replace(
        row,
        ran_contained=len(trial.fork.ran_contained),
        from_original_world=len(trial.fork.from_original_world),
        setting=withheld.get("setting"),
        setting_place=withheld.get("setting_place"),
        is_withheld=bool(trial.fork.withheld),
        is_code_edited=bool(trial.fork.changed_files),
        before=from_position(parent, at, prices),
        after=from_position(fork, at, prices),
    )
    if not runner.is_conclusive(trial, recorded.verdict):
        return replace(row, changed="unverifiable", reason=_STOPPED_EARLY)
    result = _RESULTS.get((recorded.verdict, trial.verdict), "unchanged")
    row = replace(row, result=result, control=recorded.verdict)
    start = _first_live_model_call(parent, fork, at)
    control_runner = runner
    if start is not None:
        chosen = runner.runner_for_control(parent, plan.change)
        if chosen is None:
            return replace(
                row, control="unverifiable", control_reason=runner.why_no_control(parent)
            )
        control_runner = chosen
        unchanged = Change(start, resample=True, is_sampled=True)
    elif row.is_code_edited and not plan.change.code:
        # No model was called, but the edit to the code may be what fixed the run.
        unchanged = Change(at, resample=True, only=(), is_sampled=True)
    else:
        return row
    # The control never performs effects, or they would happen twice.
    control = control_runner.trial(parent, unchanged)
    control_fork, control_cost = runner.fork_and_cost(control, prices)
    row = replace(
        row, control_fork=control_fork.id if control_fork else None, spent=spent + control_cost
    )
    if plan.change.allow_effects and control.fork and control.fork.withheld:
        # The changed fork could act and the control could not, so the pair shows no difference.
        return replace(row, control="withheld")
    # If the changed fork was withheld too, the check has shown that it can judge such a fork.
    if control.reason or row.is_withheld or runner.is_conclusive(control, recorded.verdict):
        return replace(row, control=control.verdict, control_reason=control.reason)
    return replace(row, control="unverifiable", control_reason=_STOPPED_EARLY)


def _first_live_model_call(parent: Recording, fork: Recording, at: int) -> int | None:
    """Returns the recorded model call that corresponds to the fork's first live model call."""
    then, now = ([s for s in model_calls(run.records) if s.number >= at] for run in (parent, fork))
    asked = next((index for index, step in enumerate(now) if step.origin == "live"), None)
    return then[asked].number if asked is not None and asked < len(then) else None
