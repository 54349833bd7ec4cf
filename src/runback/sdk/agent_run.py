"""The outermost call of an `@agent`: a new run, an existing one, or one that is run again."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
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
from runback.core.codec.classes import name_of
from runback.core.compare.difference import first_difference
from runback.core.errors import Error, Stop
from runback.core.log.diagnostics import Gap
from runback.core.log.recording import Recording
from runback.core.log.rollbacks import RollbackRequest
from runback.core.log.vocabulary import RunStatus
from runback.core.outcome import Outcome
from runback.core.redaction import Redactor, describe_lost_secret
from runback.core.replay import outcomes
from runback.core.replay.modes.record import RecordMode
from runback.core.settings import DEFAULTS
from runback.core.values.hashing import Value
from runback.runtime.base import environment, signals
from runback.runtime.base.concurrency import ASYNC, SYNC, Concurrency, run_sync
from runback.runtime.base.context import entered, unrecorded
from runback.runtime.base.private_folder import with_private_folder
from runback.runtime.base.redacting import redactor_of
from runback.runtime.base.specs import RecordSpec, ResumeSpec
from runback.runtime.extensions.effect_tracking import close_tracker, new_tracker
from runback.runtime.extensions.groups import membership, propagation
from runback.runtime.extensions.resume.lost_work import require_no_losses
from runback.runtime.extensions.resume.repeated_work import require_no_repeats
from runback.runtime.extensions.rollback.protocol import finish_rollback, undo_effects
from runback.runtime.pipeline.functions import Definition
from runback.runtime.pipeline.lifecycle import close_run_async, note_fatal_error
from runback.runtime.pipeline.stream_base import ChunkSource, Stream, end_of
from runback.runtime.state.call import Call
from runback.runtime.state.effect_tracker import EffectTracker
from runback.runtime.state.run import RunContext
from runback.runtime.state.task import main_task
from runback.sdk.bootstrap import install_hooks, start_again, start_recording
from runback.sdk.workspaces import bring_workspace
from runback.store import open_store
from runback.store.leases import Lease
from runback.store.reader import load


def begin(spec: RecordSpec, definition: Definition, call: Call) -> AgentRun:
    """Starts the run, or if its id exists, goes on with it."""
    return _begin(spec, definition, call, encode_checked(call.input))


async def begin_async(spec: RecordSpec, definition: Definition, call: Call) -> AgentRun:
    # Only this thread can hook signals, and only its stack tells who is calling.
    install_hooks()
    context, arguments = propagation.context_for_thread(), encode_checked(call.input)
    begun: list[AgentRun] = []

    def work() -> None:
        begun.append(context.run(_begin, spec, definition, call, arguments))

    try:
        await ASYNC.shielded(ASYNC.in_thread(work))
    except BaseException as cancellation:
        for root in begun:
            root.interrupt(cancellation)
        raise
    begun[0].run.control.began = signals.baseline()
    return begun[0]


def _begin(spec: RecordSpec, definition: Definition, call: Call, arguments: Encoded) -> AgentRun:
    if open_store(spec.store).run(spec.run):
        return _rejoin(spec, definition, call, arguments)
    code = getattr(inspect.unwrap(definition.function), "__code__", None)
    file = getattr(code, "co_filename", None)
    main = getattr(getattr(sys.modules["__main__"], "__spec__", None), "name", None)
    module = ["-m", main] if main and definition.path.startswith("__main__:") else []
    command = [sys.executable, *module]
    launch = environment.describe_launch(command, definition.path, file and os.path.abspath(file))
    return AgentRun(start_recording(spec, launch, arguments), call)


def _rejoin(spec: RecordSpec, definition: Definition, call: Call, arguments: Encoded) -> AgentRun:
    store = open_store(spec.store)
    recording = load(store, spec.run)
    recording.require_content()
    if recording.opening.name != definition.name or not recording.launch.function:
        raise outcomes.id_taken(spec.run, f"of {recording.opening.name}")
    redactor = redactor_of(recording)
    _require_same(recording, redactor.redact_value(arguments, "input"), redactor)
    if outcomes.is_finished(recording) and membership.link_to_finished_run(store, spec.run):
        # A rollback that was decided before that link did not see it.
        recording = load(store, spec.run)
    if outcomes.is_finished(recording):
        return _Finished(recording, call, redactor)
    lease, private_folder = Lease.take(store, spec.run), ExitStack()
    try:
        recording = load(store, spec.run)
        if outcomes.is_finished(recording):
            lease.release()
            return _Finished(recording, call, redactor)
        outcomes.require_resumable(recording)
        outcomes.require_no_cleanup(recording)
        require_no_repeats(recording)
        require_no_losses(recording)
        bring_workspace(store, recording)
        again = ResumeSpec(
            store=spec.store, source=spec.run, resume_count=len(recording.timeline.resumes)
        )
        again = private_folder.enter_context(with_private_folder(again))
        run = start_again(again, recording, lease=lease)
    except BaseException:
        private_folder.close()
        lease.release()
        raise
    run.control.awaited_agent = None
    # The caller has handed over again whatever secrets were among the arguments.
    run.values.redactor.redact_value(arguments, "input")
    return AgentRun(run, call, clean_up=private_folder.close)


def _require_same(recording: Recording, arguments: Value, redactor: Redactor) -> None:
    recorded = recording.opening.input
    if recorded and recorded.digest == arguments.ref.digest:
        return
    sides = recording.tree(recorded), parse(arguments.data)
    found = first_difference(*sides)
    if found and first_difference(redactor.revealed(sides[0]), redactor.revealed(sides[1])):
        raise outcomes.id_taken(recording.id, f"with another {found.path}")


def take_over(
    definition: Definition, run: RunContext, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> AgentRun:
    """Takes over this call for a session that awaits it, and gives it the recorded arguments. One
    that could not be stored is taken from this call instead."""
    assert run.replayer
    recording = run.replayer.recording
    given = definition.bind(args, kwargs) if args or kwargs else {}
    hint = "Give the command that calls it, after --, or pass `agent=` from Python."
    if definition.receiver and not args:
        run.control.fail(
            Error(f"{definition.path} is a method, and its object is not recorded.", hint)
        )
    if not recording.has(recording.opening.input):
        run.control.refuse(Gap(None, "input", "it was not captured"))
    arguments = {}
    for name, tree in recording.tree(recording.opening.input).items():
        data = run.values.restore_secrets(serialise(tree), 0, f"input.{name}")
        try:
            arguments[name] = decode(
                run.values.path_mapping.to_copy(data) if run.values.path_mapping else data
            )
        except Undecodable as problem:
            path = join_path(f"input.{name}", problem.path)
            run.mode.diagnostics.gaps.append(Gap(None, path, problem.reason))
            if name not in given:
                run.mode.halt(f"the argument {name} of {name_of(definition.function)} is lost")
                run.control.stop()
            arguments[name] = given[name]
    run.control.awaited_agent = None
    return AgentRun(run, definition.unbind(arguments, args), is_taken_over=True)


class AgentRun:
    """The outermost call of an `@agent`. It is no step: its result is the outcome of the run."""

    def __init__(
        self,
        run: RunContext,
        call: Call,
        *,
        is_taken_over: bool = False,
        clean_up: Callable[[], object] | None = None,
    ) -> None:
        """A call `is_taken_over` if it was made for a replay or a fork, and not for its result."""
        self.run = run
        self.call = call
        self.task = main_task(run)
        self.function: Callable[[], Any] = call.invoke
        self._clean_up = clean_up
        self._is_taken_over = is_taken_over
        self._tracker: EffectTracker | None = None
        environment.sources()

    def roll_back_on_failure(self) -> None:
        if self.run.mode.is_live:
            self._tracker = new_tracker(self.run)
            self.task.trackers = (self._tracker,)

    async def execute(self, io: Concurrency) -> Outcome:
        try:
            with entered(self.task):
                outcome = await io.call(self.function)
        except BaseException as cause:
            self.interrupt(cause)
            raise
        if not io.is_async and inspect.iscoroutine(outcome.value):
            # A plain function has returned a coroutine, so the run ends when that does.
            self.function = lambda: outcome.value
            return Outcome(self._execute_when_awaited())
        await self.finish(outcome, io)
        return outcome

    async def _execute_when_awaited(self) -> Any:
        outcome = await self.execute(ASYNC)
        return outcome.unwrap()

    def stream(self, io: Concurrency) -> Stream:
        return _AgentStream(self, io)

    async def finish(self, outcome: Outcome, io: Concurrency) -> None:
        if outcome.error is not None:
            await self._fail(outcome.error, io)
        else:
            await self._close({"value": encode_checked(outcome.value)}, "ok", io)
            self._leave()

    async def _fail(self, error: BaseException, io: Concurrency) -> None:
        run, tracker = self.run, self._tracker
        if isinstance(error, SystemExit) and run.control.was_signalled:
            return self.interrupt(error)
        if tracker:
            await io.shielded(self._take_back(error, tracker, io))
        else:
            await self._close_failed(error, io)
        return self._leave()

    async def _close_failed(self, error: BaseException, io: Concurrency) -> None:
        note_fatal_error(self.run, error)
        await self._close({"error": encode_checked(error)}, "failed", io)

    async def _take_back(
        self, error: BaseException, tracker: EffectTracker, io: Concurrency
    ) -> None:
        await close_tracker(self.run, tracker, io)
        await self._close_failed(error, io)
        if not (self.run.mode.diagnostics.stopped or self.run.mode.diagnostics.mismatch):
            try:
                error.add_note(await self._roll_back(tracker, io))
            except Error as problem:
                error.add_note(f"Runback could not roll the run back: {problem}")

    async def _roll_back(self, tracker: EffectTracker, io: Concurrency) -> str:
        run, settings = self.run.id, self.run.settings
        with unrecorded(), Lease.held(self.run.recorder.store, run) as lease:
            membership.withdraw(lease.store, run)
            report = await undo_effects(
                RollbackRequest(1, is_last_pass=True), lease, settings, tracker.calls, io
            )
            status = finish_rollback(report, lease, settings).status
        hint = f" See why with: runback rollback {run} --to 0 --dry-run"
        return f"The rollback of run {run} is {status}.{hint * (status != 'done')}"

    def interrupt(self, cause: BaseException) -> None:
        run_sync(self._close({}, "interrupted", SYNC))
        is_ours = isinstance(cause, Stop) or self.run.mode.diagnostics.stopped
        if not isinstance(cause, KeyboardInterrupt) and (is_ours or self._is_taken_over):
            self._leave()

    async def _close(self, parts: dict[str, Encoded], status: RunStatus, io: Concurrency) -> None:
        run = self.run
        parts["stdout"] = encode("".join(run.output.printed))
        if moved := run.values.path_mapping:
            parts = {
                name: Encoded(moved.to_original(p.data), p.unserializable)
                for name, p in parts.items()
            }
        with suppress(Stop):
            await close_run_async(run, dict(parts), status, environment.sources(), io)
        if self._clean_up:
            self._clean_up()
        if self._is_taken_over:
            run.output.outcome = parse(run.values.redactor.redact_data(encode(parts).data))

    def _leave(self) -> None:
        """Out here, a stop becomes an ordinary exception, which a web server can handle."""
        if self._is_taken_over:
            # Whatever called the agent is no part of the run, so it must not go on.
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


class _Finished(AgentRun):
    """A run that is over gives its result again, and none of it runs."""

    def __init__(self, recording: Recording, call: Call, redactor: Redactor) -> None:
        super().__init__(RunContext(recording.opening, RecordMode(recording.id), DEFAULTS), call)
        outcome = recording.outcome
        data, left = redactor.restore(serialise(outcome.get("value")))
        try:
            if left or "value" not in outcome:
                raise Undecodable(
                    (), describe_lost_secret(left[0]) if left else "it was not captured"
                )
            value = decode(data)
        except Undecodable as problem:
            raise Error(
                f"Run {recording.id} has finished, but its result cannot be rebuilt at "
                f"{join_path('value', problem.path)}: {problem.reason}.",
                f"See it with: runback show {recording.id}",
            ) from None
        self.function = lambda: value

    def roll_back_on_failure(self) -> None:
        pass
