"""Reads recorded model steps as conversations, whichever provider they were sent to."""

from __future__ import annotations

from collections.abc import Iterator

from runback import providers
from runback.core.codec import Tree, serialise
from runback.core.log.cache_hits import dspy_entry
from runback.core.log.entries import StepRecord
from runback.core.log.recording import Recording
from runback.core.log.usage import model_calls
from runback.core.series.requests import Request, RequestReader
from runback.providers.conversation import Message, Prompt, ToolCall, ToolResult
from runback.providers.results import results_in


def provider_of(step: StepRecord) -> providers.Provider | None:
    """Returns the provider that a model call was sent to, or None for any other step."""
    return providers.named(step.name) if step.kind == "model" and "endpoint" in step.facts else None


def prompt_of(recording: Recording, step: StepRecord) -> Prompt | None:
    """Returns the request of a model call, or None if it is not stored or cannot be read."""
    provider = provider_of(step)
    if provider is None or not recording.has(step.input):
        return None
    return prompt_in(provider, recording.tree(step.input))


def prompt_in(provider: providers.Provider, request: Tree) -> Prompt:
    return provider.prompt(request["path"].partition("?")[0], request["body"])


def conversation_key(provider: providers.Provider, request: Request) -> str | None:
    """Returns the field of the body that the request holds apart, if that is its conversation."""
    match request.path:
        case ("body", key) if provider.holds_conversation(key):
            return key
    return None


def outline_of(provider: providers.Provider, request: Request) -> Prompt:
    """Reads a request's model, settings and tools. It may lack any of the messages."""
    is_split = conversation_key(provider, request) is not None
    return prompt_in(provider, request.outline if is_split else request.tree())


def requests_of(recording: Recording) -> Iterator[tuple[StepRecord, providers.Provider, Request]]:
    """Yields each model call whose request can be read. A request holds until the next one."""
    requests = RequestReader(recording)
    for step in model_calls(recording.records):
        provider = provider_of(step)
        if provider and recording.has(step.input):
            yield step, provider, requests.read(step.input)


def reply_of(recording: Recording, step: StepRecord) -> Message | None:
    output = recording.tree_or_none(step.output) if step.kind == "model" else None
    provider = provider_of(step)
    if output is None or provider is None:
        return providers.read_message(output)
    body = output["body"]
    if fetch := _fetch_of(recording, step):
        body = (recording.tree_or_none(fetch.output) or output)["body"]
    return provider.reply(body if isinstance(body, str) else serialise(body).decode()).message


def cached_reply_of(recording: Recording, step: StepRecord) -> Message | None:
    """Returns the model's reply that DSPy took from its cache at this step, if it took one."""
    outputs = (dspy_entry(recording, step) or {}).get("outputs")
    if not outputs or not isinstance(outputs, list):
        return None
    output = outputs[0]
    if isinstance(output, dict):
        output = {"text": output.get("text") or "", "tool_calls": output.get("tool_calls")}
    return providers.read_message(output)


def _fetch_of(recording: Recording, step: StepRecord) -> StepRecord | None:
    """Returns the request that brought the reply to a model call in background mode."""
    response_id = step.facts.get("background")
    if response_id is None:
        return None
    later = (other for other in recording.records if other.number > step.number)
    return next((other for other in later if other.facts.get("reply_to") == response_id), None)


def result_text_for(recording: Recording, step: StepRecord) -> str | None:
    """Returns the text that a later model call was given as this tool step's result, if any."""
    arguments = recording.tree_or_none(step.input)
    later = (other for other in recording.records if other.started > (step.ended or step.started))
    for other in later:
        if provider_of(other) is None or not recording.has(other.input):
            continue
        newest: list[ToolResult] = []
        for result in results_in(recording.tree(other.input)["body"]):
            # The results of parallel calls are adjacent. A gap is the reply that asked for them.
            if newest and result.turn < newest[-1].turn - 1:
                break
            newest.append(result)
        for result in newest:
            call = result.call or _call_with_id(recording, result.id, step)
            if call and (call.name, call.arguments) == (step.name, arguments):
                return result.text
    return None


def _call_with_id(recording: Recording, call_id: str, before: StepRecord) -> ToolCall | None:
    """Finds a tool call in earlier replies, since a provider may store the conversation itself."""
    for step in reversed(recording.records):
        reply = reply_of(recording, step) if step.number < before.number else None
        for call in reply.tool_calls if reply else ():
            if call.id == call_id:
                return call
    return None


def meaning_of(recording: Recording, step: StepRecord) -> Tree:
    """Returns a step's output without what differs on every call: ids, dates and framing."""
    if reply := reply_of(recording, step):
        return meaning_of_reply(reply)
    output = recording.tree_or_none(step.output)
    if output and "http_status" in step.facts:
        return {"status": output["status"], "body": output["body"]}
    return output


def meaning_of_reply(reply: Message) -> dict[str, Tree]:
    calls = [{"name": call.name, "arguments": call.arguments} for call in reply.tool_calls]
    return {"tool_calls": calls, "text": reply.text}
