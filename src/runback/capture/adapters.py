"""The registry of adapters.

Each line names a module of a library, and the module in this package that hooks it. When the agent
has imported the library's module, and never before, the adapter is loaded and its `hook` is called
with that module. Write `adapter:function` to have another function called.
"""

from __future__ import annotations

from collections.abc import Callable

from runback.runtime.state.run import RunContext

ADAPTERS = [
    ("httpx", "http.clients.httpx"),
    ("httpx2", "http.clients.httpx"),
    ("aiohttp", "http.clients.aiohttp"),
    ("requests", "http.clients.requests"),
    ("urllib3", "http.clients.urllib3"),
    ("http.client", "http.clients.http_client"),
    ("dspy._vendor.lm15.transports._sync", "http.clients.lm15"),
    ("dspy._vendor.lm15.transports._async", "http.clients.lm15:hook_async"),
    ("botocore.credentials", "aws:hook_credentials"),
    ("botocore.session", "aws:hook_session"),
    ("botocore.auth", "aws:hook_signer"),
    ("botocore.crt.auth", "aws:hook_native_signer"),
    ("google.auth", "google_auth"),
    ("smtplib", "services.smtp"),
    ("psycopg", "services.postgres"),
    ("redis.client", "services.redis_py"),
    ("redis.asyncio.client", "services.redis_py:hook_async"),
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
    ("dspy.adapters.types.tool", "frameworks.dspy"),
    ("dspy.predict.react", "frameworks.dspy:hook_react"),
    ("dspy.clients.cache", "frameworks.dspy_cache"),
    ("autogen_core", "frameworks.autogen"),
    ("mcp", "frameworks.mcp"),
    ("composio", "frameworks.composio"),
    ("graphon.dsl.slim.client", "frameworks.graphon"),
    ("browser_use", "frameworks.browser_use"),
]

at_agent_end: list[Callable[[RunContext], None]] = []
"""The functions that the loaded adapters want called at the end of each run."""
