"""`Call` describes one call to the runtime: a decorated function's, a request's or a tool's.

A subclass needs only `kind`, `name`, `input`, `effect` and `invoke`. That is enough to record,
replay and resume the call. Every other member has a default, and serves one optional feature.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from typing import Any

from runback.core.codec import ArgumentEncoder, Arguments, Tree, decode, encode_checked, serialise
from runback.core.log.facts import Facts
from runback.core.log.vocabulary import StepKind
from runback.core.replay.changes import ModelEdit, with_recorded_types
from runback.core.replay.faults.kinds import ERROR_TEXT, Failure, FaultKind
from runback.core.values.path_mapping import PathMapping
from runback.runtime.state.edits import Edits

QUESTIONS: list[type[BaseException]] = []
"""The exceptions with which frameworks stop a call in order to ask a person."""


class Call:
    # Required: what every call needs.

    kind: StepKind
    """The kind of step, such as "tool", "model" or "http"."""
    name: str
    input: dict[str, Any]
    """The arguments. They are stored, and a replay compares them with the recorded ones."""
    effect: bool
    """Whether the call changes the outside world. If not, it is a read and is safe to repeat."""

    def invoke(self) -> Any:
        """Makes the real call. For a stream, returns an iterator over its chunks."""
        raise NotImplementedError

    # Optional: how the result is stored. By default the codec stores it as it is.

    def serialize(self, output: Any) -> Any:
        """Returns the value to store for this output."""
        return output

    def deserialize(self, data: bytes) -> Any:
        """Returns the output that the stored bytes stand for."""
        return decode(data)

    def deserialize_relocated(self, mapping: PathMapping, data: bytes) -> Any:
        """Like `deserialize`, for an agent that works in a private copy of its workspace."""
        return self.deserialize(mapping.to_copy(data))

    def with_corrected_length(self, output: Any) -> Any:
        """Corrects any length that the output states, since redaction may have changed it."""
        return output

    def snapshot_chunk(self, chunk: Any) -> Any:
        """Copies one chunk of a stream, before the agent gets the chunk and can change it.

        The stream's output is the list of these copies.
        """
        return encode_checked(chunk)

    def serialize_chunk(self, chunk: Any) -> Any:
        """Returns the value to store for a copied chunk while its stream is still open."""
        return chunk

    # Optional: what else the step's record says.

    version: str | None = None
    schema: Any = None
    """How the tool was described to the model."""
    source: str | None = None
    """A fingerprint of a read's code."""
    memory: str | None = None
    """A fingerprint of the data in memory that the tool uses, besides its arguments."""
    model_input: dict[str, Any] | None = None
    """The model's arguments, if the program has called the tool with different ones."""
    per_run_facts: Facts | None = None
    """Facts that hold only in this run. A fork's copy of a replayed step gets its own."""

    def facts(self, output: Any) -> Facts:
        """Returns the step's metadata. `output` is None until the call has returned."""
        return {}

    def has_failed(self, output: Any) -> bool:
        """Whether an output reports a failure, although nothing was raised."""
        return False

    # Optional: how a fork can change the call.

    can_be_replaced = False
    """Whether `invoke_replacement` is implemented."""
    simulate: Callable[..., Any] | None = None
    """The function that a fork calls in place of the effect."""
    editable: frozenset[str] = frozenset()
    """The parts of a model call that `with_model_edit` can change."""

    def from_override(self, result: Tree, recorded: Tree) -> Any:
        """Returns the output for a result that the user gave in place of the recorded one."""
        return decode(serialise(with_recorded_types(result, recorded)))

    def from_text(self, text: str | None) -> Any:
        """Returns what a replacement should return, given an imported conversation's text."""
        if text is None:
            raise EOFError("The conversation has no more turns.")
        return text

    def invoke_replacement(self, function: Callable[..., Any]) -> Any:
        """Calls a replacement or a simulation with this call's arguments."""
        raise NotImplementedError

    def with_model_edit(self, edit: ModelEdit) -> Call:
        raise NotImplementedError

    # Optional: how the call fails in a fork with a fault.

    function: Any = None
    """The user's function behind the call, if it is known."""

    def error_for(self, failure: Failure) -> BaseException:
        """Returns the exception that the call's client raises when its connection fails so."""
        if failure == "timeout":
            return TimeoutError(f"timed out ({ERROR_TEXT})")
        return ConnectionError(f"the connection failed ({ERROR_TEXT})")

    def invoke_with_fault(self, kind: FaultKind, recorded: Callable[[], Any]) -> Any:
        """Takes the place of `invoke`. `recorded` returns the output that the call really had."""
        if kind == "cut_off":
            return self._first_half(recorded())
        raise self.error_for("refused" if kind == "error" else "timeout")

    def _first_half(self, parts: list[Any]) -> Iterator[Any]:
        yield from parts[: len(parts) // 2]
        raise self.error_for("cut_off")

    def invoke_as_success(self) -> Any:
        """Takes the place of `invoke` for an undo, and returns an answer that holds nothing."""
        return self.invoke_replacement(lambda *_, **__: None)

    # Optional: permissions and approval.

    scope: str | None = None
    """The permission that the call needs."""
    is_question = False
    """Whether only a person can give the result."""
    can_be_amended = False
    """Whether `with_arguments` is implemented."""

    def with_arguments(self, arguments: dict[str, Any]) -> Call:
        """Returns the call with an approver's values for some of its arguments."""
        raise NotImplementedError

    def optional_arguments(self) -> list[str]:
        """Returns the names in `input` that `without_arguments` can leave out."""
        return []

    def without_arguments(self, names: Collection[str]) -> Call:
        """Returns the call as if the agent had not given these optional arguments."""
        raise NotImplementedError

    def argument_schemas(self) -> list[dict[str, Any]]:
        """Returns JSON schemas that an approver's values must fit."""
        return []

    def copy_arguments(self, copy: Callable[[Any], Any]) -> None:
        """Replaces each argument with `copy(argument)`, so that it stays as it was approved."""

    # Optional: resuming and rolling back an effect.

    is_idempotent = False
    key: str | None = None
    """The idempotency key, if it does not follow from the step's place in the run."""
    undo: Callable[..., Any] | str | None = None
    settle: Callable[..., Any] | None = None
    """Finds out whether the effect happened, if its outcome is unknown."""
    undoes: tuple[int, ...] = ()
    """For an undo: the numbers of the steps that it undoes."""

    def bind_arguments(self, given: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Returns the positional and keyword arguments, with `given` in place of the call's own."""
        return (), given

    # Optional: calls that are nested, or that reach another process.

    joins_tool = False
    """Whether the call, when it is made inside a tool, is a read or an effect as that tool is."""
    is_remote = False
    """Whether another process does the work, over a connection that is already open."""
    follows_live_write = False
    """Whether the call is in a transaction that has really written, and so must be live too."""
    pid: int | None = None
    """The process that the call waits for, talks to or signals."""

    # Optional: tools that no decorator describes.

    is_unlabelled = False
    """Whether `effect` is only a precaution, because nothing says what the tool does."""
    has_acted = False
    """Whether the tool was seen to write a file or a database, or to start a process."""
    must_run = False
    """Whether a discovered tool has to run again in a replay or a fork."""
    is_inferred = False
    """Whether the call was read from the conversation, after the agent had made it."""
    is_permission = False
    """Whether the step only asks if a tool may be called, while the model's response is held."""

    # Optional: Python functions.

    wraps_coroutine = False
    """Whether a plain function is expected to return a coroutine."""
    was_awaited = False
    """Whether a plain function did return a coroutine."""
    may_edit_input = False
    """Whether the function may change its arguments in place."""

    def follow_edits(self, encoder: ArgumentEncoder, arguments: Arguments) -> Edits | None:
        """Returns the object that records the call's changes to memory, and replays them."""
        return Edits(encoder, arguments) if self.may_edit_input else None
