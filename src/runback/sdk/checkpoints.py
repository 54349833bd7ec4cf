"""`checkpoint`, which saves an agent's state, and `restore`, which starts from such a state.

A rerun from a checkpoint skips the steps between a call of `restore()` and the checkpoint. So each
checkpoint records which call of `restore()` came before it, and only that call returns it.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, TypeVar, overload

from runback.core.codec import (
    Tree,
    Undecodable,
    decode,
    encode,
    encode_checked,
    join_path,
    overwrite,
    parse,
    serialise,
)
from runback.core.compare.difference import first_difference
from runback.core.errors import Error
from runback.core.log.diagnostics import Gap
from runback.core.log.facts import Facts
from runback.core.log.timeline import is_within
from runback.core.replay.checkpoint_skip import CheckpointSkip, RestoreCall
from runback.core.stored_names import stored_as
from runback.runtime.pipeline.executor import record_marker
from runback.runtime.state.call import Call
from runback.runtime.state.run import RunContext, RunLocal
from runback.runtime.state.task import TaskContext, current_task

S = TypeVar("S")


@stored_as("runback.runtime.checkpoints:Saved")
@dataclass(frozen=True)
class Saved:
    """A checkpoint, as `restore()` returns it.

    Attributes:
        name: The name that was given to `checkpoint()`.
        state: The state that was saved, with any edits that a fork makes.
    """

    name: str
    state: Any


@dataclass
class _Restores:
    """What a run remembers of its calls of `restore()`."""

    latest: dict[tuple[int, str], RestoreCall] = field(default_factory=dict)
    """The latest call for each enclosing step and task."""
    returned: tuple[str, bytes, int] | None = None
    """The name and state that `restore()` has just returned, and how many steps had matched."""


_restores: RunLocal[_Restores] = RunLocal()


def _restores_of(run: RunContext) -> _Restores:
    return _restores.get(run) or _restores.setdefault(run, _Restores())


class CheckpointCall(Call):
    """The step that a checkpoint records.

    The state is the step's input, so it is stored as a delta, and a replay compares it.

    Args:
        name: The checkpoint's name.
        state: The state to save, or None.
        facts: What else to record about the checkpoint.
    """

    kind = "checkpoint"
    effect = False

    def __init__(self, name: str, state: Any = None, facts: Facts | None = None) -> None:
        self.name = name
        self._facts = facts or {}
        self.input = {} if state is None else {"state": state}

    def invoke(self) -> None:
        """Does nothing, because recording the step is all that a checkpoint is for."""

    def facts(self, output: Any) -> Facts:
        """Describes the checkpoint for its step record.

        Args:
            output: Is not used.

        Returns:
            The given facts, and whether there is a state.
        """
        return {**self._facts, "has_state": True} if self.input else self._facts

    def from_override(self, result: Tree, recorded: Tree) -> Any:
        """Applies a fork's edit to the current state.

        Args:
            result: The edited state, as the user gave it.
            recorded: Is not used, because a checkpoint has no recorded result.

        Returns:
            The edited state, with the types of the current state.
        """
        return super().from_override(result, parse(encode_checked(self.input.get("state")).data))


def encode_state(state: Any, subject: str) -> bytes:
    """Encodes a state, all of which has to be storable.

    Args:
        state: The state.
        subject: Names what is saving the state, at the start of an error message.

    Returns:
        The encoded state.

    Raises:
        Error: If a part of the state cannot be stored.
    """
    encoded = encode_checked(state)
    if encoded.unserializable:
        first = encoded.unserializable[0]
        raise Error(
            f"{subject} cannot save {join_path('state', first.path)}: {first.reason}.",
            "Keep it out of the state, or register its type with runback.register().",
        )
    return encoded.data


@overload
def checkpoint(name: str) -> None: ...
@overload
def checkpoint(name: str, state: S) -> S: ...
def checkpoint(name: str, state: Any = None) -> Any:
    """Names this point of the run, and saves the state and the workspace's files.

    Outside a run it only returns the state.

    Args:
        name: A name by which to fork or roll back to this point.
        state: What the agent needs in order to continue from here.

    Returns:
        The state. A fork may have edited it, which is done in place where that is possible.

    Raises:
        Error: If the name is not a line of text, or a part of the state cannot be stored.
    """
    if not (isinstance(name, str) and name.strip() and name.isprintable()):
        raise Error(
            f"A checkpoint's name is a line of text, not {name!r}.",
            "Give the name first and the state second.",
        )
    task = current_task()
    if task is None:
        return state
    name = _stored_name(task, name)
    if task.run.values.arguments.encode(name, {"state": state}).unserializable:
        encode_state(state, f"The checkpoint {name}")
    # A loop that begins with its checkpoint comes straight back to the one that it restored.
    if _was_just_restored(task.run, name, state) and _next_recorded_checkpoint(task) != name:
        return state
    edited = record_marker(task, CheckpointCall(name, state, _checkpoint_facts(task)))
    # The edit is made in place if possible, since the agent may ignore the returned value.
    if edited is None or overwrite(state, edited):
        return state
    return edited


def _was_just_restored(run: RunContext, name: str, state: Any) -> bool:
    restores = _restores_of(run)
    returned = restores.returned
    if returned is None:
        return False
    restores.returned = None
    return returned == (name, encode(state).data, run.mode.diagnostics.matched)


def _stored_name(task: TaskContext, name: str) -> str:
    """Returns the name without secrets, of which the recording may have known more or fewer."""
    redactor = task.run.values.redactor
    recorded = _next_recorded_checkpoint(task)
    if recorded is not None and first_difference(redactor.restore_text(recorded), name) is None:
        return recorded
    return redactor.redact_text(name)


def _next_recorded_checkpoint(task: TaskContext) -> str | None:
    """Returns the name of this task's next recorded step, if that step is a checkpoint."""
    if task.run.replayer is None:
        return None
    with task.run.control.lock:
        unmatched = task.run.replayer.mode.matcher.unmatched()
        following = next((step for step in unmatched if step.task == task.label), None)
    return following.name if following and following.kind == "checkpoint" else None


