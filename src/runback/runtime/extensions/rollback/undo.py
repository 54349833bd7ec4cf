"""Undoes effects, latest first, each in an `undo` step. Rollbacks and attempts both use this.

`Undoer.plan` works out, without running anything, how each effect can be undone. `Undoer.undo` then
runs the undo functions, and `restore_files` undoes the effects that only changed the workspace.
"""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace

from runback.core.codec import encode_checked
from runback.core.errors import Error, Unavailable
from runback.core.log import ledger
from runback.core.log.entries import StepRecord
from runback.core.log.facts import Facts
from runback.core.log.leftovers import has_files_left, has_unknown_outcome
from runback.core.log.recording import Recording
from runback.core.log.rollbacks import GROUP, Restoring, UndoResult
from runback.core.log.vocabulary import WORKSPACE
from runback.core.stored_names import name_of, stored_as
from runback.core.values.hashing import digest_of
from runback.runtime.base.concurrency import Concurrency, run_sync
from runback.runtime.base.context import unrecorded
from runback.runtime.extensions.rollback import compensation
from runback.runtime.extensions.rollback.compensation import NOT_DONE, EffectHandlers
from runback.runtime.pipeline.begin import begin_step
from runback.runtime.pipeline.executor import run_step
from runback.runtime.state.call import Call
from runback.runtime.state.task import TaskContext
from runback.store.reader import load

if TYPE_CHECKING:
    from runback.runtime.extensions.workspace.restoring import Restorer

_PAUSES = (0.0, 0.1, 0.5)
"""The seconds to wait before each try of an undo."""


class PlannedUndo(NamedTuple):
    effect: StepRecord
    handlers: EffectHandlers
    plan: UndoResult
    """Its status is `planned`, or else says why the effect cannot be undone."""


class UndoCall(Call):
    """The call behind an `undo` step."""

    kind = "undo"
    effect = True
    functions: tuple[Any, ...] = ()
    """The user's undo functions, whose changes to memory are stored as their effects' were."""

    def __init__(
        self, name: str, given: dict[str, Any], perform: Callable[[], Any], io: Concurrency
    ) -> None:
        """`given` is the step's input. `perform` returns a coroutine that waits only with `io`."""
        self.name = name
        self.input = given
        self._perform = perform
        self._io = io

    def invoke(self) -> Any:
        return self._perform() if self._io.is_async else run_sync(self._perform())

    def invoke_replacement(self, function: Callable[..., Any]) -> Any:
        return function()


@stored_as("runback.runtime.undoing:_Stands")
class IrreversibleEffect(Error):
    """The effect took place, and nothing can undo it."""


