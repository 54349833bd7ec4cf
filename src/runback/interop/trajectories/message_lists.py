"""Lists of messages, bare or inside a request. `speakers` reads the other frameworks' styles."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from msgspec import UNSET, Struct, field

from runback.core.log.vocabulary import StepStatus
from runback.interop.documents import DamagedLine
from runback.interop.traces import Chat, Trace, TraceStep
from runback.interop.trajectories.builder import (
    TraceBuilder,
    check_length,
    message_content,
    tool_call,
    tool_definitions,
    tool_output,
)
from runback.interop.trajectories.speakers import with_role, with_speakers
from runback.interop.trajectories.validation import (
    MalformedFile,
    error_location,
    records,
    validated,
    without,
)
from runback.providers.chat_format import ChatMessage, chat_content
from runback.providers.content import ROLES, Turn, split_turn
from runback.providers.loose import as_str, first, objects, structured

LIST_KEYS = (
    "messages",
    "conversation",
    "history",
    "conversations",
    "chat_history",
    "message_history",
    "contents",
    "trajectory",
    "transcript",
    "turns",
    "dialog",
    "dialogue",
    "chat",
    "log",
)
_SEVERAL_AGENTS = (
    "Several agents speak. Each prompt is the shared conversation, which may not be all that "
    "the agent saw."
)
_SETTINGS = (
    "temperature",
    "top_p",
    "max_tokens",
    "max_completion_tokens",
    "seed",
    "stop",
    "response_format",
    "reasoning_effort",
    "parallel_tool_calls",
)
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking")
_MESSAGE_KEYS = ("role", "content", "tool_calls", "function_call", "tool_call_id", "name")


class Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None

    @property
    def total_input(self) -> int | None:
        """Anthropic counts the cached part of a prompt separately from the rest."""
        if self.prompt_tokens is not None or self.input_tokens is None:
            return self.prompt_tokens
        cached = (self.cache_read_input_tokens or 0) + (self.cache_creation_input_tokens or 0)
        return self.input_tokens + cached

    @property
    def total_output(self) -> int | None:
        return self.output_tokens if self.completion_tokens is None else self.completion_tokens


class _Message(Struct):
    role: str
    content: Any = None
    tool_calls: list[dict[str, Any]] | None = None
    function_call: dict[str, Any] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    refusal: str | None = None
    model: str | None = None
    usage: Usage | None = None
    # `speakers` sets the remaining fields.
    is_context: bool = False
    is_failure: bool = False
    results: list[_Message] = field(default=[], name="separate_results")


class _Content(Struct):
    content: str | list[dict[str, Any]] | None = None


class _Request(Struct):
    model: str | None = None
    system: str | list[dict[str, Any]] | None = None
    tools: list[dict[str, Any]] | None = None
    functions: list[dict[str, Any]] | None = None
    id: str | int | None = None


def read(documents: list[Any]) -> list[Trace] | None:
    intact = (each for each in documents if not isinstance(each, DamagedLine))
    if _is_turn(next(intact, None)):
        return [_trace({}, documents, is_by_line=True)]
    # A document is one conversation, or a list of them.
    wrapped = [[document] if _is_turns(document) else document for document in documents]
    found = list(records(wrapped))
    if not found or _unwrap(found[0][2]) is None:
        return None
    traces = []
    for index, place, record in found:
        with error_location("" if _is_turns(documents[index]) else place, document=index):
            parts = _unwrap(record)
            if parts is None:
                raise MalformedFile("This is not a list of messages, unlike the first record.")
            traces.append(_trace(*parts))
    return traces


def _is_turn(value: Any) -> bool:
    return with_role(value) is not None


def _is_turns(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and _is_turn(value[0])


def _unwrap(record: Any) -> tuple[dict[str, Any], list[Any]] | None:
    """Returns the fields around a record's list of messages, and the list."""
    if not isinstance(record, dict):
        return ({}, record) if _is_turns(record) else None
    key = next((key for key in LIST_KEYS if _is_turns(record.get(key))), None)
    return (without(record, key), record[key]) if key else None


def _trace(wrapper: dict[str, Any], turns: list[Any], *, is_by_line: bool = False) -> Trace:
    check_length(len(turns))
    if isinstance(wrapper.get("tools"), str):
        # ShareGPT keeps the definitions as JSON text.
        wrapper = {**wrapper, "tools": objects(structured(wrapper["tools"]))}
    rewritten = with_speakers(turns, wrapper)
    trace = _trace_as_written(wrapper, rewritten, is_by_line)
    if rewritten == turns:
        return trace
    if any(message.get("source_role") for message in objects(rewritten)):
        trace.warnings.append(_SEVERAL_AGENTS)
        if trace.input is UNSET:
            trace.input = as_str(first(wrapper, "question", "task")) or UNSET
    with suppress(MalformedFile):
        trace.earlier_reading = _trace_as_written(wrapper, turns, is_by_line)
    return trace


