"""Carries a fork's changes on into the forks that are made of it.

Otherwise a fork of a fork would go back to the original model or tool for whatever it asks live,
and so change two things while it reports one.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from runback.core.codec import parse, serialise
from runback.core.log.recording import Recording
from runback.core.redaction import has_placeholder
from runback.core.replay.changes import Change

Part = dict[str, Any]
_LASTING = ("model", "set", "instructions", "tool", "policy")


def inherit(parent: Recording, change: Change) -> tuple[Change, dict[str, Part]]:
    """Also gives, by label, the earlier changes that are out of reach now."""
    lost: dict[str, Part] = {}
    for label, part, at in _earlier(parent):
        is_superseded = label in change.all_parts() or label in lost
        if is_superseded or (part["change"] == "tool" and part["name"] in change.refresh):
            continue
        if _is_out_of_reach(part, parent):
            lost[label] = part
        else:
            change = replace(_with(change, part), kept={**change.kept, label: at})
    return change, lost


def _earlier(run: Recording) -> Iterator[tuple[str, Part, int]]:
    """The latest first."""
    while run.parent and (branch := run.opening.branch):
        parts = parse(run.launch.change) if run.launch.change else {}
        yield from ((k, part, branch.at) for k, part in parts.items() if part["change"] in _LASTING)
        run = run.parent


def _is_out_of_reach(part: Part, parent: Recording) -> bool:
    is_a_place = part["change"] in ("tool", "policy") or part.get("endpoint")
    # A bundle does not get to name code to load, or an address to send the conversation to.
    if (parent.is_foreign and is_a_place) or has_placeholder(serialise(part)):
        return True
    if part["change"] == "policy":
        return not os.path.isfile(part["to"])
    return part["change"] == "tool" and "<" in part["to"]


def _with(change: Change, part: Part) -> Change:
    kind, to, edit = part["change"], part["to"], change.edit
    if kind == "tool":
        return replace(change, tools={**change.tools, part["name"]: to})
    if kind == "policy":
        return replace(change, policy=to)
    if kind == "model":
        edit = replace(edit, model=to, endpoint=part["endpoint"])
    elif kind == "set":
        edit = replace(edit, settings={**edit.settings, part["name"]: serialise(to)})
    else:
        edit = replace(edit, instructions=to)
    return replace(change, edit=edit)
