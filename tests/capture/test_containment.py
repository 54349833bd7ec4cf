"""A rerun's writes go to a private copy, which the agent reads back."""

import asyncio
import csv
import io
import json
import logging
import os
import shelve
import sqlite3
import subprocess
import sys
import tempfile
import threading
from contextlib import closing
from os import remove
from pathlib import Path

import pytest

import runback
from runback.core.policy import containment
from tests.support.writing import tree
from tests.viewer.reading import Visitor

look = runback.step(name="look")(lambda: 1)


def changes(report):
    return {os.path.relpath(write.path): write.change for write in report.contained}


def replay_of(journal, work):
    """Records an agent that does nothing, and replays it as one that does the work. Returns the
    report and the work's result, after checking that no real file has changed."""
    results = []

    def agent():
        look()
        if results:
            results.append(work())

    runback.agent(agent)()
    results.append(None)
    before = tree()
    report = journal.replay("last")
    assert tree() == before
    return report, results[-1]


def rows(database="ledger.db"):
    with closing(sqlite3.connect(database)) as connection:
        return [amount for (amount,) in connection.execute("SELECT amount FROM ledger")]


def ledger(name="ledger.db", mode="DELETE", **options):
    connection = sqlite3.connect(name, **options)
    connection.execute(f"PRAGMA journal_mode = {mode}")
    connection.executescript("CREATE TABLE ledger (amount); INSERT INTO ledger VALUES (1)")
    return connection


def test_the_report_says_what_happened_to_each_file(journal):
    for name in ("log", "old", "script", "read"):
        Path(name).write_text("real")
    ledger().close()

    def work():
        with open("log", "a") as log:
            log.write(" and more")
        remove("old")
        os.chmod("script", 0o700)
        Path("draft").write_text(Path("read").read_text())
        os.rename("draft", "new")
        return Path("log").read_text(), sorted(os.listdir()), rows(), log.name

    report, seen = replay_of(journal, work)
    listing = ["ledger.db", "log", "new", "read", "script", "store"]
    assert (report.verdict, seen) == ("match", ("real and more", listing, [1], "log"))
    expected = {"log": "written", "old": "removed", "script": "metadata", "new": "created"}
    assert changes(report) == expected
    assert report.to_json()["contained"][0] == {"path": os.path.abspath("log"), "change": "written"}


def test_an_error_names_the_file_as_the_agent_did(journal):
    def work():
        Path("new").touch()
        with pytest.raises(FileExistsError) as raised:
            os.mkdir("new")
        return str(raised.value)

    assert replay_of(journal, work)[1] == "[Errno 17] File exists: 'new'"


