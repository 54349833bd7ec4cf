import contextlib
import os
import subprocess
import sys
import threading

import pytest

import runback
from runback.core.errors import Stop
from runback.store import open_store, schema
from runback.store.reader import load
from runback.store.sqlite import SQLite
from runback.store.writer import Writer
from tests.support.stores import sql

look = runback.step(name="look")(lambda n: {"n": n, "text": f"result number {n}"})
three = runback.agent(name="three")(lambda: [look(n) for n in range(3)])


@pytest.mark.slow
def test_eight_processes_create_and_share_one_store(journal, write):
    script = write(
        "many.py",
        """
        import runback
        look = runback.step(name="look")(lambda n: n)
        agent = runback.agent(lambda: sum(look(n) for n in range(10)))
        for _ in range(5):
            agent()
        """,
    )
    processes = [subprocess.Popen([sys.executable, script]) for _ in range(8)]
    assert [process.wait(120) for process in processes] == [0] * 8
    runs = journal.runs()
    assert [(run.outcome["value"], len(run.steps)) for run in runs] == [(45, 10)] * 40


def test_reading_creates_no_store(journal):
    assert journal.runs() == []
    assert not os.path.exists(journal.url)


def test_the_nearest_store_is_used(tmp_path, monkeypatch):
    monkeypatch.delenv("RUNBACK_STORE")
    (tmp_path / ".runback").mkdir()
    (tmp_path / "below").mkdir()
    monkeypatch.chdir(tmp_path / "below")
    assert runback.Journal().url == str(tmp_path / ".runback")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ("UPDATE entries SET entry = x'9101' WHERE position % 16 = 2", "hash chain"),
        ("DELETE FROM entries WHERE position % 16 = 2", "hash chain"),
        ("DELETE FROM entries WHERE position % 16 > 2", "lost its end"),
        ("DELETE FROM entries", "lost its beginning"),
        ("UPDATE entries SET content = zeroblob(20) WHERE position % 16 = 2", "match its hash"),
        ("UPDATE entries SET content = 'text' WHERE position % 16 = 2", "match its hash"),
        ("DELETE FROM blobs", "match its hash"),
        ("UPDATE runs SET tags = '{'", "list of runs"),
        ("DROP TABLE entries", "no such table"),
    ],
)
def test_damage_is_reported_and_never_served(journal, damage, message):
    three()
    sql(journal, damage)
    with pytest.raises(runback.Error, match=f"is damaged.*{message}"):
        journal.describe("last")


def test_a_damaged_answer_stops_a_replay_even_if_the_agent_catches_errors(journal):
    @runback.agent
    def careless():
        try:
            return look(1)
        except Exception:
            return None

    careless()
    sql(journal, "UPDATE entries SET content = zeroblob(20) WHERE position % 16 = 2")
    with pytest.raises(runback.Error, match="is damaged"):
        journal.replay("last")


def test_an_older_store_is_migrated_and_keeps_its_runs(journal, monkeypatch):
    three()
    open_store().database.close()
    monkeypatch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, ("CREATE TABLE later (x)",)])
    assert journal.replay("last").verdict == "match"
    assert sql(journal, "SELECT version FROM format") == [(len(schema.MIGRATIONS),)]
    assert sql(journal, "SELECT * FROM later") == []


def test_a_superseded_writer_starts_no_effect(journal):
    paid = []
    pay = runback.effect(name="pay")(lambda: paid.append(1))

    @runback.agent
    def agent():
        look(1)
        recording = load(open_store(), runback.current().id)
        rival = Writer.reopen(open_store(), recording)
        rival.add(recording.records[0])
        rival.commit()
        pay()

    with pytest.raises(runback.Error, match="taken over"):
        agent()
    assert paid == []


@pytest.mark.parametrize("failing", range(1, 8))
def test_when_a_write_fails_no_effect_starts_unrecorded(journal, monkeypatch, failing):
    paid, writes, write = [], [], SQLite.write
    pay = runback.effect(name="pay")(lambda n: paid.append(n))

    def write_until_full(database, statements):
        writes.append(1)
        if len(writes) >= failing:
            raise runback.Error("The disk is full.")
        write(database, statements)

    @runback.agent
    def agent():
        for n in range(3):
            with contextlib.suppress(Stop):
                pay(n)

    monkeypatch.setattr(SQLite, "write", write_until_full)
    with pytest.raises(runback.Error, match="disk is full"):
        agent()
    assert [step.input["n"] for run in journal.runs() for step in run.steps] == paid


@pytest.mark.parametrize("lands", [True, False])
def test_ctrl_c_in_the_middle_of_a_commit_leaves_a_whole_run(journal, monkeypatch, lands):
    writes, write = [], SQLite.write

    def interrupted_once(database, statements):
        if threading.current_thread() is not threading.main_thread():
            # An earlier test's lease is being renewed.
            return write(database, statements)
        writes.append(1)
        if len(writes) != 4 or lands:
            write(database, statements)
        if len(writes) == 4:
            raise KeyboardInterrupt

    monkeypatch.setattr(SQLite, "write", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        three()
    described = journal.describe("last")
    assert described["status"] == "interrupted"
    assert described["steps"][0]["output"] == {"n": 0, "text": "result number 0"}
    assert described["steps"][1]["input"] == {"n": 1}
