"""Something done to a subprocess, as a step."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from typing import Any

from runback.capture import details
from runback.capture.http.wire import as_text
from runback.capture.processes.results import Shape, filled
from runback.core.codec import Tree, decode, serialise
from runback.core.credentials import scrub_text
from runback.runtime.base import call_sites
from runback.runtime.state.call import Call
from runback.runtime.state.task import TaskContext, current_task

_THROUGH = ("subprocess", "os", "asyncio.subprocess")


def scope_for_process() -> TaskContext | None:
    """None inside a process step, which stands for everything that it does."""
    task = current_task()
    return None if task and task.step and isinstance(task.step.call, ProcessCall) else task


def users_scope() -> TaskContext | None:
    task = scope_for_process()
    return task if task and call_sites.users_caller(_THROUGH) else None


def settled(command: Any) -> Any:
    """A command may be an iterator, which describing it would use up."""
    return list(command) if isinstance(command, Iterator) else command


def described(
    task: TaskContext, command: Any, options: dict[str, Any]
) -> tuple[str, dict[str, Any]]:
    """A process's name and input. Of its environment, that has only what the agent set."""
    if isinstance(command, str | bytes | os.PathLike):
        command = _word(command)
        program = next((word for word in command.split() if not re.match(r"\w+=", word)), "")
    else:
        command = [_word(word) for word in command]
        program = next(iter(command), "")
    given = {"command": command}
    if options.get("cwd") is not None:
        given["cwd"] = _word(options["cwd"])
    given |= details.of_process(task.run, command, options)
    is_text = any(map(options.get, ("text", "universal_newlines", "encoding", "errors")))
    given |= {key: True for key, on in (("shell", options.get("shell")), ("text", is_text)) if on}
    if options.get("input") is not None:
        given["input"] = readable(options["input"])
    name = "".join(filter(str.isprintable, os.path.basename(program.strip("'\""))))
    return name or "process", given


def _word(word: Any) -> str:
    return (
        scrub_text(os.fsdecode(word)) if isinstance(word, str | bytes | os.PathLike) else repr(word)
    )


def readable(value: Any) -> Any:
    return as_text(bytes(value)) if isinstance(value, bytes | bytearray | memoryview) else value


class ProcessCall(Call):
    """Its output is a dict. Bytes in it that are text are stored as text, to be read."""

    kind = "process"
    joins_tool = True

    def __init__(
        self,
        name: str,
        given: dict[str, Any],
        perform: Callable[[], Any],
        shape: Shape,
        *,
        effect: bool,
    ) -> None:
        self.name, self.input, self.effect, self._perform = name, given, effect, perform
        self._shape = shape
        self.pid = given.get("pid")
        self.is_unlabelled = self.pid is None
        self.is_made_up = False
        """Whether a person gave its output, and the recording had none."""

    def invoke(self) -> Any:
        return self._perform()

    def has_failed(self, output: Any) -> bool:
        return bool(output and "result" not in output and output.get("returncode"))

    def serialize(self, output: Any) -> Any:
        stored = {key: readable(value) for key, value in output.items()}
        binary = [key for key in output if type(stored[key]) is not type(output[key])]
        return {**stored, "bytes": binary} if binary else stored

    def deserialize(self, data: bytes) -> Any:
        return _with_bytes(decode(data))

    def from_override(self, result: Tree, recorded: Tree) -> Any:
        self.is_made_up = not recorded
        output = decode(serialise(filled(self._shape, self.name, result, recorded)))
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
    return {k: v.encode() if k in binary and isinstance(v, str) else v for k, v in output.items()}
