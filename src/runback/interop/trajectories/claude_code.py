"""The transcripts that Claude Code keeps, with one event on each line.

The lines form a tree, in which each names its parent. An answer has a line for each block of its
content, all with the same message id and usage, and the results of its tool calls can come between
them. So the lines are first gathered into turns. Each turn then continues the conversation as it
stood after the turn's parent, which leaves a branch that was rewound out of later prompts.
"""

from __future__ import annotations

from typing import Any

from runback.interop.documents import DamagedLine
from runback.interop.traces import Chat, Trace
from runback.interop.trajectories.builder import (
    TraceBuilder,
    message_content,
    tool_call,
    tool_output,
)
from runback.interop.trajectories.claude_code_lines import Conversation, Line, Transcript, Turn
from runback.interop.trajectories.message_lists import Usage
from runback.interop.trajectories.validation import (
    error_location,
    events,
    records,
    validated,
    without,
)
from runback.providers.chat_format import ChatMessage, chat_content
from runback.providers.content import split_turn
from runback.providers.loose import as_dict

FORMAT = "claude-code"

_READING_TOOLS = ("Read", "Grep", "Glob", "LS", "NotebookRead", "WebFetch", "WebSearch")
_COMMAND = ("<command-name>", "<command-message>")
_COMMAND_OUTPUT = "<local-command-"
_NOT_TYPED = (
    _COMMAND_OUTPUT,
    "<bash-stdout>",
    "<bash-stderr>",
    "<task-notification>",
    "<teammate-message",
    "[Request interrupted by user",
)
_NO_MODEL = "<synthetic>"
_NO_INSTRUCTIONS = (
    "Claude Code does not save its system prompt, tool definitions or reminders, "
    "so the prompts lack them."
)


def read(documents: list[Any]) -> list[Trace] | None:
    if not any(_is_line(record) for _, _, record in records(documents)):
        return None
    transcript = Transcript()
    for index, place, document in events(documents):
        if isinstance(document, DamagedLine):
            transcript.take_damage(document)
            continue
        with error_location(place, document=index):
            transcript.take(validated(document, Line), has_parent_field="parentUuid" in document)
    return [_Writer(conversation).trace() for conversation in transcript.conversations()]


def _is_line(record: Any) -> bool:
    fields = as_dict(record)
    if fields.get("type") in ("user", "assistant"):
        return "message" in fields and ("parentUuid" in fields or "sessionId" in fields)
    return fields.get("type") == "summary" and "leafUuid" in fields


