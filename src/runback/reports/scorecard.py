"""Figures over many runs. One that was not measured is None, never 0."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Iterable, Mapping

import msgspec
from msgspec.structs import replace

from runback.core.log.entries import StepRecord
from runback.core.log.recording import Recording
from runback.core.policy import approvals
from runback.core.records import Run
from runback.core.replay.failures import is_transient
from runback.core.reports import Reportable
from runback.core.settings import Price
from runback.query.cost import Spending, from_position
from runback.reports import actions, executions
from runback.reports.contents import Contents
from runback.reports.flags import retries
from runback.reports.signoffs import CORRECTIONS, SIGNOFFS
from runback.store.database import Damaged

_FAILED = ("error", "unknown", "denied")
_NOT_OVER = ("waiting", "paused")
_LACKS = ("arguments", "outcome", "identity", "authority")


class Effort(msgspec.Struct, frozen=True):
    steps: int | None
    model_calls: int | None
    tokens: int | None
    cost: float | None
    seconds: float | None
    """For which the agents ran, without their waits for people."""
    decisions: int | None
    """Made by people."""


class Scorecard(Reportable, frozen=True):
    """Shares lie between 0 and 1, and times are seconds."""

    runs: int
    accepted_quality: float | None
    traceability: float | None
    failure_handling: float | None
    total_effort: Effort
    manual_intervention_rate: float | None
    preventable_retries: int | None
    recovery_time: float | None
    waiting_time: float | None
    basis: dict[str, str]
    """For each figure: what was counted, or why nothing was."""
    unreadable: tuple[str, ...]
    """The damaged runs, which no figure counts."""


class _Tally(msgspec.Struct):
    """What some runs add to each figure."""

    counts: Counter[str] = msgspec.field(default_factory=Counter)
    recoveries: list[int] = []
    spent: Spending = Spending()

    def add(self, other: _Tally) -> None:
        self.counts.update(other.counts)
        self.recoveries += other.recoveries
        self.spent += other.spent


def scorecard(runs: Iterable[Run], prices: Mapping[str, Price]) -> Scorecard:
    """`prices` take the place of those that a run was recorded with."""
    tally, unreadable = _Tally(), []
    for run in runs:
        try:
            # `Run` would keep the recording, and all of them together may not fit in memory.
            tally.add(_tally(Contents(run._load()), run.status, prices))
        except Damaged:
            unreadable.append(run.id)
    n, spent, recoveries = tally.counts, tally.spent, tally.recoveries
    return Scorecard(
        runs=n["runs"],
        accepted_quality=_share(n["accepted"], n["reviewed"]),
        traceability=_share(n["traceable"], n["actions"]),
        failure_handling=_share(n["handled"], n["troubled"]),
        total_effort=Effort(
            steps=n["steps"] if n["runs"] else None,
            model_calls=spent.model_calls if n["runs"] else None,
            tokens=spent.tokens if spent.model_calls else None,
            cost=spent.cost if spent.model_calls else None,
            seconds=n["running"] / 1e6 if 0 < n["runs"] == n["timed"] else None,
            decisions=n["decisions"] if 0 < n["runs"] == n["recorded"] else None,
        ),
        manual_intervention_rate=_share(n["helped"], n["recorded"]),
        preventable_retries=n["preventable"] if n["recorded"] and not n["unjudged"] else None,
        recovery_time=statistics.median(recoveries) / 1e6 if recoveries else None,
        waiting_time=n["waited"] / 1e6 if n["waits"] else None,
        basis=_basis(n, len(recoveries)),
        unreadable=tuple(unreadable),
    )


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None


def _basis(n: Counter[str], recoveries: int) -> dict[str, str]:
    def of(part: str, whole: str, what: str, otherwise: str) -> str:
        return f"{what}: {n[part]:,} of {n[whole]:,}" if n[whole] else otherwise

    lacks = "".join(f"; {n[lack]:,} without {lack}" for lack in _LACKS if n[lack])
    still = f"; still open: {n['open']:,}" if n["open"] else ""
    unseen = "no run that Runback recorded itself"
    retried = f"retries that could not have helped: {n['preventable']:,} of {n['retries']:,}"
    if n["unjudged"]:
        retried = f"retries of which the error is gone: {n['unjudged']:,} of {n['retries']:,}"
    return {
        "accepted_quality": of(
            "accepted",
            "reviewed",
            "reviewed runs that were signed off uncorrected",
            "no run has a sign-off or a correction note",
        ),
        "traceability": of("traceable", "actions", "actions with a whole record", "no actions")
        + lacks,
        "failure_handling": of(
            "handled", "troubled", "runs with a failure that ended clean", "nothing failed"
        ),
        "manual_intervention_rate": of("helped", "recorded", "runs that needed a person", unseen),
        "preventable_retries": retried if n["recorded"] else unseen,
        "recovery_time": f"the median; recoveries: {recoveries:,}"
        if recoveries
        else "no failure was recovered from",
        "waiting_time": (f"in all; requests: {n['waits']:,}" if n["waits"] else "no wait has ended")
        + still,
    }


def _tally(contents: Contents, status: str, prices: Mapping[str, Price]) -> _Tally:
    recording, steps, settings = contents.recording, contents.steps, contents.settings
    topics = {note.topic for note in recording.timeline.notes}
    spans, waits = executions.lives_of(recording), executions.waits(recording)
    going = [(life.started, life.ended) for life in spans]
    n = Counter(
        runs=1,
        steps=len(steps),
        reviewed=int(bool(topics & {SIGNOFFS, CORRECTIONS})),
        accepted=int(SIGNOFFS in topics and CORRECTIONS not in topics),
        timed=int(not any("unmeasured" in step.facts for step in steps)),
        running=executions.length([*going, *waits]) - executions.length(waits),
    )
    for step in actions.consequential(recording):
        n.update(["actions", *(_lacks(contents, step) or ["traceable"])])
    has_failed = any(step.status in _FAILED for step in steps)
    has_failed = has_failed or any(life.status in executions.BROKEN for life in spans)
    if has_failed and status not in _NOT_OVER:
        n.update(troubled=1, handled=int(_has_ended_clean(recording, status)))
    known = {**(settings.prices if settings else {}), **prices}
    tally = _Tally(n, [], from_position(replace(recording, records=tuple(steps)), 0, known))
    if not contents.is_imported:
        decisions, still_open = sum(map(_is_decided, steps)), _open_requests(recording)
        n.update(recorded=1, decisions=decisions, open=still_open, waits=len(waits))
        n.update(helped=int(bool(decisions or waits or status == "waiting")))
        n.update(waited=executions.length(waits))
        tally.recoveries = [end - start for start, end in executions.outages(spans)]
        _count_retries(contents, tally)
    return tally


def _lacks(contents: Contents, step: StepRecord) -> list[str]:
    is_told = contents.recording.has(step.output or step.error) or step.status in (
        "waiting",
        "withheld",
    )
    present = (
        contents.recording.has(step.input),
        is_told or "settled" in step.facts,
        contents.recording.opening.identity,
        "ruling" in step.facts or actions.allowed_by(contents, step),
    )
    lacks = [name for name, is_there in zip(_LACKS, present, strict=True) if not is_there]
    is_in_doubt = actions.is_in_doubt(contents.recording, step)
    return list(dict.fromkeys(lacks + ["outcome"] * is_in_doubt))


def _has_ended_clean(recording: Recording, status: str) -> bool:
    """It finished with no effect in doubt, or else left nothing half done."""
    standing, timeline = actions.standing(recording), recording.timeline
    if status == "partly_rolled_back":
        return False
    if status == "rolled_back":
        standing = [step for step in standing if timeline.is_lapsed(step.number)]
    elif status == "ok":
        done = {actions.key_of(step) for step in standing if step.status == "ok"}
        doubted = (step for step in standing if actions.is_in_doubt(recording, step))
        standing = [step for step in doubted if actions.key_of(step) not in done]
    return not standing


def _is_decided(step: StepRecord) -> bool:
    approval = approvals.approval_of(step)
    return bool(approval and approval.by) or step.facts.get("settled") in ("person", "not_done")


def _open_requests(recording: Recording) -> int:
    return 0 if recording.timeline.rewind else sum(map(approvals.is_open, recording.records))


def _count_retries(contents: Contents, tally: _Tally) -> None:
    since: dict[int, int] = {}
    for failed, retry in retries(contents.recording):
        tally.counts["retries"] += 1
        since[retry.number] = since.pop(failed.number, failed.ended or failed.started)
        if retry.status == "ok" and retry.ended:
            tally.recoveries.append(retry.ended - since[retry.number])
        elif {failed.status, retry.status} <= {"error", "denied"}:
            if failed.error and not contents.recording.has(failed.error):
                tally.counts["unjudged"] += 1
            elif not is_transient(failed, contents.recording.glance(failed.error)):
                tally.counts["preventable"] += 1
