"""What is particular to urllib3 and `http.client`. `test_clients.py` has what all clients share.

Most tests run one agent unrecorded, recorded and replayed, and expect it to see the same each time.
"""

import gzip
import http.client
import io
import os
import queue
import socket
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from contextlib import closing, suppress

import pytest
import requests
import urllib3

import runback
from runback.capture.http import encodings
from tests.support.clients import CLIENTS
from tests.support.server import CUT, Reply
from tests.support.stores import everything

LOW_LEVEL = ["requests with retries", "urllib3", "urllib", "http.client"]
OLD_URLLIB3 = os.environ.get("RUNBACK_TEST_OLD_URLLIB3")


def connection_to(server, **options):
    return closing(http.client.HTTPConnection(server.url.removeprefix("http://"), **options))


def causes(error):
    """The classes of an error and of the errors that it wraps."""
    inner = [getattr(error, "reason", None), *error.args]
    wrapped = next((each for each in inner if isinstance(each, Exception)), None)
    return [type(error).__name__, *(causes(wrapped) if wrapped else [])]


def attempt(function, *args, **options):
    try:
        return function(*args, **options)
    except Exception as error:
        return causes(error)


@pytest.fixture
def raw_server():
    """A loopback server that answers any request with the given bytes, and hangs up."""
    listener = socket.create_server(("127.0.0.1", 0))

    def serve(answer):
        with suppress(OSError):
            while True:
                with listener.accept()[0] as connection:
                    connection.recv(65536)
                    connection.sendall(answer)

    def start(answer):
        threading.Thread(target=serve, args=[answer], daemon=True).start()
        return f"http://127.0.0.1:{listener.getsockname()[1]}"

    yield start
    listener.shutdown(socket.SHUT_RDWR)
    listener.close()


def test_each_attempt_of_a_retry_is_a_step_and_a_replay_does_not_wait(server, journal, monkeypatch):
    statuses = iter([503, 503, 200])
    server.answer = lambda request: Reply(b"said", next(statuses))
    retry = urllib3.Retry(3, backoff_factor=0.1, status_forcelist=[503], allowed_methods=None)

    @runback.agent
    def agent():
        return CLIENTS["requests"]("POST", server.url, json={"cents": 1}, max_retries=retry).status

    assert agent() == 200
    steps = [(step.effect, step.output["status"]) for step in journal.show("last").steps]
    assert steps == [(True, 503), (True, 503), (True, 200)]
    slept = []
    monkeypatch.setattr(time.sleep, "_sleep", slept.append)
    assert (journal.replay("last").verdict, len(server.received)) == ("match", 3)
    assert slept == [0]


@pytest.mark.parametrize("client", LOW_LEVEL)
def test_a_refused_connection_raises_the_clients_own_error(client, server, journal, round_trip):
    server.stop()

    def agent():
        return attempt(CLIENTS[client], "POST", f"{server.url}/?api_key=made-up-key-1234567")

    expected = agent()
    assert expected[-1] in ("NewConnectionError", "ConnectionRefusedError")
    assert round_trip(agent) == expected
    assert {step.status for step in journal.show("last").steps} == {"error"}
    assert b"made-up-key" not in everything(journal)


@pytest.mark.parametrize("client", LOW_LEVEL)
@pytest.mark.parametrize(
    "answer",
    [
        b"",
        b"nonsense\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nshort",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n",
        b"HTTP/1.0 200 OK\r\nFolded: one\r\n two\r\n\r\nuntil the end",
        b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.0 200 OK\r\nContent-Length: 2\r\n\r\nok",
    ],
    ids=["nothing", "nonsense", "short", "cut", "no length", "continue"],
)
def test_an_odd_response_is_taken_as_without_runback(client, raw_server, round_trip, answer):
    url = raw_server(answer)

    def agent():
        return attempt(CLIENTS[client], "GET", url)

    assert agent() == round_trip(agent)


def test_an_error_comes_from_the_method_that_would_have_raised_it(server, round_trip):
    done = threading.Event()
    server.answer = lambda request: done.wait(30) and b""

    def agent():
        with connection_to(server, timeout=0.05) as connection:
            late = [attempt(connection.request, "GET", "/"), attempt(connection.getresponse)]
        server.stop()
        with connection_to(server) as connection:
            return [*late, attempt(connection.request, "GET", "/")]

    assert round_trip(agent) == [None, ["TimeoutError"], ["ConnectionRefusedError"]]
    done.set()


