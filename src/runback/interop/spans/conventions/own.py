"""Runback's own export, which says exactly what each step was."""

from __future__ import annotations

from runback.core.log.entries import KINDS
from runback.interop.spans.reading import OTHER, Reading
from runback.providers.loose import as_dict

RUN, RUN_STATUS, TAG = "runback.run.id", "runback.run.status", "runback.tag"
KIND, NAME, STATUS = "runback.step.kind", "runback.step.name", "runback.step.status"
EFFECT, LACKS = "runback.step.effect", "runback.step.lacks"
INPUT, OUTPUT = "runback.input", "runback.output"
SETTINGS = "runback.settings"
"""All of a model call's. The conventions have names for only some."""
ARGUMENTS, RESULT = "gen_ai.tool.call.arguments", "gen_ai.tool.call.result"

_KINDS = {*KINDS, "claim", "undo"}
_STATUSES = {
    **{status: status for status in ("ok", "error", "cancelled", "denied")},
    "withheld": "denied",
}


def kind_of(reading: Reading) -> str | None:
    if (kind := reading.text(KIND)) in _KINDS:
        return kind
    return OTHER if reading.text(RUN_STATUS) else None


def read(reading: Reading) -> None:
    if kind_of(reading) is None:
        return
    reading.is_exact = True
    reading.name = reading.text(NAME, "gen_ai.agent.name")
    reading.status = _STATUSES.get(reading.text(STATUS) or "ok", "unknown")
    if isinstance(effect := reading.get(EFFECT), bool):
        reading.effect = effect
    if lacks := reading.text(LACKS):
        reading.lacks.append(lacks)
    reading.offer_settings(as_dict(reading.json(SETTINGS)))
    # These are always JSON, so the text "1" and the number stay apart.
    for side, keys in (("input", (INPUT, ARGUMENTS)), ("output", (OUTPUT, RESULT))):
        for key in keys:
            if (value := reading.json(key)) is not None or reading.get(key) == "null":
                setattr(reading, side, value)
                reading.taken.update([key] if reading.kind != "model" else [])
