"""A step is spared its snapshot only if its function cannot change anything."""

import asyncio
import collections
import json
import random
from typing import NamedTuple

import pytest

import runback
from runback.runtime.extensions.memory import steps
from runback.runtime.extensions.memory.readers import only_reads


class Catalogue(NamedTuple):
    rows: list

    def empty(self):
        self.rows.clear()


class Counting:
    count = 0

    def get(self, key):
        self.count += 1


ROWS = [{"id": number, "tags": ["new"]} for number in range(40)]
CATALOGUE = Catalogue(ROWS)
COUNTS = collections.defaultdict(int)
HOLDS_AN_OBJECT = [*ROWS, Counting()]
QUEUE = iter(ROWS)
append = ROWS.append
SUBSCRIBERS = {append: "every row"}
OPTIONS = collections.namedtuple("Options", "sort")(True)


def find(number):
    return next(row for row in ROWS if row.get("id") == number)


def numbered():
    return next(numbered.count)


numbered.count = iter(range(9))


def assign(row):
    row["id"] = 0


def add_in_place(tags):
    tags += ["old"]


READERS = {
    "an index": lambda number: ROWS[number],
    "a field": lambda number: CATALOGUE.rows[number]["tags"],
    "a helper and a pure module": lambda number: json.dumps(find(number)).upper(),
}
OTHERS = {
    "an assignment": assign,
    "an operator": add_in_place,
    "a helper that assigns": lambda: assign(ROWS[0]),
    "a method of a list": lambda: ROWS[0]["tags"].pop(),
    "a method by another name": lambda: append(1),
    "a method of the user's": lambda: CATALOGUE.empty(),
    "reflection": lambda name: getattr(ROWS, name)(),
    "a library": lambda: random.shuffle(ROWS),
    "a default dict": lambda key: COUNTS[key],
    "an object in a table": lambda: HOLDS_AN_OBJECT[-1].get("id"),
    "an iterator": lambda: list(QUEUE),
    "a key of a dict": lambda: [notify(1) for notify in SUBSCRIBERS],
    "a method with the name of a field": lambda: OPTIONS.sort and ROWS[0]["tags"].sort(),
    "an attribute of a function": numbered,
    "a default argument": lambda counter=HOLDS_AN_OBJECT[-1]: counter.get("id"),
}


@pytest.mark.parametrize("name", [*READERS, *OTHERS])
def test_only_a_function_that_cannot_write_counts_as_a_reader(name):
    assert only_reads((READERS | OTHERS)[name]) == (name in READERS)


def test_a_function_is_no_reader_once_it_reaches_an_object():
    state = {"rows": list(ROWS), "session": None}

    def look_up():
        return state["session"].get("id")

    assert only_reads(look_up)
    state["session"] = Counting()
    assert not only_reads(look_up)
    state["session"] = None
    assert only_reads(look_up)
    state["rows"][3] = Counting()
    assert not only_reads(look_up)


def test_a_lookup_takes_no_snapshot_and_an_object_that_it_is_given_is_followed(monkeypatch):
    snapshots = []
    take = steps.MemorySnapshot

    def count(*args, **kwargs):
        snapshots.append(args)
        return take(*args, **kwargs)

    monkeypatch.setattr(steps, "MemorySnapshot", count)
    look_up = runback.step(name="look_up")(lambda counts, key: (ROWS[0], counts[key]))

    @runback.agent
    def agent():
        look_up({"a": 1}, "a")
        assert not snapshots
        look_up(collections.Counter(a=1), "a")

    agent()
    assert len(snapshots) == 1


def test_a_replay_notices_an_old_message_that_was_edited_in_place():
    model = runback.step(kind="model", name="model")(lambda messages: {"n": len(messages)})
    edits = {}

    @runback.agent
    def agent():
        messages = [{"n": 1} for _ in range(70)]
        for turn in range(4):
            messages[3].update(edits.get(turn, {}))
            messages.append(model(messages))

    agent()
    assert runback.Journal().replay("last").verdict == "match"
    edits[3] = {"n": True}
    mismatch = runback.Journal().replay("last").first_mismatch
    assert (mismatch.step, mismatch.path) == (4, "messages[3].n")


def test_an_edit_by_another_task_before_a_reader_starts_is_a_gap():
    @runback.effect
    async def count(items):
        return len(items)

    @runback.agent
    async def agent():
        items = ["hat"]
        asyncio.get_running_loop().call_soon(items.append, "bag")
        return await count(items)

    assert asyncio.run(agent()) == 2
    gaps = runback.Journal().show("last")._recording.gaps
    assert [gap.reason for gap in gaps] == ["another task edited it before the step began"]


def test_a_row_that_is_swapped_into_a_large_table_is_noticed():
    table = {number: [f"row {number:>100}"] for number in range(1000)}

    def first_of(number):
        return next(iter(table[number]))

    def first_item(number):
        return table[number][0]

    def row(number):
        return table[number]

    assert [only_reads(each) for each in (first_of, first_item, row)] == [True, True, True]
    table[5] = iter(["a", "b"])
    table[6] = collections.defaultdict(list)
    assert [only_reads(each) for each in (first_of, first_item, row)] == [False, False, True]
