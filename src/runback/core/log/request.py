"""A step that the agent is about to take."""

from __future__ import annotations

import msgspec

from runback.core.log.entries import StepRecord
from runback.core.log.vocabulary import StepKind
from runback.core.values.hashing import Value


class StepRequest(msgspec.Struct, frozen=True):
    """A step that the agent is about to take."""

    kind: StepKind
    name: str
    input: Value
    effect: bool
    task: str
    parent: int | None
    """The recorded step inside which this is asked: 0 at the top, None inside a new step."""
    can_simulate: bool = False
    editable: frozenset[str] = frozenset()
    """For a model call, what a fork can change: `model`, `endpoint`, `instructions`, and `set *`
    or `set KEY`."""
    can_replace: bool = False
    """False also inside its own replacement, which may thus call the original."""
    is_part: bool = False
    """Whether it is a request or a process that belongs to the tool around it."""
    is_idempotent: bool = False
    can_settle: bool = False
    scope: str | None = None
    version: str | None = None
    source: str | None = None
    is_question: bool = False
    time: int = 0
    is_unlabelled: bool = False
    """Whether it is an effect only because nobody said what it is. A fork may run it contained."""
    changes_only_files: bool = False
    """Whether the user has said that it changes nothing but the workspace."""
    part_of: int = 0
    """If `is_part`: the number of that tool's step."""
    pid: int | None = None
    """The process that it waits for, talks to or signals."""
    is_remote: bool = False
    """Whether another process carries it out, so that it cannot be contained."""
    memory: str | None = None
    """A fingerprint of the data in memory that the tool uses, besides its arguments."""
    is_inferred: bool = False
    """Whether it is read from the conversation, after the agent has carried it out."""
    is_permission: bool = False
    """Whether it asks if a tool may be called, while the model's answer is held."""
    is_approved: bool = False
    """Whether a person approved this very call in such a step."""
    must_run: bool = False
    """Whether a found tool has to run again in a replay or a fork, even if it could be served."""
    model_input: Value | None = None
    """The model's arguments, where the program has called the tool with others."""
    object_data: dict[str, str] | None = None
    """What has to agree with a recorded step's fact `object`."""

    @property
    def is_past_permission(self) -> bool:
        return self.is_inferred or self.is_approved

    @property
    def is_external_read(self) -> bool:
        """Whether it is a read that today's world could answer."""
        return not self.effect and self.kind in ("tool", "http", "process", "memory", "retrieval")


def is_same_call(one: StepRecord | StepRequest, other: StepRecord | StepRequest) -> bool:
    return (one.parent, one.kind, one.name) == (other.parent, other.kind, other.name)
