"""Later code sees what a served step wrote, also where today's real files do not hold it."""

import os
import random
import sqlite3
import sys
import tempfile
import traceback
from contextlib import closing
from pathlib import Path

import pytest

import runback
from runback.core.replay.sandbox import may_only_read
from tests.support.tool_loop import loop, script

SHOPPING = ("put_in", {"item": "hat"}), ("advise", {}), ("pay_up", {})


def advise():
    return "card"


def shop(server, put_in, pay_up):
    """Paying takes the advice, so a fork that changes it has to pay anew."""
    tools, results = {"put_in": put_in, "advise": advise, "pay_up": pay_up}, []

    def dispatch(name, given):
        if name == "pay_up":
            given = {"how": results[-1]}
        results.append(tools[name](**given))
        return results[-1]

    return loop(server, dispatch)


def with_a_database(server, set_up, mark=lambda tool: tool):
    with closing(sqlite3.connect("shop.db")) as database:
        database.executescript(set_up)

        def put_in(item):
            with database:
                database.execute("INSERT INTO cart VALUES (?)", (item,))

        def pay_up(how):
            return f"{how} {[row[0] for row in database.execute('SELECT * FROM cart')]}"

        return shop(server, mark(put_in), pay_up)


def with_a_file(server, path, *, is_moved=False):
    def put_in(item):
        with open(path, "a") as cart:
            print(item, file=cart)

    def pay_up(how):
        items = Path(path).read_text().split()
        if is_moved:
            os.rename(path, "paid.txt")
        return f"{how} {items}"

    return shop(server, put_in, pay_up)


CREATE = "CREATE TABLE IF NOT EXISTS cart (item);"
DROP = f"DROP TABLE IF EXISTS cart; {CREATE}"


def removed_database(server):
    Path("shop.db").unlink(missing_ok=True)
    return with_a_database(server, CREATE)


def emptied_file(server):
    Path("cart.txt").write_text("")
    return with_a_file(server, "cart.txt")


def temporary_folder(server):
    with tempfile.TemporaryDirectory() as folder:
        return with_a_file(server, f"{folder}/cart.txt")


def file_held_open(server):
    with open("cart.txt", "w") as cart:

        def put_in(item):
            print(item, file=cart, flush=True)

        def pay_up(how):
            return f"{how} {Path('cart.txt').read_text().split()}"

        return shop(server, put_in, pay_up)


