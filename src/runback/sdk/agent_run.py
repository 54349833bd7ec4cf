"""Executes the outermost call of an `@agent`, and closes its run."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from runback.core.codec import (
    Encoded,
    Undecodable,
    decode,
    encode,
    encode_checked,
    join_path,
    parse,
    serialise,
)
from runback.core.errors import Error, Stop
from runback.core.log.recording import Recording
from runback.core.log.rollbacks import RollbackRequest
from runback.core.log.vocabulary import RunStatus
from runback.core.outcome import Outcome
from runback.core.redaction import Redactor, describe_lost_secret
from runback.core.replay import outcomes
from runback.core.replay.faults.kinds import ROLLS_BACK
from runback.core.replay.modes.record import RecordMode
from runback.core.settings import DEFAULTS
from runback.runtime.base import environment
from runback.runtime.base.concurrency import ASYNC, SYNC, Concurrency, run_sync
from runback.runtime.base.context import entered, unrecorded
from runback.runtime.extensions.effect_tracking import close_tracker, new_tracker
from runback.runtime.extensions.groups import membership
from runback.runtime.extensions.rollback.protocol import finish_rollback, undo_effects
from runback.runtime.pipeline.lifecycle import close_run_async, note_fatal_error
from runback.runtime.pipeline.stream_base import ChunkSource, Stream, end_of
from runback.runtime.state.call import Call
from runback.runtime.state.effect_tracker import EffectTracker
from runback.runtime.state.run import RunContext
from runback.runtime.state.task import main_task
from runback.sdk.web_values import passed_response
from runback.store.leases import Lease


class AgentRun:
    """The outermost call of an `@agent`. The call is not a step: its result is the run's outcome.

    Args:
        run: The run that the call belongs to.
        call: The call of the agent.
        is_taken_over: Whether the call was made for a rerun, so that no caller wants its result.
        clean_up: Is called once the run is closed.
    """

    def __init__(
        self,
        run: RunContext,
        call: Call,
        *,
        is_taken_over: bool = False,
        clean_up: Callable[[], object] | None = None,
    ) -> None:
        self.run = run
        self.call = call
        self.task = main_task(run)
        self.function: Callable[[], Any] = call.invoke
        self._clean_up = clean_up
        self._is_taken_over = is_taken_over
        self._tracker: EffectTracker | None = None
        # The files are hashed now, since they may be edited while the agent runs.
        environment.sources()

    def roll_back_on_failure(self) -> None:
        """Has the run's effects undone if the agent raises. A replay or a fork ignores this."""
        if self.run.mode.is_live:
            self._tracker = new_tracker(self.run)
            self.task.trackers = (self._tracker,)
        elif self.run.mode.is_sealed:
            # The ledger of a fork with a fault counts the undos that a real run would make.
            self.run.recorder.note(ROLLS_BACK, True)

    async def execute(self, io: Concurrency) -> Outcome:
        """Calls the agent, and closes the run.

        Args:
            io: Whether the caller is sync or async.

        Returns:
            What the agent returned or raised.

        Raises:
            Error: If the run stopped early, for example because it waits for an approval.
            Stop: If the call was taken over.
        """
        try:
            with entered(self.task):
                outcome = await io.call(self.function)
        except BaseException as cause:
            self.interrupt(cause)
            raise
        if not io.is_async and inspect.iscoroutine(outcome.value):
            # A plain function has returned a coroutine, so the run ends when the coroutine does.
            self.function = lambda: outcome.value
            return Outcome(self._execute_when_awaited())
        await self.finish(outcome, io)
        return outcome

    async def _execute_when_awaited(self) -> Any:
        outcome = await self.execute(ASYNC)
        return outcome.unwrap()

    def stream(self, io: Concurrency) -> Stream:
        """Calls an agent that is a generator.

        Args:
            io: Whether the caller is sync or async.

        Returns:
            The agent's chunks. The run closes when they end.
        """
        return _AgentStream(self, io)

    async def finish(self, outcome: Outcome, io: Concurrency) -> None:
        """Closes the run of an agent that has ended, and rolls it back if that was asked for.

        Args:
            outcome: What the agent returned or raised.
            io: Whether the caller is sync or async.

        Raises:
            Error: If the run stopped early.
            Stop: If the call was taken over.
        """
        error = outcome.error
        if isinstance(error, SystemExit) and self.run.control.was_signalled:
            self.interrupt(error)
            return
        if error is None:
            parts = {"value": encode_checked(outcome.value)}
            if (response := passed_response(self.call.input.values())) is not None:
                parts["response"] = encode_checked(response)
            await self._close(parts, "ok", io)
        elif self._tracker:
            await io.shielded(self._close_and_roll_back(error, self._tracker, io))
        else:
            await self._close_failed(error, io)
        self._raise_if_stopped()

    def interrupt(self, cause: BaseException) -> None:
        """Closes the run as interrupted, so that it can be resumed.

        Args:
            cause: What interrupted the agent. If this method returns, the caller raises it.

        Raises:
            Error: If Runback stopped the run.
            Stop: If the call was taken over.
        """
        run_sync(self._close({}, "interrupted", SYNC))
        if isinstance(cause, KeyboardInterrupt):
            return
        if isinstance(cause, Stop) or self.run.mode.diagnostics.stopped or self._is_taken_over:
            self._raise_if_stopped()

    async def _close_failed(self, error: BaseException, io: Concurrency) -> None:
        note_fatal_error(self.run, error)
        await self._close({"error": encode_checked(error)}, "failed", io)

    async def _close_and_roll_back(
        self, error: BaseException, tracker: EffectTracker, io: Concurrency
    ) -> None:
        await close_tracker(self.run, tracker, io)
        await self._close_failed(error, io)
        if self.run.mode.diagnostics.stopped or self.run.mode.diagnostics.mismatch:
            return
        try:
            error.add_note(await self._roll_back(tracker, io))
        except Error as problem:
            error.add_note(f"Runback could not roll the run back: {problem}")

    async def _roll_back(self, tracker: EffectTracker, io: Concurrency) -> str:
        """Undoes all of the run's effects, and returns a note for the agent's exception."""
        run_id = self.run.id
        settings = self.run.settings
        with unrecorded(), Lease.held(self.run.recorder.store, run_id) as lease:
            membership.withdraw(lease.store, run_id)
            request = RollbackRequest(1, is_last_pass=True)
            report = await undo_effects(request, lease, settings, tracker.calls, io)
            status = finish_rollback(report, lease, settings).status
        note = f"The rollback of run {run_id} is {status}."
        if status != "done":
            note += f" See why with: runback rollback {run_id} --to 0 --dry-run"
        return note

    async def _close(self, parts: dict[str, Encoded], status: RunStatus, io: Concurrency) -> None:
        run = self.run
        parts["stdout"] = encode("".join(run.output.printed))
        if mapping := run.values.path_mapping:
            parts = {
                name: Encoded(mapping.to_original(part.data), part.unserializable)
                for name, part in parts.items()
            }
        with suppress(Stop):
            await close_run_async(run, dict(parts), status, environment.sources(), io)
        if self._clean_up:
            self._clean_up()
        if self._is_taken_over:
            run.output.outcome = parse(run.values.redactor.redact_data(encode(parts).data))

    def _raise_if_stopped(self) -> None:
        """Outside the agent, a stop becomes an ordinary exception, which a server can handle."""
        if self._is_taken_over:
            # The code that called the agent is not part of the run, so it must not continue.
            raise Stop
        if error := outcomes.error_for(self.run.id, self.run.mode.diagnostics):
            raise error from None


