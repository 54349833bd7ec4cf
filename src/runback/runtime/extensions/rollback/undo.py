"""Takes effects back, latest first, each as an `undo` step. Rollbacks and attempts share this."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace as changed
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace

from runback.core.codec import encode_checked
from runback.core.codec.classes import name_of
from runback.core.errors import Error, Unavailable
from runback.core.log import ledger
from runback.core.log.entries import StepRecord
from runback.core.log.facts import Facts
from runback.core.log.leftovers import has_files_left, has_unknown_outcome
from runback.core.log.recording import Recording
from runback.core.log.rollbacks import GROUP, Restoring, UndoResult
from runback.core.settings import WORKSPACE
from runback.core.stored_names import stored_as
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
"""Seconds before each try of an undo."""


class Item(NamedTuple):
    effect: StepRecord
    remedy: EffectHandlers
    plan: UndoResult


class UndoCall(Call):
    kind = "undo"
    effect = True
    functions: tuple[Any, ...] = ()
    """The user's undos, whose changes to memory are stored as those of their effects were."""

    def __init__(
        self, name: str, given: dict[str, Any], perform: Callable[[], Any], io: Concurrency
    ) -> None:
        """`invoke` gives a coroutine in the given manner."""
        self.name, self.input, self._perform, self._io = name, given, perform, io

    def invoke(self) -> Any:
        return self._perform() if self._io.is_async else run_sync(self._perform())

    def invoke_replacement(self, function: Callable[..., Any]) -> Any:
        return function()


@stored_as("runback.runtime.undoing:_Stands")
class IrreversibleEffect(Error):
    """The effect took place, and nothing can take it back."""


