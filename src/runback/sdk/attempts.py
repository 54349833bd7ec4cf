"""`attempt`, a block whose effects are undone if it fails, while the run continues.

The start of the block is a checkpoint. Undoing the block is one `undo` step, with a step inside it
for each effect. So a replay returns its recorded result as a whole, and a resume finishes it.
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
from runback.sdk.checkpoints import CheckpointCall, encode_state


class Attempt:
    """A block that is undone if it raises or is abandoned. `attempt()` makes one.

    Args:
        state: As for `attempt`.

    Attributes:
        is_abandoned: Whether `abandon()` has been called.
        left: Once the block has been undone, the names of the effects that could not be undone.
    """

    def __init__(self, state: Any = None) -> None:
        self.is_abandoned = False
        self.left: tuple[str, ...] = ()
        self._state = state
        self._exit_stack = ExitStack()

    def abandon(self) -> None:
        """Has the block undone when it is left, even though it does not raise."""
        self.is_abandoned = True

    def __enter__(self) -> Self:
        self._saved = encode_state(self._state, "The attempt")
        if self._state is not None and not _can_be_restored_in_place(decode(self._saved)):
            raise Error(
                f"An attempt puts its state back in place, and cannot for {type(self._state)}.",
                "Pass a dict, a list, a set, a dataclass or a pydantic model.",
            )
        self._task = current_task()
        if self._task:
            self._tracker = new_tracker(self._task.run)
            trackers = (*self._task.trackers, self._tracker)
            tracked_task = dataclasses.replace(self._task, trackers=trackers)
            record_marker(tracked_task, CheckpointCall("attempt", facts={"attempt": True}))
            self._tracker.start = min(self._tracker.calls)
            self._exit_stack.enter_context(entered(tracked_task))
        return self

    def __exit__(
        self, cls: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        run_sync(self._exit(error, SYNC))

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(
        self, cls: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        await self._exit(error, ASYNC)

    async def _exit(self, error: BaseException | None, io: Concurrency) -> None:
        self._exit_stack.close()
        # A run that is stopped or interrupted may be resumed, and is then inside the block again.
        if self._is_interrupted(error):
            return
        if error is not None or self.is_abandoned:
            cause: Facts = {} if error is None else {"handling": "error"}
            await io.shielded(self._undo_block(cause, io))

    def _is_interrupted(self, error: BaseException | None) -> bool:
        if isinstance(error, Stop | KeyboardInterrupt | GeneratorExit):
            return True
        if self._task is None:
            return False
        run = self._task.run
        if run.mode.diagnostics.stopped:
            return True
        is_exit_or_cancellation = error is not None and not isinstance(error, Exception)
        return is_exit_or_cancellation and run.control.was_signalled

    async def _undo_block(self, cause: Facts, io: Concurrency) -> None:
        if task := self._task:
            await close_tracker(task.run, self._tracker, io)
            call = _UndoAttemptCall("attempt", {}, lambda: self._undo_effects(io), io)
            call.start = self._tracker.start
            call.cause = cause
            call.functions = self._undo_functions(task)
            outcome = await run_step(task.run, begin_step(task, call), io)
            results = outcome.unwrap()
            self.left = tuple(result["name"] for result in results if result["status"] != "undone")
        if self._state is not None:
            overwrite(self._state, decode(self._saved))

    def _undo_functions(self, task: TaskContext) -> tuple[Any, ...]:
        functions = []
        for call in self._tracker.calls.values():
            if call is None:
                continue
            reference = task.run.settings.tool(call.name).undo
            if callable(call.undo):
                functions.append(call.undo)
            elif reference:
                # A function that cannot be loaded is reported when its effect is to be undone.
                with suppress(Error):
                    functions.append(task.run.load_function(reference))
        return tuple(functions)

    async def _undo_effects(self, io: Concurrency) -> list[dict[str, Any]]:
        """Is the function of the `undo` step, and returns what became of each effect."""
        task = current_task()
        assert task
        run = task.run
        recording = run.recorder.reread()
        steps = recording.timeline.steps
        calls = self._tracker.calls
        start = self._tracker.start
        inside_block = [
            step.number
            for step in recording.records
            if any(each.number in calls for each in (step, *ancestors(steps, step)))
        ]
        undoer = Undoer(task, recording, calls, io)
        workspace = workspace_of(run)
        snapshots = steps[start].files
        plan = undoer.plan(inside_block, has_files=bool(workspace and snapshots))
        results = await undoer.undo(plan)
        if workspace and snapshots:
            restorer = workspace.restorer(recording, snapshots[0], start)
            results, _ = await restore_files(task, restorer, results, start, io)
        # The arguments are left out. They are stored with each effect, at its own capture level.
        plain = [msgspec.to_builtins(msgspec.structs.replace(each, input=None)) for each in results]
        for result in _unresolved(plain):
            run.mode.unresolved_effects.setdefault(result["name"], []).append(result["step"])
        return plain


class _UndoAttemptCall(UndoCall):
    start: int
    cause: Facts

    def facts(self, output: Any) -> Facts:
        left = [result["step"] for result in _unresolved(output or [])]
        return {"of": self.start, "left": left, **self.cause}


def _unresolved(results: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns the effects that a person has to deal with.

    An effect that raised and has no undo is not among them. The agent saw the error, and may try
    again as it could outside an attempt.
    """
    return [
        result
        for result in reversed(results)
        if result["status"] in ("failed", "irreversible")
        or (result["status"] == "unknown" and result["by"])
    ]


def _can_be_restored_in_place(copy: Any) -> bool:
    return not isinstance(copy, tuple) and overwrite(copy, decode(encode(copy).data))


def attempt(state: Any = None) -> Attempt:
    """Makes a block, for `with` or `async with`, that is undone if it raises or is abandoned.

    The block's effects are undone, and the state and the workspace's files are restored. An
    exception is not swallowed. Outside a run, only the state is restored.

    Args:
        state: A dict, list, set, dataclass or pydantic model to restore in place.

    Returns:
        The context manager.

    Raises:
        Error: On entering the block, if the state cannot be saved or restored in place.
    """
    return Attempt(state)


def inside_attempt(call: FunctionCall) -> FunctionCall:
    """Makes the call of a sub-agent run inside an attempt.

    Args:
        call: The call, which is changed in place.

    Returns:
        The same call.

    Raises:
        Error: If the sub-agent is a generator.
    """
    function = call.function
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise Error(
            f"{call.name} is a generator, and as a sub-agent cannot roll back.",
            "Put `with runback.attempt():` around the loop that reads it.",
        )
    invoke = call.invoke

    def invoke_sync() -> Any:
        with Attempt():
            return invoke()

    async def invoke_async() -> Any:
        async with Attempt():
            return await invoke()

    vars(call)["invoke"] = invoke_async if inspect.iscoroutinefunction(function) else invoke_sync
    return call
