"""Finds an effect's `undo` and `settle` functions, and builds the argument that they take."""

from __future__ import annotations

import enum
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from runback.core.codec import TAG, Tree, Undecodable, decode, decode_leniently, serialise
from runback.core.errors import Error
from runback.core.log.entries import StepRecord
from runback.core.log.ledger import program_of
from runback.core.log.recording import Recording
from runback.core.log.vocabulary import WORKSPACE
from runback.core.redaction import Redactor, has_placeholder
from runback.core.stored_names import stored_as
from runback.runtime.pipeline.definitions import effect_named
from runback.runtime.pipeline.functions import UnrepeatedCall
from runback.runtime.state.call import Call
from runback.runtime.state.run import RunContext


@stored_as("runback.runtime.remedies:_Answer")
class _NotDone(enum.Enum):
    """The type of `NOT_DONE`, which a `settle` function returns if its effect did not take place.

    A resume then runs the effect, and a rollback has nothing to undo. Any other return value, even
    None, says that the effect did take place, and becomes the effect's result. A person can say
    the same by passing `NOT_DONE` to `Journal.settle`.

    Example:
        def find_payment(call):
            return bank.payment_with_key(call.key) or runback.NOT_DONE
    """

    NOT_DONE = "not done"

    def __repr__(self) -> str:
        return "runback.NOT_DONE"


NOT_DONE = _NotDone.NOT_DONE
"""What a `settle` function returns if its effect did not take place."""


@stored_as("runback.runtime.remedies:EffectCall")
@dataclass(frozen=True)
class EffectCall:
    """One recorded call of an effect: the only argument of its `undo` and `settle` functions.

    The values come from the recording, so later edits by the agent do not show. A secret that was
    redacted and cannot be restored is replaced by an object that raises `Error` when it is used.

    Attributes:
        args: The arguments that were passed by position.
        kwargs: The arguments that were passed by keyword.
        key: The idempotency key with which the effect ran.
        result: What the effect returned, or what its `settle` function found. It is None if the
            effect raised or was interrupted, in which case it may still have taken place.
        error: The exception that the effect raised, if any.
        input: All arguments by name, however they were passed.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    key: str
    result: Any = None
    error: BaseException | None = None
    input: dict[str, Any] = field(default_factory=dict)


class EffectHandlers(NamedTuple):
    call: Call | None = None
    """Knows which of the recorded arguments to pass by position."""
    undo: Callable[[EffectCall], Any] | None = None
    settle: Callable[[EffectCall], Any] | None = None


def is_undone_by_files(run: RunContext, step: StepRecord, call: Call | None) -> bool:
    """Whether restoring the workspace is what undoes this effect."""
    if call is not None and call.undo == WORKSPACE:
        return True
    return WORKSPACE in (run.settings.tool(program_of(step)).effect, step.facts.get("undo"))


def find(run: RunContext, step: StepRecord, call: Call | None) -> EffectHandlers:
    """Finds a recorded effect's handlers. Raises `Error` if the settings name a missing function.

    The settings come first, then the `call` that the agent has just made again, and last the
    decorated function that has the step's name.
    """
    if call is None:
        definition = effect_named(step.name, step.facts.get("undo"))
        if definition:
            call = UnrepeatedCall(definition, step.facts.get("keywords", ()))
    rule = run.settings.tool(step.name)
    undo = _handler(run, rule.undo, call.undo if call else None)
    settle = _handler(run, rule.settle, call.settle if call else None)
    return EffectHandlers(call, undo, settle)


def _handler(
    run: RunContext, reference: str | None, from_code: Callable[..., Any] | str | None
) -> Callable[[EffectCall], Any] | None:
    if reference:
        return run.load_function(reference)
    return from_code if callable(from_code) else None


class _Redacted:
    """Stands for a secret that cannot be restored. An undo that does not use it can still run."""

    def __repr__(self) -> str:
        return "<redacted>"

    def _refuse(self, *_: object) -> Any:
        raise Error("The function uses a value that was redacted, and that cannot be restored.")

    __str__ = __format__ = __bool__ = __eq__ = __hash__ = __getitem__ = __getattr__ = _refuse


def _with_secrets(tree: Tree, redactor: Redactor, deserialize: Callable[[bytes], Any]) -> Any:
    """Deserialises a value. Only the parts that hold a lost secret become `_Redacted`."""
    data, lost = redactor.restore(serialise(tree))
    if not lost:
        return deserialize(data)
    if type(tree) is list:
        return [_with_secrets(item, redactor, deserialize) for item in tree]
    if type(tree) is dict and TAG not in tree and not has_placeholder(serialise(list(tree))):
        return {key: _with_secrets(item, redactor, deserialize) for key, item in tree.items()}
    return _Redacted()


def effect_call(
    recording: Recording, step: StepRecord, handlers: EffectHandlers, redactor: Redactor
) -> EffectCall:
    """Uses the recorded arguments, because the agent may have changed its own objects since.

    An argument that could not be stored is taken from the call that the agent has just made.
    """
    given = {}
    for name, tree in recording.tree(step.input).items():
        with suppress(Undecodable):
            given[name] = _with_secrets(tree, redactor, decode)
    args, kwargs = handlers.call.bind_arguments(given) if handlers.call else ((), given)
    result = _with_secrets(recording.tree(step.output), redactor, decode_leniently)
    error = _with_secrets(recording.tree(step.error), redactor, decode_leniently)
    return EffectCall(args, kwargs, step.facts["key"], result, error, given)
