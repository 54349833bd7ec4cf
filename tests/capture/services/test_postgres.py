import asyncio
import datetime as dt
import ipaddress
import uuid
from decimal import Decimal

import pytest

import runback
from tests.support.postgres import PASSWORD

psycopg = pytest.importorskip("psycopg")
from psycopg import sql  # noqa: E402
from psycopg.rows import dict_row  # noqa: E402
from psycopg.types.json import Jsonb  # noqa: E402
from psycopg.types.range import Range  # noqa: E402
from psycopg.types.string import TextLoader  # noqa: E402

from runback.capture.services.postgres.sql import Role, meaning_of  # noqa: E402


@pytest.fixture
def connections(monkeypatch, db):
    """Counts the connections that libpq opens."""
    opened, attempts = [], psycopg.conninfo.conninfo_attempts
    monkeypatch.setattr(
        "psycopg.connection.conninfo_attempts", lambda given: opened.append(1) or attempts(given)
    )
    return opened


def pg(*names):
    return [f"postgres.{name}" for name in names]


choose = runback.step(name="choose")(lambda: "a")
INSERT = "INSERT INTO notes (text) VALUES (%s)"
VALUES = [
    *(1, 2**40, 1.5, Decimal("1.10"), True, None, "it's \\ é", b"\x00\xff'", uuid.UUID(int=7)),
    *(dt.date(2020, 1, 2), dt.time(1, 2), dt.timedelta(days=1, seconds=2), [1, 2], ["a", None]),
    *(dt.datetime(2020, 1, 2, tzinfo=dt.UTC), [dt.datetime(2020, 1, 2, tzinfo=dt.UTC)]),
    *(ipaddress.ip_address("10.0.0.1"), Range(dt.date(2020, 1, 1), dt.date(2020, 2, 1))),
    Jsonb({"a": [1]}),
]


@pytest.mark.parametrize("cursor", ["text", "binary", "client"])
def test_a_replay_gives_the_same_types_without_a_connection(db, replays, connections, cursor):
    def agent():
        factory = psycopg.ClientCursor if cursor == "client" else None
        with psycopg.connect(db.url, row_factory=dict_row, cursor_factory=factory) as connection:
            connection.execute("SET TIME ZONE 'Asia/Tokyo'")
            connection.adapters.register_loader("inet", TextLoader)
            query = "SELECT " + ", ".join(f"%s AS c{n}" for n in range(len(VALUES)))
            found = connection.execute(query, VALUES, binary=cursor == "binary")
            composed = sql.SQL("SELECT {} AS {}").format("a\\'b", sql.Identifier('x"y'))
            return repr(
                [
                    *(found.fetchall(), found.description, found.rowcount, found.statusmessage),
                    connection.execute(composed).fetchone(),
                    *(connection.info.server_version, connection.info.transaction_status),
                ]
            )

    unrecorded = agent()
    assert "Asia/Tokyo" in unrecorded
    assert replays(agent) == unrecorded
    assert len(connections) == 2


def test_writes_errors_and_savepoints_are_replayed(db, replays, steps, stored):
    def agent():
        notices = []
        with psycopg.connect(db.url) as connection:
            connection.add_notice_handler(lambda notice: notices.append(notice.message_primary))
            cursor = connection.cursor()
            cursor.executemany(INSERT + " RETURNING id", [["a"], ["b"]], returning=True)
            ids = [cursor.fetchone(), cursor.nextset() and cursor.fetchone()]
            with pytest.raises(psycopg.errors.UniqueViolation) as error, connection.transaction():
                cursor.executemany(INSERT, [["c"], ["a"], ["d"]])
            cursor.executemany(INSERT, [["e"], ["f"]])
            connection.execute("DROP TABLE IF EXISTS missing")
            return ids, error.value.diag.constraint_name, str(error.value), cursor.rowcount, notices

    ids, constraint, message, count, notices = replays(agent)
    assert (ids, constraint, count) == ([(1,), (2,)], "notes_text_key", 2)
    assert "already exists" in message and "does not exist" in notices[0]
    assert db.notes() == ["a", "b", "e", "f"]
    assert steps() == pg(
        *("connect", "BEGIN", "INSERT!", "SAVEPOINT", "INSERT!", "ROLLBACK", "RELEASE"),
        *("INSERT!", "DROP!", "COMMIT!"),
    )
    assert PASSWORD not in stored()


def test_a_failed_login_is_replayed_and_no_password_is_stored(db, replays, stored):
    def agent():
        with pytest.raises(psycopg.OperationalError) as refused:
            psycopg.connect(db.url, password="hunter2 hunter2")
        with psycopg.connect(db.url) as connection, pytest.raises(psycopg.errors.UndefinedObject):
            connection.execute("ALTER ROLE missing PASSWORD 'swordfish'")
        with psycopg.connect(db.url) as connection, pytest.raises(psycopg.errors.SyntaxError):
            connection.execute("ALTER ROLE missing PASSWORD $$swordfish$$ oops")
        return str(refused.value)

    assert "password authentication failed" in replays(agent)
    assert "ALTER ROLE" in stored()
    assert "hunter2" not in stored() and "swordfish" not in stored()


