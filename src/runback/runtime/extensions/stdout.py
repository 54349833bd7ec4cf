"""Notes what the agent prints. `sys.stdout` stays the same object, so a terminal stays one."""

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

_MARK = "_runback_tap"
_CONTROL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]|\r(?!\n)")
_recorded_text: ContextVar[str | None] = ContextVar("runback_recorded_text", default=None)


class Echo:
    """Prints what a served step printed. Recorded text must not steer the terminal, so its control
    characters are spelt out. It is still noted, and compared, as it was recorded."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> None:
        token = _recorded_text.set(text)
        try:
            self._stream.write(_CONTROL.sub(lambda found: ascii(found[0])[1:-1], text))
        finally:
            _recorded_text.reset(token)


def listen() -> Callable[[str], None] | None:
    """Starts to listen to standard output, and returns the way to print recorded text on it."""
    stream = sys.stdout
    with suppress(AttributeError, TypeError, ValueError):
        if isinstance(stream, io.TextIOWrapper):
            encoding = stream.encoding
            if _listen(stream.buffer, lambda data: bytes(data).decode(encoding, "replace")):
                # Text then reaches the buffer at once, while we can still tell who printed it.
                stream.reconfigure(write_through=True)
        else:
            _listen(stream, str)
    return None if stream is None else Echo(stream).write


def _listen(stream: Any, to_text: Callable[[Any], str]) -> bool:
    if _MARK in vars(stream):
        return False
    write = stream.write

    def write_and_note(data: Any) -> Any:
        written = write(data)
        # What a read prints when it is asked again is printed once more when it is served.
        if (task := current_task()) and not (task.step and task.step.is_in_live_comparison):
            text, step = _recorded_text.get() or to_text(data), task.step
            task.run.output.keep(text)
            printed_lines.note(task, text, is_served=call_sites.is_called_by_runback())
            while step:
                step.notes.printed.append(text)
                step = step.parent
        return written

    stream.write = write_and_note
    setattr(stream, _MARK, True)
    return True
