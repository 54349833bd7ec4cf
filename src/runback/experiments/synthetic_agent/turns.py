"""Rebuilds the conversation around a fork's position from an imported run, turn by turn.

A trace is a flat list of steps, and may mix several conversations. A model call belongs to the
conversation if its messages extend those of the call before. The tool steps between two such calls
are then paired with the tool calls in the first call's reply.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from runback.core.codec import Tree
from runback.core.compare.difference import first_difference
from runback.core.errors import Error
from runback.core.log.entries import StepRecord
from runback.core.log.recording import Recording
from runback.core.log.usage import model_calls
from runback.core.replay.changes import Change
from runback.providers.conversation import Message, ToolCall
from runback.providers.recorded import reply_of

_INSTRUCTION_ROLES = ("system", "developer")
_MAX_MODEL_CALLS_BACK = 16


@dataclass(eq=False)
class RecordedToolCall:
    """A tool call in a model's reply, with the step that carried it out if the trace has one."""

    call: ToolCall
    step: StepRecord | None = None
    seen: Tree = None
    """The result as the model got it, which a framework may have reworded."""


@dataclass(eq=False)
class Turn:
    """A model call, and what came between it and the next of the same conversation."""

    step: StepRecord
    settings: dict[str, Tree]
    """The request without the messages."""
    reply: Message
    calls: list[RecordedToolCall]
    human_steps: list[StepRecord] = field(default_factory=list)
    added: list[dict[str, Tree]] = field(default_factory=list)
    """The messages that the next request has and this one does not."""


def why_unusable(recording: Recording, step: StepRecord) -> str | None:
    """Says why a fork cannot continue from the step, or returns None if it can."""
    fidelity = step.facts.get("fidelity", "replayable")
    if fidelity != "replayable":
        return f"is {fidelity.replace('_', ' ')}: {step.facts['fidelity_reason']}"
    if not all(recording.has(ref) for ref in (step.input, step.output, step.error) if ref):
        return "has content that was not captured, or has expired"
    return None


def messages_of(recording: Recording, step: StepRecord) -> list[dict[str, Tree]]:
    return _with_matching_ids(recording.tree(step.input)["body"]["messages"])


def _with_matching_ids(messages: list[dict[str, Tree]]) -> list[dict[str, Tree]]:
    """Gives each tool result its call's id. Some tracers record two ids, which providers refuse."""
    unanswered: list[Tree] = []
    for message in messages:
        if message.get("role") != "tool":
            unanswered = [call.get("id") for call in message.get("tool_calls") or ()]
        elif message.get("tool_call_id") in unanswered:
            unanswered.remove(message.get("tool_call_id"))
        elif unanswered:
            message["tool_call_id"] = unanswered.pop(0)
    return messages


def arguments_of(call: ToolCall) -> dict[str, Any]:
    return call.arguments if isinstance(call.arguments, dict) else {"input": call.arguments}


def is_same_call(one: ToolCall, other: ToolCall) -> bool:
    return one.name == other.name and first_difference(one.arguments, other.arguments) is None


def turns_from(recording: Recording, change: Change) -> list[Turn]:
    """Returns the turns from the one that holds the fork's position, or else from the next."""
    position = recording.timeline.steps[change.at]
    models = model_calls(recording.records)
    if position.kind in ("tool", "human"):
        _require_usable(recording, position)
        # The latest model call may be another tool's own, so earlier calls are tried too.
        earlier = [index for index, step in enumerate(models) if step.number < change.at]
        for start in reversed(earlier[-_MAX_MODEL_CALLS_BACK:]):
            if _may_lead_to(recording, models[start], position):
                _require_usable(recording, models[start])
                turns = _turns(recording, models[start:])
                if position in (*turns[0].human_steps, *(call.step for call in turns[0].calls)):
                    return turns
    if change.result is not None and position not in models:
        raise Error(
            f"The recording does not show how the result of step {change.at} ({position.name}) got "
            "into a conversation, and an imported run has no code that could put another there.",
            "Fork at a model call, at a tool that a model called, or at a user's turn.",
        )
    later = [step for step in models if step.number >= change.at]
    if not later:
        raise Error(
            f"Run {recording.id} was imported, and has no model call from step {change.at} on.",
            f"Choose an earlier step: runback show {recording.id}",
        )
    _require_usable(recording, later[0])
    return _turns(recording, later)


