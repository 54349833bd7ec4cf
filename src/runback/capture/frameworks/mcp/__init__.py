"""The MCP client, 1.x and 2.x: its requests are steps, and what carries them is not."""

from __future__ import annotations

from typing import Any

from runback.capture import adapters
from runback.capture.frameworks.mcp import catalogue, sessions, transports


def hook(library: Any) -> None:
    sessions.hook(library.ClientSession)
    transports.hook()
    adapters.at_agent_end.append(catalogue.hold_open_connections)
