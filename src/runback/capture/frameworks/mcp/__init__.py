"""The MCP client, 1.x and 2.x: its requests are steps, and what carries them is not."""

from __future__ import annotations

from typing import Any

from runback.capture.frameworks.mcp import catalogue, sessions, transports
from runback.runtime.base import patching


def hook(library: Any) -> None:
    sessions.hook(library.ClientSession)
    transports.hook()
    patching.on_finish.append(catalogue.hold_open_connections)
