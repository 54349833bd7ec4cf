"""Computes figures over many runs. A figure that was not measured is None, never 0."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import msgspec
from msgspec.structs import replace

from runback.core.log.entries import StepRecord
from runback.core.log.facts import ANSWER
from runback.core.log.recording import Recording
from runback.core.policy import approvals
from runback.core.policy.decisions import decisions_of
from runback.core.records import Run
from runback.core.replay.failures import is_transient
from runback.core.reports import Reportable
from runback.core.scores import Score, is_failed
from runback.core.settings import Price
from runback.query.cost import Spending, from_position
from runback.reports import actions, executions
from runback.reports.contents import Contents
from runback.reports.flags import retries
from runback.reports.score_summary import ScoreSummary, summarise_scores
from runback.reports.signoffs import CORRECTIONS, SIGNOFFS
from runback.store.database import Damaged

_FAILED = ("error", "unknown", "denied")
_NOT_OVER = ("waiting", "paused")
_LACKS = ("arguments", "outcome", "identity", "authority")


class Effort(msgspec.Struct, frozen=True):
    """Totals over all the runs. A total is None if any part of it is unknown."""

    steps: int | None
    model_calls: int | None
    tokens: int | None
    cost: float | None
    seconds: float | None
    """How long the agents ran, not counting their waits for people."""
    decisions: int | None
    """How many decisions people made."""


class Scorecard(Reportable, frozen=True):
    """Figures over many runs, as `Journal.scorecard` returns them.

    Shares lie between 0 and 1, and times are in seconds. A figure that was not measured is None.

    Attributes:
        runs: How many runs were counted.
        accepted_quality: The share of reviewed runs that have a sign-off and no correction note.
        traceability: The share of actions whose record has the arguments, the result, an identity,
            and the person or rule that allowed the action. None if no run has a policy.
        failure_handling: The share of runs with a failure that left no effect half done.
        total_effort: The total steps, model calls, tokens, cost, time and human decisions.
        manual_intervention_rate: The share of runs that needed a person.
        preventable_retries: How many retries repeated a failure that was not transient.
        recovery_time: The median time from a failure to the recovery from it.
        waiting_time: The total time spent waiting for people.
        basis: For each figure, what was counted or why nothing was.
        unreadable: The ids of the damaged runs, which no figure counts.
        failed: How many runs crashed or have a failing score.
        scores: A summary of the runs' scores, for each name and kind of source.
        deciding_time: The time that people worked on those decisions and sign-offs that were timed.
        correcting_time: The time that people worked on those correction notes that were timed.
    """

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
    unreadable: tuple[str, ...]
    failed: int = 0
    scores: tuple[ScoreSummary, ...] = ()
    deciding_time: float | None = None
    correcting_time: float | None = None


class _Tally(msgspec.Struct):
    """The counts from which the figures are computed, for one run or for many."""

    counts: Counter[str] = msgspec.field(default_factory=Counter)
    recoveries: list[int] = []
    spent: Spending = Spending()

    def add(self, other: _Tally) -> None:
        self.counts.update(other.counts)
        self.recoveries += other.recoveries
        self.spent += other.spent


def scorecard(
    runs: Iterable[Run], prices: Mapping[str, Price], scores: Mapping[str, Sequence[Score]]
) -> Scorecard:
    """`prices` override the prices that each run was recorded with. `scores` are by run."""
    counted_scores: list[Score] = []
    tally = _Tally()
    unreadable = []
    for run in runs:
        try:
            # `Run` would keep the recording, and all of them together may not fit in memory.
            tally.add(_tally(Contents(run._load()), run.status, prices))
        except Damaged:
            unreadable.append(run.id)
            continue
        tally.counts["failed"] += is_failed(run, scores[run.id])
        counted_scores += scores[run.id]
    counts = tally.counts
    spent = tally.spent
    recoveries = tally.recoveries
    return Scorecard(
        runs=counts["runs"],
        accepted_quality=_share(counts["accepted"], counts["reviewed"]),
        traceability=_share(counts["traceable"], counts["actions"])
        if counts["with_policy"]
        else None,
        failure_handling=_share(counts["handled"], counts["troubled"]),
        total_effort=Effort(
            steps=counts["steps"] if counts["runs"] else None,
            model_calls=spent.model_calls if counts["runs"] else None,
            tokens=spent.tokens if spent.model_calls else None,
            cost=spent.cost if spent.model_calls else None,
            seconds=counts["running"] / 1e6 if 0 < counts["runs"] == counts["timed"] else None,
            decisions=counts["decisions"] if 0 < counts["runs"] == counts["recorded"] else None,
        ),
        manual_intervention_rate=_share(counts["helped"], counts["recorded"]),
        preventable_retries=counts["preventable"]
        if counts["recorded"] and not counts["unjudged"]
        else None,
        recovery_time=statistics.median(recoveries) / 1e6 if recoveries else None,
        waiting_time=counts["waited"] / 1e6 if counts["waits"] else None,
        basis=_basis(counts, len(recoveries)),
        unreadable=tuple(unreadable),
        failed=counts["failed"],
        scores=summarise_scores(counted_scores),
        deciding_time=counts["deciding"] / 1e6 if counts["deciding_timed"] else None,
        correcting_time=counts["correcting"] / 1e6 if counts["correcting_timed"] else None,
    )


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None


def _basis(counts: Counter[str], recoveries: int) -> dict[str, str]:
    def ratio(what: str, part: str, whole: str, otherwise: str) -> str:
        return f"{what}: {counts[part]:,} of {counts[whole]:,}" if counts[whole] else otherwise

    only_imports = "no run that Runback recorded itself"
    traceability = ratio("actions with a complete record", "traceable", "actions", "no actions")
    traceability += "".join(f"; {counts[lack]:,} without {lack}" for lack in _LACKS if counts[lack])
    if counts["actions"] and not counts["with_policy"]:
        traceability = "no run has a policy"

    if not counts["recorded"]:
        retried = only_imports
    elif counts["unjudged"]:
        retried = (
            f"retries whose error is not available: {counts['unjudged']:,} of {counts['retries']:,}"
        )
    else:
        share = f"{counts['preventable']:,} of {counts['retries']:,}"
        retried = f"retries that could not have helped: {share}"

    recovered = "no failure was recovered from"
    if recoveries:
        recovered = f"the median; recoveries: {recoveries:,}"

    waited = f"in all; requests: {counts['waits']:,}" if counts["waits"] else "no wait has ended"
    if counts["open"]:
        waited += f"; still open: {counts['open']:,}"

    return {
        "failed": ratio("runs that crashed or have a failing score", "failed", "runs", "no runs"),
        "accepted_quality": ratio(
            "reviewed runs that were signed off with no correction",
            "accepted",
            "reviewed",
            "no run has a sign-off or a correction note",
        ),
        "traceability": traceability,
        "failure_handling": ratio(
            "runs with a failure that left nothing half done",
            "handled",
            "troubled",
            "no step had an error" if counts["failed"] else "nothing failed",
        ),
        "manual_intervention_rate": ratio(
            "runs that needed a person", "helped", "recorded", only_imports
        ),
        "preventable_retries": retried,
        "recovery_time": recovered,
        "waiting_time": waited,
        "deciding_time": ratio(
            "in all; decisions and sign-offs that were timed",
            "deciding_timed",
            "deciding_all",
            "nobody has decided anything",
        ),
        "correcting_time": ratio(
            "in all; correction notes that were timed",
            "correcting_timed",
            "correcting_all",
            "no run has a correction note",
        ),
    }


def _tally(contents: Contents, status: str, prices: Mapping[str, Price]) -> _Tally:
    recording = contents.recording
    steps = contents.steps
    settings = contents.settings
    topics = {note.topic for note in recording.timeline.notes}
    spans = executions.executions_of(recording)
    waits = executions.waits(recording)
    active = [(span.started, span.ended) for span in spans]
    counts = Counter(
        runs=1,
        steps=len(steps),
        with_policy=int(_has_policy(contents)),
        reviewed=int(bool(topics & {SIGNOFFS, CORRECTIONS})),
        accepted=int(SIGNOFFS in topics and CORRECTIONS not in topics),
        timed=int(not any("unmeasured" in step.facts for step in steps)),
        running=executions.length([*active, *waits]) - executions.length(waits),
    )
    for step in actions.consequential(recording):
        counts.update(["actions", *(_lacks(contents, step) or ["traceable"])])
    _count_peoples_time(contents, counts)
    has_failed = any(step.status in _FAILED for step in steps)
    has_failed = has_failed or any(span.status in executions.BROKEN for span in spans)
    if has_failed and status not in _NOT_OVER:
        counts.update(troubled=1, handled=int(_has_ended_clean(recording, status)))
    known = {**(settings.prices if settings else {}), **prices}
    tally = _Tally(counts, [], from_position(replace(recording, records=tuple(steps)), 0, known))
    if not contents.is_imported:
        decisions = sum(map(_is_decided, steps))
        still_open = _open_requests(recording)
        counts.update(recorded=1, decisions=decisions, open=still_open, waits=len(waits))
        counts.update(helped=int(bool(decisions or waits or status == "waiting")))
        counts.update(waited=executions.length(waits))
        tally.recoveries = [end - start for start, end in executions.outages(spans)]
        _count_retries(contents, tally)
    return tally


def _count_peoples_time(contents: Contents, counts: Counter[str]) -> None:
    """Adds up the work that the viewer's forms timed. A wait for a person is not work."""
    work = [("deciding", each.seconds) for each in decisions_of(contents.recording.entries)]
    for note in contents.recording.timeline.notes:
        kind = {SIGNOFFS: "deciding", CORRECTIONS: "correcting"}.get(note.topic)
        if kind:
            # A note whose text has expired still counts, as one that was not timed.
            remarks = contents.recording.tree_or_none(note.items) or [{}]
            work += [(kind, remark.get("seconds")) for remark in remarks]
    for kind, seconds in work:
        counts[f"{kind}_all"] += 1
        if isinstance(seconds, int | float):
            counts[f"{kind}_timed"] += 1
            counts[kind] += round(seconds * 1e6)


