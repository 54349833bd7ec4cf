"""One call of a discovered tool, as a step.

A replay returns the recorded result and skips the function, so the step also stores what the
function did to the agent's memory. Where that cannot be stored, the step gets the fact `rerun`. A
replay then runs the function again, contained, and replays the steps inside it.
"""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Collection
from typing import Any

from runback.capture.functions import matching
from runback.capture.functions.matching import ArgumentMatch
from runback.capture.functions.open_call import OpenCall
from runback.capture.functions.search import Candidate
from runback.capture.functions.text_results import shaped_like_results
from runback.capture.guard.network import NATIVE_CLIENTS
from runback.core.codec import (
    ArgumentEncoder,
    Arguments,
    Tree,
    Undecodable,
    decode,
    encode,
    encode_checked,
    parse,
)
from runback.core.compare.difference import first_difference
from runback.core.log import found_tools
from runback.core.log.diagnostics import Gap
from runback.core.log.facts import Facts
from runback.core.log.found_tools import Rerun, reaches_out
from runback.core.outcome import Outcome
from runback.core.replay.modes.resume import ResumeMode
from runback.core.replay.modes.rollback import RollbackMode
from runback.core.values.hashing import digest_of
from runback.core.values.rope import Rope
from runback.runtime.base.concurrency import is_interruption
from runback.runtime.base.context import unrecorded
from runback.runtime.base.fingerprints import source_of
from runback.runtime.base.interception import Invocation
from runback.runtime.base.type_schemas import schemas_of
from runback.runtime.extensions.memory import changes
from runback.runtime.extensions.memory.changes import MemoryChanges, Unrepeatable
from runback.runtime.extensions.memory.objects import (
    has_identity,
)
from runback.runtime.extensions.memory.snapshot import MemorySnapshot
from runback.runtime.extensions.memory.steps import ObjectIdentity
from runback.runtime.pipeline.intents import keep_readings
from runback.runtime.pipeline.optional_arguments import optional_among, without
from runback.runtime.pipeline.recorded_results import outcome_from_json, recorded_outcome
from runback.runtime.pipeline.results import revise_record
from runback.runtime.state.call import Call
from runback.runtime.state.edits import Edits
from runback.runtime.state.step import StepState
from runback.runtime.state.supplied_results import result_from_text
from runback.runtime.state.task import TaskContext

_MEMORY = "memory"
"""The key under which the changes are stored among a step's edits."""


