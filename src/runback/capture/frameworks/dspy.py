"""DSPy's tools. `dspy_cache` has its cache, and `http/clients/lm15.py` its model calls.

When a tool fails, ReAct shows the model the error's traceback. A replayed error has none, so the
text is made while the tool's step runs, and is stored with the error.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType, TracebackType
from typing import Any

from runback.capture.framework_api.tools import (
    FrameworkCall,
    call_sites,
    declare_tool_class,
    editable,
    has_capture_version,
    is_marked,
    is_watched,
    patch,
    tool_schema,
)

_REACT = "dspy.predict.react"
_TEXT = "text_for_model"
"""The attribute of an error that holds what ReAct tells the model about it."""
_FRAMES_FOR_MODEL = 5


def hook(module: Any) -> None:
    declare_tool_class(module.__name__, "Tool")
    patch(module.Tool, "__call__", _call_tool)
    patch(module.Tool, "acall", _call_tool_async)


def hook_react(module: Any) -> None:
    patch(module, "format_error_for_lm", _format_error)


def _is_step(tool: Any) -> bool:
    # ReAct's own tool, `submit`, only ends the loop.
    is_reacts = getattr(tool.func, "__module__", None) == _REACT
    return not is_reacts and is_watched() and has_capture_version(1)


def _call_tool(call: Callable[..., Any], tool: Any, /, **arguments: Any) -> Any:
    if not _is_step(tool):
        return call(tool, **arguments)
    react = _calling_react()

    def invoke(**given: Any) -> Any:
        with _keeping_traceback(tool, react):
            return call(tool, **given)

    with _without_traceback(react):
        return _describe(tool, arguments, invoke).run()


async def _call_tool_async(call: Callable[..., Any], tool: Any, /, **arguments: Any) -> Any:
    if not _is_step(tool):
        return await call(tool, **arguments)
    react = _calling_react()

    async def invoke(**given: Any) -> Any:
        with _keeping_traceback(tool, react):
            return await call(tool, **given)

    with _without_traceback(react):
        return await _describe(tool, arguments, invoke).run_async()


def _describe(tool: Any, arguments: dict[str, Any], invoke: Callable[..., Any]) -> FrameworkCall:
    return FrameworkCall(
        tool.name,
        arguments,
        partial(invoke, **arguments),
        schema=tool_schema(tool.name, tool.desc, {"type": "object", "properties": tool.args}),
        function=tool.func,
        invoke_with=editable(lambda given: invoke(**given), arguments),
    )


def _calling_react() -> FrameType | None:
    caller = next(iter(call_sites.frames()), None)
    return caller if caller and caller.f_globals.get("__name__") == _REACT else None


@contextmanager
def _keeping_traceback(tool: Any, react: FrameType | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # A decorated function is a step by itself, whose error has been stored by now.
        if react and not is_marked(tool.func):
            inner = _without_own_frames(error.__traceback__)
            whole = TracebackType(inner, react, react.f_lasti, react.f_lineno)
            lines = traceback.format_exception(type(error), error, whole, limit=_FRAMES_FOR_MODEL)
            vars(error)[_TEXT] = "\n" + "".join(lines).strip()
        raise


@contextmanager
def _without_traceback(react: FrameType | None) -> Iterator[None]:
    """Gives an error that has no stored text one that is the same in every run."""
    try:
        yield
    except Exception as error:
        if react:
            text = "\n" + "".join(traceback.format_exception_only(error)).strip()
            vars(error).setdefault(_TEXT, text)
        raise


def _format_error(original: Callable[..., str], error: BaseException, **options: Any) -> str:
    if _TEXT in vars(error):
        return str(vars(error).pop(_TEXT))
    return original(error.with_traceback(_without_own_frames(error.__traceback__)), **options)


def _without_own_frames(trace: TracebackType | None) -> TracebackType | None:
    kept = []
    while trace:
        if not call_sites.is_runbacks(trace.tb_frame.f_code.co_filename):
            kept.append(trace)
        trace = trace.tb_next
    for entry in reversed(kept):
        trace = TracebackType(trace, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return trace
