"""Leaves out the steps that a resumed or forked session repeats from another file.

Not every copy is marked, so the sessions of one import are also compared with each other.
"""

from __future__ import annotations

import json

from blake3 import blake3
from msgspec.structs import replace

from runback.interop.traces import Trace, TraceStep
from runback.interop.trajectories import claude_code, codex_rollout


def may_repeat(trace: Trace) -> bool:
    return trace.format == claude_code.FORMAT or "forked_from" in trace.tags


class SeenSteps:
    """The steps of the sessions that have been read, each with the first session that had it."""

    def __init__(self) -> None:
        self._sessions: dict[bytes, str | None] = {}

    def without_repeats(self, trace: Trace) -> Trace:
        """Returns the trace without the leading steps that another session has."""
        if trace.format not in (claude_code.FORMAT, codex_rollout.FORMAT):
            return trace
        has_own_times = trace.format == codex_rollout.FORMAT
        sessions = [
            self._sessions.setdefault(_digest(step, has_own_times), trace.source_id)
            for step in trace.steps
        ]
        if not may_repeat(trace):
            return trace
        count = 0
        for index, (step, session) in enumerate(zip(trace.steps, sessions, strict=True)):
            # People do say the same thing twice, so their messages prove nothing.
            if step.kind == "human":
                continue
            if session != trace.source_id:
                count = index + 1
            elif step.kind == "model":
                break
        if not count:
            return trace
        warning = f"Steps that repeat session {sessions[count - 1]} are left out: {count:,}."
        return replace(trace, steps=trace.steps[count:], warnings=[*trace.warnings, warning])


def _digest(step: TraceStep, has_own_times: bool) -> bytes:
    """`has_own_times` says that a copy gets new times, which then cannot be compared."""
    parts = [step.kind, step.name, step.call_id, step.input, step.raw]
    if not has_own_times:
        parts += [step.started, step.ended]
    if chat := step.chat:
        latest_message = chat.messages[-1] if chat.messages else None
        parts += [latest_message, chat.reply, chat.input_tokens, chat.output_tokens]
    return blake3(json.dumps(parts, sort_keys=True, default=repr).encode()).digest(16)