class DiscoveredCall(Call):
    kind = "tool"
    is_unlabelled = can_be_replaced = may_edit_input = True
    step: StepState

    def __init__(
        self,
        task: TaskContext,
        asked: OpenCall,
        candidate: Candidate,
        invocation: Invocation,
        match: ArgumentMatch | None,
        *,
        is_guess: bool,
    ) -> None:
        """Without a `match`, the program gave the tool other values than the model did, and those
        are the step's input."""
        self.asked = asked
        self.candidate = candidate
        self.is_guess = is_guess
        self.name = asked.name
        self.schema = asked.schema
        self.effect = task.run.settings.is_effect(self.name, True)
        self.source = source_of(invocation.function)
        self.outcome: Outcome | None = None
        """What the function returned or raised, if it ran."""
        self.changes: MemoryChanges | None = None
        self.rerun: Rerun | None = None
        self.has_acted = False
        """Whether the function wrote a file, started a process or performed an effect."""
        self.peers: list[DiscoveredCall] = []
        """The other discovered tools that were in progress at the same time."""
        self.is_parallel = False
        """Whether the order of this call and other calls is a matter of timing."""
        self._running_beside: set[DiscoveredCall] = set()
        self._is_running = False
        self._replayed_result: Any = None
        self._identity: ObjectIdentity | None = None
        self.caller = task
        self._run = task.run
        self._invocation = invocation

        bound = matching.bound_arguments(invocation)
        if match:
            self._parameters = match.parameters
            self.input = dict(asked.arguments)
        else:
            self._parameters = frozenset(asked.parameter_names).intersection(bound)
            self.input = {name: bound[name] for name in bound if name in self._parameters}
            self.model_input = asked.arguments
        self.can_be_amended = match is None or match.is_by_name
        self.snapshot = self._take_snapshot()
        self.memory = self._fingerprint()

    def identify(self, step: StepState) -> None:
        """Notes the objects that the tool works on, so that a resume can match the step by them."""
        owners = matching.objects_used(self._invocation, self._parameters)
        self._identity = ObjectIdentity(self._run, step, owners, self.snapshot.names)
        if not self._run.mode.is_live:
            # A replay or a fork runs the tool again instead, if its memory differs.
            step.notes.object_data = None

    def _take_snapshot(self) -> MemorySnapshot:
        context = matching.bound_arguments(self._invocation)
        asked = {name: context.pop(name) for name in sorted(self._parameters)}
        function: Any = self._invocation.function
        with unrecorded():
            return MemorySnapshot(function, context, asked)

    def _fingerprint(self) -> str:
        """Returns a short hash of the data in memory that the tool uses."""
        text = self._run.values.redactor.redact_text(self.snapshot.contents)
        contents = text.encode(errors="backslashreplace")
        if moved := self._run.values.path_mapping:
            contents = moved.to_original(contents)
        return digest_of(contents)[1:7].hex()

    def _refresh_snapshot(self) -> None:
        """Takes the snapshot again if other tasks may have run since the call was made."""
        if self._run.control.in_flight.tasks or self.peers:
            self.snapshot = self._take_snapshot()

    def invoke(self) -> Any:
        if inspect.iscoroutinefunction(self._invocation.function):
            return self._finish_async(self._start())
        try:
            value = self._start()
        except BaseException as error:
            if is_interruption(error):
                raise
            return self._finish(Outcome(error=error))
        if inspect.iscoroutine(value):
            return self._finish_async(value)
        return self._finish(Outcome(value))

    def _start(self) -> Any:
        self._refresh_snapshot()
        self._is_running = True
        for peer in self.peers:
            if peer._is_running:
                self._running_beside.add(peer)
                peer._running_beside.add(self)
        return self._invocation.run()

    async def _finish_async(self, running: Awaitable[Any]) -> Any:
        try:
            value = await running
        except BaseException as error:
            if is_interruption(error):
                raise
            return self._finish(Outcome(error=error))
        return self._finish(Outcome(value))

    def _finish(self, outcome: Outcome) -> Any:
        self.outcome = outcome
        if self.step.is_new:
            self._note_changes(outcome.value)
        if self.step.decision.result is not None:
            return self._override(outcome).unwrap()
        if not self.step.is_new:
            outcome = self._agree_with_recording(outcome)
        return outcome.unwrap()

    def _note_changes(self, result: Any) -> None:
        with unrecorded():
            found = self.changes = MemoryChanges(self.snapshot, result)
        if self._identity and found.changed:
            self._identity.leave_out_changes()
        if found.unrepeatable or any(map(self.shares_memory_with, self._running_beside)):
            self.rerun = Rerun.MEMORY
        elif found.opened:
            self.rerun = Rerun.CLIENT
        elif self.step.recorded and "rerun" in self.step.recorded.facts:
            self.rerun = Rerun(self.step.recorded.facts["rerun"])

    def shares_memory_with(self, other: DiscoveredCall) -> bool:
        """Whether this call changed something that the other one uses."""
        return bool(self.changes and not self.changes.changed.isdisjoint(other.snapshot.labels))

    def _override(self, own: Outcome) -> Outcome:
        """Applies a fork's `result=` to a function that had to run all the same."""
        assert self.step.decision.result is not None and self.step.recorded
        recorded = self.step.recorded
        result = parse(self.step.decision.result)
        if found_tools.is_inferred(recorded):
            self.asked.tell_instead(
                result if type(result) is str else self.step.decision.result.decode()
            )
            return own
        return outcome_from_json(self._run, self.step, result, recorded.output)

    def _agree_with_recording(self, own: Outcome) -> Outcome:
        """Returns the outcome for the agent, when the function ran again only for its memory
        changes.

        The function saw the current files. If they made it give another result, the agent still
        gets the recorded one.
        """
        recorded = self.step.recorded
        run = self._run
        assert recorded and run.replayer
        recording = run.replayer.recording
        if found_tools.is_inferred(recorded):
            if recorded.origin == "override":
                self.asked.tell_instead(recording.tree(recorded.output))
            return own
        is_comparable = not (
            run.recorder.is_writing
            or isinstance(run.mode, RollbackMode)
            or "parallel" in recorded.facts
        )
        if is_comparable and found_tools.has_other_memory(recorded, self.memory):
            # The agent gave the tool other data, so another result is the agent's own doing.
            return own
        ref = recorded.error or recorded.output
        if ref is None or not recording.has(ref):
            return own
        data = encode_checked(own.value if own.error is None else own.error).data
        with run.control.lock:
            current = run.values.to_stored(Rope([data]), (), "error" if own.error else "output")
        if not first_difference(recording.tree(ref), parse(current.data)):
            return own

        has_memory = recorded.edits or recorded.facts.get("rerun") == Rerun.MEMORY
        if recorded.origin != "override" and (has_memory or ref.unserializable):
            self._doubt_memory("had to run again, and gave another result than in the recording")
        return own if ref.unserializable else recorded_outcome(self._run, self.step)

    def check_settled(self) -> None:
        """Reports an interrupted call that was settled as done, if the tool is known to change
        memory.

        Such a call has a result, but its changes to memory were never made.
        """
        recorded = self.step.recorded
        replayer = self._run.replayer
        if not (recorded and replayer) or self.outcome:
            return
        if not self.step.is_settled and "settled" not in recorded.facts:
            return
        others = (step for step in replayer.mode.recording.records if step.name == self.name)
        if any(step.edits or step.facts.get("rerun") == Rerun.MEMORY for step in others):
            self._doubt_memory("changes the agent's memory, and this call was settled without that")

    def _doubt_memory(self, cause: str) -> None:
        mode = self._run.mode
        reason = f"{self.name} {cause}, so the agent's memory may be wrong"
        if isinstance(mode, ResumeMode) and not mode.has_consent:
            reason += " (resume with `yes=True` to accept that)"
            self._run.control.refuse(Gap(self.step.number, None, reason, "memory"))
        self._run.recorder.note_gap(Gap(self.step.number, None, reason, "memory"))

    def from_text(self, text: str | None) -> Any:
        function = self.candidate.reference() or self._invocation.function
        return result_from_text(function, super().from_text(text))

    def invoke_replacement(self, function: Callable[..., Any]) -> Any:
        return function(**self.input)

    def with_arguments(self, arguments: dict[str, Any]) -> Call:
        self.input = self.input | arguments
        self.model_input = None
        self._call_with(arguments)
        return self

    def optional_arguments(self) -> list[str]:
        signature = self._signature()
        return optional_among(signature, self.input) if signature else []

    def without_arguments(self, names: Collection[str]) -> Call:
        signature = self._signature()
        assert signature
        self.input = {name: value for name, value in self.input.items() if name not in names}
        args, kwargs = without(signature, self._invocation.args, self._invocation.kwargs, names)
        # The invocation holds a copy of the function, which may have no defaults.
        defaults = {name: signature.parameters[name].default for name in names}
        kwargs |= {name: defaults[name] for name in names if name in self._invocation.kwargs}
        self._invocation = self._invocation._replace(args=args, kwargs=kwargs)
        self.snapshot = self._take_snapshot()
        return self

    def _signature(self) -> inspect.Signature | None:
        function = self.candidate.reference()
        return inspect.signature(function, follow_wrapped=False) if function else None

    def argument_schemas(self) -> list[dict[str, Any]]:
        # The invocation holds a copy of the function, which has no annotations.
        function = self.candidate.reference()
        return schemas_of(function, self.input) if function else []

    def copy_arguments(self, copy: Callable[[Any], Any]) -> None:
        bound = matching.bound_arguments(self._invocation)
        self.input = {name: copy(value) for name, value in self.input.items()}
        self._call_with({name: copy(bound[name]) for name in self._parameters})

    def _call_with(self, arguments: dict[str, Any]) -> None:
        self._invocation = matching.with_arguments(self._invocation, arguments)
        self.snapshot = self._take_snapshot()

    def facts(self, output: Any) -> Facts:
        facts: Facts = {"function": self.candidate.name}
        if self.is_guess:
            facts["guessed"] = True
        if self.is_parallel:
            facts["parallel"] = True
        if self.rerun:
            facts["rerun"] = self.rerun.value
        if self.was_awaited:
            facts["awaited"] = True
        label = self.snapshot.labels.get(id(output))
        if label and self.outcome and has_identity(type(output)):
            facts["returns_object"] = label
        if self.may_act_unseen:
            facts["native"] = True
        return facts

    @property
    def may_act_unseen(self) -> bool:
        """Whether the tool uses a native client, whose connections Python cannot refuse."""
        used = self.snapshot.clients | self.snapshot.names
        return not used.isdisjoint(NATIVE_CLIENTS)

    def deserialize(self, data: bytes) -> Any:
        self._refresh_snapshot()
        self._replayed_result = decode(data)
        label = self.step.recorded.facts.get("returns_object") if self.step.recorded else None
        return self.snapshot.objects.get(label or "", self._replayed_result)

    def from_override(self, result: Tree, recorded: Tree) -> Any:
        """Builds a fork's replacement result, and repeats the tool's recorded changes to memory."""
        step = self.step.recorded
        replayer = self._run.replayer
        assert step and replayer
        recording = replayer.mode.recording
        if not self.outcome and step.edits and recording.has(step.edits):
            self._refresh_snapshot()
            if recording.has(step.output) and step.output and not step.output.unserializable:
                self._replayed_result = recording.value(step.output)
            if label := self.restore(recording.value(step.edits)):
                raise Undecodable((), f"its change to {label} cannot be repeated")
            self.changes = MemoryChanges(self.snapshot, None)
        if type(result) is str:
            result, recorded = shaped_like_results(recording, step, result) or (result, recorded)
        return super().from_override(result, recorded)

    def follow_edits(self, encoder: ArgumentEncoder, arguments: Arguments) -> Edits:
        return _MemoryEdits(self, encoder, arguments)

    def restore(self, edits: dict[str, Any]) -> str | None:
        """Repeats the recorded changes to memory. Returns the label of a missing object, if any."""
        try:
            changes.apply(edits[_MEMORY], self.snapshot, self._replayed_result)
        except Unrepeatable as problem:
            return str(problem)
        return None

    def leave(self) -> None:
        """Ends the call. If it shared memory with a concurrent tool, both must run again in a
        replay."""
        self._is_running = False
        for peer in self.peers:
            is_shared = self.shares_memory_with(peer) or peer.shares_memory_with(self)
            is_ordered = peer not in self._running_beside and not (self.rerun or peer.rerun)
            if is_shared and not is_ordered and peer.step.is_over:
                self.require_rerun(Rerun.MEMORY)
                peer.require_rerun(Rerun.MEMORY)
        if self.step.is_over and self.step.is_new and found_tools.must_rerun(self.step.record):
            self._prepare_rerun()

    def require_rerun(self, reason: Rerun) -> None:
        """Revises the step's record so that a replay runs the function again."""
        if self.outcome and self.rerun not in (reason, Rerun.MEMORY):
            self.rerun = reason
            self.revise(facts=self.step.record.facts | {"rerun": reason.value})
            self._prepare_rerun()

    def _prepare_rerun(self) -> None:
        """Keeps the clock and random values that the function read, since it will read them
        again."""
        keep_readings(self._run, self.step)
        if self.rerun is Rerun.MEMORY and (reaches_out(self.step.record) or self.may_act_unseen):
            label = self.changes.unrepeatable if self.changes else None
            reason = (
                f"what {self.name} does to {label or 'memory that other tools use'} cannot be "
                "stored, and it cannot run again offline, so a resume will stop here"
            )
            self._run.recorder.note_gap(Gap(self.step.number, None, reason, "memory"))

    def confirm(self) -> None:
        facts = dict(self.step.record.facts)
        facts.pop("guessed", None)
        self.revise(facts=facts)

    def become_inferred(self, told: str) -> None:
        """Turns the step of a wrong guess into an inferred step, whose output is the text
        `told`."""
        with self._run.control.lock:
            output = self._run.values.to_stored(Rope([encode(told).data]), (), "output")
        facts = self.step.record.facts | {"inferred": True, "rerun": Rerun.NOT_THE_TOOL.value}
        for name in ("guessed", "returns_object", "edited_from"):
            facts.pop(name, None)
        self.revise(output, facts=facts, status="ok", output=output.ref, error=None, edits=None)
        self._prepare_rerun()

    def revise(self, *values: Any, **fields: Any) -> None:
        """Writes the step's record again with these fields. The later record replaces the
        earlier."""
        with self._run.control.lock:
            if self.step.is_new and self.step.is_over:
                revise_record(self._run, self.step, *values, **fields)


class _MemoryEdits(Edits):
    """Stores and repeats all changes to memory, of which edits to arguments are one part."""

    def __init__(
        self, call: DiscoveredCall, encoder: ArgumentEncoder, arguments: Arguments
    ) -> None:
        super().__init__(encoder, arguments)
        self._call = call

    def finish(self, result: Any) -> dict[str, Any]:
        found = self._call.changes
        return {_MEMORY: found.entries} if found and found.entries else {}

    def stop_following(self) -> None:
        """Does nothing, because memory is compared only once, when the function ends."""

    def start_following(self) -> None:
        self._has_run = True

    def repeat(self, edited: dict[str, Any], before: str | None) -> str | None:
        return self._call.restore(edited)
