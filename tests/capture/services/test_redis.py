import asyncio
import shutil
import subprocess

import pytest

import runback
from runback.runtime.base.context import unrecorded
from tests.support.postgres import free_port

redis = pytest.importorskip("redis")

PASSWORD = "open sesame 4711"


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    if not shutil.which("redis-server"):
        pytest.skip("Redis is not installed")
    port = free_port()
    options = ["--port", str(port), "--bind", "127.0.0.1", "--save", "", "--requirepass", PASSWORD]
    folder = tmp_path_factory.mktemp("redis")
    with subprocess.Popen(["redis-server", *options], cwd=folder, stdout=subprocess.PIPE) as server:
        assert any(b"Ready to accept" in line for line in server.stdout)
        yield port
        server.kill()


@pytest.fixture
def client(port):
    return lambda cls=redis.Redis, **options: cls(
        host="127.0.0.1", port=port, password=PASSWORD, **options
    )


@pytest.fixture(autouse=True)
def admin(client):
    with client() as admin:
        admin.flushall()
        admin.config_resetstat()
        yield admin


choose = runback.step(name="choose")(lambda: "a")


@pytest.mark.parametrize("options", [{}, {"decode_responses": True, "protocol": 2}])
def test_a_replay_gives_the_same_without_a_connection(client, admin, replays, steps, options):
    def agent():
        r = client(**options)
        seen = [r.incr("n"), r.hset("h", mapping={"a": 1}), r.hgetall("h"), r.get("missing")]
        seen += [r.zadd("z", {"a": 1.5}), r.zrange("z", 0, -1, withscores=True)]
        with pytest.raises(redis.ResponseError) as error:
            r.lpush("n", 1)
        seen += [str(error.value), r.pipeline().incr("n").get("n").execute()]
        seen += [r.pipeline(transaction=False).get("n").llen("n").execute(raise_on_error=False)]
        seen += [r.eval("return 1", 0), list(r.scan_iter("h"))]
        return repr(seen)

    assert "WRONGTYPE" in replays(agent)
    assert admin.get("n") == b"2" and admin.info("stats")["total_connections_received"] == 1
    names = "INCRBY! HSET! HGETALL GET ZADD! ZRANGE LPUSH! transaction! pipeline EVAL! SCAN"
    assert steps() == [f"redis.{name}" for name in names.split()]


def test_a_lock_and_a_watch_are_replayed(client, admin, replays):
    def double(pipeline):
        value = int(pipeline.get("n"))
        pipeline.multi()
        pipeline.set("n", value * 2)

    def agent():
        r = client()
        with r.lock("lock", timeout=5):
            r.set("n", 2)
            return r.transaction(double, "n")

    assert replays(agent) == [True]
    assert admin.get("n") == b"4"


@pytest.mark.slow
def test_passwords_are_not_stored(client, replays, stored):
    def agent():
        r = client()
        with pytest.raises(redis.AuthenticationError):
            r.auth("hunter2 hunter2")
        return r.auth(PASSWORD), r.config_set("masterauth", "swordfish")

    assert replays(agent) == (True, True)
    assert not any(secret in stored() for secret in (PASSWORD, "hunter2", "swordfish"))


def test_a_key_in_a_value_is_redacted(client, admin, replays, journal, monkeypatch):
    monkeypatch.setenv("SERVICE_API_KEY", "k3y-0123456789abcdef")
    admin.set("key", "k3y-0123456789abcdef")
    assert replays(lambda: client().get("key")) == b"k3y-0123456789abcdef"
    assert "k3y-" not in repr(journal.show("last", 1).output)


def test_a_fork_reads_from_the_selected_database_and_withholds_writes(client, admin, journal):
    client(db=3).mset({"a": "first", "b": "second"})
    seen = []

    def agent():
        r = client(decode_responses=True)
        r.select(3)
        seen.append(r.get(choose()))
        r.rpush("log", seen[-1])

    runback.agent(agent)()
    assert journal.fork("last", at="choose", result="b").status == "stopped"
    assert seen == ["first", "second"]
    assert client(db=3).lrange("log", 0, -1) == [b"first"]


