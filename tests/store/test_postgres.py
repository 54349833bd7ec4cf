"""What only a store on a server can run into."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import runback
from benchmarks.failover.servers import until
from benchmarks.postgres import under_restarts
from runback.core.log.entries import Note
from runback.store import addresses, locate, open_store
from runback.store.database import Concurrent, Conflict
from runback.store.reader import load
from runback.store.relay import RelayClient, RelayServer
from runback.store.writer import Writer
from tests.support.postgres import PASSWORD, Cluster, connect, free_port, require_binaries
from tests.support.wires import Wire

look = runback.step(name="look")(lambda n: n)
one = runback.agent(name="one")(lambda: look(1))
ADD = "INSERT INTO experiments VALUES (?, ?, ?)"
RAISE = [("UPDATE experiments SET started = started + 1 WHERE id <> ?", ("MARKER",))]


@pytest.fixture
def wire(postgres):
    with Wire(postgres) as wire, closing(open_store(wire.url).database):
        yield wire


@pytest.fixture
def counter(wire):
    """A database in which `RAISE` counts how often it was applied."""
    database = open_store(wire.url).database
    database.write([(ADD, ("count", 0, b""))])
    return database


@pytest.fixture(scope="module")
def cluster():
    """For tests that restart a server, make roles, or read its files."""
    require_binaries()
    with Cluster() as own:
        yield own


def count(database):
    return database.read("SELECT started FROM experiments")[0][0]


@pytest.mark.parametrize("how", ["request", "reply", "late"])
def test_a_write_lands_once_wherever_the_connection_drops(wire, counter, how):
    wire.cut(b"MARKER", how)
    counter.write(RAISE)
    if how == "late":
        wire.deliver()
    assert (wire.cuts, count(counter)) == (1, 1)


@pytest.mark.parametrize("how", ["request", "reply"])
def test_a_rivals_entry_is_not_taken_for_ones_own_though_the_bytes_are_equal(postgres, wire, how):
    one.with_options(id="r", store=postgres)()
    recording = load(open_store(postgres), "r")
    ours, rival = (Writer.reopen(open_store(url), recording) for url in (wire.url, postgres))
    fenced = []

    def commit(writer):
        writer.add(Note("MARKER", recording.opening.launch))
        try:
            writer.commit()
        except runback.Error:
            fenced.append(writer)

    wire.cut(b"MARKER", how, then=lambda: commit(rival))
    commit(ours)
    assert fenced == [ours if how == "request" else rival]


def test_a_write_that_was_given_up_cannot_land_once_the_store_has_been_read(
    wire, counter, monkeypatch
):
    monkeypatch.setenv("RUNBACK_STORE_PATIENCE", "0.05")
    wire.cut(b"MARKER", "late", then=lambda: setattr(wire, "is_down", True))
    with pytest.raises(runback.Error, match="cannot be reached"):
        counter.write(RAISE)
    wire.is_down = False
    assert count(counter) == 0
    wire.deliver()
    assert count(counter) == 0


def test_a_process_that_freezes_in_a_large_write_holds_nobody_up_for_long(wire, monkeypatch):
    monkeypatch.setattr("runback.store.postgres.engine._STALLED_SECONDS", 0.1)
    database = open_store(wire.url).database
    wire.cut(b"MARKER", "halfway")
    database.write([(ADD, ("count", 0, bytes(20_000))), *RAISE])
    assert (wire.cuts, count(database)) == (1, 1)


def test_a_commit_that_no_standby_has_is_not_acknowledged(cluster):
    def wait_for(standby):
        admin.execute(f"ALTER SYSTEM SET synchronous_standby_names = '{standby}'")
        admin.execute("SELECT pg_reload_conf()")

    def waiting(statement):
        found = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep' AND query LIKE %s"
        return until("a wait", lambda: admin.execute(found, [statement]).fetchone(), 30)

    database = open_store(f"{cluster.url}?schema=replicated").database
    is_over = threading.Event()
    database.write([])
    with ThreadPoolExecutor() as pool, connect(cluster.url) as admin:
        try:
            wait_for("nobody")
            writing = pool.submit(write_until_held, database, is_over)
            admin.execute("SELECT pg_cancel_backend(%s)", waiting("COMMIT"))
            is_over.set()
            assert waiting("UPDATE commits%") and not writing.done()
        finally:
            is_over.set()
            wait_for("")
    writing.result()


def write_until_held(database, is_over):
    """A new setting takes a moment to reach every process of the server."""
    while not is_over.is_set():
        database.write([])


def test_ctrl_c_in_an_agents_process_waits_for_the_launchers_write(wire, counter):
    main = threading.get_ident()
    with (
        closing(RelayServer(counter)) as relay,
        closing(RelayClient("there", relay.path)) as relayed,
    ):
        wire.cut(b"MARKER", "request", then=lambda: signal.pthread_kill(main, signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            relayed.write(RAISE)
        assert count(relayed) == 1
        with pytest.raises(Conflict):
            relayed.write(Concurrent([(ADD, ("count", 0, b""))]))
        relay.close()
        with pytest.raises(runback.Error, match="has ended"):
            relayed.size()


def test_with_the_database_away_no_effect_starts_and_the_run_goes_on_later(wire, monkeypatch):
    monkeypatch.setenv("RUNBACK_STORE_PATIENCE", "0.05")
    paid, outages = [], [True]
    pay = runback.effect(name="pay")(lambda n: paid.append(n))

    @runback.agent
    def errand():
        pay(1)
        wire.is_down = bool(outages and outages.pop())
        pay(2)

    agent = errand.with_options(id="r", store=wire.url)
    with pytest.raises(runback.Error, match="cannot be reached"):
        agent()
    assert paid == [1]
    wire.is_down = False
    open_store(wire.url).database.write([("UPDATE runs SET expires = 1", ())])
    agent()
    assert paid == [1, 2]


def test_writers_ride_out_restarts_and_crashes(cluster):
    _, restarts = under_restarts(cluster, runs=96, processes=2, threads=4, seconds_up=0.1, most=2)
    assert "immediate" in restarts


def test_threads_share_the_pool(postgres, postgres_server):
    database = open_store(f"{postgres}&pool=2&application_name=pooled-{os.getpid()}").database
    with closing(database), ThreadPoolExecutor(8) as pool, connect(postgres_server) as outside:
        list(pool.map(lambda n: database.write([(ADD, (str(n), n, b""))]), range(40)))
        asked = "SELECT 1 FROM pg_stat_activity WHERE application_name = %s"
        assert len(outside.execute(asked, [f"pooled-{os.getpid()}"]).fetchall()) == 2


def test_a_servers_defaults_do_not_weaken_a_session_and_libpqs_variables_hold(
    postgres, monkeypatch
):
    weak = "-c synchronous_commit=off -c default_transaction_isolation=serializable"
    monkeypatch.setenv("PGOPTIONS", weak)
    monkeypatch.setenv("PGAPPNAME", "billing")
    database = open_store(postgres).database
    database.write([])
    names = "synchronous_commit", "transaction_isolation", "application_name"
    settings = [database.read("SELECT current_setting(?)", [name])[0][0] for name in names]
    assert settings == ["on", "read committed", "billing"]


def test_of_several_hosts_the_primary_is_taken_wherever_they_are_named(monkeypatch):
    pytest.importorskip("psycopg")
    from runback.store.postgres.connection import _options

    def wanted(url):
        return _options(addresses.parse(url)).get("target_session_attrs")

    monkeypatch.setenv("PGHOST", "a,b")
    assert [wanted(f"postgresql://{hosts}/d") for hosts in ("", "c,d", "c")] == [
        *("primary", "primary", None)
    ]


def test_a_tag_that_cannot_be_indexed_is_named_as_the_cause(postgres):
    with pytest.raises(runback.Error) as refusal:
        one.with_options(store=postgres, tags={"for": os.urandom(2000).hex()})()
    assert "a tag of more than" in refusal.value.hint
    one.with_options(store=postgres, tags={"for": os.urandom(1300).hex()})()


def test_the_agents_own_use_of_psycopg_is_a_gap_outside_a_step(postgres, postgres_server):
    with connect(postgres_server) as own:
        ask = runback.step(name="ask")(lambda: own.execute("SELECT 1").fetchone())
        for id, body in (("inside", ask), ("outside", lambda: bool(own.execute("SELECT 1")))):
            runback.agent(name="asker")(lambda: body()).with_options(id=id, store=postgres)()  # noqa: B023
    gaps = {run.id: str(run.gaps) for run in runback.Journal(postgres).runs()}
    assert "PostgreSQL" in gaps["outside"] and "PostgreSQL" not in gaps["inside"]


def test_the_password_reaches_no_output_file_or_agent(cluster, cli, write, tmp_path):
    write(
        "agent.py",
        """
        import os, pathlib, sys, runback
        files = [p for p in pathlib.Path(os.environ["TMPDIR"]).rglob("*") if p.is_file()]
        seen = repr([dict(os.environ), runback.Journal(sys.argv[1]), *map(open, files)])
        seen += repr([file.read_bytes() for file in files])
        print(len(files) > 1, "cret-of" in seen, "psycopg" in sys.modules)
        """,
    )
    (temporary := tmp_path / "temporary").mkdir()
    url = f"{cluster.url}?schema=secrets"
    variables = {"TMPDIR": str(temporary), "RUNBACK_TEST_POSTGRES": ""}
    journal, options = runback.Journal(url), {"env": variables}
    done = cli("record", "--store", url, "python", "agent.py", journal.url, **options)
    assert done.stdout == "True False False\n"

    echo = runback.step(name="echo")(lambda text: text)
    runback.agent(lambda text: echo(text)).with_options(store=url)(url)
    stored = [journal.describe(run) for run in journal.runs()]
    assert PASSWORD not in f"{done.stderr} {stored} {journal!r} {addresses.parse(url)!r}"


def test_the_password_is_found_in_the_environment_for_a_job_that_names_the_store(cluster):
    url = f"{cluster.url}?schema=named"
    script = f"import runback; runback.Journal({locate(url)!r}).runs()"
    subprocess.run([sys.executable, "-c", script], env={"RUNBACK_STORE": url}, check=True)


@pytest.mark.parametrize(
    ("given", "place", "password"),
    [
        ("postgres://u:p%2Fw@h/d", "postgresql://u@h/d", "p/w"),
        ("postgresql://u:a@b?#:c@h:1,[::1]:2/d", "postgresql://u@h:1,[::1]:2/d", "a@b?#:c"),
        ("postgresql:///d?password=x&host=/run", "postgresql:///d?host=/run", "x"),
        ("postgresql://h?pass%77ord=x&sslpassword=y&pool=1", "postgresql://h?pool=1", "x"),
    ],
)
def test_a_place_is_the_url_without_its_secrets(given, place, password):
    address = addresses.parse(given)
    assert (address.place, address.secrets["password"]) == (place, password)
    assert locate(place) == place


@pytest.mark.parametrize(
    "given",
    [
        *("postgresql://u:hun/ter2@h/d", "postgresql://u:12/hunter2@h/d", "mysql://u:hunter2@h"),
        *("postgresql://h/d?password=a&hunter2", "postgresql:/u:hunter2@h", "postgresql://u:hunter2"),
        *("host=h password=hunter2", "postgresql://u:hunter2@h?schema=a;b", "u:hunter2@h://"),
        *("postgresql://u:hunter2@h?pool=0", "postgresql://u:hunter2@h/\udcff"),
    ],
)  # fmt: skip
def test_a_bad_url_is_refused_and_not_repeated(given):
    with pytest.raises(runback.Error) as refusal:
        runback.Journal(given)
    assert "ter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda url: url.replace(PASSWORD, "hunter2"), "password authentication failed"),
        (lambda url: f"{url}_not", 'database "postgres_not" does not exist'),
        (lambda url: f"{url}?colour=red", "colour"),
        (lambda url: f"{url}?port={free_port()}", "Connection refused"),
        (lambda url: f"{url}?schema=pg_catalog", "holds tables, and no store"),
    ],
)
def test_a_store_out_of_reach_takes_one_line(cluster, monkeypatch, spoil, cause):
    monkeypatch.setenv("RUNBACK_STORE_PATIENCE", "0.05")
    with pytest.raises(runback.Error, match=cause) as refusal:
        runback.Journal(spoil(cluster.url)).runs()
    assert not any(part in refusal.value.message for part in ("\n", PASSWORD, "hunter2"))


def test_a_missing_extra_names_the_install_command(cli, write, tmp_path):
    write("absent/psycopg.py", "raise ImportError('No module named psycopg')")
    url, environment = "postgresql://127.0.0.1:1/x", {"PYTHONPATH": str(tmp_path / "absent")}
    done = cli("runs", "--store", url, env=environment, code=2)
    assert done.stderr.endswith("Install it with: pip install 'runback[postgres]'\n")


def test_the_roles_that_the_docs_describe(cluster):
    def as_role(role):
        return f"{cluster.url.replace('//runback:', f'//{role}:')}?schema=roles"

    with connect(cluster.url) as admin:
        for role in ("keeper", "agents", "readers"):
            admin.execute(f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}'")
        admin.execute("""
            CREATE SCHEMA roles AUTHORIZATION keeper;
            GRANT USAGE ON SCHEMA roles TO agents, readers;
            ALTER DEFAULT PRIVILEGES FOR ROLE keeper IN SCHEMA roles
                GRANT SELECT, INSERT, UPDATE, DELETE ON TABLES TO agents;
            ALTER DEFAULT PRIVILEGES FOR ROLE keeper IN SCHEMA roles
                GRANT SELECT ON TABLES TO readers""")
    keeper, agents, readers = (runback.Journal(as_role(r)) for r in ("keeper", "agents", "readers"))
    one.with_options(store=keeper.url)()
    one.with_options(id="r", store=agents.url)()
    assert readers.check().ok and readers.replay("r", agent=one).verdict == "match"
    with pytest.raises(runback.Error, match="permission denied"):
        readers.pin("r")
    assert "only the role that owns" in agents.erase("r").unfinished[0]
    assert keeper.erase("r").unfinished == ()


def test_erasure_reaches_the_tables_files_once_no_reader_needs_them(cluster, monkeypatch):
    from runback.store.postgres import vacuuming

    def is_on_disk():
        reader.execute("CHECKPOINT")
        files = (file for file in (cluster.data / "base").rglob("*") if file.is_file())
        return any(b"Ada Lovelace" in file.read_bytes() for file in files)

    monkeypatch.setattr(vacuuming, "_READERS_SECONDS", 0.5)
    journal = runback.Journal(f"{cluster.url}?schema=erasing")
    for id in "rs":
        one.with_options(id=id, store=journal.url, tags={"for": "Ada Lovelace"})()
    with connect(cluster.url) as reader:
        reader.execute("ANALYZE erasing.runs, erasing.tags, erasing.entries")
        reader.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        assert "another process is reading" in journal.erase(["r", "s"]).unfinished[0]
        reader.execute("COMMIT")
        assert is_on_disk()
        monkeypatch.undo()
        assert journal.erase(["r", "s"]).unfinished == ()
        assert not is_on_disk()
