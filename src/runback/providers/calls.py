"""Reads the tool calls in an answer as it arrives, and the tools that a request offers.

An agent may start a tool as soon as the call's arguments are whole, and may never read the rest of
the stream. So a call is reported with the chunk that completes it. Nothing is parsed until the
answer shows a sign of a call, and a stream is assembled only when a call has just been completed.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from runback.providers.base import Provider
from runback.providers.conversation import ToolCall
from runback.providers.loose import Object, as_dict, as_str, objects, parse
from runback.providers.streams import read_events

_SIGN_OF_A_CALL = re.compile(
    rb'"(?:tool_calls"\s*:\s*\[\s*\{|function_call"\s*:\s*\{|tool_use"|functionCall"|call_id")'
)
_OVERLAP = 256
"""Bytes that are searched again, since a chunk can end in the middle of the sign."""
_PADDING = "\ufeff \t\r\n"
_SCHEMA_KEYS = ("parameters", "input_schema", "parametersJsonSchema", "parameters_json_schema")
_GROUP_KEYS = ("functionDeclarations", "function_declarations", "tools")


class CallReader:
    """Reports each call of one answer once, with its place among the answer's calls."""

    def __init__(self, dialect: Provider) -> None:
        self._dialect = dialect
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
        """The calls that this decoded chunk of a stream completes."""
        start = max(0, len(self._body) - _OVERLAP)
        self._body += chunk
        self._has_calls = self._has_calls or bool(_SIGN_OF_A_CALL.search(self._body, start))
        if not self._has_calls:
            return []
        completed = []
        for event in self._new_events():
            self._events.append(event)
            completed += self._completed_by(event)
        return completed

    def finish(self) -> list[tuple[int, ToolCall]]:
        """The remaining calls, once the answer has ended."""
        if not self._has_calls:
            return []
        text = self.text
        if text.startswith("{"):
            calls = self._dialect.calls(as_dict(parse(text)))
        else:
            calls = self._dialect.streamed_calls(read_events(text))
        return self._unreported(list(enumerate(calls)))

    def _new_events(self) -> list[Object]:
        first = self._body[:64].decode(errors="replace").lstrip(_PADDING)[:1]
        if first == "{":
            return []
        if first == "[":
            return read_events(self.text)[len(self._events) :]
        # Some clients act on a line without waiting for the empty one that ends its event.
        end = max(self._body.rfind(ending, self._read_up_to) for ending in (b"\n", b"\r")) + 1
        if not end:
            return []
        lines = self._body[self._read_up_to : end].splitlines()
        self._read_up_to = end
        data = [line[len(b"data:") :] for line in lines if line.startswith(b"data:")]
        return objects([parse(each.decode(errors="replace")) for each in data])

    def _completed_by(self, event: Object) -> list[tuple[int, ToolCall]]:
        if self._dialect.ends_call(event):
            return self._unreported(list(enumerate(self._dialect.streamed_calls(self._events))))
        whole = []
        for slot, piece in self._dialect.argument_pieces(event):
            pieces = self._arguments.setdefault(slot, [])
            pieces.append(piece)
            if piece.rstrip().endswith("}") and (arguments := parse("".join(pieces))) is not None:
                whole.append(arguments)
                del self._arguments[slot]
        if not whole:
            return []
        calls = list(enumerate(self._dialect.streamed_calls(self._events)))
        last = max((place for place, call in calls if call.arguments in whole), default=-1)
        # An earlier call whose arguments are still text is being streamed alongside this one.
        return self._unreported([each for each in calls[: last + 1] if _is_whole(each[1])])

    def _unreported(self, calls: list[tuple[int, ToolCall]]) -> list[tuple[int, ToolCall]]:
        new = [(place, call) for place, call in calls if call.name and place not in self._reported]
        self._reported.update(place for place, _ in new)
        return new


def _is_whole(call: ToolCall) -> bool:
    return isinstance(call.arguments, dict)


def offered_tools(request: Object) -> dict[str, Object]:
    """The tools that a request describes, by name: `name`, `description` and `parameters`."""
    offered = {}
    for tool in _declarations([request.get("tools"), request.get("functions")]):
        name = as_str(tool.get("name"))
        parameters = next((tool[key] for key in _SCHEMA_KEYS if key in tool), None)
        description = tool.get("description")
        offered[name] = {"name": name, "description": description, "parameters": parameters}
    return offered


def _declarations(groups: list[object]) -> Iterator[Object]:
    for group in groups:
        for tool in objects([group] if isinstance(group, dict) else group):
            members = [tool[key] for key in _GROUP_KEYS if tool.get(key)]
            declaration = as_dict(tool.get("function") or tool.get("custom")) or tool
            if members:
                yield from _declarations(members)
            elif as_str(declaration.get("name")):
                yield declaration
