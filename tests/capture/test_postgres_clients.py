"""A PostgreSQL driver's sockets belong to libpq, where Python's audit events do not reach."""

import asyncio
import importlib.util
import os

import pytest

import runback
from tests.support.postgres import PASSWORD, Cluster, connect, require_binaries


@pytest.fixture
def earlier(postgres_server):
    """A connection from before the run, and a table that starts empty."""
    with connect(postgres_server) as connection:
        connection.execute(f"CREATE TABLE {TABLE} (text text)")
        yield connection
        connection.execute(f"DROP TABLE {TABLE}")


# Parallel test processes share the server.
TABLE = f"entries_{os.getpid()}"
INSERT = f"INSERT INTO {TABLE} VALUES ('x')"


def with_a_new_connection(url, earlier):
    with connect(url) as connection:
        connection.execute(INSERT)


def with_the_earlier_connection(url, earlier):
    earlier.execute(INSERT)


def with_an_async_connection(url, earlier):
    async def insert():
        async with await pytest.importorskip("psycopg").AsyncConnection.connect(url) as connection:
            await connection.execute(INSERT)

    asyncio.run(insert())


WAYS = [with_a_new_connection, with_the_earlier_connection, with_an_async_connection]


def count(connection):
    return connection.execute(f"SELECT count(*) FROM {TABLE}").fetchone()[0]


@pytest.mark.parametrize("insert", WAYS)
def test_a_use_that_is_no_step_is_noted_then_refused(
    journal, postgres_server, earlier, insert, monkeypatch
):
    if insert is not with_the_earlier_connection:
        # A new connection is a step, except in a run that an earlier version recorded.
        monkeypatch.setattr("runback.runtime.base.environment.CAPTURE_VERSION", 0)
        monkeypatch.setattr("runback.capture.versions.CAPTURE_VERSION", 0)
    plan = runback.step(name="plan")(lambda: 1)
    runback.agent(lambda: (plan(), insert(postgres_server, earlier)))()
    run = journal.show("last")
    noted = [gap for gap in run.gaps if gap.kind == "network"]
    assert "a connection to PostgreSQL at " in noted[0].reason and ".py:" in noted[0].path
    assert "s3cret" not in str(run.gaps)

    replay, fork = journal.replay(run), journal.fork(run, at="plan", result=2)
    assert (replay.verdict, fork.status) == ("unverifiable", "stopped")
    assert replay.gaps[0].reason == fork.gaps[0].reason == f"{noted[0].reason} was refused"
    assert count(earlier) == 1


def test_a_live_read_of_a_fork_may_use_it(journal, earlier):
    read = runback.step(name="read")(lambda: count(earlier))
    runback.agent(lambda: read())()
    assert journal.show("last").gaps == ()
    earlier.execute(INSERT)
    assert journal.fork("last", at="read", refresh="read").outcome.after["value"] == 1


@pytest.mark.slow
def test_psycopg2_is_refused_at_a_unix_socket_too(cli, write):
    driver = "psycopg2"
    # Once psycopg2 is imported, every later run in this process would note it as a native client.
    if not importlib.util.find_spec(driver):
        pytest.skip(f"{driver} is not installed")
    require_binaries()
    with Cluster(unix_socket_directories=".") as cluster:
        place = f"host={cluster.data} port={cluster.port} user=runback dbname=postgres"
        write(
            "agent.py",
            f"""
            import {driver}, runback
            runback.step(name="plan")(lambda: 1)()
            connection = {driver}.connect({place!r})
            connection.cursor().execute("CREATE TABLE IF NOT EXISTS {TABLE} (text text)")
            connection.cursor().execute({INSERT!r})
            connection.commit()
            """,
        )
        login = {"PGPASSWORD": PASSWORD}
        cli("record", "--id", "r", "python", "agent.py", env=login)
        replay = cli("replay", "r", code=3, env=login)
        fork = cli("fork", "r", "--at", "plan", "--result", "2", code=3, env=login)
        for done in (replay, fork):
            told = done.stdout + done.stderr
            assert "agent.py:4: a connection to PostgreSQL" in " ".join(told.split())
        with connect(cluster.url) as connection:
            assert count(connection) == 1
