"""Carries a fork's changes over to the forks that are made from it.

Otherwise a fork of a fork would use the original model or tool for its live steps, and so change
two things while it reports one.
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
    """Returns the combined change, and by label the earlier changes that cannot be applied."""
    lost: dict[str, Part] = {}
    for label, part, at in _earlier(parent):
        is_superseded = label in change.all_parts() or label in lost
        if is_superseded or (part["change"] == "tool" and part["name"] in change.refresh):
            continue
        if _cannot_be_applied(part, parent):
            lost[label] = part
        else:
            change = replace(_with(change, part), kept={**change.kept, label: at})
    return change, lost


def _earlier(run: Recording) -> Iterator[tuple[str, Part, int]]:
    """Yields the lasting changes of the run and its ancestors, latest first."""
    while run.parent and run.opening.branch:
        at = run.opening.branch.at
        parts = parse(run.launch.change) if run.launch.change else {}
        yield from ((k, part, at) for k, part in parts.items() if part["change"] in _LASTING)
        run = run.parent


def _cannot_be_applied(part: Part, parent: Recording) -> bool:
    names_location = part["change"] in ("tool", "policy") or part.get("endpoint")
    # A run from a bundle must not choose code to load, or where to send the conversation.
    if (parent.is_foreign and names_location) or has_placeholder(serialise(part)):
        return True
    if part["change"] == "policy":
        return not os.path.isfile(part["to"])
    return part["change"] == "tool" and "<" in part["to"]


def _with(change: Change, part: Part) -> Change:
    kind = part["change"]
    to = part["to"]
    edit = change.edit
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
