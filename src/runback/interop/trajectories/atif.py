"""The Agent Trajectory Interchange Format, which Harbor defines."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

from runback.interop.traces import Chat, Trace, TraceStep, microseconds
from runback.interop.trajectories.builder import (
    TraceBuilder,
    message_content,
    result_content,
    tool_call,
    tool_definitions,
)
from runback.interop.trajectories.validation import (
    error_location,
    first_record,
    records,
    validated,
    without,
)
from runback.providers.chat_format import ChatMessage


class _Call(Struct):
    function_name: str
    tool_call_id: str | None = None
    arguments: Any = None


class _Result(Struct):
    source_call_id: str | None = None
    content: Any = None
    subagent_trajectory_ref: list[dict[str, Any]] | None = None


class _Observation(Struct):
    results: list[_Result] = []


class _Metrics(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Step(Struct):
    source: Literal["system", "user", "agent"]
    message: str | list[dict[str, Any]] | None = None
    timestamp: str | None = None
    model_name: str | None = None
    tool_calls: list[_Call] | None = None
    observation: _Observation | None = None
    metrics: _Metrics | None = None
    llm_call_count: int | None = None
    is_copied_context: bool | None = None
    extra: dict[str, Any] | None = None

    @property
    def results(self) -> list[_Result]:
        return self.observation.results if self.observation else []

    @property
    def delegations(self) -> int:
        return sum(len(result.subagent_trajectory_ref or ()) for result in self.results)


class _Agent(Struct):
    name: str = "agent"
    model_name: str | None = None
    tool_definitions: list[dict[str, Any]] | None = None


class _Totals(Struct):
    total_prompt_tokens: int | None = None
    total_completion_tokens: int | None = None


class _Trajectory(Struct):
    steps: list[_Step]
    agent: _Agent
    session_id: str | None = None
    trajectory_id: str | None = None
    final_metrics: _Totals | None = None
    continued_trajectory_ref: str | None = None
    subagent_trajectories: list[dict[str, Any]] | None = None


def read(documents: list[Any]) -> list[Trace] | None:
    if not str(first_record(documents).get("schema_version")).startswith("ATIF"):
        return None
    traces: list[Trace] = []
    for index, place, record in records(documents):
        with error_location(place, document=index):
            traces += _traces(record, {})
    return traces


def _traces(record: Any, tags: dict[str, str]) -> Iterator[Trace]:
    """A sub-agent's trajectory is a run of its own, whether it is embedded or in another file."""
    trajectory = validated(record, _Trajectory)
    builder = TraceBuilder()
    tools = tool_definitions(trajectory.agent.tool_definitions)
    for step, fields in zip(trajectory.steps, record["steps"], strict=True):
        chat = Chat(model=step.model_name or trajectory.agent.model_name, tools=tools)
        _add_step(
            builder, step, chat, without(fields, "message", "tool_calls", "source", "step_id")
        )
    builder.warnings += _warnings(trajectory)
    source_id = trajectory.trajectory_id or trajectory.session_id
    for embedded in trajectory.subagent_trajectories or ():
        with error_location("In a sub-agent's trajectory"):
            yield from _traces(embedded, without({"parent_session": source_id}))
    raw = without(record, "steps", "subagent_trajectories")
    tags = {**without({"session": trajectory.session_id}), **tags}
    yield builder.trace("atif", trajectory.agent.name, source_id, tags=tags, raw=raw)


def _add_step(builder: TraceBuilder, step: _Step, chat: Chat, raw: dict[str, Any]) -> None:
    time = microseconds(step.timestamp)
    content = message_content(step.message)
    role = "assistant" if step.source == "agent" else step.source
    message: ChatMessage = {"role": role, "content": content}
    if step.tool_calls and role == "assistant":
        message["tool_calls"] = [
            tool_call(call.tool_call_id, call.function_name, call.arguments)
            for call in step.tool_calls
        ]
    if isinstance(content, list):
        builder.note_missing("the conversation names an image or a file that is not in the source")
    if step.is_copied_context:
        builder.add_message(message)
        for call_id, result in _results_by_call(step):
            builder.add_message(_result_message(call_id, result))
    elif role == "user":
        if not content:
            builder.note_missing("a user's turn is empty in the source")
        builder.add_user_message(message, time)
    elif role == "system" and not (step.delegations or "context_management" in (step.extra or ())):
        builder.add_message(message)
    elif role == "system" or step.llm_call_count == 0:
        _add_harness_step(builder, step, time, raw)
    else:
        metrics = step.metrics or _Metrics()
        chat.reply = message
        chat.input_tokens = metrics.prompt_tokens
        chat.output_tokens = metrics.completion_tokens
        model_step = builder.add_reply(chat, raw)
        model_step.started = time
        if (step.llm_call_count or 1) > 1:
            model_step.lacks.append("it stands for several model calls")
        _add_results(builder, step)


