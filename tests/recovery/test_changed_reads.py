"""A replay names the file or database that was read outside steps and has changed since."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import runback


@pytest.fixture
def reader():
    """Records an agent that passes what `read` gives, and a word of its code, to a step."""
    word = ["first"]

    def record(read):
        think = runback.step(lambda *values: None, name="think")
        agent = runback.agent(lambda: think(read(), word[0]), name="reader")
        agent.with_options(id="run")()
        return word

    return record


def assert_names(replay, name):
    assert replay.verdict == "unverifiable"
    assert [name in gap.reason for gap in replay.gaps] == [True]
    assert "test_changed_reads.py:" in replay.gaps[0].path


def test_a_file_that_a_person_changed(journal, reader):
    Path("orders.json").write_text("[1]")
    word = reader(lambda: Path("orders.json").read_text())
    Path("orders.json").write_text("[2]")
    assert_names(journal.replay("run"), "orders.json")
    Path("orders.json").write_text("[1]")
    assert journal.replay("run").verdict == "match"
    word[0] = "edited"
    assert journal.replay("run").verdict == "drift"


def test_a_file_that_the_run_made_after_looking_for_it(journal, reader):
    def read():
        seen = Path("seen.txt").read_text() if os.path.exists("seen.txt") else ""
        Path("seen.txt").write_text("seen")
        return seen

    reader(read)
    assert_names(journal.replay("run"), "seen.txt")


def test_a_database_that_the_run_changed(journal, reader):
    def read():
        with closing(sqlite3.connect("memory.db")) as database, database:
            database.execute("CREATE TABLE IF NOT EXISTS notes (text)")
            notes = database.execute("SELECT text FROM notes").fetchall()
            database.execute("INSERT INTO notes VALUES ('a private note')")
            database.execute("SELECT text FROM notes").fetchall()
        return notes

    reader(read)
    assert_names(journal.replay("run"), "memory.db")
    assert "private note" not in str(journal.show("run")._recording.noted("accesses"))


def test_a_change_that_makes_no_difference(journal, reader):
    Path("orders.json").write_text("[1]")
    reader(lambda: len(Path("orders.json").read_text()))
    Path("orders.json").write_text("[2]")
    assert journal.replay("run").verdict == "match"


def test_edited_settings_and_files_of_its_own_making_still_drift(journal, reader):
    def read():
        Path("draft.txt").write_text(Path("agent.yaml").read_text())
        with closing(sqlite3.connect("log.db")) as database, database:
            database.execute("CREATE TABLE IF NOT EXISTS runs (text)")
            database.execute("INSERT INTO runs VALUES ('one')")
        return Path("draft.txt").read_text()

    Path("agent.yaml").write_text("tone: kind")
    reader(read)
    Path("agent.yaml").write_text("tone: curt")
    assert journal.replay("run").verdict == "drift"
