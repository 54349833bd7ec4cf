"""Keeps track of each run's open tool calls.

A call opens when a model's answer asks for it, and closes when a later request tells the model its
result. In between, a step may carry it out: a marked function, a framework's tool, or a function
that is found. If none has by the time that it closes, a step is inferred from the conversation.
"""

from __future__ import annotations

from functools import cached_property
from weakref import WeakKeyDictionary

from runback.capture.functions import discovery
from runback.capture.functions.accounting import Accounting
from runback.capture.functions.gates import Gates
from runback.capture.functions.inferred import InferredCall, input_of, take_inferred
from runback.capture.functions.open_call import OpenCall
from runback.capture.functions.pairing import Entry, Pairing, Position
from runback.core.codec import encode, parse
from runback.core.compare.difference import first_difference
from runback.core.errors import Error
from runback.providers import Provider
from runback.providers.calls import offered_tools
from runback.providers.conversation import ToolCall
from runback.providers.loose import Object
from runback.runtime.base import patching
from runback.runtime.pipeline.begin import Crossing, on_step
from runback.runtime.state.run import Session
from runback.runtime.state.task import Scope

_runs: WeakKeyDictionary[Session, Conversations | None] = WeakKeyDictionary()


def conversations_of(session: Session, *, is_proxied: bool) -> Conversations | None:
    """None for a run that was recorded without finding tools, and for one that is over."""
    with session.lock:
        if session not in _runs:
            finds_tools = not session.turns or session.turns.mode.recording.launch.finds_tools
            is_wanted = finds_tools and not session.is_closed
            _runs[session] = Conversations(session, is_proxied=is_proxied) if is_wanted else None
        return _runs[session]


def _begin_step(step: Crossing) -> None:
    if conversations := _runs.get(step.session):
        conversations.note(step)


def _end_run(session: Session) -> None:
    if conversations := _runs.pop(session, None):
        conversations.end()


on_step.append(_begin_step)
patching.on_finish.append(_end_run)


class Question:
    """One request to a model, until its answer has been read."""

    def __init__(self, run: Conversations, step: Crossing, dialect: Provider, request: Object):
        self.run, self.step, self.dialect, self.request = run, step, dialect, request

    @cached_property
    def offered(self) -> dict[str, Object]:
        return offered_tools(self.request)

    def open_calls(self, calls: list[tuple[int, ToolCall]]) -> list[Entry]:
        if not calls:
            return []
        position, entries = Position(self.request), []
        for place, asked in calls:
            schema = self.offered.get(asked.name)
            call = OpenCall(asked.name, asked.arguments, asked.id, schema, self.step.outer)
            entries.append(Entry(call, self.step, place, position))
        self.run.open(entries)
        return entries


class Conversations:
    """The tool calls of one run. The agent's code is never called with the lock held."""

    def __init__(self, session: Session, *, is_proxied: bool) -> None:
        self.gates = Gates(session, is_proxied=is_proxied)
        self._session, self._is_proxied = session, is_proxied
        self._pairing, self._accounting = Pairing(), Accounting()

    def open(self, entries: list[Entry]) -> None:
        with self._session.lock:
            for entry in entries:
                self._pairing.open(entry)
                self._accounting.open(entry)
        if not self._is_proxied:
            discovery.expect([entry.call for entry in entries])

    def withdraw(self, entry: Entry) -> None:
        """Closes a call that was refused, and that the agent will never see."""
        with self._session.lock:
            self._pairing.close(entry)
            self._accounting.close(entry, entry.call.scope)
        self._conclude(entry, None)

    def note(self, step: Crossing) -> None:
        with self._session.lock:
            entry = self._accounting.note(step)
        if entry and entry.approved_in and step.call.name == entry.call.name:
            approved, given = (
                encode(each).data for each in (input_of(entry.call), step.call.input)
            )
            if first_difference(parse(approved), parse(given)) is None:
                step.call.own_facts = {"approved_in": entry.approved_in}

    def tell(self, scope: Scope, request: Object) -> Object:
        """Closes the calls whose results are in this request. Returns the request to send, which
        is the same object unless a fork has changed a result."""
        lock, bypassed = self._session.lock, []
        with lock:
            answered = [
                (entry, result, self._accounting.close(entry, scope))
                for entry, result in self._pairing.close_answered(request, scope)
            ]
        for entry, result, is_unsure in answered:
            self._conclude(entry, result.text)
            has_step = entry.call.has_step or entry.is_accounted_for
            is_bypassed = not has_step and self.gates.was_bypassed(entry, result)
            if is_bypassed:
                bypassed.append(entry.call.name)
            text = entry.call.replacement
            if is_bypassed or (not has_step and self._is_inferred(entry, scope, is_unsure)):
                text = take_inferred(entry, result, scope, is_proxied=self._is_proxied)
            if text is not None:
                with lock:
                    self._pairing.replace(request, result, text)
        if bypassed:
            self._session.commit()
            self._session.fail(_unguarded(bypassed[0], self._session.id))
        with lock:
            return self._pairing.with_replacements(request)

    def end(self) -> None:
        for entry in self._pairing.open_calls:
            self._conclude(entry, None)

    def _conclude(self, entry: Entry, told: str | None) -> None:
        if not self._is_proxied:
            discovery.conclude(entry.call, told)

    def _is_inferred(self, entry: Entry, scope: Scope, is_unsure: bool) -> bool:
        """A rerun follows its recording, in which other tasks may have run at other moments."""
        if self.gates.recorded(entry, InferredCall.kind):
            return True
        if is_unsure or not self.gates.takes_new_steps or self.gates.is_in_history(scope):
            return False
        # A replay skips the inside of an effect, and so would never see this call open.
        around = set(scope.step.lineage()) if scope.step else set()
        asked = entry.step.outer.step
        if asked and any(step.is_effect and step not in around for step in asked.lineage()):
            return False
        return not self.gates.will_be_a_step(entry.call.name)


def _unguarded(tool: str, run: str) -> Error:
    return Error(
        f"The agent carried out {tool} without the check that its rule asks for: the call did not "
        "go through the function that was expected to make it. The run was stopped.",
        f"See what it did with: runback show {run} {tool}\n"
        f'Then name the function that does the work, in [tools.{tool}]: function = "module:name"',
    )
