"""Ties the steps of tools to the calls that a model made of them.

A tracer of the model's library alone sees no tool. The calls are in one reply and the results in
the next prompt, though, which is enough for a step.
"""

from __future__ import annotations

from msgspec import UNSET, Struct

from runback.interop.spans.reading import Reading
from runback.interop.spans.span import Span
from runback.interop.spans.values import structured
from runback.providers.loose import Object

_MAX_OPEN = 256
"""Where prompts were not captured, no call is ever closed."""


class _Call(Struct, eq=False):
    asker: Reading
    id: str | None
    name: str
    arguments: object
    step: Reading | None = None
    result: object = UNSET


def with_calls(steps: list[Reading]) -> list[Reading]:
    if any(step.is_exact for step in steps):
        return steps
    calls: dict[Reading, list[_Call]] = {}
    # Ids can repeat within a run, so a call is open only until a prompt has its result.
    open_calls: list[_Call] = []
    for step in steps:
        if step.kind == "tool":
            _claim(step, open_calls)
        elif step.kind == "model":
            results = _new_results(step.prompt.messages or [])
            for call in reversed(open_calls):
                if results.get(call.id):
                    call.result = results[call.id].pop(0)
            calls[step] = [_call(step, each) for each in (step.answer or {}).get("tool_calls", ())]
            open_calls = [call for call in open_calls[-_MAX_OPEN:] if call.result is UNSET]
            open_calls += calls[step]
    completed = []
    traced = {_name(step) for step in steps if step.kind == "tool"}
    for step in steps:
        completed.append(step)
        for call in calls.get(step, ()):
            if call.step is None and call.result is not UNSET and call.name not in traced:
                completed.append(_untraced(call))
            if call.step:
                call.step.call_id = call.step.call_id or call.id
                for side, value in (("input", call.arguments), ("output", call.result)):
                    if value is not UNSET and (side == "input" or call.step.status == "ok"):
                        call.step.offer_value(side, value)
    return completed


def _name(step: Reading) -> str:
    return step.name or step.span.name


def _call(asker: Reading, call: Object) -> _Call:
    function = call["function"]
    arguments = structured(function.get("arguments", UNSET))
    return _Call(asker, call.get("id"), function["name"], arguments)


def _new_results(messages: list[Object]) -> dict[str | None, list[object]]:
    """Those since the model last spoke, from the latest."""
    results: dict[str | None, list[object]] = {}
    for message in reversed(messages):
        if message["role"] == "assistant":
            break
        if "tool_call_id" in message and message["content"] is not None:
            results.setdefault(message["tool_call_id"], []).append(message["content"])
    return results


def _claim(step: Reading, calls: list[_Call]) -> None:
    free = [call for call in calls if call.step is None]
    named = [call for call in free if call.name == _name(step)]
    if step.call_id:
        found = [call for call in free if call.id == step.call_id]
    elif step.input is UNSET:
        found = named if len(named) == 1 else []
    else:
        found = [call for call in named if call.arguments == step.input]
    if found:
        next(call for call in found if call.asker is found[-1].asker).step = step


def _untraced(call: _Call) -> Reading:
    asker = call.asker.span
    step = call.step = Reading(Span(format=asker.format, trace_id=asker.trace_id, id=""))
    step.kind, step.name, step.status, step.parent = "tool", call.name, "ok", call.asker.parent
    return step
