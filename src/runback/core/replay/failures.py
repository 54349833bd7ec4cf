"""Says how a run went wrong, and where a rollback should take it."""

from __future__ import annotations

import re

from runback.core.codec import Tree
from runback.core.log.checkpoints import name_of, position_of
from runback.core.log.entries import StepRecord
from runback.core.log.recording import Recording
from runback.core.log.rollbacks import Failure

_PASSING_ERROR = re.compile("Timeout|Connect|RateLimit|Overloaded|Unavailable")
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504, 529)


def classify(recording: Recording) -> Failure:
    """From statuses, error classes and HTTP codes, never from a message."""
    status = recording.closing.status if recording.closing else "interrupted"
    if status == "ok":
        return Failure("none", None, "the run finished")
    steps = [step for step in recording.records if step.kind not in ("agent", "undo")]
    if status != "failed":
        cut = [step for step in steps if step.status in ("unknown", "waiting")]
        kind = "crash" if status == "interrupted" else "stopped"
        reason = recording.outcome.get("stopped", "the run was cut short")
        return Failure(kind, cut[0].number if cut else None, reason)
    last = max(steps, key=lambda step: step.ended or 0, default=None)
    if last is None or last.status not in ("error", "denied"):
        raised = _class_of(recording.outcome.get("error"))
        return Failure("agent", None, f"its own code {f'raised {raised}' if raised else 'failed'}")
    raised, code = _class_of(recording.tree(last.error)), last.facts.get("http_status")
    kind = "denied" if last.status == "denied" else "model" if last.kind == "model" else "tool"
    if is_transient(last, recording.tree(last.error)):
        kind = "transient"
    what = f"raised {raised}" if raised else f"answered {code}" if code else "failed"
    return Failure(kind, last.number, f"{last.name} {what}")


def is_transient(step: StepRecord, error: Tree) -> bool:
    """Whether the failure is of a kind that may pass, so that asking again makes sense."""
    is_passing_status = step.facts.get("http_status") in _PASSING_STATUSES
    return is_passing_status or bool(_PASSING_ERROR.search(_class_of(error)))


def _class_of(error: Tree) -> str:
    name = error.get("class") if isinstance(error, dict) else error
    return str(name or "").rpartition(":")[2]


def latest_viable(recording: Recording, failure: Failure) -> StepRecord | None:
    """The checkpoint to go back to. None stands for the start.

    It lies before the failure, and outside any effect. Where the agent sets checkpoints of its own,
    the effects between two of them belong together, so those that a rule took are passed over.
    They are also passed over if nothing failed, since none is then a better place than another.
    """
    effects = {step.number for step in recording.records if step.effect}
    marks = [
        step
        for step in recording.records
        if name_of(step) and step.parent not in effects and "attempt" not in step.facts
    ]
    own = [step for step in marks if step.kind == "checkpoint"]
    if not own and not _has_failed(recording):
        return None
    last = failure.step or max((step.number for step in recording.records), default=0)
    # A run that finished with a checkpoint has nothing to take back after it.
    last += failure.kind != "none" and failure.step is None
    return next((step for step in reversed(own or marks) if position_of(step) <= last), None)


def _has_failed(recording: Recording) -> bool:
    """A run that was paused, or waits for an approval or an answer, has not failed."""
    status = recording.closing.status if recording.closing else "interrupted"
    if status in ("waiting", "paused"):
        return any(wait["needs"] == "settle" for wait in recording.outcome.get("waits", ()))
    return status != "ok"
