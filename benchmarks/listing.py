"""How the first page of runs, and one run, fare in a store that has grown."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median

from msgspec.structs import replace

import runback
from benchmarks.timing import timed
from runback.core.log.entries import link_after, pack_entry
from runback.store import open_store
from runback.store.sql import Batch, EntryRow, LeaseClaim, ListedStatus, add_run
from runback.viewer.app import create_app

_AT_ONCE = 5000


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
    return journal


def views(journal: runback.Journal) -> dict[str, Callable[[], object]]:
    browser = create_app(journal, "token").test_client()

    def first_page() -> None:
        assert browser.get("/?token=token", follow_redirects=True).status_code == 200

    return {
        "the viewer's first page": first_page,
        "runs": lambda: journal.runs(limit=50),
        "runs --tag": lambda: journal.runs(tags={"tier": "1"}, limit=50),
        "show": lambda: journal.describe("last"),
    }


def measure(counts: tuple[int, int]) -> dict[str, list[float]]:
    """For each view, its milliseconds in the small store and in the large one."""
    with tempfile.TemporaryDirectory() as folder:
        small, large = (views(fill(Path(folder, str(count)), count)) for count in counts)
        samples = {
            name: [(timed(small[name]), timed(large[name])) for _ in range(31)] for name in small
        }
    return {name: list(map(median, zip(*pairs, strict=True))) for name, pairs in samples.items()}