def _require_usable(recording: Recording, step: StepRecord) -> None:
    reason = why_unusable(recording, step)
    if step.kind == "model" and "endpoint" not in step.facts:
        reason = reason or "is not a conversation"
    if reason:
        raise Error(
            f"The fork needs step {step.number} ({step.name}), which {reason}.",
            f"See which steps are complete with: runback show {recording.id}",
        )


def _may_lead_to(recording: Recording, model: StepRecord, position: StepRecord) -> bool:
    reply = reply_of(recording, model)
    if reply is None or position.kind == "human":
        return True
    named = position.facts.get("call_id")
    return any(call.name == position.name or call.id == named for call in reply.tool_calls)


def _turns(recording: Recording, models: list[StepRecord]) -> list[Turn]:
    """Returns the turns of the conversation that the first of these model calls belongs to."""
    turns: list[Turn] = []
    so_far: list[dict[str, Tree]] = []
    for step in models:
        if "endpoint" not in step.facts:
            continue
        reply = reply_of(recording, step)
        body = recording.tree(step.input)["body"] if recording.has(step.input) else {}
        messages = _with_matching_ids(body.pop("messages", []))
        # The instructions may be written anew for each call, so they are not compared.
        while messages and messages[0].get("role") in _INSTRUCTION_ROLES:
            del messages[0]
        if not turns:
            so_far = messages
        elif _continues(turns[-1], so_far, messages):
            turns[-1].added = messages[len(so_far) :]
            so_far = messages
        elif reply and _follows_tool_calls(turns[-1], step) and why_unusable(recording, step):
            # Some tracers keep only the first prompt. After tool calls, the next is known anyway.
            body = turns[-1].settings
        else:
            continue
        reply = reply or Message("assistant")
        turns.append(Turn(step, body, reply, list(map(RecordedToolCall, reply.tool_calls))))
    ends = [turn.step.number for turn in turns[1:]] + [recording.records[-1].number + 1]
    for turn, end in zip(turns, ends, strict=True):
        between = map(recording.step, range(turn.step.number + 1, end))
        _attach_steps(recording, turn, [step for step in between if step])
    return turns


def _continues(last: Turn, so_far: list[dict[str, Tree]], messages: list[dict[str, Tree]]) -> bool:
    """Whether a request extends the conversation, or retries a call that failed."""
    if messages == so_far:
        return last.step.status != "ok"
    return messages[: len(so_far)] == so_far


def _follows_tool_calls(last: Turn, step: StepRecord) -> bool:
    return bool(last.calls) and step.parent == last.step.parent


def _attach_steps(recording: Recording, turn: Turn, between: list[StepRecord]) -> None:
    """Finds the turn's human steps, and the step and the result of each of its tool calls."""
    for step in between:
        if step.kind == "model":
            break
        if step.kind == "human":
            turn.human_steps.append(step)
    tool_steps = [step for step in between if step.kind == "tool"]
    results = [message for message in turn.added if message.get("role") == "tool"]
    has_result_for_each = len(results) == len(turn.calls)
    for recorded in turn.calls:
        likeness = partial(_likeness, recording, recorded.call)
        best = max(tool_steps, key=likeness, default=None)
        if best and any(likeness(best)):
            tool_steps.remove(best)
            recorded.step = best
        ids = [result.get("tool_call_id") for result in results]
        if recorded.call.id in ids:
            recorded.seen = results.pop(ids.index(recorded.call.id)).get("content")
        elif has_result_for_each:
            recorded.seen = results.pop(0).get("content")


def _likeness(recording: Recording, call: ToolCall, step: StepRecord) -> tuple[bool, bool, bool]:
    """Ranks a step as the one that carried out a call: by id, then arguments, then name."""
    has_name = step.name == call.name
    has_arguments = has_name and recording.tree_or_none(step.input) == arguments_of(call)
    return step.facts.get("call_id") == call.id, has_arguments, has_name
