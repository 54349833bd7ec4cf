"""The call for a `process` step: starting a subprocess, or one operation on it."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from typing import Any

from runback.capture import details
from runback.capture.http.wire import as_text
from runback.capture.processes.results import OutputShape, output_from
from runback.core.codec import Tree, decode, serialise
from runback.core.credentials import scrub_text
from runback.runtime.base import call_sites
from runback.runtime.state.call import Call
from runback.runtime.state.task import TaskContext, current_task

_WRAPPING_MODULES = ("subprocess", "os", "asyncio.subprocess")


def task_for_process() -> TaskContext | None:
    """Returns the current task, or None inside a process step, which covers all that it does."""
    task = current_task()
    return None if task and task.step and isinstance(task.step.call, ProcessCall) else task


def task_for_users_process() -> TaskContext | None:
    """Like `task_for_process`, but also None if a library and not the user's code is calling."""
    task = task_for_process()
    return task if task and call_sites.users_caller(_WRAPPING_MODULES) else None


def as_list(command: Any) -> Any:
    """Turns a command that is an iterator into a list, since describing it would exhaust it."""
    return list(command) if isinstance(command, Iterator) else command


def describe(
    task: TaskContext, command: Any, options: dict[str, Any]
) -> tuple[str, dict[str, Any]]:
    """Returns the name and the input of the step that starts a process."""
    if isinstance(command, str | bytes | os.PathLike):
        command = _stored_word(command)
        # A shell command may begin with assignments of variables.
        program = next((word for word in command.split() if not re.match(r"\w+=", word)), "")
    else:
        command = [_stored_word(word) for word in command]
        program = next(iter(command), "")
    given = {"command": command}
    if options.get("cwd") is not None:
        given["cwd"] = _stored_word(options["cwd"])
    given |= details.of_process(task.run, command, options)
    if options.get("shell"):
        given["shell"] = True
    if any(options.get(key) for key in ("text", "universal_newlines", "encoding", "errors")):
        given["text"] = True
    if options.get("input") is not None:
        given["input"] = as_readable(options["input"])
    name = "".join(filter(str.isprintable, os.path.basename(program.strip("'\""))))
    return name or "process", given


def _stored_word(word: Any) -> str:
    if isinstance(word, str | bytes | os.PathLike):
        return scrub_text(os.fsdecode(word))
    return repr(word)


def as_readable(value: Any) -> Any:
    return as_text(bytes(value)) if isinstance(value, bytes | bytearray | memoryview) else value


class ProcessCall(Call):
    """The output is a dict. Its bytes are stored as text where possible, for people to read."""

    kind = "process"
    joins_tool = True

    def __init__(
        self,
        name: str,
        given: dict[str, Any],
        invoke: Callable[[], Any],
        shape: OutputShape,
        *,
        effect: bool,
    ) -> None:
        self.name = name
        self.input = given
        self.effect = effect
        self._invoke = invoke
        self._shape = shape
        self.pid = given.get("pid")
        self.is_unlabelled = self.pid is None
        self.is_supplied = False
        """Whether a person supplied the output, because the recording had none."""

    def invoke(self) -> Any:
        return self._invoke()

    def has_failed(self, output: Any) -> bool:
        return bool(output and "result" not in output and output.get("returncode"))

    def serialize(self, output: Any) -> Any:
        stored = {key: as_readable(value) for key, value in output.items()}
        binary = [key for key in output if type(stored[key]) is not type(output[key])]
        return {**stored, "bytes": binary} if binary else stored

    def deserialize(self, data: bytes) -> Any:
        return _with_bytes(decode(data))

    def from_override(self, result: Tree, recorded: Tree) -> Any:
        self.is_supplied = not recorded
        output = decode(serialise(output_from(self._shape, self.name, result, recorded)))
        if self.name.endswith(".readlines") and isinstance(output["result"], str):
            output["result"] = output["result"].splitlines(keepends=True)
        return output if self._shape.is_text else _encoded(output)


def _encoded(output: dict[str, Any]) -> dict[str, Any]:
    def encode(value: Any) -> Any:
        if isinstance(value, list):
            return [encode(line) for line in value]
        return value.encode() if isinstance(value, str) else value

    return {key: value if key == "pipes" else encode(value) for key, value in output.items()}


def _with_bytes(output: dict[str, Any]) -> dict[str, Any]:
    binary = output.pop("bytes", ())
    for key in binary:
        if isinstance(output.get(key), str):
            output[key] = output[key].encode()
    return output
