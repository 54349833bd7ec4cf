"""`checkpoint` and `restore`."""

from __future__ import annotations

from dataclasses import dataclass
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
from runback.core.replay.checkpoint_skip import CheckpointSkip, Since, is_within
from runback.core.stored_names import stored_as
from runback.runtime.pipeline.executor import mark
from runback.runtime.state.call import Call
from runback.runtime.state.task import Scope, current_scope

S = TypeVar("S")


@stored_as("runback.runtime.checkpoints:Saved")
@dataclass(frozen=True)
class Saved:
    name: str
    state: Any


class CheckpointCall(Call):
    """The state is the step's input, so it is stored as what is new in it, and matched."""

    kind = "checkpoint"
    effect = False

    def __init__(self, name: str, state: Any = None, **facts: Any) -> None:
        self.name, self._facts = name, facts
        self.input = {} if state is None else {"state": state}

    def perform(self) -> None:
        pass

    def facts(self, output: Any) -> dict[str, Any]:
        return {**self._facts, "has_state": True} if self.input else self._facts

    def adopt(self, result: Tree, recorded: Tree) -> Any:
        return super().adopt(result, parse(encode_checked(self.input.get("state")).data))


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
    scope = current_scope()
    if scope is None:
        return state
    session, name = scope.session, _stored_name(scope, name)
    if session.encoder.encode(name, {"state": state}).unserializable:
        storable(state, f"The checkpoint {name}")
    restored, session.restored = session.restored, None
    is_echo = restored and restored == (name, encode(state).data, session.mode.diagnostics.matched)
    # A loop that begins with its checkpoint comes straight back to the one it was handed.
    if is_echo and _due_checkpoint(scope) != name:
        return state
    edited = mark(scope, CheckpointCall(name, state, **_place(scope)))
    # In place where that can be done, for an agent that does not use what it is handed back.
    return state if edited is None or overwrite(state, edited) else edited


def _stored_name(scope: Scope, name: str) -> str:
    """Without secrets. The recording may have known of more of them, or of fewer."""
    redactor = scope.session.redactor
    due = _due_checkpoint(scope)
    if due is not None and first_difference(redactor.restore_text(due), name) is None:
        return due
    return redactor.redact_text(name)


def _due_checkpoint(scope: Scope) -> str | None:
    """The name of this task's next recorded step, if that is a checkpoint."""
    if scope.session.turns is None:
        return None
    with scope.session.lock:
        unmet = scope.session.turns.mode.matcher.unclaimed()
        following = next((step for step in unmet if step.task == scope.task), None)
    return following.name if following and following.kind == "checkpoint" else None


def _place(scope: Scope) -> dict[str, Any]:
    step = scope.step.number if scope.step else 0
    with scope.session.lock:
        calls = [since for (at, _), since in scope.session.restores.items() if at == step]
    around = [since for since in calls if is_within(scope.task, since.task)]
    facts = {
        "since": list(max(around, key=lambda since: len(since.task), default=())),
        "in_attempt": max((tracker.start for tracker in scope.trackers), default=0),
    }
    return {name: value for name, value in facts.items() if value}


def restore() -> Saved | None:
    """The checkpoint to go on from, under `--from-checkpoint`. Otherwise None."""
    scope = current_scope()
    if scope is None:
        return None
    session, place = scope.session, (scope.step.number if scope.step else 0, scope.task)
    with session.lock:
        earlier = session.restores.get(place)
        since = Since(scope.task, earlier.ordinal + 1 if earlier else 1, session.mode.met)
        session.restores[place] = since
        jump = session.turns.mode.jump if session.turns else None
        if not jump or (jump.checkpoint.parent, *jump.since[:2]) != (
            scope.recorded_step,
            *since[:2],
        ):
            return None
        session.restores[place] = jump.since
        data = _take(jump, scope)
    start = jump.checkpoint
    data = session.refilled(data, start.number, "state")
    try:
        state = decode(session.path_mapping.to_copy(data) if session.path_mapping else data)
    except Undecodable as problem:
        session.refuse(Gap(start.number, join_path("state", problem.path), problem.reason))
    state = checkpoint(start.name, state)
    session.restored = start.name, encode(state).data, session.mode.diagnostics.matched
    return Saved(session.redactor.restore_text(start.name), state)


def _take(jump: CheckpointSkip, scope: Scope) -> bytes:
    """Passes over the steps, and gives the state."""
    assert scope.session.turns
    mode, start = scope.session.turns.mode, jump.checkpoint
    mode.take_jump()
    scope.session.readings.drop(
        reading
        for reading in mode.recording.readings
        if jump.since.after <= reading.after < start.number and reading.step == start.parent
        if is_within(reading.task, jump.since.task)
    )
    for tracker in scope.trackers:
        tracker.calls.update(dict.fromkeys(step.number for step in jump.skipped))
    return serialise(mode.recording.tree(start.input)["state"])
