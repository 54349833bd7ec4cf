"""Keeps the agent's memory right when a decorated function or a framework's tool is replayed.

Such a step stores what it changed in its object, globals, closure and framework's context, and a
replay of the step makes those changes again. Unlike a discovered tool, its function never runs a
second time. So if a change cannot be stored or repeated, a resume stops unless the user accepts
the loss.

The step also gets the fact `object`, by which it is matched: hashes of its object's plain data. A
field that the step itself changes is state and not identity, and has None for its hash.
"""

from __future__ import annotations

import inspect
import weakref
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType
from typing import Any, Final

from runback.core.codec import ArgumentEncoder, Arguments, Undecodable, decode, parse, serialise
from runback.core.errors import Stop
from runback.core.log.diagnostics import Gap
from runback.core.log.entries import StepRecord
from runback.core.replay.matcher import OBJECT
from runback.core.replay.modes.replay import ReplayMode
from runback.core.replay.modes.resume import ResumeMode
from runback.runtime.base import call_sites
from runback.runtime.base.context import unrecorded
from runback.runtime.extensions.memory import applied_changes, changes, identity, recipients
from runback.runtime.extensions.memory.applied_changes import PendingChanges
from runback.runtime.extensions.memory.changes import Entry, MemoryChanges
from runback.runtime.extensions.memory.objects import SCALARS
from runback.runtime.extensions.memory.reach import Reach, reach_of
from runback.runtime.extensions.memory.readers import only_reads
from runback.runtime.extensions.memory.snapshot import MemorySnapshot
from runback.runtime.extensions.memory.usage import is_self_contained
from runback.runtime.state.edits import Edits, NoEdits
from runback.runtime.state.extension_points import StepObserver
from runback.runtime.state.run import RunContext
from runback.runtime.state.step import Phase, StepState

_CHANGES = "*memory"
"""The key of the changes among a step's edits. No argument has such a name."""
_UNSTORED: Final = "unstored_memory"
"""The fact that names a change which could not be stored."""
_MAX_OWNERS = 10_000

_owners: OrderedDict[int, tuple[Callable[[], Any], weakref.ref[RunContext]]] = OrderedDict()
"""By `id`: each object that a step was called on, and the run that first used the object."""


class MemoryObserver(StepObserver):
    """Arranges for each step that can reach memory to record, or to repeat, its changes."""

    def __init__(self, run: RunContext) -> None:
        self._run = run
        recorded = run.replayer.recording.records if run.replayer else ()
        is_resume = run.replayer is not None and run.mode.is_live
        self._pending = PendingChanges(recorded, is_resume=is_resume)
        self._is_idle = type(run.mode) is ReplayMode and not any(map(_concerns_memory, recorded))
        """Whether this is a replay that has no edit to repeat and no object to recognise."""

    def on_call(self, step: StepState) -> None:
        call = step.call
        if call.kind == "agent":
            return
        reach = None if self._is_idle else reach_of(call)
        if reach is None:
            return
        reach = _with_users_function(reach)
        if reach.owners or reach.context or reach.counters or reach.state:
            step.notes.follow_memory = _StepMemory(self._run, step, reach, self._pending).follow
        else:
            step.notes.follow_memory = partial(self._follow_function, step, reach)
        if call.effect:
            recipients.identify(self._run, step, reach)

    def _follow_function(
        self, step: StepState, reach: Reach, encoder: ArgumentEncoder, arguments: Arguments
    ) -> Edits | None:
        """Follows no more than a function without an object is able to change."""
        run, call = self._run, step.call
        # A recording may hold edits that today's code would not make.
        is_fresh = run.replayer is None or (step.recorded is None and not step.decision.wait)
        if is_fresh and arguments.is_plain and only_reads(reach.function):
            return NoEdits(encoder, arguments) if call.may_edit_input else None
        if not is_self_contained(reach.function):
            return _StepMemory(run, step, reach, self._pending).follow(encoder, arguments)
        if is_fresh and SCALARS.issuperset(map(type, call.input.values())):
            return None
        return call.follow_edits(encoder, arguments)

    def on_agent_end(self) -> None:
        # These refer to objects that could otherwise not be released.
        self._pending = PendingChanges((), is_resume=False)
        applied_changes.release_unused()
        recipients.note_end(self._run)


