"""JSON, one message a line: what MCP speaks over stdio, and the shim with the proxy."""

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
        self._reader, self._writer = reader, writer
        self._lock = threading.Lock()
        self._received: deque[Message] = deque()

    def send(self, message: Message) -> None:
        """That the other side is gone shows when nothing more is received from it."""
        with self._lock, suppress(OSError, ValueError):
            self._writer.write(json.dumps(message).encode() + b"\n")
            self._writer.flush()

    def receive(self) -> Message | None:
        """None at the end. A line that is no message, such as a server's log, is passed over.
        A batch, which MCP 2025-03-26 allows, is taken one message at a time."""
        with suppress(OSError, ValueError):
            while not self._received and (line := self._reader.readline()):
                with suppress(ValueError, RecursionError):
                    read = json.loads(line)
                    batch = [each for each in objects(read) if "jsonrpc" in each]
                    self._received += [read] if isinstance(read, dict) else batch
        return self._received.popleft() if self._received else None


def failure(reason: str) -> Message:
    return {"error": {"code": -32000, "message": f"Runback: {reason}"}}
