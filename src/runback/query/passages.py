"""Reads the text of a run that a search covers: messages, arguments, results and errors.

System prompts and tool schemas are left out, because every run of an agent has the same ones. So
are headers, settings and binary data.
"""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import msgspec

from runback.core.codec import TAG, Tree, parse
from runback.core.errors import Unavailable
from runback.core.log.entries import StepRecord
from runback.core.log.recording import Recording
from runback.core.series.requests import SHARED_KEYS, RequestReader, with_value_at
from runback.core.values.hashing import Ref
from runback.providers.conversation import Message
from runback.providers.loose import as_dict, as_str
from runback.providers.recorded import prompt_in, provider_of, reply_of
from runback.store.database import Damaged

UNREADABLE = (
    *(Damaged, Unavailable, msgspec.MsgspecError),
    *(AttributeError, LookupError, TypeError, ValueError, RecursionError),
)
"""What reading a value raises if it is damaged, or has a shape that no recording would give it."""

_SYSTEM_ROLES = ("system", "developer")
_BASE64 = re.compile(r"(?<![A-Za-z0-9+/])[A-Za-z0-9+/]{1000,}")


class Passage(NamedTuple):
    """One message or value. A phrase has to lie within one passage."""

    part: str
    """`message`, `arguments`, `result` or `error`."""
    text: str


class PassageReader:
    """Reads the passages of one run, and skips the values and messages that it has read before.

    Each model request repeats the conversation so far, and only its new messages are parsed.
    """

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._requests = RequestReader(recording)
        self._seen_values: set[bytes] = set()
        self._seen_messages: set[bytes] = set()

    def of_step(self, step: StepRecord) -> list[Passage]:
        """Returns a step's passages. A value that cannot be read is left out."""
        found: list[Passage] = []
        if step.kind == "checkpoint":
            return found
        for passages in (self._input(step), self._output(step), self._value("error", step.error)):
            with suppress(*UNREADABLE):
                found += passages
        return found

    def of_run(self) -> list[Passage]:
        """Returns the passages that belong to no step: the run's input and its outcome."""
        found: list[Passage] = []
        with suppress(*UNREADABLE):
            given = self._recording.tree_or_none(self._recording.opening.input)
            if self._recording.launch.imported:
                given = _without_shared(given)
            found += _passages("arguments", given)
        with suppress(*UNREADABLE):
            outcome = self._recording.outcome
            for key in ("value", "stdout"):
                found += _passages("result", outcome.get(key))
            found += _passages("error", outcome.get("error"))
        return found

    def _input(self, step: StepRecord) -> Iterator[Passage]:
        if not self._recording.has(step.input):
            return
        if provider := provider_of(step):
            for message in prompt_in(provider, self._with_new_messages(step.input)).messages:
                yield from _of_message(message)
        elif step.kind in ("model", "agent"):
            yield from _passages("arguments", _without_shared(self._with_new_messages(step.input)))
        elif step.kind == "http":
            request = self._recording.tree(step.input)
            yield from _passages("arguments", _only(request, "url", "query", "body"))
        elif step.kind == "human":
            # Such a step is named by Runback, so its name is no text of the run.
            yield from _passages("arguments", self._recording.tree(step.input) or None)
        else:
            yield from _passages("arguments", self._recording.tree(step.input), step.name)

    def _output(self, step: StepRecord) -> Iterator[Passage]:
        if not self._recording.has(step.output):
            return
        if step.kind == "model" and "endpoint" in step.facts:
            reply = reply_of(self._recording, step)
            if reply:
                yield from _of_message(reply)
            if not reply or "model_error" in step.facts:
                yield from _passages("error", self._recording.tree(step.output)["body"])
        elif step.kind == "http":
            yield from _passages("result", _only(self._recording.tree(step.output), "body"))
        elif step.kind == "model":
            yield from _passages("message", _joined(self._recording.tree(step.output)))
        else:
            yield from self._value("result", step.output)

    def _value(self, part: str, ref: Ref | None) -> Iterator[Passage]:
        if ref and self._recording.has(ref) and ref.digest not in self._seen_values:
            self._seen_values.add(ref.digest)
            yield from _passages(part, self._recording.tree(ref))

    def _with_new_messages(self, ref: Ref) -> Tree:
        """Parses a request, without the messages that an earlier request had."""
        request = self._requests.read(ref)
        if request.path is None:
            return request.outline
        new = [message for message in request.new_messages if message not in self._seen_messages]
        self._seen_messages.update(new)
        return with_value_at(request.outline, request.path, list(map(parse, new)))


