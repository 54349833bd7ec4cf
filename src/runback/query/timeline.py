"""Lays out a run's steps as a timeline: nested, in parallel lanes, and on one time axis."""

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
from runback.query.files import WorkspaceFiles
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
    files = WorkspaceFiles(recording, store)
    stale = set(original_world(recording))
    lines = []
    for step in run.steps:
        depth = len(list(ancestors(recording.timeline.steps, step._record)))
        changed = (files.of_step(step._record) or {}).get("changed") or ()
        lines.append(Line(step, depth, step.number in stale, len(changed)))
    return lines


class TimelineRow(NamedTuple):
    """A step in the viewer's timeline."""

    step: Step
    depth: int
    lane: int | None
    """The place among the steps that ran at the same time, from 1. None if the step ran alone."""
    bar: tuple[float, float] | None
    """The start and the length, as percentages of the run. None if the step has no times."""


def rows_of(run: Run) -> list[TimelineRow]:
    """Puts the steps inside a step right after it, even where sub-agents took turns."""
    numbers = {step.number for step in run.steps}
    inside: dict[int | None, list[Step]] = defaultdict(list)
    for step in run.steps:
        is_nested = step.parent in numbers and (step.parent or 0) < step.number
        inside[step.parent if is_nested else None].append(step)
    lanes = {number: lane for steps in inside.values() for number, lane in _lanes(steps)}
    bars = _bars([step for step in run.steps if _is_timed(step)], set(inside))
    rows = []
    ahead = [(step, 0) for step in reversed(inside[None])]
    while ahead:
        step, depth = ahead.pop()
        rows.append(TimelineRow(step, depth, lanes.get(step.number), bars.get(step.number)))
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
            if len(ends) > 1:
                yield from group
            ends, group = [], []
        lane = next((index for index, busy in enumerate(ends) if busy <= start), len(ends))
        ends[lane : lane + 1] = [end]
        group.append((step.number, lane + 1))
    if len(ends) > 1:
        yield from group


def _bars(steps: Sequence[Step], parents: set[int | None]) -> dict[int, tuple[float, float]]:
    """Places each step on the time axis, and shortens the periods in which no step runs.

    Otherwise a day's wait for a person would make every bar too thin to see.
    """
    spans = {step.number: _span(step._record) for step in steps}
    working = [spans[s.number] for s in steps if s.number not in parents and not s.approval]
    longest_idle = max(statistics.median([end - start for start, end in working] or [1]), 1)
    begun: dict[int, int] = defaultdict(int)
    for start, end in working:
        begun[start] += 1
        begun[end] -= 1
    times = sorted({time for span in spans.values() for time in span})
    places = dict.fromkeys(times[:1], 0.0)
    busy = 0
    for earlier, later in pairwise(times):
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
