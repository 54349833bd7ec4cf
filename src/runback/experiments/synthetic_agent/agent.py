"""The loop that every tool-using agent has: ask the model, run its tool calls, hear the user.

The loop follows the recorded turns. While the conversation is as it was recorded, the model's
replies come from the recording, and after that from a live model. No tool is ever run: a tool call
gets the recorded result of the same call, or a replacement's result, or else it ends the fork.
"""

from __future__ import annotations

import json
import os
from typing import Any, NoReturn

from runback import providers
from runback.core.codec import Tree
from runback.core.log.diagnostics import Gap
from runback.core.log.entries import StepRecord
from runback.core.log.timeline import ancestors, reopened
from runback.core.log.usage import model_calls
from runback.core.log.vocabulary import StepKind
from runback.core.outcome import Outcome
from runback.core.replay.modes.imported_fork import ImportedForkMode
from runback.experiments.synthetic_agent.calls import SyntheticCall, inferred_tools, model_call
from runback.experiments.synthetic_agent.turns import (
    RecordedToolCall,
    Turn,
    arguments_of,
    is_same_call,
    messages_of,
    why_unusable,
)
from runback.providers.conversation import Message, ToolCall
from runback.providers.recorded import reply_of
from runback.runtime.base.concurrency import SYNC, run_sync
from runback.runtime.pipeline.begin import begin_step
from runback.runtime.pipeline.executor import run_step
from runback.runtime.pipeline.lifecycle import close_run
from runback.runtime.state.call import Call
from runback.runtime.state.run import RunContext
from runback.runtime.state.task import main_task

_SPARE_CALLS = 20
_NO_RESULT = "has no result in the recording"
_INFERRED = "the trace has no tool schemas, so the model got some that fit its recorded calls"


