"""The conversation around a fork's position, as the recording has it: turn by turn."""

from __future__ import annotations

from dataclasses import dataclass, field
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

_INSTRUCTING = ("system", "developer")


@dataclass(eq=False)
class Answered:
    """One of a reply's tool calls."""

    call: ToolCall
    step: StepRecord | None = None
    seen: Tree = None
    """The result as the model got it, which a framework may have reworded."""


@dataclass(eq=False)
class Turn:
    """A model call, and what came between it and the next of the same conversation."""

    step: StepRecord
    settings: dict[str, Tree]
    """Its request without the messages."""
    reply: Message
    calls: list[Answered]
    people: list[StepRecord] = field(default_factory=list)
    added: list[dict[str, Tree]] = field(default_factory=list)
    """The messages that the next request has and this one does not."""


def shortfall(recording: Recording, step: StepRecord) -> str | None:
    """Why the step is not fit to go on from, if it is not."""
    if (fidelity := step.facts.get("fidelity", "replayable")) != "replayable":
        return f"is {fidelity.replace('_', ' ')}: {step.facts['fidelity_reason']}"
    if not all(recording.has(ref) for ref in (step.input, step.output, step.error) if ref):
        return "has content that was not captured, or has expired"
    return None


def messages_of(recording: Recording, step: StepRecord) -> list[dict[str, Tree]]:
    return _mended(recording.tree(step.input)["body"]["messages"])


def _mended(messages: list[dict[str, Tree]]) -> list[dict[str, Tree]]:
    """Some tracers note one id for a call and another for its result, which providers refuse."""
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


def is_same(one: ToolCall, other: ToolCall) -> bool:
    return one.name == other.name and first_difference(one.arguments, other.arguments) is None


def turns_from(recording: Recording, change: Change) -> list[Turn]:
    """The first is the one that holds the position, or else the first after it."""
    position, models = recording.timeline.steps[change.at], model_calls(recording.records)
    if position.kind in ("tool", "human"):
        _require_whole(recording, position)
        # A sibling tool may have made model calls of its own in between.
        for start in [at for at, step in enumerate(models) if step.number < change.at][:-17:-1]:
            if _may_lead_to(recording, models[start], position):
                _require_whole(recording, models[start])
                turns = _turns(recording, models[start:])
                if position in (*turns[0].people, *(each.step for each in turns[0].calls)):
                    return turns
    if change.result is not None and position not in models:
        raise Error(
            f"The recording does not show how the answer of step {change.at} ({position.name}) got "
            "into a conversation, and an imported run has no code that could put another there.",
            "Fork at a model call, at a tool that a model called, or at a user's turn.",
        )
    if not (later := [step for step in models if step.number >= change.at]):
        raise Error(
            f"Run {recording.id} was imported, and has no model call from step {change.at} on.",
            f"Choose an earlier step: runback show {recording.id}",
        )
    _require_whole(recording, later[0])
    return _turns(recording, later)


def _require_whole(recording: Recording, step: StepRecord) -> None:
    reason = shortfall(recording, step)
    if step.kind == "model" and "endpoint" not in step.facts:
        reason = reason or "is no conversation"
    if reason:
        raise Error(
            f"The fork needs step {step.number} ({step.name}), which {reason}.",
            f"See which steps are whole with: runback show {recording.id}",
        )


def _may_lead_to(recording: Recording, model: StepRecord, position: StepRecord) -> bool:
    reply = reply_of(recording, model)
    if reply is None or position.kind == "human":
        return True
    named = position.facts.get("call_id")
    return any(call.name == position.name or call.id == named for call in reply.tool_calls)


def _turns(recording: Recording, models: list[StepRecord]) -> list[Turn]:
    turns: list[Turn] = []
    said: list[dict[str, Tree]] = []
    for step in (step for step in models if "endpoint" in step.facts):
        last, reply = turns[-1] if turns else None, reply_of(recording, step)
        body = recording.tree(step.input)["body"] if recording.has(step.input) else {}
        messages = _mended(body.pop("messages", []))
        # Instructions may be written anew for each call.
        while messages and messages[0].get("role") in _INSTRUCTING:
            del messages[0]
        if last is None:
            said = messages
        elif messages[: len(said)] == said and (messages != said or last.step.status != "ok"):
            last.added, said = messages[len(said) :], messages
        elif (
            last.calls and reply and step.parent == last.step.parent and shortfall(recording, step)
        ):
            # Some tracers keep only the first prompt. After tool calls, the next is known anyway.
            body = last.settings
        else:
            continue
        reply = reply or Message("assistant")
        turns.append(Turn(step, body, reply, list(map(Answered, reply.tool_calls))))
    ends = [turn.step.number for turn in turns[1:]] + [recording.records[-1].number + 1]
    for turn, end in zip(turns, ends, strict=True):
        between = filter(None, map(recording.step, range(turn.step.number + 1, end)))
        _pair(recording, turn, list(between))
    return turns


def _pair(recording: Recording, turn: Turn, between: list[StepRecord]) -> None:
    models = (at for at, step in enumerate(between) if step.kind == "model")
    turn.people = [step for step in between[: next(models, None)] if step.kind == "human"]
    steps = [step for step in between if step.kind == "tool"]
    results = [message for message in turn.added if message.get("role") == "tool"]
    is_in_order = len(results) == len(turn.calls)
    for each in turn.calls:
        call = each.call

        def likeness(step: StepRecord, call: ToolCall = call) -> tuple[bool, ...]:
            is_named = step.name == call.name
            is_equal = is_named and recording.tree_or_none(step.input) == arguments_of(call)
            return step.facts.get("call_id") == call.id, is_equal, is_named

        if (best := max(steps, key=likeness, default=None)) and any(likeness(best)):
            each.step = steps.pop(steps.index(best))
        fitting = (at for at, m in enumerate(results) if m.get("tool_call_id") == call.id)
        if (at := next(fitting, 0 if is_in_order else None)) is not None:
            each.seen = results.pop(at).get("content")
