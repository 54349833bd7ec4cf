"""What every kind of store has to do. Each test runs on SQLite and on PostgreSQL."""

import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import runback
from runback.core.log.entries import Note
from runback.maintenance.fork_trees import ForkTree
from runback.store import maintenance, open_store, schema
from runback.store.database import Concurrent, Conflict
from runback.store.leases import Lease, is_held
from runback.store.reader import load
from runback.store.writer import Writer

pytestmark = pytest.mark.usefixtures("any_store")

look = runback.step(name="look")(lambda n: {"n": n, "text": f"result number {n}"})
three = runback.agent(name="three")(lambda: [look(n) for n in range(3)])
ADD = "INSERT INTO experiments VALUES (?, ?, ?)"


@pytest.fixture
def store(any_store):
    return open_store()


@pytest.fixture
def database(store):
    return store.database


def test_a_store_that_does_not_exist_reads_as_empty_and_is_not_made(journal, database):
    assert (journal.runs(), journal.check().ok, journal.prune().pruned) == ([], True, ())
    assert database.size() == 0
    three()
    assert (database.size() > 0, database.faults()) == (True, [])


@pytest.mark.parametrize("kind", [list, Concurrent])
def test_a_write_is_applied_whole_or_not_at_all(database, kind):
    database.write(kind([(ADD, ("a", 1, b""))]))
    with pytest.raises(Conflict):
        database.write(kind([(ADD, ("b", 1, os.urandom(50_000))), (ADD, ("a", 2, b""))]))
    database.write(kind([(ADD, ("c", 3, b""))]))
    assert database.read("SELECT id, started FROM experiments ORDER BY id") == [("a", 1), ("c", 3)]


def test_any_text_number_and_bytes_come_back_and_sort_by_code_point(database):
    texts = ["", "\0", "\0a", "\1", "\1\1", "\2", "%s ? $1 '", "B", "_", "a", "a\0", "é", "😀"]
    rows = [(text, -(2**63) + n, bytes(range(n))) for n, text in enumerate(texts)]
    rows.append(("\U0010ffff", 2**63 - 1, os.urandom(3_000_000)))
    database.write([(ADD, row) for row in reversed(rows)])
    assert database.read("SELECT id, started, plan FROM experiments ORDER BY id") == rows
    ((total, is_any, mark),) = database.read(
        "SELECT sum(length(plan)), count(*) > ?, '?' FROM experiments WHERE id < ?", (0, "\1")
    )
    assert [(type(total), total), (type(is_any), is_any), mark] == [(int, 3), (int, 1), "?"]


def test_a_prefix_finds_its_run_whatever_the_locale(journal):
    for id in ("a-1", "A-2", "a_3", "ab", "á"):
        three.with_options(id=id)()
    assert [journal.show(name).id for name in ("a-", "A", "a_", "á")] == ["a-1", "A-2", "a_3", "á"]
    with pytest.raises(runback.Error, match=r"ambiguous.*ab, a_3, a-1"):
        journal.show("a")
    with pytest.raises(runback.Error, match="no run"):
        journal.show("a\0")


def test_what_a_write_has_found_still_holds_when_it_commits(database):
    """Each adds a row unless there is one, and no key would stop a second."""
    database.write([])
    unless = (
        "INSERT INTO trials SELECT ?, ?, ? WHERE NOT EXISTS (SELECT 1 FROM trials WHERE run = ?)"
    )
    together = threading.Barrier(6)

    def race(thread):
        for round in map(str, range(15)):
            together.wait()
            database.write([(unless, (str(thread), round, b"", round))])

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(race, range(6)))
    assert database.read("SELECT count(*) FROM trials") == [(15,)]


def test_of_many_who_want_a_run_one_gets_it(store):
    three.with_options(id="r")()

    def take(_):
        try:
            return Lease.take(store, "r")
        except runback.Error as error:
            assert "in use" in error.message

    with ThreadPoolExecutor(8) as pool:
        (lease,) = filter(None, pool.map(take, range(8)))
    lease.release()
    assert not is_held(store.run("r"))


def test_a_lease_goes_by_the_stores_clock(store, monkeypatch):
    three.with_options(id="r")()
    lease = Lease(store, "r", "token", owner="another-machine 1 1")
    store.claim(store.run("r"), lease.claim)
    monkeypatch.setattr(time, "time", lambda: 2**40)
    assert is_held(store.run("r"))
    store.extend([("r", "token")], 1)
    time.sleep(0.005)
    assert not is_held(store.run("r"))