class SyntheticAgent:
    def __init__(self, run: RunContext, turns: list[Turn]) -> None:
        assert isinstance(run.mode, ImportedForkMode)
        self._run = run
        self._mode = run.mode
        self._recording = run.mode.recording
        self._change = run.mode.change
        self._turns = turns
        self._unused_calls = [
            (index, call) for index, turn in enumerate(turns) for call in turn.calls
        ]
        """The recorded tool calls that the fork has not made yet, each with its turn's index."""
        self._messages = messages_of(self._recording, turns[0].step)
        self._has_begun = False
        self._is_as_recorded = True
        self._has_new_result = False
        """Whether a result since the model's last reply differs from the recorded one."""
        self._last_text = ""
        self._tools: list[dict[str, Tree]] | None = None

    def run(self) -> None:
        # The results of the steps around the position belong to the recording, not to the fork.
        steps = self._recording.timeline.steps
        with self._run.control.lock:
            for enclosing in ancestors(steps, steps[self._change.at]):
                self._run.recorder.write(reopened(enclosing))
        index = 0
        for _ in range(2 * len(self._turns) + _SPARE_CALLS):
            following = self._take_turn(index)
            if following is None:
                self._end()
                return
            index = following
        self._give_up("the model kept calling tools, far longer than in the recording")

    def _take_turn(self, index: int) -> int | None:
        """Returns the index of the recorded turn that the fork has reached, or None at the end."""
        turn = self._turns[index]
        is_before_fork = turn.step.number < self._change.at and not self._has_begun
        reply = turn.reply if is_before_fork else self._ask_model(turn)
        self._has_begun = True
        if reply is None:
            return index + 1
        calls = self._add_reply(reply)
        self._is_as_recorded &= reply == turn.reply
        self._has_new_result = False
        if calls:
            reached = max(self._call_tool(call) for call in calls)
            has_calls_left = any(each == reached for each, _ in self._unused_calls)
            if reached < index or has_calls_left:
                return max(index, reached)
            index = reached
            turn = self._turns[reached]
        elif turn.calls:
            # The model did not make the recorded calls, so the user's next words no longer fit.
            if any(later.human_steps for later in self._turns[index:]):
                self._stop_at("human", "user", _NO_RESULT)
            return None
        self._add_user_messages(turn)
        if self._has_new_result and turn is self._turns[-1]:
            # The recorded model never replied to the last result, but it may reply to a new one.
            self._turns.append(Turn(turn.step, turn.settings, Message("assistant"), []))
        return index + 1 if index + 1 < len(self._turns) else None

    def _add_reply(self, reply: Message) -> list[ToolCall]:
        """Adds the reply to the conversation, and returns its tool calls, each with an id."""
        calls = [
            ToolCall(call.name, call.arguments, call.id or f"call_{len(self._messages)}_{index}")
            for index, call in enumerate(reply.tool_calls)
        ]
        self._messages.append(_assistant_message(reply.text, calls))
        self._last_text = reply.text or self._last_text
        return calls

    def _run_step(self, call: Call, step: StepRecord | None, why_not: str = _NO_RESULT) -> Outcome:
        """Makes a call whose result is in `step`. `why_not` says why there is no such step."""
        self._mode.offered = step
        self._mode.why_not = why_not
        return run_sync(run_step(self._run, begin_step(main_task(self._run), call), SYNC))

    def _ask_model(self, turn: Turn) -> Message | None:
        """Returns None if the call fails as it did in the recording, which then retried it."""
        if self._has_new_result or self._mode.matcher.is_matched(turn.step):
            self._is_as_recorded = False
        if self._is_as_recorded and not why_unusable(self._recording, turn.step):
            self._messages = messages_of(self._recording, turn.step)
        body = self._request_body(turn)
        call = model_call(self._run, self._change, body)
        self._mode.offered = turn.step if self._is_as_recorded else None
        step = begin_step(main_task(self._run), call)
        has_inferred_tools = "tools" in body and "tools" not in turn.settings
        if has_inferred_tools and not step.is_replayed and not self._mode.diagnostics.gaps:
            self._mode.diagnostics.gaps.append(Gap(None, None, _INFERRED))
        parts, error = run_sync(run_step(self._run, step, SYNC))
        self._is_as_recorded &= step.record.origin != "live"
        if step.record.origin == "recorded" and turn.step.status != "ok":
            if turn is not self._turns[-1]:
                return None
            self._give_up("the recording ends with a model call that failed")
        if error is not None:
            self._give_up(f"the model could not be asked ({type(error).__name__}: {error})")
        return self._reply_in(parts, names_model="model" in body or bool(self._change.edit.model))

    def _request_body(self, turn: Turn) -> dict[str, Tree]:
        body = dict(turn.settings)
        body.pop("stream", None)
        body.pop("stream_options", None)
        model = turn.step.facts.get("answered_by") or os.environ.get("RUNBACK_MODEL")
        if "model" not in body and model:
            body["model"] = model
        if "tools" not in body and self._inferred_tools():
            body["tools"] = self._inferred_tools()
        body["messages"] = list(self._messages)
        return body

    def _reply_in(self, parts: list[Any], *, names_model: bool) -> Message:
        head, *chunks = parts
        provider = providers.named("openai.chat")
        assert provider
        reply = provider.reply(b"".join(chunks).decode(errors="replace")).message
        if head.status < 400 and reply:
            return reply
        reason = f"the model's endpoint gave no reply, with status {head.status}"
        if not names_model:
            reason += ". The trace names no model: give `model=` or set RUNBACK_MODEL"
        self._give_up(reason)

    def _inferred_tools(self) -> list[dict[str, Tree]]:
        if self._tools is None:
            steps = model_calls(self._recording.records)
            earlier = [step for step in steps if step.number < self._turns[0].step.number]
            replies = [reply_of(self._recording, step) for step in earlier]
            replies += [turn.reply for turn in self._turns]
            calls = [call for reply in replies if reply for call in reply.tool_calls]
            self._tools = inferred_tools(calls)
        return self._tools

    def _call_tool(self, call: ToolCall) -> int:
        """Adds the call's result, and returns the index of the turn with the same call, or -1."""
        same = (pair for pair in self._unused_calls if is_same_call(pair[1].call, call))
        index, recorded = next(same, (-1, RecordedToolCall(call)))
        if index >= 0:
            self._unused_calls.remove((index, recorded))
        content = self._tool_result(call, recorded)
        self._messages.append({"role": "tool", "tool_call_id": call.id, "content": content})
        return index

    def _tool_result(self, call: ToolCall, recorded: RecordedToolCall) -> Tree:
        step = recorded.step
        seen = recorded.seen
        defect = why_unusable(self._recording, step) if step else None
        if step and step.number < self._change.at:
            if seen is not None:
                return seen
            if defect:
                self._give_up(f"step {step.number} ({step.name}) {defect}")
            return _content(self._recorded_result(step))
        labels = (each.effect for each in self._recording.records if each.name == call.name)
        is_effect = self._run.settings.is_effect(call.name, next(labels, True))
        tool = SyntheticCall("tool", call.name, arguments_of(call), effect=is_effect)
        if seen is not None:
            # Some traces have no step for a tool, and only the next request shows its result.
            tool.simulate = lambda **_: seen
        if defect:
            value, error = self._run_step(tool, None, f"has a recorded step that {defect}")
        else:
            value, error = self._run_step(tool, step)
        result = value if error is None else str(error)
        if step and not defect and result == self._recorded_result(step):
            return _content(result) if seen is None else seen
        self._has_new_result |= seen is None or result != seen
        return _content(result)

    def _recorded_result(self, step: StepRecord) -> Any:
        if step.error:
            return str(self._recording.value(step.error))
        return self._recording.value(step.output) if step.output else None

    def _add_user_messages(self, turn: Turn) -> None:
        """Adds what the next request has besides the reply and the tools' results."""
        human_steps = list(turn.human_steps)
        for message in turn.added:
            if message.get("role") == "user" and human_steps:
                self._messages.append({**message, "content": self._user_input(human_steps.pop(0))})
            elif message.get("role") not in ("assistant", "tool"):
                self._messages.append(message)
        for step in human_steps:
            self._messages.append({"role": "user", "content": self._user_input(step)})

    def _user_input(self, step: StepRecord) -> Tree:
        if step.number < self._change.at:
            return self._recorded_result(step)
        words = self._run_step(SyntheticCall("human", step.name, {}, effect=False), step).unwrap()
        self._has_new_result |= words != self._recorded_result(step)
        return _content(words)

    def _end(self) -> None:
        last = self._turns[-1]
        if any(step.number > last.step.number for step in model_calls(self._recording.records)):
            why_not = "continues in another conversation that only its code has"
            self._stop_at("agent", "agent", why_not)
        value = self._last_text
        closing = self._recording.closing
        if closing and value in ("", last.reply.text) and "value" in self._recording.outcome:
            # The reply is unchanged, and the agent's own code may have added to it.
            value = self._recording.value(closing.outcome)["value"]
        close_run(self._run, {"value": value}, "ok", {})

    def _stop_at(self, kind: StepKind, name: str, why_not: str) -> None:
        """Makes a call that has no recorded result, so that the fork ends at a withheld step."""
        self._run_step(SyntheticCall(kind, name, {}, effect=False), None, why_not)

    def _give_up(self, reason: str) -> NoReturn:
        self._run.control.refuse(Gap(None, None, reason))


def _assistant_message(text: str, calls: list[ToolCall]) -> dict[str, Tree]:
    if not calls:
        return {"role": "assistant", "content": text}
    tool_calls = [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": _text(call.arguments)},
        }
        for call in calls
    ]
    return {"role": "assistant", "content": text or None, "tool_calls": tool_calls}


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _content(value: Any) -> Tree:
    """Returns a value as a message's content, which is text or a list of content parts."""
    if isinstance(value, list) and value and all(map(_is_content_part, value)):
        return value
    return _text(value)


def _is_content_part(value: Any) -> bool:
    return isinstance(value, dict) and value.get("type") in ("text", "image_url")
