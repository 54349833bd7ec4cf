"""The state of one step, and the table of the phases that it can go through.

A step's state is its phase, the decision about it, and its record. `StepState.advance` is the only
code that changes them. It refuses any move that `NEXT_PHASES` does not list, and logs each one.

A step refers to no run and no service, so that everything else in the runtime can import it.
"""

from __future__ import annotations

import enum
from _thread import get_ident
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from logging import DEBUG
from typing import Any

import msgspec

from runback.core.codec import ArgumentEncoder, Arguments, Encoded
from runback.core.log.entries import StepRecord
from runback.core.log.facts import Facts
from runback.core.log.request import StepRequest
from runback.core.replay.decision import STOP, Decision, Source, WaitFor
from runback.core.values.hashing import Value
from runback.runtime.base import log
from runback.runtime.state.call import Call
from runback.runtime.state.edits import Edits
from runback.runtime.state.effect_tracker import EffectTracker


class Phase(enum.Enum):
    NEW = "the agent has made the call"
    DECIDED = "it is known where the result will come from"
    WAITING = "the step waits at a gate"
    RUNNING = "its intent is on disk where one is needed, and its function runs"
    SUSPENDED = "it is a live stream that the agent is not reading just now"
    REPLAYING = "it waits for its place in the recorded order, or is a replayed stream"
    RECORDED = "its result is written, and may not be on disk yet"
    CLOSED = "nothing more is waited for"

    __hash__ = object.__hash__


NEXT_PHASES: dict[Phase, tuple[Phase, ...]] = {
    Phase.NEW: (Phase.DECIDED,),
    Phase.DECIDED: (Phase.WAITING, Phase.RUNNING, Phase.REPLAYING, Phase.RECORDED, Phase.CLOSED),
    Phase.WAITING: (Phase.DECIDED, Phase.RECORDED, Phase.CLOSED),
    Phase.RUNNING: (Phase.SUSPENDED, Phase.RECORDED, Phase.CLOSED),
    Phase.SUSPENDED: (Phase.RUNNING, Phase.RECORDED, Phase.CLOSED),
    Phase.REPLAYING: (Phase.RECORDED, Phase.CLOSED),
    Phase.RECORDED: (Phase.CLOSED,),
    Phase.CLOSED: (),
}
"""A step may also stay in its phase, and get a new decision or a revised record there."""

_FINAL_PHASES = (Phase.RECORDED, Phase.CLOSED)
_REPLAYED = (Source.RECORDED, Source.OVERRIDE)
_SUBSTITUTED = (*_REPLAYED, Source.REPLACEMENT, Source.SIMULATION, Source.FALLBACK)


@dataclass(eq=False, slots=True, kw_only=True)
class CallingTask:
    """The task that makes a call: a thread, an asyncio task or a pool's job."""

    label: str = ""
    """The path by which the task was started, with a dot for each generation."""
    lineage: frozenset[object] = frozenset()
    """Tokens for the task and for the tasks that started it."""
    trackers: tuple[EffectTracker, ...] = ()
    """One for each attempt that the task is inside of."""
    spawned: dict[int, Iterator[int]] = field(default_factory=dict)
    """Counters of the tasks that it has started."""


class StepNotes(msgspec.Struct):
    """What gates, observers and hooks have found out about a step. Any of them may add to it."""

    facts: Facts = {}
    """Facts for the step's record, besides those that its call reports."""
    printed: list[str] = []
    readings: list[list[Any]] = []
    """Clock and random values read inside an effect. They are kept only if they turn out needed."""
    spawned: dict[int, Iterator[int]] = {}
    """Counters of the tasks that were started inside the step."""
    object_data: dict[str, str] | None = None
    """Hashes of the object that the step is called on, for matching."""
    follow_memory: Callable[[ArgumentEncoder, Arguments], Edits | None] | None = None
    """Replaces the call's own `follow_edits`, for a step that can change more than arguments."""


class Progress(msgspec.Struct):
    """The pipeline's own bookkeeping, about what still has to reach the disk."""

    deferred_intent: tuple[Value | None, ...] | None = None
    """The values of an effect's intent, until the store has said that the run may continue."""
    needs_commit: bool = False
    function_started: int = 0
    has_waited: bool = False
    """Whether other asyncio tasks ran before the step had its result."""
    shared_output: tuple[Any, Encoded] | None = None
    """A result that other tasks may be able to edit, and what was written of it."""
    inherited_key: str | None = None
    """The idempotency key of the earlier attempt that this step repeats."""