class Undoer:
    def __init__(
        self,
        task: TaskContext,
        recording: Recording,
        calls: Mapping[int, Call | None],
        io: Concurrency,
        started_runs: Mapping[int, tuple[str, ...]] | None = None,
        *,
        trusts_recording: bool = False,
    ) -> None:
        """Prepares to undo effects of one run.

        Args:
            task: The task in which the `undo` steps are taken.
            recording: The run so far.
            calls: The calls that the agent has made in this process, by step number.
            io: How to wait, and how to call the user's functions.
            started_runs: By step number, the runs of the group that an effect started. Such an
                effect counts as undone once those runs are rolled back.
            trusts_recording: Plan with the undo functions that the recording names, without
                checking that they still exist.
        """
        self._task = task
        self._recording = recording
        self._calls = calls
        self._io = io
        self._started_runs = started_runs or {}
        self._trusts_recording = trusts_recording
        self._confirmed: set[int] = set()
        """The effects with an unknown outcome that a `settle` function says took place."""

    def plan(self, among: Iterable[int], *, has_files: bool) -> list[PlannedUndo]:
        """Plans the undo of the effects among these steps, latest first.

        `has_files` says whether a workspace is going to be restored as well.
        """
        recording, settings = self._recording, self._task.run.settings

        def has_undo(step: StepRecord) -> bool:
            return self._plan_effect(step, has_files).handlers.undo is not None

        undos = []
        for effect, covers in ledger.effects_to_undo(recording.timeline.steps, among, has_undo):
            if settings.is_effect(ledger.program_of(effect), True):
                _, handlers, plan = self._plan_effect(effect, has_files)
                plan = replace(plan, covers=covers, input=recording.tree_or_none(effect.input))
                undos.append(PlannedUndo(effect, handlers, plan))
        return undos

    def _plan_effect(self, step: StepRecord, has_files: bool) -> PlannedUndo:
        run = self._task.run
        plan = UndoResult(step.number, step.name, "planned")
        undo_name = run.settings.tool(step.name).undo or step.facts.get("undo")
        if self._trusts_recording and undo_name not in (None, WORKSPACE):
            handlers = EffectHandlers(undo=lambda _: None)
            return PlannedUndo(step, handlers, replace(plan, by=undo_name))
        try:
            handlers = compensation.find(run, step, self._calls.get(step.number))
        except Error as error:
            reason = f"its undo cannot be imported: {error.message}"
            plan = replace(plan, status="failed", reason=reason)
            return PlannedUndo(step, EffectHandlers(), plan)

        if step.number in run.control.in_flight.effects:
            plan = replace(plan, status="unknown", reason="it is still running")
        elif handlers.undo:
            plan = _plan_with_undo_function(plan, step, handlers)
        elif step.number in self._started_runs:
            plan = replace(plan, by=GROUP)
        elif not compensation.is_undone_by_files(run, step, handlers.call):
            plan = _plan_without_undo(plan, step, handlers)
        elif has_files:
            plan = replace(plan, by=WORKSPACE)
        else:
            reason = "it changed files, and the run has no workspace"
            plan = replace(plan, status="irreversible", reason=reason)
        return PlannedUndo(step, handlers, plan)

    async def undo(self, undos: list[PlannedUndo], *, may_stop: bool = False) -> list[UndoResult]:
        """Runs the undo functions. An effect that `restore_files` is to undo stays `planned`.

        With `may_stop`, the caller will make another pass. This pass then ends at an async undo
        function that needs the event loop which the caller is blocking, unless that is the first.
        """
        results = [undo.plan for undo in undos]
        for index, undo in enumerate(undos):
            is_async = inspect.iscoroutinefunction(undo.handlers.undo)
            if may_stop and index > 0 and is_async and self._io.blocks_loop:
                break
            if is_due(undo.plan):
                results[index] = await self._undo_with_retries(undo)
        return results

    async def _undo_with_retries(self, undo: PlannedUndo) -> UndoResult:
        step, handlers, plan = undo
        task, io = self._task, self._io
        call = UndoCall(step.name, {"step": step.number}, lambda: self._call_handlers(undo), io)
        call.undoes = plan.covers
        call.functions = (handlers.undo,)
        call.key = digest_of(f"undo {step.facts['key']}".encode())[1:17].hex()
        if not self._recording.has_performed(step):
            # A fork that only replayed an effect must not undo the real one.
            call.simulate = lambda: None
        for pause in _PAUSES:
            await io.waiter().wait(pause)
            outcome = await run_step(task.run, begin_step(task, call), io)
            if outcome.error is None:
                return replace(plan, status="undone")
            if isinstance(outcome.error, IrreversibleEffect):
                return replace(plan, status="irreversible", reason=outcome.error.message)
        is_unknown = has_unknown_outcome(step) and step.number not in self._confirmed
        status = "unknown" if is_unknown else "failed"
        if isinstance(outcome.error, Unavailable):
            return replace(plan, status=status, reason="its values were not captured")
        return replace(plan, status=status, reason=f"its undo raised {outcome.error!r}")

    async def _call_handlers(self, planned: PlannedUndo) -> Any:
        """The function of an `undo` step: settles the effect if need be, and then undoes it."""
        step, handlers, plan = planned
        if plan.by == GROUP:
            self._require_rolled_back(self._started_runs[step.number])
            return None
        undo, settle = handlers.undo, handlers.settle
        redactor = self._task.run.values.redactor
        call = compensation.effect_call(self._recording, step, handlers, redactor)
        if settle and has_unknown_outcome(step):
            effect_result = await self._io.call_user_function(lambda: settle(call))
            if effect_result is NOT_DONE:
                return "it had not taken place"
            self._confirmed.add(step.number)
            call = dataclasses.replace(call, result=effect_result)
        if undo is None:
            raise IrreversibleEffect("it did take place, and has no undo")
        result = await self._io.call_user_function(lambda: undo(call))
        # Nothing reads an undo's result, so a result that cannot be stored should cause no gap.
        return None if encode_checked(result).unserializable else result

    def _require_rolled_back(self, run_ids: tuple[str, ...]) -> None:
        for run_id in run_ids:
            with unrecorded():
                other = load(self._task.run.recorder.store, run_id)
            has_leftovers = ledger.outstanding(other.timeline) or has_files_left(other)
            if other.pruning or other.timeline.is_rolling_back or has_leftovers:
                reason = f"run {run_id}, which it started, was not completely rolled back"
                raise IrreversibleEffect(reason)


