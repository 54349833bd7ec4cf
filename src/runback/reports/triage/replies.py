"""Finds replies that are empty or cut off, and claims that results contradict."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import replace

from runback.core.codec import serialise
from runback.core.errors import Error
from runback.core.log.recording import Recording
from runback.query.formatting import brief
from runback.reports.claims import action_claims, check_claims, words
from runback.reports.claims.explicit import Load
from runback.reports.claims.report import DRIFT
from runback.reports.claims.sources import Source
from runback.reports.triage import arguments, tool_names
from runback.reports.triage.signals import Signal
from runback.reports.triage.transcript import Call, Transcript, Turn

# Inside a reply's own text, JSON escapes these quotes, so the text cannot match.
_AT_THE_LIMIT = re.compile(
    rb'(?<!\\)"[\w.]{0,60}reasons?"\s*:\s*\[?\s*"(?:length|max_(?:output_)?tokens|model_length)"',
    re.I,
)
_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_CONTRADICTED = "Makes a claim that a result contradicts"
_RECENT_CALLS = 50


def incomplete_replies(transcript: Transcript) -> Iterator[Signal]:
    recording = transcript.recording
    at_the_limit = _imported_at_the_limit(recording)
    for turn in transcript.turns:
        facts = turn.record.facts
        weight = 0.65 if turn is transcript.turns[-1] else 0.35
        if turn.step in at_the_limit or _is_at_the_limit(recording, turn):
            title = "A reply is cut off at the token limit"
            yield Signal("cut_off", title, turn.step, "the reply ends at the token limit", weight)
        elif facts.get("ending") == "interrupted" and "whole" not in facts:
            title = "A reply is cut off in mid-stream"
            yield Signal("cut_off", title, turn.step, "the stream ends before the reply", weight)
        elif _is_empty(turn):
            reason = "the reply has no text and no tool call"
            yield Signal("empty_reply", "A reply is empty", turn.step, reason, weight)


def _is_empty(turn: Turn) -> bool:
    facts = turn.record.facts
    is_complete = facts.get("fidelity", "replayable") == "replayable" and "ending" not in facts
    return is_complete and turn.reply is not None and not (turn.text.strip() or turn.calls)


def _is_at_the_limit(recording: Recording, turn: Turn) -> bool:
    if turn.record.origin == "imported":
        used = turn.record.facts.get("usage", {}).get("output_tokens")
        return bool(used) and any(turn.settings.get(key) == used for key in _LIMITS)
    output = recording.tree_or_none(turn.record.output)
    body = output.get("body", output) if isinstance(output, dict) else None
    data = body.encode(errors="replace") if isinstance(body, str) else serialise(body)
    return bool(_AT_THE_LIMIT.search(data))


def _imported_at_the_limit(recording: Recording) -> set[int]:
    """An import keeps the reason why a reply ended only among the source's other fields."""
    steps = set()
    for note in recording.timeline.notes:
        is_readable = note.topic == "source" and recording.has(note.items)
        if is_readable and _AT_THE_LIMIT.search(recording.read(note.items)):
            steps |= {item["step"] for item in recording.tree(note.items)}
    return steps


def contradicted_actions(transcript: Transcript) -> Iterator[Signal]:
    """Checks each reply that says something was done against the calls made before it."""
    recording = transcript.recording
    upcoming = transcript.calls[::-1]
    sources: list[Source] = []
    has_failure = False
    has_only_read = bool(transcript.calls)
    for turn in transcript.turns:
        while upcoming and upcoming[-1].step < turn.step:
            call = upcoming.pop()
            has_failure |= not call.has_succeeded
            has_only_read &= tool_names.reads(call.name) and not call.is_write
            if call.record:
                sources.append(_source(recording, call))
        if not (has_failure or has_only_read):
            continue
        for claim in action_claims.action_claims_in(turn.text):
            said = brief(claim.text, 100)
            if has_only_read and claim.is_own and claim.verb in action_claims.ACTION_WORDS:
                yield _unfounded(claim, turn)
            finding = action_claims.judge(claim, sources[-_RECENT_CALLS:]) if has_failure else None
            if finding and finding.verdict == DRIFT:
                reason = f"it says {said}, but {finding.source} did not do that"
                yield Signal("claim", _CONTRADICTED, turn.step, reason, 0.7)


def _unfounded(claim: action_claims.ActionClaim, turn: Turn) -> Signal:
    """A claim of an action, from a model that has only read, may be about its own text.

    It is a problem if its verb and its object name a tool that the model was offered.
    """
    said = brief(claim.text, 100)
    named = {claim.verb, *words.stems(claim.object)}
    for tool in arguments.schemas_in(turn.tools):
        name = words.vocabulary(tool.rpartition("__")[2])
        if claim.verb in name and name <= named:
            title = f"Says that it did something without calling {tool}"
            return Signal("claim", title, turn.step, f"it says {said}, but has only read", 0.5)
    title = "Says that it did something, but has only read"
    reason = f"it says {said}, but no earlier call changed anything"
    return Signal("claim", title, turn.step, reason, 0.4, "behaviour")


def _source(recording: Recording, call: Call) -> Source:
    """A result that reads as an error counts as one here, whatever the step's status."""
    assert call.record
    return Source(recording, replace(call.record, status="error") if call.error else call.record)


def contradicted_answer(transcript: Transcript, load: Load) -> Iterator[Signal]:
    recording = transcript.recording
    if not transcript.calls:
        return
    answers = [turn.step for turn in transcript.turns if turn.text]
    last = answers[-1] if answers else recording.records[-1].number
    with suppress(Error):
        for claim in check_claims(recording, load, None).claims:
            if claim.verdict == DRIFT:
                reason = f"it says {brief(claim.text, 100)}, but {claim.reason}"
                yield Signal("claim", _CONTRADICTED, claim.step or last, reason, 0.6)
