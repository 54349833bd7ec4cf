"""Describes a run and its steps in the GenAI conventions, and under `runback.` where those have
no word for something."""

from __future__ import annotations

from typing import Any, NamedTuple

from runback.core.codec import Tree, serialise
from runback.core.log.entries import StepRecord
from runback.core.log.recording import Recording
from runback.core.values.hashing import Ref
from runback.interop.spans.conventions import own
from runback.interop.spans.messages import of_message, read_tools
from runback.interop.spans.prompts import read_prompt, read_settings
from runback.interop.spans.values import first, structured
from runback.interop.traces import ChatMessage
from runback.providers.loose import Object, as_dict, as_str, show
from runback.query.conversations import reply_of

_PROVIDERS = {"openai": "openai", "anthropic": "anthropic", "gemini": "gcp.gen_ai"}
_REALS = ("temperature", "top_p", "top_k", "frequency_penalty", "presence_penalty")
_WHOLES = {
    **dict.fromkeys(("max_tokens", "max_completion_tokens"), "max_tokens"),
    "seed": "seed",
    "n": "choice.count",
}


class Description(NamedTuple):
    name: str
    attributes: Object
    has_failed: bool
    message: str | None


def describe_run(recording: Recording, *, content: bool) -> Description:
    opening, closing = recording.opening, recording.closing
    outcome = as_dict(_read(recording, closing.outcome if closing else None))
    status = closing.status if closing else "unfinished"
    attributes = {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": opening.name,
        own.RUN: recording.id,
        own.RUN_STATUS: status,
        "runback.run.forked_from": opening.branch and opening.branch.run,
        **{f"{own.TAG}.{key}": value for key, value in opening.tags.items()},
    }
    if content:
        attributes[own.INPUT] = _json(recording, opening.input)
        if answers := [outcome[key] for key in ("value", "stdout") if key in outcome]:
            attributes[own.OUTPUT] = _written(answers[0])
    name, error = f"invoke_agent {opening.name}", outcome.get("error")
    return _described(name, attributes, status == "failed", error, content)


def describe_step(recording: Recording, step: StepRecord, *, content: bool) -> Description:
    name = f"{step.kind} {step.name}"
    attributes: Object = {
        own.RUN: recording.id,
        "runback.step.number": step.number,
        own.KIND: step.kind,
        own.NAME: step.name,
        own.STATUS: step.status,
        own.EFFECT: step.effect,
        "runback.step.origin": step.origin,
        "runback.step.is_lapsed": recording.timeline.is_lapsed(step.number) or None,
        "http.response.status_code": step.facts.get("http_status"),
    }
    keys = own.INPUT, own.OUTPUT
    if step.kind == "model":
        name = f"{_operation(step)} {step.facts.get('model') or step.name}"
        attributes |= _model_call(recording, step, content)
    elif step.kind == "tool":
        name, keys = f"execute_tool {step.name}", (own.ARGUMENTS, own.RESULT)
        attributes["gen_ai.operation.name"] = "execute_tool"
        attributes["gen_ai.tool.name"] = step.name
        attributes["gen_ai.tool.call.id"] = step.facts.get("call_id")
    elif step.kind == "agent":
        name = f"invoke_agent {step.name}"
        attributes["gen_ai.operation.name"] = "invoke_agent"
        attributes["gen_ai.agent.name"] = step.name
    if content:
        messages = "gen_ai.input.messages", "gen_ai.output.messages"
        for key, held, ref in zip(keys, messages, (step.input, step.output), strict=True):
            if held not in attributes:
                attributes[key] = _json(recording, ref)
        lacks = [attributes.get(own.LACKS), _lacks_of(step)]
        attributes[own.LACKS] = "; ".join(filter(None, lacks)) or None
    error = _read(recording, step.error)
    return _described(name, attributes, step.status == "error", error, content)


def _described(
    name: str, attributes: Object, has_failed: bool, error: Tree, content: bool
) -> Description:
    """An error's class is metadata, but its message can quote anything."""
    if has_failed:
        raised = as_str(as_dict(error).get("class")).rpartition(":")[2]
        code = attributes.get("http.response.status_code")
        attributes["error.type"] = raised or str(code or "_OTHER")
    message = first(error, "message") or error if has_failed and content else None
    given = {key: value for key, value in attributes.items() if value is not None}
    return Description(name, given, has_failed, show(message) if message else None)