def _plan_with_undo_function(
    plan: UndoResult, step: StepRecord, handlers: EffectHandlers
) -> UndoResult:
    plan = replace(plan, by=name_of(handlers.undo))
    # Undoing what never took place is an effect of its own, such as a refund of no payment.
    if has_unknown_outcome(step) and not (handlers.settle or step.facts.get("idempotent")):
        reason = f"it {_why_unknown(step)}, so a person has to say whether it took place"
        return replace(plan, status="unknown", reason=reason)
    return plan


def _plan_without_undo(plan: UndoResult, step: StepRecord, handlers: EffectHandlers) -> UndoResult:
    if "undo" in step.facts:
        reason = f"its undo {step.facts['undo']} cannot be found in the current code"
        return replace(plan, status="failed", reason=reason)
    if not has_unknown_outcome(step):
        # The command line looks for these words, to explain how an effect gets an undo.
        return replace(plan, status="irreversible", reason="it has no undo")
    if handlers.settle:
        # The settle function may yet say that there is nothing to undo.
        return replace(plan, by=name_of(handlers.settle))
    return replace(plan, status="unknown", reason=f"it {_why_unknown(step)}, and has no undo")


def _why_unknown(step: StepRecord) -> str:
    return "raised" if step.status in ("error", "asked") else "has no outcome"


def is_due(result: UndoResult) -> bool:
    """Whether `Undoer.undo` still has to deal with this effect."""
    return result.status == "planned" and result.by != WORKSPACE


async def restore_files(
    task: TaskContext, restorer: Restorer, results: list[UndoResult], at: int, io: Concurrency
) -> tuple[list[UndoResult], Restoring]:
    """Restores the workspace in one `undo` step, and updates the results that depend on that."""
    report: Restoring | None = None

    async def restore() -> dict[str, Any]:
        nonlocal report
        report = restorer.restore(task.run.recorder.commit_alone)
        return report.to_json()

    call = _RestoreCall(WORKSPACE, {"before": at}, restore, io)
    of_files = [result for result in results if result.by == WORKSPACE]
    call.undoes = tuple(number for result in of_files for number in result.covers)
    outcome = await run_step(task.run, begin_step(task, call), io)
    if isinstance(outcome.error, Error):
        task.run.control.fail(outcome.error)
    if outcome.error is not None:
        message = f"The workspace's files could not be restored: {outcome.error!r}."
        task.run.control.fail(Error(message, "Fix the cause, and try again."))
    if report is None:
        # The step was replayed, so its function did not run.
        report = restorer.preview()
    fields = {"status": "undone"}
    if report.skipped:
        fields = {"status": "failed", "reason": "some files could not be restored"}
    updated = [replace(each, **fields) if each.by == WORKSPACE else each for each in results]
    return updated, report


class _RestoreCall(UndoCall):
    def facts(self, output: Any) -> Facts:
        return {"before": self.input["before"]}

    def has_failed(self, output: Any) -> bool:
        return bool(output and output["skipped"])