def test_a_replayed_watch_also_protects_a_live_read_of_another_client(client, admin, journal):
    admin.set("n", 1)
    divisors = [1, 0]
    ask = runback.step(name="ask", kind="model")(lambda: 1 / divisors.pop())

    def agent():
        r = client()
        with r.pipeline() as pipeline:
            pipeline.watch("n")
            pipeline.get("other")
            ask()
            value = int(r.get("n"))
            with unrecorded():
                admin.set("n", 5)
            pipeline.multi()
            with pytest.raises(redis.WatchError):
                pipeline.set("n", value + 1).execute()

    with pytest.raises(ZeroDivisionError):
        runback.agent(agent)()
    assert journal.resume("last").status == "ok"
    assert admin.get("n") == b"5"


def subscribe(r):
    with r.pubsub() as messages:
        messages.subscribe("news")
        messages.get_message(timeout=1)


def multi_by_hand(r):
    for command in ("MULTI", "INCR n", "EXEC"):
        r.execute_command(*command.split())


@pytest.mark.parametrize("use", [subscribe, multi_by_hand])
def test_what_is_not_recorded_is_a_gap(client, admin, journal, use):
    def agent():
        r = client()
        r.ping()
        use(r)

    runback.agent(agent)()
    before = admin.get("n")
    assert journal.show("last").gaps[0].kind == "network"
    assert journal.replay("last").verdict == "unverifiable"
    assert admin.get("n") == before


def test_inside_a_tool_it_is_no_step(client, replays, steps):
    replays(lambda: runback.effect(name="count")(lambda: client().pipeline().incr("n").execute())())
    assert steps() == ["count!"]


def test_the_async_client_is_replayed_and_forked(client, admin, journal):
    admin.mset({"a": "first", "b": "second"})

    async def agent():
        async with client(redis.asyncio.Redis, decode_responses=True) as r:
            async with r.lock("lock"), r.pipeline() as pipeline:
                await pipeline.watch("n")
                await pipeline.get("n")
                pipeline.multi()
                counted = await pipeline.incr("n").execute()
            return [*counted, await r.get(choose())]

    assert asyncio.run(runback.agent(agent)()) == [1, "first"]
    assert journal.replay("last").verdict == "match"
    assert journal.fork("last", at="choose", result="b").outcome.after["value"] == [1, "second"]
    assert admin.get("n") == b"1"


@pytest.mark.slow
@pytest.mark.parametrize(("meanwhile", "expected"), [(1, b"2"), (5, b"10")])
def test_a_watch_that_was_open_at_a_kill_still_protects(
    port, admin, killed, journal, meanwhile, expected
):
    admin.set("n", 1)
    killed(f"""
        import redis
        from crashing import crash

        def double(pipeline):
            value = int(pipeline.get("n"))
            pipeline.multi()
            pipeline.incr("times")
            crash()
            pipeline.set("n", value * 2)

        redis.Redis("127.0.0.1", {port}, password={PASSWORD!r}).transaction(double, "n")
    """)
    admin.set("n", meanwhile)
    assert journal.resume("r").status == "ok"
    assert admin.mget("n", "times") == [expected, b"1"]


@pytest.mark.slow
def test_a_kill_during_a_pipeline_waits_for_a_person(port, admin, killed, journal):
    killed(f"""
        import redis
        from crashing import crash
        r = redis.Redis("127.0.0.1", {port}, password={PASSWORD!r})
        r.set_response_callback("INCRBY", lambda reply: crash() or reply)
        r.pipeline().incr("n").incr("m").execute()
        r.set("done", 1)
    """)
    assert journal.resume("r").status == "waiting"
    journal.settle("r", 1, [1, 1])
    assert journal.resume("r").status == "ok"
    assert admin.mget("n", "m", "done") == [b"1", b"1", b"1"]


@pytest.mark.parametrize(("command", "expected"), [("incrby", ["repeated_effect"]), ("set", [])])
def test_a_sweep_raises_the_errors_of_the_client(client, admin, journal, command, expected):
    errors = set()

    @runback.agent
    def agent():
        for _ in range(2):
            try:
                return getattr(client(), command)("n", 5)
            except redis.RedisError as error:
                errors.add(type(error))

    agent()
    found = journal.sweep("last", faults="error,lost_answer", agent=agent, jobs=1)
    assert errors == {redis.ConnectionError, redis.TimeoutError}
    assert [finding.kind for finding in found.findings] == expected
    assert (found.not_covered, admin.get("n")) == ((), b"5")
