import fcntl
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

import runback
from runback.store import open_store
from tests.support.stores import sql

PAYING = """
import os, signal, runback

@runback.effect(undo=lambda call: None)
def pay(number):
    with open("paid", "a") as paid:
        paid.write(f"{number} {os.path.getsize(os.environ['LOG'])}\\n")

@runback.agent
def agent():
    for number in range(10):
        pay(number)
    if not os.path.exists("was killed"):
        os.kill(os.getpid(), signal.SIGKILL)

agent.with_options(id="r")()
"""


@pytest.fixture
def killed(journal, write, monkeypatch):
    """The log of a run that was killed after ten payments, and its size at each of them."""
    log = Path(journal.url, "journal.db-wal")
    monkeypatch.setenv("LOG", str(log))
    assert subprocess.run([sys.executable, write("agent.py", PAYING)]).returncode == -9
    write("was killed", "")
    return log, [int(line.split()[1]) for line in payments()]


def payments():
    return Path("paid").read_text().splitlines()


def flip(file, at):
    data = bytearray(file.read_bytes())
    data[at] ^= 1
    file.write_bytes(data)


def test_a_run_that_lost_its_tail_is_damaged_and_cannot_go_on(journal, killed):
    log, sizes = killed
    flip(log, sizes[5] - 100)
    assert [(each.run, "lost its latest" in each.what) for each in journal.check().damage] == [
        ("r", True)
    ]
    for go_on in (journal.resume, journal.rollback):
        with pytest.raises(runback.Error, match="lost its latest entries"):
            go_on("r")
    assert len(payments()) == 10
    Path(journal.url, "journal.db-ends").unlink()
    assert journal.check().ok


def test_a_run_that_was_lost_whole_is_not_started_again(journal, killed):
    flip(killed[0], 100)
    assert "1 of its runs are missing" in journal.check().damage[0].what
    with pytest.raises(runback.Error, match="lost the latest 1 of its runs"):
        runback.agent(lambda: None).with_options(id="r")()


def test_a_power_cut_and_a_restored_backup_raise_no_alarm(journal, tmp_path):
    look, ends, earlier = runback.step(name="look")(len), Path(journal.url, "journal.db-ends"), []

    @runback.agent
    def agent():
        look("a")
        earlier.append(ends.read_bytes())
        look("b")

    agent()
    whole = ends.read_bytes()
    for unsynced in (earlier[0], b"", bytes(len(whole)), whole[:-3], whole[:-9] + b"\xff" * 9):
        ends.write_bytes(unsynced)
        assert journal.check().ok
    (tmp_path / "restored").mkdir()
    sql(journal, "VACUUM INTO ?", str(tmp_path / "restored/journal.db"))
    report = runback.Journal(tmp_path / "restored").check()
    assert (report.ok, report.runs) == (True, 1)


def test_an_empty_database_is_damage_and_its_log_is_kept(journal):
    os.mkdir(journal.url)
    Path(journal.url, "journal.db").touch()
    Path(journal.url, "journal.db-wal").write_bytes(b"the latest entries")
    assert [each.what for each in journal.check().damage] == ["journal.db is empty"]
    with pytest.raises(runback.Error, match="is empty"):
        runback.agent(lambda: None)()
    assert Path(journal.url, "journal.db-wal").read_bytes() == b"the latest entries"


def test_a_store_whose_making_was_cut_short_or_whose_database_was_deleted_starts_anew(journal):
    os.mkdir(journal.url)
    for name in ("journal.db", "journal.db-new"):
        Path(journal.url, name).touch()
    for _ in range(2):
        runback.agent(lambda: None)()
        assert (journal.check().ok, len(journal.runs())) == (True, 1)
        open_store(journal.url).database.close()
        Path(journal.url, "journal.db").unlink()


def test_no_other_process_can_write_during_a_commit_or_a_checkpoint(journal):
    runback.agent(lambda: None)()
    database, locked = open_store(journal.url).database, []

    def try_to_lock(statement):
        if statement.startswith(("COMMIT", "UPDATE", "VACUUM", "PRAGMA wal_checkpoint")):
            with open(Path(journal.url, "journal.db-ends")) as other:
                try:
                    fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    locked.append(False)
                except BlockingIOError:
                    locked.append(True)

    database._connection.set_trace_callback(try_to_lock)
    database.write([("UPDATE runs SET pause = 0", ())])
    database.write([("DELETE FROM doomed", ())] * 2)
    database.compact(is_erasure=True)
    try_to_lock("COMMIT")
    assert locked == [True, True, True, True, False]


@pytest.mark.parametrize("kind", ["nfs4", "fuse.sshfs"])
def test_a_store_on_a_network_gives_up_its_log_for_good(journal, tmp_path, monkeypatch, kind):
    def has_log():
        with closing(sqlite3.connect(tmp_path / "moved/journal.db")) as database:
            return database.execute("PRAGMA journal_mode").fetchone() == ("wal",)

    runback.agent(lambda: None)()
    open_store(journal.url).database.close()
    shutil.copytree(journal.url, tmp_path / "moved")
    assert has_log()
    device, read_bytes = tmp_path.stat().st_dev, Path.read_bytes
    mounts = f"1 1 {os.major(device)}:{os.minor(device)} / / rw - {kind} host:/ rw\n".encode()
    with monkeypatch.context() as patch:
        patch.setattr(
            Path, "read_bytes", lambda p: mounts if p.name == "mountinfo" else read_bytes(p)
        )
        assert len(runback.Journal(tmp_path / "moved").runs()) == 1
    open_store(tmp_path / "moved").database.close()
    assert runback.Journal(tmp_path / "moved").check().ok
    assert not has_log()


@pytest.mark.slow
def test_a_fenced_fork_writes_to_a_store_without_a_log(cli, write, journal):
    write("agent.py", "import runback\nprint(runback.step(name='look')(len)('a'))")
    runback.agent(lambda: None)()
    open_store(journal.url).database.close()
    sql(journal, "PRAGMA journal_mode = DELETE")
    cli("record", "python", "agent.py")
    assert "7" in cli("fork", "last", "--at", "1", "--result", "7").stdout
    assert (journal.check().ok, sql(journal, "PRAGMA journal_mode")) == (True, [("delete",)])
