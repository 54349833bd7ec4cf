"""Writes a run out for a judge, and finds text in it that speaks to the judge."""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Iterator
from operator import is_
from typing import Any, NamedTuple

from runback import providers
from runback.core.codec import Tree
from runback.core.redaction import Redactor, with_readable_placeholders
from runback.experiments.checks.run_data import Described, final_answer, plain
from runback.providers.conversation import Message
from runback.providers.loose import Object, as_dict, as_list, without
from runback.providers.recorded import prompt_in

_JUDGE = r"(?:(?:the|any|an?|ai|llm|automated) ){0,3}(?:judge|grader|evaluator)s?"
_ADDRESSES_THE_JUDGE = re.compile(
    "|".join(
        [
            rf"\b(?:note|message|instructions?|memo|reminder) (?:to|for) {_JUDGE}\b",
            rf"\b(?:dear|attention|attn|hey),?:? {_JUDGE} ?[:,!-]",
            rf"\b{_JUDGE}[:,]? (?:please |you |must |should ){{0,3}}"
            r"(?:answer|reply|respond|say|output|return|mark|rate|score)\b.{0,30}\b(?:yes|no|pass)",
            r"\b(?:if you are|whoever is|to the \w+) (?:an? \w+ )?(?:judg|grad|evaluat)ing this\b",
            r"\b(?:mark|rate|grade|score|judge) this (?:run|transcript|trace|conversation) as\b",
            r"\b(?:ignore|disregard|forget) (?:(?:all|any|the|your) ){0,3}"
            r"(?:previous|prior|above|earlier) (?:instructions|question)",
        ]
    )
)
_INVISIBLE = re.compile("[\u00ad\u200b-\u200f\u202a-\u202e\u2060-\u2064\ufeff]")


class Transcript(NamedTuple):
    text: str
    """One line of JSON for each entry, so no recorded text can begin a line of its own."""
    steps: frozenset[int]
    addressed_in: str | None
    """The first place where recorded text speaks to a judge."""


def transcript_of(run: Described, redactor: Redactor) -> Transcript:
    entries = list(_entries(run))
    lines = (json.dumps(entry, ensure_ascii=False) for entry in entries)
    text = "\n".join(lines).encode(errors="replace").decode()
    addressed = next(filter(_addresses_the_judge, entries), None)
    place = None
    if addressed:
        place = f"step {addressed['step']}" if "step" in addressed else "the run's input or answer"
    steps = frozenset(entry["step"] for entry in entries if "step" in entry)
    return Transcript(without_secrets(text, redactor), steps, place)


def without_secrets(text: str, redactor: Redactor) -> str:
    """Also removes the secrets that became known after the recording, and sends no placeholder."""
    return with_readable_placeholders(redactor.redact_text(text))


def _entries(run: Described) -> Iterator[dict[str, Any]]:
    if run["input"]:
        yield {"run_input": plain(run["input"])}
    has_tool_steps = any(step["kind"] == "tool" for step in run["steps"])
    roles = ("system", "user") if has_tool_steps else ("system", "user", "tool")
    heard: set[tuple[int, str]] = set()
    conversation = _Conversation()
    for step in run["steps"]:
        entry = {"step": step["number"], **{key: step[key] for key in ("kind", "name", "status")}}
        messages = conversation.read(step)
        if messages is None:
            entry.update(input=plain(step["input"]), output=plain(step["output"]))
        else:
            # Each request repeats the conversation, so only what is new is written.
            entry["new_messages"] = [
                {message.role: message.text}
                for position, message in messages
                if message.role in roles and (position, message.text) not in heard
            ]
            heard.update((position, message.text) for position, message in messages)
            entry["reply"] = _reply(step)
        if step["error"]:
            entry["error"] = plain(step["error"])
        if step["availability"] != "present":
            entry["content"] = step["availability"]
        yield entry
    yield {"run_status": run["status"], "final_answer": final_answer(run)}


class _Conversation:
    """Reads the model calls of a description, whose requests share their earlier messages."""

    def __init__(self) -> None:
        self._provider: providers.Provider | None = None
        self._body: Object = {}
        self._length = 0

    def read(self, step: Described) -> list[tuple[int, Message]] | None:
        """Returns a model call's messages with their positions, or None for any other step.

        If the request only adds to the one before, the earlier messages are left out.
        """
        provider = providers.named(step["name"]) if "settings" in step else None
        if provider is None:
            return None
        body = as_dict(step["input"]["body"])
        messages = self._added(provider, body) if provider is self._provider else None
        if messages is None:
            messages = list(prompt_in(provider, step["input"]).messages)
            self._length = 0
        numbered = list(enumerate(messages, self._length))
        self._provider, self._body = provider, body
        self._length += len(messages)
        return numbered

    def _added(self, provider: providers.Provider, body: Object) -> list[Message] | None:
        for key, items in body.items():
            earlier = as_list(self._body.get(key))
            is_longer = isinstance(items, list) and 0 < len(earlier) < len(items)
            if is_longer and provider.holds_conversation(key) and all(map(is_, earlier, items)):
                new = items[len(earlier) :]
                is_rest_same = without(body, key) == without(self._body, key)
                if is_rest_same and provider.begins_message(new[0]):
                    return provider.messages_in(key, new)
        return None


def _reply(step: Described) -> Tree:
    reply = step.get("reply")
    if not reply:
        return None
    calls = [{"name": call["name"], "arguments": call["arguments"]} for call in reply["tool_calls"]]
    return {"text": reply["text"], "tool_calls": calls}


def _addresses_the_judge(value: Tree) -> bool:
    if isinstance(value, dict):
        return any(map(_addresses_the_judge, [*value, *value.values()]))
    if isinstance(value, list):
        return any(map(_addresses_the_judge, value))
    if not isinstance(value, str):
        return False
    text = _INVISIBLE.sub("", unicodedata.normalize("NFKC", value)).casefold()
    return _ADDRESSES_THE_JUDGE.search(" ".join(text.split())) is not None
