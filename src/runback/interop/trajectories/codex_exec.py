"""The output of `codex exec --json`.

It has the tool calls and the replies, but no prompts and no times, and it counts tokens by the
turn. So each turn becomes one model step, after the tools that it called.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

from msgspec import Struct

from runback.core.log.vocabulary import StepStatus
from runback.interop.documents import DamagedLine
from runback.interop.traces import Chat, Trace, TraceStep
from runback.interop.trajectories.codex import STATUSES, Counts, warnings_of
from runback.interop.trajectories.validation import (
    error_location,
    events,
    first_record,
    validated,
    without,
)

_STATUSES: dict[str, StepStatus] = {**STATUSES, "in_progress": "unknown"}
_OUTPUTS = ("aggregated_output", "exit_code", "result", "error")
_KEPT_RAW = ("reasoning", "todo_list", "error")
_NOT_TOOLS = ("agent_message", *_KEPT_RAW)


class _Event(Struct):
    type: str
    thread_id: str | None = None
    item: dict[str, Any] | None = None
    usage: Counts | None = None
    error: Any = None


def read(documents: list[Any]) -> list[Trace] | None:
    first_type = first_record(documents).get("type")
    has_lost_start = isinstance(documents[0], DamagedLine) and first_type == "turn.started"
    if first_type != "thread.started" and not has_lost_start:
        return None
    traces: list[Trace] = []
    unread: list[Counter[str]] = []
    items: dict[str, dict[str, Any]] = {}
    if has_lost_start:
        traces.append(Trace(source_id=None, format="codex-exec", name="codex", steps=[]))
        unread.append(Counter())
    for index, place, document in events(documents):
        if isinstance(document, DamagedLine):
            if traces:
                traces[-1].warnings.append(document.warning)
            continue
        with error_location(place, document=index):
            event = validated(document, _Event)
        if event.type == "thread.started":
            _end_turn(traces, items, None)
            unread.append(Counter())
            tags = without({"session": event.thread_id})
            # A resumed thread prints only its new turns under the same id, so the id is not unique.
            traces.append(
                Trace(source_id=None, format="codex-exec", name="codex", steps=[], tags=tags)
            )
        elif event.type == "turn.started":
            traces[-1].status = "interrupted"
        elif event.type in ("turn.completed", "turn.failed"):
            _end_turn(traces, items, event)
        elif event.item:
            item = dict(event.item)
            if event.type != "item.completed":
                item["status"] = "in_progress"
            items[str(item.get("id", len(items)))] = item
        else:
            unread[-1][event.type] += 1
    _end_turn(traces, items, None)
    if isinstance(documents[-1], DamagedLine):
        traces[-1].status = "interrupted"
    for trace, kinds in zip(traces, unread, strict=True):
        trace.warnings += warnings_of(kinds)
    return traces


def _end_turn(traces: list[Trace], items: dict[str, dict[str, Any]], end: _Event | None) -> None:
    """Adds the steps of a turn to the latest trace. `end` is None for an interrupted turn."""
    if not items and not end:
        return
    trace = traces[-1]
    turn = list(items.values())
    items.clear()
    trace.steps += [_tool(item) for item in turn if item.get("type") not in _NOT_TOOLS]
    counts = end.usage if end and end.usage else Counts()
    chat = Chat(input_tokens=counts.input_tokens, output_tokens=counts.output_tokens)
    texts = [str(item.get("text")) for item in turn if item.get("type") == "agent_message"]
    if texts:
        chat.reply = {"role": "assistant", "content": "\n\n".join(texts)}
        trace.output = texts[-1]
    step = TraceStep(kind="model", name="model", chat=chat)
    step.lacks = ["it stands for all the model calls of a turn"]
    step.raw = [item for item in turn if item.get("type") in _KEPT_RAW]
    if end is None:
        trace.status = "interrupted"
        step.status = "unknown"
    elif end.type == "turn.failed":
        trace.status = "failed"
        step.status = "error"
        step.error = str(end.error.get("message") if isinstance(end.error, dict) else end.error)
    else:
        trace.status = "ok"
    trace.steps.append(step)


def _tool(item: dict[str, Any]) -> TraceStep:
    kind = str(item.get("type"))
    status = _STATUSES.get(str(item.get("status")), "ok")
    fields = without(item, "id", "type", "status", *_OUTPUTS)
    step = TraceStep(kind="tool", name=kind, status=status, input=fields)
    output = {key: item[key] for key in _OUTPUTS if item.get(key) is not None}
    if output and status != "unknown":
        step.output = output
    if kind == "web_search":
        step.effect = False
    elif kind == "mcp_tool_call":
        step.name = str(item.get("tool"))
        step.input = item.get("arguments") or {}
        step.raw = without(fields, "tool", "arguments")
    return step
