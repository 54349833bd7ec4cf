"""Classifies how a run went wrong, and chooses the checkpoint that a rollback goes back to."""

from __future__ import annotations

import re

from runback.core.codec import Tree
from runback.core.log.checkpoints import name_of, position_of
from runback.core.log.entries import StepRecord
from runback.core.log.recording import Recording
from runback.core.log.rollbacks import Failure
from runback.core.log.vocabulary import OPEN_STATUSES, RunStatus

_TRANSIENT_ERROR = re.compile("Timeout|Connect|RateLimit|Overloaded|Unavailable")
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504, 529)
_TRANSIENT_MODEL_ERROR = re.compile(
    "overloaded|rate_limit|throttling|exhausted|timeout|deadline|unavailable|internal"
    "|server_error|api_error|^(408|429|50[0234]|529)$",
    re.IGNORECASE,
)


def classify(recording: Recording) -> Failure:
    """Uses statuses, error classes and HTTP status codes, and never the text of a message."""
    status = _status_of(recording)
    if status == "ok":
        return Failure("none", None, "the run finished")
    steps = [step for step in recording.records if step.kind not in ("agent", "undo")]
    if status != "failed":
        first_open = next((step.number for step in steps if step.status in OPEN_STATUSES), None)
        kind = "crash" if status == "interrupted" else "stopped"
        return Failure(
            kind, first_open, recording.outcome.get("stopped", "the run was interrupted")
        )
    last = max(steps, key=lambda step: step.ended or 0, default=None)
    if last and last.status in ("error", "denied"):
        return _failure_of_step(last, recording.tree(last.error))
    raised = _class_of(recording.outcome.get("error"))
    what = f"raised {raised}" if raised else "failed"
    return Failure("agent", None, f"its own code {what}")


def _failure_of_step(step: StepRecord, error: Tree) -> Failure:
    if is_transient(step, error):
        kind = "transient"
    elif step.status == "denied":
        kind = "denied"
    elif step.kind == "model":
        kind = "model"
    else:
        kind = "tool"

    if raised := _class_of(error):
        what = f"raised {raised}"
    elif code := step.facts.get("model_error") or step.facts.get("http_status"):
        what = f"answered {code}"
    else:
        what = "failed"
    return Failure(kind, step.number, f"{step.name} {what}")


def is_transient(step: StepRecord, error: Tree) -> bool:
    """Whether the failure may go away by itself, so that a retry makes sense."""
    if step.facts.get("http_status") in _TRANSIENT_STATUSES:
        return True
    if _TRANSIENT_MODEL_ERROR.search(step.facts.get("model_error", "")):
        return True
    return bool(_TRANSIENT_ERROR.search(_class_of(error)))


def latest_viable(recording: Recording, failure: Failure) -> StepRecord | None:
    """Returns the checkpoint to roll back to, or None for the start of the run.

    The checkpoint lies before the failure, and outside any effect. If the agent takes checkpoints
    of its own, the effects between two of them belong together, so a rule's checkpoints are not
    used. Nor are they used if nothing failed, since none of them is then better than another.
    """
    effects = {step.number for step in recording.records if step.effect}
    candidates = [
        step
        for step in recording.records
        if name_of(step) and step.parent not in effects and "attempt" not in step.facts
    ]
    own = [step for step in candidates if step.kind == "checkpoint"]
    if not own and not _has_failed(recording):
        return None
    limit = failure.step or max((step.number for step in recording.records), default=0)
    if failure.kind != "none" and failure.step is None:
        # The failure came after the last step, so that step may itself be the checkpoint. In a run
        # that finished, a checkpoint there would leave nothing to roll back.
        limit += 1
    return next((step for step in reversed(own or candidates) if position_of(step) <= limit), None)


def _has_failed(recording: Recording) -> bool:
    """A run that was paused, or waits for an approval or an answer, has not failed."""
    status = _status_of(recording)
    if status in ("waiting", "paused"):
        return any(wait["needs"] == "settle" for wait in recording.outcome.get("waits", ()))
    return status != "ok"


def _status_of(recording: Recording) -> RunStatus:
    return recording.closing.status if recording.closing else "interrupted"


def _class_of(error: Tree) -> str:
    name = error.get("class") if isinstance(error, dict) else error
    return str(name or "").rpartition(":")[2]
