"""What a boundary tells the runtime about one call: a decorated function's, or a request's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from runback.core.codec import ArgumentEncoder, Arguments, Tree, decode, encode_checked, serialise
from runback.core.log.facts import Facts
from runback.core.log.vocabulary import StepKind
from runback.core.replay.changes import ModelEdit, graft
from runback.core.values.path_mapping import PathMapping
from runback.runtime.state.edits import Edits


class Call:
    kind: StepKind
    name: str
    input: dict[str, Any]
    effect: bool
    is_unlabelled = False
    """Whether `effect` is only a precaution, as nothing in the code says what the tool does."""
    is_remote = False
    """Whether another process carries it out, over a connection that is open already."""
    pid: int | None = None
    """The process that it waits for, talks to or signals."""
    memory: str | None = None
    """A fingerprint of the data in memory that the tool uses, besides its arguments."""
    has_acted = False
    """Whether it was seen to write a file or a database, or to start a process."""
    must_run = False
    """Whether a found tool has to run again in a replay or a fork, even if it could be served."""
    model_input: dict[str, Any] | None = None
    """The model's arguments, where the program has called the tool with others."""
    version: str | None = None
    simulate: Callable[..., Any] | None = None
    editable: frozenset[str] = frozenset()
    """What `with_model_edit` can change, for a model call."""
    scope: str | None = None
    source: str | None = None
    """A fingerprint of a read's code."""
    schema: Any = None
    """How the tool was described to the model."""
    can_be_replaced = False
    """Whether `invoke_replacement` can hand it to a stand-in."""
    may_edit_input = False
    wraps_coroutine = False
    was_awaited = False
    """For a plain function: whether it seems to return a coroutine, and whether it did."""
    joins_tool = False
    """Whether, inside a tool, it is a read or an effect as that tool is."""
    is_idempotent = False
    undo: Callable[..., Any] | str | None = None
    settle: Callable[..., Any] | None = None
    key: str | None = None
    """Its idempotency key, if that does not follow from its place in the run."""
    undoes: tuple[int, ...] = ()
    is_question = False
    """Whether only a person can answer it."""
    can_be_amended = False
    is_inferred = is_permission = False
    """See `Request`."""
    per_run_facts: Facts | None = None
    """Facts about its place in this run. A fork's copy of a served step gets them afresh."""

    def invoke(self) -> Any:
        """Does the real thing. For a stream, returns an iterator."""
        raise NotImplementedError

    def invoke_replacement(self, function: Callable[..., Any]) -> Any:
        """Calls a stand-in with this call's arguments."""
        raise NotImplementedError

    def bind_arguments(self, given: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Its positional and keyword arguments, with these values in place of its own."""
        return (), given

    def with_model_edit(self, edit: ModelEdit) -> Call:
        raise NotImplementedError

    def with_arguments(self, arguments: dict[str, Any]) -> Call:
        """The call with a person's values for some of its arguments."""
        raise NotImplementedError

    def argument_schemas(self) -> list[dict[str, Any]]:
        """What its function's annotations say of the arguments, as JSON schemas."""
        return []

    def copy_arguments(self, copy: Callable[[Any], Any]) -> None:
        """From now on it uses `copy(value)` in place of each argument that its input stands for."""

    def follow_edits(self, encoder: ArgumentEncoder, arguments: Arguments) -> Edits | None:
        """What notes the call's changes to memory, and repeats them when it is served."""
        return Edits(encoder, arguments) if self.may_edit_input else None

    def facts(self, output: Any) -> Facts:
        """What its receipt should say about it. `output` is None until there is one."""
        return {}

    def has_failed(self, output: Any) -> bool:
        """Whether an answer that was returned, not raised, still reports a failure."""
        return False

    def serialize(self, output: Any) -> Any:
        """The output as it is to be stored."""
        return output

    def deserialize(self, data: bytes) -> Any:
        """The output from what was stored."""
        return decode(data)

    def deserialize_relocated(self, moved: PathMapping, data: bytes) -> Any:
        """The output, for an agent that works in a copy of its workspace."""
        return self.deserialize(moved.to_copy(data))

    def with_corrected_length(self, output: Any) -> Any:
        """The output, which may not be as long as it was: it had a secret in it."""
        return output

    def from_override(self, result: Tree, recorded: Tree) -> Any:
        """The output that a user's `--result` stands for."""
        return decode(serialise(graft(result, recorded)))

    def snapshot_chunk(self, part: Any) -> Any:
        """What to remember of one part of a stream, whose output is the list of these. It is
        taken at once, because the receiver is free to change the part."""
        return encode_checked(part)

    def serialize_chunk(self, part: Any) -> Any:
        """A kept part as it is stored until the stream has its receipt."""
        return part
