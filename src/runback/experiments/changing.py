"""Validates the user's keyword arguments for a change, and turns them into a `Change`."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict, Unpack

from runback.core.codec import TAG, Encoded, Tree, encode, encode_checked, serialise
from runback.core.credentials import scrub_url
from runback.core.errors import Error
from runback.core.replay.changes import Change, ModelEdit, split_path
from runback.core.stored_names import name_of
from runback.runtime.base.configuration import find_settings
from runback.runtime.base.import_reference import check_reference

Functions = Mapping[str, Callable[..., Any]]

_FORMS: dict[str, tuple[Any, str]] = {
    "state": (Mapping, '{"cart.total": 0}'),
    "model": (str, '"NAME"'),
    "set": (Mapping, '{"temperature": 0}'),
    "instructions": (str, 'Path("prompt.txt").read_text()'),
    "tool": (Mapping, '{"NAME": function}'),
    "policy": (str | os.PathLike, '"policy.toml"'),
}


class Changes(TypedDict, total=False):
    result: Any
    state: Mapping[str, Any] | None
    model: str | None
    """A name, or `NAME@BASE_URL`."""
    set: Mapping[str, Any] | None
    instructions: str | None
    """The text of the instructions, not a path."""
    resample: bool
    fresh: bool
    refresh: str | Sequence[str] | None
    tool: Mapping[str, str | Callable[..., Any]] | None
    policy: str | os.PathLike[str] | None
    code: bool
    allow_effects: bool


def change_of(**given: Unpack[Changes]) -> tuple[Change, Functions]:
    """Returns the change, with no position yet, and the tools that were given as functions."""
    if unknown := given.keys() - Changes.__annotations__.keys():
        known = ", ".join(Changes.__annotations__)
        raise Error(f"`{min(unknown)}` is not a kind of change.", f"The changes are: {known}.")
    _require_forms(given)
    tools = given.get("tool") or {}
    state = given.get("state") or {}
    refresh = given.get("refresh") or ()
    policy = given.get("policy")
    for path in state:
        split_path(path)
    if policy:
        find_settings(os.getcwd(), os.fspath(policy))
    settings = {key: stored(value) for key, value in (given.get("set") or {}).items()}
    change = Change(
        at=0,
        result=stored(given["result"]) if "result" in given else None,
        state={path: stored(value) for path, value in state.items()},
        edit=ModelEdit(*split_model(given.get("model")), settings, given.get("instructions")),
        resample=given.get("resample", False),
        fresh=given.get("fresh", False),
        refresh=(refresh,) if isinstance(refresh, str) else tuple(refresh),
        tools={
            name: name_of(tool) if callable(tool) else check_reference(tool)
            for name, tool in tools.items()
        },
        policy=os.path.abspath(policy) if policy else None,
        code=given.get("code", False),
        allow_effects=given.get("allow_effects", False),
    )
    return change, {name: tool for name, tool in tools.items() if callable(tool)}


def _require_forms(given: Mapping[str, Any]) -> None:
    for name, (kinds, example) in _FORMS.items():
        value = given.get(name)
        if value is not None and not isinstance(value, kinds):
            raise Error(f"`{name}` cannot be a {type(value).__name__}.", f"Write: {name}={example}")
    for name, tool in (given.get("tool") or {}).items():
        if not (callable(tool) or isinstance(tool, str)):
            raise Error(f"The new {name} is not a function.", f"Write: tool={_FORMS['tool'][1]}")


def stored(value: Any) -> bytes:
    encoded = encode_checked(value)
    if encoded.unserializable:
        raise Error(
            f"The value cannot be stored: {encoded.unserializable[0].reason}.",
            "Register its type with runback.register().",
        )
    return encoded.data


def as_shown(value: Tree) -> Encoded:
    """Encodes a value that may be written as `runback show --json` prints it, with type tags."""
    return Encoded(serialise(value)) if TAG in json.dumps(value) else encode(value)


def split_model(given: str | None) -> tuple[str | None, str | None]:
    """Returns the name and the address in `NAME@BASE_URL`."""
    # A model's own name may hold an @, as on Vertex.
    found = re.fullmatch(r"(.*?)@?(\b[a-zA-Z]+://.*)", given or "")
    if not found:
        return given or None, None
    name, url = found.groups()
    if not (name and re.match(r"https?://[^/?#]+[^?#]*$", url)) or scrub_url(url) != url:
        raise Error(
            f"{scrub_url(url)} is not a valid address for a model.",
            'Write `model="NAME@https://host/v1"`, and put its key in RUNBACK_MODEL_API_KEY.',
        )
    return name, url
