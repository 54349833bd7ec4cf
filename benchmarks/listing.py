"""How the first page of runs, a search, and one run fare in a store that has grown."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

from msgspec.structs import replace

import runback
from benchmarks.targets import Options, Target
from benchmarks.timing import print_table, timed
from runback.core.log.entries import link_after, pack_entry
from runback.query import indexing
from runback.store import Store, open_store, search
from runback.store.sql import Batch, EntryRow, LeaseClaim, ListedStatus, add_run
from runback.viewer.app import create_app

_AT_ONCE = 5000
_HITS = 20


def fill(folder: Path, count: int) -> runback.Journal:
    """Copies of one recorded run, under other ids."""
    look_up = runback.step(name="look_up")(lambda number: {"order": number})
    runback.agent(lambda: [look_up(n) for n in range(10)], name="desk", store=folder)()
    journal, store = runback.Journal(folder), open_store(folder)
    recording, row = journal.show("last")._recording, store.runs({})[0]
    rows, standing = store.entries(row.key), ListedStatus(row.status, row.ended, row.steps)
    for start in range(1, count, _AT_ONCE):
        statements = []
        for number in range(start, min(start + _AT_ONCE, count)):
            opening = replace(
                recording.opening, run=f"run-{number}", tags={"tier": str(number % 2)}
            )
            chained, link = [], b""
            for old in (rows[0]._replace(entry=pack_entry(opening)), *rows[1:]):
                chained.append(
                    EntryRow(old.entry, link := link_after(link, old.entry), old.content)
                )
            statements += add_run(
                opening, LeaseClaim("", "", 0), Batch(0, chained, {}, (), (), standing)
            )
        store.database.write(statements)
    _index_copies(store, row.id)
    return journal


def _index_copies(store: Store, original: str) -> None:
    """Gives each copy what the index holds of the original, which is quicker than reading it."""
    where = "id = ?", [original]
    indexing.update(store, where)
    summary = search.summaries(store, where)[original]
    texts = search.texts_of(store, original)
    rows = store.runs({})[::-1]
    length = store.length(rows[0].key)
    for start in range(0, len(rows), _AT_ONCE):
        some = rows[start : start + _AT_ONCE]
        search.store_runs(store, [search.IndexedRun(row, length, summary, texts) for row in some])


def add_hits(folder: Path) -> runback.Journal:
    """Records the runs that the searches find. Every run in the store has the word `order`."""
    complain = runback.step(name="complain")(lambda order: "The zither arrived broken.")
    for number in range(_HITS):
        runback.agent(lambda order: complain(order), name="complaints", store=folder)(number)
    return runback.Journal(folder)


def views(journal: runback.Journal) -> dict[str, Callable[[], object]]:
    browser = create_app(journal, "token").test_client()

    def first_page() -> None:
        assert browser.get("/?token=token", follow_redirects=True).status_code == 200

    def find(**conditions: Any) -> None:
        assert len(journal.listing(**conditions, limit=50)) == _HITS

    return {
        "the viewer's first page": first_page,
        "runs": lambda: journal.listing(limit=50),
        "runs --tag": lambda: journal.listing(tags={"tier": "1"}, limit=50),
        "runs --search, a rare word": lambda: find(search="zither"),
        "runs --search, a rare and a common word": lambda: find(search="zither order"),
        "runs --search, a phrase": lambda: find(search='"arrived broken"'),
        "runs --calling": lambda: find(calling="complain"),
        "runs --agent": lambda: find(name="complaints"),
        "show": lambda: journal.describe("last"),
    }


def measure(counts: tuple[int, int]) -> dict[str, list[float]]:
    """For each view, its milliseconds in the small store and in the large one."""
    with tempfile.TemporaryDirectory() as folder:
        for count in counts:
            fill(Path(folder, str(count)), count - _HITS)
        small, large = (views(add_hits(Path(folder, str(count)))) for count in counts)
        samples = {
            name: [(timed(small[name]), timed(large[name])) for _ in range(31)] for name in small
        }
    return {name: list(map(median, zip(*pairs, strict=True))) for name, pairs in samples.items()}


def targets(options: Options) -> Iterator[Target]:
    found = measure((1000, 100_000))
    rows = ((view, *milliseconds) for view, milliseconds in found.items())
    print_table(("ms, with", "1,000 runs", "100,000 runs"), rows)
    worst = max(large / small for small, large in found.values())
    what = "`runs`, a search and the viewer's first page: 100,000 runs / 1,000"
    yield Target(what, worst, at_most=2)
