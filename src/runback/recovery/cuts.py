"""Plans the rollback of a group: how far each run goes back, and in what order effects are undone.

Runs in a group pass messages, and each link joins a producer's step to the consumer's step that
used it. A cut gives each run a position. It is consistent if no step that is kept has consumed a
step that is rolled back. The smallest such cut is found by following links from the rolled-back
steps until nothing changes. The undo order comes from the links and from each run's own step
numbers, so the clocks of two machines are never compared.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from runback.core.log import ledger
from runback.core.log.groups import WHOLE, Link, RollbackRound
from runback.core.log.timeline import Timeline, ancestors, beyond
from runback.core.log.vocabulary import TRANSPORT_KINDS

Timelines = Callable[[str], Timeline]
"""Loads a run's timeline. A group may be large, so only runs in the cut are loaded."""


class Cut(NamedTuple):
    positions: dict[str, int]
    """For each run in the cut, the first step to roll back."""
    causes: dict[str, Link]
    """For each run that a link brought into the cut, the link that set its position."""


def cut(run: str, at: int, links: Iterable[Link], timelines: Timelines) -> Cut:
    """Returns the smallest consistent cut that rolls `run` back to before step `at`."""
    by_producer: dict[str, list[Link]] = {}
    for link in links:
        by_producer.setdefault(link.giver, []).append(link)
    found = Cut({run: at}, {})
    pending = [run]
    while pending:
        producer = pending.pop()
        removed = {WHOLE, *gone(timelines(producer), found.positions[producer])}
        for link in by_producer.get(producer, ()):
            if link.given not in removed:
                continue
            position = _position(link, timelines(link.taker))
            if position and position < found.positions.get(link.taker, position + 1):
                found.positions[link.taker] = position
                found.causes[link.taker] = link
                pending.append(link.taker)
    return found


def gone(timeline: Timeline, at: int) -> set[int]:
    """Returns the steps that a rollback to `at` removes. Tries that share an idempotency key are
    one effect to the outside, and so are removed together."""
    steps = beyond(timeline.steps.values(), at)
    keys = {step.facts.get("key") for step in steps} - {None, ""}
    same = (step for step in timeline.steps.values() if step.facts.get("key") in keys)
    return {step.number for step in (*steps, *same)}


def _position(link: Link, consumer: Timeline) -> int | None:
    """Returns the position just before the consumer used the link, or None if it can stay."""
    earlier = consumer.rollback
    if link.is_undone:
        # The consumer was already rolled back for this link, so only failed undos are retried.
        return earlier.at if earlier and ledger.outstanding(consumer) else None
    at = ledger.attempt_around(consumer.path, _outermost(consumer, link.taken))
    return min(at, earlier.at) if earlier else at


def _outermost(timeline: Timeline, number: int) -> int:
    """An effect is rolled back whole, and a request or a process goes with its tool."""
    if (step := timeline.steps.get(number)) is None:
        return max(number, 1)
    is_part = step.kind in TRANSPORT_KINDS
    around = (
        above.number
        for above in ancestors(timeline.steps, step)
        if above.effect or (is_part and above.number == step.parent and above.kind != "agent")
    )
    return min(around, default=number)


class _Constraint(NamedTuple):
    """Step `step` of `run` cannot be undone until `other` has undone its steps from `first` on."""

    run: str
    step: int
    other: str
    first: int


def turns(
    positions: Mapping[str, int], links: Sequence[Link], timelines: Timelines
) -> tuple[RollbackRound, ...]:
    """Orders the undoing in reverse causal order.

    In each turn, one run undoes its steps down to the turn's floor. A run's last turn has floor 0.
    """
    # A run's result counts as one more step, so that the links from it are ordered too.
    result_steps = {run: max((at, *timelines(run).steps)) + 1 for run, at in positions.items()}
    strict, preferred = _constraints(positions, result_steps, links, timelines)
    tops = dict(result_steps)
    order = list[RollbackRound]()
    while tops:
        turn = _next_turn(tops, strict + preferred)
        if turn is None:
            # A step that spans an exchange is both before and after the other run.
            run = (_next_turn(tops, strict) or RollbackRound(next(reversed(tops)), 0)).run
            turn = RollbackRound(run, tops[run])
        tops[turn.run] = turn.floor - 1
        if turn.floor <= positions[turn.run]:
            del tops[turn.run]
            turn = RollbackRound(turn.run, 0)
        if order and order[-1].run == turn.run:
            order.pop()
        if turn.floor < result_steps[turn.run]:
            order.append(turn)
    return tuple(order)


def _constraints(
    positions: Mapping[str, int],
    result_steps: Mapping[str, int],
    links: Sequence[Link],
    timelines: Timelines,
) -> tuple[list[_Constraint], list[_Constraint]]:
    """Returns the constraints that certainly hold, and those that are only preferred."""
    strict = []
    preferred = []
    for producer, sent, consumer, received, _ in links:
        if producer == consumer or producer not in positions or consumer not in positions:
            continue
        after = _first_after(timelines(consumer), received) or result_steps[consumer]
        if sent == WHOLE:
            preferred.append(_Constraint(producer, result_steps[producer], consumer, after))
        elif sent >= positions[producer]:
            strict.append(_Constraint(producer, sent, consumer, after))
            preferred.append(
                _Constraint(producer, sent, consumer, _outermost(timelines(consumer), received))
            )
    return strict, preferred


def _first_after(timeline: Timeline, number: int) -> int | None:
    """A step receives a message at some time before it ends, so only a step that started later is
    certain to come after the message."""
    if (step := timeline.steps.get(number)) is None:
        return 1
    ended = step.ended or timeline.latest
    return min((s.number for s in timeline.steps.values() if s.started > ended), default=None)


def _next_turn(tops: Mapping[str, int], constraints: Sequence[_Constraint]) -> RollbackRound | None:
    """Returns the turn of a run that can undo something now, or None if every run has to wait."""
    floors = dict.fromkeys(reversed(list(tops)), 0)
    for run, step, other, first in constraints:
        if step <= tops.get(run, -1) and tops.get(other, -1) >= first:
            floors[run] = max(floors[run], step + 1)
    return next((RollbackRound(*turn) for turn in floors.items() if turn[1] <= tops[turn[0]]), None)
