"""`claim`."""

from __future__ import annotations

import sys
from typing import Any

from runback.core.codec import encode
from runback.core.errors import Error
from runback.runtime.pipeline.executor import record_marker
from runback.runtime.state.call import Call
from runback.runtime.state.task import current_task


class _Claim(Call):
    """It holds what the agent pointed at. Which step that is, is worked out by whoever reads the
    journal, so a run keeps no table of its values, and a fork may number its steps anew."""

    kind, name, effect = "claim", "claim", False

    def __init__(self, text: str, evidence: object) -> None:
        self.input = {"text": text, **_pointer(evidence)}

    def invoke(self) -> None:
        pass


def _pointer(evidence: Any) -> dict[str, Any]:
    # Whoever holds a `Step` has loaded its module. Other agents do not pay for it.
    records = sys.modules.get("runback.core.records")
    if records and isinstance(evidence, records.Step):
        return {"run": evidence.run, "step": evidence.number}
    if evidence is None:
        return {}
    encoded = encode(evidence)
    # A hole in the input would make every replay of the run unverifiable.
    return (
        {"unstorable": type(evidence).__name__} if encoded.unserializable else {"evidence": encoded}
    )


def claim(text: str, evidence: object = None) -> None:
    """Ties a statement to a step, given as a `Step` or as the value that it returned, for
    `runback claims` to check. Outside a run it does nothing."""
    if not (isinstance(text, str) and text.strip()):
        raise Error(
            f"A claim is a statement in words, not {text!r:.60}.",
            'For example: runback.claim("The order has shipped.", evidence=order)',
        )
    if task := current_task():
        record_marker(task, _Claim(text, evidence))
