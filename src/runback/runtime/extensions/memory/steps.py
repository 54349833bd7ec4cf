"""Keeps the agent's memory whole when a decorated function or a framework's tool is served.

Such a step stores what it changed in its object, globals, closure and framework's context, and
serving it makes those changes again. Unlike a found tool it never runs a second time. So if a
change cannot be stored or made again, a resume stops unless the user accepts that.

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
from runback.core.replay.modes.resume import ResumeMode
from runback.runtime.base import call_sites
from runback.runtime.base.context import unrecorded
from runback.runtime.extensions.memory import changes, identity, recipients, survivors
from runback.runtime.extensions.memory.changes import Changes, Entry
from runback.runtime.extensions.memory.reach import Reach, reach_of
from runback.runtime.extensions.memory.snapshot import Snapshot
from runback.runtime.extensions.memory.usage import is_self_contained
from runback.runtime.state.edits import Edits
from runback.runtime.state.extension_points import StepObserver
from runback.runtime.state.run import RunContext
from runback.runtime.state.step import Phase, StepState

_CHANGES = "*memory"
"""The key of the changes among a step's edits. No argument has such a name."""
_UNSTORED: Final = "unstored_memory"
"""The fact that names a change which could not be stored."""
_MAX_OWNERS = 10_000

_owners: OrderedDict[int, tuple[Callable[[], Any], weakref.ref[RunContext]]] = OrderedDict()
"""By `id`: each object that a step was called on, and the session that first used it."""


class MemoryObserver(StepObserver):
    def __init__(self, run: RunContext) -> None:
        self._run = run
        recorded = run.replayer.recording.records if run.replayer else ()
        is_resume = run.replayer is not None and run.mode.is_live
        self._left_overs = survivors.LeftOvers(recorded, is_resume=is_resume)

    def on_call(self, step: StepState) -> None:
        if step.call.kind == "agent" or (reach := reach_of(step.call)) is None:
            return
        reach = _unwrapped(reach)
        has_objects = reach.owners or reach.context or reach.counters or reach.state
        if has_objects or not is_self_contained(reach.function):
            memory = StepMemory(self._run, step, reach, self._left_overs)
            step.notes.follow_memory = memory.follow
        if step.call.effect:
            recipients.identify(self._run, step, reach)

    def before_result(self, step: StepState) -> None:
        if isinstance(step.edits, _StepEdits) and step.is_settled:
            # The result is worth keeping, so the run only stops at its next step.
            with suppress(Stop):
                _check_settled(self._run, step)

    def after_replay(self, step: StepState) -> None:
        recorded = step.decision.recorded
        assert recorded
        if _UNSTORED in recorded.facts and not survivors.is_known(recorded):
            cause = f"changed {recorded.facts[_UNSTORED]}, which cannot be stored"
            _stop_resume(self._run, step, cause)
        if "settled" in recorded.facts and isinstance(step.edits, _StepEdits):
            _check_settled(self._run, step)

    def on_agent_end(self) -> None:
        self._left_overs = survivors.LeftOvers((), is_resume=False)
        survivors.release_unused()
        recipients.note_end(self._run)


def _unwrapped(reach: Reach) -> Reach:
    """Finds the user's function, and the object that is bound to it."""
    function, owners, state = reach.function, dict(reach.owners), dict(reach.state)
    while function is not None and not _is_users_function(function):
        if type(function) is MethodType:
            owners["self"], function = function.__self__, function.__func__
        elif type(function) is partial:
            state["partial"], function = (function.args, function.keywords), function.func
        elif inspect.isroutine(function) or isinstance(function, type):
            function = getattr(function, "__wrapped__", None)
        elif callable(function) and type(type(function).__call__) is FunctionType:
            function = MethodType(type(function).__call__, function)
        else:
            function = None
    # What a library's own tool does to its object is the library's business.
    if function is None:
        return reach._replace(function=_nothing, owners={}, state=reach.state)
    return reach._replace(function=function, owners=owners, state=state)


def _is_users_function(function: object) -> bool:
    return type(function) is FunctionType and call_sites.is_users(function.__code__.co_filename)


def _nothing() -> None:
    """Stands for a library's function, whose code is not followed."""


