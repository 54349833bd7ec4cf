"""Resuming an agent whose PostgreSQL transaction was open when it failed or was killed."""

import os

import pytest

import runback

psycopg = pytest.importorskip("psycopg")

INSERT = "INSERT INTO notes (text) VALUES (%s)"


class Crash(Exception):
    pass


def failing_once():
    """Returns a read that fails in the recording, and that a resume runs again."""
    calls = []

    @runback.step(name="flaky")
    def flaky():
        calls.append(1)
        if len(calls) == 1:
            raise Crash

    return flaky


def fail_then_resume(journal, db, before, between=None, **options):
    flaky = failing_once()

    def agent():
        with psycopg.connect(db.url) as connection:
            before(connection)
            flaky()
            connection.execute(INSERT, ["last"])

    with pytest.raises(Crash):
        runback.agent(agent)()
    if between:
        db.admin.execute(between)
    return journal.resume("last", **options)


def test_a_resume_does_a_rolled_back_transaction_again(db, journal):
    def before(connection):
        connection.execute(INSERT, ["committed"])
        connection.commit()
        connection.execute(INSERT, ["open"])
        with pytest.raises(psycopg.errors.UniqueViolation), connection.transaction():
            connection.execute(INSERT, ["open"])

    assert fail_then_resume(journal, db, before).status == "ok"
    assert db.notes() == ["committed", "open", "last"]
    assert journal.replay("last").verdict == "match"


def in_a_tool(connection):
    runback.effect(name="add")(lambda: connection.execute(INSERT, ["tool"]).rowcount)()


def with_a_lock(connection):
    connection.execute("SELECT pg_advisory_lock(%s)", [os.getpid()])
    connection.commit()


def with_a_snapshot(connection):
    connection.isolation_level = psycopg.IsolationLevel.SERIALIZABLE
    connection.execute("SELECT count(*) FROM notes")


@pytest.mark.parametrize(
    ("before", "reason"),
    [
        (lambda c: c.execute(INSERT + " RETURNING id", ["a"]), "step 3 gave another result"),
        (with_a_snapshot, "step 3 gave another result"),
        (in_a_tool, "cannot do that part again"),
        (with_a_lock, "advisory lock"),
    ],
)
def test_a_resume_stops_if_it_cannot_do_the_same_again(db, journal, before, reason):
    with pytest.raises(runback.Error, match=reason):
        fail_then_resume(journal, db, before, "INSERT INTO notes (text) VALUES ('other')")
    assert db.notes() == ["other"]


def test_such_a_run_continues_after_a_rollback(db, journal):
    with pytest.raises(runback.Error) as stopped:
        fail_then_resume(journal, db, lambda c: c.execute(INSERT + " RETURNING id", ["a"]))
    assert stopped.value.hint.endswith("--to 2 --partial")
    journal.rollback("last", to=2, partial=True)
    assert journal.resume("last").status == "waiting"
    journal.approve("last", journal.show("last").steps[-1].number, by="ann")
    assert journal.resume("last").status == "ok"
    assert db.notes() == ["a", "last"]


def test_a_resume_does_not_repeat_what_a_tool_committed(db, journal):
    def before(connection):
        connection.execute(INSERT, ["outside"])
        runback.effect(name="commit")(lambda: connection.commit())()

    assert fail_then_resume(journal, db, before).status == "ok"
    assert db.notes() == ["outside", "last"]


def test_a_resume_does_not_skip_to_a_checkpoint_inside_a_transaction(db, journal):
    def before(connection):
        if runback.restore() is None:
            connection.execute(INSERT, ["skipped"])
            runback.checkpoint("half", {"done": True})

    with pytest.raises(runback.Error, match="open at the checkpoint"):
        fail_then_resume(journal, db, before, from_checkpoint=True)
    assert db.notes() == []


@pytest.mark.slow
def test_a_transaction_that_was_open_at_a_kill_is_done_again(db, killed, journal):
    killed(f"""
        import psycopg
        from crashing import crash
        with psycopg.connect({db.url!r}) as connection:
            connection.execute("SET application_name = 'resumed'")
            connection.execute("INSERT INTO notes (text) VALUES ('committed')")
            connection.commit()
            connection.execute("INSERT INTO notes (text) VALUES ('open')")
            crash()
            connection.execute("INSERT INTO notes SELECT 9, current_setting('application_name')")
    """)
    assert db.notes() == ["committed"]
    assert journal.resume("r").status == "ok"
    assert db.notes() == ["committed", "open", "resumed"]


@pytest.mark.slow
@pytest.mark.parametrize("has_committed", [True, False])
def test_a_kill_during_commit_waits_for_a_person(db, killed, journal, has_committed):
    killed(f"""
        import psycopg
        from crashing import crash
        from runback.capture.services.postgres.statements import Statement

        def send(statement, pgconn, send=Statement.send):
            if statement.verb == "COMMIT" and not {has_committed}:
                crash()
            results = yield from send(statement, pgconn)
            if statement.verb == "COMMIT":
                crash()
            return results

        Statement.send = send
        with psycopg.connect({db.url!r}) as connection:
            connection.execute("INSERT INTO notes (text) VALUES ('first')")
            connection.commit()
            connection.execute("INSERT INTO notes (text) VALUES ('second')")
    """)
    assert journal.resume("r").status == "waiting"
    assert db.notes() == (["first"] if has_committed else [])
    journal.settle("r", 4, None if has_committed else runback.NOT_DONE)
    assert journal.resume("r").status == "ok"
    assert db.notes() == ["first", "second"]
