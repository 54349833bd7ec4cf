"""Records what the agent prints.

The stream's `write` method is replaced, and `sys.stdout` stays the same object. So the agent still
sees a terminal as a terminal, and references to the stream that it took earlier still count.
"""

from __future__ import annotations

import io
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, TextIO

from runback.runtime.base import call_sites
from runback.runtime.extensions import printed_lines
from runback.runtime.state.task import current_task

_HOOKED = "_runback_tap"
_CONTROL_CHARACTERS = re.compile(
    "[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]|\r(?!\n)"
)
_recorded_text: ContextVar[str | None] = ContextVar("runback_recorded_text", default=None)


class _Echo:
    """Prints again what a replayed step printed.

    Control characters are escaped, so that recorded text cannot control the terminal. The hook on
    the stream still records the text in its original form.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> None:
        token = _recorded_text.set(text)
        try:
            escaped = _CONTROL_CHARACTERS.sub(lambda found: ascii(found[0])[1:-1], text)
            self._stream.write(escaped)
        finally:
            _recorded_text.reset(token)


def listen() -> Callable[[str], None] | None:
    """Hooks standard output, and returns a function that prints recorded text on it."""
    stream = sys.stdout
    with suppress(AttributeError, TypeError, ValueError):
        if isinstance(stream, io.TextIOWrapper):
            encoding = stream.encoding
            if _hook_write(stream.buffer, lambda data: bytes(data).decode(encoding, "replace")):
                # Text then reaches the buffer at once, while the stack still shows who printed it.
                stream.reconfigure(write_through=True)
        else:
            _hook_write(stream, str)
    return None if stream is None else _Echo(stream).write


def _hook_write(stream: Any, to_text: Callable[[Any], str]) -> bool:
    """Returns False if the stream was hooked already."""
    if _HOOKED in vars(stream):
        return False
    write = stream.write

    def write_and_note(data: Any) -> Any:
        written = write(data)
        task = current_task()
        # What a read prints during a live comparison is printed again when the read is replayed.
        if task is None or (task.step and task.step.is_in_live_comparison):
            return written
        text = _recorded_text.get() or to_text(data)
        task.run.output.keep(text)
        printed_lines.note(task, text, is_replayed=call_sites.is_called_by_runback())
        step = task.step
        while step:
            step.notes.printed.append(text)
            step = step.parent
        return written

    stream.write = write_and_note
    setattr(stream, _HOOKED, True)
    return True
