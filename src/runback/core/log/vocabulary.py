"""The strings that a journal stores for a step's kind, status and origin, and for a run's status.

Each is a `Literal` type, so that mypy rejects a misspelt one. The types are not enforced when an
entry is decoded: a journal from another version of Runback may hold strings that are not listed
here, and it must still open.
"""

from __future__ import annotations

from typing import Final, Literal, TypeAlias, get_args

CallKind: TypeAlias = Literal[
    "tool",  # A function that the agent calls.
    "model",  # A request to a language model.
    "agent",  # A sub-agent.
    "http",  # Any other HTTP request.
    "process",  # The start of a child process, or an operation on one.
    "memory",  # A read from or a write to the agent's memory.
    "retrieval",  # A search for documents.
    "human",  # A question to a person.
    "permission",  # A check of whether a tool may be called.
    "checkpoint",  # A named position, with or without the agent's state.
]
"""The kinds that a user may give to `@runback.step`."""

StepKind: TypeAlias = Literal[
    CallKind,
    "service",  # An exchange with a database or a mail server, outside any tool.
    "claim",  # A statement that the agent wants checked.
    "undo",  # The undo of an effect, or a restore of the workspace.
]

StepStatus: TypeAlias = Literal[
    "unknown",  # The step began, and no outcome was recorded.
    "waiting",  # The step, or a step inside it, waits for a person.
    "ok",  # The step returned a result.
    "error",  # The step raised an exception, or its result reports a failure.
    "asked",  # The step raised the exception with which its framework stops to ask a person.
    "denied",  # The policy or a person refused the step.
    "withheld",  # A fork declined to run the step.
    "cancelled",  # The step was cancelled or interrupted.
]

Origin: TypeAlias = Literal[
    "live",  # The step's own function ran.
    "recorded",  # A fork copied the result from its parent.
    "override",  # A person or a fork's change gave the result.
    "simulated",  # A `simulate` function or a fork's replacement gave the result.
    "imported",  # The step was read from another tool's trace.
]

RunStatus: TypeAlias = Literal[
    "running",  # A process holds the run. No `RunEnded` entry has this status.
    "ok",  # The agent finished.
    "failed",  # The agent raised an exception, or exited with an error.
    "stopped",  # Runback stopped the agent, for example because it drifted.
    "waiting",  # A step waits for a person.
    "paused",  # A person paused the run.
    "interrupted",  # The process was killed or lost.
]

CALL_KINDS: Final[tuple[CallKind, ...]] = get_args(CallKind)
STEP_KINDS: Final[tuple[StepKind, ...]] = get_args(StepKind)

MARKER_KINDS: Final[tuple[StepKind, ...]] = ("checkpoint", "claim")
"""Steps that only mark a place in the run, and have no function to call."""

TRANSPORT_KINDS: Final[tuple[StepKind, ...]] = ("http", "process")
"""Steps that may be a part of the tool around them, instead of a call in their own right."""

EXTERNAL_KINDS: Final[tuple[StepKind, ...]] = (
    *("tool", "http", "process", "service"),
    *("memory", "retrieval"),
)
"""Steps whose result comes from a service or from stored data, and so can change over time."""

INTERNAL_KINDS: Final[tuple[StepKind, ...]] = (*MARKER_KINDS, "undo")
"""Steps that Runback takes on the agent's behalf. No policy applies to them."""

FILE_FREE_KINDS: Final[tuple[StepKind, ...]] = ("model", "agent", *MARKER_KINDS)
"""Steps whose own result does not depend on the workspace's files."""

COMPLETED_STATUSES: Final[tuple[StepStatus, ...]] = ("ok", "error", "asked")
"""The step ran to its end."""

OPEN_STATUSES: Final[tuple[StepStatus, ...]] = ("unknown", "waiting")
"""The step has not ended."""

REFUSED_STATUSES: Final[tuple[StepStatus, ...]] = ("denied", "withheld")
"""The step was not allowed to run."""

REPLACED_ORIGINS: Final[tuple[Origin, ...]] = ("override", "simulated")
"""The result did not come from the step's own function."""

WORKSPACE = "workspace"
"""Given in place of an undo function: restoring the files undoes the effect."""
