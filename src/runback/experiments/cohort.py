"""Tries one change on many runs.

Runs are often chosen because they failed, and a noisy model rescues some of those whatever is
changed. So wherever a fork has to ask a model, a control fork asks it from the same call on with
nothing changed. The counts compare with the recording; the verdict compares with the control.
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
from runback.core.log.entries import moment
from runback.core.log.recording import Recording
from runback.core.log.usage import model_calls
from runback.core.policy.containment import merged
from runback.core.policy.guard_levels import weakest
from runback.core.replay.changes import Change
from runback.core.reports import Reportable
from runback.core.settings import Price
from runback.experiments.runner import NO_CONTROL, ExperimentRunner, Trial
from runback.experiments.worker_failures import fence, has_acted
from runback.query.cost import Spending, from_position, really_spent, total
from runback.query.intervals import Shift, paired_shift
from runback.store import Store, experiments
from runback.store.database import Damaged
from runback.store.reader import find_run, list_runs, load

_RESULTS = {("fail", "pass"): "improved", ("pass", "fail"): "regressed"}
_CUT_SHORT = "the fork stopped at a withheld effect, and the check may need what would follow"
_VERDICTS = {"higher": "improvement", "lower": "regression", "inconclusive": "inconclusive"}


class Plan(msgspec.Struct, frozen=True):
    """All that is needed to go on with an experiment."""

    id: str
    started: int
    runs: tuple[str, ...]
    at: str
    change: Change
    check: str | None
    """None for a function, which has to be given again."""
    directory: str
    command: tuple[str, ...] = ()
    from_checkpoint: bool = False


class Row(msgspec.Struct, frozen=True):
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
    """What the check said of each. Where no control was needed, the recording is one."""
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


class Cohort(Reportable, frozen=True):
    """The report of a cohort."""

    id: str
    started: dt.datetime
    at: str
    changed: tuple[dict[str, Any], ...]
    confounded: bool
    """There are several changes, or one on top of code that differs from a recording's."""
    improved: int
    regressed: int
    unchanged: int
    unverifiable: int
    pending: int
    """The runs that have not been tried yet."""
    withheld: int
    control: dict[str, int]
    """How many were `asked` again with nothing changed, and `improved` or `regressed` by that."""
    difference: Shift
    """In the share of runs that pass, between the change and the control."""
    verdict: str
    """`improvement`, `regression` or `inconclusive`."""
    before: Spending
    after: Spending
    """From the position on, over the runs that could be judged."""
    spent: Spending
    rows: tuple[Row, ...]
    estimate: Spending | None = None
    """For a dry run: about what the pending runs will spend."""
    guard: str | None = None
    file_guard: str | None = None
    """The weakest levels at which a fork was contained."""
    contained: tuple[ContainedWrite, ...] = ()
    """What any fork changed in its private copy of the files."""
    ran_contained: int = 0
    """The runs whose fork ran an unlabelled tool or a command, contained."""
    from_original_world: int = 0
    """The runs whose fork was served a result after it had parted from the recording."""

    def to_csv(self) -> str:
        """One line a run."""
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow(_flat(Row("", "")))
        writer.writerows(map(_cell, _flat(row).values()) for row in self.rows)
        return text.getvalue()


def _flat(row: Row) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in msgspec.to_builtins(row).items():
        is_nested = isinstance(value, dict)
        flat |= (
            {f"{name}_{key}": part for key, part in value.items()} if is_nested else {name: value}
        )
    return flat