def _add_harness_step(
    builder: TraceBuilder, step: _Step, time: int | None, raw: dict[str, Any]
) -> None:
    """Adds what the harness did by itself, with no model call."""
    parent = len(builder.steps)
    builder.steps.append(
        TraceStep(
            kind="agent",
            name="delegate" if step.delegations else "harness",
            input={"message": step.message},
            output=[result.content for result in step.results if result.content is not None],
            started=time,
            raw=raw,
        )
    )
    results = dict(_results_by_call(step))
    for call in step.tool_calls or ():
        tool_step = TraceStep(
            kind="tool", name=call.function_name, input=call.arguments or {}, parent=parent
        )
        if call.tool_call_id in results:
            tool_step.output = results[call.tool_call_id]
        builder.steps.append(tool_step)
    if step.source == "system":
        builder.note_missing(
            "the harness changed the context, and the source does not say what remained"
        )


def _results_by_call(step: _Step) -> list[tuple[str | None, Any]]:
    """Returns each result with the id of its call.

    Results that name no call go to the last of the calls that have no result.
    """
    named = {result.source_call_id for result in step.results}
    free = [call.tool_call_id for call in step.tool_calls or () if call.tool_call_id not in named]
    unnamed = sum(result.source_call_id is None for result in step.results)
    spare_ids = iter(free[-unnamed:])
    pairs = []
    for result in step.results:
        call_id = result.source_call_id or next(spare_ids, None)
        if call_id or result.content:
            pairs.append((call_id, result.content or ""))
    return pairs


def _result_message(call_id: str | None, content: Any) -> ChatMessage:
    """A result that belongs to no call reaches the model as a user's message."""
    if not call_id:
        return {"role": "user", "content": result_content(content)}
    return {"role": "tool", "tool_call_id": call_id, "content": result_content(content)}


def _add_results(builder: TraceBuilder, step: _Step) -> None:
    pairs = _results_by_call(step)
    if any(result.source_call_id is None for result in step.results):
        answered = {call_id for call_id, _ in pairs}
        unanswered = [call for call in builder.open_calls if call.call_id not in answered]
        for call in unanswered:
            tool_step = builder.add_result(call.call_id, "")
            tool_step.lacks = ["the source has one result for this call and those after it"]
    for call_id, content in pairs:
        if call_id:
            builder.add_result(call_id, content)
        else:
            builder.add_message(_result_message(None, content))


def _warnings(trajectory: _Trajectory) -> Iterator[str]:
    steps = [step for step in trajectory.steps if not step.is_copied_context]
    calling = [step for step in steps if step.source == "agent" and step.llm_call_count != 0]
    loose = sum(call_id is None for step in calling for call_id, _ in _results_by_call(step))
    if loose:
        yield f"Results that belong to no tool call are messages, not steps. It has {loose}."
    embedded = len(trajectory.subagent_trajectories or ())
    elsewhere = sum(step.delegations for step in steps) - embedded
    if elsewhere > 0:
        yield f"Sub-agents in other files are runs of their own. It names {elsewhere}."
    if trajectory.continued_trajectory_ref:
        yield "It continues in another file, which is a run of its own."
    stated = trajectory.final_metrics or _Totals()
    metrics = [step.metrics for step in calling if step.metrics]
    for side, total, counted in (
        ("input", stated.total_prompt_tokens, sum(m.prompt_tokens or 0 for m in metrics)),
        ("output", stated.total_completion_tokens, sum(m.completion_tokens or 0 for m in metrics)),
    ):
        if total is not None and total != counted:
            yield f"It states {total:,} {side} tokens in all, and its own steps have {counted:,}."
