"""Writes a step's intent and its receipt, and has the step wait until they are on disk.

An event loop goes on meanwhile, so other tasks can do what they could not have done unrecorded.
Two things keep that from showing: bodies start in the order in which they were called, and a
receipt is written again if its answer is not handed over when and as it states.
"""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from runback.core.codec import Encoded, encode, encode_checked, parse
from runback.core.errors import Stop
from runback.core.log.entries import StepRecord
from runback.core.replay.modes.base import Action
from runback.core.replay.sandbox import CONTAINED
from runback.core.values.hashing import Value
from runback.core.values.rope import Rope
from runback.runtime.base import patching
from runback.runtime.base.clock import now
from runback.runtime.base.concurrency import Concurrency, Outcome

if TYPE_CHECKING:
    from runback.runtime.pipeline.begin import Crossing

_QUICK = 5000
"""Microseconds. A read that was this quick last time is not announced before it runs: the extra
commit would double its cost, and should the process die, nothing is lost by not knowing of it."""

_WRITE_NO_FILES = ("model", "http", "checkpoint", "claim")


class Clerk:
    """Its plain methods are called with the session's lock held, except `record` and `leave`."""

    def __init__(self, step: Crossing) -> None:
        self._step, self._session, self._scribe = step, step.session, step.session.scribe
        self._held_back: tuple[Value | None, ...] | None = None
        """The values of an effect's intent, until the store has said that the run may go on."""
        self._is_unsaved = False
        self._set_off = 0
        self._shared: tuple[Any, Encoded] | None = None
        """An answer that other tasks may be able to edit, and what was written of it."""

    def hold_back(self, values: tuple[Value | None, ...]) -> None:
        self._held_back = values
        self._set_running()

    def catch_up(self) -> None:
        if self._held_back is not None:
            values, self._held_back = self._held_back, None
            self.put_down(values)

    def put_down(self, values: tuple[Value | None, ...] = ()) -> None:
        """Writes the intent."""
        step, session = self._step, self._session
        is_live = not step.is_answered and step.action not in (Action.ENTER, Action.DENY)
        if session.files and not step.request.is_part:
            before = step.record.files[0] if step.record.files else None
            found = session.files.go_on() if is_live else before or session.files.look()
            step.record = replace(step.record, files=(before or found, found))
        for around in step.parent.lineage() if step.parent and not step.request.is_part else ():
            while around.readings:
                session.note("readings", around.readings.pop(0))
        self._scribe.write(step.record, values)
        if step.action is Action.WITHHOLD:
            self.end(status="withheld")
            self.leave()
            session.stop()
        if is_live:
            if step.is_at_a_gate:
                self._scribe.commit()
            elif step.is_effect or "ruling" in step.noted:
                self._is_unsaved = True
            elif step.call.name not in session.quick:
                self._scribe.commit_soon()
            if step.action is not Action.HOLD:
                self._set_running()

    async def before_body(self, io: Concurrency) -> None:
        """Afterwards the step's action may be to pause."""
        # A replay enters a sub-agent at once. It is the steps inside that keep their order.
        is_agent = self._step.call.kind == "agent"
        has_to_save = self._is_unsaved or self._held_back is not None
        if io.has_loop and (has_to_save or not is_agent):
            async with self._session.settling.queue("in"):
                await self._save_intent(io)
        elif has_to_save:
            await self._save_intent(io)
        self._set_off = now()

    async def _save_intent(self, io: Concurrency) -> None:
        if self._held_back is not None:
            await self._scribe.ask(io)
            with self._session.lock:
                if self._held_back is not None and self._session.is_to_pause:
                    self._step.action, self._held_back = Action.PAUSE, None
                    return self._set_idle()
                self.catch_up()
        if self._is_unsaved:
            self._is_unsaved = False
            await self._scribe.save(io)
        return None

    async def spool(self, index: int, part: Any, io: Concurrency) -> None:
        step = self._step
        if step.is_new and self._scribe.keeps_in_full(step.record):
            data = encode(step.call.spooled(part)).data
            with self._session.lock:
                self._scribe.spool(step.number, index, data)
            await self._scribe.save(io)

    def record(self, status: str, answer: Outcome, ending: str | None, at: int | None) -> None:
        """Writes the receipt of a step whose body ran."""
        step, session = self._step, self._session
        if step.is_over or step.is_at_a_gate:
            step.is_over = True
            return
        for hook in patching.after_body:
            hook(step)
        output, error = answer
        parts: dict[str, Encoded] = {}
        if output is not None or status == "ok":
            parts["output"] = encode_checked(step.call.store(output))
            if step.call.may_edit_input and not isinstance(output, str | bytes | int | None):
                self._shared = output, parts["output"]
        if error is not None:
            parts["error"] = encode_checked(error)
            session.errors.append((step.number, error))
        if step.edits:
            step.edits.finish(output)
        facts = step.facts(output)
        if step.edits and (edited := step.edits.values):
            parts["edits"] = encode_checked(edited)
        if step.edits and step.edits.before:
            facts = {**facts, "edited_from": step.edits.before}
        if step.printed:
            parts["printed"] = encode("".join(step.printed))
        with session.lock:
            self.catch_up()
            values = {
                n: session.admit(Rope([p.data]), p.unserializable, n) for n, p in parts.items()
            }
            if session.turns and step.recorded and not step.is_served and status in ("ok", "error"):
                got = {n: parse(v.data) for n, v in values.items() if n in ("output", "error")}
                session.turns.mode.check(step.recorded, got)
            refs = {name: value.ref for name, value in values.items()}
            facts = {**facts, "ending": ending} if ending else facts
            self.end(*values.values(), at=at, status=status, facts=facts, **refs)

    def end(self, *values: Value, status: str, at: int | None = None, **fields: Any) -> None:
        step, session = self._step, self._session
        if step.is_over:
            return
        step.is_over = True
        record, ended = step.record, at or session.tick()
        if status != "ok":
            session.failures[step.attempt] = step.number, step.key
        is_quick = ended - max(self._set_off, record.started) < _QUICK
        (session.quick.add if is_quick else session.quick.discard)(record.name)
        session.schedule.ended(record.name, elapsed := ended - record.started)
        if session.turns and step.recorded:
            session.turns.release(step.recorded, step.outer.task)
        if step.is_new:
            if session.files and record.files and record.kind not in _WRITE_NO_FILES:
                # The outcome matters more than the snapshot, whose failure stops the next step.
                with suppress(Stop):
                    fields["files"] = record.files[0], session.files.look()
            step.record = replace(
                record, status=status, elapsed=elapsed, has_waited=step.has_waited, **fields
            )
            self._scribe.write(step.record, values)
            # A served answer is on disk already, in the run that it comes from.
            self._is_unsaved = step.action is not Action.SERVE

    async def before_handing_over(self, io: Concurrency) -> None:
        try:
            if self._is_unsaved:
                await (self._save_in_turn(io) if io.has_loop else self._scribe.save(io))
                self._is_unsaved = False
        finally:
            self._shared = None
            self._set_idle()

    async def _save_in_turn(self, io: Concurrency) -> None:
        step, session = self._step, self._session
        try:
            async with session.settling.queue("out"):
                await self._scribe.save(io)
                if session.tasks:
                    await session.settling.wait()
        except Stop:
            raise
        except BaseException as cause:
            status, ending = step.cut_short_by(cause)
            facts = {**step.record.facts, "ending": ending} if ending else step.record.facts
            session.failures[step.attempt] = step.number, step.key
            self._revise(replace(step.record, status=status, facts=facts))
            with suppress(Stop):
                self.leave()
            raise
        if value := self._edited_answer():
            self._revise(replace(step.record, output=value.ref), value)
            # The loop is held, or the answer could be edited yet again.
            self._scribe.commit()
        elif step.record.ended != session.latest:
            self._revise(step.record)

    def _edited_answer(self) -> Value | None:
        if self._shared:
            output, written = self._shared
            if (edited := encode_checked(self._step.call.store(output))).data != written.data:
                with self._session.lock:
                    return self._session.admit(Rope([edited.data]), edited.unserializable, "output")
        return None

    def _revise(self, record: StepRecord, *values: Value) -> None:
        session = self._session
        with session.lock:
            if not session.is_closed:
                elapsed = session.tick() - record.started
                self._scribe.write(replace(record, elapsed=elapsed), values)

    def leave(self) -> None:
        """For a step that is over, and hands the agent nothing that it could act on."""
        self._step.is_over = True
        try:
            if self._is_unsaved:
                self._is_unsaved = False
                self._scribe.commit_soon()
        finally:
            self._set_idle()

    def _set_running(self) -> None:
        self._session.running.add(self._step)
        if self._step.is_effect and CONTAINED not in self._step.noted:
            self._session.acting.add(self._step.number)

    def _set_idle(self) -> None:
        self._session.running.discard(self._step)
        self._session.acting.discard(self._step.number)
