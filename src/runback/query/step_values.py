"""Reads model requests and checkpoints in a form that can be compared between runs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple
from weakref import WeakKeyDictionary

from runback.core.codec import Tree, parse
from runback.core.compare.difference import Difference, first_difference
from runback.core.log.entries import StepRecord
from runback.core.log.recording import Recording
from runback.core.series.requests import GrowingList, Request, RequestReader, with_value_at
from runback.providers import Provider
from runback.providers.conversation import Message
from runback.providers.recorded import conversation_key, outline_of, provider_of

CHANGES_SHOWN = 20


def first_differences(before: Tree, after: Tree, root: tuple[str, ...] = ()) -> list[Difference]:
    """Returns the places at which two values differ, up to `CHANGES_SHOWN` of them."""
    found: list[Difference] = []

    def note(path: str, expected: Tree, got: Tree) -> bool:
        found.append(Difference(path, expected, got))
        return len(found) < CHANGES_SHOWN

    first_difference(before, after, root, note)
    return found


def state_at(run: Recording, checkpoint: StepRecord) -> Tree:
    """Returns the state that the agent continued with: its own, unless a fork edited it."""
    edited = run.tree(checkpoint.output)
    return run.tree(checkpoint.input).get("state") if edited is None else edited


class Aspects(NamedTuple):
    """A model request as its model, settings, instructions, tools and messages."""

    outline: dict[str, Tree]
    """Each aspect by name. In `messages`, an empty list stands in place of `turns`."""
    path: tuple[str, ...] | None
    """The keys that lead to that list from `messages`, or None if nothing is held apart."""
    turns: GrowingList[Tree]
    system_texts: list[str]
    """The text of each system message, if the request went to a known provider."""

    def whole(self) -> dict[str, Tree]:
        if self.path is None:
            return self.outline
        whole: dict[str, Tree] = with_value_at(
            self.outline, ("messages", *self.path), self.turns.items
        )
        return whole


class AspectReader:
    """Reads the model requests of one run. What it returns holds until the next call."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._requests = RequestReader(recording)
        self._conversations: WeakKeyDictionary[Request, _Conversation] = WeakKeyDictionary()

    def read(self, step: StepRecord) -> Aspects:
        if not self._recording.has(step.input):
            return Aspects(_aspects_of_arguments(None), None, GrowingList(), [])
        request = self._requests.read(step.input)
        if provider := provider_of(step):
            return self._of_provider(provider, request)
        return self._of_function(request)

    def _of_provider(self, provider: Provider, request: Request) -> Aspects:
        prompt = outline_of(provider, request)
        if key := conversation_key(provider, request):
            conversation = self._conversation(request, provider, key)
        else:
            conversation = _Conversation(provider, "")
            conversation.turns.items += [
                _as_tree(message) for message in prompt.messages if message.role != "system"
            ]
        texts = [message.text for message in prompt.messages if message.role == "system"]
        texts += [message["text"] for message in conversation.system]
        outline = {
            "model": prompt.model,
            "settings": prompt.settings,
            "instructions": "\n".join(texts),
            "tools": list(prompt.tools),
            "messages": [],
        }
        return Aspects(outline, (), conversation.turns, texts)

    def _of_function(self, request: Request) -> Aspects:
        outline = _aspects_of_arguments(request.outline)
        if request.path is None or request.path[0] not in outline["messages"]:
            return Aspects(_aspects_of_arguments(request.tree()), None, GrowingList(), [])
        conversation = self._conversation(request, None, ".".join(request.path))
        outline["instructions"] += conversation.system
        return Aspects(outline, request.path, conversation.turns, [])

    def _conversation(self, request: Request, provider: Provider | None, key: str) -> _Conversation:
        conversation = self._conversations.get(request)
        if conversation is None or (conversation.provider, conversation.key) != (provider, key):
            conversation = self._conversations[request] = _Conversation(provider, key)
        conversation.update(request.messages)
        return conversation


class _Group(NamedTuple):
    """Items that are read together. Each field counts what comes before the group."""

    items: int
    turns: int
    system: int


class _Conversation:
    """The messages under one key of a series of requests, with the system messages apart."""

    def __init__(self, provider: Provider | None, key: str) -> None:
        self.provider = provider
        self.key = key
        self.turns: GrowingList[Tree] = GrowingList()
        self.system: list[Tree] = []
        self._groups: list[_Group] = []
        self._version = 0

    def update(self, stored: GrowingList[bytes]) -> None:
        unchanged = stored.unchanged_since(self._version)
        self._version = stored.version
        # The last group that has stayed is read again, because a new item may join it.
        while self._groups and self._groups[-1].items >= unchanged:
            self._groups.pop()
        start = self._groups.pop() if self._groups else _Group(0, 0, 0)
        self.turns.cut(start.turns)
        del self.system[start.system :]
        count = start.items
        for items in self._grouped(map(parse, stored.items[count:])):
            self._groups.append(_Group(count, len(self.turns.items), len(self.system)))
            count += len(items)
            self._add(items)

    def _grouped(self, items: Iterable[Tree]) -> list[list[Tree]]:
        groups: list[list[Tree]] = []
        for item in items:
            if not groups or self.provider is None or self.provider.begins_message(item):
                groups.append([])
            groups[-1].append(item)
        return groups

    def _add(self, items: list[Tree]) -> None:
        messages = items
        if self.provider:
            messages = list(map(_as_tree, self.provider.messages_in(self.key, items)))
        has_instructions = self.provider is not None or self.key == "messages"
        for message in messages:
            if has_instructions and _is_system(message):
                self.system.append(message)
            else:
                self.turns.items.append(message)


def _as_tree(message: Message) -> Tree:
    calls = [{"name": call.name, "arguments": call.arguments} for call in message.tool_calls]
    return {"role": message.role, "text": message.text, "calls": calls}


def _aspects_of_arguments(arguments: Tree) -> dict[str, Tree]:
    """A function decorated as a model has no known API, so its parameter names are the guide."""
    rest = dict(arguments) if type(arguments) is dict else {"messages": arguments}
    instructions = [rest.pop(name) for name in ("system", "instructions") if name in rest]
    messages = rest.get("messages")
    if type(messages) is list:
        instructions += [message for message in messages if _is_system(message)]
        rest["messages"] = [message for message in messages if not _is_system(message)]
    return {
        "model": rest.pop("model", None),
        "settings": {name: rest.pop(name, None) for name in ("temperature", "top_p", "max_tokens")},
        "instructions": instructions,
        "tools": rest.pop("tools", None),
        "messages": rest,
    }


def _is_system(message: Tree) -> bool:
    return type(message) is dict and message.get("role") == "system"
