import http.client
import json
import multiprocessing
import socket
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest

import runback


def fetch(url):
    with socket.create_connection(("127.0.0.1", urlsplit(url).port)) as connection:
        connection.sendall(b"POST / HTTP/1.0\r\n\r\n")
        return connection.recv(12)


HERE = f"{__file__}:{fetch.__code__.co_firstlineno + 1}"
look = runback.step(name="look")(lambda: 1)


def kinds(gaps):
    return [gap.kind for gap in gaps if "is loaded" not in gap.reason]


def test_an_unsupported_client_is_a_gap_and_is_refused_with_its_line(journal, server):
    @runback.agent
    def agent():
        look()
        try:
            fetch(server.url)
        except Exception:
            return "swallowed"
        return look()

    agent()
    assert (set(kinds(journal.show("last").gaps)), journal.show("last").gaps[0].path) == (
        {"network"},
        HERE,
    )
    replay = journal.replay("last")
    assert (replay.verdict, replay.gaps[0].path, replay.guard) == ("unverifiable", HERE, "python")
    for at in (1, 2):
        assert journal.fork("last", at=at, result=2).gaps[0].path == HERE
    assert len(server.connections) == 1
    assert journal.fork("last", at=1, result=2, allow_effects=True).status == "ok"
    assert len(server.connections) == 2


def test_inside_a_step_any_client_will_do(journal, server):
    ask = runback.step(name="ask")(lambda n: fetch(server.url))
    runback.agent(lambda: ask(look()))()
    assert (kinds(journal.show("last").gaps), journal.replay("last").verdict) == ([], "match")
    assert journal.fork("last", at=1, result=2).status == "ok"
    assert len(server.received) == 2


def test_a_connection_from_before_the_run_is_guarded_too(journal, server):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    connection.connect()
    ask = lambda: (connection.send(b"HEAD / HTTP/1.1\r\n\r\n"), connection.sock.recv(999))  # noqa: E731
    ask()
    runback.agent(ask)()
    assert (journal.replay("last").verdict, len(server.received)) == ("unverifiable", 2)


LOOP_AS_ON_WINDOWS = """
    import _socket, asyncio, importlib, socket, sys

    # Without this function, as on Windows, `socket` connects a pair on the loopback interface.
    del _socket.socketpair
    importlib.reload(socket)
    older_loop = asyncio.new_event_loop()
    import runback

    look = runback.step(name="look")(lambda: 1)

    async def main():
        assert asyncio.get_running_loop()._csock.family == socket.AF_INET
        return await asyncio.to_thread(look)

    def use_a_pair():
        one, other = socket.socketpair()
        with one, other:
            one.sendall(b"x")
            return other.recv(1)

    @runback.agent
    def agent():
        return asyncio.run(main()), older_loop.run_until_complete(main()), use_a_pair()

    agent()
    journal = runback.Journal()
    print(journal.show("last").gaps, journal.replay("last", agent=agent).verdict)
    print(journal.fork("last", agent=agent, at=1, result=2).status)
"""


def test_an_event_loop_may_wake_itself_over_the_loopback_interface(write):
    printed = subprocess.check_output([sys.executable, write("agent.py", LOOP_AS_ON_WINDOWS)])
    assert printed.split() in ([b"[]", b"match", b"ok"], [b"()", b"match", b"ok"])


def test_a_process_that_a_library_starts_is_refused(journal):
    def agent():
        process = multiprocessing.get_context("spawn").Process(target=int)
        process.start()
        process.join()

    runback.agent(agent)()
    assert kinds(journal.show("last").gaps)[0] == "process"
    assert kinds(journal.replay("last").gaps) == ["process"]


def test_files_written_outside_a_step_are_noted(journal):
    @runback.agent
    def agent():
        Path("log.txt").write_text("x")
        sqlite3.connect("memory.db").close()
        tempfile.TemporaryFile().close()
        runback.effect(name="save")(lambda: Path("saved.txt").write_text("x"))()

    agent()
    assert kinds(journal.show("last").gaps) == ["file", "native"]
    replay = journal.replay("last")
    assert (replay.verdict, kinds(replay.uncaptured)) == ("match", [])
    assert [Path(write.path).name for write in replay.contained] == ["log.txt"]


def test_telemetry_is_no_step_and_is_dropped_in_a_replay(journal, server):
    runback.agent(lambda: httpx.post(f"{server.url}/v1/traces/ingest").is_success)()
    run = journal.show("last")
    assert (run.steps, kinds(run.gaps)) == ((), [])
    assert (journal.replay("last").verdict, len(server.received)) == ("match", 1)


def test_a_call_that_only_looks_like_telemetry_is_a_step(journal, server):
    @runback.agent
    def agent():
        httpx.post(f"{server.url}/v1/traces", headers={"user-agent": "OTel-OTLP-Exporter-Python/1"})
        httpx.post(f"{server.url}/v1/traces")
        httpx.delete(f"{server.url}/v1/traces/ingest")

    agent()
    assert [step.input["method"] for step in journal.show("last").steps] == ["POST", "DELETE"]


@pytest.mark.parametrize(("name", "verdict"), [("sellToken", "drift"), ("access_token", "match")])
def test_a_token_that_may_be_no_credential_still_tells_calls_apart(journal, server, name, verdict):
    value = ["one"]
    runback.agent(lambda: httpx.get(server.url, params={name: value[0]}).status_code)()
    value[0] = "two"
    assert journal.replay("last").verdict == verdict


NATIVE = """
    import ctypes, struct, sys
    libc = ctypes.CDLL(None)
    address = struct.pack("H", 2) + struct.pack("!H4B8x", int(sys.argv[1]), 127, 0, 0, 1)
    sys.exit(libc.connect(libc.socket(2, 1, 0), address, len(address)) and 1)
"""
CUT = "from runback.isolation.network_namespace import cut_network; exit(not cut_network())"


@pytest.mark.slow
def test_where_linux_allows_it_a_native_client_is_cut_off_too(cli, write, server):
    has_namespaces = subprocess.run([sys.executable, "-c", CUT]).returncode == 0
    write("native.py", NATIVE)
    cli("record", "python", "native.py", server.url.rpartition(":")[2])
    report = json.loads(cli("replay", "last", "--json", code=3 if has_namespaces else 0).stdout)
    assert report["guard"] == ("kernel" if has_namespaces else "python")
    assert len(server.connections) == (1 if has_namespaces else 2)


@pytest.mark.slow
def test_a_library_whose_hook_is_gone_is_loud_and_never_replayed(cli, write, journal):
    write("httpx2.py", "class Client: pass\nclass AsyncClient: pass")
    write("agent.py", "import httpx2\nopen('ran', 'a').write('x')")
    assert "cannot be recorded" in cli("record", "python", "agent.py").stderr
    assert journal.show("last").gaps[0].kind == "hook"
    assert "unverifiable" in cli("replay", "last", code=3).stderr
    assert Path("ran").read_text() == "x"