class StepState:
    """One step in progress."""

    request: StepRequest
    record: StepRecord
    """Unset while the step waits at a gate that comes before its first record."""
    edits: Edits | None = None
    """Follows what the step's function does to its arguments and to other memory."""

    # `advance` keeps these in line with the phase and the decision. They are read too often on
    # every step to be properties.
    number = 0
    recorded: StepRecord | None = None
    """The recorded step that this one stands for."""
    is_new = True
    """Whether the run needs a record of its own for this step."""
    is_replayed = False
    """Whether the result comes from the recording or from the user, and no function runs."""
    is_over = False

    def __init__(self, call: Call, caller: CallingTask, parent: StepState | None) -> None:
        self.call = call
        self.caller = caller
        self.parent = parent
        self.thread = get_ident()
        self.phase = Phase.NEW
        self.decision = STOP
        self.notes = StepNotes()
        self.progress = Progress()
        self.part_of = parent.tool if parent and call.joins_tool else None
        """The tool to which this request or process belongs."""
        is_only_in_agents = parent is None or (parent.call.kind == "agent" and parent.is_at_top)
        self.is_at_top: bool = is_only_in_agents and call.kind != "undo"
        """Whether the agent's own code takes this step, and not a tool or a rollback."""

    def advance(
        self, phase: Phase, *, decision: Decision | None = None, record: StepRecord | None = None
    ) -> None:
        """Moves the step to a phase, with a new decision or record if one is given."""
        if decision is not None:
            self.decision = decision
            self.number, self.recorded = decision.number, decision.recorded
            self.is_new, self.is_replayed = decision.is_new, decision.source in _REPLAYED
        if record is not None:
            self.record = record
        if phase in NEXT_PHASES[self.phase]:
            self.phase, self.is_over = phase, phase in _FINAL_PHASES
        elif phase is not self.phase and not self.is_over:
            # A final phase is exempt, because the run's end or the garbage collector can end a
            # stream while another thread is still at work on it.
            raise RuntimeError(f"A step cannot go from {self.phase.name} to {phase.name}.")
        elif decision is None:
            return
        if log.logger.isEnabledFor(DEBUG):
            self._log()

    def _log(self) -> None:
        number, source, wait = self.number, self.decision.source, self.decision.wait
        detail = ""
        if self.phase is Phase.DECIDED:
            detail = f" source={source.name}" + (f" wait={wait.name}" if wait else "")
        elif self.phase is Phase.WAITING and wait:
            detail = f" gate={wait.name}"
        elif self.phase is Phase.RECORDED:
            detail = f" status={self.record.status}"
        call = self.call
        log.debug("step %d (%s %r): %s%s", number, call.kind, call.name, self.phase.name, detail)

    @property
    def is_effect(self) -> bool:
        return self.request.effect

    @property
    def is_settled(self) -> bool:
        """Whether a `settle` function or a person has supplied the result of a live step."""
        return self.decision.known_outcome is not None and self.decision.source is Source.LIVE

    @property
    def does_new_work(self) -> bool:
        """Whether a function runs that has not run for this step before."""
        return self.decision.source not in (*_REPLAYED, Source.REENTER, Source.DENIED)

    @property
    def tool(self) -> StepState | None:
        """This step, if the requests and processes inside it count as its parts.

        They do not in an agent, in a thread that outlives the step, or in the substitute for an
        effect, which may read but must not act.
        """
        is_substitute = self.request.effect and self.decision.source in _SUBSTITUTED
        if self.call.kind == "agent" or is_substitute or self.is_over:
            return None
        return self

    @property
    def is_in_live_comparison(self) -> bool:
        """Whether this step, or one around it, is being run by a live replay only to compare."""
        return any(step.decision.wait is WaitFor.LIVE_COMPARE for step in self.lineage())

    @property
    def was_abandoned(self) -> bool:
        """Whether this is a replayed stream that the recorded agent did not read to its end."""
        recorded = self.decision.recorded
        if recorded is None or self.decision.source is not Source.RECORDED:
            return False
        return recorded.facts.get("ending") == "abandoned"

    @property
    def was_cut_off(self) -> bool:
        """Whether the stream was abandoned with some of its content still to come."""
        recorded = self.decision.recorded
        return recorded is not None and self.was_abandoned and "whole" not in recorded.facts

    def lineage(self) -> Iterator[StepState]:
        """Yields this step, and then each step around it."""
        step: StepState | None = self
        while step:
            yield step
            step = step.parent
