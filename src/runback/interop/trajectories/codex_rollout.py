"""The session files that Codex keeps, with one event on each line.

Each message is there twice, as an event and as the item that the model saw, and only the items are
read. The end of a reply is not marked, but shows in what follows: a token count, a tool's result or
a user's message.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple

from runback.core.log.vocabulary import StepStatus
from runback.interop.documents import DamagedLine
from runback.interop.traces import Chat, Trace, TraceStep, microseconds
from runback.interop.trajectories.builder import (
    TraceBuilder,
    message_content,
    result_content,
    tool_call,
)
from runback.interop.trajectories.codex import STATUSES, Counts, RolloutLine, warnings_of
from runback.interop.trajectories.codex_forks import count_copied
from runback.interop.trajectories.validation import (
    error_location,
    events,
    first_record,
    validated,
    without,
)
from runback.providers.chat_format import ChatMessage
from runback.providers.content import text_of
from runback.providers.loose import as_str

FORMAT = "codex-rollout"

_CONTEXT = (
    "# AGENTS.md instructions",
    "<environment_context>",
    "<user_instructions>",
    "<skill>",
    "<user_shell_command>",
    "<turn_aborted>",
    "<subagent_notification>",
    "<hook_prompt",
    "<goal_context>",
    "<recommended_plugins>",
    "<codex_internal_context",
    "<external_",
)
"""How the messages start that Codex writes as the user. They do not begin a turn."""
_UNSEEN = ("ghost_snapshot",)
"""Items that Codex keeps for itself, and never sends."""
_LINE_TYPES = ("response_item", "event_msg", "turn_context")
_ENDINGS = {
    **dict.fromkeys(("task_started", "turn_started", "turn_aborted"), "interrupted"),
    **dict.fromkeys(("task_complete", "turn_complete"), "ok"),
}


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
        """Whether this repeats the earlier count, as Codex does when the rate limits change."""
        ours = self.total_token_usage
        theirs = earlier.total_token_usage
        if ours and theirs and None not in (*astuple(ours), *astuple(theirs)):
            return ours == theirs
        return self.last_token_usage == earlier.last_token_usage


def read(documents: list[Any]) -> list[Trace] | None:
    first_type = first_record(documents).get("type")
    sessions: list[_Session] = []
    if isinstance(documents[0], DamagedLine) and first_type in _LINE_TYPES:
        sessions.append(_Session({}))
    elif first_type != "session_meta":
        return None
    for index, place, document in events(documents):
        if isinstance(document, DamagedLine):
            if sessions:
                sessions[-1].take(document)
            continue
        with error_location(place, document=index):
            line = validated(document, RolloutLine)
            if line.type == "session_meta" and not (sessions and sessions[-1].includes(line)):
                sessions.append(_Session(line.fields))
            sessions[-1].take(line)
    return list(map(_trace_of, sessions))


def _trace_of(as_written: _Session) -> Trace:
    """Reads a session again if it was forked or rewound, which only its later lines show."""
    trace = as_written.trace()
    parent = as_written.forked_from
    if not parent and not as_written.was_rewound:
        return trace
    lines = [line for line in as_written.lines if isinstance(line, RolloutLine)]
    copied = count_copied(as_written.meta, lines) if parent else 0
    last_copy = lines[copied - 1] if copied else None
    session = _Session(as_written.meta, applies_rewinds=True)
    for line in as_written.lines:
        session.take(line)
        if line is last_copy:
            session.forget_steps()
    own = session.trace()
    own.earlier_reading = trace
    if parent:
        own.tags["forked_from"] = parent
    if copied is None:
        own.warnings.append(
            f"It is a fork of session {parent}, and does not show which lines it copied. "
            "They count twice unless both files are imported together."
        )
    return own


class _Session:
    def __init__(self, meta: dict[str, Any], *, applies_rewinds: bool = False) -> None:
        self.lines: list[RolloutLine | DamagedLine] = []
        self.forked_from = as_str(meta.get("forked_from_id"))
        self.was_rewound = False
        self._applies_rewinds = applies_rewinds
        self.meta = meta
        self._builder = TraceBuilder()
        self._model: str | None = None
        self._reply: list[tuple[_Item, int | None]] = []
        self._unread: list[dict[str, Any]] = []
        self._unknown: Counter[str] = Counter()
        self._uncounted: Chat | None = None
        self._info: _Info | None = None
        self._statuses: dict[str, StepStatus] = {}
        self._status = "ok"
        given = meta.get("base_instructions") or meta.get("instructions")
        text = given.get("text") if isinstance(given, dict) else given
        self._instructions = [{"role": "system", "content": text}] if text else []
        self._builder.messages = self._instructions[:]
        if not text:
            self._builder.note_missing("the source lacks the instructions")
        if meta.get("history_base"):
            self._builder.note_missing("the conversation starts in another file")

    def includes(self, meta: RolloutLine) -> bool:
        """Whether a further `session_meta` line belongs to this session.

        A forked session starts with a copy of its parent's lines. Any other such line starts
        another file that was concatenated to this one.
        """
        return meta.fields.get("id") == self.meta.get("id") or not self._builder.steps

    def forget_steps(self) -> None:
        self._end_reply()
        self._uncounted = None
        self._builder.forget_steps()

    def take(self, line: RolloutLine | DamagedLine) -> None:
        self.lines.append(line)
        if isinstance(line, DamagedLine):
            # The line may have been part of the reply that is being collected.
            self._builder.note_damage(line)
        elif line.type == "response_item":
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
        elif line.fields.get("id") != self.meta.get("id"):
            self.forked_from = self.forked_from or as_str(line.fields.get("id"))

    def _item(self, payload: dict[str, Any], time: int | None) -> None:
        item = validated(payload, _Item)
        if item.is_result:
            self._end_reply()
            status = self._statuses.pop(item.call_id or "", "ok")
            step = self._builder.add_result(item.call_id, _output(item, payload), status=status)
            step.ended = time
        elif item.type == "message" and item.role != "assistant":
            self._end_reply()
            if item.role == "user":
                self._builder.add_user_message(_message(item), time)
            else:
                self._builder.add_message(_message(item))
        elif item.type in ("message", "reasoning") or item.type.endswith("_call"):
            self._reply.append((item, time))
            if item.type != "message" and not item.is_call:
                self._unread.append(payload)
        elif item.type not in _UNSEEN:
            self._builder.note_missing("the conversation has an item of a type that is not known")
            self._unknown[f"response_item/{item.type}"] += 1

    def _event(self, event: dict[str, Any]) -> None:
        kind = str(event.get("type"))
        status = STATUSES.get(str(event.get("status")))
        self._status = _ENDINGS.get(kind, self._status)
        if kind.endswith("_end") and status:
            self._statuses[str(event.get("call_id"))] = status
        elif kind == "thread_rolled_back":
            self.was_rewound = True
            if self._applies_rewinds:
                self._rewind(validated(event.get("num_turns", 1), int))
        elif kind == "token_count" and event.get("info"):
            self._count(validated(event["info"], _Info))

    def _rewind(self, turn_count: int) -> None:
        """Takes the latest turns out of the conversation. Their steps happened, so they stay."""
        self._end_reply()
        messages = self._builder.messages
        starts = [index for index, message in enumerate(messages) if _starts_turn(message)]
        if turn_count < 1 or not starts:
            return
        end = starts[-turn_count:][0]
        # The updates of context that Codex put before the turn go with it.
        while end > starts[0] and _is_context(messages[end - 1]):
            end -= 1
        self._builder.messages = messages[:end]
        self._builder.warn("Turns were rewound. They are steps, but are not in later prompts.")

    def _count(self, info: _Info) -> None:
        """Gives token counts to the latest reply, or to a new step if that reply has counts."""
        earlier = self._info
        self._info = info
        if earlier and info.repeats(earlier):
            return
        self._end_reply()
        counts = info.last_token_usage
        chat = self._uncounted
        self._uncounted = None
        if chat is None and counts.input_tokens:
            chat = Chat(model=self._model)
            self._builder.steps.append(TraceStep(kind="model", name="model", chat=chat))
        if chat:
            chat.input_tokens = counts.input_tokens
            chat.output_tokens = counts.output_tokens

    def _end_reply(self) -> None:
        """Makes steps of the items of the reply that has been collected, if there is one."""
        items = self._reply
        if not items:
            return
        self._uncounted = Chat(model=self._model, reply=_reply([item for item, _ in items]))
        model_step = self._builder.add_reply(self._uncounted, raw=self._unread)
        _, model_step.ended = items[-1]
        self._reply = []
        self._unread = []
        call_times = [time for item, time in items if item.is_call]
        for step, time in zip(self._builder.open_calls, call_times, strict=True):
            step.started = time
        for item, time in items:
            if item.type.endswith("_call") and not item.is_call:
                hosted = TraceStep(kind="tool", name=item.tool, input=item.action or {}, ended=time)
                if item.tool == "web_search":
                    hosted.effect = False
                self._builder.steps.append(hosted)

    def _compact(self, history: Any) -> None:
        items = validated(history or [], list[_Item])
        kept = [_message(item) for item in items if item.type == "message"]
        self._builder.messages = self._instructions + kept
        if not items or len(kept) < len(items):
            self._builder.note_missing("the context was compacted, and the summary cannot be read")

    def trace(self) -> Trace:
        self._end_reply()
        self._builder.warnings += warnings_of(self._unknown)
        session = self.meta.get("id")
        parent = self.meta.get("source")
        for key in ("subagent", "thread_spawn", "parent_thread_id"):
            parent = parent.get(key) if isinstance(parent, dict) else None
        return self._builder.trace(
            FORMAT,
            "codex",
            str(session) if session else None,
            status="interrupted" if isinstance(self.lines[-1], DamagedLine) else self._status,
            tags=without({"session": session, "parent_session": parent}),
            thread=as_str(parent or session) or None,
            raw=without(self.meta, "base_instructions", "instructions"),
        )


def _starts_turn(message: ChatMessage) -> bool:
    return message["role"] == "user" and not _is_context(message)


def _is_context(message: ChatMessage) -> bool:
    if message["role"] != "user":
        return bool(message["role"] == "developer")
    return text_of(message["content"], "user").lstrip().startswith(_CONTEXT)


def _message(item: _Item) -> ChatMessage:
    return {"role": item.role, "content": message_content(item.content)}


def _reply(items: list[_Item]) -> ChatMessage:
    contents = [message_content(item.content) or "" for item in items if item.type == "message"]
    text = "\n\n".join(str(result_content(content)) for content in contents)
    reply: ChatMessage = {"role": "assistant", "content": text or None}
    if calls := [item.call() for item in items if item.is_call]:
        reply["tool_calls"] = calls
    return reply


def _output(item: _Item, payload: dict[str, Any]) -> Any:
    if isinstance(item.output, list):
        return message_content(validated(item.output, list[dict[str, Any]])) or ""
    return without(payload, "type", "call_id") if item.output is None else item.output
