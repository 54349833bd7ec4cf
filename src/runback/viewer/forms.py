"""Fills in the form for a change, which forks and cohorts share, and reads what was submitted."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from runback.core.errors import Error
from runback.core.records import Run, Step
from runback.core.replay.changes import Change
from runback.experiments.inheritance import inherit
from runback.query import editing, formatting, status
from runback.viewer.edits import ForkEdits
from runback.viewer.rendering import legible
from runback.viewer.submissions import FieldError

_FIELDS = {
    "result": ("result",),
    "state": ("path", "state"),
    "model": ("model",),
    "instructions": ("instructions",),
    "set": ("setting", "value"),
}
"""The fields of each change that is typed. The other changes are only picked."""


class ForkForm(NamedTuple):
    changes: list[str]
    fields: dict[str, str]
    """The recorded values that the fields start with."""
    reads: Sequence[str] = ()
    inherited: Sequence[str] = ()
    """The changes of earlier forks that still apply."""
    has_own_tools: bool = False
    """True if an earlier fork replaced a tool. A replacement runs even for an effect."""
    lacks_endpoint: bool = False
    recorded_text: str = ""
    """The recorded result, if that is text."""


def fork_form(step: Step) -> ForkForm:
    choices = editing.fork_choices(step)
    inherited, _ = inherit(status.recording_of(step), Change(at=step.number))
    has_endpoint = choices.has_code or inherited.edit.endpoint or os.environ.get("OPENAI_BASE_URL")
    return ForkForm(
        choices.changes,
        choices.recorded,
        reads=choices.reads,
        inherited=list(map(formatting.change, inherited.all_parts().values())),
        has_own_tools=bool(inherited.tools),
        lacks_endpoint=not has_endpoint,
        recorded_text=editing.recorded_text(step),
    )


def fields_of(fork: Run) -> dict[str, str]:
    """Returns what a form has to hold in order to make this fork's change again."""
    fields: dict[str, str] = {}
    for part in editing.changes_of(fork):
        fields.setdefault("change", part["change"])
        match part["change"]:
            case "result":
                fields |= editing.result_fields(part["to"])
            case "state":
                fields |= {"path": part["name"], "state": editing.as_editable(part["to"])}
            case "set":
                fields |= {"setting": part["name"], "value": json.dumps(part["to"])}
            case "model" | "instructions":
                fields[part["change"]] = part["to"]
            case "refresh":
                fields["refresh"] = part["name"]
    return fields


def edits_of(form: Mapping[str, str], offer: ForkForm) -> ForkEdits:
    """Returns every value that was edited, whichever tab is showing.

    A change that has nothing to edit counts only if its tab is showing and no value was edited,
    so looking at a tab never changes the fork.
    """
    picked = form.get("change", "")
    edits: dict[str, Any] = {}
    for change, names in _FIELDS.items():
        is_offered = change == picked or change in offer.changes
        if is_offered and any(_is_touched(form, offer, name) for name in names):
            edits[change] = _value_of(change, form, offer)
    if _has_other_format(form, offer):
        edits["result"] = _result_in(form, offer)
    if "result" in edits and _is_recorded(edits["result"], offer):
        del edits["result"]
    if edits:
        return ForkEdits(**edits)
    if picked == "refresh":
        return ForkEdits(refresh=text_in(form, "refresh"))
    if picked in ("resample", "code"):
        return ForkEdits(resample=picked == "resample", code=picked == "code")
    if picked in _FIELDS:
        raise Error("Nothing is changed yet.", "Edit a value, or pick another kind of change.")
    raise Error("Pick one change.", "To replace a tool or the policy, use: runback fork")


def _is_touched(form: Mapping[str, str], offer: ForkForm, name: str) -> bool:
    shown = str(legible(offer.fields.get(name, "")))
    return name in form and _lines(form[name]).strip() != _lines(shown).strip()


def _has_other_format(form: Mapping[str, str], offer: ForkForm) -> bool:
    recorded = offer.fields.get("format")
    return bool(offer.fields.get("result")) and form.get("format", recorded) != recorded


def _is_recorded(result: Any, offer: ForkForm) -> bool:
    """Whether a result differs from the recorded one in its layout at most."""
    if not offer.fields.get("result"):
        return False
    return json.dumps(result) == json.dumps(_result_in(offer.fields, offer))


def _value_of(change: str, form: Mapping[str, str], offer: ForkForm) -> Any:
    match change:
        case "result":
            return _result_in(form, offer)
        case "state":
            return {text_in(form, "path"): json_in(form, "state")}
        case "model":
            return no_address("model", text_in(form, "model"))
        case "set":
            return {text_in(form, "setting"): no_address("value", json_in(form, "value"))}
    return text_in(form, "instructions")


def _result_in(form: Mapping[str, str], offer: ForkForm) -> Any:
    if form.get("format") == "text":
        return _lines(form.get("result", ""))
    value = json_in(form, "result")
    if form.get("format") == "json_text":
        return editing.laid_out_like(text_in(form, "result"), offer.recorded_text)
    return value


def no_address(field: str, value: Any) -> Any:
    """Refuses addresses, because a model's name or a setting could send requests elsewhere."""
    if isinstance(value, dict | list) or "//" in str(value):
        raise FieldError(
            field,
            "The viewer takes a plain name, word or number here, and no address.",
            "For anything else, use the command line: runback fork",
        )
    return value


def _lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def text_in(form: Mapping[str, str], name: str) -> str:
    if not (text := _lines(form.get(name, "")).strip()):
        raise FieldError(name, f"The field for the {name} is empty.", "Fill it in.")
    return text


def json_in(form: Mapping[str, str], name: str) -> Any:
    try:
        return msgspec.json.decode(text_in(form, name))
    except (msgspec.MsgspecError, RecursionError) as problem:
        hint = 'Text needs quotes of its own, as in "some text".'
        if name == "result":
            hint = "Correct it, or choose the format “Plain text”."
        raise FieldError(name, f"The {name} is not valid JSON: {problem}.", hint) from None
