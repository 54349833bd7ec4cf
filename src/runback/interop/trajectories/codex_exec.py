"""What `codex exec --json` prints. It has the tools and the answers, but no prompt and no times,
and counts tokens by the turn. So a turn is one model step, after the tools that it called."""

from __future__ import annotations

from collections import Counter
from typing import Any

from msgspec import UNSET, Struct

from runback.interop.traces import Chat, Trace, TraceStep
from runback.interop.trajectories.codex import STATUSES, Counts, warnings_of
from runback.interop.trajectories.shapes import first_record, records, shaped, within, without

_STATUSES = {**STATUSES, "in_progress": "unknown"}
_OUTPUTS = ("aggregated_output", "exit_code", "result", "error")
_NO_TOOLS = ("agent_message", "reasoning", "todo_list", "error")


class _Event(Struct):
    type: str
    thread_id: str | None = None
    item: dict[str, Any] | None = None
    usage: Counts | None = None
    error: Any = None


def read(documents: list[Any]) -> list[Trace] | None:
    if first_record(documents).get("type") != "thread.started":
        return None
    traces: list[Trace] = []
    unread: list[Counter[str]] = []
    items: dict[str, dict[str, Any]] = {}
    for index, place, document in records(documents):
        with within(place, document=index):
            event = shaped(document, _Event)
        if event.type == "thread.started":
            _end_turn(traces, items, None)
            unread.append(Counter())
            tags = without({"session": event.thread_id})
            # A resumed thread prints only its new turns under the same id, so that is no run's id.
            traces.append(
                Trace(source_id=None, format="codex-exec", name="codex", steps=[], tags=tags)
            )
        elif event.type == "turn.started":
            traces[-1].status = "interrupted"
        elif event.type in ("turn.completed", "turn.failed"):
            _end_turn(traces, items, event)
        elif event.item:
            status = {"status": "in_progress"} if event.type != "item.completed" else {}
            items[str(event.item.get("id", len(items)))] = {**event.item, **status}
        else:
            unread[-1][event.type] += 1
    _end_turn(traces, items, None)
    for trace, kinds in zip(traces, unread, strict=True):
        trace.warnings += warnings_of(kinds)
    return traces


def _end_turn(traces: list[Trace], items: dict[str, dict[str, Any]], end: _Event | None) -> None:
    if not (items or end):
        return
    trace, turn = traces[-1], list(items.values())
    items.clear()
    trace.steps += [_tool(item) for item in turn if item.get("type") not in _NO_TOOLS]
    texts = [str(item.get("text")) for item in turn if item.get("type") == "agent_message"]
    counts = (end and end.usage) or Counts()
    chat = Chat(input_tokens=counts.input_tokens, output_tokens=counts.output_tokens)
    step = TraceStep(kind="model", name="model", chat=chat, status="ok" if end else "unknown")
    step.lacks = ["it stands for all the model calls of a turn"]
    step.raw = [item for item in turn if item.get("type") in _NO_TOOLS[1:]]
    if texts:
        chat.reply, trace.output = {"role": "assistant", "content": "\n\n".join(texts)}, texts[-1]
    trace.status = "ok" if end else "interrupted"
    if end and end.type == "turn.failed":
        message = end.error.get("message") if isinstance(end.error, dict) else end.error
        trace.status, step.status, step.error = "failed", "error", str(message)
    trace.steps.append(step)


def _tool(item: dict[str, Any]) -> TraceStep:
    kind, status = str(item.get("type")), _STATUSES.get(str(item.get("status")), "ok")
    given = without(item, "id", "type", "status", *_OUTPUTS)
    output = {key: item[key] for key in _OUTPUTS if item.get(key) is not None}
    is_mcp = kind == "mcp_tool_call"
    return TraceStep(
        kind="tool",
        name=str(item.get("tool")) if is_mcp else kind,
        status=status,
        input=item.get("arguments") or {} if is_mcp else given,
        output=output if output and status != "unknown" else UNSET,
        effect=False if kind == "web_search" else None,
        raw=without(given, "tool", "arguments") if is_mcp else UNSET,
    )
