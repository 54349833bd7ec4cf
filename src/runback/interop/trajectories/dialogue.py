"""Turns a conversation into steps: each answer is a model call that was asked all before it."""

from __future__ import annotations

import json
from typing import Any

from msgspec import UNSET

from runback.interop.traces import Chat, ChatMessage, Trace, TraceStep
from runback.interop.trajectories.shapes import Malformed

MAX_MESSAGES = 10_000


def tool_call(call_id: str | None, name: str, arguments: Any) -> dict[str, Any]:
    text = (
        arguments if isinstance(arguments, str) else _json({} if arguments is None else arguments)
    )
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": text}}


def arguments_of(call: dict[str, Any]) -> dict[str, Any]:
    """By name. What is no JSON object is one argument, called `input`."""
    given = call["function"].get("arguments") or {}
    try:
        parsed = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        parsed = given
    return parsed if isinstance(parsed, dict) else {"input": given}


def content_of(value: Any) -> Any:
    """A result as the content of a message: text, or a list of parts."""
    is_parts = isinstance(value, list) and all(isinstance(p, dict) and "type" in p for p in value)
    return value if isinstance(value, str) or (value and is_parts) else _json(value)


def _json(value: Any) -> str:
    # Sorted, so that a file that was saved with its keys in another order is the same run.
    return json.dumps(value, ensure_ascii=False, sort_keys=True)


class Dialogue:
    def __init__(self) -> None:
        self.messages: list[ChatMessage] = []
        self.steps: list[TraceStep] = []
        self.warnings: list[str] = []
        self.lacks: list[str] = []
        """What is missing from the conversation, and so from every later request."""
        self.open: list[TraceStep] = []
        """The calls of the latest reply that have no result yet."""
        self._overdue: list[TraceStep] = []
        self._opening: Any = UNSET
        self._closing: Any = UNSET
        self._has_answered = False

    def lack(self, what: str) -> None:
        self.lacks += [what] * (what not in self.lacks)

    def add(self, message: ChatMessage) -> None:
        """A message that is no step: instructions, or context that was copied in."""
        if len(self.messages) >= MAX_MESSAGES:
            raise Malformed(
                f"The conversation is longer than the limit of {MAX_MESSAGES:,} messages."
            )
        self.messages.append(message)

    def user(self, message: ChatMessage, at: int | None = None) -> None:
        """What comes before the first answer is the run's input. A later turn is a step."""
        self.add(message)
        content = message["content"]
        if self._has_answered:
            self.steps.append(
                TraceStep(kind="human", name="user", input={}, output=content, ended=at)
            )
        else:
            self._opening = content

    def answer(self, chat: Chat, raw: Any = UNSET) -> TraceStep:
        """Gives the model's step. Those of the calls in its reply follow it, and are `open`."""
        assert chat.reply is not None
        chat.messages = self.messages[:]
        step = TraceStep(kind="model", name="model", chat=chat, lacks=self.lacks[:], raw=raw)
        self.steps.append(step)
        self._overdue, self.open = self.open + self._overdue, []
        for call in chat.reply.get("tool_calls", ()):
            call["id"] = call["id"] or f"call_{len(self.steps) + 1}"
            name, given = call["function"]["name"], arguments_of(call)
            made = TraceStep(
                kind="tool", name=name, status="unknown", input=given, call_id=call["id"]
            )
            self.steps.append(made)
            self.open.append(made)
        self.add(chat.reply)
        self._has_answered, self._closing = True, chat.reply.get("content") or self._closing
        return step

    def result(
        self, call_id: str | None, content: Any, *, name: str | None = None, status: str = "ok"
    ) -> TraceStep:
        """Ids repeat in real runs, so the latest reply's calls are looked at first."""
        step = self._claim(call_id, name)
        if step is None:
            step = TraceStep(kind="tool", name=name or "tool", call_id=call_id)
            self.steps.append(step)
            self.lack("the conversation has a result without its call")
        step.status = status
        if status == "ok":
            step.output = content
        else:
            step.error = content if isinstance(content, str) else _json(content)
        self.add({"role": "tool", "tool_call_id": step.call_id, "content": content_of(content)})
        return step

    def _claim(self, call_id: str | None, name: str | None) -> TraceStep | None:
        for calls in (self.open, self._overdue):
            for wanted in dict.fromkeys([name, None]):
                for at, step in enumerate(calls):
                    if call_id in (None, step.call_id) and wanted in (None, step.name):
                        return calls.pop(at)
        return None

    def trace(self, format: str, name: str, source_id: str | None = None, **rest: Any) -> Trace:
        return Trace(
            source_id=source_id,
            format=format,
            name=name,
            steps=self.steps,
            input=self._opening,
            output=self._closing,
            warnings=self.warnings,
            **rest,
        )
