"""A process that is run to its end in one call is one step."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Callable
from typing import Any

from runback.capture.processes.calls import ProcessCall, described, settled, users_scope
from runback.capture.processes.lost import restarted
from runback.capture.processes.results import Shape, pipes_of, with_streams
from runback.runtime.pipeline.executor import call_step
from runback.runtime.state.task import TaskContext


def run(original: Callable[..., Any], *args: Any, check: bool = False, **options: Any) -> Any:
    task = users_scope()
    args, options = _settled(args, options)
    command = args[0] if args else options.get("args")
    if task is None or command is None:
        return original(*args, check=check, **options)

    def perform() -> dict[str, Any]:
        done = original(*args, **options)
        return {"returncode": done.returncode, "stdout": done.stdout, "stderr": done.stderr}

    name, given = described(task, command, options)
    shape = with_streams({"returncode": 0}, pipes_of(options), is_text="text" in given)
    done = subprocess.CompletedProcess(command, **_step(task, name, given, perform, shape))
    if check:
        done.check_returncode()
    return done


def status_of(original: Callable[..., int], *args: Any, **options: Any) -> Any:
    task = users_scope()
    args, options = _settled(args, options)
    command = args[0] if args else options.get("args", options.get("command"))
    if task is None or command is None:
        return original(*args, **options)

    def perform() -> dict[str, Any]:
        return {"returncode": original(*args, **options)}

    name, given = described(task, command, options)
    return _step(task, name, given, perform, Shape({"returncode": 0}))["returncode"]


def about_other(original: Callable[..., Any], pid: Any, /, *args: Any) -> Any:
    """A signal to another process, or a question about one. In a replay its id is that of the
    recording, and may by now be a stranger's."""
    task = users_scope()
    if task is None or pid in (0, os.getpid()):
        return original(pid, *args)
    name = f"os.{original.__name__}"
    effect = task.run.settings.is_effect(name, any(args))
    given = {"pid": pid, "arguments": list(args)}

    def perform() -> dict[str, Any]:
        return {"result": original(restarted.get(pid, pid), *args)}

    call = ProcessCall(name, given, perform, Shape({"result": None}), effect=effect)
    return call_step(task, call)["result"]


def _settled(args: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, Any]:
    named = {"args": settled(options["args"])} if "args" in options else {}
    return (*map(settled, args[:1]), *args[1:]), options | named


def _step(
    task: TaskContext, name: str, given: dict[str, Any], perform: Callable[[], Any], shape: Shape
) -> Any:
    effect = task.run.settings.is_effect(name, True)
    return call_step(task, ProcessCall(name, given, perform, shape, effect=effect))
