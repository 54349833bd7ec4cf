"""Tells the changes that a run made to its workspace from those that others made meanwhile.

A snapshot shows what changed, and not who changed it. So the run's snapshots are put in order, and
each interval between two of them is judged. If an effect, an undo or one of the run's processes was
at work in it, all its changes are the run's. Otherwise the run's are only those to the files that
its Python code was seen to write then, and the rest are another's.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import accumulate, pairwise
from pathlib import PurePosixPath
from typing import NamedTuple

from runback.core.log.accesses import accesses_of
from runback.core.log.entries import StepRecord
from runback.core.log.ledger import program_of
from runback.core.log.recording import Recording
from runback.core.policy.containment import DATABASE_SIDE_FILES
from runback.core.settings import WORKSPACE, Settings

TOPIC = "file writes"
"""Notes of a path, the time at which the run began to write it, and whether another had changed it
since the last snapshot. A run that takes them starts with a note for the empty path."""

_WAITING = ("model", "http", "checkpoint", "claim", "agent")
_STARTS_AND_ENDS = ("start", "resumed", "end")
_CLOCK_TICK = 10_000
"""Microseconds by which the times of files may lag."""


class Sighting(NamedTuple):
    time: float
    digest: bytes
    is_restored: bool = False


class Spans:
    """Periods of time, which may overlap."""

    def __init__(self, spans: list[tuple[float, float]]) -> None:
        spans = sorted(spans)
        self._starts = [start for start, _ in spans]
        self._latest_ends = list(accumulate((end for _, end in spans), max))

    def overlap(self, start: float, end: float) -> bool:
        begun = bisect_left(self._starts, end)
        return begun > 0 and self._latest_ends[begun - 1] > start


class Authorship:
    def __init__(
        self, recording: Recording, settings: Settings, target: bytes, found: bytes
    ) -> None:
        """It covers the time from the last sighting of `target` until now, when `found` is seen."""
        self._recording, self._settings = recording, settings
        self._starts = self._first_starts()
        seen = [*sorted(self._sightings(), key=lambda each: each.time), Sighting(math.inf, found)]
        first = max((n for n, each in enumerate(seen[:-1]) if each.digest == target), default=0)
        self._seen, self._target = seen[first:], target
        self._writes: dict[str, list[tuple[int, bool]]] = defaultdict(list)
        for path, time, was_changed in sorted(recording.noted(TOPIC)):
            self._writes[path].append((time, was_changed))
        self._untimed = self._written_at_any_time()
        spans = [self._span(step) for step in recording.every_step if self._may_write(step)]
        self._at_work = Spans([*spans, *self._unseen_work()])

    def divide(self, paths: Callable[[bytes, bytes], set[str]]) -> tuple[set[str], set[str]]:
        """The paths that the run changed, and those that others did. `paths` compares snapshots."""
        own: set[str] = set()
        foreign: set[str] = set()
        for before, after in pairwise(self._seen):
            changed = paths(before.digest, after.digest)
            if after.is_restored:
                left = paths(self._target, after.digest)
                own, foreign = (own | changed) & left, foreign & left - changed
                continue
            for path in changed:
                is_own, is_foreign = self._judge(path, before.time, after.time)
                if is_own:
                    own.add(path)
                if is_foreign:
                    foreign.add(path)
        return own, foreign

    def has_removed(self, path: str, existed: Callable[[bytes], bool]) -> bool:
        """Whether it was the run that removed a path which is gone."""
        for before, after in pairwise(self._seen):
            if before.digest != after.digest and not existed(after.digest):
                return self._judge(path, before.time, after.time)[0]
        return False

    def during_workspace_effects(self, at: int) -> Callable[[int], bool]:
        """For the times of files: whether an effect from step `at` on, of those that only restoring
        the files can undo, was at work then."""
        steps = [step for step in self._recording.records if step.number >= at]
        spans = Spans([self._span(step) for step in steps if self._is_workspace_effect(step)])
        return lambda time: spans.overlap(time, time + _CLOCK_TICK)

    def _judge(self, path: str, start: float, end: float) -> tuple[bool, bool]:
        """Whether the run changed the path in this interval, and whether another did."""
        names = [path, *map(str, PurePosixPath(path).parents)]
        if self._at_work.overlap(start, end) or not self._untimed.isdisjoint(names):
            return True, False
        writes = [write for name in names for write in self._writes_between(name, start, end)]
        return bool(writes), not writes or any(was_changed for _, was_changed in writes)

    def _writes_between(self, path: str, start: float, end: float) -> list[tuple[int, bool]]:
        writes = self._writes.get(path, [])
        first = bisect_left(writes, start, key=lambda write: write[0])
        return writes[first : bisect_right(writes, end, key=lambda write: write[0])]

    def _written_at_any_time(self) -> set[str]:
        """Databases and files that stay open, whose writes are not seen one by one."""
        recording = self._recording
        assert recording.workspace
        root = recording.workspace.root.decode(errors="surrogateescape") + "/"
        endings = "", *DATABASE_SIDE_FILES
        paths = {path + ending for path in recording.files("opened") for ending in endings}
        paths |= {a.path.removeprefix(root) for a in accesses_of(recording) if a.verb == "kept"}
        return paths if "" in self._writes else paths | recording.files("wrote")

    def _first_starts(self) -> dict[int, StepRecord]:
        """For each step, its first receipt that is not of a wait for approval."""
        first: dict[int, StepRecord] = {}
        for entry in self._recording.entries:
            if isinstance(entry, StepRecord) and entry.status != "waiting":
                first.setdefault(entry.number, entry)
        return first

    def _start(self, step: StepRecord) -> int:
        """A step that was approved began its work, and saw the files, only after its wait."""
        if "approved_by" in step.facts and step.ended and step.files:
            return step.ended - 1
        return self._starts.get(step.number, step).started

    def _sightings(self) -> Iterator[Sighting]:
        for snapshot in self._recording.timeline.snapshots:
            if snapshot.purpose != "found":
                yield Sighting(snapshot.time, snapshot.digest, snapshot.purpose == "restored")
        for step in self._recording.every_step:
            if step.files:
                yield Sighting(self._start(step), step.files[0])
                if step.ended and (step.kind == "agent" or step.kind not in _WAITING):
                    yield Sighting(step.ended, step.files[1])

    def _unseen_work(self) -> Iterator[tuple[float, float]]:
        """An agent behind the proxy, or a process that is no step, may write at any time while the
        run is going."""
        recording = self._recording
        if recording.launch.is_proxied or any(gap.kind == "process" for gap in recording.gaps):
            snapshots = recording.timeline.snapshots
            marks = [(s.time, s.purpose) for s in snapshots if s.purpose in _STARTS_AND_ENDS]
            for (start, purpose), (end, _) in pairwise([*marks, (math.inf, "end")]):
                if purpose != "end":
                    yield start, end

    def _may_write(self, step: StepRecord) -> bool:
        """Whether it can have changed files in ways that Python's audit events do not show."""
        if step.status in ("waiting", "denied") or step.is_replaced:
            return False
        if step.kind in _WAITING:
            return self._is_workspace_effect(step)
        if "" not in self._writes or "approved_by" in step.facts:
            return True
        return step.effect or step.kind == "process"

    def _is_workspace_effect(self, step: StepRecord) -> bool:
        return WORKSPACE in (self._settings.tool(program_of(step)).effect, step.facts.get("undo"))

    def _span(self, step: StepRecord) -> tuple[float, float]:
        """What was cut short or left running may have gone on until the run's next snapshot."""
        start, end = self._start(step), self._end(step)
        if end is None:
            snapshots = self._recording.timeline.snapshots
            later = (each.time for each in snapshots if each.time > start)
            return start, min(later, default=math.inf)
        return start, end

    def _end(self, step: StepRecord) -> int | None:
        glance = self._recording.tree_or_none
        started = glance(step.output) if step.kind == "process" else None
        if not (isinstance(started, dict) and "pipes" in started):
            return step.ended
        waits = f"{step.name}.wait", f"{step.name}.communicate"
        for number in range(step.number + 1, max(self._recording.timeline.steps) + 1):
            other = self._recording.step(number)
            if other and other.name in waits and other.status == "ok":
                given = glance(other.input)
                if isinstance(given, dict) and given.get("pid") == started.get("pid"):
                    return other.ended
        return None
