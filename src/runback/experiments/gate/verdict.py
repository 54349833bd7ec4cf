"""Sums up a gate's rows, and gives the verdict."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import msgspec

from runback.core.log.entries import to_datetime
from runback.experiments import checks
from runback.experiments.gate import evidence
from runback.experiments.gate.evidence import Tally
from runback.experiments.gate.results import (
    EffectChange,
    GateReport,
    GateRow,
    RunDifference,
    Unreached,
)
from runback.experiments.gate.sources import ChangedSource, unreached
from runback.experiments.plans import Plan, read_rows
from runback.query.cost import total
from runback.query.formatting import count, one_line
from runback.store import Store

_MAX_UNJUDGED = 0.1
"""The largest share of the runs that may be unverifiable in a pass."""
_MIN_PAIRS_FOR_NOISE = 4
_NAMES_SHOWN = 3


def read_gate(store: Store, plan: Plan) -> GateReport:
    return report(store, plan, read_rows(store, plan, GateRow))


def report(store: Store, plan: Plan, rows: Sequence[GateRow]) -> GateReport:
    counts = Counter(row.result for row in rows)
    tallies = tallies_of(rows)
    pending = len(plan.runs) - len(rows)
    verdict, reason = _verdict(rows, tallies, pending)
    pairs = {
        "total": sum(tally.pairs for tally in tallies.values()),
        "worse": sum(tally.worse for tally in tallies.values()),
        "better": sum(tally.better for tally in tallies.values()),
    }
    p_value = min(1.0, 1 / max(evidence.evidence(tallies), 1)) if pairs["total"] else None
    sources = msgspec.convert(plan.details.get("sources", ()), list[ChangedSource])
    reached = {name for row in rows for name in row.reached}
    untested_code = tuple(unreached(sources, reached))
    untested_tools = tuple(sorted({name for row in rows for name in row.edited_tools}))
    if verdict == "pass" and (untested_code or untested_tools):
        reason += f", but the change to {_names(untested_code, untested_tools)} was not tested"
    return GateReport(
        id=plan.id,
        started=to_datetime(plan.started),
        base=plan.base,
        verdict=verdict,
        reason=reason,
        identical=counts["identical"],
        equivalent=counts["equivalent"],
        changed=counts["changed"],
        unverifiable=counts["unverifiable"],
        improved=sum(row.is_improved for row in rows),
        pending=pending,
        effects=tuple(sorted(_effect_changes(rows), key=lambda change: -len(change.runs))),
        pairs=pairs,
        p_value=p_value,
        before=total(row.before for row in rows),
        after=total(row.after for row in rows),
        spent=total(each.spent for each in (*rows, plan.weakness) if each),
        unreached=untested_code,
        untested_tools=untested_tools,
        rows=tuple(rows),
        checked_with=plan.checked_with,
        weakness=plan.weakness,
        agreement=checks.agreement(plan.check, store, plan.runs),
    )


def _names(code: Sequence[Unreached], tools: Sequence[str]) -> str:
    functions = {name for each in code for name in each.functions}
    names = [name for name in tools if name not in functions]
    for each in code:
        names += [f"{name} in {each.file}" for name in each.functions] or [each.file]
    shown = one_line(", ".join(names[:_NAMES_SHOWN]))
    if len(names) > _NAMES_SHOWN:
        shown += f" and {len(names) - _NAMES_SHOWN} more"
    return shown


def tallies_of(rows: Sequence[GateRow]) -> dict[str, Tally]:
    """Counts the pairs of each run whose fork depends on a live model."""
    tallies = {}
    for row in rows:
        severities = [
            (sample.changed.severity, sample.control.severity)
            for sample in row.samples
            if sample.is_pair and sample.control
        ]
        if severities:
            tallies[row.run] = Tally(
                drawn=len(row.samples),
                pairs=len(severities),
                differing=sum(changed > 0 for changed, _ in severities),
                worse=sum(changed > control for changed, control in severities),
                better=sum(changed < control for changed, control in severities),
            )
    return tallies


def _verdict(rows: Sequence[GateRow], tallies: dict[str, Tally], pending: int) -> tuple[str, str]:
    if certain := sum(row.is_certain for row in rows):
        return "fail", f"{count(certain, 'run')} changed with no live model involved"
    by_pairs = evidence.verdict_of(tallies)
    if by_pairs == "fail":
        return "fail", "the runs change more often than the model's own noise explains"
    if pending:
        return "inconclusive", f"{pending} of {count(len(rows) + pending, 'run')} not tried yet"
    unjudged = [row for row in rows if row.result == "unverifiable"]
    if len(unjudged) > _MAX_UNJUDGED * len(rows) or any(row.differences for row in unjudged):
        return "inconclusive", f"{len(unjudged)} of {count(len(rows), 'run')} could not be judged"
    if by_pairs == "inconclusive":
        return "inconclusive", "the samples cannot tell the differences from the model's own noise"
    hidden = sum(map(_always_differs, tallies.values()))
    if len(unjudged) + hidden > _MAX_UNJUDGED * len(rows):
        return "inconclusive", f"in {count(hidden, 'run')} the control differs too often to tell"
    if improved := sum(row.is_improved for row in rows):
        return "pass", f"the check now passes {count(improved, 'run')} that it failed"
    if any(tally.differing for tally in tallies.values()):
        return "pass", "no more changes than the model's own noise explains"
    return "pass", "no effect changed"


def _always_differs(tally: Tally) -> bool:
    """If such a run is not held against the change, its control differs too, and could hide one."""
    return tally.pairs >= _MIN_PAIRS_FOR_NOISE and tally.differing == tally.pairs


def _effect_changes(rows: Sequence[GateRow]) -> Iterator[EffectChange]:
    groups: dict[tuple[str, str, str], dict[str, RunDifference]] = defaultdict(dict)
    for row in rows:
        if row.result == "changed":
            for difference in row.differences:
                groups[difference.key].setdefault(row.run, difference)
    by_run = {row.run: row for row in rows}
    for key, found in groups.items():
        first, *others = found.values()
        of = len(rows)
        if first.kind in ("changed", "missing", "policy"):
            of = sum(first.name in row.effects or row.run in found for row in rows)
        yield EffectChange(
            *key,
            before=first.before,
            after=first.after,
            runs=tuple(found),
            of=of,
            is_uniform=all((d.before, d.after) == (first.before, first.after) for d in others),
            in_control=sum(_controls_show(by_run[run], key) for run in found),
        )


def _controls_show(row: GateRow, key: tuple[str, str, str]) -> bool:
    controls = [sample.control for sample in row.samples if sample.control]
    showing = sum(any(each.key == key for each in arm.differences) for arm in controls)
    return 2 * showing > len(controls)