def test_a_lost_connection_is_replayed(db, replays):
    def agent():
        connection = psycopg.connect(db.url)
        with pytest.raises(psycopg.OperationalError) as error:
            connection.execute("SELECT pg_terminate_backend(pg_backend_pid())")
        return type(error.value).__name__, connection.broken

    assert replays(agent) == ("AdminShutdown", True)


def test_a_fork_reads_with_the_sessions_settings_and_withholds_writes(db, journal, connections):
    seen = []

    def agent():
        with psycopg.connect(db.url) as connection:
            connection.execute("SET application_name = 'kept'")
            connection.commit()
            connection.execute("SET application_name = 'discarded'")
            connection.rollback()
            text = choose()
            query = "SELECT %s, current_setting('application_name')"
            seen.append(connection.execute(query, [text]).fetchone())
            connection.execute(INSERT, [text])

    runback.agent(agent)()
    run = journal.show("last")
    assert journal.fork(run, at="choose", result="b").status == "stopped"
    assert (seen, db.notes(), len(connections)) == ([("a", "kept"), ("b", "kept")], ["a"], 2)
    assert journal.fork(run, at="choose", result="b", allow_effects=True).status == "ok"
    assert db.notes() == ["a", "b"]
    assert journal.replay("last").verdict == "match"


@pytest.mark.parametrize("autocommit", [True, False])
def test_a_forks_read_cannot_write(db, journal, autocommit):
    db.admin.execute(
        "CREATE FUNCTION sly() RETURNS int LANGUAGE sql AS "
        "'INSERT INTO notes (text) VALUES (random()) RETURNING id';"
        "CREATE VIEW innocent AS SELECT sly()"
    )

    def agent():
        with psycopg.connect(db.url, autocommit=autocommit) as connection:
            connection.execute("SELECT %s FROM innocent WHERE sly > 0", [choose()])

    runback.agent(agent)()
    with pytest.raises(runback.Error, match="seemed to be a read"):
        journal.fork("last", at="choose", result="b")
    assert len(db.notes()) == 1


def test_a_fork_with_effects_commits_all_of_a_transaction_or_none(db, journal):
    def agent(early):
        with psycopg.connect(db.url) as connection:
            connection.execute(INSERT, [f"{choose()} first"] if early else ["fixed"])
            if not early:
                connection.execute(INSERT, [choose()])
            connection.execute("UPDATE notes SET text = text || '+'")

    runback.agent(agent)(True)
    assert journal.fork("last", at="choose", result="b", allow_effects=True).status == "ok"
    assert db.notes() == ["a first++", "b first+"]

    runback.agent(agent)(False)
    before = db.notes()
    with pytest.raises(runback.Error, match="only a part of the transaction"):
        journal.fork("last", at="choose", result="b", allow_effects=True)
    assert db.notes() == before


def test_a_fork_can_be_given_rows_and_a_live_replay_finds_changed_ones(db, journal):
    def agent():
        with psycopg.connect(db.url) as connection:
            return connection.execute("SELECT id, text FROM notes").fetchall()

    runback.agent(agent)()
    run = journal.show("last")
    assert journal.replay(run, live=True).drifts == ()
    db.admin.execute(INSERT, ["new"])
    assert [drift.step for drift in journal.replay(run, live=True).drifts] == [3]
    fork = journal.fork(run, at="postgres.SELECT", result=[[7, "given"]])
    assert "given" in repr(fork.outcome.after) and fork.status == "ok"


def test_a_tool_may_share_the_connection(db, journal, replays, steps):
    def agent():
        with psycopg.connect(db.url) as connection:

            @runback.step(name="look")
            def look(text):
                query = "SELECT %s, current_setting('application_name')"
                return connection.execute(query, [text], prepare=True).fetchone()

            connection.execute("SET application_name = 'shared'")
            connection.commit()
            seen = look(choose())
            count = connection.execute("SELECT count(*) FROM notes").fetchone()
            connection.rollback()
            return [*seen, *count]

    assert replays(agent) == ["a", "shared", 0]
    assert steps()[4:] == ["choose", "look", *pg("SELECT", "ROLLBACK")]
    assert journal.fork("last", at="choose", result="b").outcome.after["value"] == [
        "b",
        "shared",
        0,
    ]


def copy(connection):
    with connection.cursor().copy("COPY notes (text) FROM STDIN") as rows:
        rows.write_row(["copied"])


def server_cursor(connection):
    with connection.cursor("named") as cursor:
        cursor.execute("SELECT 1").fetchall()


def pipeline(connection):
    with connection.pipeline():
        connection.execute(INSERT, ["piped"])


def listen(connection):
    connection.execute("LISTEN news")


def stream(connection):
    list(connection.cursor().stream("SELECT 1"))


