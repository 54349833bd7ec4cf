"""Judges how much of a step an imported trace has kept."""

from __future__ import annotations

from msgspec import UNSET

from runback.core.log.facts import Facts
from runback.interop.traces import TraceStep

REPLAYABLE = "replayable"
PARTIAL = "partial"
METADATA_ONLY = "metadata_only"


def fidelity_of(step: TraceStep) -> Facts:
    """Returns the fact `fidelity` and, unless the step is replayable, `fidelity_reason`."""
    if step.chat:
        input_name = "prompt"
        output_name = "reply"
        has_input = step.chat.messages is not None
        has_output = step.chat.reply is not None
    else:
        input_name = "input"
        output_name = "output"
        has_input = step.input is not UNSET
        has_output = step.output is not UNSET
    if not has_input and not has_output:
        reasons = [f"the source has neither its {input_name} nor its {output_name}", *step.lacks]
        return {"fidelity": METADATA_ONLY, "fidelity_reason": "; ".join(reasons)}
    reasons = list(step.lacks)
    if not has_input:
        reasons.append(f"the source lacks its {input_name}")
    # A step that failed never had an output.
    if not has_output and step.status not in ("error", "denied"):
        reasons.append(f"the source lacks its {output_name}")
    if reasons:
        return {"fidelity": PARTIAL, "fidelity_reason": "; ".join(reasons)}
    return {"fidelity": REPLAYABLE}
