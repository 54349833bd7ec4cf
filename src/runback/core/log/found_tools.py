"""What a recording says about the tools that Runback discovered by itself.

A discovered tool's step has the fact `function`, which names the Python function that was called.
An inferred step was read from the conversation instead. It has that fact too if Runback first took
the wrong function for the tool.
"""

from __future__ import annotations

import enum

from runback.core.log.entries import StepRecord
from runback.core.log.vocabulary import COMPLETED_STATUSES


class Rerun(enum.StrEnum):
    """The values of the fact `rerun`: why a replay runs a discovered tool's function again."""

    MEMORY = "memory"
    """The tool changed something in memory that cannot be stored."""
    CLIENT = "client"
    """The tool opened a client or connection that the agent keeps."""
    FILES = "files"
    """The tool wrote a file that the agent's own code then read."""
    TRACEBACK = "traceback"
    """The tool raised an error whose traceback the model was shown."""
    UNCONFIRMED = "unconfirmed"
    """The function may not be the tool, and the run ended before that could be checked."""
    NOT_THE_TOOL = "not the tool"
    """The conversation showed that the function is not the tool."""


def is_found(step: StepRecord) -> bool:
    return "function" in step.facts and step.kind == "tool"


def is_inferred(step: StepRecord) -> bool:
    return "inferred" in step.facts


def has_finished(step: StepRecord) -> bool:
    """Whether the step is a discovered tool whose own function ran to its end."""
    has_run = step.origin != "simulated" and "settled" not in step.facts
    return is_found(step) and has_run and step.status in COMPLETED_STATUSES


def has_other_memory(step: StepRecord, fingerprint: str | None) -> bool:
    """Whether the data in memory that the tool uses differs from that in the recording."""
    recorded = step.facts.get("memory")
    return bool(recorded and fingerprint and recorded != fingerprint)


def reaches_out(step: StepRecord) -> bool:
    """Whether the tool opened a connection or started a process other than through a step."""
    return "connects" in step.facts or "starts_process" in step.facts


def must_rerun(step: StepRecord) -> bool:
    """Whether replaying this step would leave the agent without its result or its memory."""
    if not has_finished(step):
        return False
    if any(ref.unserializable for ref in (step.output, step.error, step.edits) if ref):
        return True
    reason = step.facts.get("rerun")
    if reason in (Rerun.MEMORY, Rerun.NOT_THE_TOOL):
        return True
    # For the other reasons, a replayed result is better than a call that is sure to be refused.
    return reason is not None and not reaches_out(step)
