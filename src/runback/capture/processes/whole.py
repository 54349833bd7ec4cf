"""Makes one step of a call that runs a process to its end, such as `subprocess.run`."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Callable
from typing import Any

from runback.capture.processes.calls import ProcessCall, as_list, describe, task_for_users_process
from runback.capture.processes.lost import restarted
from runback.capture.processes.results import OutputShape, pipes_of, with_streams
from runback.runtime.pipeline.executor import call_step
from runback.runtime.state.task import TaskContext


def run(original: Callable[..., Any], *args: Any, check: bool = False, **options: Any) -> Any:
    task = task_for_users_process()
    args, options = _with_command_list(args, options)
    command = args[0] if args else options.get("args")
    if task is None or command is None:
        return original(*args, check=check, **options)

    def invoke() -> dict[str, Any]:
        done = original(*args, **options)
        return {"returncode": done.returncode, "stdout": done.stdout, "stderr": done.stderr}

    name, given = describe(task, command, options)
    shape = with_streams({"returncode": 0}, pipes_of(options), is_text="text" in given)
    done = subprocess.CompletedProcess(command, **_run_as_step(task, name, given, invoke, shape))
    if check:
        done.check_returncode()
    return done


def run_for_status(original: Callable[..., int], *args: Any, **options: Any) -> Any:
    task = task_for_users_process()
    args, options = _with_command_list(args, options)
    command = args[0] if args else options.get("args", options.get("command"))
    if task is None or command is None:
        return original(*args, **options)

    def invoke() -> dict[str, Any]:
        return {"returncode": original(*args, **options)}

    name, given = describe(task, command, options)
    return _run_as_step(task, name, given, invoke, OutputShape({"returncode": 0}))["returncode"]


def call_with_pid(original: Callable[..., Any], pid: Any, /, *args: Any) -> Any:
    """Makes a step of a signal to another process, or of a question about one.

    In a replay the id comes from the recording, and may now belong to an unrelated process.
    """
    task = task_for_users_process()
    if task is None or pid in (0, os.getpid()):
        return original(pid, *args)
    name = f"os.{original.__name__}"
    effect = task.run.settings.is_effect(name, any(args))
    given = {"pid": pid, "arguments": list(args)}

    def invoke() -> dict[str, Any]:
        return {"result": original(restarted.get(pid, pid), *args)}

    call = ProcessCall(name, given, invoke, OutputShape({"result": None}), effect=effect)
    return call_step(task, call)["result"]


def _with_command_list(args: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, Any]:
    if args:
        args = (as_list(args[0]), *args[1:])
    if "args" in options:
        options = options | {"args": as_list(options["args"])}
    return args, options


def _run_as_step(
    task: TaskContext,
    name: str,
    given: dict[str, Any],
    invoke: Callable[[], Any],
    shape: OutputShape,
) -> Any:
    effect = task.run.settings.is_effect(name, True)
    return call_step(task, ProcessCall(name, given, invoke, shape, effect=effect))
