"""Finds arguments that a tool cannot take, and values that came from nothing the model had seen."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from runback.core.codec import Tree
from runback.core.policy.schemas import misfit, parameters_of
from runback.providers.recorded import prompt_of
from runback.query.formatting import brief
from runback.reports.triage.signals import Signal
from runback.reports.triage.transcript import Call, Transcript, Turn, canonical

_MAX_REREADS = 20
"""How many requests of a run are read in full to confirm a suspicion. This keeps time linear."""
_MAX_DEPTH = 12
_TOKEN = re.compile(r"[^\W_]+")
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}\b)")
_IDENTIFIER = re.compile(r"#?[\w.@+-]{2,80}")
_DATE_OR_AMOUNT = re.compile(r"\d{4}-\d\d(?:-\d\d.*)?|\d\d?[.-]\d\d?[.-]\d{2,4}|[+-]?\d+\.\d+")
_ID_NAME = re.compile(r"(?:^|_)(?:ids?|number|code|key|ref)$|[a-z]I[dD]s?$")
_AMOUNT = re.compile(r"(?<![\w.])[$€£]\s?(\d[\d,]*)(\.\d+)?")
_COUNT = re.compile(
    r"\b(?:there are|there were|found|have|has|total of)(?: \w+ly)? \**(?:[4-9]|\d{2,4})\** [a-z]+",
    re.I,
)
_NOT_TEXT = re.compile(
    r'"(?:image_url|input_image|input_file|input_audio|inline_?data|file_?data|media_type'
    r'|image|images|conversation|cachedcontent)"'
)
"""A request with one of these shows the model something that cannot be searched."""

Schemas = dict[str, dict[str, Any]]


def invalid_arguments(transcript: Transcript) -> Iterator[Signal]:
    rereads = 0
    tools: tuple[Any, ...] = ()
    schemas: Schemas = {}
    for turn in transcript.turns:
        if turn.calls and turn.tools is not tools:
            tools = turn.tools
            schemas = schemas_in(tools)
        if rereads >= _MAX_REREADS or not any(_problem(call, schemas) for call in turn.calls):
            continue
        # The tools may have changed between this request and the later one that stood in for it.
        rereads += 1
        prompt = prompt_of(transcript.recording, turn.record)
        own = schemas_in(prompt.tools) if prompt else {}
        for call in turn.calls:
            if problem := _problem(call, own):
                yield Signal("invalid_arguments", problem[0], turn.step, problem[1], 0.5)


def _problem(call: Call, schemas: Schemas) -> tuple[str, str] | None:
    """Returns a title and a reason if the tool cannot take the call."""
    name = call.name
    given = call.arguments
    title = f"Calls {name} with invalid arguments"
    if isinstance(given, str) and given.lstrip().startswith("{"):
        return title, f"the arguments of {name} are not valid JSON"
    if name not in schemas:
        # A provider's own tools are offered without a name, and they succeed.
        if schemas and (call.error or call.record is None):
            return "Calls a tool that was not offered", f"the model was offered no tool {name}"
        return None
    if not isinstance(given, dict):
        return None
    schema = schemas[name]
    required = schema.get("required")
    for key in required if isinstance(required, list) else ():
        if isinstance(key, str) and key not in given:
            return title, f"{name} requires {key}, which is missing"
    properties = schema.get("properties")
    is_closed = schema.get("additionalProperties") is False and isinstance(properties, dict)
    for key, value in given.items():
        if is_closed and key not in schema["properties"]:
            return title, f"{name} takes no argument {key}"
        if value is not None and misfit(key, value, None, [schema]):
            return title, f"{key}={brief(value, 60)} does not fit the schema of {name}"
    return None


def schemas_in(tools: Any, depth: int = 0) -> Schemas:
    """Finds each tool's name and schema, however the provider nests them."""
    if isinstance(tools, dict) and isinstance(tools.get("name"), str) and "tools" not in tools:
        schema = parameters_of(tools) or tools.get("parametersJsonSchema") or {}
        schema = _without_patterns(schema.get("json", schema) if isinstance(schema, dict) else {})
        return {tools["name"]: schema if isinstance(schema, dict) else {}}
    found: Schemas = {}
    if depth < _MAX_DEPTH and isinstance(tools, dict | list | tuple):
        for part in tools.values() if isinstance(tools, dict) else tools:
            found |= schemas_in(part, depth + 1)
    return found


def _without_patterns(schema: Any, depth: int = 0) -> Any:
    """A recorded regular expression could take any time to match, so none is applied."""
    if depth > _MAX_DEPTH:
        return {}
    if isinstance(schema, list):
        return [_without_patterns(part, depth + 1) for part in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: _without_patterns(part, depth + 1)
        for key, part in schema.items()
        if not (key == "pattern" and isinstance(part, str))
    }


