"""Carries one JSON message on each line, as MCP does over stdio and the shim does to the proxy."""

from __future__ import annotations

import json
import threading
from collections import deque
from contextlib import suppress
from typing import Any, TypeAlias

from runback.providers.loose import objects

Message: TypeAlias = dict[str, Any]


class Channel:
    def __init__(self, reader: Any, writer: Any) -> None:
        self._reader = reader
        self._writer = writer
        self._lock = threading.Lock()
        self._received: deque[Message] = deque()

    def send(self, message: Message) -> None:
        """Ignores a failure to write. `receive` is what shows that the other side has gone."""
        with self._lock, suppress(OSError, ValueError):
            self._writer.write(json.dumps(message).encode() + b"\n")
            self._writer.flush()

    def receive(self) -> Message | None:
        """Returns the next message, or None once the other side has gone."""
        with suppress(OSError, ValueError):
            while not self._received:
                line = self._reader.readline()
                if not line:
                    break
                self._received += _messages_in(line)
        return self._received.popleft() if self._received else None


def _messages_in(line: bytes) -> list[Message]:
    """A line may hold a batch, which MCP 2025-03-26 allows, or no message, as a log line does."""
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return []
    if isinstance(value, dict):
        return [value]
    return [message for message in objects(value) if "jsonrpc" in message]


def failure(reason: str) -> Message:
    return {"error": {"code": -32000, "message": f"Runback: {reason}"}}
