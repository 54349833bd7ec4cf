"""Tells the changes that a run made to its workspace from those that others made meanwhile.

A snapshot shows what changed, but not who changed it. So the run's snapshots are put in order, and
each interval between two of them is judged. If an effect, an undo or one of the run's processes was
running in the interval, all changes in it are the run's. Otherwise the run changed only the files
that its Python code was seen to write then, and someone else changed the rest.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import accumulate, pairwise
from operator import attrgetter
from pathlib import PurePosixPath
from typing import Final, NamedTuple

from runback.core.log.accesses import accesses_of
from runback.core.log.entries import StepRecord
from runback.core.log.ledger import program_of
from runback.core.log.recording import Recording
from runback.core.log.vocabulary import WORKSPACE
from runback.core.policy.containment import DATABASE_SIDE_FILES
from runback.core.settings import Settings

TOPIC: Final = "file writes"
"""The topic of the notes about the run's own writes.

Each note holds a path, the time at which the run began to write it, and whether someone else had
changed it since the last snapshot. A run that takes these notes starts with one for the empty path.
"""

_KINDS_THAT_ONLY_WAIT = ("model", "http", "checkpoint", "claim", "agent")
"""Steps that change no files themselves, unless they are declared to."""
_STARTS_AND_ENDS = ("start", "resumed", "end")
_CLOCK_TICK = 10_000
"""Microseconds by which the times of files may lag."""


class _TimedSnapshot(NamedTuple):
    time: float
    digest: bytes
    is_restored: bool = False


class _NotedWrite(NamedTuple):
    time: int
    was_changed_by_others: bool


class _Intervals:
    """Periods of time, which may overlap."""

    def __init__(self, intervals: list[tuple[float, float]]) -> None:
        intervals = sorted(intervals)
        self._starts = [start for start, _ in intervals]
        self._latest_ends = list(accumulate((end for _, end in intervals), max))

    def overlap(self, start: float, end: float) -> bool:
        begun = bisect_left(self._starts, end)
        return begun > 0 and self._latest_ends[begun - 1] > start


class Authorship:
    """Covers the time from the run's last snapshot that equals `target` to the `current` one."""

    def __init__(
        self, recording: Recording, settings: Settings, target: bytes, current: bytes
    ) -> None:
        self._recording = recording
        self._settings = settings
        self._target = target
        self._first_records = self._find_first_records()

        snapshots = sorted(self._all_snapshots(), key=attrgetter("time"))
        matches = [index for index, snapshot in enumerate(snapshots) if snapshot.digest == target]
        first = max(matches, default=0)
        self._snapshots = [*snapshots[first:], _TimedSnapshot(math.inf, current)]

        self._writes: dict[str, list[_NotedWrite]] = defaultdict(list)
        for path, time, was_changed in sorted(recording.noted(TOPIC)):
            self._writes[path].append(_NotedWrite(time, was_changed))
        self._has_write_notes = "" in self._writes
        self._untimed_paths = self._paths_written_at_any_time()

        of_steps = [self._interval(step) for step in recording.every_step if self._may_write(step)]
        self._working_times = _Intervals([*of_steps, *self._unobserved_intervals()])

    def divide(
        self, changed_paths: Callable[[bytes, bytes], set[str]]
    ) -> tuple[set[str], set[str]]:
        """Returns the paths that the run changed, and the paths that others changed.

        A path may be in both sets. `changed_paths` compares two snapshots.
        """
        by_run: set[str] = set()
        by_others: set[str] = set()
        for before, after in pairwise(self._snapshots):
            changed = changed_paths(before.digest, after.digest)
            if after.is_restored:
                # A restore is the run's own work, and settles each path that is now as the target.
                still_different = changed_paths(self._target, after.digest)
                by_run = (by_run | changed) & still_different
                by_others = (by_others & still_different) - changed
                continue
            for path in changed:
                is_by_run, is_by_others = self._judge(path, before.time, after.time)
                if is_by_run:
                    by_run.add(path)
                if is_by_others:
                    by_others.add(path)
        return by_run, by_others

    def has_removed(self, path: str, exists_in: Callable[[bytes], bool]) -> bool:
        """Whether it was the run that removed a path which is gone."""
        for before, after in pairwise(self._snapshots):
            if before.digest != after.digest and not exists_in(after.digest):
                is_by_run, _ = self._judge(path, before.time, after.time)
                return is_by_run
        return False

    def during_workspace_effects(self, at: int) -> Callable[[int], bool]:
        """Returns a test of whether a file's time falls within an effect from step `at` on.

        Only the effects that are undone by restoring the workspace count.
        """
        steps = [step for step in self._recording.records if step.number >= at]
        effects = [step for step in steps if self._is_workspace_effect(step)]
        intervals = _Intervals([self._interval(step) for step in effects])
        return lambda time: intervals.overlap(time, time + _CLOCK_TICK)

    def _judge(self, path: str, start: float, end: float) -> tuple[bool, bool]:
        """Whether the run changed the path in this interval, and whether someone else did."""
        names = [path, *map(str, PurePosixPath(path).parents)]
        if self._working_times.overlap(start, end) or not self._untimed_paths.isdisjoint(names):
            return True, False
        writes = [write for name in names for write in self._writes_between(name, start, end)]
        if not writes:
            return False, True
        return True, any(write.was_changed_by_others for write in writes)

    def _writes_between(self, path: str, start: float, end: float) -> list[_NotedWrite]:
        writes = self._writes.get(path, [])
        first = bisect_left(writes, start, key=attrgetter("time"))
        return writes[first : bisect_right(writes, end, key=attrgetter("time"))]

    def _paths_written_at_any_time(self) -> set[str]:
        """Databases and files that stay open, whose writes are not seen one by one."""
        recording = self._recording
        assert recording.workspace
        root = recording.workspace.root.decode(errors="surrogateescape") + "/"
        endings = ("", *DATABASE_SIDE_FILES)
        paths = {path + ending for path in recording.files("opened") for ending in endings}
        for access in accesses_of(recording):
            if access.verb == "kept":
                paths.add(access.path.removeprefix(root))
        if not self._has_write_notes:
            paths |= recording.files("wrote")
        return paths

    def _find_first_records(self) -> dict[int, StepRecord]:
        """For each step, its first record after any wait for approval."""
        first: dict[int, StepRecord] = {}
        for entry in self._recording.entries:
            if isinstance(entry, StepRecord) and entry.status != "waiting":
                first.setdefault(entry.number, entry)
        return first

    def _all_snapshots(self) -> Iterator[_TimedSnapshot]:
        for entry in self._recording.timeline.snapshots:
            if entry.purpose != "found":
                yield _TimedSnapshot(entry.time, entry.digest, entry.purpose == "restored")
        for step in self._recording.every_step:
            if not step.files:
                continue
            yield _TimedSnapshot(self._start(step), step.files[0])
            has_second_snapshot = step.kind == "agent" or step.kind not in _KINDS_THAT_ONLY_WAIT
            if step.ended and has_second_snapshot:
                yield _TimedSnapshot(step.ended, step.files[1])

    def _unobserved_intervals(self) -> Iterator[tuple[float, float]]:
        """An agent behind the proxy, or a process outside any step, may write at any time."""
        recording = self._recording
        has_unseen_process = any(gap.kind == "process" for gap in recording.gaps)
        if not (recording.launch.is_proxied or has_unseen_process):
            return
        boundaries = [
            (entry.time, entry.purpose)
            for entry in recording.timeline.snapshots
            if entry.purpose in _STARTS_AND_ENDS
        ]
        for (start, purpose), (end, _) in pairwise([*boundaries, (math.inf, "end")]):
            if purpose != "end":
                yield start, end

    def _may_write(self, step: StepRecord) -> bool:
        """Whether the step can have changed files in ways that the notes of writes do not show."""
        if step.status in ("waiting", "denied") or step.is_replaced:
            return False
        if step.kind in _KINDS_THAT_ONLY_WAIT:
            return self._is_workspace_effect(step)
        if not self._has_write_notes or "approved_by" in step.facts:
            return True
        return step.effect or step.kind == "process"

    def _is_workspace_effect(self, step: StepRecord) -> bool:
        return WORKSPACE in (self._settings.tool(program_of(step)).effect, step.facts.get("undo"))

    def _interval(self, step: StepRecord) -> tuple[float, float]:
        start, end = self._start(step), self._end(step)
        if end is not None:
            return start, end
        # A step that was interrupted, or left running, may have worked until the next snapshot.
        later = [entry.time for entry in self._recording.timeline.snapshots if entry.time > start]
        return start, min(later, default=math.inf)

    def _start(self, step: StepRecord) -> int:
        # A step that was approved began its work, and took its snapshot, only after its wait.
        if "approved_by" in step.facts and step.ended and step.files:
            return step.ended - 1
        return self._first_records.get(step.number, step).started

    def _end(self, step: StepRecord) -> int | None:
        """A process that a step only started keeps working until a later step has waited for it."""
        recording = self._recording
        process = recording.tree_or_none(step.output) if step.kind == "process" else None
        if not (isinstance(process, dict) and "pipes" in process):
            return step.ended
        waits = (f"{step.name}.wait", f"{step.name}.communicate")
        for number in range(step.number + 1, max(recording.timeline.steps) + 1):
            other = recording.step(number)
            if other and other.name in waits and other.status == "ok":
                arguments = recording.tree_or_none(other.input)
                if isinstance(arguments, dict) and arguments.get("pid") == process.get("pid"):
                    return other.ended
        return None
