"""A resume, a rollback and a replay of agents that use files and SQLite outside their steps."""

import asyncio
import itertools
import json
import os
import shutil
import socket
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest

import runback
from runback.capture.outside.tracker import AccessTracker
from runback.core.errors import NeedsConsent

CLERK = Path(__file__).parents[1] / "support" / "clerk.py"
ORDERS = ["order 0", "order 1", "order 2"]


def column(database, query):
    with closing(sqlite3.connect(database)) as connection:
        return [row[0] for row in connection.execute(query)]


def lines(path):
    return Path(path).read_text().splitlines()


def assert_each_entry_once():
    assert lines("counter.txt") == ["1"]
    assert lines("ledger.txt") == ORDERS
    turns = [line for turn in range(3) for line in (f"paid order {turn}", f"turn {turn}")]
    assert lines("held.txt") == ["start", *turns]
    assert lines("output.csv") == ["turn,paid", "0,0", "1,1", "2,2"]
    assert column("ledger.db", "SELECT name FROM entries") == ORDERS
    assert column("ledger.db", "SELECT name FROM payments") == ORDERS
    assert column("batch.db", "SELECT turn FROM turns") == [0, 1, 2]
    assert os.listdir("notes") == ["ids.json"]
    assert json.loads(Path("notes/ids.json").read_text()) == [1, 2, 3]
    assert lines("thoughts.txt") == ["thought-0 thought-1 thought-2"]


