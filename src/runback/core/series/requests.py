"""Splits a step's input into its conversation and the rest, and reads only the new messages."""

from __future__ import annotations

from bisect import bisect_right
from itertools import accumulate
from typing import Generic, NamedTuple, TypeVar

import msgspec

from runback.core.log.recording import Recording
from runback.core.series.values import GrowingValue
from runback.core.values.hashing import Ref
from runback.core.values.nodes import TAG, Tree, parse

T = TypeVar("T")

SHARED_KEYS = frozenset(
    ("system", "system_prompt", "system_instruction", "instructions", "tools", "functions")
)
"""The fields of a request that hold what every run of an agent sends."""

_CONVERSATION_KEYS = ("messages", "input", "contents")
_DEEPEST_PATH = 3
_SERIES_KEPT = 8
"""Several are kept, because sub-agents take turns."""
_SMALLEST_KEPT = 1024
"""In bytes. A smaller input is quickly read again, and must not displace a conversation."""
_PLACEHOLDER = b"{}"
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_items = msgspec.json.Decoder(list[msgspec.Raw]).decode


class GrowingList(Generic[T]):
    """A list that changes only at its end, and can tell how much of it has stayed the same."""

    def __init__(self) -> None:
        self.items: list[T] = []
        self._cuts: list[int] = []

    def cut(self, length: int) -> None:
        """Begins a new version, which keeps this many items. Append its other items afterwards."""
        del self.items[length:]
        self._cuts.append(len(self.items))

    @property
    def version(self) -> int:
        return len(self._cuts)

    def unchanged_since(self, version: int) -> int:
        """Counts the leading items that the list has had ever since that version."""
        return min(self._cuts[version:], default=len(self.items))


class _Split(NamedTuple):
    outline: Tree
    start: int
    """The offset of the first message."""
    messages: list[bytes]


class Request:
    """The latest request of a series. Reading the next one of the series changes this object.

    Attributes:
        path: The keys that lead to the conversation, or None if the request has no list of objects.
        outline: The request, with an empty list in place of the conversation.
        messages: The items of the conversation, as JSON.
    """

    def __init__(self, value: GrowingValue) -> None:
        self.value = value
        self.path: tuple[str, ...] | None = None
        self.outline: Tree = None
        self.messages: GrowingList[bytes] = GrowingList()
        self._start = 0
        self._ends: list[int] = []
        """The offset after each message."""
        self._trees: list[Tree] = []
        self._version_of_trees = 0
        self.refresh(0)

    @property
    def new_messages(self) -> list[bytes]:
        """The messages from the first one on that the request before did not have there."""
        return self.messages.items[self.messages.unchanged_since(self.messages.version - 1) :]

    def tree(self) -> Tree:
        """Returns the whole request. It shares its messages with the others of the series, so it
        must not be edited."""
        if self.path is None:
            return self.outline
        del self._trees[self.messages.unchanged_since(self._version_of_trees) :]
        self._trees += map(parse, self.messages.items[len(self._trees) :])
        self._version_of_trees = self.messages.version
        return with_value_at(self.outline, self.path, self._trees.copy())

    def refresh(self, common: int) -> None:
        """Reads the value again, of which the first `common` bytes are as they were."""
        data = self.value.data
        kept = bisect_right(self._ends, common)
        if kept and self.path:
            # One placeholder stands for all the messages that have stayed.
            shortened = b"".join((data[: self._start], _PLACEHOLDER, data[self._ends[kept - 1] :]))
            split = _split(shortened, self.path, self._start - 1)
            if split and split.start == self._start:
                self._keep(kept, split.outline, split.messages[1:])
                return
        stored = bytes(data)
        path = _path_of_conversation(stored)
        if path and (split := _split(stored, path, 0)):
            self.path = path
            self._start = split.start
            self._keep(0, split.outline, split.messages)
        else:
            self.path = None
            self._keep(0, parse(stored), [])

    def _keep(self, count: int, outline: Tree, new: list[bytes]) -> None:
        self.outline = outline
        self.messages.cut(count)
        self.messages.items += new
        last_end = self._ends[count - 1] if count else self._start - 1
        # A comma, or the opening bracket, comes before each message.
        ends = accumulate((1 + len(message) for message in new), initial=last_end)
        self._ends[count:] = list(ends)[1:]


class RequestReader:
    """Reads the inputs of one run's steps. It is quickest if they are read in their order."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._recent: list[Request] = []

    def read(self, ref: Ref) -> Request:
        """Returns an input, which holds until the next call. Fails as `Recording.read` does."""
        if request := self._from_delta(ref):
            return request
        data = self._recording.read(ref)
        for request in self._recent:
            common = request.value.continue_with(ref, data)
            if common is not None:
                return self._continued(request, common)
        request = Request(GrowingValue(ref, data))
        if ref.size >= _SMALLEST_KEPT:
            self._recent = [request, *self._recent[: _SERIES_KEPT - 1]]
        return request

    def _from_delta(self, ref: Ref) -> Request | None:
        if not self._recording.has(ref):
            return None
        for request in self._recent:
            if request.value.digest == ref.digest:
                return self._continued(request, ref.size)
            if pieces := self._recording.delta_from(request.value.digest, ref):
                common = request.value.continue_with_delta(ref, pieces)
                return None if common is None else self._continued(request, common)
        return None

    def _continued(self, request: Request, common: int) -> Request:
        # If the new value cannot be parsed, the series is forgotten.
        self._recent.remove(request)
        request.refresh(common)
        self._recent.insert(0, request)
        return request


def with_value_at(tree: Tree, path: tuple[str, ...], value: Tree) -> Tree:
    """Returns a copy of the tree that has this value at the path."""
    if not path:
        return value
    return {**tree, path[0]: with_value_at(tree[path[0]], path[1:], value)}


def _path_of_conversation(stored: bytes) -> tuple[str, ...] | None:
    """Follows the usual name of a conversation, or else the largest field, to a list."""
    path: tuple[str, ...] = ()
    while stored.startswith(b"{") and len(path) < _DEEPEST_PATH:
        fields = {key: raw for key, raw in _decode_fields(stored).items() if key not in SHARED_KEYS}
        if not fields or TAG in fields:
            return None
        _, key = max((len(raw), key) for key, raw in fields.items())
        lists = {name for name, raw in fields.items() if memoryview(raw)[0] == ord("[")}
        key = next((usual for usual in _CONVERSATION_KEYS if usual in lists), key)
        path += (key,)
        stored = bytes(fields[key])
    return path if stored.startswith(b"[") else None


def _split(stored: bytes, path: tuple[str, ...], earliest: int) -> _Split | None:
    """Takes out the list at the path, which starts at the offset `earliest` or later.

    Returns None unless that is a list of objects with only commas between them.
    """
    conversation = stored
    for key in path:
        conversation = bytes(_decode_fields(conversation)[key])
    messages = list(map(bytes, _decode_items(conversation)))
    is_compact = len(conversation) == sum(map(len, messages)) + len(messages) + 1
    if not is_compact or not all(message.startswith(b"{") for message in messages):
        return None
    offset = stored.index(conversation, earliest)
    outline = parse(stored[:offset] + b"[]" + stored[offset + len(conversation) :])
    # The same bytes may also occur earlier, and then the wrong list has been emptied.
    emptied = outline
    for key in path:
        emptied = emptied.get(key, {})
    return _Split(outline, offset + 1, messages) if emptied == [] else None