class _AgentStream(Stream):
    """An `@agent` that is a generator. The run's outcome is the list of its chunks."""

    def __init__(self, agent: AgentRun, io: Concurrency) -> None:
        super().__init__(agent.run, io)
        self._agent = agent
        self._source = ChunkSource(agent.function)
        self._chunks: list[Any] = []

    async def _next(self, sent: Outcome | None) -> Outcome:
        with entered(self._agent.task):
            outcome = await self._io.call(partial(self._source.advance, sent))
        if outcome.error is None:
            self._chunks.append(self._agent.call.snapshot_chunk(outcome.value))
            return outcome
        self._set_over()
        end = end_of(outcome)
        await self._agent.finish(Outcome(self._chunks) if end else outcome, self._io)
        return end or outcome

    async def _close(self) -> None:
        try:
            if close := self._source.detach():
                with entered(self._agent.task):
                    outcome = await self._io.call(close)
                outcome.unwrap()
        finally:
            self.abandon()

    def _interrupt(self, cause: BaseException) -> None:
        self._agent.interrupt(cause)

    def _abandon(self) -> None:
        run_sync(self._agent.finish(Outcome(self._chunks), SYNC))


class FinishedRun(AgentRun):
    """A call under the id of a finished run. It returns the recorded result, and runs no code.

    Args:
        recording: The finished run.
        call: The call of the agent.
        redactor: Puts the secrets back into the result.

    Raises:
        Error: If the result cannot be rebuilt from the recording.
    """

    def __init__(self, recording: Recording, call: Call, redactor: Redactor) -> None:
        super().__init__(RunContext(recording.opening, RecordMode(recording.id), DEFAULTS), call)
        try:
            value = _recorded_result(recording, redactor)
        except Undecodable as problem:
            raise Error(
                f"Run {recording.id} has finished, but its result cannot be rebuilt at "
                f"{join_path('value', problem.path)}: {problem.reason}.",
                f"See it with: runback show {recording.id}",
            ) from None
        self.function = lambda: value

    def roll_back_on_failure(self) -> None:
        """Does nothing, because a finished run cannot fail."""


def _recorded_result(recording: Recording, redactor: Redactor) -> Any:
    outcome = recording.outcome
    if "value" not in outcome:
        raise Undecodable((), "it was not captured")
    data, lost_secrets = redactor.restore(serialise(outcome["value"]))
    if lost_secrets:
        raise Undecodable((), describe_lost_secret(lost_secrets[0]))
    return decode(data)