def _trace_as_written(wrapper: dict[str, Any], turns: list[Any], is_by_line: bool) -> Trace:
    builder = read_conversation(turns, wrapper, is_by_line=is_by_line)
    request = validated(wrapper, _Request)
    is_anthropic = request.system or any(map(_has_anthropic_blocks, objects(turns)))
    is_interrupted = builder.open_calls or isinstance(turns[-1], DamagedLine)
    return builder.trace(
        "anthropic-messages" if is_anthropic else "openai-messages",
        "conversation",
        status="interrupted" if is_interrupted else "ok",
        tags={} if request.id is None else {"id": str(request.id)},
        raw=wrapper,
    )


def _has_anthropic_blocks(turn: dict[str, Any]) -> bool:
    if turn["role"] not in ("user", "assistant"):
        return False
    return any(block.get("type") in _ANTHROPIC_BLOCKS for block in objects(turn.get("content")))


def read_conversation(
    turns: list[Any], wrapper: dict[str, Any], *, is_by_line: bool = False
) -> TraceBuilder:
    """Reads a list of messages. `wrapper` is the rest of the request that held the list."""
    request = validated(wrapper, _Request)
    builder = TraceBuilder()
    tools = tool_definitions(request.tools or request.functions)
    settings = {key: wrapper[key] for key in _SETTINGS if key in wrapper}
    if request.system:
        builder.add_message({"role": "system", "content": message_content(request.system)})
    for index, fields in enumerate(turns):
        if isinstance(fields, DamagedLine):
            builder.note_damage(fields)
            continue
        if is_by_line:
            location = error_location(document=index)
        else:
            location = error_location(f"Message {index + 1:,}")
        with location:
            _add(builder, fields, Chat(model=request.model, tools=tools, settings=settings))
    return builder


def _add(builder: TraceBuilder, fields: Any, chat: Chat) -> None:
    source = validated(fields, _Message)
    if source.role == "executor":
        _add_execution(builder, source)
        return
    role = ROLES.get(source.role.lower())
    if role is None:
        raise MalformedFile(f"The role {source.role[:60]!r} is not known.")
    if role == "tool":
        for each in source.results or [source]:
            status: StepStatus = "error" if each.is_failure else "ok"
            builder.add_result(each.tool_call_id, each.content, name=each.name, status=status)
        return
    turn = split_turn(validated(fields, _Content).content, fields)
    for result in turn.results:
        builder.add_result(
            result.call_id or None,
            tool_output(result.content),
            name=result.name or None,
            status="error" if result.is_error else "ok",
        )
    message: ChatMessage = {"role": role, "content": chat_content(turn.said)}
    if source.name:
        message["name"] = source.name
    if source.is_context:
        builder.add_message(message)
    elif role == "assistant":
        _complete_reply(message, source, turn)
        usage = source.usage or Usage()
        chat.reply = message
        chat.model = chat.model or source.model
        chat.answered_by = source.model
        chat.input_tokens = usage.total_input
        chat.output_tokens = usage.total_output
        raw = without(fields, *_MESSAGE_KEYS)
        if turn.thoughts:
            raw["thinking"] = [thought.fields for thought in turn.thoughts]
        builder.add_reply(chat, raw={key: value for key, value in raw.items() if value})
    elif role != "user":
        builder.add_message(message)
    elif message["content"] is not None or not turn.results:
        builder.add_user_message(message)


def _add_execution(builder: TraceBuilder, source: _Message) -> None:
    """Adds what a program printed when it ran the code in an agent's message."""
    name = source.name or source.role
    step = TraceStep(kind="tool", name=name, output=tool_output(source.content))
    if builder.messages:
        step.input = {"input": builder.messages[-1]["content"]}
    builder.steps.append(step)
    builder.add_message({"role": "user", "content": message_content(source.content), "name": name})


def _complete_reply(message: ChatMessage, source: _Message, turn: Turn) -> None:
    if message["content"] is None:
        message["content"] = source.refusal
    # A model can write a call with an empty name, but that call still has arguments.
    if not all(call.name or call.has_arguments for call in turn.calls):
        raise MalformedFile("A tool call has neither a name nor arguments.")
    if turn.calls:
        message["tool_calls"] = [
            tool_call(call.id, call.name, call.arguments) for call in turn.calls
        ]
