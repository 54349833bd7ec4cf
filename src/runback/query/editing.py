"""Reads what a person can change at a step, in a fork or in an approval."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from runback.core.log.entries import StepRecord
from runback.core.log.recording import Recording
from runback.core.log.usage import model_calls
from runback.core.records import Step
from runback.core.replay.fork_checks import follows_a_node
from runback.core.values.hashing import Ref
from runback.providers.recorded import meaning_of, prompt_of
from runback.query.excerpts import MAX_PARSED

MAX_EDITED = 200_000


class ForkChoices(NamedTuple):
    changes: list[str]
    """The kinds of change that would have an effect from this step on."""
    recorded: dict[str, str]
    """The recorded `result`, `model` and `instructions`, as text to edit."""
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


def _can_be_refreshed(step: StepRecord) -> bool:
    may_be_read = not step.effect or "unlabelled" in step.facts
    return may_be_read and step.kind not in ("model", "checkpoint", "human")


def _recorded_values(
    recording: Recording, step: StepRecord, model_call: StepRecord | None
) -> dict[str, str]:
    values = {"result": "", "model": "", "instructions": ""}
    if _is_small(step.output) and recording.has(step.output):
        values["result"] = as_editable(meaning_of(recording, step))
    if model_call is None or model_call.input.size > MAX_PARSED:
        return values
    if prompt := prompt_of(recording, model_call):
        values["model"] = prompt.model or ""
        values["instructions"] = next((m.text for m in prompt.messages if m.role == "system"), "")
    return values


def _is_small(ref: Ref | None) -> bool:
    return ref is not None and ref.size <= MAX_EDITED
