"""Finds calls and replies that a run repeats without getting anywhere."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from runback.core.log.vocabulary import TRANSPORT_KINDS
from runback.reports.triage.signals import Signal
from runback.reports.triage.transcript import Call, Transcript, canonical

_LOOP = 3
"""How often the same thing has to happen before it counts as a loop."""


def repeated_calls(transcript: Transcript) -> Iterator[Signal]:
    """A read whose result changes is polling, and a read after a write is a fresh look."""
    same: dict[tuple[object, ...], list[Call]] = defaultdict(list)
    writes: set[tuple[str, str]] = set()
    for call in transcript.calls:
        output = call.record.output if call.record else None
        if call.arguments is None or (output and not transcript.recording.has(output)):
            continue
        request = call.name, canonical(call.arguments)
        if call.is_write and call.has_succeeded:
            writes.add(request)
            same[request].append(call)
        else:
            same[*request, call.error or canonical(call.result), len(writes)].append(call)
    for calls in same.values():
        first = calls[0]
        # The input of a request or a process inside the agent's own code may not show what it does.
        is_transport = first.record is not None and first.record.kind in TRANSPORT_KINDS
        if first.is_write and first.has_succeeded and len(calls) > 1 and not is_transport:
            title = f"Repeats the write {first.name} with the same arguments"
            reason = f"{first.name} succeeded {len(calls)} times with the same arguments"
            yield Signal("repeat", title, calls[1].step, reason, 0.5)
        elif len(calls) >= _LOOP:
            title = f"Loops: repeats {first.name} with the same arguments and result"
            reason = f"{first.name} was called {len(calls)} times, and nothing changed"
            yield Signal("loop", title, calls[1].step, reason, 0.5)


def repeated_replies(transcript: Transcript) -> Iterator[Signal]:
    same: dict[str, list[int]] = defaultdict(list)
    for turn in transcript.turns:
        # A short reply, such as a classifier's label, may rightly recur.
        if len(turn.text.split()) > 3 and not turn.calls:
            same[turn.text].append(turn.step)
    for steps in same.values():
        if len(steps) >= _LOOP:
            reason = f"the model gave this reply {len(steps)} times"
            yield Signal("loop", "Loops: repeats the same reply", steps[1], reason, 0.45)
