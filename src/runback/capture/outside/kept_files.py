"""Notes which files stay open for writing from one step to the next, and who opened them.

`core/replay/unfinished.py` tells from these notes whether a resume can continue to write them.
"""

from __future__ import annotations

import os
from dataclasses import dataclass

from runback.capture.outside.open_files import OpenFile
from runback.capture.outside.tracker import AccessTracker
from runback.core.replay.unfinished import IN_A_STEP
from runback.runtime.state.step import StepState
from runback.runtime.state.task import TaskContext


@dataclass
class _KeptFile:
    file: OpenFile
    opener: StepState | None
    note: int | None = None

    def is_open(self) -> bool:
        try:
            return os.fstat(self.file.descriptor).st_ino == self.file.inode
        except OSError:
            return False


class KeptFiles:
    def __init__(self, tracker: AccessTracker) -> None:
        self._tracker = tracker
        self._files: dict[str, _KeptFile] = {}

    def add(self, task: TaskContext, path: str, file: OpenFile, opener: StepState | None) -> None:
        if earlier := self._files.get(path):
            self._note_closed(task, path, earlier, is_in_a_step=opener is not None)
        self._files[path] = _KeptFile(file, opener)

    def look(self, task: TaskContext, ending: StepState | None) -> bool:
        """Checks the files before a step, or as one is `ending`. Returns whether it noted a
        file."""
        has_noted = False
        for path, kept in self._files.copy().items():
            opener = kept.opener
            if not kept.is_open():
                self._files.pop(path, None)
                self._note_closed(task, path, kept, is_in_a_step=ending is not None)
            elif kept.note is None and (opener is None or opener is ending or opener.is_over):
                key = "append" if kept.file.is_appending else "write"
                number = opener.number if opener else 0
                kept.note = self._tracker.note(task, "kept", path, key=key, size=number)
                has_noted = True
        return has_noted

    def _note_closed(
        self, task: TaskContext, path: str, kept: _KeptFile, *, is_in_a_step: bool
    ) -> None:
        if kept.note is not None:
            key = IN_A_STEP if is_in_a_step else ""
            self._tracker.note(task, "closed", path, key=key, value=kept.note)
