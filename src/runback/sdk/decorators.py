"""`@step` and `@effect`."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, Literal, TypeVar, overload

from runback.core.errors import Error
from runback.core.log.facts import Facts
from runback.core.log.vocabulary import CALL_KINDS
from runback.core.settings import WORKSPACE
from runback.runtime.extensions.rollback.compensation import EffectCall
from runback.runtime.pipeline.begin import begin_step
from runback.runtime.pipeline.denials import check_policy_outside_run
from runback.runtime.pipeline.functions import Definition, FunctionCall, register_definition
from runback.runtime.pipeline.wrappers import BegunStep, wrap
from runback.runtime.state.process_runs import GRANT_VARIABLE, notice_call_outside_runs
from runback.runtime.state.task import current_task

F = TypeVar("F", bound=Callable[..., Any])


@overload
def step(function: F, /) -> F: ...
@overload
def step(
    *, kind: str = ..., name: str | None = ..., version: str | None = ..., scope: str | None = ...
) -> Callable[[F], F]: ...
def step(
    function: Any = None,
    /,
    *,
    kind: str = "tool",
    name: str | None = None,
    version: str | None = None,
    scope: str | None = None,
) -> Any:
    """Marks a read: recorded, served in a replay, and safe to call again in a fork."""
    if kind not in CALL_KINDS:
        raise Error(f"{kind!r} is not a kind of step.", f"Use one of: {', '.join(CALL_KINDS)}.")
    return decorate(function, _as_step, name, version, {"scope": scope}, kind=kind)


@overload
def effect(function: F, /) -> F: ...
@overload
def effect(
    *,
    undo: Callable[[EffectCall], Any] | Literal["workspace"] | None = ...,
    settle: Callable[[EffectCall], Any] | None = ...,
    simulate: Callable[..., Any] | None = ...,
    idempotent: bool = ...,
    name: str | None = ...,
    version: str | None = ...,
    scope: str | None = ...,
) -> Callable[[F], F]: ...
def effect(
    function: Any = None,
    /,
    *,
    undo: Callable[[EffectCall], Any] | Literal["workspace"] | None = None,
    settle: Callable[[EffectCall], Any] | None = None,
    simulate: Callable[..., Any] | None = None,
    idempotent: bool = False,
    name: str | None = None,
    version: str | None = None,
    scope: str | None = None,
) -> Any:
    """Marks a step that changes the outside world. Its intent is on disk before it starts, and no
    replay or fork performs it.

    `undo` takes it back in a rollback. `settle` finds out whether it took place when a crash left
    that open. In a fork, `simulate` stands in for it.
    """
    for role, given in (("undo", None if undo == WORKSPACE else undo), ("settle", settle)):
        if given is not None and not callable(given):
            raise Error(f"`{role}` must be a function.", "It is handed the call: `fn(call)`.")
    if simulate is not None and not callable(simulate):
        raise Error("`simulate` must be a function.", "It takes the same arguments as the effect.")
    options = {"simulate": simulate, "undo": undo, "settle": settle, "is_idempotent": idempotent}
    declared: Facts = {"scope": scope}
    return decorate(
        function, _as_step, name, version, declared, kind="tool", effect=True, **options
    )


def _as_step(definition: Definition) -> Any:
    def begin(args: tuple[Any, ...], kwargs: dict[str, Any]) -> BegunStep | None:
        if task := current_task():
            return BegunStep(task.run, begin_step(task, FunctionCall(definition, args, kwargs)))
        if GRANT_VARIABLE in os.environ:
            from runback.sdk import child_policy

            child_policy.adopt_from_environment()
        check_policy_outside_run(lambda _: FunctionCall(definition, args, kwargs))
        if definition.effect:
            notice_call_outside_runs(f"the effect {definition.name}")
        return None

    register_definition(definition)
    return wrap(definition.function, begin)


def decorate(
    function: Any,
    make: Callable[[Definition], Any],
    name: str | None,
    version: str | None,
    declared: Facts,
    **options: Any,
) -> Any:
    """Lets a decorator be used bare or with options, above or below `@staticmethod`."""
    for option, text in (("name", name), ("version", version), ("scope", declared.get("scope"))):
        if text is not None and not (isinstance(text, str) and text and text.isprintable()):
            raise Error(f"`{option}` must be a line of text, not {text!r}.")

    def apply(function: Any) -> Any:
        if isinstance(function, staticmethod | classmethod):
            return type(function)(apply(function.__func__))
        if not callable(function):
            raise Error(
                f"Only a function can be decorated, not {function!r}.",
                'Options are given by keyword, as in @runback.step(name="search").',
            )
        own = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
        facts = {key: value for key, value in declared.items() if value}
        return make(
            Definition(function, name=name or own, version=version, declared=facts, **options)
        )

    return apply if function is None else apply(function)
