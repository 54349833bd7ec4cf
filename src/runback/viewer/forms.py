"""Fills in the form for a fork, and reads what was submitted."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from runback.core.errors import Error
from runback.core.records import Step
from runback.core.replay.changes import Change
from runback.experiments.inheritance import inherit
from runback.query import editing, formatting, status
from runback.viewer.worker import ForkEdits


class ForkForm(NamedTuple):
    changes: list[str]
    fields: dict[str, str]
    """The recorded values that the fields start with."""
    reads: list[str]
    inherited: list[str]
    """The changes of earlier forks that still apply."""
    has_own_tools: bool
    """True if an earlier fork replaced a tool. A replacement runs even for an effect."""
    lacks_endpoint: bool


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
    )


def edits_of(form: Mapping[str, str]) -> ForkEdits:
    """Returns the change that was selected, and ignores the fields of the other changes."""
    match form.get("change"):
        case "result":
            return ForkEdits(result=json_in(form, "result"))
        case "state":
            return ForkEdits(state={text_in(form, "path"): json_in(form, "state")})
        case "model":
            return ForkEdits(model=_no_address(text_in(form, "model")))
        case "set":
            return ForkEdits(set={text_in(form, "setting"): _no_address(json_in(form, "value"))})
        case "instructions":
            return ForkEdits(instructions=text_in(form, "instructions"))
        case "resample":
            return ForkEdits(resample=True)
        case "refresh":
            return ForkEdits(refresh=text_in(form, "refresh"))
        case "code":
            return ForkEdits(code=True)
    raise Error("Pick one change.", "To replace a tool or the policy, use: runback fork")


def _no_address(value: Any) -> Any:
    """Refuses addresses, because a model's name or a setting could send requests elsewhere."""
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