def _of_message(message: Message) -> Iterator[Passage]:
    if message.role == "system":
        return
    yield from _passages("result" if message.role == "tool" else "message", message.text)
    for call in message.tool_calls:
        yield from _passages("arguments", call.arguments, call.name)


def _only(tree: Tree, *keys: str) -> Tree:
    """Returns these fields of an HTTP message. An imported step may have any other shape."""
    if not isinstance(tree, dict) or tree.keys().isdisjoint(("headers", *keys)):
        return tree
    return [tree[key] for key in keys if key in tree]


def _without_shared(tree: Tree) -> Tree:
    tree = _parsed(tree)
    if not isinstance(tree, dict):
        return tree
    return {key: value for key, value in tree.items() if key not in SHARED_KEYS}


def _joined(output: Tree) -> Tree:
    """Joins the pieces of text that a streaming function yielded, which may split a word."""
    is_text = isinstance(output, list) and all(isinstance(piece, str) for piece in output)
    return "".join(output) if is_text else output


def _parsed(tree: Tree) -> Tree:
    """Parses text that is JSON, and keeps its numbers as they were written."""
    if isinstance(tree, str) and tree.lstrip().startswith(("{", "[", '"')):
        with suppress(ValueError, RecursionError):
            return json.loads(tree, parse_float=str, parse_int=str)
    return tree


def _passages(part: str, tree: Tree, name: str = "") -> Iterator[Passage]:
    """Yields a value as one passage, and each message inside it as another."""
    if tree is None and not name:
        return
    messages: list[str] = []
    text = _as_text(tree, messages)
    if name:
        text = f"{name} {text}"
    for message in messages:
        yield Passage("message", message)
    yield Passage(part, text)


def _as_text(tree: Tree, messages: list[str]) -> str:
    """Writes a value with its keys and without escapes. Messages go to `messages` instead."""
    if isinstance(tree, str):
        # An escape such as \n would otherwise become a part of the next word.
        parsed = _parsed(tree) if "\\" in tree else tree
        if parsed is not tree:
            return _as_text(parsed, messages)
        return _BASE64.sub("…", tree).encode(errors="replace").decode()
    if isinstance(tree, list):
        return f"[{', '.join(_as_text(item, messages) for item in tree)}]"
    if not isinstance(tree, dict):
        return json.dumps(tree)
    role = _role_of(tree)
    if role in _SYSTEM_ROLES:
        return "…"
    if TAG in tree:
        text = _node_as_text(tree, messages)
    else:
        fields = (f"{_as_text(k, messages)}: {_as_text(v, messages)}" for k, v in tree.items())
        text = f"{{{', '.join(fields)}}}"
    if role:
        messages.append(text)
        return "…"
    return text


def _node_as_text(node: Tree, messages: list[str]) -> str:
    """Writes a value of a type that JSON lacks, without the keys of its stored form."""
    if node[TAG] in ("bytes", "bytearray"):
        try:
            return _as_text(base64.b64decode(node["value"], validate=True).decode(), messages)
        except ValueError:
            return "…"
    name = as_str(node.get("class")).rpartition(":")[2]
    parts = [value for key, value in node.items() if key not in (TAG, "class") and value]
    return " ".join([name, *(_as_text(part, messages) for part in parts)]).strip()


def _role_of(fields: Tree) -> str:
    """Returns the role of a message, or nothing for any other object."""
    if "content" not in fields and "parts" not in fields:
        is_system = as_str(fields.get("class")).endswith(":SystemMessage")
        # LangChain writes an object as the path of its class and its keywords.
        if is_system or as_dict(fields.get("kwargs")).get("type") == "system":
            return "system"
        return ""
    if fields.get("type") in ("system", "human", "ai"):
        return str(fields["type"])
    return as_str(fields.get("role")).lower()
