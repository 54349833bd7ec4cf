"""Finds the rewards and evaluations among the fields that an import keeps raw.

An import stores those fields with the run. So the same code serves a new import, and a run that was
imported before Runback had scores.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from runback.core.errors import Error
from runback.core.log.entries import LAST_TIMESTAMP
from runback.core.log.recording import Recording
from runback.core.redaction import Redactor
from runback.core.scores import Score, as_label, new_score
from runback.providers.loose import Object, as_dict, as_str, objects

_OUTCOME_KEYS = ("reward", "score", "success", "resolved", "passed", "correct", "is_correct")
_COLLECTION_KEYS = ("rewards", "scores")
_CONTAINER_KEYS = (
    "extra",
    "metadata",
    "metrics",
    "final_metrics",
    "reward_info",
    "verifier_result",
)
_OPENINFERENCE = re.compile(
    r"(?P<item>(?:trace\.|session\.)?(?:evaluation|annotation)s\.\d+)"
    r"\.(?:evaluation|annotation)\.(?P<field>\w+)"
)
_GENAI_FIELDS = {
    "name": "gen_ai.evaluation.name",
    "score": "gen_ai.evaluation.score.value",
    "label": "gen_ai.evaluation.score.label",
    "explanation": "gen_ai.evaluation.explanation",
}
_VERDICTS = {"pass": True, "passed": True, "fail": False, "failed": False}


class SourceScore(NamedTuple):
    """A score as its source has it, not yet checked or redacted."""

    name: str
    value: Any
    step: int | None
    by: str | None = None
    reason: str | None = None
    time: int | None = None


def in_raw(raw: Any, step: int | None) -> Iterator[SourceScore]:
    """Yields the scores in the raw fields of a step, or with no `step` in those of the run."""
    for part in objects(raw if isinstance(raw, list) else [raw]):
        if "span_id" in part:
            yield from _in_span(part, step)
        else:
            yield from _in_record(part, step)


def in_recording(recording: Recording) -> Iterator[SourceScore]:
    """Yields the scores that an imported run holds from its source."""
    notes = [note for note in recording.timeline.notes if note.topic == "source"]
    items = [item for note in notes for item in objects(recording.tree_or_none(note.items))]
    for item in items:
        step = item.get("step")
        yield from in_raw(item.get("raw"), step if type(step) is int else None)
    # The tag outlives the raw fields, which pruning removes and a capture level leaves out.
    if not items and source_format(recording) == "tau-bench":
        with suppress(KeyError, ValueError):
            yield SourceScore("reward", float(recording.opening.tags["reward"]), None)


def source_format(recording: Recording) -> str | None:
    """Returns the format that a run was imported from. Pruning keeps this."""
    conditions = as_dict(recording.tree_or_none(recording.opening.conditions))
    return as_str(as_dict(conditions.get("source")).get("format")) or None


def as_scores(
    found: Iterable[SourceScore], run: str, format: str, started: int, redactor: Redactor
) -> list[Score]:
    """Returns the scores to store, and leaves out any whose value cannot be a score.

    A score without a time gets the run's start, so that importing it again adds nothing.
    """
    scores = []
    for name, value, step, by, reason, time in found:
        is_timed = time is not None and 0 < time < LAST_TIMESTAMP
        with suppress(Error):
            score = new_score(
                redactor,
                run,
                _label(redactor, re.sub("[<>=]", "_", name)),
                _label(redactor, value) if isinstance(value, str) else value,
                source="import",
                by=_label(redactor, by or format),
                step=step,
                reason=reason,
                time=time if time and is_timed else started,
            )
            scores.append(score)
    return scores


def _label(redactor: Redactor, text: str) -> str:
    return as_label(redactor.redact_text(text))


def _number(value: float) -> float:
    """Makes true and false into 1 and 0, where they need not mean a pass and a fail."""
    return int(value) if isinstance(value, bool) else value


def _in_record(record: Object, step: int | None, depth: int = 0) -> Iterator[SourceScore]:
    # On a step, a key such as `success` or `score` is more likely a tool's result than a judgement.
    for key in _OUTCOME_KEYS if step is None else ("reward",):
        if isinstance(record.get(key), int | float):
            yield SourceScore(key, _number(record[key]) if key == "score" else record[key], step)
    for key in _COLLECTION_KEYS:
        for name, value in as_dict(record.get(key)).items():
            if isinstance(value, int | float):
                yield SourceScore(name, _number(value), step)
    if depth < 2:
        for key in _CONTAINER_KEYS:
            yield from _in_record(as_dict(record.get(key)), step, depth + 1)


def _in_span(span: Object, step: int | None) -> Iterator[SourceScore]:
    attributes = as_dict(span.get("attributes"))
    items: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in attributes.items():
        if match := _OPENINFERENCE.fullmatch(key):
            items[match["item"]][match["field"]] = value
    for item, fields in items.items():
        is_about_span = not item.startswith(("trace.", "session."))
        yield from evaluation(fields, step if is_about_span else None)
    for carrier in (span, *objects(span.get("events"))):
        held = as_dict(carrier.get("attributes"))
        yield from evaluation({name: held.get(key) for name, key in _GENAI_FIELDS.items()}, step)


def evaluation(fields: Mapping[str, Any], step: int | None) -> Iterator[SourceScore]:
    """Yields an evaluation's number and its label. With both, the label is `NAME.label`."""
    name = as_str(fields.get("name"))
    if not name:
        return
    by = as_str(fields.get("identifier") or fields.get("annotator_kind")) or None
    reason = as_str(fields.get("explanation")) or None
    if isinstance(fields.get("score"), int | float):
        yield SourceScore(name, _number(fields["score"]), step, by, reason)
        name += ".label"
        reason = None
    if label := as_str(fields.get("label")):
        yield SourceScore(name, _VERDICTS.get(label.lower(), label), step, by, reason)
