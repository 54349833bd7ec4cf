"""Reads what a person can change at a step, in a fork or in an approval."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from runback.core.codec import parse
from runback.core.log.entries import StepRecord
from runback.core.log.recording import Recording
from runback.core.log.usage import model_calls
from runback.core.records import Run, Step
from runback.core.replay.fork_checks import follows_a_node
from runback.core.values.hashing import Ref
from runback.providers.recorded import meaning_of, prompt_of
from runback.query.excerpts import MAX_PARSED

MAX_EDITED = 200_000
# A browser changes line breaks, and a page shows the other characters as escapes.
_ALTERED_BY_A_FORM = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)


class ForkChoices(NamedTuple):
    changes: list[str]
    """The kinds of change that would have an effect from this step on."""
    recorded: dict[str, str]
    """The recorded `result` and its `format`, `model` and `instructions`, as text to edit."""
    reads: list[str]
    """The names of the reads that could be refreshed."""
    has_code: bool


def fork_choices(step: Step) -> ForkChoices:
    recording = step._recording
    later = [each for each in recording.records if each.number >= step.number]
    models = model_calls(later)
    has_code = not recording.launch.imported
    reads = list(dict.fromkeys(each.name for each in later if _can_be_refreshed(each)))
    applies = {
        "result": step.kind != "checkpoint",
        "state": "has_state" in step.facts or follows_a_node(step._record),
        **dict.fromkeys(("model", "instructions", "set", "resample"), bool(models)),
        "refresh": has_code and bool(reads),
        "code": has_code,
    }
    changes = [name for name in applies if applies[name]]
    recorded = _recorded_values(recording, step._record, models[0] if models else None)
    return ForkChoices(changes, recorded, reads, has_code)


def has_editable_arguments(step: Step) -> bool:
    return bool(step.facts.get("can_be_edited")) and _is_small(step._record.input)


def as_editable(tree: Any) -> str:
    return json.dumps(tree, indent=2, ensure_ascii=False)


def result_fields(result: Any) -> dict[str, str]:
    """Returns a result as text to edit, with its format: `json`, `json_text` or `text`."""
    if not isinstance(result, str):
        return {"result": as_editable(result), "format": "json"}
    with suppress(ValueError, msgspec.MsgspecError, RecursionError):
        if result.lstrip().startswith(("{", "[")):
            # This keeps numbers and escapes exactly as they are written.
            return {"result": msgspec.json.format(result, indent=2), "format": "json_text"}
    if _ALTERED_BY_A_FORM.search(result):
        return {"result": as_editable(result), "format": "json"}
    return {"result": result, "format": "text"}


def recorded_text(step: Step) -> str:
    """Returns the step's result if that is text, and otherwise the empty string."""
    output = step._record.output
    result = step._recording.tree_or_none(output) if _is_small(output) else None
    return result if isinstance(result, str) else ""


def laid_out_like(edited: str, recorded: str) -> str:
    """Gives JSON text the recorded spacing, so that a model sees no change but the edit."""
    with suppress(ValueError, msgspec.MsgspecError, RecursionError):
        for indent in (0, -1, 1, 2, 4):
            if msgspec.json.format(recorded, indent=indent) == recorded.strip():
                return msgspec.json.format(edited, indent=indent)
    return msgspec.json.format(edited, indent=0)


def changes_of(fork: Run) -> list[dict[str, Any]]:
    """Returns each part of what a fork changed, with its whole value."""
    return list(parse(fork._recording.launch.change or "{}").values())


def _can_be_refreshed(step: StepRecord) -> bool:
    may_be_read = not step.effect or "unlabelled" in step.facts
    return may_be_read and step.kind not in ("model", "checkpoint", "human")


def _recorded_values(
    recording: Recording, step: StepRecord, model_call: StepRecord | None
) -> dict[str, str]:
    values = {"result": "", "format": "json", "model": "", "instructions": ""}
    if recording.launch.imported and step.kind != "model":
        values["format"] = "text"
    if _is_small(step.output) and recording.has(step.output):
        values |= result_fields(meaning_of(recording, step))
    if model_call is None or model_call.input.size > MAX_PARSED:
        return values
    if prompt := prompt_of(recording, model_call):
        values["model"] = prompt.model or ""
        values["instructions"] = next((m.text for m in prompt.messages if m.role == "system"), "")
    return values


def _is_small(ref: Ref | None) -> bool:
    return ref is not None and ref.size <= MAX_EDITED