class LostMemoryObserver(StepObserver):
    """Stops a resume at a step whose changes to memory are not in the recording."""

    def __init__(self, run: RunContext, mode: ResumeMode) -> None:
        self._run = run
        self._recording = mode.recording

    def before_result(self, step: StepState) -> None:
        if isinstance(step.edits, _StepEdits) and step.is_settled:
            # The result is worth keeping, so the run only stops at its next step.
            with suppress(Stop):
                self._check_settled(step)

    def after_replay(self, step: StepState) -> None:
        recorded = step.recorded
        assert recorded
        if _UNSTORED in recorded.facts and not applied_changes.is_known(recorded):
            cause = f"changed {recorded.facts[_UNSTORED]}, which cannot be stored"
            _stop_resume(self._run, step, cause)
        if "settled" in recorded.facts and isinstance(step.edits, _StepEdits):
            self._check_settled(step)

    def _check_settled(self, step: StepState) -> None:
        """An interrupted call that was settled as done has a result, but no changes to memory."""
        for other in self._recording.records:
            if other.name == step.call.name and _changed_memory_elsewhere(other):
                cause = "changes the agent's memory, and this call was settled without that"
                _stop_resume(self._run, step, cause)
                return


def _concerns_memory(step: StepRecord) -> bool:
    return step.edits is not None or OBJECT in step.facts


def _changed_memory_elsewhere(step: StepRecord) -> bool:
    """Whether the step changed memory, and did so in another process."""
    if applied_changes.is_known(step):
        return False
    if _UNSTORED in step.facts:
        return True
    return step.edits is not None and "edited_from" not in step.facts


def _with_users_function(reach: Reach) -> Reach:
    """Looks through methods, partials and wrappers for the user's function, and its object."""
    function, owners, state = reach.function, reach.owners, reach.state
    while function is not None:
        if type(function) is FunctionType and call_sites.is_users(function.__code__.co_filename):
            return Reach(function, owners, reach.context, reach.counters, state)
        if type(function) is MethodType:
            owners = owners | {"self": function.__self__}
            function = function.__func__
        elif type(function) is partial:
            state = state | {"partial": (function.args, function.keywords)}
            function = function.func
        elif inspect.isroutine(function) or isinstance(function, type):
            function = getattr(function, "__wrapped__", None)
        elif callable(function) and type(type(function).__call__) is FunctionType:
            function = MethodType(type(function).__call__, function)
        else:
            function = None
    # What a library's own tool does to its object is not the agent's memory.
    return Reach(_library_function, {}, reach.context, reach.counters, reach.state)


def _library_function() -> None:
    """Stands for a library's function, whose code is not followed."""


class _StepMemory:
    """The memory that one step can reach."""

    def __init__(
        self, run: RunContext, step: StepState, reach: Reach, pending: PendingChanges
    ) -> None:
        self._run = run
        self._step = step
        self._reach = reach
        self._pending = pending
        self._snapshot: MemorySnapshot | None = None
        self._has_started = False
        self._identity: ObjectIdentity | None = None
        owners = reach.owners | reach.context
        if owners and step.call.kind != "model":
            self._snapshot = self._take_snapshot()
            self._identity = ObjectIdentity(run, step, owners, self._snapshot.names)

    def follow(self, encoder: ArgumentEncoder, arguments: Arguments) -> Edits:
        return _StepEdits(self, encoder, arguments, may_edit_input=self._step.call.may_edit_input)

    def _take_snapshot(self) -> MemorySnapshot:
        reach = self._reach
        with unrecorded():
            return MemorySnapshot(
                reach.function,
                {},
                {},
                bound=reach.owners | reach.state,
                whole=reach.context | reach.counters,
                arguments=self._step.call.input,
                with_contents=False,
            )

    def _current_snapshot(self) -> MemorySnapshot:
        """Takes a new snapshot if other tasks may have run since the call was made."""
        if self._snapshot is None or self._run.control.in_flight.tasks:
            self._snapshot = self._take_snapshot()
        return self._snapshot

    def start(self) -> None:
        """Takes the snapshot, as the step's function is about to run."""
        if not self._has_started and self._step.is_new:
            self._has_started = True
            self._current_snapshot()

    def finish(self, result: Any) -> list[Entry]:
        """Returns the changes that the function made. It may also have kept its `result`."""
        step, snapshot = self._step, self._snapshot
        if not (self._has_started and snapshot):
            return []
        other_code_ran = self._run.control.in_flight.tasks or step.phase is Phase.SUSPENDED
        if other_code_ran and not snapshot.may_write:
            # Whatever changed was changed by another task, or by the reader of a generator.
            return []
        with unrecorded():
            found = MemoryChanges(snapshot, result)
        if found.unstored:
            step.notes.facts[_UNSTORED] = found.unstored
        if self._identity and (found.entries or found.unstored):
            self._identity.leave_out_changes()
        entries = found.without_connection_flags()
        if entries or found.unstored:
            applied_changes.note(step.record, entries, snapshot)
        return entries

    def restore(self, entries: list[Entry], result: Any) -> None:
        """Makes the recorded changes again."""
        step, snapshot = self._step, self._current_snapshot()
        recorded = step.recorded
        assert recorded
        if step.was_abandoned:
            # The entries include what the generator's reader did, and is about to do again.
            self.report_loss("is a generator that changed memory, and was not read to its end")
            return
        pending = [self._pending.pending_part(recorded, entry, snapshot) for entry in entries]
        missing = changes.apply_each([entry for entry in pending if entry], snapshot, result)
        if missing:
            self.report_loss(f"changed {missing}, which is no longer there")
        elif not applied_changes.is_known(recorded):
            applied_changes.note(recorded, entries, snapshot)
        if step.is_new:
            applied_changes.note(step.record, entries, snapshot)

    def report_loss(self, cause: str) -> None:
        """Stops a resume, unless this process still holds the step's changes."""
        if self._step.recorded and not applied_changes.is_known(self._step.recorded):
            _stop_resume(self._run, self._step, cause)


