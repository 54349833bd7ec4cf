"""One step, from the decision about it to its receipt."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NoReturn

from msgspec.structs import replace

from runback.core.codec import ArgumentEncoder, Arguments, encode, parse
from runback.core.errors import Denied, Stop
from runback.core.log.diagnostics import Gap
from runback.core.log.entries import StepRecord
from runback.core.redaction import has_placeholder
from runback.core.replay.matcher import StepRequest
from runback.core.replay.modes.base import Action, Decision
from runback.core.replay.modes.fork import ForkMode
from runback.core.settings import WORKSPACE
from runback.core.values.hashing import Value, digest_of
from runback.runtime.base import call_sites, patching
from runback.runtime.base.clock import now
from runback.runtime.base.concurrency import SYNC, Concurrency, Outcome
from runback.runtime.extensions.groups import membership
from runback.runtime.pipeline import denials, gates, recorded_results
from runback.runtime.pipeline.clerk import Clerk
from runback.runtime.pipeline.records import ORIGINS, draft
from runback.runtime.state.call import Call
from runback.runtime.state.edits import Edits
from runback.runtime.state.task import Scope

_SERVED = (Action.SERVE, Action.OVERRIDE, Action.PROBE, Action.REFILL)
_UNANNOUNCED = (Action.QUEUE, Action.WAIT, Action.PAUSE, Action.STAND_BY, Action.ARRIVE)
_MARKS = ("checkpoint", "claim")
_REFUSED = (Action.DENY, Action.FALL_BACK)
_ANSWER = ("output", "error", "printed", "edits", "facts", "asked", "input")

on_step: list[Callable[[Crossing], None]] = []
"""Called with each step as it begins, before anything is decided about it."""


class Crossing:
    record: StepRecord
    inherited_key: str | None
    put_off: Decision

    def __init__(self, outer: Scope, call: Call) -> None:
        session = self.session = outer.session
        self.call, self.outer, self.parent = call, outer, outer.step
        self.printed: list[str] = []
        self.has_waited = self.is_over = False
        self.thread = threading.get_ident()
        self.noted: dict[str, Any] = {}
        """Facts that are the runtime's to tell, not the call's."""
        self.settled: Outcome | None = None
        """What the effect turned out to have answered, so that its body need not run."""
        self.refusal: Denied | None = None
        self.is_suspended = False
        """Whether it is a stream that the agent is not reading just now."""
        self.readings: list[list[Any]] = []
        """Those taken inside an effect, which matter only if it takes a step of its own."""
        self.object_data: dict[str, str] | None = None
        self.follow_memory: Callable[[ArgumentEncoder, Arguments], Edits] | None = None
        """Both are set by `memory/steps.py`, for a step that runs the user's code."""
        self.clerk = Clerk(self)
        self._override: Outcome | None = None
        self._joined = self.parent.tool if self.parent and call.joins_tool else None
        for hook in on_step:
            hook(self)
        arguments = session.encoder.encode(call.name, call.input)
        with session.lock:
            if session.awaited:
                session.too_early = session.too_early or f"{call.name} at {call_sites.location()}"
            # An effect in flight is let finish.
            if not (self._joined and self._joined.number in session.acting):
                session.require_going()
            self.request = self._request(
                session.admit(arguments.rope, arguments.unserializable, "input")
            )
            if self.is_effect and any(tracker.is_closed for tracker in outer.trackers):
                self._require_place()
            self.begin(session.mode.decide(self.request))
        self.is_served = self.is_answered
        self.edits = (self.follow_memory or call.follow_edits)(session.encoder, arguments)
        self.scope = outer.inside(self)

    @property
    def tool(self) -> Crossing | None:
        """This step, if the requests and processes inside it are part of it. They are not in an
        agent, in the stand-in for an effect (which may read but must not act), or in a thread that
        outlives the step."""
        stands_in = self.is_effect and self.action in (*ORIGINS, Action.FALL_BACK)
        return None if self.call.kind == "agent" or stands_in or self.is_over else self

    @property
    def is_effect(self) -> bool:
        return self.request.effect

    @property
    def key(self) -> str:
        if self._joined:
            return self._joined.key
        identity = f"{self.session.mode.run_id(self.number)} {self.number} {self.call.name} "
        digest = digest_of(identity.encode() + self.request.input.ref.digest)
        return self.call.key or self.inherited_key or digest[1:17].hex()

    @property
    def attempt(self) -> tuple[Any, ...]:
        """What a retry has in common with the call that failed."""
        above = self.parent.number if self.parent else 0
        return above, self.call.kind, self.call.name, self.request.input.ref.digest

    @property
    def is_to_be_awaited(self) -> bool:
        """Whether the agent expects a coroutine from a call whose own body does not run."""
        if self.is_served and self.recorded and "settled" not in self.recorded.facts:
            return "awaited" in self.recorded.facts
        return self.action not in (Action.RUN, Action.ENTER) and self.call.wraps_coroutine

    @property
    def is_answered(self) -> bool:
        """Whether its answer comes from the recording or the user."""
        return self.action in _SERVED

    @property
    def is_at_a_gate(self) -> bool:
        return self.action in gates.GATES

    @property
    def is_probing(self) -> bool:
        return any(step.action is Action.PROBE for step in self.lineage())

    def lineage(self) -> Iterator[Crossing]:
        """This step, and those around it."""
        step: Crossing | None = self
        while step:
            yield step
            step = step.parent

    def _request(self, asked: Value) -> StepRequest:
        call, rule = self.call, self.session.settings.tool(self.call.name)
        replacing = (
            step.call.name
            for step in (self.parent.lineage() if self.parent else ())
            if step.action in (Action.REPLACE, Action.FALL_BACK)
        )
        is_unlabelled = call.is_unlabelled and call.effect and not (rule.is_label or self._joined)
        return StepRequest(
            kind=call.kind,
            name=call.name,
            input=asked,
            effect=self._joined.is_effect if self._joined else call.effect,
            task=self.outer.task,
            parent=self.outer.recorded_step,
            can_simulate=call.simulate is not None,
            editable=call.editable,
            can_replace=call.can_stand_in and call.name not in replacing,
            is_part=self._joined is not None,
            is_idempotent=call.is_idempotent or rule.idempotent,
            can_settle=call.can_stand_in and bool(call.settle or rule.settle),
            scope=rule.scope or call.scope,
            version=call.version,
            source=call.source,
            is_question=call.is_question,
            is_inferred=call.is_inferred,
            is_gate=call.is_gate,
            is_approved="approved_in" in (call.own_facts or ()) and self.session.is_live,
            time=now(),
            is_unlabelled=is_unlabelled,
            changes_only_files=WORKSPACE in (rule.effect, call.undo),
            part_of=self._joined.number if self._joined else 0,
            pid=call.pid,
            is_remote=call.is_remote,
            memory=call.memory,
            object_data=self.object_data,
            must_run=call.must_run,
            model_input=Value.of(encode(call.model_input)) if call.model_input else None,
        )

    def begin(self, decision: Decision) -> None:
        """Acts on the decision, as far as that needs no waiting. The session's lock is held."""
        session = self.session
        self.action, self.number, self.recorded, self.is_new = decision[:4]
        self.result = decision.result
        if self.action is Action.STOP:
            session.stop()
        if session.turns:
            session.turns.moved_on(self.request.task)
            session.turns.wake()
        if session.files and self.recorded and self.outer.is_alone:
            session.files.compare(self.recorded)
        for tracker in self.outer.trackers:
            tracker.calls[self.number] = self.call if self.is_effect else None
        is_fresh = self.action is Action.RUN and session.is_live and self.recorded is None
        can_pause = is_fresh and self.is_at_top and self.call.kind not in _MARKS
        can_pause = can_pause and not self.call.is_inferred
        if can_pause and not self.is_effect:
            session.scribe.ask_now_and_then()
        if can_pause and session.is_to_pause:
            self.action = Action.PAUSE
        elif is_fresh and session.is_member and membership.holds_up(self):
            self.action, self.put_off = Action.STAND_BY, decision
        if self.action not in _UNANNOUNCED:
            self._announce(decision, has_to_ask=can_pause and self.is_effect)
        if self.action is Action.SERVE and recorded_results.lacks_secrets(self):
            self.action = Action.REFILL

    def _reaches_the_world(self) -> bool:
        if self.call.kind in ("agent", "checkpoint", "claim"):
            return False
        is_entered = self.recorded is not None and not (self.is_new and self.session.is_live)
        return self.action is Action.PROBE or (self.action is Action.RUN and not is_entered)

    def _require_no_placeholder(self) -> None:
        if not has_placeholder(
            bytes(self.session.encoder.encode(self.call.name, self.call.input).rope)
        ):
            return
        gap = Gap(self.number, "input", "it would send a placeholder in place of a secret")
        if self.action is not Action.PROBE:
            self.session.refuse(gap)
        self.session.mode.diagnostics.gaps.append(gap)
        self.action = Action.SERVE

    def _require_place(self) -> None:
        """For an effect in a task that has outlived its attempt, which is being taken back."""
        turns = self.session.turns
        if self.is_at_top and not (turns and turns.mode.matcher.find(self.request)):
            reason = f"the attempt that {self.call.name} belongs to is over"
            raise (
                sys.modules["asyncio"].CancelledError(reason) if SYNC.blocks_loop else Stop(reason)
            )

    @property
    def is_at_top(self) -> bool:
        around = self.parent.lineage() if self.parent else ()
        return self.call.kind != "undo" and all(step.call.kind == "agent" for step in around)

    def _announce(self, decision: Decision, *, has_to_ask: bool) -> None:
        session, request = self.session, self.request
        sent = request.input
        self.noted.update(decision.facts or ())
        is_amended = self.recorded and "approved_by" in self.noted and self.recorded.asked
        if decision.edit or is_amended:
            self.call = (
                self.call.edited(decision.edit) if decision.edit else recorded_results.amended(self)
            )
            arguments = session.encoder.encode(self.call.name, self.call.input)
            sent = session.admit(arguments.rope, arguments.unserializable, "input")
        schema = (
            None
            if self.call.schema is None
            else session.redactor.redact_value(encode(self.call.schema))
        )
        self.record = draft(self, decision, sent, schema)
        if session.turns and sent.ref.state and self._reaches_the_world():
            self._require_no_placeholder()
        if not self.is_new:
            return
        if self.action is Action.HOLD:
            self.noted["can_be_edited"] = self.call.can_be_amended
            self.record = replace(self.record, status="waiting", facts=self.facts(None))
        (self.clerk.hold_back if has_to_ask else self.clerk.put_down)((request.input, sent, schema))

    def go_ahead(self) -> None:
        """For a step that was held. The session's lock is held."""
        self.action = Action.RUN
        self.record = replace(self.record, status="unknown", facts=self.facts(None), files=None)
        self.clerk.put_down()

    def facts(self, output: Any) -> dict[str, Any]:
        facts = self.call.facts(output)
        if self.call.own_facts:
            facts = facts | self.call.own_facts
        return facts | self.noted if self.noted else facts

    async def admit(self, io: Concurrency) -> None:
        """Waits for whatever has to come before the body."""
        while gate := gates.GATES.get(self.action):
            await self._through(gate, io)
        if not self.is_served:
            await self.clerk.before_body(io)
            if self.action is Action.PAUSE:
                await self._through(gates.GATES[Action.PAUSE], io)
            for hook in patching.before_body:
                hook(self)
        if self.session.pace and self.call.kind == "model" and self.action is Action.RUN:
            await gates.keep_pace(self, io)
        if io.has_loop and not self.is_served and self.edits:
            denials.screen_edited(self, self.edits.by_others())

    async def _through(self, gate: gates.Gate, io: Concurrency) -> None:
        try:
            await gate(self, io)
        except BaseException:
            # The journal already says all that is known of this step.
            self.clerk.leave()
            raise

    def resume(self) -> None:
        if self.edits:
            self.edits.resume()

    def pause(self) -> None:
        if self.edits:
            self.edits.pause()

    def body(self) -> Any:
        if settled := self.settled:
            return self.call.through(lambda *_, **__: settled.value)
        if self.action is Action.DENY:
            raise self.refusal or denials.denial(self.call.name, self.noted["reason"])
        if self.action is Action.FALL_BACK:
            return self.call.through(denials.fallback(self.session, self.call.name))
        if self.action is Action.REPLACE:
            return self.call.through(self.session.replacement(self.call.name))
        if self.action is Action.SIMULATE and self.call.simulate:
            return self.call.through(self.call.simulate)
        return self.call.perform()

    async def turn(self, io: Concurrency) -> None:
        """Waits until the recorded order lets this step end."""
        if (turns := self.session.turns) and (recorded := self.recorded):
            # A sub-agent may have been cancelled with its body over, as its receipt was written.
            is_reentered = io.has_loop and not (self.is_new or "ending" in recorded.facts)
            if (self.action is Action.SERVE or is_reentered) and recorded.status == "cancelled":
                await turns.wait_to_be_cancelled(recorded, io)
            if self.is_served:
                self.has_waited = recorded.has_waited
            await turns.wait(recorded, self.outer, io)
        elif self.has_waited and self.session.tasks:
            await self.session.settling.wait()

    @property
    def was_abandoned(self) -> bool:
        """Whether the stream being served was left unfinished when it was recorded."""
        recorded = self.recorded if self.action is Action.SERVE else None
        return recorded is not None and recorded.facts.get("ending") == "abandoned"

    @property
    def was_cut_off(self) -> bool:
        """Whether it was, and with some of its content still to come."""
        return self.was_abandoned and not (self.recorded and "whole" in self.recorded.facts)

    def answer(self) -> Outcome:
        """What a served step hands over."""
        if self.action is Action.SERVE:
            return recorded_results.recorded_answer(self)
        assert self.recorded and self.result is not None
        self._override = recorded_results.adopted(self, parse(self.result), self.recorded.output)
        return self._override

    def deliver(self) -> None:
        """Ends a served step."""
        if self.is_over:
            return None
        if self._override:
            return self.end(self._override)
        session, recorded = self.session, self.recorded
        assert recorded
        recorded_results.repeat_traces(self, self.edits)
        for hook in patching.after_serving:
            hook(self)
        with session.lock:
            if isinstance(session.mode, ForkMode) and self.is_new:
                for copy in session.mode.copies(recorded, session.tick):
                    session.scribe.write(copy)
            answer = {field: getattr(recorded, field) for field in _ANSWER if self.is_new}
            if self.is_new and self.call.own_facts:
                answer["facts"] = answer["facts"] | self.call.own_facts
            self.clerk.end(status=recorded.status, **answer)
        return self.clerk.leave()

    async def finish(self, answer: Outcome, io: Concurrency, *, ending: str | None = None) -> None:
        """Ends a step whose body ran. What it gave is on disk before this returns."""
        if isinstance(answer.error, SystemExit) and self.session.was_signalled:
            return self.interrupt(answer.error, answer.value)
        self.has_waited = self.has_waited or (self.is_new and io.has_loop)
        self.clerk.record(self._status_of(answer, ending), answer, ending, None)
        return await self.clerk.before_handing_over(io)

    def end(self, answer: Outcome, *, ending: str | None = None, at: int | None = None) -> None:
        """Ends a step that hands the agent nothing new."""
        self.clerk.record(self._status_of(answer, ending), answer, ending, at)
        self.clerk.leave()

    def interrupt(self, cause: BaseException, output: Any = None) -> None:
        status, ending = self.cut_short_by(cause)
        # What interrupted the step goes on, whether or not its receipt can be written.
        with suppress(Stop):
            self.clerk.record(status, Outcome(output), ending, None)
            self.clerk.leave()

    def _status_of(self, answer: Outcome, ending: str | None) -> str:
        if self.action in _REFUSED:
            return "denied"
        raised = answer.error is not None and ending != "returned"
        return "error" if raised or self.call.has_failed(answer.value) else "ok"

    def cut_short_by(self, cause: BaseException) -> tuple[str, str | None]:
        """The status, and the ending."""
        diagnostics, status = self.session.mode.diagnostics, "cancelled"
        if isinstance(cause, Stop) and diagnostics.withheld:
            status = "withheld"
        elif diagnostics.is_held and (self in self.session.parked or self.call.kind == "agent"):
            status = "waiting"
        is_signal = isinstance(cause, KeyboardInterrupt) or self.session.was_signalled
        return status, "interrupted" if diagnostics.stopped or is_signal else None

    async def spool(self, index: int, part: Any, io: Concurrency) -> None:
        await self.clerk.spool(index, part, io)

    def cannot_tell(self, path: str | None, reason: str) -> NoReturn:
        self.session.refuse(Gap(self.number, path, reason))
