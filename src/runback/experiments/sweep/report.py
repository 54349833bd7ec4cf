"""The report of a sweep, and how it is stored."""

from __future__ import annotations

import datetime as dt
from collections.abc import Iterable, Sequence
from typing import Final, Literal, TypeAlias, get_args

import msgspec
from msgspec.structs import replace

from runback.core.log.entries import to_datetime
from runback.core.reports import Reportable
from runback.experiments.plans import Plan, read_rows
from runback.query.cost import Spending, total
from runback.store import Store

FindingKind: TypeAlias = Literal[
    "repeated_effect",
    "false_success",
    "partial_effects",
    "order_dependent",
    "loop",
    "check_fails",
    "resume_fails",
]
FINDING_KINDS: Final[tuple[FindingKind, ...]] = get_args(FindingKind)
"""Worst first."""


class Case(msgspec.Struct, frozen=True):
    """One fault at one step.

    Attributes:
        run: The id of the swept run.
        step, name: The number and the name of the step in that run.
        fault: The kind of fault, with `:persistent` if retries got it too.
        fork: The id of the fork that tried it, if one was needed and made.
        cause: If it was not covered, why not, in one word.
        reason: The same in a sentence.
    """

    run: str
    step: int
    name: str
    fault: str
    fork: str | None = None
    cause: str | None = None
    reason: str | None = None


class Finding(msgspec.Struct, frozen=True):
    """One way in which the agent would go wrong.

    Attributes:
        kind: What goes wrong, such as `repeated_effect`.
        run, step, name, fault: The case that shows it most simply.
        fork: The id of that case's fork.
        subject: The effect or the call that it concerns.
        summary: What happens, in a sentence.
        place: The `file:line` of the user's code.
        cure: The usual fix.
        needs_model: Whether the fork asked the model.
        also: The other cases with the same cause.
    """

    kind: FindingKind
    run: str
    step: int
    name: str
    fault: str
    fork: str
    subject: str
    summary: str
    place: str | None
    cure: str
    needs_model: bool = False
    also: tuple[Case, ...] = ()

    @property
    def cause(self) -> tuple[str, str]:
        """What findings that one fix would cure have in common."""
        return self.kind, self.subject


class SweepRow(msgspec.Struct, frozen=True):
    """What a sweep has found out about one run."""

    run: str
    cases: tuple[Case, ...]
    findings: tuple[Finding, ...]
    forks: tuple[str, ...]
    effects: tuple[str, ...]
    spent: Spending = Spending()
    estimate: Spending = Spending()


class Sweep(Reportable, frozen=True):
    """The result of trying every fault at every step, as `Journal.sweep` returns it.

    Attributes:
        id: The id of the experiment.
        started: When the sweep started.
        runs: The ids of the swept runs.
        verdict: `findings`, `no findings`, `not covered` if no case was, or `planned`.
        findings: What would go wrong, one entry for each cause, worst first.
        covered: The cases that were followed to their end, or to a finding.
        not_covered: The other cases, each with the reason.
        planned: In a dry run, the cases that would be tried.
        effects: The names of the calls that were taken to change something.
        forks: How many forks were made.
        spent: What the sweep's real model calls cost.
        estimate: Roughly what it would cost to ask the model for the cases that need it. In a dry
            run, that is taken to be every case.
        kind: Always `sweep`.
        checked_with: The check that was used, if one was given.
    """

    id: str
    started: dt.datetime
    runs: tuple[str, ...]
    verdict: str
    findings: tuple[Finding, ...] = ()
    covered: tuple[Case, ...] = ()
    not_covered: tuple[Case, ...] = ()
    planned: tuple[Case, ...] = ()
    effects: tuple[str, ...] = ()
    forks: int = 0
    spent: Spending = Spending()
    estimate: Spending = Spending()
    kind: str = "sweep"
    checked_with: str | None = None


def report(plan: Plan, rows: Sequence[SweepRow]) -> Sweep:
    cases = [case for row in rows for case in row.cases]
    findings = grouped(finding for row in rows for finding in row.findings)
    covered = tuple(case for case in cases if not case.cause)
    verdict = "no findings" if covered else "not covered"
    return Sweep(
        id=plan.id,
        started=to_datetime(plan.started),
        runs=plan.runs,
        verdict="findings" if findings else verdict,
        findings=findings,
        covered=covered,
        not_covered=tuple(case for case in cases if case.cause),
        effects=tuple(dict.fromkeys(name for row in rows for name in row.effects)),
        forks=sum(len(row.forks) for row in rows),
        spent=total(row.spent for row in rows),
        estimate=total(row.estimate for row in rows),
        checked_with=plan.checked_with,
    )


def stored_report(store: Store, plan: Plan) -> Sweep:
    return report(plan, read_rows(store, plan, SweepRow))


def grouped(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Returns one finding for each cause, worst first."""
    groups: dict[tuple[str, str], list[Finding]] = {}
    for finding in sorted(findings, key=_rank):
        groups.setdefault(finding.cause, []).append(finding)
    return tuple(
        replace(first, also=tuple(map(_case_of, rest))) for first, *rest in groups.values()
    )


_PLAINEST_FAULTS = ("lost_answer", "error", "timeout", "500", "429")


def _rank(finding: Finding) -> tuple[int, bool, bool, bool, bool, int]:
    """Within a kind, a likely fault at an effect makes a better example than any other."""
    fault, _, persists = finding.fault.partition(":")
    return (
        FINDING_KINDS.index(finding.kind),
        finding.needs_model,
        bool(persists),
        fault not in _PLAINEST_FAULTS,
        finding.kind == "repeated_effect" and fault != "lost_answer",
        finding.step,
    )


def _case_of(finding: Finding) -> Case:
    return Case(finding.run, finding.step, finding.name, finding.fault, finding.fork)