def test_the_agent_can_stand_in_a_new_folder_and_import_from_it(journal, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def work():
        Path("written_in_a_replay.py").write_text("value = 7")
        os.makedirs("a/b")
        os.chdir("a/b")
        Path("../../top").write_text("x")
        return os.getcwd(), __import__("written_in_a_replay").value

    report, seen = replay_of(journal, work)
    assert seen == (str(tmp_path / "a/b"), 7)
    assert (Path.cwd(), changes(report)["top"]) == (tmp_path, "created")


def test_temporary_files_and_devices_work_and_are_not_reported(journal):
    def work():
        Path(os.devnull).write_text("x")
        with tempfile.NamedTemporaryFile(dir="."), tempfile.TemporaryFile(dir="."):
            pass
        with tempfile.TemporaryDirectory(dir=".") as folder:
            Path(folder, "x").touch()
        folder = tempfile.mkdtemp()
        # `FileIO` is not redirected, so like native code it needs a folder that really is there.
        io.FileIO(os.path.join(folder, "x"), "w").close()
        return folder

    report, folder = replay_of(journal, work)
    assert (report.verdict, report.contained, os.path.exists(folder)) == ("match", (), False)


def test_what_gets_past_the_redirection_is_refused(journal):
    report, _ = replay_of(journal, lambda: io.FileIO("raw", "w"))
    assert report.verdict == "unverifiable"
    assert f"changing {os.path.abspath('raw')} was refused" in report.gaps[0].reason
    assert report.gaps[0].path.startswith(__file__)


@pytest.mark.parametrize("name", ["big", "ledger.db"])
def test_a_file_too_large_to_copy_can_be_read_and_is_refused_by_name(journal, monkeypatch, name):
    monkeypatch.setattr(containment, "MAX_COPY_BYTES", 100)
    Path("big").write_text("x" * 101)
    ledger(mode="WAL").close()
    seen = []

    def work():
        seen.append((len(Path("big").read_text()), rows()))
        if name == "big":
            open("big", "a").close()
        with closing(sqlite3.connect(name)) as connection:
            connection.execute("DELETE FROM ledger")

    report, _ = replay_of(journal, work)
    assert (report.verdict, seen) == ("unverifiable", [(101, [1])])
    assert f"{name} was refused: it is too large to copy" in report.gaps[0].reason


def test_files_that_were_open_before_are_contained_for_the_rerun_alone(journal):
    handler = logging.FileHandler("app.log")
    descriptor = os.open("raw", os.O_WRONLY | os.O_CREAT)
    with open("table.csv", "w", newline="") as table, closing(handler):
        writer = csv.writer(table)
        writer.writerow(["before"])
        asked, written = threading.Event(), threading.Event()

        def bystander():
            asked.wait()
            writer.writerow(["bystander"])
            Path("other").write_text("real")
            written.set()

        def agent():
            if look() == 2:
                writer.writerow(["fork"])
                handler.emit(logging.makeLogRecord({"msg": "fork"}))
                os.write(descriptor, b"fork")
                asked.set()
                written.wait()
                return [Path(name).read_text().split() for name in ("table.csv", "app.log", "raw")]

        runback.agent(agent)()
        threading.Thread(target=bystander, daemon=True).start()
        fork = journal.fork("last", at=1, result=2)
        writer.writerow(["after"])
    os.close(descriptor)
    assert fork.outcome.after["value"] == [["before", "fork"], ["fork"], ["fork"]]
    assert Path("table.csv").read_text().split() == ["before", "bystander", "after"]
    assert [Path(name).read_text() for name in ("app.log", "raw", "other")] == ["", "", "real"]


def test_what_a_replay_opened_writes_for_real_afterwards(journal):
    ledger().close()

    def work():
        log, connection = open("log", "a"), sqlite3.connect("ledger.db")  # noqa: SIM115
        log.write("replay")
        with connection:
            connection.execute("INSERT INTO ledger VALUES (2)")
        return log, connection

    _, (log, connection) = replay_of(journal, work)
    with log, closing(connection), connection:
        log.write("real")
        connection.execute("INSERT INTO ledger VALUES (3)")
    assert (Path("log").read_text(), rows()) == ("real", [1, 3])


def test_allowing_effects_ends_containment_at_the_position(journal):
    ledger().close()

    def agent():
        with open("log", "a") as log, closing(sqlite3.connect("ledger.db")) as connection:
            for moment in (10, 20):
                log.write(f"{moment} ")
                with connection:
                    connection.execute("INSERT INTO ledger VALUES (?)", (moment,))
                look()

    runback.agent(agent)()
    fork = journal.fork("last", at=1, result=2, allow_effects=True)
    assert (Path("log").read_text(), rows()) == ("10 20 20 ", [1, 10, 20, 20])
    assert changes(fork) == {"log": "written", "ledger.db": "written"}


@pytest.mark.parametrize("state", ["DELETE", "WAL", "WAL, open", "WAL, killed", "DELETE, killed"])
def test_a_database_is_copied_whole_in_any_state(journal, state):
    mode, _, left = state.partition(", ")
    keeper = ledger(mode=mode)
    keeper.execute("SELECT * FROM ledger").fetchall()
    if left != "open":
        keeper.close()
    if left == "killed":
        crash = """import os, sqlite3
db = sqlite3.connect("ledger.db", isolation_level=None)
db.executescript("UPDATE ledger SET amount = 1.0; PRAGMA cache_size = 1; BEGIN;")
db.execute("INSERT INTO ledger VALUES (zeroblob(500000))")
os._exit(0)"""
        subprocess.run([sys.executable, "-c", crash], check=True)
        assert len(list(Path().glob("ledger.db-*"))) > 0

    def work():
        with closing(sqlite3.connect("file:ledger.db?mode=rw", uri=True)) as connection, connection:
            connection.execute("INSERT INTO ledger VALUES (2)")
        return rows()

    report, seen = replay_of(journal, work)
    keeper.close()
    assert (seen, changes(report)) == ([1, 2], {"ledger.db": "written"})


def test_attach_and_vacuum_into_reach_the_copy(journal):
    ledger().close()
    ledger("other.db").close()

    def work():
        with closing(sqlite3.connect(":memory:")) as connection:
            connection.execute("ATTACH ? AS one", ("ledger.db",))
            connection.executescript("""
                -- attach 'nothing' as a comment
                attach database 'other' || '.db' as two;
                INSERT INTO two.ledger VALUES ('; ATTACH x AS y');
                INSERT INTO one.ledger SELECT * FROM two.ledger;
                VACUUM one INTO 'backup.db'""")
        return rows("backup.db")

    report, seen = replay_of(journal, work)
    assert seen == [1, 1, "; ATTACH x AS y"]
    assert changes(report) == {
        "ledger.db": "written",
        "other.db": "written",
        "backup.db": "created",
    }


def test_a_connection_from_before_the_replay_keeps_its_settings(journal):
    sqlite3.register_converter("shouted", bytes.upper)
    with closing(ledger(detect_types=sqlite3.PARSE_COLNAMES)) as connection:
        connection.row_factory = sqlite3.Row
        connection.create_function("twice", 1, lambda value: 2 * value)
        cursor = connection.cursor()

        def work():
            with connection:
                cursor.execute("INSERT INTO ledger VALUES (twice('a'))")
            cursor.execute("SELECT amount AS 'amount [shouted]' FROM ledger")
            return [row["amount"] for row in cursor], rows()

        assert replay_of(journal, work)[1] == ([b"1", b"AA"], [1, "aa"])
        cursor.execute("INSERT INTO ledger VALUES (3)")
        connection.commit()
    assert rows() == [1, 3]


def test_a_pool_serves_each_replay_a_fresh_copy_and_then_the_real_database(journal):
    sqlalchemy = pytest.importorskip("sqlalchemy")
    ledger(mode="WAL").close()
    engine = sqlalchemy.create_engine("sqlite:///ledger.db")

    def pay():
        with engine.begin() as connection:
            connection.execute(sqlalchemy.text("INSERT INTO ledger VALUES (2)"))
        return rows()

    assert [replay_of(journal, pay)[1] for _ in range(2)] == [[1, 2], [1, 2]]
    assert (pay(), rows()) == ([1, 2], [1, 2])
    engine.dispose()


def test_aiosqlite_s_thread_writes_where_its_caller_does(journal):
    aiosqlite = pytest.importorskip("aiosqlite")
    ledger().close()

    async def connect():
        return await aiosqlite.connect("ledger.db")

    async def pay(connection):
        await connection.execute("INSERT INTO ledger VALUES (2)")
        await connection.commit()
        await connection.close()

    async def work():
        await pay(earlier)
        await pay(await connect())
        return rows()

    earlier = asyncio.run(connect())
    assert replay_of(journal, lambda: asyncio.run(work()))[1] == [1, 2, 2]


def test_a_shelf_is_contained(journal):
    with shelve.open("memory") as memory:
        memory["count"] = 1

    def work():
        with shelve.open("memory") as memory:
            memory["count"] += 1
        with shelve.open("memory", "r") as memory:
            return memory["count"]

    assert replay_of(journal, work)[1] == 2


def test_an_undo_is_real_through_what_the_replay_before_it_opened(journal):
    ledger().close()

    @runback.agent
    def agent():
        with open("log", "a") as log, closing(sqlite3.connect("ledger.db")) as connection:

            def enter(amount):
                log.write(f"{amount} ")
                with connection:
                    connection.execute("INSERT INTO ledger VALUES (?)", (amount,))

            enter(2)
            runback.effect(name="pay", undo=lambda *_: enter(-3))(lambda: enter(3))()

    agent()
    assert journal.rollback("last").status == "done"
    assert (Path("log").read_text(), rows()) == ("2 3 -3 ", [1, 2, 3, -3])


def test_the_replay_inside_a_rollback_does_not_bring_a_removed_database_back(journal):
    @runback.agent
    def agent():
        ledger().close()
        runback.effect(name="pay", undo=lambda *_: None)(lambda: 1)()

    agent()
    remove("ledger.db")
    assert (journal.rollback("last").status, tree()) == ("done", {})


def test_the_viewer_names_what_a_fork_wrote(journal, cli):
    runback.agent(lambda: Path("<answer>").write_text(str(look())))()
    fork = journal.fork("last", at=1, result=2)
    cli("export", fork.id, "-o", "fork.html")
    assert "&lt;answer&gt; (written)" in Path("fork.html").read_text()
    assert "<answer> (written)" in Visitor(journal).get(f"/runs/{fork.id}").text


@pytest.mark.slow
def test_a_check_that_looks_at_a_file_which_the_fork_changed_has_no_verdict(journal, write):
    connection = ledger(check_same_thread=False)

    @runback.agent
    def agent():
        Path("answer.txt").write_text(str(look()))
        with connection:
            connection.execute("INSERT INTO ledger VALUES (2)")

    agent()
    run, answer = journal.show("last").id, Path("answer.txt")
    write("helper.py", "print(open('answer.txt').read())")
    write("ok.sh", "test -s answer.txt")
    python = f"{sys.executable} -c"
    verdicts = {
        lambda _: bool(answer.read_text()): "unverifiable",
        lambda _: os.path.exists("answer.txt"): "unverifiable",
        lambda _: bool(connection.execute("SELECT * FROM ledger").fetchall()): "unverifiable",
        lambda fork: bool(fork["steps"]): "pass",
        "grep -q 1 answer.txt": "unverifiable",
        "sh ok.sh": "unverifiable",
        f"{python} 'import helper'": "unverifiable",
        f"{python} 'import json, sys; json.load(sys.stdin)'": "pass",
    }
    with closing(connection):
        for check, verdict in verdicts.items():
            found = journal.fork(run, at=1, result=2, check=check).check
            assert (found["before"], found["after"]) == ("pass", verdict), check
            assert verdict == "pass" or "changed only in a private copy" in found["reason"]


AGENT = """
    import atexit, pathlib, sys, runback
    atexit.register(pathlib.Path("last words").write_text, "x")
    with open(sys.argv[1], "a") as log:
        log.write(str(runback.step(name="look")(lambda: 1)()))
"""


@pytest.mark.slow
def test_the_commands_name_what_was_contained(cli, write):
    write("agent.py", AGENT)
    cli("record", "--id", "run", "python", "agent.py", "log")
    before, log = tree(), os.path.abspath("log")
    assert f"private copy only: {log} (written)" in cli("replay", "run").stderr
    fork = json.loads(cli("fork", "run", "--at", 1, "--result", 2, "--json").stdout)
    assert [Path(write["path"]).name for write in fork["contained"]] == ["log", "last words"]
    assert tree() == before


def test_a_write_to_the_original_workspace_goes_to_the_scratch_copy(journal, tmp_path):
    (tmp_path / "project").mkdir()
    notes = tmp_path / "project" / "notes"
    notes.write_text("start")

    @runback.agent(workspace=str(notes.parent))
    def agent():
        notes.write_text(f"{notes.read_text()} {look()}")
        return notes.read_text()

    agent()
    run = journal.show("last").id
    assert journal.replay(run).verdict == "match"
    assert journal.fork(run, at=1, result=2).outcome.after["value"] == "start 2"
    assert notes.read_text() == "start 1"
