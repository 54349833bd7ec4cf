"""`attempt`: going back inside a run.

Its start is a checkpoint. Going back is one `undo` step with the single undos inside it, so a
replay serves it whole, and a resumed run finishes it.
"""

from __future__ import annotations

import dataclasses
import inspect
from contextlib import ExitStack, suppress
from types import TracebackType
from typing import Any, Self

import msgspec

from runback.core.codec import decode, encode, overwrite
from runback.core.errors import Error, Stop
from runback.core.log.facts import Facts
from runback.core.log.timeline import ancestors
from runback.runtime.base.concurrency import ASYNC, SYNC, Concurrency, run_sync
from runback.runtime.base.context import entered
from runback.runtime.extensions.effect_tracking import close_tracker, new_tracker
from runback.runtime.extensions.rollback.undo import UndoCall, Undoer, restore_files
from runback.runtime.extensions.workspace.observer import workspace_of
from runback.runtime.pipeline.begin import begin_step
from runback.runtime.pipeline.executor import record_marker, run_step
from runback.runtime.pipeline.functions import FunctionCall
from runback.runtime.state.task import TaskContext, current_task
from runback.sdk.checkpoints import CheckpointCall, storable


class Attempt:
    """A block that is taken back if it raises, or is abandoned."""

    def __init__(self, state: Any = None) -> None:
        self.is_abandoned = False
        self.left: tuple[str, ...] = ()
        """Once it has been taken back: the names of the effects that could not be undone."""
        self._state = state
        self._leaving = ExitStack()

    def abandon(self) -> None:
        """Has everything in the block taken back when the block is left."""
        self.is_abandoned = True

    def __enter__(self) -> Self:
        self._saved = storable(self._state, "The attempt")
        if self._state is not None and not _can_be_put_back(decode(self._saved)):
            raise Error(
                f"An attempt puts its state back in place, and cannot for {type(self._state)}.",
                "Pass a dict, a list, a set, a dataclass or a pydantic model.",
            )
        self._task = current_task()
        if self._task:
            self._tracker = new_tracker(self._task.run)
            trackers = (*self._task.trackers, self._tracker)
            watched = dataclasses.replace(self._task, trackers=trackers)
            record_marker(watched, CheckpointCall("attempt", facts={"attempt": True}))
            self._tracker.start = min(self._tracker.calls)
            self._leaving.enter_context(entered(watched))
        return self

    def __exit__(
        self, cls: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        run_sync(self._leave(error, SYNC))

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(
        self, cls: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        await self._leave(error, ASYNC)

    async def _leave(self, error: BaseException | None, io: Concurrency) -> None:
        self._leaving.close()
        task = self._task
        self._cause: Facts = {} if error is None else {"handling": "error"}
        # A run that is stopped or interrupted may be resumed, and is then in the block again.
        is_halted = isinstance(error, Stop | KeyboardInterrupt | GeneratorExit)
        is_abrupt = error is not None and not isinstance(error, Exception)
        if task and (
            task.run.mode.diagnostics.stopped or (is_abrupt and task.run.control.was_signalled)
        ):
            return
        if not is_halted and (error is not None or self.is_abandoned):
            await io.shielded(self._go_back(task, io))

    async def _go_back(self, task: TaskContext | None, io: Concurrency) -> None:
        if task:
            await close_tracker(task.run, self._tracker, io)
            call = _GoingBack("attempt", {}, lambda: self._undo(io), io)
            call.start, call.cause = self._tracker.start, self._cause
            call.functions = self._undos(task)
            fates = (await run_step(task.run, begin_step(task, call), io)).unwrap()
            self.left = tuple(fate["name"] for fate in fates if fate["status"] != "undone")
        if self._state is not None:
            overwrite(self._state, decode(self._saved))

    def _undos(self, task: TaskContext) -> tuple[Any, ...]:
        """The functions that take back the block's effects."""
        undos = []
        for call in filter(None, self._tracker.calls.values()):
            reference = task.run.settings.tool(call.name).undo
            if callable(call.undo):
                undos.append(call.undo)
            elif reference:
                # One that cannot be loaded is reported when its turn comes.
                with suppress(Error):
                    undos.append(task.run.load_function(reference))
        return tuple(undos)

    async def _undo(self, io: Concurrency) -> list[dict[str, Any]]:
        task = current_task()
        assert task
        run, recording = task.run, task.run.recorder.reread()
        steps, calls, start = recording.timeline.steps, self._tracker.calls, self._tracker.start
        inside = [
            step.number
            for step in recording.records
            if any(each.number in calls for each in (step, *ancestors(steps, step)))
        ]
        undoer, files, then = Undoer(task, recording, calls, io), workspace_of(run), steps[start]
        fates = await undoer.undo(undoer.plan(inside, has_files=bool(files and then.files)))
        if files and then.files:
            restorer = files.restorer(recording, then.files[0], start)
            fates, _ = await restore_files(task, restorer, fates, start, io)
        # The arguments are stored with each effect, at that tool's own capture level.
        plain = [msgspec.to_builtins(msgspec.structs.replace(fate, input=None)) for fate in fates]
        for fate in _standing(plain):
            run.mode.unresolved_effects.setdefault(fate["name"], []).append(fate["step"])
        return plain


class _GoingBack(UndoCall):
    start: int
    cause: Facts

    def facts(self, output: Any) -> Facts:
        left = [fate["step"] for fate in _standing(output or [])]
        return {"of": self.start, "left": left, **self.cause}


def _standing(fates: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The effects that wait for a person. One that raised and has no undo is not among them: the
    agent saw that, and may try again as it could outside an attempt."""
    return [
        fate
        for fate in reversed(fates)
        if fate["status"] in ("failed", "irreversible")
        or (fate["status"] == "unknown" and fate["by"])
    ]


def _can_be_put_back(copy: Any) -> bool:
    return not isinstance(copy, tuple) and overwrite(copy, decode(encode(copy).data))


def attempt(state: Any = None) -> Attempt:
    """For `with` or `async with`. If the block raises or is abandoned, its effects are undone, and
    the state and the workspace's files are put back. The exception goes on."""
    return Attempt(state)


def attempted(call: FunctionCall) -> FunctionCall:
    """The call, made inside an attempt."""
    perform, function = call.invoke, call.function

    def plain() -> Any:
        with Attempt():
            return perform()

    async def awaited() -> Any:
        async with Attempt():
            return await perform()

    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        hint = "Put `with runback.attempt():` around the loop that reads it."
        raise Error(f"{call.name} is a generator, and as a sub-agent cannot roll back.", hint)
    vars(call)["invoke"] = awaited if inspect.iscoroutinefunction(function) else plain
    return call
