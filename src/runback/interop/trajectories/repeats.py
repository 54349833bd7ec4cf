"""Leaves out the steps that a resumed or forked session repeats from another file.

Not every copy is marked, so the sessions of one import are also compared with each other. A Claude
Code run keeps the digests of its steps, so that the sessions of a later import can be compared too.
"""

from __future__ import annotations

import json
from itertools import islice

from blake3 import blake3
from msgspec.structs import replace

from runback.interop.traces import Trace, TraceStep
from runback.interop.trajectories import claude_code, codex_rollout
from runback.providers.loose import as_dict
from runback.query.selection import RunFilter, list_runs
from runback.query.status import recording_of
from runback.store import Store

_OPENING_TAG = "opening"
"""The tag that sessions share if they start with the same answer."""


def may_repeat(trace: Trace) -> bool:
    if trace.format == claude_code.FORMAT:
        return True
    if trace.format != codex_rollout.FORMAT or "forked_from" not in trace.tags:
        return False
    # An answer in a fork's first prompt shows that its copied lines were found in the file itself.
    prompts = (step.chat.messages or () for step in trace.steps if step.chat)
    return all(message["role"] != "assistant" for message in next(prompts, ()))


class SeenSteps:
    """The steps of the sessions that have been read, each with the first session that had it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._sessions: dict[str, str | None] = {}

    def without_repeats(self, trace: Trace) -> Trace:
        """Returns the trace without the leading steps that another session has."""
        if trace.format not in (claude_code.FORMAT, codex_rollout.FORMAT):
            return trace
        is_codex = trace.format == codex_rollout.FORMAT
        digests = [_digest(step, has_own_times=is_codex) for step in trace.steps]
        if not is_codex:
            self._recall(digests[0])
        sessions = [self._sessions.setdefault(digest, trace.source_id) for digest in digests]
        if not may_repeat(trace):
            return trace
        count = _count_repeated(trace, sessions)
        own = replace(trace, steps=trace.steps[count:], warnings=trace.warnings[:])
        if count:
            other = sessions[count - 1]
            own.warnings.append(f"Steps that repeat session {other} are left out: {count:,}.")
        if not is_codex:
            own.tags = {**trace.tags, _OPENING_TAG: digests[0]}
            own.raw = {"session": trace.source_id, "digests": digests[count:]}
        return own

    def _recall(self, opening: str) -> None:
        """Adds the steps of the stored sessions that start with this step."""
        for run in list_runs(self._store, RunFilter(tags={_OPENING_TAG: opening})):
            recording = recording_of(run)
            notes = (note for note in recording.timeline.notes if note.topic == "source")
            # The note about the run as a whole comes before those about its steps.
            for note in islice(notes, 1):
                for item in recording.tree_or_none(note.items) or ():
                    raw = as_dict(item.get("raw"))
                    for digest in raw.get("digests", ()):
                        self._sessions.setdefault(digest, raw.get("session"))


def _count_repeated(trace: Trace, sessions: list[str | None]) -> int:
    """Counts the leading steps that came first in another session."""
    count = 0
    for index, (step, session) in enumerate(zip(trace.steps, sessions, strict=True)):
        # People do say the same thing twice, so their messages prove nothing.
        if step.kind == "human":
            continue
        if session != trace.source_id:
            count = index + 1
        elif step.kind == "model":
            break
    return count


def _digest(step: TraceStep, *, has_own_times: bool) -> str:
    """`has_own_times` says that a copy gets new times, which then cannot be compared."""
    parts = [step.kind, step.name, step.call_id, step.input, step.raw]
    if not has_own_times:
        parts += [step.started, step.ended]
    if chat := step.chat:
        latest_message = chat.messages[-1] if chat.messages else None
        parts += [latest_message, chat.reply, chat.input_tokens, chat.output_tokens]
    return blake3(json.dumps(parts, sort_keys=True, default=repr).encode()).hexdigest(8)