def _checkpoint_facts(task: TaskContext) -> Facts:
    """Says which call of `restore()` the checkpoint follows, and which attempt it is in."""
    enclosing_step = task.step.number if task.step else 0
    with task.run.control.lock:
        calls = [
            since
            for (step, _), since in _restores_of(task.run).latest.items()
            if step == enclosing_step and is_within(task.label, since.task)
        ]
    facts: Facts = {}
    if calls:
        facts["since"] = list(max(calls, key=lambda since: len(since.task)))
    attempt_start = max((tracker.start for tracker in task.trackers), default=0)
    if attempt_start:
        facts["in_attempt"] = attempt_start
    return facts


def restore() -> Saved | None:
    """Gives the agent a checkpoint to continue from. Call it before the work that can be skipped.

    Returns:
        The checkpoint, in a fork or a resume with `from_checkpoint=True`. Otherwise None, and the
        agent starts from the beginning.
    """
    task = current_task()
    if task is None:
        return None
    run = task.run
    place = (task.step.number if task.step else 0, task.label)
    with run.control.lock:
        restores = _restores_of(run)
        earlier = restores.latest.get(place)
        since = RestoreCall(task.label, earlier.ordinal + 1 if earlier else 1, run.mode.met)
        restores.latest[place] = since
        skip = run.replayer.mode.pending_skip if run.replayer else None
        if skip is None or not _starts_at(skip, task, since):
            return None
        restores.latest[place] = skip.since
        data = _skip_to_checkpoint(skip, task)
    start = skip.checkpoint
    data = run.values.restore_secrets(data, start.number, "state")
    if run.values.path_mapping:
        data = run.values.path_mapping.to_copy(data)
    try:
        state = decode(data)
    except Undecodable as problem:
        run.control.refuse(Gap(start.number, join_path("state", problem.path), problem.reason))
    state = checkpoint(start.name, state)
    restores.returned = start.name, encode(state).data, run.mode.diagnostics.matched
    return Saved(run.values.redactor.restore_text(start.name), state)


def _starts_at(skip: CheckpointSkip, task: TaskContext, call: RestoreCall) -> bool:
    """Whether this call of `restore()` is the one that the checkpoint followed."""
    return (
        skip.checkpoint.parent == task.recorded_step
        and skip.since.task == call.task
        and skip.since.ordinal == call.ordinal
    )


def _skip_to_checkpoint(skip: CheckpointSkip, task: TaskContext) -> bytes:
    """Skips the recorded steps before the checkpoint, and returns its encoded state."""
    assert task.run.replayer
    mode = task.run.replayer.mode
    start = skip.checkpoint
    mode.apply_skip()
    task.run.readings.drop(
        reading
        for reading in mode.recording.readings
        if skip.since.after <= reading.after < start.number and reading.step == start.parent
        if is_within(reading.task, skip.since.task)
    )
    for tracker in task.trackers:
        tracker.calls.update(dict.fromkeys(step.number for step in skip.skipped))
    return serialise(mode.recording.tree(start.input)["state"])
