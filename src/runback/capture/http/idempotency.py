"""Makes a resumed run send its requests under the idempotency keys that they first had.

A client library draws a key for each call, and keeps it for that call's retries. In a resumed run
the library draws another key, which the service would take for another payment. So once a request
is seen to repeat a recorded one, its new key stands for the recorded key for the rest of the run.
"""

from __future__ import annotations

from runback.capture.http.calls import HttpCall
from runback.core.errors import Error
from runback.core.log.entries import StepRecord
from runback.core.redaction import has_marker
from runback.core.replay.decision import Source
from runback.core.replay.modes.resume import ResumeMode
from runback.runtime.state.extension_points import StepObserver
from runback.runtime.state.run import RunContext, RunLocal
from runback.runtime.state.step import StepState


class _RecordedKeys(StepObserver):
    def __init__(self, run: RunContext, mode: ResumeMode) -> None:
        self._run = run
        self._mode = mode
        self._recorded: dict[str, str] = {}
        """The recorded key, as it is stored, for each key that a client has drawn since."""

    def after_decision(self, step: StepState) -> None:
        call = step.call
        if not isinstance(call, HttpCall) or not call.drawn_key:
            return
        if call.drawn_key not in self._recorded:
            earlier = step.recorded or step.decision.retries or self._earlier_part(step)
            if earlier is None or not earlier.facts.get("request_key"):
                return
            self._recorded[call.drawn_key] = earlier.facts["request_key"]
        if step.decision.source is not Source.LIVE:
            return
        stored = self._recorded[call.drawn_key]
        key = self._run.values.redactor.restore_text(stored)
        if has_marker(key):
            self._run.control.fail(
                Error(
                    f"{call.name} cannot be sent again: its idempotency key was redacted.",
                    "Find out whether the request arrived, and settle it or roll the run back.",
                )
            )
        call.use_key(key)
        step.notes.facts["request_key"] = stored

    def _earlier_part(self, step: StepState) -> StepRecord | None:
        """Returns the same request as it was made inside a tool that has now started afresh."""
        tool = step.parent and (step.parent.recorded or step.parent.decision.retries)
        if not tool:
            return None
        taken = set(self._recorded.values())
        for earlier in self._mode.recording.every_step:
            is_same = earlier.request.digest == step.request.input.ref.digest
            is_free = earlier.facts.get("request_key") not in taken
            if earlier.parent == tool.number and is_same and is_free:
                return earlier
        return None


_observers: RunLocal[_RecordedKeys] = RunLocal()


def track_key(run: RunContext, call: HttpCall) -> None:
    """Has the call's step record its key, and in a resumed run go back to the recorded key."""
    with run.control.lock:
        call.stored_key = run.values.redactor.redact_text(call.drawn_key)
        if isinstance(run.mode, ResumeMode) and run not in _observers:
            _observers[run] = _RecordedKeys(run, run.mode)
            run.extensions.add_observer(_observers[run])