class ObjectIdentity:
    """Gives a step the fact by which the object that it is called on is recognised."""

    def __init__(
        self, run: RunContext, step: StepState, owners: dict[str, Any], names: set[str]
    ) -> None:
        self._run = run
        self._step = step
        self._owners = owners
        self._names = names
        data = identity.plain_data(owners, names)
        self._hashes = identity.hashes_of(data, run)
        if self._hashes:
            step.notes.facts[OBJECT] = self._hashes
        reused = [label for label, owner in owners.items() if _is_from_earlier_run(owner, run)]
        # An earlier run has already changed the counters and flags of a reused object.
        step.notes.object_data = {
            path: digest
            for path, digest in self._hashes.items()
            if path.partition(".")[0] not in reused or identity.is_lasting(path, data[path])
        }

    def leave_out_changes(self) -> None:
        """Replaces the hash of each field that the step has changed with None."""
        current = identity.hashes_of(identity.plain_data(self._owners, self._names), self._run)
        fields = {
            path: digest if self._hashes.get(path) == current.get(path) else None
            for path, digest in (self._hashes | current).items()
        }
        if fields:
            self._step.notes.facts[OBJECT] = self._step.notes.facts.get(OBJECT, {}) | fields


def _is_from_earlier_run(owner: Any, run: RunContext) -> bool:
    """Whether an earlier run or rerun in this process has used the same object."""
    known_owner, first_run = _owners.get(id(owner), (None, None))
    if known_owner and first_run and known_owner() is owner:
        return first_run() is not run
    try:
        _owners[id(owner)] = weakref.ref(owner), weakref.ref(run)
    except TypeError:
        return False
    if len(_owners) > _MAX_OWNERS:
        _owners.popitem(last=False)
    return False


class _StepEdits(Edits):
    """Adds a step's changes to memory to its edits to its arguments."""

    def __init__(
        self,
        memory: _StepMemory,
        encoder: ArgumentEncoder,
        arguments: Arguments,
        *,
        may_edit_input: bool,
    ) -> None:
        """`may_edit_input` says whether the function gets the very objects in the step's input."""
        super().__init__(encoder, arguments)
        self._memory = memory
        self._may_edit_input = may_edit_input

    def start_following(self) -> None:
        self._memory.start()
        super().start_following()

    def _refresh(self) -> set[str]:
        return super()._refresh() if self._may_edit_input else set()

    def finish(self, result: Any) -> dict[str, Any]:
        edited = super().finish(result)
        if entries := self._memory.finish(result):
            edited[_CHANGES] = entries
        return edited

    def decode(self, data: bytes) -> dict[str, Any]:
        tree = parse(data)
        stored = tree.pop(_CHANGES, None)
        if stored is None:
            return super().decode(data)
        edited = super().decode(serialise(tree))
        try:
            edited[_CHANGES] = decode(serialise(stored))
        except Undecodable as problem:
            self._memory.report_loss(f"kept a value that cannot be decoded ({problem.reason})")
        return edited

    def repeat(self, edited: dict[str, Any], before: str | None) -> str | None:
        entries = edited.pop(_CHANGES, None)
        if edited and (name := super().repeat(edited, before)):
            return name
        if entries:
            self._memory.restore(entries, self.replayed_result)
        return None


def _stop_resume(run: RunContext, step: StepState, cause: str) -> None:
    """A replay continues, because any request that the loss changes will show as drift."""
    mode = run.mode
    if not isinstance(mode, ResumeMode):
        return
    reason = f"{step.call.name} {cause}, so the agent's memory may be wrong"
    if not mode.has_consent:
        reason += " (resume with `yes=True` to accept that)"
        run.control.refuse(Gap(step.number, None, reason, "memory"))
    run.recorder.note_gap(Gap(step.number, None, reason, "memory"))
