"""What a mode decides about a step: where its result comes from, and what it waits for first."""

from __future__ import annotations

import enum
from typing import NamedTuple

from runback.core.log.entries import StepRecord
from runback.core.log.facts import ALLOWED, DENIED, FALLBACK, Facts
from runback.core.outcome import Outcome
from runback.core.replay.changes import ModelEdit


class Source(enum.Enum):
    """Where a step's result comes from."""

    LIVE = "the step's own function"
    REENTER = "the function of a step that was open around others when the run stopped"
    RECORDED = "the recording"
    OVERRIDE = "the result that the user gave to a fork"
    REPLACEMENT = "the function that the user gave to a fork"
    SIMULATION = "the effect's `simulate` function"
    FAULT = "the error or the damaged answer of a fork's fault"
    FALLBACK = "the policy's fallback function"
    DENIED = "a `Denied` error"
    WITHHELD = "nowhere: the fork notes the step and stops"
    NONE = "nowhere: the run stops, unless a gate leads to another decision"

    # The default hash of an enum is written in Python, and these are looked up on every step.
    __hash__ = object.__hash__


class WaitFor(enum.Enum):
    """What a step waits for before it gets its result. Each has a gate in the runtime."""

    HISTORY = "a resumed agent to repeat all of its recorded steps"
    APPROVAL = "a person to approve or answer the step"
    SETTLE_FUNCTION = "the effect's `settle` function to say whether it took place"
    OPERATOR = "a person to say whether the effect took place"
    PAUSE = "the run to be resumed"
    GROUP_ROLLBACK = "the rollback of the run's group to end"
    LIVE_COMPARE = "a live result to compare with the recorded one"
    SECRET_REFRESH = "a live result with the secrets that the recorded one lacks"
    ROLLBACK_POINT = "the rollback, which is carried out at this step"

    __hash__ = object.__hash__


class SuppliedText(NamedTuple):
    """A result that an imported conversation holds as text. The call gives it its own type."""

    text: str | None
    """None stands for the end of the user's input."""


class Decision(NamedTuple):
    source: Source
    number: int = 0
    recorded: StepRecord | None = None
    """The recorded step that the request matched. Steps inside it are matched under that step."""
    is_new: bool = True
    """Whether the run needs a record of its own for this step."""
    wait: WaitFor | None = None
    edit: ModelEdit | None = None
    """How a fork changes the request to a model."""
    result: bytes | None = None
    """The result that the user gave to a fork, as JSON."""
    retries: StepRecord | None = None
    """The step that failed before a resume, and that this step retries."""
    facts: Facts | None = None
    """What the step's record is to say about the policy and approval."""
    known_outcome: Outcome | None = None
    """The result that a gate has found out, so that the step's function need not run."""


STOP = Decision(Source.NONE)

SOURCE_FOR_POLICY = {ALLOWED: Source.LIVE, DENIED: Source.DENIED, FALLBACK: Source.FALLBACK}
