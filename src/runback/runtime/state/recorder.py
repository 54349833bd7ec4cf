"""A run's way to its journal.

What is written is only staged in memory, until it is committed. If the store fails, the run stops,
because an agent whose steps cannot be written must not continue. A replay has a recorder too, which
writes nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from logging import DEBUG
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from runback.core.codec import encode
from runback.core.errors import Error
from runback.core.log.capture_levels import Capture
from runback.core.log.diagnostics import Gap
from runback.core.log.entries import Entry, Note, StepRecord
from runback.core.log.recording import Recording
from runback.core.redaction import Redactor
from runback.core.replay.modes.base import Mode
from runback.core.settings import Settings
from runback.core.values.hashing import Value
from runback.runtime.base import log
from runback.runtime.base.clock import now
from runback.runtime.base.concurrency import Concurrency, is_on_loop
from runback.runtime.base.context import CURRENT_TASK, unrecorded
from runback.runtime.base.workers import workers
from runback.runtime.state.control import RunControl
from runback.store import Store
from runback.store.database import Statement
from runback.store.leases import Lease
from runback.store.reader import load
from runback.store.writer import Writer

_PAUSE_POLL_INTERVAL = 5000
"""Microseconds. Quick reads do not each ask the store whether to pause. Every effect does."""
_MAX_GAPS_OF_A_KIND = 50
_UNREDACTED_TOPICS = ("readings", "fatal")


class Destination(NamedTuple):
    """Where a run is written. The default is nowhere."""

    writer: Writer | None = None
    lease: Lease | None = None
    is_tentative: bool = False
    """True for a resume, which writes nothing until its first live step. If the resume diverges
    before then, the journal is unchanged."""


class Recorder:
    def __init__(
        self,
        destination: Destination,
        mode: Mode,
        control: RunControl,
        redactor: Redactor,
        settings: Settings,
    ) -> None:
        self.writer, self.lease, self._is_tentative = destination
        self.is_asked_to_pause = False
        self._mode = mode
        self._control = control
        self._redactor = redactor
        self._capture = Capture(settings) if settings.limits_capture else None
        self._notes: dict[str, list[Any]] = {}
        self._last_poll = 0

    @property
    def is_writing(self) -> bool:
        return self.writer is not None

    @property
    def store(self) -> Store:
        assert self.lease
        return self.lease.store

    def reread(self) -> Recording:
        """Returns the run as it now stands in the store."""
        assert self.lease
        with self._control.lock, unrecorded():
            self.commit()
            return load(self.lease.store, self.lease.run)

    def keeps_in_full(self, record: StepRecord) -> bool:
        return not self._capture or self._capture.level(record) == "full"

    def write(self, entry: Entry, values: Iterable[Value | None] = ()) -> None:
        """Stages an entry and the values that it refers to. The run's lock is held."""
        writer = self.writer
        if writer is None:
            return
        if self._capture and isinstance(entry, StepRecord):
            entry = self._capture.limited(entry)
        writer.add(entry, values)
        while voided := self._mode.voided:
            writer.add(replace(voided.pop(), is_void=True))

    def write_last(self, entry: Entry, values: Iterable[Value | None]) -> None:
        """Stages an entry that has to come after all notes."""
        self._prepare_commit()
        self.write(entry, values)

    def write_chunk(self, step: int, index: int, data: bytes) -> None:
        """Stages one chunk of an open stream. The step's result replaces its chunks later."""
        if self.writer:
            self.writer.spool(step, index, self._redactor.redact_data(data, "output"))

    def write_beside(self, statements: Sequence[Statement]) -> None:
        """Writes rows that are not part of the journal. A resume holds them back like the rest."""
        if self.writer:
            self.writer.add_beside(statements)
            if not self._is_tentative:
                self.commit_soon()

    def note(self, topic: str, item: object) -> None:
        """Stages something that is no step. It reaches the disk before the next effect starts."""
        if self.writer:
            with self._control.lock:
                self._notes.setdefault(topic, []).append(item)

    def note_gap(self, gap: Gap) -> None:
        """Notes something that could not be recorded. The run continues."""
        with self._control.lock:
            noted = self._mode.diagnostics.uncaptured
            of_its_kind = [other for other in noted if other.kind == gap.kind]
            if gap not in of_its_kind and len(of_its_kind) < _MAX_GAPS_OF_A_KIND:
                noted.append(gap)
                self.note("gaps", msgspec.to_builtins(gap))

    def commit(self) -> None:
        """Returns once everything that was staged is on disk."""
        if writer := self._prepare_commit():
            self._use_store(writer.commit)

    async def commit_async(self, io: Concurrency) -> None:
        """Like `commit`, but lets an event loop continue meanwhile."""
        if not io.has_loop:
            self.commit()
        elif writer := self._prepare_commit():
            await self._use_store_async(partial(self._commit_and_poll, writer), io)

    def commit_soon(self) -> None:
        """Starts a commit without holding up an event loop.

        A later commit waits for this one, and tries again whatever this one failed to write.
        """
        if self._control.is_closed or not is_on_loop():
            self.commit()
        elif writer := self._prepare_commit():
            workers.start(writer.commit)

    def commit_alone(self, entry: Entry) -> None:
        """Makes one entry durable, ahead of any that are staged."""
        if self.writer:
            with self._control.lock:
                self._use_store(partial(self.writer.commit_alone, entry))

    async def commit_and_release(self, io: Concurrency) -> None:
        """The last commit. The entry that ends a run frees its lease, but not every run has one."""
        try:
            await self.commit_async(io)
        finally:
            if self.lease and (self._is_tentative or self._mode.diagnostics.failure):
                await self._use_store_async(self.lease.release, io)
            elif self.lease:
                self.lease.forget()

    def poll(self) -> None:
        """Asks the store whether to pause, and whether this process still owns the run."""
        self._use_store(self._poll)

    async def poll_async(self, io: Concurrency) -> None:
        await self._use_store_async(self._poll, io)

    def poll_now_and_then(self) -> None:
        """For a read. On an event loop, the read goes by what the latest commit found out."""
        if now() - self._last_poll > _PAUSE_POLL_INTERVAL and not is_on_loop():
            self.poll()

    def _poll(self) -> None:
        self._last_poll = self._control.latest
        is_pausing = self.is_asked_to_pause or self._mode.diagnostics.is_paused
        if self.lease and not is_pausing and not self._control.is_closed:
            self.is_asked_to_pause = self.lease.is_asked_to_pause()

    def _commit_and_poll(self, writer: Writer) -> None:
        writer.commit()
        if now() - self._last_poll > _PAUSE_POLL_INTERVAL:
            self._poll()

    def _use_store(self, work: Callable[[], object]) -> None:
        # The store's own files and connections are no part of the run.
        token = CURRENT_TASK.set(None)
        try:
            work()
        except Error as error:
            self._control.fail(error)
        finally:
            CURRENT_TASK.reset(token)

    async def _use_store_async(self, work: Callable[[], object], io: Concurrency) -> None:
        try:
            with unrecorded():
                await io.in_thread(work)
        except Error as error:
            self._control.fail(error)

    def _prepare_commit(self) -> Writer | None:
        """Stages the notes, and returns the writer if there is to be a commit."""
        with self._control.lock:
            writer, diagnostics = self.writer, self._mode.diagnostics
            if writer is None:
                return None
            has_stopped = diagnostics.mismatch or diagnostics.stopped
            if self._is_tentative and has_stopped and not diagnostics.is_held:
                return None
            self._is_tentative = False
            while self._notes:
                topic, items = self._notes.popitem()
                if topic in _UNREDACTED_TOPICS:
                    value = Value.of(encode(items))
                else:
                    value = self._redactor.redact_value(encode(items))
                writer.add(Note(topic, value.ref), [value])
        if log.logger.isEnabledFor(DEBUG):
            log.debug("commit, with step %d as the latest", self._mode.latest)
        return writer