class StepMemory:
    def __init__(
        self, run: RunContext, step: StepState, reach: Reach, left_overs: survivors.LeftOvers
    ) -> None:
        self._run, self._left_overs = run, left_overs
        self._step, self._reach = step, reach
        self._snapshot: Snapshot | None = None
        self._has_started = False
        self._identity: ObjectIdentity | None = None
        if step.call.kind != "model" and (owners := reach.owners | reach.context):
            self._snapshot = self._take_snapshot()
            self._identity = ObjectIdentity(run, step, owners, self._snapshot.names)

    def follow(self, encoder: ArgumentEncoder, arguments: Arguments) -> Edits:
        return _StepEdits(self, encoder, arguments, self._step.call.may_edit_input)

    def _take_snapshot(self) -> Snapshot:
        reach = self._reach
        with unrecorded():
            return Snapshot(
                reach.function,
                {},
                {},
                bound=reach.owners | reach.state,
                whole=reach.context | reach.counters,
                arguments=self._step.call.input,
            )

    def _current_snapshot(self) -> Snapshot:
        """Other tasks may have run since the call was made."""
        if self._snapshot is None or self._run.control.in_flight.tasks:
            self._snapshot = self._take_snapshot()
        return self._snapshot

    def start(self) -> None:
        """The body is about to run."""
        if not self._has_started and self._step.is_new:
            self._has_started = True
            self._current_snapshot()

    def finish(self, result: Any) -> list[Entry]:
        """The changes that the body made. It may also have kept its `result`."""
        step, snapshot = self._step, self._snapshot
        if not (self._has_started and snapshot):
            return []
        if (
            self._run.control.in_flight.tasks or step.phase is Phase.SUSPENDED
        ) and not snapshot.may_write:
            # Whatever changed meanwhile was another task's doing, or that of a generator's reader.
            return []
        with unrecorded():
            found = Changes(snapshot, result)
        if found.unstored:
            step.notes.facts[_UNSTORED] = found.unstored
        if self._identity and (found.entries or found.unstored):
            self._identity.leave_out_changes()
        entries = found.without_connection_flags()
        if entries or found.unstored:
            survivors.note(step.record, entries, snapshot)
        return entries

    def restore(self, entries: list[Entry], result: Any) -> None:
        step, snapshot = self._step, self._current_snapshot()
        recorded = step.recorded
        assert recorded
        if step.was_abandoned:
            # These include what the generator's reader did, which it is about to do again.
            self.doubt("is a generator that changed memory, and was not read to its end")
            return
        due = [self._left_overs.still_due(recorded, entry, snapshot) for entry in entries]
        missing = changes.apply_each([entry for entry in due if entry], snapshot, result)
        if missing:
            self.doubt(f"changed {missing}, which is no longer there")
        if not survivors.is_known(recorded) and not missing:
            survivors.note(recorded, entries, snapshot)
        if step.is_new:
            survivors.note(step.record, entries, snapshot)

    def doubt(self, cause: str) -> None:
        if self._step.recorded and not survivors.is_known(self._step.recorded):
            _stop_resume(self._run, self._step, cause)


class ObjectIdentity:
    """Gives a step the fact by which the object that it is called on is recognised."""

    def __init__(
        self, run: RunContext, step: StepState, owners: dict[str, Any], names: set[str]
    ) -> None:
        self._run = run
        self._step, self._owners, self._names = step, owners, names
        data = identity.plain_data(owners, names)
        self._hashes = self._hashes_of(data)
        if self._hashes:
            step.notes.facts[OBJECT] = self._hashes
        older = [label for label, owner in owners.items() if _has_survived(owner, run)]
        # The counters and flags of an object that has been through the run before have moved on.
        step.notes.object_data = {
            path: digest
            for path, digest in self._hashes.items()
            if path.partition(".")[0] not in older or identity.is_lasting(path, data[path])
        }

    def _hashes_of(self, data: dict[str, Any]) -> dict[str, str]:
        return identity.hashes_of(data, self._run)

    def leave_out_changes(self) -> None:
        now = self._hashes_of(identity.plain_data(self._owners, self._names))
        kept = {path for path, digest in self._hashes.items() if now.get(path) == digest}
        if paths := self._hashes | now:
            fields = {path: now[path] if path in kept else None for path in paths}
            self._step.notes.facts[OBJECT] = self._step.notes.facts.get(OBJECT, {}) | fields


def _has_survived(owner: Any, run: RunContext) -> bool:
    """Whether an earlier run or rerun in this process has used the same object."""
    held, first = _owners.get(id(owner), (None, None))
    if held and first and held() is owner:
        return first() is not run
    try:
        held = weakref.ref(owner)
    except TypeError:
        return False
    _owners[id(owner)] = held, weakref.ref(run)
    if len(_owners) > _MAX_OWNERS:
        _owners.popitem(last=False)
    return False


class _StepEdits(Edits):
    """Adds the changes to memory to a step's edits to its arguments."""

    def __init__(
        self,
        memory: StepMemory,
        encoder: ArgumentEncoder,
        arguments: Arguments,
        has_arguments: bool,
    ) -> None:
        """`has_arguments` says whether the body is handed the very objects in the step's input."""
        super().__init__(encoder, arguments)
        self._memory, self._has_arguments = memory, has_arguments

    def start_following(self) -> None:
        self._memory.start()
        super().start_following()

    def _changed(self) -> set[str]:
        return super()._changed() if self._has_arguments else set()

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
            self._memory.doubt(f"kept a value that cannot be decoded ({problem.reason})")
        return edited

    def repeat(self, edited: dict[str, Any], before: str | None) -> str | None:
        entries = edited.pop(_CHANGES, None)
        if edited and (name := super().repeat(edited, before)):
            return name
        if entries:
            self._memory.restore(entries, self.replayed_result)
        return None


def _check_settled(run: RunContext, step: StepState) -> None:
    """An interrupted call that was settled as done has a result, but no changes to memory."""
    if run.replayer is None:
        return
    for other in run.replayer.recording.records:
        if other.name == step.call.name and _changes_memory(other):
            _stop_resume(
                run, step, "changes the agent's memory, and this call was settled without that"
            )
            return


def _changes_memory(step: StepRecord) -> bool:
    has_changes = _UNSTORED in step.facts or (step.edits and "edited_from" not in step.facts)
    return bool(has_changes) and not survivors.is_known(step)


def _stop_resume(run: RunContext, step: StepState, cause: str) -> None:
    """A replay goes on, since any request that the loss changes will show as drift."""
    mode = run.mode
    if not isinstance(mode, ResumeMode):
        return
    reason = f"{step.call.name} {cause}, so the agent's memory may be wrong"
    if not mode.has_consent:
        reason += " (resume with --yes to accept that)"
        run.control.refuse(Gap(step.number, None, reason, "memory"))
    run.recorder.note_gap(Gap(step.number, None, reason, "memory"))
