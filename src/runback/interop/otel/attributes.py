"""Describes a run and its steps as span attributes.

The attributes follow the GenAI conventions. Whatever those have no name for is under `runback.`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from runback.core.codec import Tree, serialise
from runback.core.log.entries import StepRecord
from runback.core.log.recording import Recording
from runback.core.values.hashing import Ref
from runback.interop.spans.conventions import native
from runback.interop.spans.prompts import read_prompt, read_settings
from runback.providers.chat_format import ChatMessage, canonical_tools, from_message
from runback.providers.loose import Object, as_dict, as_str, first, show, structured
from runback.providers.recorded import reply_of

_PROVIDERS = {"openai": "openai", "anthropic": "anthropic", "gemini": "gcp.gen_ai"}
_FLOAT_SETTINGS = ("temperature", "top_p", "top_k", "frequency_penalty", "presence_penalty")
_INTEGER_SETTINGS = {
    **dict.fromkeys(("max_tokens", "max_completion_tokens"), "max_tokens"),
    "seed": "seed",
    "n": "choice.count",
}


class SpanDescription(NamedTuple):
    name: str
    attributes: Object
    has_failed: bool
    message: str | None


def describe_run(recording: Recording, *, content: bool) -> SpanDescription:
    opening = recording.opening
    closing = recording.closing
    outcome = as_dict(_read(recording, closing.outcome if closing else None))
    status = closing.status if closing else "unfinished"
    attributes = {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": opening.name,
        native.RUN: recording.id,
        native.RUN_STATUS: status,
        "runback.run.forked_from": opening.branch.run if opening.branch else None,
        **{f"{native.TAG}.{key}": value for key, value in opening.tags.items()},
    }
    if content:
        attributes[native.INPUT] = _stored_json(recording, opening.input)
        if answers := [outcome[key] for key in ("value", "stdout") if key in outcome]:
            attributes[native.OUTPUT] = _as_json(answers[0])
    name = f"invoke_agent {opening.name}"
    error = outcome.get("error")
    return _described(name, attributes, status == "failed", error, content)


def describe_step(recording: Recording, step: StepRecord, *, content: bool) -> SpanDescription:
    name = f"{step.kind} {step.name}"
    attributes: Object = {
        native.RUN: recording.id,
        "runback.step.number": step.number,
        native.KIND: step.kind,
        native.NAME: step.name,
        native.STATUS: step.status,
        native.EFFECT: step.effect,
        "runback.step.origin": step.origin,
        "runback.step.is_lapsed": recording.timeline.is_lapsed(step.number) or None,
        "http.response.status_code": step.facts.get("http_status"),
    }
    keys = native.INPUT, native.OUTPUT
    if step.kind == "model":
        name = f"{_operation(step)} {step.facts.get('model') or step.name}"
        attributes |= _model_call(recording, step, content)
    elif step.kind == "tool":
        name = f"execute_tool {step.name}"
        keys = (native.ARGUMENTS, native.RESULT)
        attributes["gen_ai.operation.name"] = "execute_tool"
        attributes["gen_ai.tool.name"] = step.name
        attributes["gen_ai.tool.call.id"] = step.facts.get("call_id")
    elif step.kind == "agent":
        name = f"invoke_agent {step.name}"
        attributes["gen_ai.operation.name"] = "invoke_agent"
        attributes["gen_ai.agent.name"] = step.name
    if content:
        input_key, output_key = keys
        if "gen_ai.input.messages" not in attributes:
            attributes[input_key] = _stored_json(recording, step.input)
        if "gen_ai.output.messages" not in attributes:
            attributes[output_key] = _stored_json(recording, step.output)
        lacks = [attributes.get(native.LACKS), _lacks_of(step)]
        attributes[native.LACKS] = "; ".join(lack for lack in lacks if lack) or None
    error = _read(recording, step.error)
    return _described(name, attributes, step.status == "error", error, content)


def _described(
    name: str, attributes: Object, has_failed: bool, error: Tree, content: bool
) -> SpanDescription:
    message = None
    if has_failed:
        raised = as_str(as_dict(error).get("class")).rpartition(":")[2]
        code = attributes.get("http.response.status_code")
        attributes["error.type"] = raised or str(code or "_OTHER")
        # An error's class is metadata, but its message can quote anything, so it is content.
        if content:
            message = first(error, "message") or error
    given = {key: value for key, value in attributes.items() if value is not None}
    return SpanDescription(name, given, has_failed, show(message) if message else None)


def _lacks_of(step: StepRecord) -> str | None:
    if any(ref and ref.unserializable for ref in (step.input, step.output)):
        return "a part of it could not be captured"
    return step.facts.get("fidelity_reason") if step.facts.get("fidelity") == "partial" else None


def _operation(step: StepRecord) -> str:
    return "generate_content" if step.name == "gemini.generate" else "chat"


def _model_call(recording: Recording, step: StepRecord, content: bool) -> Object:
    facts = step.facts
    request = as_dict(_read(recording, step.input))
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
    nested = first(body, "generationConfig", "generation_config", "options")
    settings = read_settings({**as_dict(nested), **body})
    for key, value in settings.items():
        # Each setting must have one type, or a backend would keep 0 and 0.2 in different columns.
        if type(value) in (int, float) and abs(value) < 2**63:
            if key in _FLOAT_SETTINGS:
                attributes[f"gen_ai.request.{key}"] = float(value)
            elif key in _INTEGER_SETTINGS:
                attributes[f"gen_ai.request.{_INTEGER_SETTINGS[key]}"] = int(value)
    if not content:
        return attributes
    attributes[native.SETTINGS] = _as_json(settings) if settings else None
    if stop := settings.get("stop"):
        sequences = stop if isinstance(stop, list) else [stop]
        attributes["gen_ai.request.stop_sequences"] = list(map(show, sequences))
    if tools := canonical_tools(body.get("tools")):
        flat = [{"type": "function", **tool["function"]} for tool in tools]
        attributes["gen_ai.tool.definitions"] = _as_json(flat)
    prompt = read_prompt(body or None)
    if prompt.messages:
        attributes["gen_ai.input.messages"] = _as_json(list(map(_in_parts, prompt.messages)))
        attributes[native.LACKS] = "; ".join(dict.fromkeys(prompt.lacks))
    reply = reply_of(recording, step) if recording.has(step.output) else None
    if reply:
        attributes["gen_ai.output.messages"] = _as_json([_in_parts(from_message(reply))])
    return attributes


def _in_parts(message: ChatMessage) -> Object:
    """Converts a chat message to the GenAI conventions, in which a message is a list of parts."""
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


def _stored_json(recording: Recording, ref: Ref | None) -> str | None:
    return recording.read(ref).decode() if ref and recording.has(ref) else None


def _as_json(value: Any) -> str:
    return serialise(value).decode()
