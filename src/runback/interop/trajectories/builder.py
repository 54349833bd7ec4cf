"""Turns a conversation into steps. Each reply is a model call whose prompt is all before it."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from msgspec import UNSET

from runback.core.log.vocabulary import StepStatus
from runback.interop.documents import DamagedLine
from runback.interop.traces import Chat, Prefix, Trace, TraceStep
from runback.interop.trajectories.validation import MalformedFile
from runback.providers.calls import declared_tools
from runback.providers.chat_format import (
    ChatContent,
    ChatMessage,
    chat_call,
    chat_content,
    chat_tool,
)
from runback.providers.content import read_parts
from runback.providers.loose import Object, as_str, objects

MAX_MESSAGES = 10_000


class Position(NamedTuple):
    """A point in a conversation, from which it can continue in another way."""

    messages: Prefix
    lacks: tuple[str, ...]


def check_length(message_count: int) -> None:
    if message_count > MAX_MESSAGES:
        raise MalformedFile(
            f"The conversation is longer than the limit of {MAX_MESSAGES:,} messages.",
            "Split it into shorter conversations.",
        )


def tool_output(content: Any) -> Any:
    """Content blocks are converted. Any other value is the tool's own data, and is kept."""
    if content is None:
        return ""
    if objects(content) == content:
        return message_content(content) or ""
    return content


def message_content(content: object) -> ChatContent:
    """Converts any provider's content to the content of a chat message."""
    return chat_content(read_parts(content))


def result_content(result: Any) -> Any:
    """Converts a tool's result to the content of a chat message: text, or a list of parts."""
    is_parts = isinstance(result, list) and all(
        isinstance(part, dict) and "type" in part for part in result
    )
    return result if result and is_parts else _as_text(result)


def tool_call(call_id: str | None, name: str, arguments: Any) -> Object:
    return chat_call(call_id, name, _as_text({} if arguments is None else arguments))


def tool_definitions(entries: list[Object] | None) -> list[Object] | None:
    """Wraps flat definitions as chat completions do. Any other definition is kept as it is."""
    tools: list[Object] = []
    for entry in entries or ():
        if as_str(entry.get("name")) and "function" not in entry:
            tools += map(chat_tool, declared_tools(entry))
        else:
            tools.append(entry)
    return tools or None


def _arguments_by_name(call: Object) -> Object:
    """Arguments that are not a JSON object count as one argument, called `input`."""
    text = call["function"]["arguments"]
    if not text:
        return {}
    try:
        arguments = json.loads(text)
    except (ValueError, RecursionError):
        arguments = None
    return arguments if isinstance(arguments, dict) else {"input": text}


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    # Keys are sorted, so that a file that was saved with them in another order is the same run.
    return json.dumps(value, ensure_ascii=False, sort_keys=True)


class TraceBuilder:
    """Takes the messages of a conversation in order, and makes the steps of its trace."""

    def __init__(self) -> None:
        self.messages: list[ChatMessage] = []
        """Earlier prompts share this list, so it is appended to or replaced, and never edited."""
        self.steps: list[TraceStep] = []
        self.warnings: list[str] = []
        self.lacks: list[str] = []
        """What is missing from the conversation, and so from every later request."""
        self.open_calls: list[TraceStep] = []
        """The calls of the latest reply that have no result yet."""
        self._earlier_open_calls: list[TraceStep] = []
        self._run_input: Any = UNSET
        self._run_output: Any = UNSET
        self._has_reply = False

    def note_missing(self, description: str) -> None:
        if description not in self.lacks:
            self.lacks.append(description)

    def warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)

    def note_damage(self, damage: DamagedLine) -> None:
        self.note_missing(damage.description)
        self.warn(damage.warning)

    def position(self) -> Position:
        return Position(Prefix(self.messages), tuple(self.lacks))

    def return_to(self, position: Position | None) -> None:
        """Continues the conversation from an earlier position, or from nothing. Steps stay."""
        if position is None:
            position = Position(Prefix([]), ())
        messages = position.messages
        if messages.whole is not self.messages or len(messages) < len(self.messages):
            self.messages = list(messages)
        self.lacks = list(position.lacks)

    def forget_steps(self) -> None:
        """Makes all that came so far copied context, which is in the prompts but is no step."""
        self.steps = []
        self.open_calls = []
        self._earlier_open_calls = []
        self._run_input = UNSET
        self._run_output = UNSET
        self._has_reply = False

    def add_failed_call(self, error: str) -> TraceStep:
        """Adds a model step that got no reply, and returns it."""
        chat = Chat(messages=Prefix(self.messages))
        step = TraceStep(kind="model", name="model", status="error", chat=chat, error=error)
        step.lacks = self.lacks[:]
        self.steps.append(step)
        self._has_reply = True
        return step

    def add_message(self, message: ChatMessage) -> None:
        """Adds a message that makes no step, such as instructions or copied context."""
        check_length(len(self.messages) + 1)
        self.messages.append(message)

    def add_user_message(self, message: ChatMessage, time: int | None = None) -> None:
        """Before the first reply, a user's message is the run's input. After it, it is a step."""
        self.add_message(message)
        content = message["content"]
        if self._has_reply:
            step = TraceStep(kind="human", name="user", input={}, output=content, ended=time)
            self.steps.append(step)
        else:
            self._run_input = content

    def add_reply(self, chat: Chat, raw: Any = UNSET) -> TraceStep:
        """Adds a model step and returns it. A step for each tool call in the reply follows it."""
        assert chat.reply is not None
        chat.messages = Prefix(self.messages)
        step = TraceStep(kind="model", name="model", chat=chat, lacks=self.lacks[:], raw=raw)
        self.steps.append(step)
        self._earlier_open_calls = self.open_calls + self._earlier_open_calls
        self.open_calls = []
        for call in chat.reply.get("tool_calls", ()):
            call["id"] = call["id"] or f"call_{len(self.steps) + 1}"
            tool_step = TraceStep(
                kind="tool",
                name=call["function"]["name"],
                status="unknown",
                input=_arguments_by_name(call),
                call_id=call["id"],
            )
            self.steps.append(tool_step)
            self.open_calls.append(tool_step)
        self.add_message(chat.reply)
        self._has_reply = True
        self._run_output = chat.reply.get("content") or self._run_output
        return step

    def add_result(
        self,
        call_id: str | None,
        content: Any,
        *,
        name: str | None = None,
        status: StepStatus = "ok",
    ) -> TraceStep:
        """Gives a result to the step of its call, and returns that step."""
        step = self._take_open_call(call_id, name)
        if step is None:
            step = TraceStep(kind="tool", name=name or "tool", call_id=call_id)
            self.steps.append(step)
            self.note_missing("the conversation has a result without its call")
        step.status = status
        if status == "ok":
            step.output = content
        else:
            step.error = _as_text(content)
        self.add_message(
            {"role": "tool", "tool_call_id": step.call_id, "content": result_content(content)}
        )
        return step

    def _take_open_call(self, call_id: str | None, name: str | None) -> TraceStep | None:
        """Ids repeat in real runs, so the latest reply comes first, and then the name decides."""
        for calls in (self.open_calls, self._earlier_open_calls):
            for wanted_name in (name, None):
                for index, step in enumerate(calls):
                    if call_id in (None, step.call_id) and wanted_name in (None, step.name):
                        return calls.pop(index)
        return None

    def trace(self, format: str, name: str, source_id: str | None = None, **rest: Any) -> Trace:
        return Trace(
            source_id=source_id,
            format=format,
            name=name,
            steps=self.steps,
            input=self._run_input,
            output=self._run_output,
            warnings=self.warnings,
            **rest,
        )
