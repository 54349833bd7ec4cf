"""Which of the tools offered to a model could change the world without the agent's help.

The list names the harmless kinds, so that a kind a provider adds tomorrow counts as writing.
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
_READING = {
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
_HARMLESS = _RUN_BY_THE_AGENT | _READING | _SANDBOXED

_VERSION = re.compile(r"_\d{4}_?\d\d_?\d\d$")


def kind_writes(kind: str) -> bool:
    return _VERSION.sub("", kind) not in _HARMLESS


def offers_writing(holder: Object) -> bool:
    """Whether the `tools` or `mcp_servers` of a request, or of an item in it, may write."""
    return bool(holder.get("mcp_servers")) or any(
        _writes(as_dict(tool)) for tool in as_list(holder.get("tools"))
    )


def _writes(tool: Object) -> bool:
    sandbox = tool.get("container") or tool.get("environment")
    return _may_be_online(sandbox) or kind_writes(as_str(tool.get("type") or "function"))


def _may_be_online(sandbox: object) -> bool:
    # One that is named by its id got its network policy when it was made, out of our sight.
    if isinstance(sandbox, str) or "container_id" in as_dict(sandbox):
        return True
    policy = as_dict(as_dict(sandbox).get("network_policy"))
    return bool(policy) and policy.get("type") != "disabled"
