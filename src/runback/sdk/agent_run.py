"""The outermost call of an `@agent`: a new run, an existing one, or one that is run again."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import msgspec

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
from runback.core.redaction import Redactor, describe_lost_secret
from runback.core.replay import outcomes
from runback.core.replay.modes.base import Mode
from runback.core.settings import DEFAULTS
from runback.core.values.hashing import Value
from runback.launch.launcher import with_private_folder
from runback.runtime.base import environment, patching, signals
from runback.runtime.base.concurrency import ASYNC, SYNC, Concurrency, Outcome, run_sync
from runback.runtime.base.redacting import redactor_of
from runback.runtime.base.specs import Job
from runback.runtime.extensions.groups import membership, propagation
from runback.runtime.extensions.resume.lost_work import require_no_losses
from runback.runtime.extensions.resume.repeated_work import require_no_repeats
from runback.runtime.extensions.rollback.protocol import conclude, undo_effects
from runback.runtime.pipeline.functions import Definition
from runback.runtime.state.call import Call
from runback.runtime.state.effect_tracker import EffectTracker
from runback.runtime.state.run import Session
from runback.runtime.state.task import outside
from runback.sdk.bootstrap import bring_workspace, start_again, start_recording
from runback.store import open_store
from runback.store.leases import Lease
from runback.store.reader import load


def begin(job: Job, definition: Definition, call: Call) -> Root:
    """Starts the run, or if its id exists, goes on with it."""
    return _begin(job, definition, call, encode_checked(call.input))


async def begin_async(job: Job, definition: Definition, call: Call) -> Root:
    # Only this thread can hook signals, and only its stack tells who is calling.
    patching.install()
    context, arguments = propagation.carried(), encode_checked(call.input)
    begun: list[Root] = []

    def work() -> None:
        begun.append(context.run(_begin, job, definition, call, arguments))

    try:
        await ASYNC.shielded(ASYNC.in_thread(work))
    except BaseException as cancellation:
        for root in begun:
            root.interrupt(cancellation)
        raise
    begun[0].session.began = signals.beginning()
    return begun[0]


def _begin(job: Job, definition: Definition, call: Call, arguments: Encoded) -> Root:
    if open_store(job.store).run(job.run):
        return _rejoin(job, definition, call, arguments)
    code = getattr(inspect.unwrap(definition.function), "__code__", None)
    file = getattr(code, "co_filename", None)
    main = getattr(getattr(sys.modules["__main__"], "__spec__", None), "name", None)
    module = ["-m", main] if main and definition.path.startswith("__main__:") else []
    command = [sys.executable, *module]
    launch = environment.launch(command, definition.path, file and os.path.abspath(file))
    return Root(start_recording(job, launch, arguments), call)


def _rejoin(job: Job, definition: Definition, call: Call, arguments: Encoded) -> Root:
    store = open_store(job.store)
    recording = load(store, job.run)
    recording.require_content()
    if recording.opening.name != definition.name or not recording.launch.function:
        raise outcomes.id_taken(job.run, f"of {recording.opening.name}")
    redactor = redactor_of(recording)
    _require_same(recording, redactor.redact_value(arguments, "input"), redactor)
    if outcomes.is_finished(recording) and membership.answer_again(store, job.run):
        # A rollback that was decided before that link did not see it.
        recording = load(store, job.run)
    if outcomes.is_finished(recording):
        return _Finished(recording, call, redactor)
    lease, private_folder = Lease.take(store, job.run), ExitStack()
    try:
        recording = load(store, job.run)
        if outcomes.is_finished(recording):
            lease.release()
            return _Finished(recording, call, redactor)
        outcomes.require_resumable(recording)
        outcomes.require_no_cleanup(recording)
        require_no_repeats(recording)
        require_no_losses(recording)
        bring_workspace(store, recording)
        again = msgspec.structs.replace(job, source=job.run, lives=len(recording.timeline.lives))
        again = private_folder.enter_context(with_private_folder(again))
        session = start_again(again, recording, lease=lease)
    except BaseException:
        private_folder.close()
        lease.release()
        raise
    session.awaited = None
    # The caller has handed over again whatever secrets were among the arguments.
    session.redactor.redact_value(arguments, "input")
    return Root(session, call, clean_up=private_folder.close)


def _require_same(recording: Recording, arguments: Value, redactor: Redactor) -> None:
    recorded = recording.opening.input
    if recorded and recorded.digest == arguments.ref.digest:
        return
    sides = recording.tree(recorded), parse(arguments.data)
    found = first_difference(*sides)
    if found and first_difference(redactor.revealed(sides[0]), redactor.revealed(sides[1])):
        raise outcomes.id_taken(recording.id, f"with another {found.path}")


def take_over(
    definition: Definition, session: Session, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Root:
    """Takes over this call for a session that awaits it, and gives it the recorded arguments. One
    that could not be stored is taken from this call instead."""
    assert session.turns
    recording = session.turns.mode.recording
    given = definition.bind(args, kwargs) if args or kwargs else {}
    hint = "Give the command that calls it, after --, or pass `agent=` from Python."
    if definition.receiver and not args:
        session.fail(Error(f"{definition.path} is a method, and its object is not recorded.", hint))
    if not recording.has(recording.opening.input):
        session.refuse(Gap(None, "input", "it was not captured"))
    arguments = {}
    for name, tree in recording.tree(recording.opening.input).items():
        data = session.refilled(serialise(tree), 0, f"input.{name}")
        try:
            arguments[name] = decode(
                session.path_mapping.to_copy(data) if session.path_mapping else data
            )
        except Undecodable as problem:
            path = join_path(f"input.{name}", problem.path)
            session.mode.diagnostics.gaps.append(Gap(None, path, problem.reason))
            if name not in given:
                session.mode.halt(f"the argument {name} of {name_of(definition.function)} is lost")
                session.stop()
            arguments[name] = given[name]
    session.awaited = None
    return Root(session, definition.unbind(arguments, args), is_taken_over=True)


class Root:
    """Its answer is the run's outcome."""

    def __init__(
        self,
        session: Session,
        call: Call,
        *,
        is_taken_over: bool = False,
        clean_up: Callable[[], object] = bool,
    ) -> None:
        self._clean_up = clean_up
        self.session, self.call, self.scope = session, call, session.scope
        self.body: Callable[[], Any] = call.perform
        self.has_waited = self.is_suspended = False
        self._is_taken_over = is_taken_over
        self._tracker: EffectTracker | None = None
        environment.sources()

    def roll_back_on_failure(self) -> None:
        if self.session.is_live:
            self._tracker = EffectTracker()
            self.scope.trackers = (self._tracker,)

    async def admit(self, io: Concurrency) -> None:
        pass

    def resume(self) -> None:
        pass

    def pause(self) -> None:
        pass

    async def turn(self, io: Concurrency) -> None:
        pass

    async def spool(self, index: int, part: Any, io: Concurrency) -> None:
        pass

    async def finish(self, answer: Outcome, io: Concurrency, *, ending: str | None = None) -> None:
        if answer.error is not None and ending is None:
            return await self._fail(answer.error, io)
        await self._close({"value": encode_checked(answer.value)}, "ok", io)
        return self._leave()

    def end(self, answer: Outcome, *, ending: str | None = None, at: int | None = None) -> None:
        run_sync(self.finish(answer, SYNC))

    async def _fail(self, error: BaseException, io: Concurrency) -> None:
        session, tracker = self.session, self._tracker
        if isinstance(error, SystemExit) and session.was_signalled:
            return self.interrupt(error)
        if tracker:
            await io.shielded(self._take_back(error, tracker, io))
        else:
            await self._close_failed(error, io)
        return self._leave()

    async def _close_failed(self, error: BaseException, io: Concurrency) -> None:
        self.session.note_fatal(error)
        await self._close({"error": encode_checked(error)}, "failed", io)

    async def _take_back(
        self, error: BaseException, tracker: EffectTracker, io: Concurrency
    ) -> None:
        await tracker.close(self.session, io)
        await self._close_failed(error, io)
        if not (self.session.mode.diagnostics.stopped or self.session.mode.diagnostics.mismatch):
            try:
                error.add_note(await self._roll_back(tracker, io))
            except Error as problem:
                error.add_note(f"Runback could not roll the run back: {problem}")

    async def _roll_back(self, tracker: EffectTracker, io: Concurrency) -> str:
        run, settings = self.session.id, self.session.settings
        with outside(), Lease.held(self.session.store, run) as lease:
            membership.withdraw(lease.store, run)
            report = await undo_effects(
                RollbackRequest(1, is_last_pass=True), lease, settings, tracker.calls, io
            )
            status = conclude(report, lease, settings).status
        hint = f" See why with: runback rollback {run} --to 0 --dry-run"
        return f"The rollback of run {run} is {status}.{hint * (status != 'done')}"

    def interrupt(self, cause: BaseException, output: Any = None) -> None:
        run_sync(self._close({}, "interrupted", SYNC))
        is_ours = isinstance(cause, Stop) or self.session.mode.diagnostics.stopped
        if not isinstance(cause, KeyboardInterrupt) and (is_ours or self._is_taken_over):
            self._leave()

    async def _close(self, parts: dict[str, Encoded], status: str, io: Concurrency) -> None:
        session = self.session
        parts["stdout"] = encode("".join(session.output))
        if moved := session.path_mapping:
            parts = {
                name: Encoded(moved.to_original(p.data), p.unserializable)
                for name, p in parts.items()
            }
        with suppress(Stop):
            await session.close_in(io, dict(parts), status, environment.sources())
        self._clean_up()
        if self._is_taken_over:
            session.outcome = parse(session.redactor.redact_data(encode(parts).data))

    def _leave(self) -> None:
        """Out here, a stop becomes an ordinary exception, which a web server can handle."""
        if self._is_taken_over:
            # Whatever called the agent is no part of the run, so it must not go on.
            raise Stop
        if error := outcomes.error_for(self.session.id, self.session.mode.diagnostics):
            raise error from None


class _Finished(Root):
    """A run that is over gives its result again, and none of it runs."""

    def __init__(self, recording: Recording, call: Call, redactor: Redactor) -> None:
        super().__init__(Session(recording.opening, Mode(recording.id), DEFAULTS), call)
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
        self.body = lambda: value

    def roll_back_on_failure(self) -> None:
        pass
