"""Lists of messages in OpenAI's or Anthropic's style: bare, or inside a request."""

from __future__ import annotations

from typing import Any, Literal

from msgspec import Struct

from runback.interop.traces import Chat, ChatMessage, Trace
from runback.interop.trajectories import anthropic
from runback.interop.trajectories.dialogue import Dialogue, tool_call
from runback.interop.trajectories.shapes import Malformed, records, shaped, within, without

_LISTS = ("messages", "conversation", "history")
_SETTINGS = (
    *("temperature", "top_p", "max_tokens", "max_completion_tokens", "seed", "stop"),
    *("response_format", "reasoning_effort", "parallel_tool_calls"),
)
_SENT = ("role", "content", "tool_calls", "function_call", "tool_call_id", "name")


class _Function(Struct):
    name: str
    arguments: Any = None


class _Call(Struct):
    function: _Function
    id: str | None = None


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None

    @property
    def sent(self) -> int | None:
        """Anthropic counts the cached part of a prompt beside the rest."""
        if self.prompt_tokens is not None or self.input_tokens is None:
            return self.prompt_tokens
        cached = (self.cache_read_input_tokens or 0) + (self.cache_creation_input_tokens or 0)
        return self.input_tokens + cached

    @property
    def generated(self) -> int | None:
        return self.output_tokens if self.completion_tokens is None else self.completion_tokens


class _Turn(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Any = None
    tool_calls: list[_Call] | None = None
    function_call: _Function | None = None
    tool_call_id: str | None = None
    name: str | None = None
    refusal: str | None = None
    model: str | None = None
    usage: _Usage | None = None


class _Content(Struct):
    content: str | list[dict[str, Any]] | None = None


class _Request(Struct):
    model: str | None = None
    system: str | list[dict[str, Any]] | None = None
    tools: list[dict[str, Any]] | None = None
    functions: list[dict[str, Any]] | None = None
    id: str | int | None = None


def read(documents: list[Any]) -> list[Trace] | None:
    if _is_turn(documents[0]):
        return [_trace({}, documents, is_by_line=True)]
    # A document is one conversation, or a list of them.
    wrapped = [[document] if _is_turns(document) else document for document in documents]
    found = list(records(wrapped))
    if not found or _unwrap(found[0][2]) is None:
        return None
    traces = []
    for index, place, record in found:
        with within("" if _is_turns(documents[index]) else place, document=index):
            if (parts := _unwrap(record)) is None:
                raise Malformed("This is no list of messages, as the first one is.")
            traces.append(_trace(*parts))
    return traces


def _is_turn(value: Any) -> bool:
    return (
        isinstance(value, dict) and "role" in value and bool({"content", "tool_calls"} & {*value})
    )


def _is_turns(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and _is_turn(value[0])


def _unwrap(record: Any) -> tuple[dict[str, Any], list[Any]] | None:
    if not isinstance(record, dict):
        return ({}, record) if _is_turns(record) else None
    key = next((key for key in _LISTS if _is_turns(record.get(key))), None)
    return (without(record, key), record[key]) if key else None


def _trace(wrapper: dict[str, Any], turns: list[Any], *, is_by_line: bool = False) -> Trace:
    dialogue, request = converse(turns, wrapper, is_by_line=is_by_line), shaped(wrapper, _Request)
    spoken = (turn for turn in turns if turn["role"] in ("user", "assistant"))
    style = "anthropic" if request.system or any(map(anthropic.is_in, spoken)) else "openai"
    return dialogue.trace(
        f"{style}-messages",
        "conversation",
        status="interrupted" if dialogue.open else "ok",
        tags={} if request.id is None else {"id": str(request.id)},
        raw=wrapper,
    )


def converse(turns: list[Any], wrapper: dict[str, Any], *, is_by_line: bool = False) -> Dialogue:
    request, dialogue = shaped(wrapper, _Request), Dialogue()
    tools = [anthropic.tool(tool) for tool in request.tools or request.functions or ()] or None
    settings = {key: wrapper[key] for key in _SETTINGS if key in wrapper}
    if request.system:
        with within("In `system`"):
            dialogue.add({"role": "system", "content": anthropic.said(request.system)})
    for index, given in enumerate(turns):
        with within(document=index) if is_by_line else within(f"Message {index + 1:,}"):
            _take(dialogue, given, Chat(model=request.model, tools=tools, settings=settings))
    return dialogue


def _take(dialogue: Dialogue, given: Any, chat: Chat) -> None:
    turn = shaped(given, _Turn)
    if turn.role in ("tool", "function"):
        dialogue.result(turn.tool_call_id, turn.content, name=turn.name)
        return
    content = anthropic.split(shaped(given, _Content).content)
    message: ChatMessage = {"role": turn.role, "content": content.said}
    if turn.name:
        message["name"] = turn.name
    for result in content.results:
        status = "error" if result.is_error else "ok"
        dialogue.result(result.tool_use_id, anthropic.said(result.content) or "", status=status)
    if turn.role == "assistant":
        legacy = [_Call(turn.function_call)] if turn.function_call else []
        own = [
            tool_call(c.id, c.function.name, c.function.arguments)
            for c in turn.tool_calls or legacy
        ]
        if calls := own + content.calls:
            message["tool_calls"] = calls
        message["content"] = turn.refusal if content.said is None else content.said
        usage = turn.usage or _Usage()
        chat.reply, chat.model, chat.answered_by = message, chat.model or turn.model, turn.model
        chat.input_tokens, chat.output_tokens = usage.sent, usage.generated
        rest = {**without(given, *_SENT), "thinking": content.thoughts or given.get("thinking")}
        dialogue.answer(chat, raw={key: value for key, value in rest.items() if value})
    elif turn.role != "user":
        dialogue.add(message)
    elif content.said is not None or not content.results:
        dialogue.user(message)
