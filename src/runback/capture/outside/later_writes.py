"""Notices when a step of a fork reads what the recorded run wrote later.

Without a workspace, a fork starts from the current files. They hold everything that the recorded
run wrote, including its writes from the fork's position on, which the fork has not made. A step
that reads those can make a correct change look wrong, so the read is reported as a gap.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from runback.capture.outside import sql, tables
from runback.capture.outside.tables import WHOLE_FILE
from runback.core.log.diagnostics import Gap
from runback.core.replay.modes.fork import ForkMode
from runback.runtime.base.context import unrecorded
from runback.runtime.state.step import StepState

_READS_ROWS = re.compile(r"\b(?:select|returning)\b")
_EMPTIES_TABLE = re.compile(r"(?:drop table(?: if exists)?|delete from) \W?(\w+)\W?")
_STEPS_NAMED = 6


class LaterWrites:
    """The recorded writes that one fork's files hold, although the fork has not made them."""

    def __init__(self, mode: ForkMode, writes: Iterable[tuple[int, str, str]]) -> None:
        """Each of `writes` has a recorded step's number, a path and a table."""
        self._mode = mode
        self._writers: dict[str, dict[str, set[int]]] = {}
        """For each path and table, the recorded steps that wrote to it."""
        for number, path, table in writes:
            self._writers.setdefault(path, {}).setdefault(table, set()).add(number)
        for numbers in self._all_writers():
            # A write is also noted for each step around the one that made it.
            steps = [mode.recording.step(number) for number in numbers]
            numbers.difference_update([step.parent for step in steps if step])

    def _all_writers(self) -> list[set[int]]:
        return [numbers for each in list(self._writers.values()) for numbers in each.values()]

    def note_replayed(self, steps: Iterable[int]) -> None:
        """The writes of a replayed step belong in the fork."""
        replayed = set(steps)
        for numbers in self._all_writers():
            numbers -= replayed

    def note_replaced(self, path: str) -> None:
        """Forgets a file or a folder whose content the fork has thrown away."""
        for each in list(self._writers):
            if each == path or each.startswith(path + os.sep):
                self._writers.pop(each, None)

    def note_statement(self, step: StepState | None, path: str, script: str) -> None:
        by_table = self._writers.get(path)
        if not by_table:
            return
        for statement in sql.words_of(script).split(";"):
            if emptied := _EMPTIES_TABLE.fullmatch(statement.strip()):
                by_table.get(emptied[1], set()).clear()
            elif step and _READS_ROWS.search(statement):
                read = [t for t in by_table if t == WHOLE_FILE or tables.is_mentioned(t, statement)]
                self._report(step, path, read)

    def note_read(self, step: StepState, path: str) -> None:
        """Follows a step that opens this file for reading, or lists this folder."""
        for each, by_table in list(self._writers.items()):
            if path in (each, os.path.dirname(each)):
                self._report(step, each, list(by_table))

    def _report(self, step: StepState, path: str, read: list[str]) -> None:
        diagnostics = self._mode.diagnostics
        position = self._mode.change.at
        if step.number < position or diagnostics.mismatch or diagnostics.stopped:
            return
        by_table = self._writers.get(path, {})
        writers = {number for table in read for number in by_table.get(table, ())}
        numbers = sorted(number for number in writers if number >= position)
        with unrecorded():
            if not (numbers and os.path.lexists(path)):
                return
        # One gap for each file is enough to say that the fork cannot be trusted.
        self._writers.pop(path, None)
        named = ", ".join(map(str, numbers[:_STEPS_NAMED]))
        if len(numbers) > _STEPS_NAMED:
            named += f" and {len(numbers) - _STEPS_NAMED:,} more"
        noun = "step" if len(numbers) == 1 else "steps"
        reason = (
            f"{step.call.name} read {path} as it is now, but the recorded run wrote to it at or "
            f"after the fork's position ({noun} {named}). So the fork may have seen data from its "
            "own future. To fork from the files as they were, record again: "
            "runback record --workspace . -- COMMAND"
        )
        diagnostics.gaps.append(Gap(step.number, None, reason, "file"))
