"""What discovery learns from Python's audit events."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from runback.capture.functions import search
from runback.capture.functions.found_call import FoundCall
from runback.capture.functions.watches import RunTools, Watch, runs
from runback.core.log.found_tools import Rerun
from runback.runtime.base import call_sites
from runback.runtime.pipeline.begin import Crossing, on_step
from runback.runtime.state.task import Scope

_WRITES = os.O_WRONLY | os.O_RDWR


def _enclosing_tool(scope: Scope) -> FoundCall | None:
    for step in scope.step.lineage() if scope.step else ():
        if isinstance(step.call, FoundCall) and not step.is_over:
            return step.call
    return None


def _on_open(scope: Scope, path: Any, mode: object, flags: int) -> None:
    """A file that a tool writes for the agent's own code to read is memory too."""
    run = runs.get(scope.session)
    if run is None or isinstance(path, int):
        return
    tool = _enclosing_tool(scope)
    if tool and flags & _WRITES:
        tool.has_acted = True
        run.writers[os.path.abspath(os.fsdecode(path))] = tool
    elif run.writers and not tool and not flags & os.O_WRONLY and not scope.session.files:
        writer = run.writers.pop(os.path.abspath(os.fsdecode(path)), None)
        if writer and not writer.rerun:
            writer.require_rerun(Rerun.FILES)


def _on_process(scope: Scope, *_: Any) -> None:
    if tool := _enclosing_tool(scope):
        tool.has_acted = True


def _on_step(step: Crossing) -> None:
    if isinstance(step.call, FoundCall):
        step.call.identify(step)
    if step.parent and step.call.effect and (tool := _enclosing_tool(step.outer)):
        tool.has_acted = True


on_step.append(_on_step)


def _on_exec(scope: Scope, code: Any) -> None:
    """A tool may be imported, or made by `exec`, only once the model has asked for it."""
    run = runs.get(scope.session)
    if not (
        run and run.watches and type(code) is CodeType and call_sites.is_users(code.co_filename)
    ):
        return
    waiting = [
        watch
        for watch in list(run.watches.values())
        if not watch.steps and watch.is_beside(scope) and search.may_define(code, *watch.key)
    ]
    if waiting:
        _after(code, lambda: _search_again(scope, run, waiting))


def _search_again(scope: Scope, run: RunTools, watches: list[Watch]) -> None:
    with scope.session.lock:
        for watch in watches:
            if watch.call in run.watches:
                run.begin(watch, search_again=True)


def _after(code: CodeType, then: Callable[[], None]) -> None:
    """Only a profile or trace function hears of the end of code that is about to run. This takes
    whichever of the two is free, and gives it back."""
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
