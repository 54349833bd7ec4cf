"""Reads recorded model steps as conversations, whatever their dialect."""

from __future__ import annotations

from runback import providers
from runback.core.codec import Tree, serialise
from runback.core.log.entries import StepRecord
from runback.core.log.recording import Recording
from runback.providers.conversation import Message, Prompt, ToolCall, ToolResult
from runback.providers.results import results_in


def _dialect(step: StepRecord) -> providers.Provider | None:
    return providers.named(step.name) if step.kind == "model" and "endpoint" in step.facts else None


def prompt_of(recording: Recording, step: StepRecord) -> Prompt | None:
    if (dialect := _dialect(step)) is None or not recording.has(step.input):
        return None
    request = recording.tree(step.input)
    return dialect.prompt(request["path"].partition("?")[0], request["body"])


def reply_of(recording: Recording, step: StepRecord) -> Message | None:
    output = recording.glance(step.output) if step.kind == "model" else None
    if output is None or (dialect := _dialect(step)) is None:
        return providers.read_message(output)
    body = output["body"]
    return dialect.reply(body if isinstance(body, str) else serialise(body).decode()).message


def told_for(recording: Recording, step: StepRecord) -> str | None:
    """The text that a model was told as the result of this tool step, if one was."""
    arguments = recording.glance(step.input)
    later = (other for other in recording.records if other.started > (step.ended or step.started))
    for other in later:
        if _dialect(other) is None or not recording.has(other.input):
            continue
        newest: list[ToolResult] = []
        for result in results_in(recording.tree(other.input)["body"]):
            # Parallel results lie side by side, and a gap is the answer that asked for them.
            if newest and result.turn < newest[-1].turn - 1:
                break
            newest.append(result)
        for result in newest:
            call = result.call or _call_with_id(recording, result.id, step)
            if call and (call.name, call.arguments) == (step.name, arguments):
                return result.text
    return None


def _call_with_id(recording: Recording, call_id: str, before: StepRecord) -> ToolCall | None:
    """For a request that does not repeat the calls, because the provider keeps the conversation."""
    for step in reversed(recording.records):
        reply = reply_of(recording, step) if step.number < before.number else None
        for call in reply.tool_calls if reply else ():
            if call.id == call_id:
                return call
    return None


def meaning_of(recording: Recording, step: StepRecord) -> Tree:
    """A step's output without what differs on every call: ids, dates and framing."""
    if reply := reply_of(recording, step):
        calls = [{"name": call.name, "arguments": call.arguments} for call in reply.tool_calls]
        return {"tool_calls": calls, "text": reply.text}
    output = recording.glance(step.output)
    if output and "http_status" in step.facts:
        return {"status": output["status"], "body": output["body"]}
    return output