@pytest.mark.parametrize("client", ["urllib3", "urllib"])
@pytest.mark.parametrize("ending", ["finished", "abandoned", "cut", "timed out"])
def test_a_stream_arrives_as_it_comes_and_keeps_its_ending(server, round_trip, client, ending):
    taken, done = threading.Semaphore(0), threading.Event()

    def chunks():
        yield b"one\n"
        assert taken.acquire(timeout=30)
        if ending in ("abandoned", "timed out"):
            done.wait(30)
        yield CUT if ending == "cut" else b"two\n"

    server.answer = lambda request: Reply(chunks())
    timeout = 0.2 if ending == "timed out" else 30

    def agent():
        if client == "urllib":
            response = urllib.request.urlopen(server.url, timeout=timeout)
            pieces = iter(response.read1, b"")
        else:
            pools = urllib3.PoolManager(timeout=timeout)
            response = pools.request("GET", server.url, preload_content=False)
            pieces = response.stream()
        with closing(response):
            first = next(pieces)
            taken.release()
            return [first] if ending == "abandoned" else [first, *attempt(list, pieces)]

    unrecorded = agent()
    assert (unrecorded[0], round_trip(agent)) == (b"one\n", unrecorded)
    done.set()


def test_a_response_that_is_never_read_is_a_finished_effect(server, journal, round_trip):
    def agent():
        urllib.request.urlopen(server.url, b"one").close()
        with connection_to(server) as connection:
            connection.request("POST", "/", b"two")

    round_trip(agent)
    steps = [(step.effect, step.status, step.output["body"]) for step in journal.show("last").steps]
    assert steps == [(True, "ok", {"ok": True})] * 2


def test_bodies_are_sent_as_without_runback_and_connections_are_reused(server, journal, round_trip):
    server.answer = lambda request: request.body * 20_000

    def agent():
        bodies = lambda: ["text é", io.BytesIO(b"a file"), iter([b"in ", b"pieces"])]  # noqa: E731
        with connection_to(server) as connection, urllib3.PoolManager(block=True) as pools:
            lengths = [len(pools.request("PUT", server.url, body=body).data) for body in bodies()]
            for body in bodies():
                connection.request("PUT", "/", body)
                lengths.append(len(connection.getresponse().read()))
            connection.putrequest("PUT", "/")
            connection.putheader("Content-Length", 7)
            connection.endheaders(b"by ")
            connection.send(b"hand")
            return [*lengths, len(connection.getresponse().read())]

    assert agent() == round_trip(agent)
    assert (server.received[:7], len(server.connections)) == (server.received[7:], 4)
    steps = journal.show("last").steps
    assert [step.input["body"] for step in steps[4:]] == ["a file", "in pieces", "by hand"]
    assert {step.status for step in steps} == {"ok"}


def test_connecting_before_the_request_is_no_gap(server, round_trip):
    def agent():
        with connection_to(server) as connection:
            connection.connect()
            connection.sock.settimeout(30)
            connection.request("GET", "/")
            return connection.getresponse().read()

    assert round_trip(agent) == b'{"ok": true}'


@pytest.mark.parametrize("use", ["a failed connection", "the socket"])
def test_what_no_request_shows_of_a_connection_is_unverifiable(server, journal, use):
    if use == "a failed connection":
        server.stop()

    @runback.agent
    def agent():
        with connection_to(server) as connection:
            return attempt(connection.connect) or connection.sock.getpeername()[0]

    assert agent() in (["ConnectionRefusedError"], "127.0.0.1")
    assert journal.replay("last").verdict == "unverifiable"


def test_a_request_through_a_proxy_has_its_real_address(server, raw_server, journal, round_trip):
    refusing = raw_server(b"HTTP/1.1 403 Forbidden\r\n\r\n")

    def agent():
        seen = []
        for proxy, url in ((server.url, "http://localhost/a"), (refusing, "https://localhost/b")):
            pools = urllib3.ProxyManager(proxy, retries=False)
            seen.append(attempt(lambda: pools.request("GET", url).status))  # noqa: B023
            proxies = urllib.request.ProxyHandler({"http": proxy, "https": proxy})
            seen.append(attempt(lambda: urllib.request.build_opener(proxies).open(url).status))  # noqa: B023
        return seen

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(urllib.request, "proxy_bypass", lambda host: False)
        assert agent() == round_trip(agent)
    urls = [step.input["url"] for step in journal.show("last").steps]
    assert urls == ["http://localhost/a"] * 2 + ["https://localhost/b"] * 2


