"""A resume of agents whose steps leave a transaction or a file open for later code."""

import bz2
import gzip
import os
import sqlite3
import sys
import zipfile
from contextlib import closing
from pathlib import Path

import httpx
import pytest

import runback
from runback.core.errors import NeedsConsent
from tests.support.tool_loop import fail_once_at, loop, script

SAVES = [("save", {"order": order}) for order in (1, 2, 3)]
WRITES = [("write_down", arguments) for _, arguments in SAVES]
PACKS = [("pack", arguments) for _, arguments in SAVES]


def rows():
    with closing(sqlite3.connect("ledger.db")) as database:
        return [order for (order,) in database.execute("SELECT id FROM orders")]


@pytest.fixture
def database():
    with closing(sqlite3.connect("ledger.db")) as database:
        database.execute("CREATE TABLE orders (id)")
        yield database


@pytest.fixture
def stop(server):
    """Runs an agent until its model fails, after two calls. The agent can then be called again."""

    def stop(function, calls=SAVES, at=2):
        script(server, *calls)
        fail_once_at(server, at)
        agent = runback.agent(function).with_options(id="run")
        with pytest.raises(httpx.HTTPStatusError):
            agent()
        return agent

    return stop


class Ledger:
    def __init__(self, database, *, commits_some=False):
        self.database, self.commits_some = database, commits_some

    def save(self, order):
        if self.commits_some:
            with self.database:
                self.database.execute("INSERT INTO orders VALUES (0)")
        self.database.execute("INSERT INTO orders VALUES (?)", (order,))
        with open("saved.txt", "a") as file:
            file.write(f"{order}")
        return "done"

    def cancel(self):
        self.database.rollback()
        return "cancelled"

    def dispatch(self, name, arguments):
        return getattr(self, name)(**arguments)


@pytest.mark.parametrize("commits", ["with", "at the end", "every second call"])
def test_a_found_tools_uncommitted_rows_are_written_once(server, stop, database, commits):
    def dispatch(name, arguments):
        result = Ledger(database).dispatch(name, arguments)
        if commits == "every second call" and arguments["order"] != 2:
            database.commit()
        return result

    def agent():
        if commits == "at the end":
            loop(server, dispatch)
            database.commit()
        else:
            with database:
                loop(server, dispatch)

    stop(agent)()
    assert rows() == [1, 2, 3]
    assert Path("saved.txt").read_text() == "123"


def test_rows_that_a_tool_rolled_back_stay_away(server, stop, database):
    def agent():
        with database:
            loop(server, Ledger(database).dispatch)

    stop(agent, [SAVES[0], ("cancel", {}), *SAVES[1:]], at=3)()
    assert rows() == [2, 3]


def test_rows_that_were_committed_after_the_run_are_not_repeated(server, stop, database, journal):
    def agent():
        loop(server, Ledger(database).dispatch)
        database.commit()

    again = stop(agent)
    database.commit()
    with pytest.raises(NeedsConsent, match="may or may not have been committed"):
        again()
    assert journal.resume("run", agent=again, yes=True).status == "ok"
    assert rows() == [1, 2, 3]


@pytest.mark.parametrize("is_decorated", [True, False])
def test_uncommitted_rows_that_cannot_be_redone_stop_it(server, stop, database, is_decorated):
    save = Ledger(database, commits_some=not is_decorated).save
    tool = runback.effect(name="store")(save) if is_decorated else save

    def agent():
        with database:
            loop(server, lambda name, arguments: tool(**arguments))

    again = stop(agent)
    before = rows()
    with pytest.raises(NeedsConsent, match=r"step 4 .* wrote to .*ledger.db was never committed"):
        again()
    assert rows() == before


class Saver:
    def __init__(self, mode):
        self.mode, self.file = mode, None

    def write_down(self, order):
        if self.file is None:
            self.file = open("saved.txt", self.mode)  # noqa: SIM115
        self.file.write(f"{order}")
        return "done"