def unseen_values(transcript: Transcript) -> Iterator[Signal]:
    """Finds ids in arguments, and figures in writes and replies, that the model did not copy.

    A figure may have been calculated correctly, so it counts for less than an id.
    """
    seen = _Seen(transcript)
    for turn in transcript.turns:
        seen.advance(turn)
        for call in turn.calls:
            yield from _unseen_arguments(seen, turn, call)
        for found in _AMOUNT.finditer(turn.text):
            in_cents = found[1] + (found[2] or ".00")[1:]
            if seen.lacks_number(found[1]) and seen.lacks_number(in_cents):
                reason = f"it states {found[0]}, which is in nothing the model had seen"
                yield Signal("unseen_amount", "States a new amount", turn.step, reason, 0.2, "hint")
                break
        counted = _COUNT.search(turn.text)
        if counted and turn.previous and turn.previous.calls:
            reason = f"it sums up a result as {brief(counted[0])}, and models often miscount"
            yield Signal("count", "States a count", turn.step, reason, 0.3, "hint")
        seen.add(turn.text)


def _unseen_arguments(seen: _Seen, turn: Turn, call: Call) -> Iterator[Signal]:
    for key, value in _leaves(call.arguments, ""):
        reason = f"{key}={brief(value, 60)} appears in nothing the model had seen"
        if _is_identifier(key, value):
            if seen.lacks_identifier(turn, str(value)):
                title = f"Calls {call.name} with a value for {key} that the model had not seen"
                weight = 0.6 if call.is_write else 0.35
                yield Signal("unseen_argument", title, turn.step, reason, weight)
        elif call.is_write and _is_amount(value) and seen.lacks_number(str(abs(int(value)))):
            title = f"Calls {call.name} with a number for {key} that the model had not seen"
            yield Signal("unseen_argument", title, turn.step, reason, 0.3, "behaviour")


def _is_amount(value: Tree) -> bool:
    """A small number is a count or a setting, which needs no source."""
    return type(value) in (int, float) and 10 <= abs(value) < 1e15


def _leaves(value: Tree, key: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    if depth > _MAX_DEPTH:
        return
    if isinstance(value, dict):
        for name, part in value.items():
            yield from _leaves(part, name, depth + 1)
    elif isinstance(value, list):
        for part in value:
            yield from _leaves(part, key, depth + 1)
    elif key:
        yield key, value


def _is_identifier(key: str, value: Tree) -> bool:
    """Whether the value has to be copied from somewhere, unlike prose, a date or a file's name."""
    is_named_so = bool(_ID_NAME.search(key))
    if type(value) is int:
        return is_named_so and value >= 100
    if not (isinstance(value, str) and _IDENTIFIER.fullmatch(value)):
        return False
    if "@" in value[1:]:
        return True
    digits = sum(map(str.isdigit, value))
    if _DATE_OR_AMOUNT.fullmatch(value) or not digits:
        return False
    return is_named_so or (digits >= 3 and not value.isdigit() and "." not in value)


class _Seen:
    """The words and numbers that the model has been shown so far."""

    def __init__(self, transcript: Transcript) -> None:
        self._recording = transcript.recording
        self._upcoming = transcript.calls[::-1]
        self._tokens: set[str] = set()
        self._texts: set[str] = set()
        self._rereads = 0
        self._is_complete = True

    def add(self, text: str) -> None:
        if text not in self._texts:
            self._texts.add(text)
            self._tokens.update(_TOKEN.findall(_THOUSANDS.sub("", text.lower())))

    def advance(self, turn: Turn) -> None:
        """Adds what came before this model call."""
        is_replayable = turn.record.facts.get("fidelity", "replayable") == "replayable"
        self._is_complete = is_replayable and bool(turn.context)
        for message in turn.context:
            self.add(message.text)
        while self._upcoming and self._upcoming[-1].step < turn.step:
            result = self._upcoming.pop().result
            self.add(result if isinstance(result, str) else canonical(result))

    def lacks_number(self, digits: str) -> bool:
        return self._is_complete and digits.replace(",", "") not in self._tokens

    def lacks_identifier(self, turn: Turn, value: str) -> bool:
        """A prefix or a separator may have been added, so the parts are looked for one by one."""
        parts = _TOKEN.findall(value.lower())
        if "@" not in value:
            unknown = (part for part in parts if part not in self._tokens)
            parts = [_core_of(part) for part in unknown if not part.isalpha()]
        missing = [part for part in parts if part not in self._tokens]
        if not (missing and self._is_complete) or self._rereads >= _MAX_REREADS:
            return False
        self._rereads += 1
        request = self._recording.read(turn.record.input).decode(errors="replace").lower()
        if _NOT_TEXT.search(request):
            return False
        # A number that is only a piece of a longer one does not count as seen.
        patterns = {part: rf"(?<!\d){re.escape(part)}(?!\d)" for part in missing}
        self._tokens.update(part for part in missing if re.search(patterns[part], request))
        return not self._tokens.issuperset(missing)


def _core_of(part: str) -> str:
    """Returns the number in an id such as `w2378`, which a user may give without its letter."""
    found = re.fullmatch(r"[a-z]{1,3}(\d{4,})", part)
    return found[1] if found else part
