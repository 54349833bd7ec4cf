"""Matches tool steps to the calls that a model asked for, and adds the steps that are missing.

A tracer that instruments only the model's library sees no tools. But the calls are in one reply and
their results are in the next prompt, which is enough to make a step.
"""

from __future__ import annotations

from msgspec import UNSET, Struct

from runback.interop.spans.parsed_span import ParsedSpan
from runback.interop.spans.span import Span
from runback.providers.loose import Object, structured

_MAX_OPEN = 256
"""Bounds the search for a call. If prompts were not captured, no call ever gets its result."""


class _Call(Struct, eq=False):
    model_step: ParsedSpan
    id: str | None
    name: str
    arguments: object
    step: ParsedSpan | None = None
    result: object = UNSET


def with_calls(steps: list[ParsedSpan]) -> list[ParsedSpan]:
    if any(step.is_native for step in steps):
        return steps
    calls = _matched_calls(steps)
    traced_tools = {_name(step) for step in steps if step.kind == "tool"}
    completed = []
    for step in steps:
        completed.append(step)
        for call in calls.get(step, ()):
            if call.step is None and call.result is not UNSET and call.name not in traced_tools:
                call.step = _untraced_step(call)
                completed.append(call.step)
            if call.step:
                _fill_in(call.step, call)
    return completed


def _matched_calls(steps: list[ParsedSpan]) -> dict[ParsedSpan, list[_Call]]:
    """Returns the calls of each model step, with their results and tool steps where known."""
    calls: dict[ParsedSpan, list[_Call]] = {}
    # Ids can repeat within a run, so a call is open only until a prompt has its result.
    open_calls: list[_Call] = []
    for step in steps:
        if step.kind == "tool":
            _match(step, open_calls)
        elif step.kind == "model":
            results = _new_results(step.prompt.messages or [])
            for call in reversed(open_calls):
                if results.get(call.id):
                    call.result = results[call.id].pop(0)
            calls[step] = [_call(step, each) for each in (step.answer or {}).get("tool_calls", ())]
            open_calls = [call for call in open_calls[-_MAX_OPEN:] if call.result is UNSET]
            open_calls += calls[step]
    return calls


def _fill_in(step: ParsedSpan, call: _Call) -> None:
    step.call_id = step.call_id or call.id
    if call.arguments is not UNSET:
        step.offer_value("input", call.arguments)
    if call.result is not UNSET and step.status == "ok":
        step.offer_value("output", call.result)


def _name(step: ParsedSpan) -> str:
    return step.name or step.span.name


def _call(model_step: ParsedSpan, call: Object) -> _Call:
    function = call["function"]
    arguments = structured(function.get("arguments", UNSET))
    return _Call(model_step, call.get("id"), function["name"], arguments)


def _new_results(messages: list[Object]) -> dict[str | None, list[object]]:
    """Returns the tool results since the model's last message, by call id, latest first."""
    results: dict[str | None, list[object]] = {}
    for message in reversed(messages):
        if message["role"] == "assistant":
            break
        if "tool_call_id" in message and message["content"] is not None:
            results.setdefault(message["tool_call_id"], []).append(message["content"])
    return results


def _match(step: ParsedSpan, calls: list[_Call]) -> None:
    """Assigns a tool step to the first call that fits it, in the latest reply that has one."""
    unmatched = [call for call in calls if call.step is None]
    same_name = [call for call in unmatched if call.name == _name(step)]
    if step.call_id:
        candidates = [call for call in unmatched if call.id == step.call_id]
    elif step.input is UNSET:
        candidates = same_name if len(same_name) == 1 else []
    else:
        candidates = [call for call in same_name if call.arguments == step.input]
    if candidates:
        latest = candidates[-1].model_step
        call = next(call for call in candidates if call.model_step is latest)
        call.step = step


def _untraced_step(call: _Call) -> ParsedSpan:
    model_span = call.model_step.span
    step = ParsedSpan(Span(format=model_span.format, trace_id=model_span.trace_id, id=""))
    step.kind = "tool"
    step.name = call.name
    step.parent = call.model_step.parent
    return step
