"""A step whose result comes in chunks: a generator, or the body of an HTTP response.

A stream goes through the same events as `run_step`, spread over the agent's reads. Each chunk is on
disk before the agent sees it, and the step's result is the list of all chunks.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from runback.core.codec import encode
from runback.core.credentials import REDACTED
from runback.core.errors import Error
from runback.core.outcome import End, Outcome
from runback.core.redaction.open_streams import SplitSecrets
from runback.runtime.base.concurrency import Concurrency
from runback.runtime.pipeline.gates import pass_gates
from runback.runtime.pipeline.invocation import call_function, invoke
from runback.runtime.pipeline.live import prepare_to_run
from runback.runtime.pipeline.recorded_results import (
    finish_replay,
    refuse,
    replayed_outcome,
    wait_for_turn,
)
from runback.runtime.pipeline.results import commit_result, end_step, interrupt_step, write_result
from runback.runtime.pipeline.stream_base import ChunkSource, Stream, end_of
from runback.runtime.state.run import RunContext
from runback.runtime.state.step import Phase, StepState


def open_stream(
    run: RunContext, step: StepState, io: Concurrency, *, is_streaming: bool = True
) -> StepStream:
    """Pass `is_streaming=False` if the agent sees no chunk before the last, which saves commits."""
    if step.is_replayed:
        return _ReplayedStream(run, step, io, is_streaming)
    return _LiveStream(run, step, io, is_streaming)


class StepStream(Stream):
    def __init__(
        self, run: RunContext, step: StepState, io: Concurrency, is_streaming: bool
    ) -> None:
        super().__init__(run, io)
        self._step = step
        self.replayed = step if step.is_replayed else None
        """The step, if its chunks come from the recording."""
        self.is_streaming = is_streaming
        """Whether the agent gets each chunk as it comes, so that each must be on disk."""
        run.control.in_flight.streams.add(self.abandon)


class _LiveStream(StepStream):
    def __init__(
        self, run: RunContext, step: StepState, io: Concurrency, is_streaming: bool
    ) -> None:
        super().__init__(run, step, io, is_streaming)
        self._source = ChunkSource(partial(call_function, run, step))
        self._chunks: list[Any] = []
        self._last_chunk_time: int | None = None
        self._split_secrets: SplitSecrets | None = None

    async def _next(self, sent: Outcome | None) -> Outcome:
        run, step, io = self._run, self._step, self._io
        if self._source.iterator is None:
            await pass_gates(run, step, io)
            await prepare_to_run(run, step, io)
        step.advance(Phase.RUNNING)
        outcome = await invoke(run, step, io, partial(self._source.advance, sent))
        step.advance(Phase.SUSPENDED)
        if outcome.error is None:
            await self._keep_chunk(outcome.value)
            return outcome

        await wait_for_turn(run, step, io)
        self._set_over()
        end = end_of(outcome)
        if end is None:
            write_result(run, step, Outcome(self._chunks or None, outcome.error), io)
        elif end.value is None:
            write_result(run, step, Outcome(self._chunks), io)
        else:
            # A generator's return value is stored the way it travels: in its StopIteration.
            returned = Outcome(self._chunks, StopIteration(end.value))
            write_result(run, step, returned, io, ending="returned")
        await commit_result(run, step, io)
        return end or outcome

    async def _keep_chunk(self, value: Any) -> None:
        run, step = self._run, self._step
        chunk = step.call.snapshot_chunk(value)
        if self.is_streaming and step.is_new and run.recorder.keeps_in_full(step.record):
            self._write_chunk(len(self._chunks) + 1, step.call.serialize_chunk(chunk))
            await run.recorder.commit_async(self._io)
        self._chunks.append(chunk)
        with run.control.lock:
            self._last_chunk_time = run.control.tick()

    def _write_chunk(self, index: int, value: Any) -> None:
        run = self._run
        chunks = {index: encode(value).data}
        with run.control.lock:
            if type(value) is str:
                self._split_secrets = self._split_secrets or run.values.redactor.follow_stream()
                for holder in self._split_secrets.add(index, value):
                    chunks[holder] = encode(REDACTED).data
            for number, data in chunks.items():
                run.recorder.write_chunk(self._step.number, number, data)

    async def _close(self) -> None:
        try:
            if close := self._source.detach():
                outcome = await invoke(self._run, self._step, self._io, close)
                outcome.unwrap()
        finally:
            self.abandon()

    def _interrupt(self, cause: BaseException) -> None:
        interrupt_step(self._run, self._step, cause, self._chunks or None)

    def _abandon(self) -> None:
        if self._step.is_effect and not self._chunks:
            # The effect was begun and gave nothing, so its status stays `unknown`.
            return
        # The garbage collector decides when a dropped stream is closed. So the stream's place in
        # the order of events is that of its last chunk.
        outcome = Outcome(self._chunks)
        end_step(self._run, self._step, outcome, ending="abandoned", at=self._last_chunk_time)


class _ReplayedStream(StepStream):
    _outcome: Outcome | None = None
    _position = 0
    _was_abandoned = False

    async def _next(self, sent: Outcome | None) -> Outcome:
        run, step = self._run, self._step
        if step.decision.wait:
            await pass_gates(run, step, self._io)
        if sent and sent.error is not None:
            self.abandon()
            return sent
        if sent:
            refuse(run, step, None, "what is sent into a generator is not recorded")
        outcome = self._outcome or self._load()
        chunks = outcome.value or []

        if self._position < len(chunks):
            self._position += 1
            if self._position == len(chunks) and self._was_abandoned:
                # The recorded agent read no further, so the step ends here.
                await wait_for_turn(run, step, self._io)
                finish_replay(run, step, outcome)
            return Outcome(chunks[self._position - 1])

        if self._was_abandoned and step.was_cut_off:
            refuse(run, step, None, "the agent reads further than the recording of this stream")
        await wait_for_turn(run, step, self._io)
        self.abandon()
        if outcome.error is None or isinstance(outcome.error, StopIteration):
            return End(getattr(outcome.error, "value", None))
        return Outcome(error=outcome.error)

    def _load(self) -> Outcome:
        run, step = self._run, self._step
        step.advance(Phase.REPLAYING)
        self._was_abandoned = step.was_abandoned
        recorded = step.recorded
        if recorded and "edited_from" in recorded.facts:
            refuse(run, step, "edited", "a generator's edits to its arguments cannot be repeated")
        outcome = self._outcome = replayed_outcome(run, step)
        if not isinstance(outcome.value, list | None):
            problem = f"Step {step.number} is a generator, so its result is a list of parts."
            run.control.fail(Error(problem, """For example: `result=["one", "two"]`"""))
        return outcome

    def _interrupt(self, cause: BaseException) -> None:
        interrupt_step(self._run, self._step, cause)

    def _abandon(self) -> None:
        finish_replay(self._run, self._step, self._outcome)
