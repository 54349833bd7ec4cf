"""Temporarily sends all calls of a Python function to a handler, whoever holds the function.

The function's code is swapped for a forwarder, because tables, partials and tool objects already
refer to the function object. The forwarder has the same parameters, free variables and first line,
so `inspect` sees no difference. It has a name of its own, so that a debugger's breakpoint on the
function does not stop in it. No trace or profile function is involved: all other code runs at full
speed, and debuggers, profilers and coverage keep working.

A function that does not exist yet, because another function defines it each time it runs, is
reached by swapping its code among that other function's constants.
"""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple, TypeAlias

from runback.runtime.base import call_sites

_TARGET = "the interception"
"""A constant in the forwarder's source. The `_Interception` object takes its place."""

_lock = threading.RLock()


class Invocation(NamedTuple):
    """One call of an intercepted function. Defaults have been filled in."""

    function: FunctionType
    """A copy with the original code."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    caller: FrameType | None

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)


Handler: TypeAlias = Callable[[FunctionType, Invocation], Any]
"""Takes the intercepted function and its call, and returns the call's result or an awaitable."""


class _Interception:
    """What a forwarder calls."""

    def __init__(self, owner: FunctionType, code: CodeType, handler: Handler) -> None:
        self.code = code
        self._owner = owner
        self._handler = handler

    def forward(self, probe: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`probe` is a lambda of the forwarder's, which shares its globals and its closure."""
        cells = dict(zip(probe.__code__.co_freevars, probe.__closure__ or (), strict=True))
        closure = tuple(cells[name] for name in self.code.co_freevars)
        function = FunctionType(self.code, probe.__globals__, None, None, closure)
        caller = sys._getframe(1).f_back
        return self._handler(self._owner, Invocation(function, args, kwargs, caller))

    def trim_traceback(self) -> None:
        """Removes Runback's frames, because agents show tracebacks to their models."""
        error = sys.exception()
        trace = error.__traceback__ if error else None
        if error is None or trace is None:
            return
        trace = trace.tb_next
        while trace and call_sites.is_runbacks(trace.tb_frame.f_code.co_filename):
            trace = trace.tb_next
        error.__traceback__ = trace


class _Swap:
    """The state of a function whose code is swapped."""

    def __init__(self, original: CodeType) -> None:
        self.original = original
        self.intercepted: list[CodeType] = []
        """The intercepted code, once for each `intercept` that has not been released."""


_swaps: dict[FunctionType, _Swap] = {}


def is_forwarder(code: CodeType) -> bool:
    return _Interception in map(type, code.co_consts)


def original_code(function: FunctionType) -> CodeType:
    """Returns the function's own code, even while a forwarder has taken its place."""
    if swap := _swaps.get(function):
        return swap.original
    code = function.__code__
    if is_forwarder(code):
        # The function was defined while the function around it was intercepted.
        return next(each.code for each in code.co_consts if type(each) is _Interception)
    return code


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """Yields the code of the functions, classes and comprehensions inside, at any depth."""
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield constant
            yield from nested_code(constant)


def intercept(function: FunctionType, code: CodeType, handler: Handler) -> None:
    """Intercepts `code`, which is the function's own or that of a function defined inside it."""
    with _lock:
        swap = _swaps.setdefault(function, _Swap(original_code(function)))
        swap.intercepted.append(code)
        _apply(function, swap, handler)


def release(function: FunctionType, code: CodeType, handler: Handler) -> None:
    with _lock:
        swap = _swaps[function]
        swap.intercepted.remove(code)
        _apply(function, swap, handler)
        if not swap.intercepted:
            del _swaps[function]


def _apply(function: FunctionType, swap: _Swap, handler: Handler) -> None:
    def rewritten(code: CodeType) -> CodeType:
        if any(code is target for target in swap.intercepted):
            return _forwarder(code, _Interception(function, code, handler))
        if not any(inner in swap.intercepted for inner in nested_code(code)):
            return code
        constants = [rewritten(c) if type(c) is CodeType else c for c in code.co_consts]
        return code.replace(co_consts=tuple(constants))

    function.__code__ = rewritten(swap.original)


def _forwarder(code: CodeType, target: _Interception) -> CodeType:
    template = _template(_source_of_forwarder(code))
    return template.replace(
        co_consts=tuple(target if each == _TARGET else each for each in template.co_consts),
        co_filename=code.co_filename,
        co_firstlineno=code.co_firstlineno,
    )


def _source_of_forwarder(code: CodeType) -> str:
    names = iter(code.co_varnames)
    positional = [next(names) for _ in range(code.co_argcount)]
    keyword_only = [next(names) for _ in range(code.co_kwonlyargcount)]
    var_positional = [f"*{next(names)}"] if code.co_flags & inspect.CO_VARARGS else []
    var_keyword = [f"**{next(names)}"] if code.co_flags & inspect.CO_VARKEYWORDS else []

    parameters = list(positional)
    if code.co_posonlyargcount:
        parameters.insert(code.co_posonlyargcount, "/")
    if keyword_only and not var_positional:
        parameters.append("*")
    parameters += [*var_positional, *keyword_only, *var_keyword]
    args = "".join(f"{name}, " for name in (*positional, *var_positional))
    keyword_items = [f"{name!r}: {name}" for name in keyword_only]
    kwargs = ", ".join([*keyword_items, *var_keyword])
    cells = ", ".join(code.co_freevars)
    call = f"{_TARGET!r}.forward(lambda: [{cells}], ({args}), {{{kwargs}}})"
    prefix = ""
    if code.co_flags & inspect.CO_COROUTINE:
        prefix = "async "
        call = f"await {call}"
    return (
        f"def outer({cells}):\n"
        f" {prefix}def forwarder({', '.join(parameters)}):\n"
        f"  try: return {call}\n"
        f"  except: {_TARGET!r}.trim_traceback(); raise\n"
    )


@functools.lru_cache(maxsize=256)
def _template(source: str) -> CodeType:
    import ast

    # Every node goes on the line of the `def`, so a tracer reports no line of the real function.
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if hasattr(node, "lineno"):
            vars(node).update(lineno=1, end_lineno=1, col_offset=0, end_col_offset=0)
    codes = nested_code(compile(tree, __file__, "exec"))
    return next(code for code in codes if code.co_name == "forwarder")
