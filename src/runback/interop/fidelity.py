"""How much of a step its source has kept."""

from __future__ import annotations

from msgspec import UNSET

from runback.interop.traces import TraceStep

REPLAYABLE, PARTIAL, METADATA_ONLY = "replayable", "partial", "metadata_only"


def fidelity_of(step: TraceStep) -> dict[str, str]:
    """The facts `fidelity` and, unless it is replayable, `fidelity_reason`."""
    if chat := step.chat:
        held = {"prompt": chat.messages is not None, "reply": chat.reply is not None}
    else:
        held = {"input": step.input is not UNSET, "output": step.output is not UNSET}
    asked, answer = held
    if not any(held.values()):
        reasons = [f"the source has neither its {asked} nor its {answer}", *step.lacks]
        return {"fidelity": METADATA_ONLY, "fidelity_reason": "; ".join(reasons)}
    # A step that failed has no answer to lack.
    held[answer] |= step.status in ("error", "denied")
    reasons = [*step.lacks, *(f"the source lacks its {part}" for part in held if not held[part])]
    if reasons:
        return {"fidelity": PARTIAL, "fidelity_reason": "; ".join(reasons)}
    return {"fidelity": REPLAYABLE}
