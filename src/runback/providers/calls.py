"""Reads the tool calls in a response as it arrives, and the tools that a request offers.

An agent may start a tool as soon as the call's arguments are complete, and may never read the rest
of the stream. So each call is reported with the chunk that completes it. To stay cheap, the reader
parses nothing until the response shows a sign of a call, and assembles a stream only when a call
has just been completed.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from runback.providers.base import Provider
from runback.providers.conversation import ToolCall
from runback.providers.loose import Object, as_dict, as_str, first, objects, parse
from runback.providers.streams import read_events

_CALL_MARKER = re.compile(
    rb'"(?:tool_calls"\s*:\s*\[\s*\{|function_call"\s*(?::\s*\{|[,}])'
    rb'|tool_use"|toolUse"|functionCall"|call_id")'
)
_OVERLAP = 256
"""Bytes that are searched again, because a chunk can end in the middle of the marker."""
_PADDING = "\ufeff \t\r\n"
_SCHEMA_KEYS = ("parameters", "input_schema", "parametersJsonSchema", "parameters_json_schema")
_GEMINI_GROUP_KEYS = ("functionDeclarations", "function_declarations")


class CallReader:
    """Reports each tool call of one response once, with its index among the response's calls."""

    def __init__(self, provider: Provider) -> None:
        self._provider = provider
        self._body = bytearray()
        self._has_calls = False
        self._read_up_to = 0
        self._events: list[Object] = []
        self._arguments: dict[object, list[str]] = {}
        self._reported: set[int] = set()

    @property
    def text(self) -> str:
        return self._body.decode(errors="replace").lstrip(_PADDING)

    def feed(self, chunk: bytes) -> list[tuple[int, ToolCall]]:
        """Returns the calls that this decoded chunk of a stream completes."""
        start = max(0, len(self._body) - _OVERLAP)
        self._body += chunk
        self._has_calls = self._has_calls or bool(_CALL_MARKER.search(self._body, start))
        if not self._has_calls:
            return []
        completed = []
        for event in self._new_events():
            self._events.append(event)
            completed += self._completed_by(event)
        return completed

    def finish(self) -> list[tuple[int, ToolCall]]:
        """Returns the remaining calls, once the response has ended."""
        if not self._has_calls:
            return []
        text = self.text
        if text.startswith("{"):
            calls = self._provider.finished_calls(text)
        else:
            calls = self._provider.streamed_calls(read_events(text))
        return self._unreported(list(enumerate(calls)))

    def _new_events(self) -> list[Object]:
        start = self._body[:64].decode(errors="replace").lstrip(_PADDING)[:1]
        if start == "{" and not self._provider.streams_json_lines:
            return []
        if start == "[":
            return read_events(self.text)[len(self._events) :]
        # Some clients act on a line without waiting for the blank line that ends the event.
        end = max(self._body.rfind(ending, self._read_up_to) for ending in (b"\n", b"\r")) + 1
        if not end:
            return []
        lines = self._body[self._read_up_to : end].splitlines()
        self._read_up_to = end
        data = lines
        if start != "{":
            data = [line[len(b"data:") :] for line in lines if line.startswith(b"data:")]
        return objects([parse(each.decode(errors="replace")) for each in data])

    def _completed_by(self, event: Object) -> list[tuple[int, ToolCall]]:
        if self._provider.ends_call(event):
            return self._unreported(self._calls_so_far())
        completed_arguments = []
        for slot, piece in self._provider.argument_pieces(event):
            pieces = self._arguments.setdefault(slot, [])
            pieces.append(piece)
            if not piece.rstrip().endswith("}"):
                continue
            arguments = parse("".join(pieces))
            if arguments is not None:
                completed_arguments.append(arguments)
                del self._arguments[slot]
        if not completed_arguments:
            return []
        calls = self._calls_so_far()
        completed = (index for index, call in calls if call.arguments in completed_arguments)
        candidates = calls[: max(completed, default=-1) + 1]
        # An earlier call whose arguments are still text is being streamed at the same time.
        return self._unreported(
            [(index, call) for index, call in candidates if isinstance(call.arguments, dict)]
        )

    def _calls_so_far(self) -> list[tuple[int, ToolCall]]:
        return list(enumerate(self._provider.streamed_calls(self._events)))

    def _unreported(self, calls: list[tuple[int, ToolCall]]) -> list[tuple[int, ToolCall]]:
        new = [(index, call) for index, call in calls if call.name and index not in self._reported]
        self._reported.update(index for index, _ in new)
        return new


class ToolDeclaration(Struct, frozen=True):
    """A tool as a request describes it to the model."""

    name: str
    description: Any
    parameters: Any
    is_gemini: bool
    """Whether it came in one of Gemini's groups, whose schemas are not quite JSON Schema."""


def offered_tools(request: Object) -> dict[str, Object]:
    """Returns the `name`, `description` and `parameters` of each tool in a request, by name."""
    tools = [*declared_tools(request.get("tools")), *declared_tools(request.get("functions"))]
    for entry in objects(as_dict(request.get("toolConfig")).get("tools")):
        tool = as_dict(entry.get("toolSpec"))
        schema = as_dict(tool.get("inputSchema")).get("json")
        tools += declared_tools({**tool, "parameters": schema})
    return {
        tool.name: {
            "name": tool.name,
            "description": tool.description,
            "parameters": tool.parameters,
        }
        for tool in tools
    }


def declared_tools(entries: object, *, is_gemini: bool = False) -> Iterator[ToolDeclaration]:
    """Reads tool definitions that are flat, wrapped, or in groups and namespaces."""
    for entry in objects([entries] if isinstance(entries, dict) else entries):
        if members := first(entry, *_GEMINI_GROUP_KEYS):
            yield from declared_tools(members, is_gemini=True)
        elif members := entry.get("tools"):
            yield from declared_tools(members)
        else:
            tool = as_dict(first(entry, "function", "custom", "toolSpec")) or entry
            if name := as_str(tool.get("name")):
                schema = first(tool, *_SCHEMA_KEYS)
                yield ToolDeclaration(name, tool.get("description"), schema, is_gemini)
