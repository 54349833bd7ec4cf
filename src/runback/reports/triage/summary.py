"""Runs the detectors over one run, and keeps only what comparing it with other runs needs."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from runback.core.codec import Tree
from runback.core.log.recording import Recording
from runback.core.records import Run
from runback.core.settings import Price
from runback.query.cost import from_position
from runback.query.formatting import brief
from runback.reports.claims.explicit import Load
from runback.reports.triage import arguments, dialogue, errors, repeats, replies, tool_names
from runback.reports.triage.signals import Signal
from runback.reports.triage.transcript import Call, Transcript, canonical

Verdict: TypeAlias = Literal["failing", "passing", "unscored"]

_DETECTORS = (
    errors.tool_errors,
    errors.failed_writes,
    errors.model_errors,
    errors.effects_in_doubt,
    errors.crashes,
    repeats.repeated_calls,
    repeats.repeated_replies,
    replies.incomplete_replies,
    replies.contradicted_actions,
    arguments.invalid_arguments,
    arguments.unseen_values,
    dialogue.writes,
    dialogue.objections,
    dialogue.user_turns,
    dialogue.giving_up,
    dialogue.last_step,
)
_TASK_TAG = re.compile(
    r"(?:task|case|test_?case|example|instance|problem|question|scenario|sample)(?:[_.-]?id)?", re.I
)
_MAX_CALLS = 300
_MAX_SIGNALS = 200
_MAX_PER_PATTERN = 8
_MAX_REPLY = 1000
_PROSE_WORDS = 8
_DISTINCTIVE_REQUEST = 120


class CallSummary(NamedTuple):
    name: str
    step: int
    decided_in: int
    is_action: bool
    """Whether it is a write or a hand-off."""
    has_succeeded: bool
    arguments: dict[str, tuple[int, str]]
    """A hash and a short form of each argument, except prose, which no two runs word alike."""
    result: int
    """A hash of the result."""
    reply: str | None
    """The model's reply that makes this call, as a fork takes it. None if that would be long."""


class Measure(NamedTuple):
    amount: float
    step: int
    """The step with the largest share."""


@dataclass(eq=False)
class Summary:
    run: str
    verdict: Verdict
    agent: tuple[str, str]
    """The agent's name and how its instructions begin. Only runs of one agent are compared."""
    task: object
    """Equal for the trials of one task. None if the run does not show its task."""
    signals: list[Signal]
    calls: list[CallSummary] | None
    """None if there are too many to compare with another trial's."""
    measures: dict[str, Measure]


def task_tags(run: Run) -> dict[str, str]:
    return {key: value for key, value in run.tags.items() if _TASK_TAG.fullmatch(key)}


def summarise(
    run: Run, recording: Recording, verdict: Verdict, load: Load, prices: Mapping[str, Price]
) -> Summary:
    transcript = Transcript(recording)
    signals = [signal for detect in _DETECTORS for signal in detect(transcript)]
    signals += replies.contradicted_answer(transcript, load)
    signals += _tools_used(transcript)
    signals = _limited(signals)
    calls = None
    if len(transcript.calls) <= _MAX_CALLS:
        calls = [_call_summary(call) for call in transcript.calls]
    # Digits are dropped because instructions often begin with the date.
    opening = re.sub(r"\d", "", transcript.first_text("system")[:200])[:40]
    return Summary(
        run=run.id,
        verdict=verdict,
        agent=(run.name, opening),
        task=_task(run, transcript, opening),
        signals=signals,
        calls=calls,
        measures=_measures(transcript, prices),
    )


def _tools_used(transcript: Transcript) -> Iterator[Signal]:
    first = {call.name: call for call in reversed(transcript.calls)}
    for name, call in first.items():
        if not tool_names.hands_off(name):
            yield Signal("tool", f"Calls {name}", call.step, f"it calls {name}", 0, "behaviour")


def _limited(signals: list[Signal]) -> list[Signal]:
    """Keeps the first few signals of each pattern, and of those the strongest."""
    counts: Counter[tuple[str, str]] = Counter()
    kept = {}
    for signal in signals:
        pattern = signal.kind, signal.title
        if (pattern, signal.step) not in kept and counts[pattern] < _MAX_PER_PATTERN:
            counts[pattern] += 1
            kept[pattern, signal.step] = signal
    return sorted(kept.values(), key=lambda signal: -signal.weight)[:_MAX_SIGNALS]


def _task(run: Run, transcript: Transcript, instructions: str) -> object:
    if tags := task_tags(run):
        # Two sets of tasks may use the same numbers.
        return instructions, *sorted(tags.items())
    recording = transcript.recording
    requests = transcript.turns[0].latest("user") if transcript.turns else []
    given = recording.tree_or_none(recording.opening.input)
    if not (requests or given):
        return None
    request = canonical(requests or given)
    if len(request) >= _DISTINCTIVE_REQUEST:
        return hash(request)
    # Many conversations open with the same greeting, so the user's later words have to agree too.
    later = (text for turn in transcript.turns[1:] for text in turn.latest("user"))
    return hash((request, *later))


def _call_summary(call: Call) -> CallSummary:
    given = call.arguments if isinstance(call.arguments, dict) else {"input": call.arguments}
    compared = {
        key: (hash(_unordered(value)), brief(value, 60))
        for key, value in given.items()
        if not (isinstance(value, str) and value.count(" ") >= _PROSE_WORDS)
    }
    hands_off = tool_names.hands_off(call.name)
    reply = canonical({"tool_calls": [{"name": call.name, "arguments": call.arguments}]})
    return CallSummary(
        name=call.name,
        step=call.step,
        decided_in=call.decided_in,
        is_action=call.is_write or hands_off,
        has_succeeded=call.has_succeeded,
        arguments={} if hands_off else compared,
        result=hash(call.error or canonical(call.result)),
        reply=reply if len(reply) <= _MAX_REPLY else None,
    )


def _unordered(value: Tree) -> str:
    """A list of ids usually means the same in any order."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return canonical(sorted(value))
    return canonical(value)


def _measures(transcript: Transcript, prices: Mapping[str, Price]) -> dict[str, Measure]:
    """A figure that was not measured is left out. Waiting for a person is not the run's time."""
    measures = {}
    models = [turn.record for turn in transcript.turns]
    if models:
        spent = from_position(transcript.recording, 0, prices)
        largest = max(models, key=lambda step: step.facts.get("usage", {}).get("input_tokens", 0))
        measures["model calls"] = Measure(len(models), models[-1].number)
        for name, amount in (("cost", spent.cost), ("tokens", spent.tokens)):
            if amount:
                measures[name] = Measure(amount, largest.number)
    steps = models + [call.record for call in transcript.calls if call.record]
    enclosing = {step.parent for step in steps}
    timed = [step for step in steps if step.number not in enclosing]
    if timed and not any("unmeasured" in step.facts for step in timed):
        slowest = max(timed, key=lambda step: step.elapsed or 0)
        measures["time"] = Measure(sum(step.elapsed or 0 for step in timed) / 1e6, slowest.number)
    return measures
