"""The loop that every tool-using agent has: ask the model, answer its calls, hear the user."""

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
from runback.experiments.synthetic_agent.calls import Asked, inferred_tools, model_call
from runback.experiments.synthetic_agent.turns import (
    Answered,
    Turn,
    arguments_of,
    is_same,
    messages_of,
    shortfall,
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
_NO_ANSWER = "has no answer in the recording"
_INFERRED = "the trace has no tool schemas, so the model got some that fit its recorded calls"


class StandIn:
    def __init__(self, run: RunContext, turns: list[Turn]) -> None:
        assert isinstance(run.mode, ImportedForkMode)
        self._run, self._mode, self._turns = run, run.mode, turns
        self._recording, self._change = run.mode.recording, run.mode.change
        self._unanswered = [(at, each) for at, turn in enumerate(turns) for each in turn.calls]
        self._messages = messages_of(self._recording, turns[0].step)
        self._is_as_recorded, self._has_begun = True, False
        self._has_news = False
        """Whether an answer since the model's last reply differs from the recorded one."""
        self._text = ""
        self._tools: list[dict[str, Tree]] | None = None

    def run(self) -> None:
        # What the steps around the position answered belongs to the recording, not to the fork.
        steps = self._recording.timeline.steps
        with self._run.control.lock:
            for around in ancestors(steps, steps[self._change.at]):
                self._run.recorder.write(reopened(around))
        at = 0
        for _ in range(2 * len(self._turns) + _SPARE_CALLS):
            if (following := self._take_turn(at)) is None:
                return self._end()
            at = following
        self._give_up("the model went on calling tools, far longer than in the recording")

    def _take_turn(self, at: int) -> int | None:
        """Gives the recorded turn that the fork has then come to, or None at the end."""
        turn = self._turns[at]
        is_before = turn.step.number < self._change.at and not self._has_begun
        reply, self._has_begun = turn.reply if is_before else self._ask(turn), True
        if reply is None:
            return at + 1
        calls = [
            ToolCall(call.name, call.arguments, call.id or f"call_{len(self._messages)}_{index}")
            for index, call in enumerate(reply.tool_calls)
        ]
        self._messages.append(_spoken(reply.text, calls))
        self._text = reply.text or self._text
        self._is_as_recorded &= reply == turn.reply
        self._has_news = False
        if calls:
            reached = max(self._answer(call) for call in calls)
            is_waiting = any(place == reached for place, _ in self._unanswered)
            if reached < at or is_waiting:
                return max(at, reached)
            at, turn = reached, self._turns[reached]
        elif turn.calls:
            # The user's next words answered something else.
            if any(later.people for later in self._turns[at:]):
                self._stop_at("human", "user", _NO_ANSWER)
            return None
        self._hear(turn)
        if self._has_news and turn is self._turns[-1]:
            # What the recording ends with went unanswered, but something else need not.
            self._turns.append(Turn(turn.step, turn.settings, Message("assistant"), []))
        return at + 1 if at + 1 < len(self._turns) else None

    def _take(self, call: Call, step: StepRecord | None, why_not: str = _NO_ANSWER) -> Outcome:
        self._mode.offered, self._mode.why_not = step, why_not
        return run_sync(run_step(self._run, begin_step(main_task(self._run), call), SYNC))

    def _ask(self, turn: Turn) -> Message | None:
        """None if the call fails as it did in the recording, which then tried again."""
        self._is_as_recorded &= not (self._has_news or self._mode.matcher.is_matched(turn.step))
        if self._is_as_recorded and not shortfall(self._recording, turn.step):
            self._messages = messages_of(self._recording, turn.step)
        body = {k: v for k, v in turn.settings.items() if k not in ("stream", "stream_options")}
        name = turn.step.facts.get("answered_by") or os.environ.get("RUNBACK_MODEL")
        if "model" not in body and name:
            body["model"] = name
        if inferred := "tools" not in body and self._inferred_tools():
            body["tools"] = inferred
        call = model_call(self._run, self._change, {**body, "messages": self._messages[:]})
        self._mode.offered = turn.step if self._is_as_recorded else None
        step = begin_step(main_task(self._run), call)
        if inferred and not step.is_replayed and not self._mode.diagnostics.gaps:
            self._mode.diagnostics.gaps.append(Gap(None, None, _INFERRED))
        parts, error = run_sync(run_step(self._run, step, SYNC))
        self._is_as_recorded &= step.record.origin != "live"
        if step.record.origin == "recorded" and turn.step.status != "ok":
            if turn is not self._turns[-1]:
                return None
            self._give_up("the recording ends with a model call that failed")
        if error is not None:
            self._give_up(f"the model could not be asked ({type(error).__name__}: {error})")
        return self._reply(parts, is_named="model" in body or bool(self._change.edit.model))

    def _reply(self, parts: list[Any], *, is_named: bool) -> Message:
        text, dialect = b"".join(parts[1:]).decode(errors="replace"), providers.named("openai.chat")
        reply = dialect and dialect.reply(text).message
        if parts[0].status < 400 and reply:
            return reply
        advice = (
            "" if is_named else ". The trace names no model: give `model=` or set RUNBACK_MODEL"
        )
        self._give_up(f"the model's endpoint gave no reply, with status {parts[0].status}{advice}")

    def _inferred_tools(self) -> list[dict[str, Tree]]:
        if self._tools is None:
            steps = model_calls(self._recording.records)
            earlier = [step for step in steps if step.number < self._turns[0].step.number]
            replies = [reply_of(self._recording, step) for step in earlier]
            replies += [turn.reply for turn in self._turns]
            self._tools = inferred_tools(c for each in replies if each for c in each.tool_calls)
        return self._tools

    def _answer(self, call: ToolCall) -> int:
        """Gives the recorded turn that made the same call, or -1."""
        same = (pair for pair in self._unanswered if is_same(pair[1].call, call))
        place, recorded = next(same, (-1, Answered(call)))
        if place >= 0:
            self._unanswered.remove((place, recorded))
        content = self._result(call, recorded)
        self._messages.append({"role": "tool", "tool_call_id": call.id, "content": content})
        return place

    def _result(self, call: ToolCall, recorded: Answered) -> Tree:
        step, seen = recorded.step, recorded.seen
        lack = step and shortfall(self._recording, step)
        if step and step.number < self._change.at:
            if lack and seen is None:
                self._give_up(f"step {step.number} ({step.name}) {lack}")
            return _content(self._given(step)) if seen is None else seen
        known = (each.effect for each in self._recording.records if each.name == call.name)
        acts = self._run.settings.is_effect(call.name, next(known, True))
        asked = Asked("tool", call.name, arguments_of(call), effect=acts)
        if seen is not None:
            # Some traces have no step for a tool, and only the next request shows its result.
            asked.simulate = lambda **_: seen
        why_not = f"has a recorded step that {lack}" if lack else _NO_ANSWER
        value, error = self._take(asked, None if lack else step, why_not)
        result = value if error is None else str(error)
        if step and not lack and result == self._given(step):
            return _content(result) if seen is None else seen
        self._has_news |= seen is None or result != seen
        return _content(result)

    def _given(self, step: StepRecord) -> Any:
        ref = step.error or step.output
        value = self._recording.value(ref) if ref else None
        return str(value) if step.error else value

    def _hear(self, turn: Turn) -> None:
        """What the next request adds besides the reply and the results: mostly the user's words."""
        people = list(turn.people)
        for message in turn.added:
            if message.get("role") == "user" and people:
                self._messages.append({**message, "content": self._words(people.pop(0))})
            elif message.get("role") not in ("assistant", "tool"):
                self._messages.append(message)
        for step in people:
            self._messages.append({"role": "user", "content": self._words(step)})

    def _words(self, step: StepRecord) -> Tree:
        if step.number < self._change.at:
            return self._given(step)
        words = self._take(Asked("human", step.name, {}, effect=False), step).unwrap()
        self._has_news |= words != self._given(step)
        return _content(words)

    def _end(self) -> None:
        last = self._turns[-1]
        if any(step.number > last.step.number for step in model_calls(self._recording.records)):
            self._stop_at(
                "agent", "agent", "goes on in another conversation that only its code has"
            )
        # The agent's own code may have dressed the last reply up.
        closing, outcome = self._recording.closing, {"value": self._text}
        is_same_answer = self._text in ("", last.reply.text) and "value" in self._recording.outcome
        if closing and is_same_answer:
            outcome["value"] = self._recording.value(closing.outcome)["value"]
        close_run(self._run, outcome, "ok", {})

    def _stop_at(self, kind: StepKind, name: str, why_not: str) -> None:
        self._take(Asked(kind, name, {}, effect=False), None, why_not)

    def _give_up(self, reason: str) -> NoReturn:
        self._run.control.refuse(Gap(None, None, reason))


def _spoken(text: str, calls: list[ToolCall]) -> dict[str, Tree]:
    if not calls:
        return {"role": "assistant", "content": text}
    made = [
        {
            "id": c.id,
            "type": "function",
            "function": {"name": c.name, "arguments": _text(c.arguments)},
        }
        for c in calls
    ]
    return {"role": "assistant", "content": text or None, "tool_calls": made}


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _content(value: Any) -> Tree:
    parts = value if isinstance(value, list) else []
    is_parts = all(isinstance(p, dict) and p.get("type") in ("text", "image_url") for p in parts)
    return value if parts and is_parts else _text(value)
