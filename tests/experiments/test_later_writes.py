"""A fork says so when one of its steps reads what the recorded run wrote later."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import runback
from tests.experiments.test_contained import _no_native_clients, tool  # noqa: F401


def query(statement):
    with closing(sqlite3.connect("shop.db")) as database, database:
        return database.execute(statement).fetchall()


def record(read, label=runback.step, write=lambda: query("insert into orders values (1)")):
    """Records a read, a write, and the same two again."""
    query("create table orders (qty)")
    query("create table stock (qty)")

    def look():
        return read()

    check, order = label(look), runback.effect(name="order")(write)

    def shop():
        seen = []
        for _ in range(2):
            seen.append(check())
            order()
        return seen

    runback.agent(shop).with_options(id="run")()


def orders():
    return query("select count(*) from orders")[0][0]


@pytest.mark.parametrize("label", [runback.step, tool])
def test_the_gap_names_the_file_the_steps_and_the_cure(journal, label):
    record(orders, label)
    (gap,) = journal.fork("run", at=1, refresh=["look"]).gaps
    assert (gap.step, gap.kind) == (1, "file")
    assert "shop.db" in gap.reason and "(steps 2, 4)" in gap.reason
    assert "--workspace ." in gap.reason


def test_writes_before_the_position_are_not_named(journal):
    record(orders)
    (gap,) = journal.fork("run", at=3, refresh=["look"]).gaps
    assert "(step 4)" in gap.reason


def test_a_plain_file_counts_too(journal):
    Path("notes").write_text("a")
    record(Path("notes").read_text, write=lambda: Path("notes").write_text("b"))
    (gap,) = journal.fork("run", at=1, refresh=["look"]).gaps
    assert "notes as it is now" in gap.reason


def test_another_table_is_no_gap(journal):
    record(lambda: query("select * from stock"))
    assert not journal.fork("run", at=1, refresh=["look"]).gaps


def test_a_write_that_the_fork_has_replayed_is_no_gap(journal):
    query("create table orders (qty)")
    order = runback.effect(name="order")(lambda: query("insert into orders values (1)"))
    look = runback.step(name="look")(orders)
    runback.agent(lambda: [order(), look()]).with_options(id="run")()
    assert not journal.fork("run", at=1, refresh=["look"]).gaps


def test_samples_and_blame_leave_such_forks_out(journal):
    record(orders)

    def check(run):
        return False

    samples = journal.fork("run", at=1, refresh=["look"], samples=2, check=check).samples
    assert samples["passes"]["changed"]["of"] == 0
    assert any("shop.db" in reason for reason in samples["unverifiable"])
    blame = journal.blame("run", check=check, max_samples=4)
    assert any("shop.db" in reason for reason in blame.unverifiable)
    (row,) = journal.cohort(at=1, refresh=["look"], check=check).rows
    assert row.result == "unverifiable" and "shop.db" in row.reason