@pytest.mark.parametrize("use", [copy, server_cursor, pipeline, listen, stream])
def test_what_is_not_recorded_is_a_gap(db, journal, connections, use):
    def agent():
        with psycopg.connect(db.url) as connection:
            use(connection)

    runback.agent(agent)()
    before = db.notes()
    assert journal.show("last").gaps[0].kind == "network"
    assert journal.replay("last").verdict == "unverifiable"
    assert (db.notes(), len(connections)) == (before, 1)


def test_the_async_client_is_replayed_and_forked(db, journal):
    async def agent():
        async with await psycopg.AsyncConnection.connect(db.url) as connection:
            await connection.cursor().executemany(INSERT, [["x"], ["y"]])
            await connection.commit()
            cursor = await connection.execute("SELECT %s, count(*) FROM notes", [choose()])
            return list(await cursor.fetchone())

    assert asyncio.run(runback.agent(agent)()) == ["a", 2]
    assert journal.replay("last").verdict == "match"
    assert journal.fork("last", at="choose", result="b").outcome.after["value"] == ["b", 2]
    assert db.notes() == ["x", "y"]


def test_sqlalchemy_is_replayed_and_forked(db, journal, replays, connections):
    sa, orm = pytest.importorskip("sqlalchemy"), pytest.importorskip("sqlalchemy.orm")

    def agent():
        engine = sa.create_engine(db.url.replace("postgresql:", "postgresql+psycopg:"))
        table = sa.Table("notes", sa.MetaData(), autoload_with=engine)
        note = type("Note", (), {})
        orm.registry().map_imperatively(note, table)
        with orm.Session(engine) as session:
            first = note()
            first.text = "a"
            session.add(first)
            session.commit()
            found = session.scalars(sa.select(table.c.id).where(table.c.text == choose())).all()
            with pytest.raises(sa.exc.IntegrityError) as error:
                session.execute(sa.insert(table).values(text="a"))
        engine.dispose()
        return [found, error.value.orig.sqlstate]

    assert replays(agent) == [[1], "23505"]
    assert len(connections) == 1
    effects = [step.name for step in journal.show("last").steps if step.effect]
    assert effects == pg("INSERT", "COMMIT", "INSERT")
    assert journal.fork("last", at="choose", result="b").outcome.after["value"] == [[], "23505"]


def test_async_sqlalchemy_is_replayed_and_forked(db, journal):
    sa, aio = pytest.importorskip("sqlalchemy"), pytest.importorskip("sqlalchemy.ext.asyncio")

    async def agent():
        engine = aio.create_async_engine(db.url.replace("postgresql:", "postgresql+psycopg:"))
        async with engine.begin() as connection:
            found = await connection.scalar(sa.text("SELECT upper(:text)"), {"text": choose()})
        await engine.dispose()
        return found

    assert asyncio.run(runback.agent(agent)()) == "A"
    assert journal.replay("last").verdict == "match"
    assert journal.fork("last", at="choose", result="b").outcome.after["value"] == "B"


def test_a_pooled_connection_that_a_tool_opened_is_a_gap(db, journal):
    def agent():
        pool = []

        def get():
            pool[:] = pool or [psycopg.connect(db.url, autocommit=True)]
            return pool[0]

        runback.step(name="look")(lambda: get().execute("SELECT 1").fetchone())()
        with get() as connection:
            connection.execute("SELECT 2")

    runback.agent(agent)()
    assert journal.replay("last").verdict == "unverifiable"


@pytest.mark.parametrize(
    ("statement", "role"),
    [
        ("select count(*), lower(a) from t where b in (1) -- delete", Role.READ),
        ("(SELECT 'insert; f(' , $x$ update $x$, E'\\' f(')", Role.READ),
        ("select pg_catalog.version()", Role.READ),
        ("select refund(1)", Role.WRITE),
        ('select "count" (1)', Role.WRITE),
        ("select mine.count(1)", Role.WRITE),
        ("select nextval/**/('s')", Role.WRITE),
        ("select * from t for update", Role.WRITE),
        ("select * into u from t", Role.WRITE),
        ("with d as (delete from t returning *) select * from d", Role.WRITE),
        ("explain analyze insert into t values (1)", Role.WRITE),
        ("select 1; drop table t", Role.WRITE),
        ("set transaction read write; select * from v", Role.WRITE),
        ("frobnicate", Role.WRITE),
        ("select set_config('app.user', $1, false)", Role.SETTING),
        ("insert into t values (1); commit", Role.SCRIPT),
        ("/* /* */ select 1 -- */ delete from t", Role.SCRIPT),
        ("select dblink_exec('other', 'delete from t')", Role.SCRIPT),
        ("insert into t select net.http_post('u')", Role.SCRIPT),
        ("copy t to program 'mail'", Role.SCRIPT),
        ("insert into http_log (a) values (1)", Role.WRITE),
        ("rollback to savepoint a", Role.SAVEPOINT),
    ],
)
def test_a_statement_in_doubt_is_a_write(statement, role):
    assert meaning_of(statement).role is role
