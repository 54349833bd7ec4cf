"""What the forms for a fork and for a decision offer, and what their fields come to."""

from __future__ import annotations

import datetime as dt
import json
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from runback.core.errors import Error
from runback.core.log.recording import Recording
from runback.core.log.usage import model_calls
from runback.core.policy.inbox import Pending
from runback.core.records import Step
from runback.core.replay.changes import Change
from runback.core.values.hashing import Ref
from runback.experiments.inheritance import inherit
from runback.query import formatting
from runback.query.conversations import meaning_of, prompt_of
from runback.query.excerpts import MAX_PARSED
from runback.viewer.worker import Edits

MAX_EDITED = 200_000


class Offer(NamedTuple):
    changes: list[str]
    fields: dict[str, str]
    """What the fields hold at first: as recorded."""
    reads: list[str]
    inherited: list[str]
    """The changes of earlier forks that stay in force."""
    has_own_tools: bool
    """Whether one of those is a function in a tool's place, which runs even for an effect."""
    lacks_endpoint: bool


def offer_at(step: Step) -> Offer:
    recording, record = step._recording, step._record
    later = [each for each in recording.records if each.number >= step.number]
    has_code, models = not recording.launch.imported, model_calls(later)
    askable = [each for each in later if not each.effect or "unlabelled" in each.facts]
    reads = [each.name for each in askable if each.kind not in ("model", "checkpoint", "human")]
    offered = {
        "result": step.kind != "checkpoint",
        "state": "has_state" in step.facts,
        **dict.fromkeys(("model", "instructions", "set", "resample"), bool(models)),
        "refresh": has_code and bool(reads),
        "code": has_code,
    }
    is_readable = models and models[0].input.size <= MAX_PARSED
    prompt = prompt_of(recording, models[0]) if is_readable else None
    messages = prompt.messages if prompt else ()
    has_answer = is_editable(record.output) and recording.has(record.output)
    fields = {
        "result": editable(meaning_of(recording, record)) if has_answer else "",
        "model": (prompt.model if prompt else None) or "",
        "instructions": next((m.text for m in messages if m.role == "system"), ""),
    }
    changes = [name for name, is_offered in offered.items() if is_offered]
    lasting, _ = inherit(recording, Change(at=step.number))
    return Offer(
        changes,
        fields,
        reads=list(dict.fromkeys(reads)),
        inherited=list(map(formatting.change, lasting.all_parts().values())),
        has_own_tools=bool(lasting.tools),
        lacks_endpoint=not (has_code or lasting.edit.endpoint or os.environ.get("OPENAI_BASE_URL")),
    )


def is_editable(ref: Ref | None) -> bool:
    return ref is not None and ref.size <= MAX_EDITED


def editable(tree: Any) -> str:
    return json.dumps(tree, indent=2, ensure_ascii=False)


class Request(NamedTuple):
    """Something that waits for a person."""

    pending: Pending
    arguments: str | None
    """As JSON, if they can be edited."""
    has_expired: bool
    settlements: int
    """How many the step has had, by which a page that is out of date is told."""


def request_of(recording: Recording, pending: Pending) -> Request:
    step = recording.timeline.steps[pending.step]
    can_be_edited = step.facts.get("can_be_edited") and is_editable(step.input)
    has_expired = pending.expires is not None and pending.expires < dt.datetime.now(dt.UTC)
    arguments = editable(pending.input) if can_be_edited else None
    return Request(pending, arguments, has_expired, len(step.facts.get("settlements", ())))


def edits_of(form: Mapping[str, str]) -> Edits:
    """The one change that is picked. The other changes' fields are not read."""
    match form.get("change"):
        case "result":
            return Edits(result=json_in(form, "result"))
        case "state":
            return Edits(state={text_in(form, "path"): json_in(form, "state")})
        case "model":
            return Edits(model=_no_address(text_in(form, "model")))
        case "set":
            return Edits(set={text_in(form, "setting"): _no_address(json_in(form, "value"))})
        case "instructions":
            return Edits(instructions=text_in(form, "instructions"))
        case "resample":
            return Edits(resample=True)
        case "refresh":
            return Edits(refresh=text_in(form, "refresh"))
        case "code":
            return Edits(code=True)
    raise Error("Pick one change.", "Another tool or policy takes the command line: runback fork")


def _no_address(value: Any) -> Any:
    """A model's name can carry an endpoint, and a setting can name a server for it to call."""
    if isinstance(value, dict | list) or "//" in str(value):
        raise Error(
            "The viewer takes a plain name, word or number here, and no address.",
            "For anything else, use the command line: runback fork",
        )
    return value


def text_in(form: Mapping[str, str], name: str) -> str:
    if not (text := form.get(name, "").replace("\r\n", "\n").strip()):
        raise Error(f"The {name} is empty.", "Fill it in.")
    return text


def json_in(form: Mapping[str, str], name: str) -> Any:
    try:
        return msgspec.json.decode(text_in(form, name))
    except (msgspec.MsgspecError, RecursionError) as problem:
        hint = 'Text needs quotes of its own, as in "some text".'
        raise Error(f"The {name} is not valid JSON: {problem}.", hint) from None
