"""`checkpoint` and `restore`."""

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
    name: str
    state: Any


@dataclass
class _Restores:
    """What a run remembers of its calls of `restore()`."""

    latest: dict[tuple[int, str], RestoreCall] = field(default_factory=dict)
    """For each step and task, its latest call."""
    returned: tuple[str, bytes, int] | None = None
    """The name and state that `restore()` has just returned, and how many steps had matched."""


_restores: RunLocal[_Restores] = RunLocal()


def _restores_of(run: RunContext) -> _Restores:
    return _restores.get(run) or _restores.setdefault(run, _Restores())


class CheckpointCall(Call):
    """The state is the step's input, so it is stored as what is new in it, and matched."""

    kind = "checkpoint"
    effect = False

    def __init__(self, name: str, state: Any = None, facts: Facts | None = None) -> None:
        self.name = name
        self._facts = facts or {}
        self.input = {} if state is None else {"state": state}

    def invoke(self) -> None:
        pass

    def facts(self, output: Any) -> Facts:
        return {**self._facts, "has_state": True} if self.input else self._facts

    def from_override(self, result: Tree, recorded: Tree) -> Any:
        return super().from_override(result, parse(encode_checked(self.input.get("state")).data))


def storable(state: Any, what: str) -> bytes:
    encoded = encode_checked(state)
    if encoded.unserializable:
        path, reason = encoded.unserializable[0].path, encoded.unserializable[0].reason
        raise Error(
            f"{what} cannot save {join_path('state', path)}: {reason}.",
            "Keep it out of the state, or register its type with runback.register().",
        )
    return encoded.data


@overload
def checkpoint(name: str) -> None: ...
@overload
def checkpoint(name: str, state: S) -> S: ...
def checkpoint(name: str, state: Any = None) -> Any:
    """Names this position, and saves the state and the workspace's files. It hands the state back,
    which in a fork may be an edited one."""
    if not (isinstance(name, str) and name.strip() and name.isprintable()):
        raise Error(f"A checkpoint's name is a line of text, not {name!r}.", "The state is second.")
    task = current_task()
    if task is None:
        return state
    run, name = task.run, _stored_name(task, name)
    if run.values.arguments.encode(name, {"state": state}).unserializable:
        storable(state, f"The checkpoint {name}")
    restored, _restores_of(run).returned = _restores_of(run).returned, None
    is_echo = restored and restored == (name, encode(state).data, run.mode.diagnostics.matched)
    # A loop that begins with its checkpoint comes straight back to the one it was handed.
    if is_echo and _due_checkpoint(task) != name:
        return state
    edited = record_marker(task, CheckpointCall(name, state, _place(task)))
    # In place where that can be done, for an agent that does not use what it is handed back.
    return state if edited is None or overwrite(state, edited) else edited


def _stored_name(task: TaskContext, name: str) -> str:
    """Without secrets. The recording may have known of more of them, or of fewer."""
    redactor = task.run.values.redactor
    due = _due_checkpoint(task)
    if due is not None and first_difference(redactor.restore_text(due), name) is None:
        return due
    return redactor.redact_text(name)


def _due_checkpoint(task: TaskContext) -> str | None:
    """The name of this task's next recorded step, if that is a checkpoint."""
    if task.run.replayer is None:
        return None
    with task.run.control.lock:
        unmet = task.run.replayer.mode.matcher.unmatched()
        following = next((step for step in unmet if step.task == task.label), None)
    return following.name if following and following.kind == "checkpoint" else None


def _place(task: TaskContext) -> Facts:
    step = task.step.number if task.step else 0
    with task.run.control.lock:
        calls = [since for (at, _), since in _restores_of(task.run).latest.items() if at == step]
    around = [since for since in calls if is_within(task.label, since.task)]
    facts: Facts = {
        "since": list(max(around, key=lambda since: len(since.task), default=())),
        "in_attempt": max((tracker.start for tracker in task.trackers), default=0),
    }
    return {name: value for name, value in facts.items() if value}


def restore() -> Saved | None:
    """The checkpoint to go on from, under `--from-checkpoint`. Otherwise None."""
    task = current_task()
    if task is None:
        return None
    run, place = task.run, (task.step.number if task.step else 0, task.label)
    with run.control.lock:
        earlier = _restores_of(run).latest.get(place)
        since = RestoreCall(task.label, earlier.ordinal + 1 if earlier else 1, run.mode.met)
        _restores_of(run).latest[place] = since
        jump = run.replayer.mode.pending_skip if run.replayer else None
        if not jump or (jump.checkpoint.parent, *jump.since[:2]) != (
            task.recorded_step,
            *since[:2],
        ):
            return None
        _restores_of(run).latest[place] = jump.since
        data = _take(jump, task)
    start = jump.checkpoint
    data = run.values.restore_secrets(data, start.number, "state")
    try:
        state = decode(run.values.path_mapping.to_copy(data) if run.values.path_mapping else data)
    except Undecodable as problem:
        run.control.refuse(Gap(start.number, join_path("state", problem.path), problem.reason))
    state = checkpoint(start.name, state)
    _restores_of(run).returned = start.name, encode(state).data, run.mode.diagnostics.matched
    return Saved(run.values.redactor.restore_text(start.name), state)


def _take(jump: CheckpointSkip, task: TaskContext) -> bytes:
    """Passes over the steps, and gives the state."""
    assert task.run.replayer
    mode, start = task.run.replayer.mode, jump.checkpoint
    mode.apply_skip()
    task.run.readings.drop(
        reading
        for reading in mode.recording.readings
        if jump.since.after <= reading.after < start.number and reading.step == start.parent
        if is_within(reading.task, jump.since.task)
    )
    for tracker in task.trackers:
        tracker.calls.update(dict.fromkeys(step.number for step in jump.skipped))
    return serialise(mode.recording.tree(start.input)["state"])