class _Writer:
    """Makes the steps of one conversation from its turns."""

    def __init__(self, conversation: Conversation) -> None:
        self._conversation = conversation
        self._builder = TraceBuilder()
        self._status = "ok"
        self._kept: list[Turn] = []
        """The turns that the latest compaction keeps after its summary."""

    def trace(self) -> Trace:
        conversation = self._conversation
        builder = self._builder
        turns = conversation.turns
        forked_from = conversation.earlier_session
        for index, turn in enumerate(turns):
            self._add(turn, turns[index + 1] if index + 1 < len(turns) else None)
            if turn.lines[0].forked_from:
                forked_from = as_dict(turn.lines[0].forked_from).get("sessionId")
                builder.forget_steps()
        builder.warnings.append(_NO_INSTRUCTIONS)
        builder.warnings += [damage.warning for damage in conversation.damage]
        if conversation.ends_in_damage:
            self._status = "interrupted"
        source_id = conversation.session
        tags = {"session": conversation.session, "forked_from": forked_from}
        if conversation.is_sub_agent:
            source_id = f"{conversation.session}/{conversation.name}"
            tags = {"parent_session": conversation.session, "agent": conversation.name}
        trace = builder.trace(FORMAT, FORMAT, source_id, status=self._status, tags=without(tags))
        trace.thread = conversation.session
        return trace

    def _add(self, turn: Turn, following: Turn | None) -> None:
        builder = self._builder
        line = turn.lines[0]
        if line.is_compaction or turn.parent is None:
            builder.return_to(None)
        else:
            builder.return_to(turn.parent.end)
        for description in turn.lacks:
            builder.note_missing(description)
        start = len(builder.messages)
        if line.is_compaction:
            self._kept = self._kept_by(line)
            builder.warn("The context was compacted. Later prompts start with the summary.")
        elif line.type == "assistant":
            self._add_answer(turn)
        else:
            self._add_user_line(line, is_typed=self._is_typed(line, following))
        for result in turn.results:
            self._add_user_line(result, is_typed=False)
        turn.messages = builder.messages[start:]
        if line.is_compact_summary and self._kept:
            for kept in self._kept:
                for message in kept.messages:
                    builder.add_message(message)
            self._kept[-1].end = builder.position()
            self._kept = []
        turn.end = builder.position()

    def _kept_by(self, compaction: Line) -> list[Turn]:
        segment = as_dict(as_dict(compaction.compact_metadata).get("preservedSegment"))
        head = self._conversation.by_uuid.get(segment.get("headUuid"))
        turn = self._conversation.by_uuid.get(segment.get("tailUuid"))
        kept = []
        while head and turn:
            kept.append(turn)
            if turn is head:
                return kept[::-1]
            turn = turn.parent
        if segment:
            self._builder.note_missing("the messages that a compaction kept are not in the file")
        return []

    def _is_typed(self, line: Line, following: Turn | None) -> bool:
        """Whether a person wrote the line for the model. Claude Code writes as the user too."""
        if line.is_meta or line.is_compact_summary or line.text.startswith(_NOT_TYPED):
            return False
        if self._conversation.is_sub_agent:
            # The first message is the run's input, and the parent agent writes any later one.
            return not self._builder.steps
        if line.text.startswith(_COMMAND):
            return following is not None and not following.lines[0].text.startswith(_COMMAND_OUTPUT)
        return True

    def _add_user_line(self, line: Line, *, is_typed: bool) -> None:
        content = split_turn(line.body.content)
        for result in content.results:
            step = self._builder.add_result(
                result.call_id or None,
                tool_output(result.content),
                status="error" if result.is_error else "ok",
            )
            step.ended = line.time
            step.raw = without({"agent": as_dict(line.tool_use_result).get("agentId")})
        if not content.said:
            return
        message = {"role": "user", "content": chat_content(content.said)}
        if is_typed:
            self._builder.add_user_message(message, line.time)
            self._status = "interrupted"
        else:
            self._builder.add_message(message)

    def _add_answer(self, turn: Turn) -> None:
        last = turn.lines[-1]
        contents = [split_turn(line.body.content) for line in turn.lines]
        said = message_content([part.fields for each in contents for part in each.said])
        reply: ChatMessage = {"role": "assistant", "content": said}
        if last.is_api_error_message:
            self._builder.add_failed_call(last.text).ended = last.time
            self._status = "failed"
            return
        if last.body.model == _NO_MODEL:
            self._builder.add_message(reply)
            return
        calls = [
            (call, line.time)
            for line, content in zip(turn.lines, contents, strict=True)
            for call in content.calls
        ]
        if calls:
            reply["tool_calls"] = [tool_call(c.id, c.name, c.arguments) for c, _ in calls]
        # A line that was written while the answer streamed has the count up to that moment.
        usages = [line.body.usage or Usage() for line in reversed(turn.lines)]
        usage = max(usages, key=lambda each: each.total_output or 0)
        chat = Chat(
            model=last.body.model,
            answered_by=last.body.model,
            reply=reply,
            input_tokens=usage.total_input,
            output_tokens=usage.total_output,
        )
        raw = {
            "id": last.body.id,
            "stop_reason": last.body.stop_reason,
            "cache_read_input_tokens": usage.cache_read_input_tokens,
            "cache_creation_input_tokens": usage.cache_creation_input_tokens,
            "thinking": [part.fields for each in contents for part in each.thoughts] or None,
        }
        step = self._builder.add_reply(chat, without(raw))
        step.ended = last.time
        step.lacks += turn.own_lacks
        for tool_step, (_, time) in zip(self._builder.open_calls, calls, strict=True):
            tool_step.started = time
            if tool_step.name in _READING_TOOLS:
                tool_step.effect = False
        self._status = "interrupted" if calls else "ok"
