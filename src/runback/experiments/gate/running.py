"""Runs a gate: replays every run, forks those that drift, and samples until there is a verdict."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from runback.core.errors import Error
from runback.core.log.recording import Recording
from runback.core.values.hashing import digest_of
from runback.experiments import checks
from runback.experiments.base_code import BaseCode, open_base, readable
from runback.experiments.checks import Check, CheckSpec
from runback.experiments.gate import evidence, policy, trials, verdict
from runback.experiments.gate.effects import effects_of
from runback.experiments.gate.executor import WatchingExecutor
from runback.experiments.gate.results import GateReport, GateRow, RunDifference
from runback.experiments.gate.sources import ChangedSource, changed_sources, data_files
from runback.experiments.loop import ExperimentLoop, Options, budget_of, open_loop
from runback.experiments.plans import Plan, read_rows
from runback.experiments.sweep.comparing import added_findings
from runback.experiments.worker_failures import Outage
from runback.query.cost import Spending, from_position, total
from runback.runtime.base.configuration import find_settings
from runback.runtime.base.redacting import redactor_for
from runback.store import Store
from runback.store.reader import load

_IDENTICAL_RUNS_CHECKED = 3


def run_gate(
    store: Store,
    plan: Plan,
    check: Check | None,
    base_agent: Callable[..., Any] | None,
    options: Options,
    *,
    retry: bool = False,
) -> GateReport:
    """The controls run the commit in `plan`, or without one, `base_agent`."""
    earlier = read_rows(store, plan, GateRow)
    if retry:
        earlier = [row for row in earlier if row.result != "unverifiable"]
    with ExitStack() as stack:
        base = None
        changed_files: list[str] = []
        if plan.base:
            base = stack.enter_context(open_base(plan.base, readable(store, plan.runs)))
            changed_files = base.changed_files()
            plan = _with_change(plan, base, changed_files)
        loop = stack.enter_context(open_loop(store, plan, check, {}, options, base or base_agent))
        gate = _GateRun(plan, loop, base, changed_files, earlier)
        replayed = gate.replay_all()
        expected = gate.estimates([row.run for row in replayed if row.result == trials.PENDING])
        so_far = replace(gate.report(), estimate=total(expected.values()))
        budget_of(options).require_known(total(expected.values()))
        if options.get("dry_run"):
            return so_far
        loop.begin(so_far)
        for row in replayed:
            if row.result != trials.PENDING:
                loop.keep(row)
        is_covered = loop.each(expected, gate.sample)
        while is_covered and (runs := gate.undecided_runs()):
            is_covered = loop.each(gate.estimates(runs), gate.sample)
        gate.test_check()
        report = gate.report()
        if report.verdict == "inconclusive" and not is_covered:
            return replace(report, reason=f"{report.reason}, and the budget ran out")
        return report


def _with_change(plan: Plan, base: BaseCode, files: Sequence[str]) -> Plan:
    """Notes what has changed, so that a resumed gate cannot mix the results of two changes."""
    sources = changed_sources(base, files)
    contents = {source.file: source.hash for source in sources}
    for name in files:
        is_tracked = (base.copy / name).is_file() and (base.root / name).is_file()
        if is_tracked:
            contents[name] = digest_of((base.root / name).read_bytes()).hex()
    digest = digest_of(ascii(sorted(contents.items())).encode()).hex()
    if plan.details.get("digest", digest) != digest:
        hint = "Start a new gate, which tests the files as they are now."
        raise Error(f"The working tree has changed since experiment {plan.id} began.", hint)
    return replace(
        plan, details=plan.details | {"digest": digest, "sources": msgspec.to_builtins(sources)}
    )


class _GateRun:
    def __init__(
        self,
        plan: Plan,
        loop: ExperimentLoop,
        base: BaseCode | None,
        changed_files: Sequence[str],
        rows: Sequence[GateRow],
    ) -> None:
        self._plan = plan
        self._loop = loop
        self._base = base
        self._rows = {row.run: row for row in rows}
        self._prices = find_settings(os.getcwd()).prices
        self._settings_for = partial(policy.settings_for, has_command=bool(plan.command))
        runner = self._runner = loop.runner
        assert runner.base
        sources = msgspec.convert(plan.details.get("sources", ()), list[ChangedSource])
        files = data_files(base, changed_files) if base else {}
        runner.executor = self._watch = WatchingExecutor(runner.executor, sources, files)
        runner.base.executor = WatchingExecutor(runner.base.executor, (), files)

    def report(self) -> GateReport:
        return verdict.report(self._runner.store, self._plan, self._finished())

    def test_check(self) -> None:
        """Tests the check on runs that pass it. A refactor has to ask no judge for that."""
        rows = self._finished()
        passing = [row.run for row in rows if row.recorded == "pass"]
        arms = (sample.changed for row in rows for sample in row.samples)
        passing += [arm.fork for arm in arms if arm.fork and arm.check == "pass"]
        check = self._runner.check
        if check and not passing and not (isinstance(check, CheckSpec) and check.judge):
            identical = [row.run for row in rows if row.result == "identical" and row.effects]
            tried = identical[:_IDENTICAL_RUNS_CHECKED]
            passing = [run for run in tried if self._runner.judge(run).verdict == "pass"]
        self._plan = self._loop.test_check(passing)

    def undecided_runs(self) -> list[str]:
        rows = self._finished()
        if any(row.is_certain for row in rows):
            return []
        return evidence.runs_to_sample(verdict.tallies_of(rows))

    def _finished(self) -> list[GateRow]:
        rows = (self._rows[run] for run in self._plan.runs if run in self._rows)
        return [row for row in rows if row.result != trials.PENDING]

    def replay_all(self) -> list[GateRow]:
        """Replays the runs that have no row yet, which costs no model call."""
        runs = [run for run in self._plan.runs if run not in self._rows]

        def work(run: str) -> Spending:
            self._rows[run] = self._attempt(GateRow(run, "unverifiable"), self._replay)
            return Spending()

        self._loop.each(dict.fromkeys(runs, Spending()), work)
        return [self._rows[run] for run in runs]

    def estimates(self, runs: Sequence[str]) -> Mapping[str, Spending]:
        """Supposes that a fork and its control each use as much as the recording did."""
        expected = {}
        store, check = self._runner.store, self._runner.check
        for run in runs:
            fork = from_position(load(store, run), self._rows[run].at or 0, self._prices)
            judging = checks.estimate(check, store, run)
            expected[run] = fork + fork + judging + judging
            if self._rows[run].recorded is None:
                expected[run] += judging
        return expected

    def sample(self, run: str) -> Spending:
        earlier = self._rows[run]
        # What earlier samples cost is left out here, so that this sample's cost is known.
        row = self._attempt(replace(earlier, spent=Spending()), self._add_sample)
        spent = row.spent
        row = self._rows[run] = replace(row, spent=earlier.spent + spent)
        is_judged = bool(row.samples) and row.samples[-1].is_pair
        self._loop.keep(row, is_judged=is_judged or row.is_certain)
        return spent

    def _attempt(self, row: GateRow, step: Callable[[Recording, GateRow], GateRow]) -> GateRow:
        """An error becomes the run's result, and affects no other run."""
        try:
            row = step(load(self._runner.store, row.run), row)
        except Outage:
            raise
        except Error as error:
            # Without its samples the run is not tried again.
            row = replace(row, result="unverifiable", reason=error.message, samples=())
        if row.reason:
            row = replace(row, reason=redactor_for().redact_text(row.reason))
        reached = self._watch.reached[row.run].union(row.reached)
        edited = self._watch.edited_tools[row.run].union(row.edited_tools)
        return replace(row, reached=tuple(sorted(reached)), edited_tools=tuple(sorted(edited)))

    def _add_sample(self, run: Recording, row: GateRow) -> GateRow:
        return trials.add_sample(self._runner, run, row, self._settings_for(run), self._prices)

    def _replay(self, run: Recording, _: GateRow) -> GateRow:
        run.require_content()
        if self._base:
            # Otherwise the replay would test the code of another checkout.
            self._base.require_inside(run, self._plan.command)
        row = trials.replay(self._runner, run)
        row = replace(row, effects=tuple(dict.fromkeys(step.name for step in effects_of(run))))
        row = replace(row, ends_at=trials.withheld_end(run))
        if row.result == "identical":
            used = from_position(run, 0, self._prices)
            row = replace(row, before=used, after=used)
        row = self._with_policy(run, row)
        is_decided = row.is_certain or row.result == "unverifiable"
        if self._plan.details.get("sweeps") and not is_decided:
            return self._with_findings(run, row)
        return row

    def _with_findings(self, run: Recording, row: GateRow) -> GateRow:
        added = added_findings(self._runner, run)
        if not added:
            return row
        differences = tuple(
            RunDifference("finding", each.kind, each.subject, None, each.summary, is_certain=True)
            for each in added
        )
        forks = tuple(each.fork for each in added)
        return replace(row, result="changed", differences=differences, forks=forks, is_certain=True)

    def _with_policy(self, run: Recording, row: GateRow) -> GateRow:
        if self._base is None:
            return row
        old, new = self._settings_for(run, base=self._base), self._settings_for(run)
        changes = tuple(policy.policy_changes(run, old, new))
        differences = tuple(
            RunDifference("policy", change.name, "", change.before, change.after, is_certain=True)
            for change in changes
            if policy.changes_outcome(change, run)
        )
        row = replace(row, policy=changes)
        if not differences:
            return row
        differences += row.differences
        return replace(row, result="changed", reason=None, differences=differences, is_certain=True)