def test_a_proxy_that_was_reached_is_not_blamed_in_a_replay(raw_server, round_trip):
    proxy = raw_server(b"nonsense\r\n\r\n")

    def agent():
        return attempt(urllib3.ProxyManager(proxy, retries=0).request, "GET", "http://localhost/")

    assert agent() == round_trip(agent) == ["MaxRetryError", "ProtocolError", "BadStatusLine"]


def test_inside_a_tool_each_request_is_one_step(server, journal, round_trip):
    tool = runback.step(name="all")(
        lambda: [send("GET", server.url)[0] for send in CLIENTS.values()]
    )
    assert round_trip(lambda: tool()) == [200] * len(CLIENTS)
    assert [step.parent for step in journal.show("last").steps] == [None, *[1] * len(CLIENTS)]


@pytest.mark.parametrize("client", LOW_LEVEL)
def test_telemetry_is_no_step_and_a_replay_drops_it(client, server, journal, round_trip):
    paths = ["/api/42/envelope/", "/intake/v2/events", "/v0.4/traces"]

    def agent():
        seen = [CLIENTS[client]("POST", server.url + path, data=b"event") for path in paths]
        return [each.status for each in [*seen, CLIENTS[client]("PUT", server.url + paths[-1])]]

    assert round_trip(agent) == [200] * 4
    assert (len(journal.show("last").steps), len(server.received)) == (0, 4)


@pytest.mark.parametrize("client", ["urllib3", "urllib"])
def test_a_replay_refuses_a_request_from_an_older_thread(client, server, journal):
    jobs, results = queue.Queue(), queue.Queue()

    def work():
        while jobs.get():
            try:
                CLIENTS[client]("POST", server.url)
            except BaseException as stop:
                results.put(stop)
            else:
                results.put(None)

    threading.Thread(target=work, daemon=True).start()

    @runback.agent
    def agent():
        jobs.put(True)
        results.get(timeout=30)

    agent()
    assert (journal.replay("last").verdict, len(server.received)) == ("unverifiable", 1)
    jobs.put(False)


def test_an_older_recording_replays_with_the_steps_that_it_has(server, journal, monkeypatch):
    statuses = iter([200, 503, 200, 200])
    server.answer = lambda request: Reply(b"", next(statuses))
    retry = urllib3.Retry(3, status_forcelist=[503])
    look = runback.step(name="look")(lambda: urllib.request.urlopen(server.url).status)

    @runback.agent
    def agent():
        look()
        CLIENTS["requests"]("GET", server.url, max_retries=retry)
        body = gzip.compress(b"{}", mtime=0)
        requests.post(server.url, body, headers={"content-encoding": "gzip"})

    with monkeypatch.context() as old:
        old.setattr("runback.runtime.base.environment.CAPTURE_VERSION", 0)
        old.setattr("runback.capture.versions.CAPTURE_VERSION", 0)
        agent()
    replay = journal.replay("last")
    assert (replay.verdict, replay.matched, len(server.received)) == ("match", 3, 4)


def test_only_a_whole_compressed_request_within_the_limit_is_decoded(monkeypatch):
    monkeypatch.setattr(encodings, "_MAX_BYTES", 10)
    one, two = gzip.compress(b"12345"), gzip.compress(b"67890")
    assert encodings.decoded_request("gzip", one + two) == b"1234567890"
    for body in (one[:-1], one + b"more", one + two + one, gzip.compress(b"0" * 11), b"plain", b""):
        assert encodings.decoded_request("gzip", body) is None


@pytest.mark.slow
@pytest.mark.skipif(not OLD_URLLIB3, reason="RUNBACK_TEST_OLD_URLLIB3 is not set")
def test_these_tests_pass_with_urllib3_1_26(tmp_path):
    environment = {**os.environ, "PYTHONPATH": OLD_URLLIB3}
    version = [sys.executable, "-c", "import urllib3; print(urllib3.__version__)"]
    assert subprocess.check_output(version, env=environment).startswith(b"1.26")
    files = [__file__, __file__.replace("low_level_", "")]
    chosen = "(urllib3 or retry or proxy or bodies) and not 1_26"
    options = ["-q", "-p", "no:cacheprovider", "--basetemp", tmp_path / "inner", "-k", chosen]
    command = [sys.executable, "-m", "pytest", *options, *files]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
