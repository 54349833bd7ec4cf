"""Which steps ran at the same time, and so may have made each other's changes to the workspace."""

from __future__ import annotations

from collections.abc import Iterable

from runback.core.log.entries import StepRecord


class Overlaps:
    def __init__(self, steps: Iterable[StepRecord]) -> None:
        self.running_beside: dict[int, list[StepRecord]] = {}
        """For each step, the steps that were running when it began, except its ancestors."""
        self.snapshot_after: dict[int, bytes] = {}
        """For each step after which no step was running: the snapshot at the next step's start."""
        running: list[StepRecord] = []
        around: dict[int, set[int]] = {}
        for step in sorted(steps, key=lambda step: step.started):
            around[step.number] = {step.parent, *around.get(step.parent, ())}
            if not step.files or step.kind == "agent":
                continue
            ended = [other for other in running if other.ended and other.ended < step.started]
            running = [other for other in running if not other.ended or other.ended > step.started]
            beside = [other for other in running if other.number not in around[step.number]]
            if beside:
                self.running_beside[step.number] = beside
            elif ended:
                last = max(ended, key=lambda other: other.ended or 0)
                self.snapshot_after[last.number] = step.files[0]
            if step.ended:
                running.append(step)
