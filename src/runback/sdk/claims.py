"""`claim`, which records a statement together with the evidence for it."""

from __future__ import annotations

import sys
from typing import Any

from runback.core.codec import encode
from runback.core.errors import Error
from runback.runtime.pipeline.executor import record_marker
from runback.runtime.state.call import Call
from runback.runtime.state.task import current_task


class _Claim(Call):
    """A claim stores the evidence itself, and the reader of the journal finds the step.

    That way a run needs no table of its values, and a fork may renumber its steps.
    """

    kind = "claim"
    name = "claim"
    effect = False

    def __init__(self, text: str, evidence: object) -> None:
        self.input = {"text": text, **_evidence_fields(evidence)}

    def invoke(self) -> None:
        pass


def _evidence_fields(evidence: Any) -> dict[str, Any]:
    # An agent that holds a `Step` has imported its module, and the others need not import it.
    records = sys.modules.get("runback.core.records")
    if records and isinstance(evidence, records.Step):
        return {"run": evidence.run, "step": evidence.number}
    if evidence is None:
        return {}
    encoded = encode(evidence)
    if encoded.unserializable:
        # An input that cannot be stored would make every replay of the run unverifiable.
        return {"unstorable": type(evidence).__name__}
    return {"evidence": encoded}


def claim(text: str, evidence: object = None) -> None:
    """Records a statement for `runback claims` to check. Outside a run it does nothing.

    Args:
        text: The statement.
        evidence: The step that supports the statement, as a `Step` or as the value it returned.

    Raises:
        Error: If `text` is empty or is not a string.
    """
    if not (isinstance(text, str) and text.strip()):
        raise Error(
            f"A claim is a statement in words, not {text!r:.60}.",
            'For example: runback.claim("The order has shipped.", evidence=order)',
        )
    if task := current_task():
        record_marker(task, _Claim(text, evidence))
