"""The MCP client, 1.x and 2.x: its requests are steps, and its transports stay outside the run."""

from __future__ import annotations

from typing import Any

from runback.capture.framework_api.state import at_agent_end
from runback.capture.framework_api.tools import declare_tool_lookup
from runback.capture.frameworks.mcp import catalogue, sessions, transports


def hook(library: Any) -> None:
    declare_tool_lookup(catalogue.is_listed)
    sessions.hook(library.ClientSession)
    transports.hook()
    at_agent_end.append(catalogue.store_open_connections)
