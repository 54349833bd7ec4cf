"""What finished steps left unfinished when the run stopped.

Replaying a step assumes that what it did is still in place. That is not true of rows in a
transaction that was never committed, or of a file that the dead process still held open.
"""

from __future__ import annotations

from collections.abc import Iterator

from runback.core.log import found_tools
from runback.core.log.accesses import Access, accesses_of
from runback.core.log.entries import StepRecord
from runback.core.log.found_tools import reaches_out
from runback.core.log.recording import Recording
from runback.core.log.timeline import ancestors
from runback.core.replay.resume_plan import open_steps

PARTLY = "partly"
"""The key of an `uncommitted` note whose step also made other writes to that database."""
IN_A_STEP = "in a step"
"""The key of a `closed` note whose file was closed by a step."""


class Unfinished:
    def __init__(self, recording: Recording, fatal: frozenset[int]) -> None:
        """`fatal` holds the steps whose errors ended the run."""
        self._recording = recording
        self._accesses = accesses_of(recording)
        self._open = open_steps(recording) if self._accesses else set()
        self._finished = {s.number: s for s in recording.records if s.number not in self._open}
        self._retried = {s.number for s in recording.records if s.number in fatal and not s.effect}

        settled = {id for access in self._of("committed") for id in access.value}
        for rollback in self._of("rolled back"):
            if rollback.size in self._finished and rollback.size not in fatal:
                settled.update(rollback.value)
        unsettled = [note for note in self._of("uncommitted") if note.id not in settled]
        self.lost_writes = [note for note in unsettled if note.size in self._finished]
        """One note for each finished step and database whose rows were not seen to be committed."""
        self.stale = [note.id for note in unsettled if note.size in self._open]
        """The ids of such notes for interrupted steps, which are going to run again."""
        self.left_open = {id: note for note in self._of("left open") for id in note.value}
        """For the writes whose transaction outlived the run, the database's state at that time."""

    def _of(self, verb: str) -> list[Access]:
        return [access for access in self._accesses if access.verb == verb]

    def name_of(self, number: int) -> str:
        return f"step {number} ({self._finished[number].name})"

    def is_retried(self, write: Access) -> bool:
        return write.size in self._retried

    def can_redo(self, write: Access) -> bool:
        """Whether running the step's function again makes exactly the writes that were lost."""
        step = self._finished[write.size]
        if write.key == PARTLY or not found_tools.has_finished(step):
            return False
        return not reaches_out(step) and "native" not in step.facts and self._is_reached(step)

    def _is_reached(self, step: StepRecord) -> bool:
        """Whether a resume reaches this step, instead of replaying a step around it."""
        for around in ancestors(self._recording.timeline.steps, step):
            is_sub_agent = around.kind == "agent" and not around.effect
            if not (is_sub_agent or around.number in self._open or found_tools.must_rerun(around)):
                return False
        return True

    def _runs_again(self, number: int) -> bool:
        step = self._finished[number]
        is_redone = any(w.size == number and self.can_redo(w) for w in self.lost_writes)
        return is_redone or (found_tools.must_rerun(step) and self._is_reached(step))

    def files_opened_again(self) -> Iterator[Access]:
        """Yields the files that the resumed agent will open again and keep open across steps."""
        closings = {note.value: note for note in self._of("closed")}
        for file in self._of("kept"):
            closing = closings.get(file.id)
            if closing is None or closing.key == IN_A_STEP:
                opener = file.size
                if opener == 0 or (opener in self._finished and self._runs_again(opener)):
                    yield file

    def files_without_a_handle(self) -> Iterator[Access]:
        """Yields the files that were still open, and were opened by a step that is replayed."""
        closed = {note.value for note in self._of("closed")}
        for file in self._of("kept"):
            is_replayed = file.size in self._finished and not self._runs_again(file.size)
            if is_replayed and file.id not in closed:
                yield file
