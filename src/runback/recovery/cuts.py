"""The consistent cut: how far each run goes back when one does, and in what order they undo.

A cut is consistent when no step that stays has consumed a step that goes. The least such cut is
the fixed point of following links from what goes. The order comes from the links and from each
run's own numbering, so no two machines' clocks are ever compared.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from runback.core.log import ledger
from runback.core.log.groups import WHOLE, Link, Turn
from runback.core.log.timeline import Timeline, ancestors, beyond

Timelines = Callable[[str], Timeline]
"""Asked only for the runs that the cut reaches, since a group may be large."""


class Cut(NamedTuple):
    positions: dict[str, int]
    """For each run that goes back, the first step to take back."""
    causes: dict[str, Link]
    """For each run that a link took back, the one that took it furthest."""


def cut(run: str, at: int, links: Iterable[Link], timelines: Timelines) -> Cut:
    given: dict[str, list[Link]] = {}
    for link in links:
        given.setdefault(link.giver, []).append(link)
    found, due = Cut({run: at}, {}), [run]
    while due:
        giver = due.pop()
        lost = {WHOLE, *gone(timelines(giver), found.positions[giver])}
        for link in (link for link in given.get(giver, ()) if link.given in lost):
            position = _position(link, timelines(link.taker))
            if position and position < found.positions.get(link.taker, position + 1):
                found.positions[link.taker], found.causes[link.taker] = position, link
                due.append(link.taker)
    return found


def gone(timeline: Timeline, at: int) -> set[int]:
    """The steps that going back takes away. Attempts under one key are one effect to the world."""
    steps = beyond(timeline.steps.values(), at)
    keys = {step.facts.get("key") for step in steps} - {None, ""}
    same = (step for step in timeline.steps.values() if step.facts.get("key") in keys)
    return {step.number for step in (*steps, *same)}


def _position(link: Link, taker: Timeline) -> int | None:
    """Where the taker stands before it took this. None if it need not go back."""
    earlier = taker.rewind
    if link.is_undone:
        # It has gone back for this already, and only what failed then is tried again.
        return earlier.at if earlier and ledger.outstanding(taker) else None
    at = ledger.attempt_around(taker.path, _outermost(taker, link.taken))
    return min(at, earlier.at) if earlier else at


def _outermost(timeline: Timeline, number: int) -> int:
    """An effect goes back whole, and a request or a process goes with its tool."""
    if (step := timeline.steps.get(number)) is None:
        return max(number, 1)
    is_part = step.kind in ("http", "process")
    around = (
        above.number
        for above in ancestors(timeline.steps, step)
        if above.effect or (is_part and above.number == step.parent and above.kind != "agent")
    )
    return min(around, default=number)


class _Wait(NamedTuple):
    """Step `step` of `run` stays until `other` has undone all from its step `first` on."""

    run: str
    step: int
    other: str
    first: int


def turns(
    positions: Mapping[str, int], links: Sequence[Link], timelines: Timelines
) -> tuple[Turn, ...]:
    """Reverse causal order. Each run's last turn has the floor 0."""
    # A run's answer counts as one more step, so that what it passes on keeps its place.
    answers = {run: max((at, *timelines(run).steps)) + 1 for run, at in positions.items()}
    strict, wished = _waits(positions, answers, links, timelines)
    tops, order = dict(answers), list[Turn]()
    while tops:
        turn = _next(tops, strict + wished)
        if turn is None:
            # A step that spans an exchange is both before and after the other side.
            run = (_next(tops, strict) or Turn(next(reversed(tops)), 0)).run
            turn = Turn(run, tops[run])
        tops[turn.run] = turn.floor - 1
        if turn.floor <= positions[turn.run]:
            del tops[turn.run]
            turn = Turn(turn.run, 0)
        if order and order[-1].run == turn.run:
            order.pop()
        if turn.floor < answers[turn.run]:
            order.append(turn)
    return tuple(order)


def _waits(
    positions: Mapping[str, int],
    answers: Mapping[str, int],
    links: Sequence[Link],
    timelines: Timelines,
) -> tuple[list[_Wait], list[_Wait]]:
    """Those that follow from the order in which steps began, and those that only may."""
    strict, wished = [], []
    for giver, given, taker, taken, _ in links:
        if giver == taker or giver not in positions or taker not in positions:
            continue
        after = _first_after(timelines(taker), taken) or answers[taker]
        if given == WHOLE:
            wished.append(_Wait(giver, answers[giver], taker, after))
        elif given >= positions[giver]:
            strict.append(_Wait(giver, given, taker, after))
            wished.append(_Wait(giver, given, taker, _outermost(timelines(taker), taken)))
    return strict, wished


def _first_after(timeline: Timeline, number: int) -> int | None:
    """A step takes a message at some moment before it ends, so only what began later is sure to
    have come after the message."""
    if (step := timeline.steps.get(number)) is None:
        return 1
    ended = step.ended or timeline.latest
    return min((s.number for s in timeline.steps.values() if s.started > ended), default=None)


def _next(tops: Mapping[str, int], waits: Sequence[_Wait]) -> Turn | None:
    floors = dict.fromkeys(reversed(list(tops)), 0)
    for run, step, other, first in waits:
        if step <= tops.get(run, -1) and tops.get(other, -1) >= first:
            floors[run] = max(floors[run], step + 1)
    return next((Turn(*turn) for turn in floors.items() if turn[1] <= tops[turn[0]]), None)
