"""What a person types, or pipes in, is a `human` step."""

from __future__ import annotations

import builtins
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from runback.runtime.base import call_sites
from runback.runtime.base.patching import patch
from runback.runtime.pipeline.executor import call_step
from runback.runtime.state.call import Call
from runback.runtime.state.task import current_task

_DEBUGGERS = ("pdb", "cmd", "bdb", "code")


def install() -> None:
    patch(builtins, "input", partial(_ask, "input", "prompt"))
    with suppress(AttributeError):
        for method in ("read", "readline", "readlines"):
            patch(sys.stdin, method, partial(_ask, f"stdin.{method}", "size"))
        # A loop over `sys.stdin` calls none of its methods, but it does call `read1`.
        for method in ("read", "read1", "readline", "readlines"):
            patch(sys.stdin.buffer, method, partial(_ask, f"stdin.buffer.{method}", "size"))


class _InputCall(Call):
    kind = "human"
    effect = False

    def __init__(self, name: str, arguments: dict[str, Any], ask: Callable[[], Any]) -> None:
        self.name = name
        self.input = arguments
        self._ask = ask

    def invoke(self) -> Any:
        return self._ask()

    def invoke_replacement(self, function: Callable[..., Any]) -> Any:
        return function()

    def from_text(self, text: str | None) -> Any:
        """Gives one turn to one read. A reader of lines gets the turn as a single line."""
        if self.name == "input":
            return super().from_text(text)
        lines = []
        if text is not None:
            lines = [f"{text if self.name.endswith('.read') else ' '.join(text.splitlines())}\n"]
        if self.name.endswith(".readlines"):
            return [line.encode() for line in lines] if ".buffer." in self.name else lines
        return "".join(lines).encode() if ".buffer." in self.name else "".join(lines)


def _ask(name: str, parameter: str, ask: Callable[..., Any], *args: Any) -> Any:
    task = current_task()
    if task is None or (task.step and task.step.call.kind == "human"):
        return ask(*args)
    if any(frame.f_globals.get("__name__") in _DEBUGGERS for frame in call_sites.frames()):
        return ask(*args)
    arguments = {parameter: args[0]} if args else {}
    return call_step(task, _InputCall(name, arguments, partial(ask, *args)))
