"""Decides whether a tool that the provider runs itself could have side effects.

The lists name the harmless types of tool, so a type that a provider adds later counts as writing.
"""

from __future__ import annotations

import re

from runback.providers.loose import Object, as_dict, as_list, as_str

_RUN_BY_THE_AGENT = {
    "apply_patch",
    "bash",
    "browser_toolset",
    "computer",
    "computer_toolset",
    "computer_use",
    "computer_use_preview",
    "custom",
    "function",
    "function_declarations",
    "local_shell",
    "memory",
    "namespace",
    "text_editor",
    "wait",
}
_READ_ONLY = {
    "advisor",
    "clock",
    "enterprise_web_search",
    "exa_ai_search",
    "file_search",
    "google_maps",
    "google_search",
    "google_search_retrieval",
    "image_generation",
    "parallel_ai_search",
    "retrieval",
    "tool_search",
    "tool_search_tool_bm25",
    "tool_search_tool_regex",
    "url_context",
    "video_read",
    "web_fetch",
    "web_search",
    "web_search_preview",
}
_SANDBOXED = {"code_execution", "code_interpreter", "programmatic_tool_calling", "shell"}
_HARMLESS = _RUN_BY_THE_AGENT | _READ_ONLY | _SANDBOXED

_VERSION = re.compile(r"_\d{4}_?\d\d_?\d\d$")


def tool_type_can_write(kind: str) -> bool:
    return _VERSION.sub("", kind) not in _HARMLESS


def offers_writing_tools(request: Object) -> bool:
    """Whether the `tools` or `mcp_servers` of a request, or of an item in it, may write."""
    if request.get("mcp_servers"):
        return True
    return any(_writes(as_dict(tool)) for tool in as_list(request.get("tools")))


def _writes(tool: Object) -> bool:
    sandbox = tool.get("container") or tool.get("environment")
    return _may_reach_network(sandbox) or tool_type_can_write(
        as_str(tool.get("type") or "function")
    )


def _may_reach_network(sandbox: object) -> bool:
    # A sandbox that is named by its id was created earlier, with a network policy that is unknown.
    if isinstance(sandbox, str) or "container_id" in as_dict(sandbox):
        return True
    policy = as_dict(as_dict(sandbox).get("network_policy"))
    return bool(policy) and policy.get("type") != "disabled"
