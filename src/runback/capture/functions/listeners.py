"""Follows what discovered tools do, and when new functions are defined, through audit events."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from runback.capture.functions import search
from runback.capture.functions.discovered_call import DiscoveredCall
from runback.capture.functions.watches import RunTools, Watch, forget, runs
from runback.core.log.found_tools import Rerun
from runback.runtime.base import call_sites
from runback.runtime.extensions.workspace.observer import workspace_of
from runback.runtime.state.extension_points import StepObserver
from runback.runtime.state.run import RunContext
from runback.runtime.state.step import StepState
from runback.runtime.state.task import TaskContext, caller_of

_WRITES = os.O_WRONLY | os.O_RDWR


def _enclosing_tool(task: TaskContext) -> DiscoveredCall | None:
    for step in task.step.lineage() if task.step else ():
        if isinstance(step.call, DiscoveredCall) and not step.is_over:
            return step.call
    return None


def _on_open(task: TaskContext, path: Any, mode: object, flags: int) -> None:
    """Has a tool run again in replays if the agent's own code reads a file that the tool wrote."""
    run_tools = runs.get(task.run)
    if run_tools is None or isinstance(path, int):
        return
    tool = _enclosing_tool(task)
    if tool and flags & _WRITES:
        tool.has_acted = True
        run_tools.writers[os.path.abspath(os.fsdecode(path))] = tool
    elif run_tools.writers and not tool and not flags & os.O_WRONLY and not workspace_of(task.run):
        writer = run_tools.writers.pop(os.path.abspath(os.fsdecode(path)), None)
        if writer and not writer.rerun:
            writer.require_rerun(Rerun.FILES)


def _on_process(task: TaskContext, *_: Any) -> None:
    if tool := _enclosing_tool(task):
        tool.has_acted = True


class DiscoveredToolObserver(StepObserver):
    def __init__(self, run: RunContext) -> None:
        self._run = run

    def on_call(self, step: StepState) -> None:
        if isinstance(step.call, DiscoveredCall):
            step.call.identify(step)
        if step.parent and step.call.effect:
            tool = _enclosing_tool(caller_of(self._run, step))
            if tool:
                tool.has_acted = True

    def on_agent_end(self) -> None:
        forget(self._run)


def _on_exec(task: TaskContext, code: Any) -> None:
    """Searches again after code that may define a tool which the model has already asked for."""
    run_tools = runs.get(task.run)
    if run_tools is None or not run_tools.watches:
        return
    if type(code) is not CodeType or not call_sites.is_users(code.co_filename):
        return
    waiting = [
        watch
        for watch in list(run_tools.watches.values())
        if not watch.steps and watch.is_beside(task) and search.may_define(code, *watch.key)
    ]
    if waiting:
        _after(code, lambda: _search_again(task, run_tools, waiting))


def _search_again(task: TaskContext, run_tools: RunTools, watches: list[Watch]) -> None:
    with task.run.control.lock:
        for watch in watches:
            if watch.call in run_tools.watches:
                run_tools.begin(watch, search_again=True)


def _after(code: CodeType, then: Callable[[], None]) -> None:
    """Calls `then` when `code`, which is about to run, has finished.

    Only a profile or trace function is told of that. This borrows whichever of the two is free.
    """
    if sys.getprofile() and sys.gettrace():
        return
    set_hook = sys.settrace if sys.getprofile() else sys.setprofile

    def hook(frame: FrameType, event: str, _: object) -> Any:
        if frame.f_code is not code:
            return None
        if event == "return":
            set_hook(None)
            then()
        return hook

    set_hook(hook)


LISTENERS: dict[str, Callable[..., None]] = {
    "open": _on_open,
    "exec": _on_exec,
    "subprocess.Popen": _on_process,
    "os.system": _on_process,
}
