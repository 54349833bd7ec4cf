"""Runback's own export, which says exactly what each step was."""

from __future__ import annotations

from runback.core.log.vocabulary import STEP_KINDS, StepStatus
from runback.interop.spans.parsed_span import OTHER, ParsedSpan
from runback.providers.loose import as_dict

PREFIXES = ("runback.",)

RUN = "runback.run.id"
RUN_STATUS = "runback.run.status"
TAG = "runback.tag"
KIND = "runback.step.kind"
NAME = "runback.step.name"
STATUS = "runback.step.status"
EFFECT = "runback.step.effect"
LACKS = "runback.step.lacks"
INPUT = "runback.input"
OUTPUT = "runback.output"
SETTINGS = "runback.settings"
"""All the settings of a model call. The GenAI conventions have names for only some."""
ARGUMENTS = "gen_ai.tool.call.arguments"
RESULT = "gen_ai.tool.call.result"

_KINDS = {*STEP_KINDS}
_STATUSES: dict[str, StepStatus] = {
    **{status: status for status in ("ok", "error", "cancelled", "denied")},
    "withheld": "denied",
}


def kind_of(parsed: ParsedSpan) -> str | None:
    kind = parsed.text(KIND)
    if kind in _KINDS:
        return kind
    return OTHER if parsed.text(RUN_STATUS) else None


def read(parsed: ParsedSpan) -> None:
    if kind_of(parsed) is None:
        return
    parsed.is_native = True
    parsed.name = parsed.text(NAME, "gen_ai.agent.name")
    parsed.status = _STATUSES.get(parsed.text(STATUS) or "ok", "unknown")
    effect = parsed.get(EFFECT)
    if isinstance(effect, bool):
        parsed.effect = effect
    if lacks := parsed.text(LACKS):
        parsed.lacks.append(lacks)
    parsed.offer_settings(as_dict(parsed.json(SETTINGS)))
    # These are always JSON, so the text "1" and the number stay apart.
    for side, keys in (("input", (INPUT, ARGUMENTS)), ("output", (OUTPUT, RESULT))):
        for key in keys:
            value = parsed.json(key)
            if value is not None or parsed.get(key) == "null":
                setattr(parsed, side, value)
                if parsed.kind != "model":
                    parsed.taken.add(key)
