"""A run's steps as the rows of a timeline: nested, in lanes, and on one axis of time."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from runback.core.log.entries import StepRecord
from runback.core.log.timeline import ancestors
from runback.core.records import Run, Step
from runback.core.replay.divergence import original_world
from runback.query.files import FilesOf
from runback.query.summaries import notes_on
from runback.store import Store

_THINNEST = 1.2


class Line(NamedTuple):
    """A step in a plain list of a run's steps."""

    step: Step
    depth: int
    is_stale: bool
    """True if a fork took the result from the recording after it had diverged from it."""
    changed_files: int


def lines_of(run: Run, store: Store) -> list[Line]:
    """Returns the run's steps in the order of their numbers."""
    recording = run._recording
    files = FilesOf(recording, store)
    stale = set(original_world(recording))
    lines = []
    for step in run.steps:
        depth = len(list(ancestors(recording.timeline.steps, step._record)))
        changed = (files.of_step(step._record) or {}).get("changed") or ()
        lines.append(Line(step, depth, step.number in stale, len(changed)))
    return lines


class Row(NamedTuple):
    step: Step
    depth: int
    lane: int | None
    """Among the steps that ran beside it, from 1. None if it ran alone."""
    bar: tuple[float, float] | None
    """Its start and its length, in hundredths of the run. None if it has no times."""


def rows_of(run: Run) -> list[Row]:
    """Each step is followed by those inside it, even where sub-agents took turns."""
    numbers = {step.number for step in run.steps}
    inside: dict[int | None, list[Step]] = defaultdict(list)
    for step in run.steps:
        is_nested = step.parent in numbers and (step.parent or 0) < step.number
        inside[step.parent if is_nested else None].append(step)
    lanes = {number: lane for steps in inside.values() for number, lane in _lanes(steps)}
    bars = _bars([step for step in run.steps if _is_timed(step)], set(inside))
    rows, ahead = [], [(step, 0) for step in reversed(inside[None])]
    while ahead:
        step, depth = ahead.pop()
        rows.append(Row(step, depth, lanes.get(step.number), bars.get(step.number)))
        ahead += [(inner, depth + 1) for inner in reversed(inside.get(step.number, ()))]
    return rows


def _is_timed(step: Step) -> bool:
    return "unmeasured" not in step.facts


def _span(step: StepRecord) -> tuple[int, int]:
    return step.started, max(step.ended or step.started, step.started)


def _lanes(siblings: Sequence[Step]) -> Iterator[tuple[int, int]]:
    ends: list[int] = []
    group: list[tuple[int, int]] = []
    for step in sorted(filter(_is_timed, siblings), key=lambda each: each.started):
        start, end = _span(step._record)
        if start >= max(ends, default=start):
            yield from group if len(ends) > 1 else ()
            ends, group = [], []
        lane = next((index for index, busy in enumerate(ends) if busy <= start), len(ends))
        ends[lane : lane + 1] = [end]
        group.append((step.number, lane + 1))
    yield from group if len(ends) > 1 else ()


def _bars(steps: Sequence[Step], parents: set[int | None]) -> dict[int, tuple[float, float]]:
    """Time in which no step works is shortened. A day's wait for a person, or for somebody to fork
    the run, would otherwise leave every step a sliver."""
    spans = {step.number: _span(step._record) for step in steps}
    working = [spans[s.number] for s in steps if s.number not in parents and not s.approval]
    longest_idle = max(statistics.median([end - start for start, end in working] or [1]), 1)
    begun: dict[int, int] = defaultdict(int)
    for start, end in working:
        begun[start] += 1
        begun[end] -= 1
    moments = sorted({moment for span in spans.values() for moment in span})
    places, busy = dict.fromkeys(moments[:1], 0.0), 0
    for earlier, later in pairwise(moments):
        busy += begun[earlier]
        passed = later - earlier
        places[later] = places[earlier] + (passed if busy else min(passed, longest_idle))
    scale = (100 - _THINNEST) / (max(places.values(), default=0) or 1)
    return {
        number: (places[start] * scale, max((places[end] - places[start]) * scale, _THINNEST))
        for number, (start, end) in spans.items()
    }


def marks_of(step: Step) -> Iterator[tuple[str, str]]:
    record = step._record
    yield from notes_on(step)
    if step.kind != "checkpoint" and record.checkpoint:
        yield "checkpoint", "checkpoint"
    if record.files and record.ended and record.files[0] != record.files[1]:
        yield "files", "changed"