LOST = {
    "dropped table": lambda server: with_a_database(server, DROP),
    "emptied table": lambda server: with_a_database(server, f"{CREATE} DELETE FROM main.cart"),
    "removed database": removed_database,
    "emptied file": emptied_file,
    "file held open": file_held_open,
    "moved file": lambda server: with_a_file(server, "cart.txt", is_moved=True),
    "temporary folder": temporary_folder,
    "temporary folder that is left": lambda server: with_a_file(
        server, tempfile.mkdtemp(dir=".") + "/cart.txt"
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", LOST)
def test_a_tool_runs_again_if_its_writes_would_be_missing(journal, server, case):
    script(server, *SHOPPING)
    agent = runback.agent(lambda: LOST[case](server))
    assert agent() == "null | card | card ['hat']"
    run = journal.show("last").id
    assert journal.replay(run, agent=agent).verdict == "match"
    for advice in ("cash", "cheque"):
        fork = journal.fork(run, at="advise", result=advice, agent=agent)
        run = fork.id
        assert journal.show(run).outcome["value"] == f"null | {advice} | {advice} ['hat']"
        assert fork.gaps == ()


@pytest.mark.slow
def test_a_tool_whose_result_is_replaced_still_writes(journal, server):
    script(server, *SHOPPING)
    agent = runback.agent(lambda: with_a_database(server, DROP))
    agent()
    fork = journal.fork("last", at="put_in", result="in", refresh=["pay_up"], agent=agent)
    assert journal.show(fork.id).outcome["value"] == "in | card | card ['hat']"


@pytest.mark.slow
@pytest.mark.parametrize("more", ["", "DROP TABLE IF EXISTS visits; CREATE TABLE visits (at)"])
def test_a_ledger_that_still_holds_the_writes_is_served(journal, server, more):
    script(server, *SHOPPING)
    agent = runback.agent(lambda: with_a_database(server, CREATE + more))
    agent()
    assert len(journal.replay("last", agent=agent).contained) == bool(more)
    fork = journal.fork("last", at="advise", result="cash", agent=agent)
    assert journal.show(fork.id).outcome["value"] == "null | cash | cash ['hat']"


def test_a_tool_that_runs_again_for_its_writes_draws_the_same_numbers(journal, server):
    @runback.agent
    def agent():
        with closing(sqlite3.connect("shop.db")) as database:
            database.executescript(DROP)

            def draw_lot(item):
                with database:
                    database.execute("INSERT INTO cart VALUES (?)", (random.random(),))

            loop(server, lambda name, given: draw_lot(**given))
            return database.execute("SELECT * FROM cart").fetchall()

    script(server, ("draw_lot", {"item": "hat"}))
    assert len(agent()) == 1
    assert journal.replay("last", agent=agent).verdict == "match"
    [step] = [s for s in journal.show("last")._recording.records if s.name == "draw_lot"]
    assert not may_only_read(step, [])
    assert step.facts["function"].endswith("draw_lot")


def test_the_missing_writes_of_a_step_that_cannot_run_again_are_named(journal, server):
    script(server, *SHOPPING)

    @runback.agent
    def agent():
        with_a_database(server, DROP, runback.effect)
        with closing(sqlite3.connect("shop.db")) as database:
            return database.execute("SELECT * FROM cart").fetchall()

    agent()
    run = journal.show("last").id
    replay = journal.replay(run, agent=agent)
    fork = journal.fork(run, at="advise", result="cash", agent=agent)
    assert replay.verdict == "unverifiable"
    for gaps in (replay.gaps, fork.gaps):
        assert (gaps[0].step, gaps[0].kind) == (2, "file")
        assert f"what it wrote to {os.path.realpath('shop.db')} is missing" in gaps[0].reason


def test_missing_writes_that_nothing_uses_excuse_no_drift(journal, server):
    @runback.effect
    def pay():
        Path("ledger.txt").write_text("paid")

    runback.agent(lambda: pay() or "one")()
    os.remove("ledger.txt")
    assert journal.replay("last", agent=runback.agent(lambda: pay() or "two")).verdict == "drift"


@pytest.mark.parametrize("returning", ["", " RETURNING id"])
def test_inline_dispatch_is_told_the_recorded_row_ids(journal, server, returning):
    @runback.agent
    def agent():
        with closing(sqlite3.connect("shop.db")) as database:
            database.execute("CREATE TABLE IF NOT EXISTS refunds (id INTEGER PRIMARY KEY, what)")

            def dispatch(name, given):
                with database:
                    insert = f"INSERT INTO refunds (what) VALUES (?){returning}"
                    cursor = database.execute(insert, (given["order"],))
                    return f"#{cursor.fetchall()[0][0] if returning else cursor.lastrowid}"

            return loop(server, dispatch)

    script(server, ("pay_back", {"order": 7}), ("pay_back", {"order": 8}))
    assert agent() == "#1 | #2"
    run = journal.show("last").id
    assert journal.replay(run, agent=agent).verdict == "match"
    fork = journal.fork(run, at="pay_back#2", result="declined", agent=agent)
    assert journal.show(fork.id).outcome["value"] == "#1 | declined"
    assert journal.replay(fork.id, agent=agent).verdict == "match"


def test_a_traceback_in_a_rerun_ends_at_the_agents_call(journal):
    @runback.agent
    def agent():
        places = []
        with closing(sqlite3.connect("shop.db")) as database:
            for call, *given in [(open, "no"), (os.rename, "no", "go"), (database.execute, "no")]:
                try:
                    call(*given)
                except (OSError, sqlite3.Error) as error:
                    places += [each.name for each in traceback.extract_tb(error.__traceback__)]
        return places

    assert agent() == ["agent"] * 3
    assert journal.replay("last", agent=agent).verdict == "match"


def test_a_write_as_the_interpreter_exits_is_contained(cli, write):
    source = """
        import sqlite3
        class Keeper:
            def __del__(self, open=open, print=print, connect=sqlite3.connect):
                connect("kept.db").executescript("CREATE TABLE IF NOT EXISTS t AS SELECT 1")
                with open("kept.txt", "a") as file:
                    file.write("line\\n")
                with open("kept.txt") as file:
                    print(len(file.readlines()), "lines", flush=True)
        keeper = Keeper()
    """
    write("keep.py", source)
    assert "Traceback" not in cli("record", "--", sys.executable, "keep.py").stderr
    replay = cli("replay", "last")
    assert "Traceback" not in replay.stdout + replay.stderr
    assert "2 lines" in replay.stdout + replay.stderr
    assert Path("kept.txt").read_text() == "line\n"
