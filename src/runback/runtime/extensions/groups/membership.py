"""A run's part in its group: joining it, giving and taking tokens, and standing by."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Sequence
from typing import TypeVar

from runback.core.errors import Error, Undone
from runback.core.log.groups import WHOLE, Link, Token, lost_start
from runback.core.replay.decision import WaitFor
from runback.runtime.base.context import unrecorded
from runback.runtime.extensions.groups import propagation
from runback.runtime.extensions.groups.gate import GroupRollbackGate
from runback.runtime.state.run import RunContext
from runback.runtime.state.task import TaskContext, current_task, inside
from runback.store import Store, groups
from runback.store.database import Conflict, Statement
from runback.store.groups import GroupRow
from runback.store.leases import is_held, taken_over
from runback.store.reader import load

T = TypeVar("T")

_TRIES = 5


def join(
    store: Store, run: str, name: str | None, create: Callable[[Sequence[Statement]], T]
) -> tuple[T, bool]:
    """Has a new run created in one transaction with its links, and says whether it is a member. A
    run that another asked for is in that one's group, whatever `name` says."""
    if caller := _caller(store):
        return _link(store, run, caller.token, _exchange(run, caller), create), True
    return create(groups.join_statements(run, name) if name else ()), bool(name)


def rejoin(store: Store, run: str) -> bool:
    """For a run that is to be resumed. Says whether it is a member."""
    if caller := _caller(store):
        _link(store, run, caller.token, _exchange(run, caller), store.database.write)
    if (group := groups.group_of(store, run)) is None:
        return False
    if group.decision:
        raise rollback_in_progress(group, run)
    if start := lost_start(run, groups.links_of(store, run)):
        raise Undone(
            f"Run {run} was started by {start.source}, which was rolled back.",
            f"Go on with that run instead: runback resume {shlex.quote(start.giver)}",
        )
    return True


def link_to_finished_run(store: Store, run: str) -> bool:
    """For a finished run whose result is asked for. Says whether a member is asking."""
    if not ((caller := _caller(store)) and caller.is_waiting):
        return False
    _link(store, run, caller.token, _exchange(run, caller)[1:], store.database.write)
    # A rollback that began while the run was in no group does not look at links.
    if (row := store.run(run)) and is_held(row):
        raise Error(f"Run {run} is in use, and its result may not stand.", "Ask for it again.")
    return True


def _caller(store: Store) -> propagation.Caller | None:
    """A header that names no member here is somebody else's, and is no reason to fail."""
    caller = propagation.caller()
    return caller if caller and groups.producer_group(store, caller.token) else None


def _exchange(run: str, caller: propagation.Caller) -> list[Link]:
    other, step = caller.token[:2]
    return [Link(other, step, run, WHOLE), *[Link(run, WHOLE, other, step)] * caller.is_waiting]


def _link(
    store: Store,
    run: str,
    token: Token,
    links: Sequence[Link],
    write: Callable[[Sequence[Statement]], T],
) -> T:
    for _ in range(_TRIES):
        own, theirs = groups.group_of(store, run), groups.producer_group(store, token)
        if theirs is None:
            raise Error(
                f"The token names run {token.run}, which is in no group in {store.place}.",
                "Record the runs that work together in one store.",
            )
        try:
            return write(
                groups.link_statements(run, own and own.name, token.run, theirs.name, links)
            )
        except Conflict:
            if groups.is_undone(store, token.run, token.step):
                raise _undone(token) from None
            for group in (own, theirs) if own and own.name != theirs.name else ():
                if group.decision:
                    raise rollback_in_progress(group, group.decision.target) from None
    raise taken_over(run)


def _undone(token: Token) -> Undone:
    return Undone(
        f"This comes from step {token.step} of run {token.run}, in its epoch {token.epoch}, "
        "which was rolled back.",
        "Drop the message. If that run is resumed, it sends another.",
    )


def rollback_in_progress(group: GroupRow, run: str) -> Error:
    return Error(
        f"A rollback of the group {group.name} is under way.",
        f"Wait for it, or if it was cut short, finish it with: runback rollback {shlex.quote(run)}",
    )


def make_member(run: RunContext) -> None:
    """From now on, the run waits while its group is being rolled back."""
    if not is_member(run):
        run.extensions.add_gate(GroupRollbackGate(run))


def is_member(run: RunContext) -> bool:
    """Whether the run is in a group. A replay or a fork never is."""
    return WaitFor.GROUP_ROLLBACK in run.extensions.gates


def token_at(task: TaskContext | None) -> str | None:
    """The token of the running step, if its run is a member. What an undo does is never undone."""
    if not (task and is_member(task.run) and (step := task.step)):
        return None
    if any(around.call.kind == "undo" for around in step.lineage()):
        return None
    run = task.run
    # A quick read is not on disk yet, and until it is, its number may go to another step.
    with run.control.lock:
        run.recorder.commit()
    epoch = run.mode.epoch(step.number)
    return str(Token.of(run.id, run.opening.started, step.number, epoch))


def give() -> str | None:
    if (task := current_task()) is None:
        return None
    around = task.step.lineage() if task.step else ()
    if (effect := next((step for step in around if step.is_effect), None)) is None:
        raise Error(
            "A token stands for the effect that sends a message, and this is inside no effect.",
            "Call give() in the function that sends it, marked with @runback.effect.",
        )
    return token_at(inside(task.run, effect))


def take(text: str | None) -> None:
    if (task := current_task()) is None or text is None:
        return
    run, step = task.run, task.step
    if (token := Token.parse(text)) is None:
        raise Error(f"{text!r:.60} is not a token.", "Pass what current().give() returned.")
    if step is None and (run.mode.diagnostics.matched if run.replayer else run.mode.latest):
        raise Error(
            "A token is taken by the step that receives it, and this is inside no step.",
            "Call take() in the function that receives the message, marked with @runback.step, "
            "or before the run's first step.",
        )
    if not run.mode.is_live:
        if run.replayer and str(token) in run.replayer.recording.noted("refused"):
            raise _undone(token)
        return
    with run.control.lock:
        run.recorder.commit()
    link = Link(token.run, token.step, run.id, step.number if step else WHOLE)
    try:
        with unrecorded():
            _link(run.recorder.store, run.id, token, [link], run.recorder.store.database.write)
    except Undone:
        run.recorder.note("refused", str(token))
        raise
    make_member(run)


def withdraw(store: Store, run: str) -> None:
    """Lets a member take itself back alone, which it may if no other has taken from its steps."""
    while group := groups.group_of(store, run):
        given = [link for link in groups.links_of(store, run) if link.giver == run]
        takers = [link.taker for link in given if link.given != WHOLE and not link.is_undone]
        if group.decision:
            raise rollback_in_progress(group, run)
        if takers:
            raise Error(
                f"Run {takers[0]} has taken from it, and has to go back too.",
                f"Take them all back with: runback rollback {shlex.quote(run)} --to 0",
            )
        try:
            return groups.withdraw(store, group, run, load(store, run).timeline.steps)
        except Conflict:
            continue
    return None