@pytest.fixture
def clerk(journal, monkeypatch, tmp_path):
    """Records the agent, or resumes it, and gives the run's status."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))

    def clerk(kill_at="", id="run"):
        monkeypatch.setenv("KILL_AT", kill_at)
        return journal.record([sys.executable, str(CLERK)], id=id).status

    return clerk


@pytest.mark.parametrize("kills", [["pay order 1", "committed 1"], ["flushed 0", "inserted 1"]])
def test_an_agent_that_is_killed_twice_makes_each_write_once(clerk, kills):
    for kill_at in kills:
        assert clerk(kill_at) != "ok"
    assert clerk() == "ok"
    assert_each_entry_once()


@pytest.mark.slow
def test_an_agent_that_is_killed_anywhere_makes_each_write_once(clerk, monkeypatch, tmp_path):
    for number in itertools.count(1):
        (folder := tmp_path / str(number)).mkdir()
        monkeypatch.chdir(folder)
        if clerk(str(number), id=f"run-{number}") == "ok":
            break
        assert clerk(id=f"run-{number}") == "ok"
        assert_each_entry_once()
    assert number == 31


class Interruption:
    """A step that is interrupted, as by Ctrl-C, the first time that it is asked for a value."""

    def __init__(self, at):
        self.at = at

        @runback.step
        def think(value):
            if value == self.at:
                self.at = None
                raise KeyboardInterrupt
            return value

        self.think = think


def test_a_connection_and_a_file_from_before_the_run(cut_short):
    think = Interruption(at=2).think
    with closing(sqlite3.connect("ledger.db")) as database, open("held.txt", "a") as held:
        database.execute("CREATE TABLE entries (id INTEGER PRIMARY KEY, turn INTEGER)")

        @runback.agent
        def agent():
            ids = []
            for turn in range(4):
                think(turn)
                insert = "INSERT INTO entries (turn) VALUES (?) RETURNING id"
                ids += database.execute(insert, (turn,)).fetchone()
                database.commit()
                held.write(f"{turn}\n")
            return ids

        assert agent.with_options(id=cut_short(agent))() == [1, 2, 3, 4]
    assert column("ledger.db", "SELECT turn FROM entries") == [0, 1, 2, 3]
    assert lines("held.txt") == ["0", "1", "2", "3"]


def test_each_task_makes_its_writes_once(journal):
    stop = ["a passing error"]

    @runback.step
    async def think(name, turn):
        await asyncio.sleep(0.002)
        if (name, turn) == ("b", 2) and stop:
            raise RuntimeError(stop.pop())

    async def work(name):
        for turn in range(4):
            await think(name, turn)
            with open("ledger.txt", "a") as ledger:
                ledger.write(f"{name}{turn}\n")

    @runback.agent
    async def agent():
        async with asyncio.TaskGroup() as group:
            for name in "ab":
                group.create_task(work(name))

    with pytest.raises(ExceptionGroup):
        asyncio.run(agent.with_options(id="run")())
    assert journal.resume("run").status == "ok"
    assert sorted(lines("ledger.txt")) == [f"{name}{turn}" for name in "ab" for turn in range(4)]


def test_after_an_approval_what_was_cleared_away_is_made_again(journal, write):
    write("runback.toml", "[tools.pay]\napproval = true\n")

    @runback.effect
    def pay():
        return Path("work/draft.txt").read_text()

    @runback.agent
    def agent():
        os.mkdir("work")
        try:
            Path("work/draft.txt").write_text("draft")
            with open("ledger.txt", "a") as ledger:
                ledger.write("asked\n")
            return pay()
        finally:
            shutil.rmtree("work")
            with open("ledger.txt", "a") as ledger:
                ledger.write("left\n")

    with pytest.raises(runback.Waiting):
        agent.with_options(id="run")()
    journal.approve("run", 1, by="ana")
    assert agent.with_options(id="run")() == "draft"
    assert lines("ledger.txt") == ["asked", "left", "left"]
    assert not os.path.exists("work")


def test_a_folder_that_is_gone_is_made_again(journal, cut_short):
    think = Interruption(at=1).think

    @runback.agent
    def agent():
        os.makedirs("out/drafts", exist_ok=True)
        Path("out/drafts/plan.txt").write_text("plan")
        think(0)
        think(1)
        return Path("out/drafts/plan.txt").read_text()

    run = cut_short(agent)
    shutil.rmtree("out")
    assert journal.resume(run).outcome["value"] == "plan"


def test_a_finished_step_that_runs_again_changes_nothing(journal, cut_short):
    think, ask = Interruption(at=1).think, runback.step(lambda: "hi", name="ask", kind="model")
    address = []

    @runback.agent
    def agent():
        with closing(sqlite3.connect("ledger.db")) as database, open("held.txt", "a") as held:
            database.execute("CREATE TABLE entries (name)")

            @runback.step
            def research():
                ask()
                with database, open("ledger.txt", "a") as ledger:
                    database.execute("INSERT INTO entries VALUES ('found')")
                    ledger.write("found\n")
                    held.write("found\n")
                for place in address:
                    socket.create_connection(place).close()

            research()
            think(1)

    run = cut_short(agent)
    with socket.create_server(("127.0.0.1", 0)) as server:
        address.append(server.getsockname())
        with pytest.raises(runback.Diverged, match=r"a connection to .* would be repeated"):
            journal.resume(run)
    address.clear()
    assert journal.resume(run).status == "ok"
    assert column("ledger.db", "SELECT name FROM entries") == ["found"]
    assert lines("ledger.txt") == lines("held.txt") == ["found"]


def test_a_recording_without_notes_is_contained_until_it_has_caught_up(journal, monkeypatch):
    think, failing = Interruption(at=1).think, [True]

    @runback.agent
    def agent():
        for turn in range(3):
            think(turn)
            with open("ledger.txt", "a") as ledger:
                ledger.write(f"{turn}\n")
        if failing:
            raise RuntimeError(failing.pop())

    monkeypatch.setattr(AccessTracker, "note", lambda *_, **__: 0)  # As earlier versions recorded.
    with pytest.raises(KeyboardInterrupt):
        agent.with_options(id="run")()
    with pytest.raises(RuntimeError):
        agent.with_options(id="run")()
    assert lines("ledger.txt") == ["0", "1", "2"]
    with pytest.raises(NeedsConsent, match=r"any write to ledger.txt that followed its last step"):
        journal.resume("run")


def test_only_connecting_outside_a_step_needs_no_consent_to_resume(journal):
    failing = [True]

    @runback.agent
    def agent():
        with closing(sqlite3.connect("shop.db")):
            runback.step(name="think")(lambda: 1)()
            if failing:
                raise RuntimeError(failing.pop())

    with pytest.raises(RuntimeError):
        agent.with_options(id="run")()
    assert journal.resume("run").status == "ok"


def test_a_resume_that_drifts_changes_nothing(journal, cut_short):
    think, first = Interruption(at=2).think, [0]

    @runback.agent
    def agent():
        with closing(sqlite3.connect("ledger.db")) as database:
            database.execute("CREATE TABLE IF NOT EXISTS turns (turn)")
            try:
                for turn in range(first[0], 3):
                    database.execute("INSERT INTO turns VALUES (?)", (turn,))
                    think(turn)
            finally:
                database.commit()
                Path("last.txt").write_text(str(turn))

    run, first[0] = cut_short(agent), 1
    with pytest.raises(runback.Diverged):
        journal.resume(run)
    assert column("ledger.db", "SELECT turn FROM turns") == [0, 1, 2]
    assert lines("last.txt") == ["2"]


def test_a_read_that_cannot_be_given_again_stops_the_resume(journal, cut_short):
    think = Interruption(at=1).think
    Path("state.bin").write_bytes(b"\0old")

    @runback.agent
    def agent():
        state = Path("state.bin").read_bytes()
        Path("state.bin").write_bytes(b"\0new")
        think(0)
        think(1)
        return state

    run = cut_short(agent)
    with pytest.raises(runback.Diverged, match=r"test_outside_steps.py:\d+: .*state.bin.*yes=True"):
        journal.resume(run)
    assert journal.resume(run, yes=True).status == "ok"


def test_a_connection_outside_steps_needs_consent(journal, cut_short):
    think, started = Interruption(at=1).think, []
    with socket.create_server(("127.0.0.1", 0)) as server:

        @runback.agent
        def agent():
            started.append(socket.create_connection(server.getsockname()).close())
            think(1)

        run = cut_short(agent)
        for resume in (agent.with_options(id=run), lambda: journal.resume(run)):
            with pytest.raises(NeedsConsent, match=r"127.0.0.1:\d+ \(.*test_outside_steps.py:\d+"):
                resume()
        assert len(started) == 1
        assert journal.resume(run, yes=True).status == "ok"


@pytest.mark.slow
@pytest.mark.parametrize(("name", "code"), [("ledger.txt", 2), ("agent.log", 0)])
def test_a_kill_among_more_writes_than_are_synced_needs_consent(cli, write, name, code):
    source = f"""
        import os, runback
        runback.step(lambda: 1, name="think")()
        for number in range(60):
            with open({name!r}, "a") as file:
                file.write("line\\n")
        if "KILL" in os.environ:
            os.kill(os.getpid(), 9)
    """
    command = sys.executable, write("agent.py", source)
    cli("record", "--", *command, env={"KILL": "1"}, code=137)
    refusal = cli("resume", "last", code=code).stderr
    assert ("ledger.txt than can be followed" in refusal) == bool(code)
    assert "agent.py:5" in refusal


@pytest.mark.slow
@pytest.mark.parametrize("was_made", [False, True])
def test_a_kill_during_a_commit(cli, write, was_made):
    source = f"""
        import os, sqlite3, sys, time, runback
        database = sqlite3.connect("ledger.db")
        database.execute("CREATE TABLE entries (name)")
        runback.step(lambda: 1, name="think")()
        database.execute("INSERT INTO entries VALUES ('once')")

        def kill_if(is_due):
            if is_due and "KILL" in os.environ:
                os.kill(os.getpid(), 9)

        time.sleep(0.02)  # So that the commit shows in the time of the file.
        database.set_trace_callback(lambda sql: kill_if(sql == "COMMIT" and not {was_made}))
        sys.setprofile(lambda *_: kill_if(not database.in_transaction))
        database.commit()
    """
    cli("record", "--", "python", write("agent.py", source), env={"KILL": "1"}, code=137)
    refusal = cli("resume", "last", code=2 if was_made else 0).stderr
    assert ("may or may not have been made (" in refusal) == was_made
    assert column("ledger.db", "SELECT name FROM entries") == ["once"]


def test_a_workspace_gets_each_write_once(journal, tmp_path):
    failing = [True]

    @runback.step
    def think(turn, before):
        with open("work/ledger.txt", "a") as ledger:
            ledger.write(f"tool {turn}\n")

    @runback.agent(workspace=tmp_path / "work")
    def agent():
        for turn in range(3):
            think(turn, Path("work/ledger.txt").read_text())
            with open("work/ledger.txt", "a") as ledger:
                ledger.write(f"loop {turn}\n")
            if turn == 1 and failing:
                raise RuntimeError(failing.pop())

    os.mkdir("work")
    Path("work/ledger.txt").touch()
    with pytest.raises(RuntimeError):
        agent.with_options(id="run")()
    assert journal.resume("run").status == "ok"
    assert lines("work/ledger.txt") == [f"{who} {n}" for n in range(3) for who in ("tool", "loop")]


def test_a_rollback_changes_only_what_its_undos_change(journal):
    @runback.agent
    def agent():
        with closing(sqlite3.connect("ledger.db")) as database, open("held.txt", "a") as held:
            database.execute("CREATE TABLE entries (name)")
            Path("report.txt").write_text("the agent's")

            def cancel(call):
                database.execute("DELETE FROM entries WHERE name = ?", call.args)
                database.commit()
                held.write(f"cancelled {call.args[0]}\n")

            @runback.effect(undo=cancel)
            def book(name):
                database.execute("INSERT INTO entries VALUES (?)", (name,))
                database.commit()

            for name in ("a", "b"):
                with database:
                    database.execute("INSERT INTO entries VALUES (?)", (f"before {name}",))
                held.write(f"booking {name}\n")
                book(name)

    agent.with_options(id="run")()
    Path("report.txt").write_text("a person's")
    before = Path("ledger.db").read_bytes()
    assert journal.rollback("run", to=2, dry_run=True).status == "planned"
    assert Path("ledger.db").read_bytes() == before
    assert journal.rollback("run", to=2).status == "done"
    assert column("ledger.db", "SELECT name FROM entries") == ["before a", "a", "before b"]
    assert lines("held.txt") == ["booking a", "booking b", "cancelled b"]
    assert journal.resume("run").status == "ok"
    assert column("ledger.db", "SELECT name FROM entries") == ["before a", "a", "before b", "b"]
    assert lines("held.txt") == ["booking a", "booking b", "cancelled b"]
    assert lines("report.txt") == ["a person's"]
