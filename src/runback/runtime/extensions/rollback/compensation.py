"""Finds an effect's `undo` and `settle` functions, and tells them about the call."""

from __future__ import annotations

import enum
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from runback.core.codec import TAG, Tree, Undecodable, decode, decode_leniently, serialise
from runback.core.errors import Error
from runback.core.log.entries import StepRecord
from runback.core.log.ledger import program_of
from runback.core.log.recording import Recording
from runback.core.redaction import Redactor, has_placeholder
from runback.core.settings import WORKSPACE
from runback.core.stored_names import stored_as
from runback.runtime.pipeline.functions import UnrepeatedCall, effect_named
from runback.runtime.state.call import Call

if TYPE_CHECKING:
    from runback.runtime.state.run import RunContext


class _Answer(enum.Enum):
    NOT_DONE = "not done"

    def __repr__(self) -> str:
        return "runback.NOT_DONE"


NOT_DONE = _Answer.NOT_DONE
"""What a `settle` function returns when the effect did not take place."""


@stored_as("runback.runtime.remedies:EffectCall")
@dataclass(frozen=True)
class EffectCall:
    """What `undo` and `settle` are handed."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    key: str
    """The idempotency key under which the effect was made."""
    result: Any = None
    """None if it raised, or has no outcome. It may have acted all the same."""
    error: BaseException | None = None
    input: dict[str, Any] = field(default_factory=dict)
    """The arguments by name, however they were passed."""


class EffectHandlers(NamedTuple):
    call: Call | None
    undo: Callable[[EffectCall], Any] | None
    settle: Callable[[EffectCall], Any] | None


def is_undone_by_files(run: RunContext, step: StepRecord, call: Call | None) -> bool:
    labels = run.settings.tool(program_of(step)).effect, step.facts.get("undo")
    return WORKSPACE in (*labels, call and call.undo)


def find(run: RunContext, step: StepRecord, call: Call | None) -> EffectHandlers:
    """From the settings, else from the `call` that the agent has just made again, else from the
    definition of that name. Raises `Error` if a function that the settings name is not there."""
    if call is None and (definition := effect_named(step.name, step.facts.get("undo"))):
        call = UnrepeatedCall(definition, step.facts.get("keywords", ()))
    rule = run.settings.tool(step.name)
    undo = run.load_function(rule.undo) if rule.undo else call and call.undo
    settle = run.load_function(rule.settle) if rule.settle else call and call.settle
    return EffectHandlers(
        call, undo if callable(undo) else None, settle if callable(settle) else None
    )


class _Redacted:
    """Stands for a secret that cannot be had again. An undo that does not use it can still run."""

    def __repr__(self) -> str:
        return "<redacted>"

    def _refuse(self, *_: object) -> Any:
        raise Error("It needs a value that was redacted, and cannot be had again.")

    __str__ = __format__ = __bool__ = __eq__ = __hash__ = __getitem__ = __getattr__ = _refuse


def _revived(tree: Tree, redactor: Redactor, revive: Callable[[bytes], Any]) -> Any:
    data, left = redactor.restore(serialise(tree))
    if not left:
        return revive(data)
    if type(tree) is list:
        return [_revived(item, redactor, revive) for item in tree]
    if type(tree) is dict and TAG not in tree and not has_placeholder(serialise(list(tree))):
        return {key: _revived(item, redactor, revive) for key, item in tree.items()}
    return _Redacted()


def effect_call(
    recording: Recording, step: StepRecord, remedy: EffectHandlers, redactor: Redactor
) -> EffectCall:
    """With the arguments as they were recorded, since the agent may have changed them since. One
    that could not be stored is today's."""
    given = {}
    for name, tree in recording.tree(step.input).items():
        with suppress(Undecodable):
            given[name] = _revived(tree, redactor, decode)
    args, kwargs = remedy.call.bind_arguments(given) if remedy.call else ((), given)
    result, error = (
        _revived(recording.tree(ref), redactor, decode_leniently)
        for ref in (step.output, step.error)
    )
    return EffectCall(args, kwargs, step.facts["key"], result, error, given)