class Undoer:
    def __init__(
        self,
        task: TaskContext,
        recording: Recording,
        calls: Mapping[int, Call | None],
        io: Concurrency,
        handed: Mapping[int, tuple[str, ...]] | None = None,
        *,
        is_blind: bool = False,
    ) -> None:
        """`calls` holds the calls that the agent has made in this process, by step. A plan that
        `is_blind` takes the recording's word for which effects have an undo."""
        self._is_blind, self._handed = is_blind, handed or {}
        self._task, self._recording, self._calls, self._io = task, recording, calls, io
        self._confirmed: set[int] = set()
        """The effects in doubt of which a `settle` function has said that they took place."""

    def plan(self, among: Iterable[int], *, has_files: bool) -> list[Item]:
        settings = self._task.run.settings

        def item(debt: ledger.EffectToUndo) -> Item:
            remedy, plan = self._means(debt.effect, has_files)
            arguments = self._recording.tree_or_none(debt.effect.input)
            return Item(debt.effect, remedy, replace(plan, covers=debt.covers, input=arguments))

        def has_undo(step: StepRecord) -> bool:
            return self._means(step, has_files)[0].undo is not None

        debts = ledger.effects_to_undo(self._recording.timeline.steps, among, has_undo)
        return [
            item(debt) for debt in debts if settings.is_effect(ledger.program_of(debt.effect), True)
        ]

    def _means(self, step: StepRecord, has_files: bool) -> tuple[EffectHandlers, UndoResult]:
        run, call = self._task.run, self._calls.get(step.number)
        plan = UndoResult(step.number, step.name, "planned")
        named = run.settings.tool(step.name).undo or step.facts.get("undo")
        if self._is_blind and named not in (None, WORKSPACE):
            return EffectHandlers(None, lambda _: None, None), replace(plan, by=named)
        try:
            remedy = compensation.find(run, step, call)
        except Error as error:
            reason = f"its undo is out of reach: {error.message}"
            return EffectHandlers(None, None, None), replace(plan, status="failed", reason=reason)
        if step.number in run.control.in_flight.effects:
            return remedy, replace(plan, status="unknown", reason="it is still running")
        what = "raised" if step.status == "error" else "has no outcome"
        if remedy.undo:
            plan = replace(plan, by=name_of(remedy.undo))
            # To undo what never took place is an effect of its own, such as a refund.
            if has_unknown_outcome(step) and not (remedy.settle or step.facts.get("idempotent")):
                reason = f"it {what}, so a person has to say whether it took place"
                return remedy, replace(plan, status="unknown", reason=reason)
            return remedy, plan
        if step.number in self._handed:
            return remedy, replace(plan, by=GROUP)
        if compensation.is_undone_by_files(run, step, remedy.call):
            reason = "it changed files, and the run has no workspace"
            lost = replace(plan, status="irreversible", reason=reason)
            return remedy, replace(plan, by=WORKSPACE) if has_files else lost
        if "undo" in step.facts:
            reason = f"its undo {step.facts['undo']} is out of reach of today's code"
            return remedy, replace(plan, status="failed", reason=reason)
        if not has_unknown_outcome(step):
            return remedy, replace(plan, status="irreversible", reason="it has no undo")
        unknown = replace(plan, status="unknown", reason=f"it {what}, and has no undo")
        return remedy, replace(plan, by=name_of(remedy.settle)) if remedy.settle else unknown

    async def undo(self, items: list[Item], *, may_stop: bool = False) -> list[UndoResult]:
        """Those that restoring the files undoes stay `planned`. So do all from the first that needs
        the event loop which this is blocking, if it `may_stop` for another pass."""
        fates = [item.plan for item in items]
        for index, item in enumerate(items):
            is_async = inspect.iscoroutinefunction(item.remedy.undo)
            if may_stop and index and is_async and self._io.blocks_loop:
                break
            if is_due(item.plan):
                fates[index] = await self._undo(item)
        return fates

    async def _undo(self, item: Item) -> UndoResult:
        step = item.effect
        call = UndoCall(step.name, {"step": step.number}, lambda: self._ask(item), self._io)
        call.undoes, call.functions = item.plan.covers, (item.remedy.undo,)
        call.key = digest_of(f"undo {step.facts['key']}".encode())[1:17].hex()
        if not self._recording.has_performed(step):
            # A fork that was only told of an effect must not undo the real one.
            call.simulate = lambda: None
        for pause in _PAUSES:
            await self._io.waiter().wait(pause)
            error = (await run_step(self._task.run, begin_step(self._task, call), self._io)).error
            if error is None:
                return replace(item.plan, status="undone")
            if isinstance(error, IrreversibleEffect):
                return replace(item.plan, status="irreversible", reason=error.message)
        is_unknown = has_unknown_outcome(step) and step.number not in self._confirmed
        status = "unknown" if is_unknown else "failed"
        if isinstance(error, Unavailable):
            return replace(item.plan, status=status, reason="its values were not captured")
        return replace(item.plan, status=status, reason=f"its undo raised {error!r}")

    async def _ask(self, item: Item) -> Any:
        step, (_, undo, settle) = item.effect, item.remedy
        if item.plan.by == GROUP:
            return self._require_taken_back(self._handed[step.number])
        call = compensation.effect_call(
            self._recording, step, item.remedy, self._task.run.values.redactor
        )
        if settle and has_unknown_outcome(step):
            result = await self._io.call_user_function(lambda: settle(call))
            if result is NOT_DONE:
                return "it had not taken place"
            self._confirmed.add(step.number)
            call = changed(call, result=result)
        if undo is None:
            raise IrreversibleEffect("it did take place, and has no undo")
        answer = await self._io.call_user_function(lambda: undo(call))
        # Nothing reads it, so one that cannot be stored is no gap.
        return None if encode_checked(answer).unserializable else answer

    def _require_taken_back(self, runs: tuple[str, ...]) -> None:
        for run in runs:
            with unrecorded():
                other = load(self._task.run.recorder.store, run)
            has_leftovers = ledger.outstanding(other.timeline) or has_files_left(other)
            if other.pruning or other.timeline.is_rolling_back or has_leftovers:
                raise IrreversibleEffect(f"run {run}, which it started, was not wholly taken back")


def is_due(fate: UndoResult) -> bool:
    return fate.status == "planned" and fate.by != WORKSPACE


async def restore_files(
    task: TaskContext, files: Restorer, fates: list[UndoResult], at: int, io: Concurrency
) -> tuple[list[UndoResult], Restoring]:
    results = []

    async def restore() -> dict[str, Any]:
        results.append(files.restore(task.run.recorder.commit_alone))
        return results[0].to_json()

    call = _FilesCall(WORKSPACE, {"before": at}, restore, io)
    call.undoes = tuple(number for fate in fates if fate.by == WORKSPACE for number in fate.covers)
    if error := (await run_step(task.run, begin_step(task, call), io)).error:
        other = Error(f"The files could not be restored: {error!r}.", "Run it again.")
        task.run.control.fail(error if isinstance(error, Error) else other)
    restored = results[0] if results else files.preview()
    fields = {"status": "failed", "reason": "some files could not be put back"}
    fields = fields if restored.skipped else {"status": "undone"}
    return [replace(f, **fields) if f.by == WORKSPACE else f for f in fates], restored


class _FilesCall(UndoCall):
    def facts(self, output: Any) -> Facts:
        return {"before": self.input["before"]}

    def has_failed(self, output: Any) -> bool:
        return bool(output and output["skipped"])
