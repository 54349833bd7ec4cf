"""Browser Use 1.x, whose model writes Python for a worker process that drives the browser.

Each cell is a step, which the pydantic-ai adapter makes as it does for the agent's other tools.
This module keeps the browser out of replays and forks. A new browser would lack the pages, logins
and variables that the replayed cells created, so even a fork that allows effects starts none.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from runback.capture.framework_api.state import current_task, unrecorded
from runback.capture.framework_api.tools import FrameworkCall, Tree, patch, serialise
from runback.core.errors import Error

_HOUSEKEEPING: dict[str, dict[str, Callable[[], Any]]] = {
    "browser.browser:Browser": {"stop": list, "remember_tab": type(None), "download_files": list},
    "repl.session:Repl": {"_start": type(None)},
    "llm:ChatBrowserUse": {"preflight": type(None)},
    "search:WebSearch": {"preflight": type(None)},
    "telemetry.service:ProductTelemetry": {"_loop": type(None)},
    "agent.service:": {"provider_preflight": type(None)},
}
"""Methods that reach outside but tell the model nothing, and what each returns in a replay."""


def hook(library: Any) -> None:
    for place, methods in _HOUSEKEEPING.items():
        for name, default in methods.items():
            owner = _find(place)
            is_async = inspect.iscoroutinefunction(getattr(owner, name))
            patch(owner, name, partial(_live_only_async if is_async else _live_only, default))
    agent = _find("agent.service:Agent")
    agent.workspace = property(partial(_workspace, agent.workspace.fget))
    patch(agent, "_final_screenshot", _final_screenshot)
    patch(_find("browser.browser:Browser"), "start", _start)
    patch(_find("repl.session:Repl"), "call", _call)
    telemetry = _find("telemetry.service:ProductTelemetry")
    telemetry.enabled = property(partial(_live_only, bool, telemetry.enabled.fget))


def _find(place: str) -> Any:
    path, _, name = place.partition(":")
    module = import_module(f"browser_use.{path}")
    return getattr(module, name) if name else module


def _is_live() -> bool:
    """Whether there may be a real browser. A resumed run has one only if it starts it itself."""
    task = current_task()
    if task is None or task.run.replayer is None:
        return True
    completed = (step for step in task.run.replayer.recording.records if step.status == "ok")
    return task.run.mode.is_live and all(step.name != "browser.start" for step in completed)


def _live_only(
    default: Callable[[], Any], method: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if not _is_live():
        return default()
    with unrecorded():
        return method(*args, **kwargs)


async def _live_only_async(
    default: Callable[[], Any], method: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if not _is_live():
        return default()
    with unrecorded():
        return await method(*args, **kwargs)


def _workspace(get: Callable[[Any], Any], agent: Any) -> Any:
    """Records the default workspace, a new temporary folder whose path is in the instructions."""
    if agent._workspace is None:
        make = partial(_call_unrecorded, get, agent)
        agent._workspace = FrameworkCall("browser.workspace", {}, make, effect=False).run()
    return get(agent)


def _call_unrecorded(function: Callable[..., Any], *args: Any) -> Any:
    with unrecorded():
        return function(*args)


async def _start(start: Callable[..., Any], browser: Any) -> Any:
    """Starts the browser in a step, so that a failure is replayed. Its address is not stored."""
    address: dict[str, str] = {}

    async def invoke() -> None:
        nonlocal address
        address = await _live_only_async(dict, start, browser)

    await FrameworkCall("browser.start", {}, invoke, effect=False).run_async()
    return address


async def _final_screenshot(screenshot: Callable[..., Any], agent: Any) -> Any:
    invoke = partial(_live_only_async, type(None), screenshot, agent)
    return await FrameworkCall("browser.screenshot", {}, invoke, effect=False).run_async()


async def _call(call: Callable[..., Any], repl: Any, op: str, code: str, timeout: float) -> Any:
    invoke = partial(_live_only_async, _refuse, call, repl, op, code, timeout)
    cell: FrameworkCall
    if op == "eval":
        # This only ends the run, but the expression can be any Python and can use the browser.
        cell = _Evaluation("finish_from_repl", {"expression": code}, invoke)
    else:
        cell = FrameworkCall("python", {"code": code}, invoke)
    cell.is_remote = True
    return await cell.run_async()


def _refuse() -> None:
    task = current_task()
    assert task
    task.run.control.fail(
        Error(
            "The agent needs the browser, whose pages and variables are not in the recording.",
            "In a fork, give the step a result with `result=`, or replace the tool with "
            '`tool={"python": "module:function"}`. '
            "Otherwise start again with: runback rollback RUN --to 0",
        )
    )


class _Evaluation(FrameworkCall):
    def has_failed(self, output: Any) -> bool:
        return bool(output and output["error"])

    def from_override(self, result: Tree, recorded: Tree) -> Any:
        return _evaluated(result)

    def invoke_replacement(self, function: Callable[..., Any]) -> Any:
        return _evaluated(super().invoke_replacement(function))


def _evaluated(value: Any) -> dict[str, Any]:
    return {"value": value if isinstance(value, str) else serialise(value).decode(), "error": None}
