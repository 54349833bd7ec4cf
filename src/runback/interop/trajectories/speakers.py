"""Rewrites the messages of other frameworks with a `role` and a `content`, and says who spoke."""

from __future__ import annotations

import re
from typing import Any
from unicodedata import normalize

from runback.providers.content import ROLES
from runback.providers.loose import Object, as_dict, as_list, as_str, first, objects, structured

_ROLES = {
    **ROLES,
    **dict.fromkeys(("gpt", "chatgpt", "bot", "chatbot", "agent"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "ipython", "environment"), "tool"),
    **dict.fromkeys(("customer", "prompter"), "user"),
}
_LANGCHAIN_TYPES = ("human", "ai", "system", "tool", "function", "chat")
_CONTENT_KEYS = ("content", "tool_calls", "parts")
_PERSON = re.compile(r"(user|human|customer|admin)([ _-]?(proxy|admin))?([ _-]?(agent|\d+))?", re.I)
_AGENT = re.compile(r"agent|expert|assistant|orchestrator|planner|critic|coder|surfer", re.I)
_EXECUTOR = re.compile(r"(computer|code)?[ _-]?(terminal|executor)([ _-]?agent)?", re.I)


def with_role(value: Any) -> Object | None:
    """Returns a message in the shape that has a `role`, or None if the value is not a message."""
    fields = as_dict(value)
    if "role" in fields:
        if "content" in fields or "tool_calls" in fields:
            return fields
        content = first(fields, "parts", "text", "message")
        if content is not None and as_str(fields["role"]).lower() in _ROLES:
            return {"role": fields["role"], "content": content}
    if as_str(fields.get("from")) and "value" in fields and "to" not in fields:
        return _from_sharegpt(fields)
    return _from_langchain(fields) or _from_autogen(fields)


def _from_sharegpt(fields: Object) -> Object:
    if fields["from"] != "function_call":
        return {"role": fields["from"], "content": fields["value"]}
    calls = structured(fields["value"])
    return {"role": "assistant", "tool_calls": as_list(calls) or [calls]}


def _from_langchain(fields: Object) -> Object | None:
    """Reads what `dumpd`, `messages_to_dict` and `model_dump` write."""
    inner = as_dict(first(fields, "kwargs", "data")) or fields
    kind = as_str(fields.get("type"))
    if kind == "constructor" and as_list(fields.get("id")):
        kind = as_str(fields["id"][-1])
    kind = kind.removesuffix("Chunk").removesuffix("Message").lower()
    if kind not in _LANGCHAIN_TYPES or inner.keys().isdisjoint(_CONTENT_KEYS):
        return None
    metadata = as_dict(inner.get("response_metadata"))
    return {
        "role": kind,
        **inner,
        "is_failure": inner.get("status") == "error",
        "model": first(metadata, "model_name", "model"),
        "usage": inner.get("usage_metadata") or first(metadata, "token_usage", "usage"),
    }


def _from_autogen(fields: Object) -> Object | None:
    """Reads the messages and events of AutoGen's AgentChat, which name their `source`."""
    kind = as_str(fields.get("type"))
    if "content" not in fields or not kind.endswith(("Message", "Event")):
        return None
    content = fields["content"]
    if kind in ("ToolCallExecutionEvent", "FunctionExecutionResultMessage"):
        results = [{**result, "type": "tool_result"} for result in objects(content)]
        return {"role": "user", "content": results}
    source = as_str(fields.get("source"))
    if not source:
        return None
    if _PERSON.fullmatch(source) and not kind.endswith("Event"):
        return {"role": "user", "content": content}
    message = {"role": "assistant", "name": source, "usage": fields.get("models_usage")}
    if kind in ("ToolCallRequestEvent", "AssistantMessage") and objects(content):
        return {**message, "tool_calls": content}
    # The framework writes these itself, with no call to a model.
    is_context = kind.endswith("Event") or kind in ("ToolCallSummaryMessage", "StopMessage")
    return {**message, "content": content, "is_context": is_context}


def with_speakers(turns: list[Any], wrapper: Object) -> list[Any]:
    """Gives each message one of the usual roles. A message that needs no change is not copied.

    An agent becomes `assistant` and keeps its name. A program that only runs other agents' code
    becomes `executor`.
    """
    messages = [with_role(turn) or turn for turn in turns]
    agents = _agents_among_users(objects(messages), wrapper)
    return [_with_speaker(each, agents) if isinstance(each, dict) else each for each in messages]


def _usual_role(message: Object) -> str | None:
    """Returns None for an agent's name. A usual role that was typed untidily is not one."""
    return _ROLES.get(normalize("NFKC", as_str(message.get("role"))).strip(" .:").lower())


def _with_speaker(message: Object, agents: set[str]) -> Object:
    given = as_str(message.get("role"))
    role = _usual_role(message)
    name = as_str(message.get("name"))
    if role == "tool" and objects(message.get("tool_responses")):
        results = [{**each, "role": role} for each in objects(message["tool_responses"])]
        return {**message, "separate_results": results}
    if role == "user" and name in agents:
        role = None
    elif not given or given.lower() in ROLES:
        return message
    if role:
        return {**message, "role": role}
    if message.get("tool_call_id"):
        return {**message, "role": "tool"}
    # Magentic-One adds a remark to a name, as in `Orchestrator (-> WebSurfer)`.
    name = re.sub(r"[^\w-]+", "_", name or given.partition(" (")[0])
    if _PERSON.fullmatch(name):
        return {**message, "role": "user"}
    role = "executor" if _EXECUTOR.fullmatch(name) else "assistant"
    return {**message, "role": role, "name": name, "source_role": given}


def _agents_among_users(messages: list[Object], wrapper: Object) -> set[str]:
    """Returns the names that have the role `user` and belong to agents.

    A group chat is logged as one agent saw it, with every other agent as a user. People have names
    too, so a name alone is not enough.
    """
    names: dict[str | None, set[str]] = {"user": set(), "assistant": set()}
    for message in messages:
        role = _usual_role(message) or "assistant"
        names.setdefault(role, set()).add(as_str(message.get("name")))
    users = {name for name in names["user"] if name and not _PERSON.fullmatch(name)}
    known = names["assistant"] | as_dict(wrapper.get("system_prompt")).keys()
    agents = {name for name in users if name in known or _AGENT.search(name)}
    agents |= set(filter(_EXECUTOR.fullmatch, users))
    has_named_assistant = any(names["assistant"])
    if not users:
        return agents
    if not has_named_assistant and (names["assistant"] or len(users) < 2):
        return agents
    # Whoever opens the conversation is a person, unless they go on as one speaker among several.
    speakers = [as_str(each.get("name")) for each in messages if each.get("role") != "system"]
    if len(users) == 1 or speakers.count(speakers[0]) == 1:
        users.discard(speakers[0])
    return agents | users
