"""Turns the way a run ended into its `RunEnded` entry."""

from __future__ import annotations

from typing import Any, NamedTuple

import msgspec

from runback.core.codec import encode
from runback.core.log.capture_levels import outcome_at_level
from runback.core.log.diagnostics import RunDiagnostics
from runback.core.log.entries import RunEnded
from runback.core.log.vocabulary import RunStatus
from runback.core.redaction import Redactor
from runback.core.settings import Settings
from runback.core.values.hashing import Value


class Ending(NamedTuple):
    diagnostics: RunDiagnostics
    outcome: dict[str, Any]
    status: RunStatus
    sources: dict[str, Any]
    time: int

    def entry(self, settings: Settings, redactor: Redactor) -> tuple[RunEnded, list[Value]]:
        """Returns the run's last entry, and the values that the entry refers to."""
        status, outcome = self._status_and_outcome()
        outcome = outcome_at_level(outcome, settings.capture_level("agent"))
        stored = redactor.redact_value(encode(outcome))
        sources = Value.of(encode(self.sources), is_common=True)
        return RunEnded(status, self.time, stored.ref, sources.ref), [stored, sources]

    def _status_and_outcome(self) -> tuple[RunStatus, dict[str, Any]]:
        """If Runback stopped the agent, the agent's own exit status or result means nothing."""
        diagnostics = self.diagnostics
        reason = diagnostics.stopped or diagnostics.mismatch
        if not reason:
            return self.status, self.outcome
        result_key = "exit_code" if "exit_code" in self.outcome else "value"
        outcome = {result_key: None, "stdout": self.outcome["stdout"], "stopped": str(reason)}
        if not diagnostics.is_held:
            return "stopped", outcome
        outcome["waits"] = msgspec.to_builtins(diagnostics.waits)
        return ("waiting" if diagnostics.waits else "paused"), outcome
