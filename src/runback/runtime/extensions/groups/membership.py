"""A run's part in its group: joining it, giving and taking tokens, and standing by."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

from runback.core.errors import Error, Undone
from runback.core.log.groups import WHOLE, Link, Token, lost_start
from runback.runtime.extensions.groups import propagation
from runback.runtime.state.task import Scope, current_scope, outside
from runback.store import Store, groups
from runback.store.database import Conflict, Statement
from runback.store.groups import GroupRow
from runback.store.leases import is_held, taken_over
from runback.store.reader import load

if TYPE_CHECKING:
    from runback.runtime.pipeline.begin import Crossing
    from runback.runtime.state.run import Session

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
        raise under_way(group, run)
    if start := lost_start(run, groups.links_of(store, run)):
        raise Undone(
            f"Run {run} was started by {start.source}, which was rolled back.",
            f"Go on with that run instead: runback resume {shlex.quote(start.giver)}",
        )
    return True


def answer_again(store: Store, run: str) -> bool:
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
                    raise under_way(group, group.decision.target) from None
    raise taken_over(run)


def _undone(token: Token) -> Undone:
    return Undone(
        f"This comes from step {token.step} of run {token.run}, in its epoch {token.epoch}, "
        "which was rolled back.",
        "Drop the message. If that run is resumed, it sends another.",
    )


def under_way(group: GroupRow, run: str) -> Error:
    return Error(
        f"A rollback of the group {group.name} is under way.",
        f"Wait for it, or if it was cut short, finish it with: runback rollback {shlex.quote(run)}",
    )


def token_at(scope: Scope | None) -> str | None:
    """The token of the running step, if its run is a member. What an undo does is never undone."""
    if not (scope and scope.session.is_member and (step := scope.step)):
        return None
    if any(around.call.kind == "undo" for around in step.lineage()):
        return None
    session = scope.session
    # A quick read is not on disk yet, and until it is, its number may go to another step.
    with session.lock:
        session.commit()
    epoch = session.mode.epoch(step.number)
    return str(Token.of(session.id, session.opening.started, step.number, epoch))


def give() -> str | None:
    if (scope := current_scope()) is None:
        return None
    around = scope.step.lineage() if scope.step else ()
    if (effect := next((step for step in around if step.is_effect), None)) is None:
        raise Error(
            "A token stands for the effect that sends a message, and this is inside no effect.",
            "Call give() in the function that sends it, marked with @runback.effect.",
        )
    return token_at(effect.scope)


def take(text: str | None) -> None:
    if (scope := current_scope()) is None or text is None:
        return
    session, step = scope.session, scope.step
    if (token := Token.parse(text)) is None:
        raise Error(f"{text!r:.60} is not a token.", "Pass what current().give() returned.")
    if step is None and (
        session.mode.diagnostics.matched if session.turns else session.mode.latest
    ):
        raise Error(
            "A token is taken by the step that receives it, and this is inside no step.",
            "Call take() in the function that receives the message, marked with @runback.step, "
            "or before the run's first step.",
        )
    if not session.is_live:
        if session.turns and str(token) in session.turns.mode.recording.noted("refused"):
            raise _undone(token)
        return
    with session.lock:
        session.commit()
    link = Link(token.run, token.step, session.id, step.number if step else WHOLE)
    try:
        with outside():
            _link(session.store, session.id, token, [link], session.store.database.write)
    except Undone:
        session.note("refused", str(token))
        raise
    session.is_member = True


def holds_up(step: Crossing) -> bool:
    """A step in flight is let finish, and a mark, which cannot be awaited, reaches nobody."""
    can_wait = step.is_at_top and step.call.kind not in ("checkpoint", "claim")
    return can_wait and hindrance(step.session) is not None


def hindrance(session: Session) -> str | None:
    """What keeps a member from its next step: a rollback that is `going`, or was `cut short`."""
    try:
        with outside():
            group = groups.group_of(session.store, session.id)
            if group and groups.coordinator_of(session.store, group):
                return "going"
    except Error as error:
        session.fail(error)
    return "cut short" if group and group.decision else None


def withdraw(store: Store, run: str) -> None:
    """Lets a member take itself back alone, which it may if no other has taken from its steps."""
    while group := groups.group_of(store, run):
        given = [link for link in groups.links_of(store, run) if link.giver == run]
        takers = [link.taker for link in given if link.given != WHOLE and not link.is_undone]
        if group.decision:
            raise under_way(group, run)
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
