"""The faults that a fork can give to a step."""

from __future__ import annotations

from typing import Final, Literal, TypeAlias, get_args

import msgspec

from runback.core.codec import Tree
from runback.core.errors import Error
from runback.core.values.nodes import tag_of

FaultKind: TypeAlias = Literal[
    "error",  # The connection is refused, or a command exits with the status 1.
    "timeout",  # The call times out, and does not take place.
    "429",  # The server says that there are too many requests.
    "500",  # The server fails.
    "empty",  # The call takes place, and its answer holds nothing.
    "cut_off",  # The call takes place, and its answer ends halfway.
    "malformed",  # The call takes place, and its answer cannot be parsed.
    "denied",  # The effect is refused.
    "lost_answer",  # The effect takes place, and the call times out.
    "die_before",  # The process dies before the step, and is resumed.
    "die_after",  # The process dies after the call and before its result is stored, and is resumed.
    "reorder",  # The step is the last to finish of those that ran at once.
]
KINDS: Final[tuple[FaultKind, ...]] = get_args(FaultKind)
DAMAGED_ANSWERS: Final = ("empty", "cut_off", "malformed")
TAKING_PLACE: Final = (*DAMAGED_ANSWERS, "lost_answer")
"""With these faults the call is carried out, although the agent does not get its answer."""
DEATHS: Final = ("die_before", "die_after")
_CAN_PERSIST: Final = ("error", "timeout", "429", "500", "denied", *DAMAGED_ANSWERS)
_PERSISTENT = "persistent"

Failure: TypeAlias = Literal["refused", "timeout", "cut_off"]
"""The ways in which a connection fails. Each client has an exception of its own for each."""

ForkStop: TypeAlias = Literal[
    "model",  # The step needs a new answer from the model.
    "read",  # The recording has no answer for the read.
    "stale",  # The recorded answer may not hold after the fault.
    "effect",  # The recording has no answer for the effect.
    "loop",  # The agent has retried the faulted call too often.
    "limit",  # The agent has repeated another call too often.
    "person",  # A resume would wait for a person.
]
"""Why a fork with a fault ends before its agent does."""

ROLLS_BACK: Final = "rolls back"
"""The topic of a fork's note that its agent has its effects undone when it fails."""

ERROR_TEXT: Final = "simulated fault"
"""Every error that a fault makes holds these words, so that nobody takes it for a real one."""
MALFORMED: Final = f"<html><body>{ERROR_TEXT}</body></html>"


class Fault(msgspec.Struct, frozen=True):
    kind: FaultKind
    persists: bool = False
    """Whether each retry of the call gets the fault too."""
    step: int = 0
    """The recorded step that gets the fault. With 0 no step does, and the fork is a control."""
    effects: tuple[int, ...] = ()
    """The recorded steps that changed something outside the agent."""
    finishing_order: tuple[int, ...] = ()
    """For `reorder`: the steps that ran at once, in the order in which they are to finish."""
    asks_model: bool = True
    """Whether a model call that the recording cannot answer is made for real."""

    @property
    def label(self) -> str:
        return f"{self.kind}:{_PERSISTENT}" if self.persists else self.kind

    @property
    def can_persist(self) -> bool:
        return self.kind in _CAN_PERSIST


def parse_fault(label: object) -> Fault:
    """Reads a label such as `timeout` or `500:persistent`. The fault has no step yet."""
    name, colon, suffix = str(label).strip().lower().replace("-", "_").partition(":")
    if name not in KINDS or (colon and suffix != _PERSISTENT):
        raise Error(
            f"There is no fault {str(label)[:80]!r}.",
            f"The faults are: {', '.join(KINDS)}. To have retries fail too, add :{_PERSISTENT}.",
        )
    fault = Fault(name, persists=bool(colon))
    if fault.persists and not fault.can_persist:
        raise Error(f"The fault {name} happens only once.", f"Leave out :{_PERSISTENT}.")
    return fault


def damaged_result(kind: str, result: Tree) -> Tree:
    """Returns a function's result with the damage, or None if the damage does not fit its type."""
    if not result or tag_of(result) or type(result) not in (str, list, dict):
        return None
    if kind == "empty":
        return type(result)()
    if type(result) is not str:
        return None
    if kind == "cut_off":
        return result[: len(result) // 2]
    return MALFORMED if result.lstrip().startswith(("{", "[")) else None
