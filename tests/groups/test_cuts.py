"""The cut and the order of undos, against their definitions."""

import random

import pytest

from runback.core.log.entries import StepRecord
from runback.core.log.groups import WHOLE, Link, Token
from runback.core.log.timeline import Timeline
from runback.core.values.hashing import UNCAPTURED
from runback.recovery.cuts import cut, turns


def step(number, kind="tool", **fields):
    return StepRecord(number, kind, "step", "ok", 2 * number, UNCAPTURED, elapsed=1, **fields)


def flat(**lengths):
    return {run: Timeline(map(step, range(1, n + 1))) for run, n in lengths.items()}


def is_consistent(positions, links):
    def goes(run, number):
        return run in positions and (number == WHOLE or number >= positions[run])

    return all(
        positions.get(link.taker, 1 << 30) <= max(link.taken, 1)
        for link in links
        if goes(link.giver, link.given) and not link.is_undone
    )


CALL = [Link("a", 2, "b", WHOLE), Link("b", WHOLE, "a", 2)]
CUTS = {
    "a taker goes back to before it took": ([Link("a", 2, "b", 3)], "a", 2, {"a": 2, "b": 3}),
    "what was given earlier stays": ([Link("a", 2, "b", 3)], "a", 3, {"a": 3}),
    "a giver does not follow its taker": ([Link("a", 2, "b", 3)], "b", 1, {"b": 1}),
    "a link that was undone is spent": ([Link("a", 2, "b", 3, True)], "a", 1, {"a": 1}),
    "a callee goes back whole": (CALL, "a", 1, {"a": 1, "b": 1}),
    "a caller consumed the answer": (CALL, "b", 3, {"a": 2, "b": 1}),
    "through others, but only from what goes": (
        [Link("a", 2, "b", 3), Link("b", 4, "c", 2), Link("b", 2, "c", 1)],
        *("a", 1, {"a": 1, "b": 3, "c": 2}),
    ),
}


@pytest.mark.parametrize("name", CUTS)
def test_the_cut(name):
    links, run, at, expected = CUTS[name]
    assert cut(run, at, links, flat(a=4, b=4, c=4).get).positions == expected
    assert is_consistent(expected, links)
    assert is_consistent({run: at}, links) == (expected == {run: at})


def test_a_cut_never_lies_inside_an_effect_or_between_a_tool_and_its_request():
    runs = flat(a=1) | {
        "b": Timeline([step(1), step(2, effect=True), step(3, parent=2), step(4, parent=3)]),
        "c": Timeline([step(1, "agent"), step(2, parent=1), step(3, "http", parent=2)]),
    }
    links = [Link("a", 1, "b", 4), Link("a", 1, "c", 3)]
    assert cut("a", 1, links, runs.get).positions == {"a": 1, "b": 2, "c": 2}


def test_an_earlier_try_under_the_same_key_goes_with_its_retry():
    tries = [step(n, effect=True, facts={"key": key}) for n, key in enumerate("jkk", 1)]
    runs = {"a": Timeline(tries), **flat(b=1, c=1)}
    links = [Link("a", 1, "b", 1), Link("a", 2, "c", 1)]
    assert cut("a", 3, links, runs.get).positions == {"a": 3, "c": 1}


def test_an_effect_that_spans_an_exchange_is_undone_after_the_other_side():
    asking = StepRecord(1, "tool", "ask", "ok", 1, UNCAPTURED, elapsed=9, effect=True)
    runs = {"a": Timeline([asking, step(2, parent=1), step(9)]), **flat(b=3)}
    links = [Link("a", 1, "b", 1), Link("b", 3, "a", 2)]
    assert turns({"a": 1, "b": 1}, links, runs.get) == (("a", 2), ("b", 0), ("a", 0))


def execution(chance):
    """Runs that send, take and call at random. Each step comes with its causal past."""
    lengths, pasts, known, links = {}, {}, {}, []

    def take_step(run, *causes):
        here = run, lengths.get(run, 0) + 1
        lengths[run], pasts[here] = here[1], known.get(run, set()).union(*causes)
        known[run] = pasts[here] | {here}
        return here

    def act(run, depth):
        kind = chance.choice(["plain", "take", "take", "call"])
        if kind == "take" and pasts:
            sent = chance.choice(sorted(pasts))
            links.append(Link(*sent, *take_step(run)))
            known[run] |= pasts[sent] | {sent}
        elif kind == "call" and depth < 2:
            call, callee = take_step(run), f"callee{len(pasts)}"
            take_step(callee, known[run])
            for _ in range(chance.randrange(3)):
                act(callee, depth + 1)
            links.extend([Link(*call, callee, WHOLE), Link(callee, WHOLE, *call)])
            known[run] |= known[callee]
        else:
            take_step(run)

    for _ in range(chance.randrange(1, 25)):
        act(chance.choice("abcd"), 0)
    return flat(**lengths), links, pasts


def test_any_cut_is_the_least_consistent_one_and_is_undone_in_reverse_causal_order():
    for seed in range(400):
        runs, links, pasts = execution(chance := random.Random(seed))
        run, at = chance.choice(sorted(pasts))
        chance.shuffle(links)
        positions = cut(run, at, links, runs.get).positions
        assert positions[run] <= at and is_consistent(positions, links), seed
        for other, position in positions.items():
            spared = {name: n for name, n in positions.items() if name != other}
            assert other == run or not is_consistent(spared, links), seed
            is_asked = (other, position) == (run, at)
            assert is_asked or not is_consistent(spared | {other: position + 1}, links), seed

        going = {here for here in pasts if here[1] >= positions.get(here[0], 1 << 30)}
        assert all(here in going for here, past in pasts.items() if past & going), seed
        for name, floor in turns(positions, links, runs.get):
            for here in sorted((h for h in going if h[0] == name and h[1] >= floor), reverse=True):
                going.remove(here)
                assert not any(here in pasts[standing] for standing in going), seed
        assert not going, seed


@pytest.mark.parametrize("run", ["plain", "a.b c/ü%2F:"])
def test_a_token_is_one_word_that_names_its_run_step_and_epoch(run):
    token = Token.of(run, 1000, 7, 2)
    assert Token.parse(str(token)) == token
    assert str(token).isascii() and " " not in str(token)
    assert (token.is_of(1000), token.is_of(1001), token._replace(step=8).is_of(1000)) == (1, 0, 0)
    assert [Token.parse(text) for text in ("", 7, f"{token}%00", f"x{token}")] == [None] * 4
