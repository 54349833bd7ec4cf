"""Gathers the lines of a Claude Code transcript into conversations, and those into turns."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct

from runback.interop.documents import DamagedLine
from runback.interop.traces import microseconds
from runback.interop.trajectories.builder import (
    Position,
)
from runback.interop.trajectories.message_lists import Usage
from runback.interop.trajectories.validation import (
    validated,
)
from runback.providers.chat_format import ChatMessage
from runback.providers.content import split_turn, text_of
from runback.providers.loose import as_dict

_USER_LINE = re.compile(r'"role":\s*"user"')


class _Message(Struct):
    content: str | list[dict[str, Any]] | None = None
    id: str | None = None
    model: str | None = None
    stop_reason: str | None = None
    usage: Usage | None = None


class Line(Struct, rename="camel"):
    type: str = ""
    subtype: str | None = None
    uuid: str | None = None
    parent_uuid: str | None = None
    logical_parent_uuid: str | None = None
    session_id: str | None = None
    agent_id: str | None = None
    timestamp: str | None = None
    message: _Message | str | None = None
    is_sidechain: bool | None = None
    is_meta: bool | None = None
    is_compact_summary: bool | None = None
    is_api_error_message: bool | None = None
    compact_metadata: Any = None
    forked_from: Any = None
    attachment: Any = None
    tool_use_result: Any = None

    @property
    def body(self) -> _Message:
        if isinstance(self.message, _Message):
            return self.message
        return _Message(self.message)

    @property
    def time(self) -> int | None:
        return microseconds(self.timestamp)

    @property
    def text(self) -> str:
        return text_of(self.body.content, self.type).lstrip()

    @property
    def is_compaction(self) -> bool:
        return self.subtype == "compact_boundary"


@dataclass(eq=False)
class Turn:
    """A user's message, a compaction, or an answer with the results of its tool calls."""

    lines: list[Line]
    parent: Turn | None
    lacks: list[str]
    """What is missing between the parent and this turn."""
    results: list[Line] = field(default_factory=list)
    own_lacks: list[str] = field(default_factory=list)
    messages: list[ChatMessage] = field(default_factory=list)
    """What the turn added to the conversation."""
    end: Position | None = None


class Transcript:
    """Sorts the lines of a file into conversations: one for each session and each sub-agent."""

    def __init__(self) -> None:
        self._conversations: dict[tuple[bool, str | None], Conversation] = {}
        self._by_uuid: dict[str | None, Conversation] = {}
        self._latest: dict[bool, Conversation] = {}
        self._early_damage: list[DamagedLine] = []

    def take(self, line: Line, *, has_parent_field: bool) -> None:
        if line.uuid is None and line.message is None:
            return
        conversation = self._conversation_of(line, has_parent_field)
        conversation.take(line, has_parent_field=has_parent_field)
        self._latest[conversation.is_sub_agent] = conversation
        if line.uuid:
            self._by_uuid[line.uuid] = conversation

    def take_damage(self, damage: DamagedLine) -> None:
        if not self._latest:
            self._early_damage.append(damage)
        for conversation in self._latest.values():
            conversation.take_damage(damage)

    def _conversation_of(self, line: Line, has_parent_field: bool) -> Conversation:
        is_sub_agent = bool(line.is_sidechain)
        of_parent = self._by_uuid.get(line.parent_uuid or line.logical_parent_uuid)
        if of_parent and of_parent.is_sub_agent == is_sub_agent:
            return of_parent
        name = line.session_id
        if is_sub_agent:
            is_root = has_parent_field and (line.parent_uuid is None or of_parent is not None)
            if not is_root and not line.agent_id and True in self._latest:
                return self._latest[True]
            name = line.agent_id or line.uuid
        if (is_sub_agent, name) not in self._conversations:
            conversation = Conversation(name, is_sub_agent=is_sub_agent)
            self._conversations[is_sub_agent, name] = conversation
            while self._early_damage:
                conversation.take_damage(self._early_damage.pop(0))
        return self._conversations[is_sub_agent, name]

    def conversations(self) -> list[Conversation]:
        return list(self._conversations.values()) or [Conversation(None)]


class Conversation:
    """Gathers the lines of one conversation into turns."""

    def __init__(self, name: str | None, *, is_sub_agent: bool = False) -> None:
        self.name = name
        self.is_sub_agent = is_sub_agent
        self.session: str | None = None
        self.earlier_session: str | None = None
        """The session that the lines named before they named the present one."""
        self.turns: list[Turn] = []
        self.by_uuid: dict[str | None, Turn | None] = {}
        self.damage: list[DamagedLine] = []
        self.pending_lacks: list[str] = []
        """What has been lost since the latest turn began."""
        self.ends_in_damage = False
        self._answers: dict[str | None, Turn] = {}
        self._by_call: dict[str, Turn] = {}

    def take_damage(self, damage: DamagedLine) -> None:
        self.damage.append(damage)
        self.pending_lacks.append(damage.description)
        self.ends_in_damage = True
        if self.turns and not self.turns[-1].results and _may_continue(self.turns[-1], damage):
            self.turns[-1].own_lacks.append(damage.description)

    def take(self, line: Line, *, has_parent_field: bool) -> None:
        if line.uuid and line.uuid in self.by_uuid:
            return
        if line.session_id and line.session_id != self.session:
            self.earlier_session = self.session
            self.session = line.session_id
        latest = self.turns[-1] if self.turns else None
        parent = latest
        if line.parent_uuid in self.by_uuid:
            parent = self.by_uuid[line.parent_uuid]
        elif line.parent_uuid is None:
            if has_parent_field:
                parent = None
        elif not self.damage and (latest or not self.is_sub_agent):
            self.pending_lacks.append("an earlier line of the conversation is not in the file")
        if line.subtype == "microcompact_boundary":
            self.pending_lacks.append("old results were cleared, and the prompt still has them")
        attachment = as_dict(line.attachment)
        if attachment.get("type") == "queued_command":
            line.type = "user"
            line.message = validated({"content": attachment.get("prompt")}, _Message)
        if line.type in ("user", "assistant") or line.is_compaction:
            self.ends_in_damage = False
            self._add(line, parent)
            parent = self.turns[-1]
        if line.uuid:
            self.by_uuid[line.uuid] = parent

    def _add(self, line: Line, parent: Turn | None) -> None:
        content = split_turn(line.body.content)
        turn = None
        if line.type == "assistant":
            turn = self._answers.get(line.body.id)
        elif content.results:
            turn = self._by_call.get(content.results[0].call_id)
        if turn is None:
            turn = Turn([line], parent, self.pending_lacks)
            self.pending_lacks = []
            self.turns.append(turn)
        elif line.type == "assistant":
            turn.lines.append(line)
        else:
            turn.results.append(line)
        if line.type == "assistant" and line.body.id:
            self._answers[line.body.id] = turn
        for call in content.calls:
            self._by_call[call.id] = turn


def _may_continue(turn: Turn, damage: DamagedLine) -> bool:
    """Whether a damaged line may have held a further block of this turn's answer."""
    if turn.lines[0].type != "assistant":
        return False
    return not _USER_LINE.search(damage.start)
