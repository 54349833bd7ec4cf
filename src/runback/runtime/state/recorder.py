"""A session's way to its journal. One that only replays has a scribe that writes nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from runback.core.codec import encode
from runback.core.errors import Error
from runback.core.log.capture_levels import Capture
from runback.core.log.entries import Entry, Note, StepRecord
from runback.core.values.hashing import Value
from runback.runtime.base.clock import now
from runback.runtime.base.concurrency import SYNC, Concurrency, is_on_loop, run_sync
from runback.runtime.base.workers import workers
from runback.runtime.state.task import outside

if TYPE_CHECKING:
    from runback.runtime.state.run import Session
    from runback.store.leases import Lease
    from runback.store.writer import Writer

_BETWEEN_ASKING = 5000
"""Microseconds. Quick reads do not each ask the store whether to pause. Every effect does."""


class Scribe:
    """What is written is only staged, until it is saved or committed. If the store fails, the run
    stops: an agent whose steps cannot be written may not go on."""

    def __init__(
        self, session: Session, writer: Writer | None, lease: Lease | None, *, is_tentative: bool
    ) -> None:
        """A tentative one is a resume's, which writes nothing if it has to stop before it has."""
        self.writer, self.lease = writer, lease
        self.is_asked_to_pause = False
        self._session, self._is_tentative = session, is_tentative
        self._capture = Capture(session.settings) if session.settings.limits_capture else None
        self._notes: dict[str, list[Any]] = {}
        self._asked = 0

    def keeps_in_full(self, step: StepRecord) -> bool:
        return not self._capture or self._capture.level(step) == "full"

    def write(self, entry: Entry, values: Iterable[Value | None] = ()) -> None:
        if writer := self.writer:
            if self._capture and isinstance(entry, StepRecord):
                entry = self._capture.limited(entry)
            writer.add(entry, values)
            while voided := self._session.mode.voided:
                writer.add(replace(voided.pop(), is_void=True))

    def write_last(self, entry: Entry, values: Iterable[Value | None]) -> None:
        self._staged()
        self.write(entry, values)

    def note(self, topic: str, item: object) -> None:
        if self.writer:
            self._notes.setdefault(topic, []).append(item)

    def spool(self, step: int, part: int, data: bytes) -> None:
        if self.writer:
            self.writer.spool(step, part, self._session.redactor.redact_data(data, "output"))

    async def save(self, io: Concurrency) -> None:
        """Returns once everything that was written is on disk."""
        if writer := self._staged():
            work = partial(self._commit_and_ask, writer) if io.has_loop else writer.commit
            await self._using_store(work, io)

    def commit(self) -> None:
        run_sync(self.save(SYNC))

    def commit_soon(self) -> None:
        """Does not hold up an event loop, while there is a `save` to come, which waits for it and
        tries again what has failed."""
        if self._session.is_closed or not is_on_loop():
            self.commit()
        elif writer := self._staged():
            workers.start(writer.commit)

    def commit_alone(self, entry: Entry) -> None:
        """Makes this one entry durable, ahead of any that are staged."""
        if self.writer:
            with self._session.lock:
                run_sync(self._using_store(partial(self.writer.commit_alone, entry), SYNC))

    async def save_and_let_go(self, io: Concurrency) -> None:
        """A closing gives the lease up, but not every session gets to write one."""
        try:
            await self.save(io)
        finally:
            if self.lease and (self._is_tentative or self._session.mode.diagnostics.failure):
                await self._using_store(self.lease.release, io)
            elif self.lease:
                self.lease.forget()

    async def ask(self, io: Concurrency) -> None:
        """Finds out whether to pause, and whether the run is still ours."""
        await self._using_store(self._ask, io)

    def ask_now_and_then(self) -> None:
        """For a read. On an event loop, it goes by what the latest `save` found."""
        if self._is_time_to_ask and not is_on_loop():
            run_sync(self.ask(SYNC))

    @property
    def _is_time_to_ask(self) -> bool:
        return now() - self._asked > _BETWEEN_ASKING

    def _ask(self) -> None:
        self._asked = now()
        if self.lease and not (self._session.is_to_pause or self._session.is_closed):
            self.is_asked_to_pause = self.lease.is_asked_to_pause()

    def _commit_and_ask(self, writer: Writer) -> None:
        writer.commit()
        if self._is_time_to_ask:
            self._ask()

    async def _using_store(self, work: Callable[[], object], io: Concurrency) -> None:
        try:
            with outside():
                await io.in_thread(work) if io.is_async else work()
        except Error as error:
            self._session.fail(error)

    def _staged(self) -> Writer | None:
        """The writer, with the notes added, if it is to commit."""
        session = self._session
        with session.lock:
            diagnostics, writer = session.mode.diagnostics, self.writer
            if self._is_tentative and (diagnostics.mismatch or diagnostics.stopped):
                writer = writer if diagnostics.is_held else None
            if writer:
                self._is_tentative = False
                while self._notes:
                    topic, items = self._notes.popitem()
                    is_ours, data = topic in ("readings", "fatal"), encode(items)
                    value = Value.of(data) if is_ours else session.redactor.redact_value(data)
                    writer.add(Note(topic, value.ref), [value])
            return writer