def test_of_two_writers_with_the_same_entry_the_second_is_fenced_off(store):
    three.with_options(id="r")()
    recording = load(store, "r")
    first, second = (Writer.reopen(store, recording) for _ in range(2))
    for writer in (first, second):
        writer.add(Note("gaps", recording.opening.launch))
    first.commit()
    with pytest.raises(runback.Error, match="taken over"):
        second.commit()


def test_a_prune_sees_a_fork_that_it_had_not_read_whatever_its_key(journal, store):
    three.with_options(id="r")()
    _, later = (journal.fork("r", at=1, result=n, agent=three).id for n in (1, 2))
    family = [store.run("r"), store.run(later)]
    rewrites = list(ForkTree(store, family, {"r": 1, later: 1}).rewrites(1))
    with pytest.raises(Conflict):
        maintenance.rewrite(store, rewrites, family)


def test_an_older_store_is_migrated_and_a_newer_one_refused(journal, database, monkeypatch):
    three()
    database.close()
    with monkeypatch.context() as newer:
        newer.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, ("CREATE TABLE later (x TEXT)",)])
        assert journal.replay("last").verdict == "match"
        assert database.read("SELECT count(*) FROM later") == [(0,)]
    database.close()
    with pytest.raises(runback.Error, match="newer version"):
        journal.runs()


def test_processes_that_start_at_once_make_one_store_and_keep_their_connections(journal, write):
    script = write(
        "many.py",
        """
        import os, runback
        agent = runback.agent(lambda: runback.step(name="look")(lambda n: n)(1))
        runback.Journal().runs()
        for _ in range(2):
            os.fork()
        agent()
        if child := os.fork():
            agent()
            assert os.waitpid(child, 0)[1] == 0
        agent()
        try:
            while True:
                assert os.wait()[1] == 0
        except ChildProcessError:
            pass
        """,
    )
    subprocess.run([sys.executable, script], check=True, timeout=120)
    assert [run.outcome["value"] for run in journal.runs()] == [1] * 16


def test_the_stores_own_traffic_is_no_part_of_a_run(journal, database):
    big = runback.step(name="big")(lambda: "".join(map(str, range(70_000))))

    @runback.agent
    def agent():
        database.close()
        return len(big())

    agent()
    assert [gap for gap in journal.show("last").gaps if "PostgreSQL" in str(gap)] == []
    assert [gap for gap in journal.show("last").gaps if "connection" in str(gap)] == []
    assert journal.replay("last", agent=agent).verdict == "match"


def test_damage_is_found(journal, database):
    three.with_options(id="r")()
    database.write([("UPDATE entries SET content = ? WHERE position % 16 = 2", (b"\0" * 9,))])
    assert {damage.run for damage in journal.check().damage} == {"r"}


def test_erasure_leaves_a_sound_store_and_whole_forks(journal):
    three.with_options(id="r", tags={"customer": "Ada"})()
    fork = journal.fork("r", at=2, result=5, agent=three).id
    report = journal.erase("r")
    assert (report.unfinished, journal.show("r").kept, journal.check().ok) == ((), "erased", True)
    assert journal.show(fork, 1).output == look(0)
    assert [each.run for each in journal.prune(content="0s").pruned] == [fork]


def test_a_run_from_one_machine_replays_resumes_and_forks_on_another(journal, write, tmp_path):
    """All that the second has is the store and the agent's code."""
    write("work/notes.txt", "start\n")
    write(
        "agent.py",
        """
        import pathlib, runback
        @runback.effect
        def add(line):
            with open("work/notes.txt", "a") as file:
                file.write(line + "\\n")
        size = runback.step(name="size")(lambda: len("".join(map(str, range(70_000)))))
        add(str(size()))
        add(runback.ask("And then?"))
        print(pathlib.Path("work/notes.txt").read_text().split())
        """,
    )
    run = journal.record([sys.executable, "agent.py"], workspace="work")
    shutil.rmtree("work")
    journal.answer(run, journal.inbox()[0].step, "end", by="Ada")
    assert journal.resume(run).outcome["stdout"] == "['start', '338890', 'end']\n"
    assert Path("work/notes.txt").read_text() == "start\n338890\nend\n"
    shutil.rmtree("work")
    assert journal.replay(run).verdict == "match"
    assert journal.show(journal.fork(run, at="size", result=1).id, "size").output == 1
