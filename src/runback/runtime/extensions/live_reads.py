"""Gates that run a recorded read for real. The agent still gets the recorded result."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from typing import Any

from runback.core.codec import encode_checked, parse
from runback.core.log.tokens import TokenNote, token_notes
from runback.core.redaction.placeholders import placeholders
from runback.core.replay.decision import Decision, Source, WaitFor
from runback.core.replay.modes.live_replay import LiveReplayMode
from runback.core.replay.modes.resume import ResumeMode
from runback.core.values.rope import Rope
from runback.runtime.base.concurrency import Concurrency, run_sync
from runback.runtime.base.context import entered, unrecorded
from runback.runtime.state.call import Call
from runback.runtime.state.extension_points import Gate
from runback.runtime.state.run import RunContext
from runback.runtime.state.step import StepState
from runback.runtime.state.task import inside


class LiveCompareGate(Gate):
    """In a live replay: compares a read's live result with its recorded one."""

    reason = WaitFor.LIVE_COMPARE

    def __init__(self, run: RunContext, mode: LiveReplayMode) -> None:
        self._run = run
        self._mode = mode

    async def resolve(self, step: StepState, io: Concurrency) -> Decision:
        assert step.recorded
        with entered(inside(self._run, step)):
            part, live = await _read_live(self._run, step.call, io)
        with self._run.control.lock:
            self._mode.compare(step.recorded, {part: parse(live)})
        return step.decision._replace(wait=None)


class SecretRefreshGate(Gate):
    """In a resume: gets back the secrets that were redacted from a read's recorded result."""

    reason = WaitFor.SECRET_REFRESH

    def __init__(self, run: RunContext, mode: ResumeMode) -> None:
        self._run = run
        self._mode = mode

    def _issued(self) -> dict[str, TokenNote]:
        """Returns the recorded token exchange for each token's placeholder."""
        notes = token_notes(self._mode.recording)
        return {token: note for note in notes for token in placeholders(note.body.encode())}

    def applies(self, step: StepState) -> bool:
        recorded = step.recorded
        if step.decision.source is not Source.RECORDED or recorded is None:
            return False
        if not (recorded.output and recorded.output.state and step.request.is_external_read):
            return False
        if recorded.origin != "live" or recorded.status != "ok" or recorded.asked:
            return False
        if any(each.effect for each in (recorded, *self._mode.matcher.descendants(recorded))):
            return False
        _, lost = self._run.values.redactor.restore(self._mode.recording.read(recorded.output))
        if not lost:
            return False
        # The read would send a code or a refresh token that works only once.
        issued = self._issued()
        return not any(issued[token].spent for token in lost if token in issued)

    async def resolve(self, step: StepState, io: Concurrency) -> Decision:
        assert step.recorded and step.recorded.output
        with unrecorded():
            part, live = await _read_live(self._run, step.call, io)
        if part == "output":
            with self._run.control.lock:
                recorded = self._mode.recording.read(step.recorded.output)
                self._run.values.redactor.renew(recorded, live, self._issued())
        return step.decision._replace(wait=None)


async def _read_live(run: RunContext, call: Call, io: Concurrency) -> tuple[str, bytes]:
    """Makes the call, and returns "output" or "error" with that value as it would be stored."""

    async def read_whole() -> Any:
        result = await io.call_user_function(call.invoke)
        if isinstance(result, AsyncIterator):
            return [call.snapshot_chunk(chunk) async for chunk in result]
        if isinstance(result, Iterator):
            return [call.snapshot_chunk(chunk) for chunk in result]
        return result

    outcome = await io.call(read_whole if io.is_async else lambda: run_sync(read_whole()))
    if outcome.error is None:
        part, encoded = "output", encode_checked(call.serialize(outcome.value))
    else:
        part, encoded = "error", encode_checked(outcome.error)
    with run.control.lock:
        return part, run.values.to_stored(Rope([encoded.data]), (), part).data
