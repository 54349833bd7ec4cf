"""Finds the results of tool calls in a request, and replaces the text of a result.

Results are read from the end of the conversation backwards, so that a caller who wants only the
newest does not pay for the rest. The providers' shapes do not overlap, so one reader handles all.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from runback.providers.content import read_call, split_turn, text_of
from runback.providers.conversation import ToolCall, ToolResult
from runback.providers.gemini_interactions import text_in
from runback.providers.loose import Object, as_dict, as_list, as_str, objects, parse, show
from runback.providers.openai_responses import call_of

_TURN_KEYS = ("messages", "input", "contents")
_GEMINI_RESULT_KEYS = ("functionResponse", "function_response")


def turns_of(request: Object) -> list[Any]:
    turns = request.get(_turns_key(request))
    # Google's APIs take a lone object where they expect a list.
    return [turns] if isinstance(turns, dict) else as_list(turns)


def results_in(request: Object, *, reach: int | None = None) -> Iterator[ToolResult]:
    """Yields the tool results in a request, latest first.

    Each result comes with its call, if the request repeats the call. The search ends after `reach`
    messages in a row that have neither a result nor a call.
    """
    turns = turns_of(request)
    results: list[ToolResult] = []
    calls: list[ToolCall] = []
    turns_without_tools = 0
    for index in reversed(range(len(turns))):
        turn = as_dict(turns[index])
        more_results = _results_of(turn, index)
        more_calls = _calls_of(turn) if results and not more_results else []
        turns_without_tools = 0 if more_results or more_calls else turns_without_tools + 1
        if reach is not None and turns_without_tools > reach:
            break
        results += reversed(more_results)
        calls += reversed(more_calls)
        if results and len(calls) >= len(results):
            yield from reversed(_paired(results[::-1], calls[::-1]))
            results = []
            calls = []
    yield from reversed(_paired(results[::-1], calls[::-1]))


def with_result(request: Object, result: ToolResult, text: str) -> Object:
    """Returns a copy of the request in which this result is `text` and is not an error."""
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
    if turn.get("type") == "function_result":
        call_id = as_str(turn.get("call_id"))
        is_error = turn.get("is_error") is True
        return [ToolResult(text_in(turn), call_id, as_str(turn.get("name")), index, None, is_error)]
    if turn.get("role") in ("tool", "function") and "parts" not in turn:
        content = turn.get("content")
        text = show(content) if isinstance(content, dict) else text_of(content, "tool")
        name = as_str(turn.get("name") or turn.get("tool_name"))
        return [ToolResult(text, as_str(turn.get("tool_call_id")), name, index)]
    results = []
    for position, part in enumerate(map(as_dict, _parts_of(turn))):
        if part.get("type") == "tool_result":
            text = text_of(part.get("content"), "tool")
            call_id = as_str(part.get("tool_use_id"))
            is_error = part.get("is_error") is True
            results.append(ToolResult(text, call_id, "", index, position, is_error))
        elif block := as_dict(part.get("toolResult")):
            text = text_of(block.get("content"), "tool")
            call_id = as_str(block.get("toolUseId"))
            is_error = block.get("status") == "error"
            results.append(ToolResult(text, call_id, "", index, position, is_error))
        elif key := _gemini_key(part):
            given = part[key]
            text = show(given.get("response"))
            call_id = as_str(given.get("id"))
            results.append(ToolResult(text, call_id, as_str(given.get("name")), index, position))
    return results


def _calls_of(turn: Object) -> list[ToolCall]:
    if "parts" in turn:
        return [call.parsed() for call in split_turn(turn["parts"]).calls]
    if turn.get("call_id"):
        return [call_of(turn)]
    if turn.get("type") == "function_call":
        return [read_call(turn).parsed()]
    if turn.get("role") != "assistant":
        return []
    return [call.parsed() for call in split_turn(turn.get("content"), turn).calls]


def _paired(results: list[ToolResult], calls: list[ToolCall]) -> list[ToolResult]:
    """Gives each result its call. Where ids are missing or repeated, the order decides."""
    paired = []
    for result in results:
        for position, call in enumerate(calls):
            ids_differ = result.id and call.id and result.id != call.id
            if not ids_differ and result.name in ("", call.name):
                result = replace(result, name=call.name, call=calls.pop(position))
                break
        paired.append(result)
    return paired


def _with_bedrock_text(result: Object, text: str) -> Object:
    value = parse(text)
    was_json = any("json" in block for block in objects(result.get("content")))
    block = {"json": value} if was_json and isinstance(value, dict) else {"text": text}
    changed = {**result, "content": [block]}
    # Some models refuse a result that has a status.
    if "status" in result:
        changed["status"] = "success"
    return changed


def _with_text(item: Object, text: str) -> Object:
    if result := as_dict(item.get("toolResult")):
        return {**item, "toolResult": _with_bedrock_text(result, text)}
    if key := _gemini_key(item):
        response = parse(text, default=text)
        if not isinstance(response, dict):
            # Gemini takes only an object, so agents wrap other values under a key of their choice.
            old = as_dict(item[key].get("response"))
            wrapper = "output" if list(old) == ["output"] else "result"
            response = {wrapper: response if isinstance(response, list) else text}
        return {**item, key: {**item[key], "response": response}}
    if _is_output_item(item):
        is_text = item["type"] not in ("shell_call_output", "computer_call_output")
        return {**item, "output": text if is_text else parse(text, default=text)}
    key = "result" if item.get("type") == "function_result" else "content"
    changed = {**item, key: text}
    changed.pop("is_error", None)
    return changed
