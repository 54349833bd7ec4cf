"""Links a run to the other runs of its group, so that they can be rolled back together.

A link says that one run, the consumer, depends on a step of another, the producer. It arises in two
ways. A run that a member's request or child process starts is linked to that step by itself. For
anything else, such as a queue, the producer calls `give()` and the consumer passes the token to
`take()`. The store refuses a link to a step that has been rolled back.
"""

from __future__ import annotations

import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Final, TypeVar

from runback.core.errors import Error, Undone
from runback.core.log.groups import WHOLE, Link, Token, lost_start
from runback.core.replay.decision import WaitFor
from runback.runtime.base.context import unrecorded
from runback.runtime.extensions.groups import propagation
from runback.runtime.extensions.groups.gate import GroupRollbackGate
from runback.runtime.extensions.groups.propagation import Requester
from runback.runtime.state.run import RunContext
from runback.runtime.state.task import TaskContext, current_task, inside
from runback.store import Store, groups
from runback.store.database import Conflict, Statement
from runback.store.groups import GroupRow
from runback.store.leases import is_held, taken_over
from runback.store.reader import load

T = TypeVar("T")

_TRIES = 5
_REFUSED_TOKENS: Final = "refused"
"""The topic of the notes that let a replay refuse the same tokens as its recording."""


def join(
    store: Store, run: str, name: str | None, create: Callable[[Sequence[Statement]], T]
) -> tuple[T, bool]:
    """Calls `create` with the statements that put a new run in its group, for one transaction.

    A run that a member started joins that member's group, whatever `name` says. Returns the result
    of `create`, and whether the run is in a group.
    """
    if requester := _requester_in(store):
        return _link(store, run, requester.token, _links_to(run, requester), create), True
    if name:
        return create(groups.join_statements(run, name)), True
    return create(()), False


def rejoin(store: Store, run: str) -> bool:
    """Checks that its group lets a run be resumed. Returns whether the run is in a group."""
    if requester := _requester_in(store):
        _link(store, run, requester.token, _links_to(run, requester), store.database.write)
    group = groups.group_of(store, run)
    if group is None:
        return False
    if group.decision:
        raise rollback_in_progress(group, run)
    if start := lost_start(run, groups.links_of(store, run)):
        raise Undone(
            f"Run {run} cannot be resumed: it was started by {start.source}, "
            "which was rolled back.",
            f"Resume that run instead: runback resume {shlex.quote(start.giver)}",
        )
    return True


def link_to_finished_run(store: Store, run: str) -> bool:
    """Links a member that asks for a finished run's result. Returns whether a member is asking."""
    requester = _requester_in(store)
    if requester is None or not requester.awaits_result:
        return False
    token = requester.token
    _link(store, run, token, [_result_link(run, token)], store.database.write)
    # A rollback that began while the run was in no group does not look at links.
    row = store.run(run)
    if row and is_held(row):
        raise Error(
            f"Run {run} is in use by another process, which may be rolling it back.",
            "Ask for its result again later.",
        )
    return True


def _requester_in(store: Store) -> Requester | None:
    """A token that names no member in this store is meant for another store, and is ignored."""
    requester = propagation.find_requester()
    if requester and groups.producer_group(store, requester.token):
        return requester
    return None


def _links_to(run: str, requester: Requester) -> list[Link]:
    """A run depends on the step that started it, and that step depends on the run's result."""
    token = requester.token
    links = [Link(token.run, token.step, run, WHOLE)]
    if requester.awaits_result:
        links.append(_result_link(run, token))
    return links


def _result_link(run: str, token: Token) -> Link:
    return Link(run, WHOLE, token.run, token.step)


def _link(
    store: Store,
    run: str,
    token: Token,
    links: Sequence[Link],
    write: Callable[[Sequence[Statement]], T],
) -> T:
    """Writes the links, and puts the run in the group of the token's producer."""
    for _ in range(_TRIES):
        own_group = groups.group_of(store, run)
        other_group = groups.producer_group(store, token)
        if other_group is None:
            raise Error(
                f"The token names run {token.run}, which is in no group in {store.place}.",
                "Record the runs that work together in one store.",
            )
        own_name = own_group.name if own_group else None
        try:
            return write(groups.link_statements(run, own_name, token.run, other_group.name, links))
        except Conflict:
            if groups.is_undone(store, token.run, token.step):
                raise _undone(token) from None
            # Two groups cannot be merged while either is being rolled back.
            if own_group and own_name != other_group.name:
                for group in (own_group, other_group):
                    if group.decision:
                        raise rollback_in_progress(group, group.decision.target) from None
    raise taken_over(run)