def _lacks_of(step: StepRecord) -> str | None:
    if any(ref and ref.unserializable for ref in (step.input, step.output)):
        return "a part of it could not be captured"
    return step.facts.get("fidelity_reason") if step.facts.get("fidelity") == "partial" else None


def _operation(step: StepRecord) -> str:
    return "generate_content" if step.name == "gemini.generate" else "chat"


def _model_call(recording: Recording, step: StepRecord, content: bool) -> Object:
    facts, request = step.facts, as_dict(_read(recording, step.input))
    body = as_dict(request.get("body")) if "endpoint" in facts else request
    usage = facts.get("usage", {})
    # An imported call has the shape of a chat completion, whoever served it.
    provider = _PROVIDERS.get(step.name.partition(".")[0]) if facts.get("endpoint") else None
    attributes = {
        "gen_ai.operation.name": _operation(step),
        "gen_ai.provider.name": provider,
        "gen_ai.request.model": facts.get("model"),
        "gen_ai.response.model": facts.get("answered_by"),
        "gen_ai.usage.input_tokens": usage.get("input_tokens"),
        "gen_ai.usage.output_tokens": usage.get("output_tokens"),
    }
    settings = read_settings({**as_dict(body.get("generationConfig")), **body})
    for key, value in settings.items():
        # The conventions give each one type, and a backend keeps 0 and 0.2 in different columns.
        if type(value) in (int, float) and abs(value) < 2**63:
            if key in _REALS:
                attributes[f"gen_ai.request.{key}"] = float(value)
            elif key in _WHOLES:
                attributes[f"gen_ai.request.{_WHOLES[key]}"] = int(value)
    if not content:
        return attributes
    attributes[own.SETTINGS] = _written(settings) if settings else None
    if stop := settings.get("stop"):
        sequences = stop if isinstance(stop, list) else [stop]
        attributes["gen_ai.request.stop_sequences"] = list(map(show, sequences))
    if tools := read_tools(body.get("tools")):
        flat = [{"type": "function", **tool["function"]} for tool in tools]
        attributes["gen_ai.tool.definitions"] = _written(flat)
    if (prompt := read_prompt(body or None)).messages:
        attributes["gen_ai.input.messages"] = _written(list(map(_in_parts, prompt.messages)))
        attributes[own.LACKS] = "; ".join(dict.fromkeys(prompt.lacks))
    if recording.has(step.output) and (reply := reply_of(recording, step)):
        attributes["gen_ai.output.messages"] = _written([_in_parts(of_message(reply))])
    return attributes


def _in_parts(message: ChatMessage) -> Object:
    content = message["content"]
    parts: list[Object]
    if message["role"] == "tool":
        call_id = message.get("tool_call_id")
        parts = [{"type": "tool_call_response", "id": call_id, "response": content}]
    elif isinstance(content, list):
        parts = list(map(_part, content))
    else:
        parts = [] if content is None else [{"type": "text", "content": content}]
    for call in message.get("tool_calls", ()):
        function = {key: structured(value) for key, value in call["function"].items()}
        parts.append({"type": "tool_call", "id": call.get("id"), **function})
    named = {"name": message["name"]} if "name" in message else {}
    return {"role": message["role"], "parts": parts, **named}


def _part(part: Object) -> Object:
    if part["type"] == "text":
        return {"type": "text", "content": part["text"]}
    url = part["image_url"]["url"]
    head, _, data = url.partition(";base64,")
    if data and head.startswith("data:"):
        return {"type": "blob", "modality": "image", "mime_type": head[5:], "content": data}
    return {"type": "uri", "modality": "image", "uri": url}


def _read(recording: Recording, ref: Ref | None) -> Tree:
    return recording.tree(ref) if recording.has(ref) else None


def _json(recording: Recording, ref: Ref | None) -> str | None:
    return recording.read(ref).decode() if ref and recording.has(ref) else None


def _written(value: Any) -> str:
    return serialise(value).decode()
