"""Random operations leave both kinds of store with the same answers."""

import random

import pytest
from msgspec.structs import replace

from runback.core.log.entries import ForkPoint, RunStarted, pack_entry
from runback.core.values.hashing import Ref
from runback.store import experiments, importing, maintenance, open_store
from runback.store.database import Conflict
from runback.store.sql import Batch, EntryRow, LeaseClaim, ListedStatus

WORDS = ("a", "A", "ab", "a-b", "a b", "a\0", "\1", "_", "%", "é", "Z", "😀")
REF = Ref(b"", 0)
HOUR = 3_600_000_000


def operation(rng):
    """All chance is drawn here, so that the function does the same on any store."""
    id, word, other = (rng.choice(WORDS) for _ in range(3))
    number, term = rng.randrange(4), rng.choice((0, HOUR))
    data = rng.randbytes(rng.choice((0, 5, 9000)))
    blobs = {bytes([rng.randrange(6) * 51]) * rng.randint(1, 2): data for _ in range(number)}
    standing = rng.choice(
        (None, ListedStatus("ok", 2**40, number), ListedStatus("running", None, None))
    )
    branch = rng.choice((None, ForkPoint(other, 1, 1, b"")))
    opening = RunStarted(id, word, 2**50, REF, REF, tags={word: other}, branch=branch)
    row = EntryRow(pack_entry(opening), data[:8], rng.choice((None, data)))
    spooled, unspooled = [(number, rng.randrange(3), data)], [rng.randrange(8)]
    batch = Batch(number, [row], blobs, spooled, unspooled, standing)

    def on_run(act):
        return lambda store: (found := store.run(id)) and act(store, found)

    def rewrite(store, found):
        anew = replace(opening, tags={})
        maintenance.rewrite(store, [maintenance.Rewrite(found, anew, 1, [row] * 3, blobs)], [found])

    def sweep(store):
        marks = maintenance.mark_blobs(store)
        store.add_blobs(blobs)
        return maintenance.delete_marked_blobs(store, marks, sorted(marks.blobs)[number:])

    return rng.choice(
        [
            *[lambda s: bool(s.create(opening, LeaseClaim(word, other, term), batch))] * 2,
            *[on_run(lambda s, found: s.append(found.key, batch))] * 3,
            on_run(lambda s, found: s.claim(found, LeaseClaim(word, other, term))),
            on_run(
                lambda s, found: s.claim(replace(found, token=word), LeaseClaim(word, id, term))
            ),
            on_run(rewrite),
            on_run(maintenance.delete),
            lambda s: s.extend([(id, word)], term),
            lambda s: s.ask_to_pause(id),
            lambda s: maintenance.pin(s, id, is_pinned=bool(term)),
            lambda s: s.add_blobs(blobs),
            lambda s: maintenance.mark_blobs(s).blobs,
            sweep,
            lambda s: s.held_blobs(list(blobs)),
            lambda s: experiments.add_row(s, word, id, data),
            lambda s: experiments.rows_of(s, word),
            lambda s: importing.give_up(s, id, word, other),
            lambda s: ids(s.runs_starting(word[:1], 1 + number)),
            lambda s: ids(s.runs_under(word[:1])),
            lambda s: ids(s.runs({word: other}, ["ok", "running"][: number % 3])),
            lambda s: ids(filter(None, [s.last_recorded()])),
        ]
    )


def ids(rows):
    return [row.id for row in rows]


def outcome(act, store):
    try:
        return act(store)
    except Conflict:
        return "conflict"


def contents(store):
    """Without keys, which PostgreSQL uses up on a conflict, and without the clock."""
    tags = maintenance.tags_by_run(store)
    runs = [
        (
            replace(row, key=0, expires=bool(row.expires)),
            *(store.lease(row.id), store.entries(row.key), tags.get(row.key)),
            [store.spooled(row.key, step) for step in range(4)],
        )
        for row in store.runs({})
    ]
    return runs, list(maintenance.blobs(store)), maintenance.lost_runs(store)


@pytest.mark.parametrize("seed", range(4))
def test_both_stores_agree(postgres, seed):
    rng, stores, outcomes = random.Random(seed), (open_store(), open_store(postgres)), []
    for turn in range(1, 301):
        act = operation(rng)
        first, second = (outcome(act, store) for store in stores)
        assert first == second, turn
        outcomes.append(first)
        if turn % 30 == 0:
            assert contents(stores[0]) == contents(stores[1]), turn
    assert "conflict" in outcomes and stores[0].runs({})
