"""A step that the agent is about to take."""

from __future__ import annotations

import msgspec

from runback.core.log.entries import StepRecord
from runback.core.log.vocabulary import EXTERNAL_KINDS, StepKind
from runback.core.values.hashing import Value


class StepRequest(msgspec.Struct, frozen=True):
    """What a mode and the policy know about a step before it runs."""

    kind: StepKind
    name: str
    input: Value
    effect: bool
    task: str
    parent: int | None
    """The recorded step that the request is inside: 0 at the top, or None inside a new step."""
    can_simulate: bool = False
    editable: frozenset[str] = frozenset()
    """For a model call, what a fork can change: `model`, `endpoint`, `instructions`, and `set *`
    or `set KEY`."""
    can_replace: bool = False
    """Whether another function can take the call's place. It is False inside that replacement, so
    that the replacement can call the original."""
    is_part: bool = False
    """Whether the step is a request or a process that belongs to the tool around it."""
    is_idempotent: bool = False
    can_settle: bool = False
    scope: str | None = None
    version: str | None = None
    source: str | None = None
    """A hash of the function's source code."""
    is_question: bool = False
    time: int = 0
    is_unlabelled: bool = False
    """Whether the step is an effect only because it has no label. A fork may run it contained."""
    changes_only_files: bool = False
    """Whether the user has said that the step changes nothing but the workspace."""
    part_of: int = 0
    """If `is_part`: the number of the tool's step."""
    pid: int | None = None
    """The process that the step waits for, talks to or signals."""
    is_remote: bool = False
    """Whether another process carries the step out, so that it cannot be contained."""
    memory: str | None = None
    """A hash of the data in memory that the tool uses, besides its arguments."""
    is_inferred: bool = False
    """Whether the step is read from the conversation, after the agent has run the tool."""
    is_permission: bool = False
    """Whether the step asks if a tool may be called, while the model's reply is held back."""
    is_approved: bool = False
    """Whether a person approved this very call in such a permission step."""
    must_run: bool = False
    """Whether a discovered tool has to run again, even if its result could be replayed."""
    follows_live_write: bool = False
    """Whether the step is in a transaction that has really written, and so must be live too."""
    model_input: Value | None = None
    """The arguments that the model asked for, if the agent called the tool with others."""
    object_data: dict[str, str] | None = None
    """The hashes that have to agree with a recorded step's fact `object`."""

    @property
    def is_past_permission(self) -> bool:
        """Whether it is too late, or no longer necessary, to apply the policy."""
        return self.is_inferred or self.is_approved

    @property
    def is_external_read(self) -> bool:
        """Whether the step reads from a service or from stored data, which may have changed."""
        return not self.effect and self.kind in EXTERNAL_KINDS


def is_same_call(one: StepRecord | StepRequest, other: StepRecord | StepRequest) -> bool:
    """Whether both have the same parent, kind and name. Their inputs may differ."""
    return (one.parent, one.kind, one.name) == (other.parent, other.kind, other.name)
