"""Notes what the agent prints. `sys.stdout` stays the same object, so a terminal stays one."""

from __future__ import annotations

import io
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TextIO

from runback.runtime import callers, transcript
from runback.runtime.scope import current_scope

_MARK = "_runback_tap"


def tap() -> TextIO | None:
    """Starts to listen to standard output, and returns it."""
    stream = sys.stdout
    with suppress(AttributeError, TypeError, ValueError):
        if isinstance(stream, io.TextIOWrapper):
            encoding = stream.encoding
            if _listen(stream.buffer, lambda data: bytes(data).decode(encoding, "replace")):
                # Text then reaches the buffer at once, while we can still tell who printed it.
                stream.reconfigure(write_through=True)
        else:
            _listen(stream, str)
    return stream


def _listen(stream: Any, to_text: Callable[[Any], str]) -> bool:
    if _MARK in vars(stream):
        return False
    write = stream.write

    def write_and_note(data: Any) -> Any:
        written = write(data)
        # What a read prints when it is asked again is printed once more when it is served.
        if (scope := current_scope()) and not (scope.step and scope.step.is_probing):
            text, step = to_text(data), scope.step
            scope.session.printed(text)
            transcript.note(scope, text, is_served=callers.is_called_by_runback())
            while step:
                step.printed.append(text)
                step = step.parent
        return written

    stream.write = write_and_note
    setattr(stream, _MARK, True)
    return True
