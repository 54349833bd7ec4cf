"""When a run was going, when it was down, and when it waited for people. Times are microseconds."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from runback.core.log.entries import RollbackMarker, RunEnded, RunResumed, StepRecord
from runback.core.log.recording import Recording

BROKEN = ("failed", "interrupted", "stopped")

Span = tuple[int, int]


class Life(NamedTuple):
    started: int
    ended: int
    """For one that was killed, the last moment that the journal knows."""
    status: str
    """That of its closing, or `rolled_back` for the moment at which a rollback ended clean."""


def lives_of(recording: Recording) -> list[Life]:
    lives: list[Life] = []
    started = recording.opening.started
    going: Life | None = Life(started, started, "interrupted")
    for entry in recording.entries:
        if isinstance(entry, StepRecord) and going and not _is_a_later_ruling(entry):
            going = going._replace(ended=max(going.ended, entry.ended or entry.started))
        elif isinstance(entry, RunEnded) and going:
            lives.append(Life(going.started, entry.ended, entry.status))
            going = None
        elif isinstance(entry, RollbackMarker | RunResumed):
            lives += filter(None, [going])
            going = None
            if isinstance(entry, RunResumed):
                going = Life(entry.started, entry.started, "interrupted")
            elif entry.is_clean:
                lives.append(Life(entry.time, entry.time, "rolled_back"))
    return [*lives, *filter(None, [going])]


def _is_a_later_ruling(step: StepRecord) -> bool:
    """Settling gives a step an end at which its process was long gone."""
    return step.facts.get("settled") == "person"


def outages(lives: Iterable[Life]) -> Iterator[Span]:
    """From a life that broke to the next that finished, or to a clean rollback."""
    since = None
    for life in lives:
        if life.status in BROKEN:
            since = since or life.ended
        elif since and life.status in ("ok", "rolled_back"):
            yield since, life.ended
            since = None


def waits(recording: Recording) -> list[Span]:
    """From each request to its decision, or if it lapsed, to the request that took its place. An
    earlier request lives on only in the receipts that later ones replaced."""
    spans: dict[tuple[int, int], int] = {}
    latest: dict[int, int] = {}
    for entry in recording.entries:
        if isinstance(entry, StepRecord) and (request := entry.facts.get("request")):
            step, asked = entry.number, request["at"]
            if latest.setdefault(step, asked) != asked:
                spans.setdefault((step, latest[step]), asked)
                latest[step] = asked
            if "decided" in request:
                spans.setdefault((step, asked), request["decided"])
    return [(asked, ended) for (_, asked), ended in spans.items()]


def length(spans: Iterable[Span]) -> int:
    """What several of them cover counts once."""
    total = reached = 0
    for start, end in sorted(spans):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


def is_resumed_between(recording: Recording, one: StepRecord, other: StepRecord) -> bool:
    return any(one.started < life.started <= other.started for life in recording.timeline.lives)
