"""How a run ended, as the entry that closes it."""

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
        diagnostics, outcome, status = self[:3]
        if reason := diagnostics.stopped or diagnostics.mismatch:
            kept = {"stdout": outcome["stdout"]}
            nothing = "exit_code" if "exit_code" in outcome else "value"
            status, outcome = "stopped", {nothing: None, **kept, "stopped": str(reason)}
            if diagnostics.is_held:
                status = "waiting" if diagnostics.waits else "paused"
                outcome["waits"] = msgspec.to_builtins(diagnostics.waits)
        told = redactor.redact_value(
            encode(outcome_at_level(outcome, settings.capture_level("agent")))
        )
        sources = Value.of(encode(self.sources), is_common=True)
        return RunEnded(status, self.time, told.ref, sources.ref), [told, sources]
