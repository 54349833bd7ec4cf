import os
import signal

import pytest

import runback
from tests.support.postgres import connect


@pytest.fixture
def replays(journal):
    """Records an agent, checks that it replays to a match, and returns what it returned."""

    def replays(agent):
        result = runback.agent(agent)()
        assert journal.show("last").gaps == ()
        replay = journal.replay("last")
        assert (replay.verdict, replay.first_mismatch, replay.gaps) == ("match", None, ())
        return result

    return replays


@pytest.fixture
def steps(journal):
    """The name of each step of a run, with an exclamation mark if the step is an effect."""

    def steps(run="last"):
        return [s.name + ("!" if s.effect else "") for s in journal.show(run).steps]

    return steps


@pytest.fixture
def stored(journal):
    """Everything that the last run stores, as text."""

    def stored():
        run = journal.show("last")
        values = [(step.input, step.output, step.error, step.facts) for step in run.steps]
        return repr([run, values])

    return stored


CRASH = """
import os, signal
def crash():
    if not os.environ.get("SURVIVE"):
        os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def killed(cli, write, monkeypatch):
    """Records a script as the run `r`. Its `crash()` is a `kill -9`, in the recording only."""

    def killed(source):
        write("crashing.py", CRASH)
        write("agent.py", source)
        cli("record", "--id", "r", "python", "agent.py", code=128 + signal.SIGKILL)
        monkeypatch.setenv("SURVIVE", "1")

    return killed


class Database:
    """A schema of the test's own, with an empty table `notes`."""

    def __init__(self, server):
        self.schema = f"agent_{os.urandom(6).hex()}"
        separator = "&" if "?" in server else "?"
        self.url = f"{server}{separator}options=-csearch_path%3D{self.schema}"
        self.admin = connect(self.url)
        self.admin.execute(f"CREATE SCHEMA {self.schema}")
        self.admin.execute("CREATE TABLE notes (id serial PRIMARY KEY, text text UNIQUE)")

    def notes(self):
        return [text for (text,) in self.admin.execute("SELECT text FROM notes ORDER BY id")]


@pytest.fixture
def db(postgres_server):
    database = Database(postgres_server)
    yield database
    database.admin.execute(f"DROP SCHEMA {database.schema} CASCADE")
    database.admin.close()
