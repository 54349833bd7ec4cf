"""Works out when a run was running, when it was down, and when it waited for people.

An execution lasts from the start or a resume until the run next stops. Times are in microseconds.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from runback.core.log.entries import RollbackMarker, RunEnded, RunResumed, StepRecord
from runback.core.log.recording import Recording

BROKEN = ("failed", "interrupted", "stopped")

Span = tuple[int, int]


class Execution(NamedTuple):
    started: int
    ended: int
    """If the process was killed, this is the last time that the journal shows."""
    status: str
    """How it ended. A completed rollback counts as an empty execution that is `rolled_back`."""


def executions_of(recording: Recording) -> list[Execution]:
    executions: list[Execution] = []
    started = recording.opening.started
    current: Execution | None = Execution(started, started, "interrupted")
    for entry in recording.entries:
        if isinstance(entry, StepRecord) and current and not _was_settled_by_hand(entry):
            current = current._replace(ended=max(current.ended, entry.ended or entry.started))
        elif isinstance(entry, RunEnded) and current:
            executions.append(Execution(current.started, entry.ended, entry.status))
            current = None
        elif isinstance(entry, RollbackMarker | RunResumed):
            if current:
                executions.append(current)
            current = None
            if isinstance(entry, RunResumed):
                current = Execution(entry.started, entry.started, "interrupted")
            elif entry.is_clean:
                executions.append(Execution(entry.time, entry.time, "rolled_back"))
    if current:
        executions.append(current)
    return executions


def _was_settled_by_hand(step: StepRecord) -> bool:
    """Settling a step gives it an end time long after its process has exited."""
    return step.facts.get("settled") == "person"


def outages(executions: Iterable[Execution]) -> Iterator[Span]:
    """Yields the time from each failure until the run finished or was fully rolled back."""
    since = None
    for execution in executions:
        if execution.status in BROKEN:
            since = since or execution.ended
        elif since and execution.status in ("ok", "rolled_back"):
            yield since, execution.ended
            since = None


def waits(recording: Recording) -> list[Span]:
    """Returns the time from each request to its decision.

    A request that expired lasts until the request that replaced it. Only superseded step records
    hold such a request, so every entry is read.
    """
    spans: dict[tuple[int, int], int] = {}
    latest: dict[int, int] = {}
    for entry in recording.entries:
        if isinstance(entry, StepRecord) and entry.facts.get("request"):
            request = entry.facts["request"]
            step = entry.number
            asked = request["at"]
            if latest.setdefault(step, asked) != asked:
                spans.setdefault((step, latest[step]), asked)
                latest[step] = asked
            if "decided" in request:
                spans.setdefault((step, asked), request["decided"])
    return [(asked, ended) for (_, asked), ended in spans.items()]


def length(spans: Iterable[Span]) -> int:
    """Returns the total time that the spans cover. Overlaps count once."""
    total = reached = 0
    for start, end in sorted(spans):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


def is_resumed_between(recording: Recording, one: StepRecord, other: StepRecord) -> bool:
    return any(
        one.started < execution.started <= other.started for execution in recording.timeline.resumes
    )
