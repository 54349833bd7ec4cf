"""The `@step` and `@effect` decorators, which make each call of a function a step."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

from runback.core.errors import Error
from runback.core.log.facts import Facts
from runback.core.log.vocabulary import CALL_KINDS, WORKSPACE
from runback.runtime.base.context import GRANT_VARIABLE
from runback.runtime.pipeline.definitions import Definition, register_definition
from runback.runtime.pipeline.wrappers import BegunCall, wrap

if TYPE_CHECKING:
    from runback.runtime.extensions.rollback.compensation import EffectCall

F = TypeVar("F", bound=Callable[..., Any])

_RUN_MODULE = "runback.runtime.state.run"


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
    """Marks a function as a read: a step that is safe to call again.

    A replay returns the recorded result without calling the function. A fork may call it for real.
    Outside a run the function works as if it were not decorated.

    Args:
        function: The function or generator, sync or async.
        kind: The kind of its steps, such as `"tool"` or `"model"`.
        name: The name of its steps. The default is the function's name.
        version: A label for the function's code, which is recorded with each step.
        scope: The permission that a call needs, if the settings list permissions.

    Returns:
        The decorated function. Without `function`, a decorator.

    Raises:
        Error: If an option is not valid, or `function` is not a function.
    """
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
    """Marks a function as an effect: a step that changes the outside world.

    The call is on disk before it starts. A replay never performs it, and a fork only with
    `allow_effects=True`.

    Args:
        function: The function or generator, sync or async.
        undo: Reverses the effect in a rollback, and is given an `EffectCall`. `"workspace"` says
            that restoring the workspace's files is enough.
        settle: Finds out whether the effect took place, if a crash left its outcome unknown. It is
            given an `EffectCall`, and returns the effect's result or `NOT_DONE`.
        simulate: Is called in place of the effect in a fork, with the same arguments.
        idempotent: Whether a call whose outcome is unknown may be repeated under the same
            idempotency key, `current().key`.
        name: The name of its steps. The default is the function's name.
        version: A label for the function's code, which is recorded with each step.
        scope: The permission that a call needs, if the settings list permissions.

    Returns:
        The decorated function. Without `function`, a decorator.

    Raises:
        Error: If an option is not valid, or `function` is not a function.
    """
    handler_hint = "It is called with one argument, a runback.EffectCall."
    if undo is not None and undo != WORKSPACE and not callable(undo):
        raise Error("`undo=` must be a function.", handler_hint)
    if settle is not None and not callable(settle):
        raise Error("`settle=` must be a function.", handler_hint)
    if simulate is not None and not callable(simulate):
        raise Error("`simulate=` must be a function.", "It takes the same arguments as the effect.")
    return decorate(
        function,
        _as_step,
        name,
        version,
        {"scope": scope},
        kind="tool",
        effect=True,
        simulate=simulate,
        undo=undo,
        settle=settle,
        is_idempotent=idempotent,
    )


def _as_step(definition: Definition) -> Any:
    def begin(args: tuple[Any, ...], kwargs: dict[str, Any]) -> BegunCall | None:
        if _RUN_MODULE not in sys.modules and GRANT_VARIABLE not in os.environ:
            # This process has no run and no parent's policy, so nothing more has to be loaded.
            return None
        return _call_beginner()(definition, args, kwargs)

    register_definition(definition)
    return wrap(definition.function, begin)


@cache
def _call_beginner() -> Callable[[Definition, tuple[Any, ...], dict[str, Any]], BegunCall | None]:
    from runback.sdk.step_calls import begin_call

    return begin_call


def decorate(
    function: Any,
    make: Callable[[Definition], Any],
    name: str | None,
    version: str | None,
    declared: Facts,
    **options: Any,
) -> Any:
    """Lets a decorator be used bare or with options, and above or below `@staticmethod`.

    Args:
        function: What the decorator was applied to, or None if it was only given options.
        make: Makes the wrapper from the function's definition.
        name: The name that the user gave.
        version: The version that the user gave.
        declared: Facts to record with each call. Empty ones are left out.
        **options: Further fields of the `Definition`.

    Returns:
        The wrapper. Without `function`, a decorator that makes the wrapper.

    Raises:
        Error: If an option is not a line of text, or `function` is not a function.
    """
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
        # A partial has no name of its own, and a callable object goes by the name of its class.
        named = getattr(function, "func", function)
        own_name = getattr(named, "__name__", type(function).__name__)
        facts = {key: value for key, value in declared.items() if value}
        return make(
            Definition(function, name=name or own_name, version=version, declared=facts, **options)
        )

    return apply if function is None else apply(function)