def _undone(token: Token) -> Undone:
    return Undone(
        f"The token comes from step {token.step} of run {token.run}, in its epoch {token.epoch}, "
        "which was rolled back.",
        "Drop the message. If that run is resumed, it sends another.",
    )


def rollback_in_progress(group: GroupRow, run: str) -> Error:
    return Error(
        f"A rollback of the group {group.name} is under way.",
        "Wait for it, or if it was interrupted, finish it with: "
        f"runback rollback {shlex.quote(run)}",
    )


def make_member(run: RunContext) -> None:
    """From now on, the run waits while its group is being rolled back."""
    if not is_member(run):
        run.extensions.add_gate(GroupRollbackGate(run))


def is_member(run: RunContext) -> bool:
    """Whether the run is in a group. A replay or a fork never is."""
    return WaitFor.GROUP_ROLLBACK in run.extensions.gates


def token_at(task: TaskContext | None) -> str | None:
    """Returns the token of the task's running step, if its run is in a group."""
    if task is None or task.step is None or not is_member(task.run):
        return None
    run, step = task.run, task.step
    if any(enclosing.call.kind == "undo" for enclosing in step.lineage()):
        # What an undo does is never undone, so nothing needs a link to it.
        return None
    # A read's intent may not be on disk yet. Until it is, a resume could reuse the step's number.
    with run.control.lock:
        run.recorder.commit()
    epoch = run.mode.epoch(step.number)
    return str(Token.of(run.id, run.opening.started, step.number, epoch))


def give() -> str | None:
    """Implements `current().give()`."""
    task = current_task()
    if task is None:
        return None
    if task.step:
        for step in task.step.lineage():
            if step.is_effect:
                return token_at(inside(task.run, step))
    raise Error(
        "`current().give()` was called outside an effect.",
        "Call it inside the @runback.effect function that sends the message.",
    )


def take(text: str | None) -> None:
    """Implements `current().take()`."""
    task = current_task()
    if task is None or text is None:
        return
    run, step = task.run, task.step
    token = Token.parse(text)
    if token is None:
        raise Error(
            f"`current().take()` was given {text!r:.60}, which is not a token.",
            "Pass what `current().give()` returned.",
        )
    steps_taken = run.mode.diagnostics.matched if run.replayer else run.mode.latest
    if step is None and steps_taken:
        raise Error(
            "`current().take()` was called outside a step, after the run's first step.",
            "Call it inside the @runback.step function that receives the message, "
            "or before the first step.",
        )
    if not run.mode.is_live:
        if run.replayer and str(token) in run.replayer.recording.noted(_REFUSED_TOKENS):
            raise _undone(token)
        return
    with run.control.lock:
        run.recorder.commit()
    store = run.recorder.store
    link = Link(token.run, token.step, run.id, step.number if step else WHOLE)
    try:
        with unrecorded():
            _link(store, run.id, token, [link], store.database.write)
    except Undone:
        run.recorder.note(_REFUSED_TOKENS, str(token))
        raise
    make_member(run)


def withdraw(store: Store, run: str) -> None:
    """Prepares a member to roll itself back alone, which it may if no run depends on its steps."""
    while group := groups.group_of(store, run):
        if group.decision:
            raise rollback_in_progress(group, run)
        for link in groups.links_of(store, run):
            if link.giver == run and link.given != WHOLE and not link.is_undone:
                raise Error(
                    f"Run {link.taker} depends on run {run}, and has to be rolled back too.",
                    f"Roll them all back with: runback rollback {shlex.quote(run)} --to 0",
                )
        # A conflict means that the group has just changed, so it is checked again.
        with suppress(Conflict):
            groups.withdraw(store, group, run, load(store, run).timeline.steps)
            return
