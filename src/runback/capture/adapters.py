"""Each module that Runback hooks, and the `module` or `module:function` here that does it.

An adapter is loaded when the agent has imported its library, and never before.
"""

from __future__ import annotations

from collections.abc import Callable

from runback.runtime.state.run import RunContext

ADAPTERS = [
    ("httpx", "http.clients.httpx"),
    ("httpx2", "http.clients.httpx"),
    ("aiohttp", "http.clients.aiohttp"),
    ("requests", "http.clients.requests"),
    ("langchain_core", "frameworks.langchain"),
    ("langgraph.pregel", "frameworks.langgraph"),
    ("pydantic_ai", "frameworks.pydantic_ai"),
    ("agents.tool", "frameworks.openai_agents"),
    ("agents.run", "frameworks.openai_sessions"),
    ("smolagents", "frameworks.smolagents"),
    ("crewai", "frameworks.crewai"),
    ("crewai.memory.unified_memory", "frameworks.crewai_stores:hook_memory"),
    ("crewai.knowledge.storage.base_knowledge_storage", "frameworks.crewai_stores:hook_knowledge"),
    ("crewai.flow.persistence.base", "frameworks.crewai_stores:hook_flows"),
    ("crewai.utilities.task_output_storage_handler", "frameworks.crewai_stores:hook_log"),
    ("autogen_core", "frameworks.autogen"),
    ("mcp", "frameworks.mcp"),
    ("composio", "frameworks.composio"),
    ("browser_use", "frameworks.browser_use"),
]

at_agent_end: list[Callable[[RunContext], None]] = []
"""What the loaded adapters have to do at the end of each run."""
