"""The two ways in which a feature joins the step pipeline.

A `Gate` makes a step wait, and then says how it continues. A `StepObserver` is told of the events
in each step's life. Approvals, groups, workspaces, attempts, tool discovery and containment are
all built from these two, so the pipeline imports none of them.

Gates and observers belong to one run, and get what they need in their constructors. Neither
changes a step's state: they return decisions and fields, or add to `step.notes`.
"""

from __future__ import annotations

from collections.abc import Callable
from logging import DEBUG
from typing import Any

from runback.core.replay.decision import Decision, WaitFor
from runback.runtime.base import log
from runback.runtime.base.concurrency import Concurrency
from runback.runtime.state.step import StepState


class Gate:
    """Something that a step waits for before it gets its result."""

    reason: WaitFor

    def applies(self, step: StepState) -> bool:
        """Whether to hold a step that the mode would let through. The run's lock is held."""
        return False

    async def resolve(self, step: StepState, io: Concurrency) -> Decision | None:
        """Waits, and returns the step's next decision. None has the mode decide again.

        A gate that cannot let the step continue stops the run.
        """
        raise NotImplementedError


class StepObserver:
    """Override the events of interest. They are listed in the order in which they happen."""

    def on_call(self, step: StepState) -> None:
        """The agent has made a call, whose arguments are not encoded yet."""

    def before_decision(self, step: StepState) -> None:
        """The step has its request. The run's lock is held."""

    def after_decision(self, step: StepState) -> None:
        """The mode has decided about the step. The run's lock is held."""

    def intent_fields(self, step: StepState) -> dict[str, Any]:
        """Returns fields for the record that is written first. The run's lock is held."""
        return {}

    def before_function(self, step: StepState) -> None:
        """The intent is on disk, and the step's function is about to run."""

    def before_result(self, step: StepState) -> None:
        """The step has a result that is not from the recording, and that is not written yet."""

    def result_fields(self, step: StepState) -> dict[str, Any]:
        """Returns fields for the record that holds the result. The run's lock is held."""
        return {}

    def after_replay(self, step: StepState) -> None:
        """The step's recorded edits and printed output have been repeated."""

    def on_agent_end(self) -> None:
        """The agent has finished or was stopped. The run's lock is held."""

    def on_run_end(self) -> None:
        """Every observer has been told of the agent's end. The run's lock is held."""


_EVENTS = tuple(name for name in vars(StepObserver) if not name.startswith("_"))


class Extensions:
    """A run's gates and observers.

    Each event has a tuple of only the methods that override it, in the order in which their
    observers were added. So an event that nobody observes costs a step nothing.
    """

    on_call: tuple[Callable[[StepState], None], ...] = ()
    before_decision: tuple[Callable[[StepState], None], ...] = ()
    after_decision: tuple[Callable[[StepState], None], ...] = ()
    intent_fields: tuple[Callable[[StepState], dict[str, Any]], ...] = ()
    before_function: tuple[Callable[[StepState], None], ...] = ()
    before_result: tuple[Callable[[StepState], None], ...] = ()
    result_fields: tuple[Callable[[StepState], dict[str, Any]], ...] = ()
    after_replay: tuple[Callable[[StepState], None], ...] = ()
    on_agent_end: tuple[Callable[[], None], ...] = ()
    on_run_end: tuple[Callable[[], None], ...] = ()

    def __init__(self) -> None:
        self.gates: dict[WaitFor, Gate] = {}
        self.optional_gates: tuple[Gate, ...] = ()
        """The gates that say for themselves whether they apply."""

    def add_gate(self, gate: Gate) -> None:
        self.gates[gate.reason] = gate
        if type(gate).applies is not Gate.applies:
            self.optional_gates += (gate,)

    def add_observer(self, observer: StepObserver) -> None:
        for event in _EVENTS:
            if getattr(type(observer), event) is not getattr(StepObserver, event):
                setattr(self, event, (*getattr(self, event), getattr(observer, event)))
        if log.logger.isEnabledFor(DEBUG):
            log.debug("observer %s added", type(observer).__name__)

    def at_agent_end(self, callback: Callable[[], None]) -> None:
        """A short form of an observer that overrides only `on_agent_end`."""
        self.on_agent_end += (callback,)