def _cell(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value


def read_plan(store: Store, name: str) -> Plan:
    return _decoded(store, experiments.plan_of(store, name), Plan)  # type: ignore[no-any-return]


def _decoded(store: Store, data: bytes, shape: type) -> Any:
    try:
        return msgspec.msgpack.decode(data, type=shape)
    except msgspec.MsgspecError as problem:
        raise Damaged(store.place, f"an experiment cannot be read ({problem})") from None


def report(store: Store, plan: Plan) -> Cohort:
    stored = experiments.rows_of(store, plan.id)
    rows: list[Row] = [_decoded(store, stored[run], Row) for run in plan.runs if run in stored]
    counts = Counter(row.result for row in rows)
    judged = [row for row in rows if row.result != "unverifiable"]
    pairs = [row for row in judged if row.control != "unverifiable"]
    against = Counter(_RESULTS.get((str(row.control), str(row.changed))) for row in pairs)
    difference = paired_shift(against["improved"], against["regressed"], len(pairs))
    noise = Counter(_RESULTS.get((str(row.recorded), str(row.control))) for row in pairs)
    is_edited = any(row.is_code_edited for row in rows)
    return Cohort(
        id=plan.id,
        started=moment(plan.started),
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
        difference=difference,
        verdict=_VERDICTS[difference.verdict],
        before=total(row.before for row in judged),
        after=total(row.after for row in judged),
        spent=total(row.spent for row in rows),
        rows=tuple(rows),
        guard=weakest(row.guard for row in rows),
        file_guard=weakest(row.file_guard for row in rows),
        contained=merged(row.contained for row in rows),
        ran_contained=sum(row.ran_contained > 0 for row in rows),
        from_original_world=sum(row.from_original_world > 0 for row in rows),
    )


def pending(so_far: Cohort, plan: Plan, *, retry: bool) -> list[str]:
    done = {row.run for row in so_far.rows if not (retry and is_in_doubt(row))}
    return [run for run in plan.runs if run not in done]


def is_in_doubt(row: Row) -> bool:
    return "unverifiable" in (row.result, row.control)


def acted_on(store: Store, plan: Plan, *, fences: bool = False) -> dict[str, str]:
    """The runs for which this experiment has begun an effect, each with the fork that did. A fork
    on a cluster may outlive its command for a while, so the answer is final only if it `fences`."""
    found = {}
    forks = list_runs(store, {"experiment": plan.id}, None, None)
    for run in forks if plan.change.allow_effects else ():
        try:
            may_have_acted = has_acted(fence(store, run.id) if fences else run._recording)
        except Error:
            may_have_acted = True
        if may_have_acted and run.parent:
            found[run.parent] = run.id
    return found


def estimate(store: Store, plan: Plan, run: str, prices: Mapping[str, Price]) -> Spending:
    """Both forks, if each asks as much as the recording did."""
    try:
        found = find_run(store, run)
        at, model = found._step_on_path(plan.at).number, plan.change.edit.model
        return total(from_position(found._recording, at, prices, each) for each in (model, None))
    except Error:
        return Spending()


def try_on(lab: ExperimentRunner, plan: Plan, run: str, prices: Mapping[str, Price]) -> Row:
    found = find_run(lab.store, run)
    parent, at = found._recording, found._step_on_path(plan.at).number
    recorded = lab.judge(run)
    row = Row(run, "unverifiable", recorded.reason, at, recorded=recorded.verdict)
    if recorded.reason:
        return row
    trial = lab.trial(parent, replace(plan.change, at=at))
    fork, spent = _made(lab, trial, prices)
    row = replace(row, fork=fork and fork.id, changed=trial.verdict, spent=spent)
    if trial.fork:
        row = replace(row, guard=trial.fork.guard, file_guard=trial.fork.file_guard)
        row = replace(row, contained=trial.fork.contained)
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
    if not _is_conclusive(lab, trial, recorded.verdict):
        return replace(row, changed="unverifiable", reason=_CUT_SHORT)
    result = _RESULTS.get((recorded.verdict, trial.verdict), "unchanged")
    row = replace(row, result=result, control=recorded.verdict)
    if (start := _first_asked(parent, fork, at)) is not None:
        if not lab.has_control(parent, plan.change):
            return replace(row, control="unverifiable", control_reason=NO_CONTROL)
        unchanged = Change(start, resample=True, is_sampled=True)
    elif row.is_code_edited and not plan.change.code:
        # No model is asked, but the edit alone may be what mends the run.
        unchanged = Change(at, resample=True, only=(), is_sampled=True)
    else:
        return row
    # The control never acts, or effects would be performed twice. Where that alone holds it back,
    # the pair counts as showing no difference.
    control = lab.trial(parent, unchanged)
    is_unfair = plan.change.allow_effects and control.fork and control.fork.withheld
    twin, more = _made(lab, control, prices)
    verdict, reason = ("withheld", None) if is_unfair else (control.verdict, control.reason)
    # Where the changed fork was withheld too, the check has shown that it can judge such a fork.
    if not (
        is_unfair or reason or row.is_withheld or _is_conclusive(lab, control, recorded.verdict)
    ):
        verdict, reason = "unverifiable", _CUT_SHORT
    row = replace(row, control=verdict, control_reason=reason)
    return replace(row, control_fork=twin and twin.id, spent=spent + more)


def _is_conclusive(lab: ExperimentRunner, trial: Trial, recorded: str) -> bool:
    """Whether the check had what it needs. Of a fork that stopped at a withheld effect, that is
    known only if its verdict is a new one, which stopping the recording there would not give."""
    if not (trial.fork and trial.fork.withheld):
        return True
    return trial.verdict != recorded and lab.judge_cut_short(trial.fork).verdict == recorded


def _made(
    lab: ExperimentRunner, trial: Trial, prices: Mapping[str, Price]
) -> tuple[Recording | None, Spending]:
    made = {run: load(lab.store, run) for run in (*trial.lost, trial.id) if lab.store.run(run)}
    return made.get(trial.id), total(really_spent(fork, prices) for fork in made.values())


def _first_asked(parent: Recording, fork: Recording, at: int) -> int | None:
    """The recorded model call that stands where the fork first asked a model."""
    then, now = ([s for s in model_calls(run.records) if s.number >= at] for run in (parent, fork))
    asked = next((index for index, step in enumerate(now) if step.origin == "live"), None)
    return then[asked].number if asked is not None and asked < len(then) else None