@pytest.mark.parametrize(("mode", "is_decorated"), [("w", False), ("a", False), ("a", True)])
def test_a_file_that_a_tool_opens_and_keeps_gets_each_line_once(server, stop, mode, is_decorated):
    on_disk = []

    def agent():
        saver = Saver(mode)
        tool = runback.effect(name="note")(saver.write_down) if is_decorated else saver.write_down

        def dispatch(name, arguments):
            result = tool(**arguments)
            on_disk.append(Path("saved.txt").stat().st_size)
            return result

        try:
            loop(server, dispatch)
        finally:
            saver.file.close()

    again = stop(agent, WRITES)
    assert on_disk == [1, 2]
    again()
    assert Path("saved.txt").read_text() == "123"


def test_a_served_step_whose_file_would_be_emptied_stops_it(server, stop):
    def agent():
        saver = Saver("w")
        tool = runback.effect(name="note")(saver.write_down)
        try:
            loop(server, lambda name, arguments: tool(**arguments))
        finally:
            saver.file.close()

    with pytest.raises(NeedsConsent, match=r"kept .*saved.txt open"):
        stop(agent, WRITES)()
    assert Path("saved.txt").read_text() == "12"


KILLED = """
import os, sqlite3, sys, types
from tests.support.tool_loop import loop

database, file = sqlite3.connect("ledger.db"), None

def save(order):
    global file
    file = file or open("saved.txt", "w")
    file.write(f"{order}")
    database.execute("INSERT INTO orders VALUES (?)", (order,))
    return "done"

def dispatch(name, arguments):
    result = save(**arguments)
    if os.environ["KILL_AT"] == f"{arguments['order']}":
        os.kill(os.getpid(), 9)
    return result

with database:
    loop(types.SimpleNamespace(url=sys.argv[1]), dispatch)
file.close()
"""


@pytest.mark.slow
@pytest.mark.parametrize("journal_mode", ["delete", "wal"])
def test_rows_and_lines_outlive_two_kills(server, journal, database, monkeypatch, journal_mode):
    database.execute(f"PRAGMA journal_mode = {journal_mode}")
    script(server, *SAVES)
    Path("agent.py").write_text(KILLED)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    for kill_at in ("1", "2", ""):
        monkeypatch.setenv("KILL_AT", kill_at)
        run = journal.record([sys.executable, "agent.py", server.url], id="run")
        assert (run.status == "ok") == (kill_at == "")
    assert rows() == [1, 2, 3]
    assert Path("saved.txt").read_text() == "123"


@pytest.mark.parametrize(
    ("name", "opener"), [("out.zip", zipfile.ZipFile), ("out", gzip.open), ("out.bz2", bz2.open)]
)
def test_an_open_archive_stops_it_and_is_left_alone(server, stop, name, opener):
    def agent():
        with opener(name, "w") as archive:

            def pack(order):
                if opener is zipfile.ZipFile:
                    archive.writestr(f"{order}", "saved")
                else:
                    archive.write(b"saved")
                return "done"

            loop(server, lambda name, arguments: pack(**arguments))

    again = stop(agent, PACKS)
    before = Path(name).read_bytes()
    with pytest.raises(NeedsConsent, match="cannot be continued"):
        again()
    assert Path(name).read_bytes() == before


def test_an_archive_that_was_closed_is_no_reason_to_stop(server, stop):
    @runback.step
    def think():
        return "thought"

    def pack(order):
        with gzip.open("saved.gz", "at") as archive:
            archive.write(f"{order}")
        return "done"

    def agent():
        with gzip.open("thoughts.gz", "wt") as archive:
            archive.write(think())
        loop(server, lambda name, arguments: pack(**arguments))

    stop(agent, PACKS)()
    assert gzip.decompress(Path("thoughts.gz").read_bytes()) == b"thought"
    assert gzip.decompress(Path("saved.gz").read_bytes()) == b"123"
