"""The session files that Codex keeps, one event a line.

Messages are there twice, as events and as the items that the model saw, and only the items are
read. Nothing marks the end of a reply but what follows it: a count, a result or a user's turn.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple

from runback.interop.traces import Chat, ChatMessage, Trace, TraceStep, microseconds
from runback.interop.trajectories.anthropic import said
from runback.interop.trajectories.codex import STATUSES, Counts, warnings_of
from runback.interop.trajectories.dialogue import Dialogue, content_of, tool_call
from runback.interop.trajectories.shapes import first_record, records, shaped, within, without

_UNSEEN = ("ghost_snapshot",)
"""Items that Codex keeps for itself, and never sends."""
_ENDINGS = {
    **dict.fromkeys(("task_started", "turn_started", "turn_aborted"), "interrupted"),
    **dict.fromkeys(("task_complete", "turn_complete"), "ok"),
}


class _Line(Struct):
    type: str
    payload: Any = None
    timestamp: str | None = None

    @property
    def fields(self) -> dict[str, Any]:
        """A line of a type that is not known may have any payload."""
        with within("In `payload`"):
            return shaped(self.payload, dict[str, Any])


class _Item(Struct):
    type: str
    role: str = "user"
    content: str | list[dict[str, Any]] | None = None
    name: str | None = None
    call_id: str | None = None
    arguments: Any = None
    input: Any = None
    action: Any = None
    output: Any = None

    @property
    def is_result(self) -> bool:
        return self.type.endswith("_output")

    @property
    def is_call(self) -> bool:
        """A call without an id is one that the provider carried out itself."""
        return self.type.endswith("_call") and self.call_id is not None

    @property
    def tool(self) -> str:
        return self.name or self.type.removesuffix("_call")

    def call(self) -> dict[str, Any]:
        free_text = None if self.input is None else {"input": self.input}
        return tool_call(self.call_id, self.tool, self.arguments or free_text or self.action)


class _Info(Struct):
    last_token_usage: Counts
    total_token_usage: Counts | None = None

    def repeats(self, earlier: _Info) -> bool:
        """A count is sent again with each change of the rate limits."""
        ours, theirs = self.total_token_usage, earlier.total_token_usage
        if ours and theirs and None not in (*astuple(ours), *astuple(theirs)):
            return ours == theirs
        return self.last_token_usage == earlier.last_token_usage


def read(documents: list[Any]) -> list[Trace] | None:
    if first_record(documents).get("type") != "session_meta":
        return None
    sessions: list[_Session] = []
    for index, place, document in records(documents):
        with within(place, document=index):
            line = shaped(document, _Line)
            if line.type == "session_meta" and not (sessions and sessions[-1].includes(line)):
                sessions.append(_Session(line.fields))
            else:
                sessions[-1].take(line)
    return [session.trace() for session in sessions]


class _Session:
    def __init__(self, meta: dict[str, Any]) -> None:
        self._meta, self._dialogue = meta, Dialogue()
        self._model: str | None = None
        self._reply: list[tuple[_Item, int | None]] = []
        self._unread: list[dict[str, Any]] = []
        self._unknown: Counter[str] = Counter()
        self._uncounted: Chat | None = None
        self._info: _Info | None = None
        self._statuses: dict[str, str] = {}
        self._status = "ok"
        given = meta.get("base_instructions") or meta.get("instructions")
        text = given.get("text") if isinstance(given, dict) else given
        self._instructions = [{"role": "system", "content": text}] if text else []
        self._dialogue.messages = self._instructions[:]
        if not text:
            self._dialogue.lack("the source lacks the instructions")

    def includes(self, meta: _Line) -> bool:
        """A session that was forked starts with a copy of its parent's lines. Any other second
        heading is that of another file, joined to this one."""
        return meta.fields.get("id") == self._meta.get("id") or not self._dialogue.steps

    def take(self, line: _Line) -> None:
        if line.type == "response_item":
            self._item(line.fields, microseconds(line.timestamp))
        elif line.type == "event_msg":
            self._event(line.fields)
        elif line.type == "turn_context":
            self._end_reply()
            self._model = line.fields.get("model") or self._model
        elif line.type == "compacted":
            self._end_reply()
            self._compact(line.fields.get("replacement_history"))
        elif line.type != "session_meta":
            self._unknown[line.type] += 1

    def _item(self, payload: dict[str, Any], at: int | None) -> None:
        item, dialogue = shaped(payload, _Item), self._dialogue
        if item.is_result:
            self._end_reply()
            status = self._statuses.pop(item.call_id or "", "ok")
            dialogue.result(item.call_id, _output(item, payload), status=status).ended = at
        elif item.type == "message" and item.role != "assistant":
            self._end_reply()
            message = {"role": item.role, "content": said(item.content)}
            dialogue.user(message, at) if item.role == "user" else dialogue.add(message)
        elif item.type in ("message", "reasoning") or item.type.endswith("_call"):
            self._reply.append((item, at))
            self._unread += [payload] * (item.type != "message" and not item.is_call)
        elif item.type not in _UNSEEN:
            dialogue.lack("the conversation has an item of a type that is not known")
            self._unknown[f"response_item/{item.type}"] += 1

    def _event(self, event: dict[str, Any]) -> None:
        kind, status = str(event.get("type")), STATUSES.get(str(event.get("status")))
        self._status = _ENDINGS.get(kind, self._status)
        if kind.endswith("_end") and status:
            self._statuses[str(event.get("call_id"))] = status
        elif kind == "thread_rolled_back":
            self._dialogue.lack("turns were taken back, and the conversation still has them")
        elif kind == "token_count" and event.get("info"):
            self._count(shaped(event["info"], _Info))

    def _count(self, info: _Info) -> None:
        earlier, self._info, last = self._info, info, info.last_token_usage
        if earlier and info.repeats(earlier):
            return
        self._end_reply()
        chat, self._uncounted = self._uncounted, None
        if chat is None and last.input_tokens:
            chat = Chat(model=self._model)
            self._dialogue.steps.append(TraceStep(kind="model", name="model", chat=chat))
        if chat:
            chat.input_tokens, chat.output_tokens = last.input_tokens, last.output_tokens

    def _end_reply(self) -> None:
        items, unread, self._reply, self._unread = self._reply, self._unread, [], []
        if not items:
            return
        dialogue = self._dialogue
        self._uncounted = Chat(model=self._model, reply=_reply([item for item, _ in items]))
        dialogue.answer(self._uncounted, raw=unread).ended = items[-1][1]
        calls = [at for item, at in items if item.is_call]
        for step, at in zip(dialogue.open, calls, strict=True):
            step.started = at
        for item, at in items:
            if item.type.endswith("_call") and not item.is_call:
                acts = False if item.tool == "web_search" else None
                made = TraceStep(kind="tool", name=item.tool, input=item.action or {}, effect=acts)
                made.ended = at
                dialogue.steps.append(made)

    def _compact(self, history: Any) -> None:
        items = shaped(history or [], list[_Item])
        kept = [{"role": i.role, "content": said(i.content)} for i in items if i.type == "message"]
        self._dialogue.messages = self._instructions + kept
        if not items or len(kept) < len(items):
            self._dialogue.lack("the context was compacted, and the summary cannot be read")

    def trace(self) -> Trace:
        self._end_reply()
        self._dialogue.warnings += warnings_of(self._unknown)
        session, parent = self._meta.get("id"), self._meta.get("source")
        for key in ("subagent", "thread_spawn", "parent_thread_id"):
            parent = parent.get(key) if isinstance(parent, dict) else None
        return self._dialogue.trace(
            "codex-rollout",
            "codex",
            session and str(session),
            status=self._status,
            tags=without({"session": session, "parent_session": parent}),
            raw=without(self._meta, "base_instructions", "instructions"),
        )


def _reply(items: list[_Item]) -> ChatMessage:
    texts = [content_of(said(item.content) or "") for item in items if item.type == "message"]
    text = "\n\n".join(map(str, texts)) or None
    calls = [item.call() for item in items if item.is_call]
    return {"role": "assistant", "content": text, **({"tool_calls": calls} if calls else {})}


def _output(item: _Item, payload: dict[str, Any]) -> Any:
    if isinstance(item.output, list):
        return said(shaped(item.output, list[dict[str, Any]])) or ""
    return without(payload, "type", "call_id") if item.output is None else item.output
