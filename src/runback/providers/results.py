"""Finds the results of tool calls in a request, and puts another text in the place of one.

Results are read from the end of the conversation backwards, so that a caller who wants only the
newest does not pay for the rest. The providers' shapes do not overlap, so one reader serves all.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from runback.providers.content import block_messages, chat_message, text_of
from runback.providers.conversation import ToolCall, ToolResult
from runback.providers.loose import Object, as_dict, as_list, as_str, objects, parse, show
from runback.providers.openai_responses import call_of

_TURN_KEYS = ("messages", "input", "contents")
_GEMINI_RESULT_KEYS = ("functionResponse", "function_response")


def turns_of(request: Object) -> list[Any]:
    return as_list(request.get(_turns_key(request)))


def results_in(request: Object, *, reach: int | None = None) -> Iterator[ToolResult]:
    """The results that a request tells the model, latest first, each with its call if the request
    repeats that. The search ends after `reach` turns in a row that have no result or call."""
    turns = turns_of(request)
    results: list[ToolResult] = []
    calls: list[ToolCall] = []
    quiet = 0
    for index in reversed(range(len(turns))):
        turn = as_dict(turns[index])
        more_results = _results_of(turn, index)
        more_calls = _calls_of(turn) if results and not more_results else []
        quiet = 0 if more_results or more_calls else quiet + 1
        if reach is not None and quiet > reach:
            break
        results += reversed(more_results)
        calls += reversed(more_calls)
        if results and len(calls) >= len(results):
            yield from reversed(_paired(results[::-1], calls[::-1]))
            results, calls = [], []
    yield from reversed(_paired(results[::-1], calls[::-1]))


def with_result(request: Object, result: ToolResult, text: str) -> Object:
    """A copy of the request in which this result reads `text`, and reports no error."""
    turns = list(turns_of(request))
    turn = turns[result.turn]
    if result.part is None:
        turns[result.turn] = _with_text(turn, text)
    else:
        key = "parts" if "parts" in turn else "content"
        parts = _parts_of(turn)
        parts[result.part] = _with_text(parts[result.part], text)
        turns[result.turn] = {**turn, key: parts}
    return {**request, _turns_key(request): turns}


def _turns_key(request: Object) -> str:
    return next((key for key in _TURN_KEYS if key in request), "")


def _parts_of(turn: Object) -> list[Any]:
    parts = turn.get("parts", turn.get("content"))
    return [parts] if isinstance(parts, dict) else list(as_list(parts))


def _gemini_key(part: Object) -> str | None:
    return next((key for key in _GEMINI_RESULT_KEYS if as_dict(part.get(key))), None)


def _is_output_item(turn: Object) -> bool:
    return as_str(turn.get("type")).endswith("_output") and "call_id" in turn


def _results_of(turn: Object, index: int) -> list[ToolResult]:
    if _is_output_item(turn):
        output = turn.get("output")
        is_content = isinstance(output, list) and all("type" in each for each in objects(output))
        text = text_of(output, "tool") if is_content else show(output)
        return [ToolResult(text, as_str(turn["call_id"]), "", index)]
    if turn.get("role") in ("tool", "function") and "parts" not in turn:
        content = turn.get("content")
        text = show(content) if isinstance(content, dict) else text_of(content, "tool")
        return [ToolResult(text, as_str(turn.get("tool_call_id")), as_str(turn.get("name")), index)]
    results = []
    for place, part in enumerate(map(as_dict, _parts_of(turn))):
        if part.get("type") == "tool_result":
            text, call_id = text_of(part.get("content"), "tool"), as_str(part.get("tool_use_id"))
            is_error = part.get("is_error") is True
            results.append(ToolResult(text, call_id, "", index, place, is_error))
        elif key := _gemini_key(part):
            given = part[key]
            text, call_id = show(given.get("response")), as_str(given.get("id"))
            results.append(ToolResult(text, call_id, as_str(given.get("name")), index, place))
    return results


def _calls_of(turn: Object) -> list[ToolCall]:
    if "parts" in turn:
        parts = objects(_parts_of(turn))
        found = objects([part.get("functionCall") or part.get("function_call") for part in parts])
        return [
            ToolCall(as_str(call.get("name")), call.get("args") or {}, as_str(call.get("id")))
            for call in found
        ]
    if turn.get("call_id"):
        return [call_of(turn)]
    if turn.get("role") != "assistant":
        return []
    calls = chat_message(turn, "assistant").tool_calls
    return list(calls or block_messages("assistant", turn.get("content"))[-1].tool_calls)


def _paired(results: list[ToolResult], calls: list[ToolCall]) -> list[ToolResult]:
    """Where ids are missing or repeated, results are taken to be in the order of their calls."""
    paired = []
    for result in results:
        for place, call in enumerate(calls):
            ids_differ = result.id and call.id and result.id != call.id
            if not ids_differ and result.name in ("", call.name):
                result = replace(result, name=call.name, call=calls.pop(place))
                break
        paired.append(result)
    return paired


def _with_text(holder: Object, text: str) -> Object:
    if key := _gemini_key(holder):
        response = parse(text, default=text)
        if not isinstance(response, dict):
            # Gemini takes only an object, so agents wrap other values under a key of their choice.
            old = as_dict(holder[key].get("response"))
            wrapper = "output" if list(old) == ["output"] else "result"
            response = {wrapper: response if isinstance(response, list) else text}
        return {**holder, key: {**holder[key], "response": response}}
    if _is_output_item(holder):
        is_text = holder["type"] not in ("shell_call_output", "computer_call_output")
        return {**holder, "output": text if is_text else parse(text, default=text)}
    changed = {**holder, "content": text}
    changed.pop("is_error", None)
    return changed
