"""The Agent Trajectory Interchange Format, which Harbor defines."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

from runback.interop.traces import Chat, ChatMessage, Trace, TraceStep, microseconds
from runback.interop.trajectories import anthropic
from runback.interop.trajectories.dialogue import Dialogue, content_of, tool_call
from runback.interop.trajectories.shapes import first_record, records, shaped, within, without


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
        with within(place, document=index):
            traces += _traces(record, {})
    return traces


def _traces(record: Any, tags: dict[str, str]) -> Iterator[Trace]:
    """A sub-agent's trajectory is a run of its own, whether it is embedded or in another file."""
    trajectory, dialogue = shaped(record, _Trajectory), Dialogue()
    tools = [anthropic.tool(tool) for tool in trajectory.agent.tool_definitions or ()] or None
    for step, given in zip(trajectory.steps, record["steps"], strict=True):
        chat = Chat(model=step.model_name or trajectory.agent.model_name, tools=tools)
        _take(dialogue, step, chat, without(given, "message", "tool_calls", "source", "step_id"))
    dialogue.warnings += _warnings(trajectory)
    own = trajectory.trajectory_id or trajectory.session_id
    for embedded in trajectory.subagent_trajectories or ():
        with within("In a sub-agent's trajectory"):
            yield from _traces(embedded, without({"parent_session": own}))
    raw = without(record, "steps", "subagent_trajectories")
    tags = {**without({"session": trajectory.session_id}), **tags}
    yield dialogue.trace("atif", trajectory.agent.name, own, tags=tags, raw=raw)


def _take(dialogue: Dialogue, step: _Step, chat: Chat, raw: dict[str, Any]) -> None:
    at, said = microseconds(step.timestamp), anthropic.said(step.message)
    role = "assistant" if step.source == "agent" else step.source
    message: ChatMessage = {"role": role, "content": said}
    if step.tool_calls and role == "assistant":
        calls = step.tool_calls
        message["tool_calls"] = [
            tool_call(c.tool_call_id, c.function_name, c.arguments) for c in calls
        ]
    if isinstance(said, list):
        dialogue.lack("the conversation names an image or a file that is not in the source")
    if step.is_copied_context:
        dialogue.add(message)
        for call_id, content in _paired(step):
            dialogue.add(_heard(call_id, content))
    elif role == "user":
        if not said:
            dialogue.lack("a user's turn is empty in the source")
        dialogue.user(message, at)
    elif role == "system" and not (step.delegations or "context_management" in (step.extra or ())):
        dialogue.add(message)
    elif role == "system" or step.llm_call_count == 0:
        _harness(dialogue, step, at, raw)
    else:
        metrics, chat.reply = step.metrics or _Metrics(), message
        chat.input_tokens, chat.output_tokens = metrics.prompt_tokens, metrics.completion_tokens
        made = dialogue.answer(chat, raw)
        made.started = at
        made.lacks += ["it stands for several model calls"] * ((step.llm_call_count or 1) > 1)
        _observe(dialogue, step)


def _harness(dialogue: Dialogue, step: _Step, at: int | None, raw: dict[str, Any]) -> None:
    """What the harness did by itself, with no model call."""
    given, name = {"message": step.message}, "delegate" if step.delegations else "harness"
    output = [result.content for result in step.results if result.content is not None]
    around = len(dialogue.steps)
    dialogue.steps.append(
        TraceStep(kind="agent", name=name, input=given, output=output, started=at, raw=raw)
    )
    contents = dict(_paired(step))
    for call in step.tool_calls or ():
        made = TraceStep(
            kind="tool", name=call.function_name, input=call.arguments or {}, parent=around
        )
        if call.tool_call_id in contents:
            made.output = contents[call.tool_call_id]
        dialogue.steps.append(made)
    if step.source == "system":
        dialogue.lack("the harness changed the context, and the source does not say what remained")


def _paired(step: _Step) -> list[tuple[str | None, Any]]:
    """Results that name no call go to the calls that have none, counted from the last."""
    named = {result.source_call_id for result in step.results}
    free = [call.tool_call_id for call in step.tool_calls or () if call.tool_call_id not in named]
    unnamed = sum(result.source_call_id is None for result in step.results)
    spare = iter(free[-unnamed:])
    pairs = [(r.source_call_id or next(spare, None), r.content or "") for r in step.results]
    return [(call_id, content) for call_id, content in pairs if call_id or content]


def _heard(call_id: str | None, content: Any) -> ChatMessage:
    role = {"role": "tool", "tool_call_id": call_id} if call_id else {"role": "user"}
    return {**role, "content": content_of(content)}


def _observe(dialogue: Dialogue, step: _Step) -> None:
    pairs, is_shared = _paired(step), any(r.source_call_id is None for r in step.results)
    answered = {call_id for call_id, _ in pairs}
    for call in [call for call in dialogue.open if is_shared and call.call_id not in answered]:
        made = dialogue.result(call.call_id, "")
        made.lacks = ["the source has one result for this call and those after it"]
    for call_id, content in pairs:
        if call_id:
            dialogue.result(call_id, content)
        else:
            dialogue.add(_heard(None, content))


def _warnings(trajectory: _Trajectory) -> Iterator[str]:
    steps = [step for step in trajectory.steps if not step.is_copied_context]
    calling = [step for step in steps if step.source == "agent" and step.llm_call_count != 0]
    if loose := sum(call_id is None for step in calling for call_id, _ in _paired(step)):
        yield f"Results that belong to no tool call are messages, not steps. It has {loose}."
    embedded = len(trajectory.subagent_trajectories or ())
    if (elsewhere := sum(step.delegations for step in steps) - embedded) > 0:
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
