"""What a recording says about the tools that Runback found by itself.

A found tool's step has the fact `function`, which names the Python function that was called. An
inferred one was read from the conversation. It has that fact too if a function was first taken for
the tool, wrongly.
"""

from __future__ import annotations

import enum

from runback.core.log.entries import StepRecord

_REACHES_OUT = ("connects", "starts_process")
"""The facts of an unlabelled tool that the guard saw do these, other than through a step."""


class Rerun(enum.StrEnum):
    """Why a found tool's function runs again instead of being served, as the fact `rerun`."""

    MEMORY = "memory"
    """It changed something in memory that cannot be stored."""
    CLIENT = "client"
    """It opened a client or connection that the agent keeps."""
    FILES = "files"
    """It wrote a file that the agent's own code then read."""
    TRACEBACK = "traceback"
    """It raised an error whose traceback the model was shown."""
    UNCONFIRMED = "unconfirmed"
    """It may not be the tool, and the run ended before that could be checked."""
    NOT_THE_TOOL = "not the tool"


def is_found(step: StepRecord) -> bool:
    return "function" in step.facts and step.kind == "tool"


def is_inferred(step: StepRecord) -> bool:
    return "inferred" in step.facts


def has_finished(step: StepRecord) -> bool:
    """Whether it is a found tool whose own function ran to its end."""
    has_run = step.origin != "simulated" and "settled" not in step.facts
    return is_found(step) and has_run and step.status in ("ok", "error")


def has_other_memory(step: StepRecord, fingerprint: str | None) -> bool:
    recorded = step.facts.get("memory")
    return bool(recorded and fingerprint and recorded != fingerprint)


def reaches_out(step: StepRecord) -> bool:
    return not step.facts.keys().isdisjoint(_REACHES_OUT)


def must_rerun(step: StepRecord) -> bool:
    """Whether serving this step would leave the agent without its result or its memory."""
    if not has_finished(step):
        return False
    if any(ref.unserializable for ref in (step.output, step.error, step.edits) if ref):
        return True
    reason = step.facts.get("rerun")
    if reason in (Rerun.MEMORY, Rerun.NOT_THE_TOOL):
        return True
    # For the lesser reasons, serving is better than a run that is sure to be refused.
    return reason is not None and not reaches_out(step)