def _has_policy(contents: Contents) -> bool:
    if contents.settings and contents.settings.policy_version:
        return True
    # The settings may have expired, or changed on a resume. The policy's decisions remain.
    return any(step.facts.get("ruling", ANSWER) != ANSWER for step in contents.steps)


def _lacks(contents: Contents, step: StepRecord) -> list[str]:
    """Returns what the record of an action is missing, out of `_LACKS`."""
    recording = contents.recording
    has_outcome = (
        recording.has(step.output or step.error)
        or step.status in ("waiting", "withheld")
        or "settled" in step.facts
    )
    present = {
        "arguments": recording.has(step.input),
        "outcome": has_outcome and not actions.has_unknown_outcome(recording, step),
        "identity": recording.opening.identity,
        "authority": "ruling" in step.facts or actions.allowed_by(contents, step),
    }
    return [name for name in _LACKS if not present[name]]


def _has_ended_clean(recording: Recording, status: str) -> bool:
    """Whether the run finished with no effect of unknown outcome, or left no effect behind."""
    standing = actions.standing(recording)
    timeline = recording.timeline
    if status == "partly_rolled_back":
        return False
    if status == "rolled_back":
        standing = [step for step in standing if timeline.is_lapsed(step.number)]
    elif status in ("ok", "asked"):
        done = {actions.key_of(step) for step in standing if step.status == "ok"}
        doubted = (step for step in standing if actions.has_unknown_outcome(recording, step))
        standing = [step for step in doubted if actions.key_of(step) not in done]
    return not standing


def _is_decided(step: StepRecord) -> bool:
    approval = approvals.approval_of(step)
    return bool(approval and approval.by) or step.facts.get("settled") in ("person", "not_done")


def _open_requests(recording: Recording) -> int:
    return 0 if recording.timeline.rollback else sum(map(approvals.is_open, recording.records))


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
            elif not is_transient(failed, contents.recording.tree_or_none(failed.error)):
                tally.counts["preventable"] += 1
