"""What holds for every HTTP client. `test_http.py` has the same cases for httpx."""

import asyncio
import gzip
import io
import json
import ssl
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from types import SimpleNamespace

import aiohttp
import pytest
import requests

import runback
from runback.capture.http.clients import aiohttp as aiohttp_adapter
from tests.support.clients import CLIENTS
from tests.support.scripted import model_that
from tests.support.server import CUT, Reply, Server, completion
from tests.support.stores import everything

SECRET = "made-up-credential-123456"
CHAT = {"model": "m", "messages": [{"role": "user", "content": "hi"}]}
PACKED = Reply(gzip.compress(b"packed " * 500), headers={"content-encoding": "gzip"})


@pytest.fixture(params=[name for name in CLIENTS if not name.startswith("httpx")])
def fetch(request):
    return CLIENTS[request.param]


@pytest.mark.parametrize(
    "reply",
    [
        Reply(b'{\n  "a": 1.50\n}\n'),
        Reply(b'{"not": json'),
        Reply(b"\xff\xfe\0", headers={"content-type": "text/plain", "x-name": "caf\xc3\xa9"}),
        Reply(b"", status=204),
        PACKED,
        Reply(b"as it is", headers={"content-encoding": "unheard-of"}),
        Reply(b"gone", status=404),
        Reply(b"large" * 200_000),
    ],
    ids=lambda reply: ascii(reply.body[:4]),
)
def test_a_response_is_the_same_unrecorded_recorded_and_replayed(fetch, server, round_trip, reply):
    server.answer = lambda request: reply

    def agent():
        if fetch is CLIENTS.get("lm15") and reply.body == b"as it is":
            # This client refuses an encoding that it does not know.
            for _ in range(2):
                with pytest.raises(Exception, match="cannot decode"):
                    fetch("GET", server.url)
            return None
        return [fetch(method, server.url) for method in ("GET", "HEAD")]

    assert agent() == round_trip(agent)
    assert server.received[:2] == server.received[2:]


def test_each_call_is_one_step_and_reads_are_told_from_effects(fetch, server, journal, round_trip):
    def agent():
        fetch("GET", f"{server.url}/a", params={"q": "1"})
        fetch("POST", f"{server.url}/v1/chat/completions", json=CHAT)
        fetch("POST", f"{server.url}/pay", json={"cents": 1})

    round_trip(agent)
    read, model, pay = journal.show("last").steps
    assert (read.kind, read.effect, read.input["query"]) == ("http", False, {"q": "1"})
    assert (model.kind, model.effect, model.input["body"]) == ("model", False, CHAT)
    assert (pay.kind, pay.effect, pay.output["body"]) == ("http", True, {"ok": True})


@pytest.mark.parametrize("client", ["aiohttp", "requests", "requests with retries", "urllib3"])
def test_a_redirect_keeps_its_history_and_its_body(client, server, round_trip):
    fetch = CLIENTS[client]
    moved = Reply(b"moved", status=307, headers={"location": "/new"})
    server.answer = lambda request: moved if request.path == "/old" else request.body
    seen = round_trip(lambda: fetch("POST", f"{server.url}/old", data=io.BytesIO(b"file")))
    assert (seen.body, seen.url) == (b"file", f"{server.url}/new")
    assert seen.history == [(307, f"{server.url}/old")]


def test_cookies_reach_the_jar(server, round_trip):
    server.answer = lambda request: Reply(headers={"set-cookie": "sid=1; Path=/"})

    async def agent():
        async with aiohttp.ClientSession(cookie_jar=aiohttp.CookieJar(unsafe=True)) as session:
            responses = [await session.get(server.url) for _ in range(2)]
            names = [*responses[0].cookies, *(cookie.key for cookie in session.cookie_jar)]
        with requests.Session() as session:
            responses = [session.get(server.url) for _ in range(2)]
            return [*names, *responses[0].cookies.keys(), *session.cookies.keys()]

    assert round_trip(agent) == ["sid"] * 4
    assert [request.headers.get("cookie") for request in server.received] == [None, "sid=1"] * 2


def test_a_client_that_asks_for_the_compressed_bytes_gets_them(server, journal, round_trip):
    server.answer = lambda request: PACKED

    async def agent():
        async with aiohttp.ClientSession(auto_decompress=False) as session:
            packed = await (await session.get(server.url)).read()
        raw = requests.get(server.url, stream=True).raw
        return [gzip.decompress(body) for body in (packed, raw.read())]

    assert round_trip(agent) == [b"packed " * 500] * 2
    assert [step.output["body"] for step in journal.show("last").steps] == ["packed " * 500] * 2


def test_uploads_are_sent_whole_and_match_whatever_their_boundary(server, round_trip):
    async def parts():
        yield b"a"
        yield b"\xff"

    async def agent():
        form = aiohttp.FormData({"f": io.BytesIO(b"a\xff")})
        async with aiohttp.ClientSession() as session:
            for data in (form, parts()):
                await (await session.post(server.url, data=data)).read()
        requests.post(server.url, files={"f": ("a", b"a\xff")})
        requests.post(server.url, data=iter([b"a", b"\xff"]))

    round_trip(agent)
    forms, streams = server.received[::2], server.received[1::2]
    assert [b"\r\n\r\na\xff\r\n--" in form.body for form in forms] == [True, True]
    assert [(s.body, s.headers["transfer-encoding"]) for s in streams] == [
        (b"a\xff", "chunked")
    ] * 2


def test_errors_keep_their_fields_and_no_credential_is_stored(server, journal):
    key = [SECRET]
    server.answer = lambda request: Reply(
        b"no", status=401, headers={"set-cookie": f"sid={SECRET}", "x-auth-token": SECRET, "n": "1"}
    )
    url = lambda: server.url.replace("//", f"//me:{key[0]}@") + f"/a?q=1&api_key={key[0]}"  # noqa: E731
    options = lambda: {"headers": {"X-Unusual": key[0]}, "data": {"secret": key[0]}}  # noqa: E731
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

    @runback.step
    def with_requests():
        requests.post(url(), **options()).raise_for_status()

    @runback.step
    def with_aiohttp():
        CLIENTS["aiohttp"]("POST", url(), **options(), raise_for_status=True, ssl=context)

    def caught(cls, function):
        with pytest.raises(cls) as raised:
            function()
        return raised.value

    @runback.agent
    def agent():
        one = caught(requests.HTTPError, with_requests).response
        two = caught(aiohttp.ClientResponseError, with_aiohttp)
        server.stop()
        three = caught(requests.ConnectionError, with_requests)
        four = caught(aiohttp.ClientConnectorError, with_aiohttp)
        five = caught(requests.ConnectionError, lambda: requests.get(url()))
        six = caught(aiohttp.ClientConnectorError, lambda: CLIENTS["aiohttp"]("GET", url()))
        return [
            [one.status_code, one.text, one.headers["N"], one.request.method],
            [two.status, two.message, two.headers["N"], two.request_info.url.path],
            *([e.request.method, type(e.args[0].reason).__name__] for e in (three, five)),
            *([e.host, type(e.os_error).__name__] for e in (four, six)),
        ]

    assert agent() == [
        *([401, "no", "1", "POST"], [401, "Unauthorized", "1", "/a"]),
        *(["POST", "NewConnectionError"], ["GET", "NewConnectionError"]),
        *[["127.0.0.1", "ConnectionRefusedError"]] * 2,
    ]
    assert [SECRET in request.path for request in server.received] == [True, True]
    assert SECRET.encode() not in everything(journal)
    key[0] = "another"
    journal.replay("last").require_match()


@pytest.mark.parametrize("client", ["aiohttp", "requests"])
@pytest.mark.parametrize("ending", ["finished", "abandoned", "cut", "timed out"])
def test_a_stream_arrives_as_it_comes_and_replays_with_its_ending(
    server, journal, round_trip, client, ending
):
    taken, done = threading.Semaphore(0), threading.Event()

    def chunks():
        yield b"data: one\n\n"
        assert taken.acquire(timeout=30)
        if ending in ("abandoned", "timed out"):
            done.wait(30)
        yield b"data: tw"
        assert taken.acquire(timeout=30)
        if ending == "cut":
            yield CUT

    server.answer = lambda request: Reply(chunks(), headers={"content-type": "text/event-stream"})
    patience, on_disk = 0.5 if ending == "timed out" else 30, []

    def take(seen, chunk):
        if not on_disk:
            on_disk.extend(journal.describe("last", 1)["partial_output"])
        seen.append(chunk)
        taken.release()
        return ending == "abandoned"

    def with_requests():
        seen = []
        try:
            with requests.get(server.url, stream=True, timeout=(30, patience)) as response:
                any(take(seen, chunk) for chunk in response.iter_content(512))
        except requests.RequestException as error:
            seen.append(type(error).__name__)
        return seen

    async def with_aiohttp():
        seen, session = [], aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(sock_read=patience))
        try:
            async with session, session.get(server.url) as response:
                async for chunk in response.content.iter_any():
                    if take(seen, chunk):
                        break
        except aiohttp.ClientError as error:
            seen.append(type(error).__name__)
        return seen

    agent, cut, late = {
        "aiohttp": (with_aiohttp, "ClientPayloadError", "SocketTimeoutError"),
        "requests": (with_requests, "ChunkedEncodingError", "ConnectionError"),
    }[client]
    rest = {
        "finished": [b"data: tw"],
        "abandoned": [],
        "cut": [b"data: tw", cut],
        "timed out": [late],
    }
    assert round_trip(agent) == [b"data: one\n\n", *rest[ending]]
    assert "data: one\n\n" in on_disk
    done.set()


def test_aiohttps_total_timeout_is_an_answer(server, journal, round_trip):
    done = threading.Event()
    server.answer = lambda request: done.wait(30) and b""

    def agent():
        with pytest.raises(TimeoutError):
            CLIENTS["aiohttp"]("GET", server.url, timeout=aiohttp.ClientTimeout(total=0.2))

    round_trip(agent)
    done.set()
    assert [step.status for step in journal.show("last").steps] == ["error"]


def test_a_cancelled_read_loses_nothing_and_is_a_gap(server, journal):
    go_on = threading.Event()
    server.answer = lambda request: Reply(b"late" for _ in [1] if go_on.wait(30))

    @runback.agent
    async def agent():
        async with aiohttp.ClientSession() as session, session.get(server.url) as response:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(response.content.readany(), 0.05)
            go_on.set()
            return await response.read()

    assert asyncio.run(agent()) == b"late"
    assert journal.replay("last").verdict == "unverifiable"


def test_a_fork_changes_the_model_or_the_result(fetch, server, journal):
    server.answer = lambda request: completion(f"from {request.json['model']}")

    @runback.agent
    def agent():
        seen = fetch("POST", f"{server.url}/v1/chat/completions", json=CHAT)
        return json.loads(seen.body)["choices"][0]["message"]["content"]

    assert agent() == "from m"
    assert journal.fork("last", at=1, model="longer").outcome.after["value"] == "from longer"
    assert journal.fork("last", at=1, result="made up").outcome.after["value"] == "made up"
    assert len(server.received) == 2


@pytest.mark.parametrize(
    ("client", "encoding"), [*((name, "gzip") for name in CLIENTS), ("urllib", "deflate")]
)
def test_a_compressed_request_is_read_and_can_be_edited(server, journal, client, encoding):
    seconds, sent = count(1), []
    unpack = gzip.decompress if encoding == "gzip" else zlib.decompress
    server.answer = lambda request: completion(json.loads(unpack(request.body))["model"])

    @runback.agent
    def agent():
        body = json.dumps(CHAT).encode()
        packed = gzip.compress(body, mtime=next(seconds))
        sent.append(packed if encoding == "gzip" else zlib.compress(body, level=len(sent)))
        url, headers = f"{server.url}/v1/chat/completions", {"Content-Encoding": encoding}
        seen = CLIENTS[client]("POST", url, headers=headers, data=sent[-1])
        return json.loads(seen.body)["choices"][0]["message"]["content"]

    assert (agent(), server.received[0].body) == ("m", sent[0])
    [step] = journal.show("last").steps
    assert (step.kind, step.input["body"]) == ("model", CHAT)
    assert journal.replay("last").verdict == "match"
    assert sent[0] != sent[1]
    assert journal.fork("last", at=1, model="longer").outcome.after["value"] == "longer"


def test_a_fork_sends_a_model_call_to_another_endpoint(fetch, server, journal):
    server.answer = lambda request: completion("here")
    url, headers = f"{server.url}/v1/chat/completions", {"Authorization": f"Bearer {SECRET}"}
    runback.agent(lambda: fetch("POST", url, json=CHAT, headers=headers).status)()
    with Server() as other:
        other.answer = lambda request: completion("there")
        assert journal.fork("last", at=1, model=f"n@{other.url}/v1").status == "ok"
    [request] = other.received
    assert (request.json["model"], request.path) == ("n", "/v1/chat/completions")
    assert request.headers["host"] == other.url.removeprefix("http://")
    assert ("authorization" in request.headers, len(server.received)) == (False, 1)


def test_a_fork_withholds_a_new_post(fetch, server, journal):
    amount = runback.step(name="amount")(lambda: 10)
    runback.agent(lambda: fetch("POST", server.url, json={"cents": amount()}).status)()
    fork = journal.fork("last", at=1, result=20)
    assert (fork.withheld[0]["input"]["body"], len(server.received)) == ({"cents": 20}, 1)


@pytest.mark.slow
@pytest.mark.parametrize("sdk", ["litellm", "google.genai"])
def test_an_async_sdk_on_aiohttp_takes_one_step_a_call(server, journal, round_trip, sdk):
    library = pytest.importorskip(sdk)
    server.answer = model_that(lambda prompt: "hello")

    async def with_litellm():
        asked = {**CHAT, "model": "openai/m", "api_base": f"{server.url}/v1", "api_key": "made-up"}
        whole = (await library.acompletion(**asked)).choices[0].message.content
        parts = [
            c.choices[0].delta.content
            async for c in await library.acompletion(**asked, stream=True)
        ]
        return whole, "".join(filter(None, parts))

    async def with_genai():
        options = {"base_url": server.url}
        async with library.Client(api_key="made-up", http_options=options).aio as client:
            whole = await client.models.generate_content(model="m", contents="hi")
            stream = await client.models.generate_content_stream(model="m", contents="hi")
            return whole.text, "".join([chunk.text or "" async for chunk in stream])

    assert round_trip(with_litellm if sdk == "litellm" else with_genai) == ("hello", "hello")
    assert [step.kind for step in journal.show("last").steps] == ["model", "model"]


def _assert_each_under_its_own_run(journal, answers):
    for name, got in zip("ab", answers, strict=True):
        paths = [f"/{name}/{number}" for number in range(20)]
        assert got == paths
        assert sorted(step.output["body"] for step in journal.show(name).steps) == sorted(paths)


def test_simultaneous_runs_share_a_pool_and_a_requests_session(server, journal):
    both = threading.Barrier(2)
    server.answer = lambda request: request.path.encode()
    with ThreadPoolExecutor(4) as pool, ThreadPoolExecutor(2) as runs, requests.Session() as shared:

        @runback.agent
        def agent(name):
            both.wait(30)
            return [*pool.map(lambda n: shared.get(f"{server.url}/{name}/{n}").text, range(20))]

        answers = [*runs.map(lambda name: agent.with_options(id=name)(name), "ab")]
    _assert_each_under_its_own_run(journal, answers)


def test_simultaneous_runs_share_an_aiohttp_session(server, journal):
    server.answer = lambda request: request.path.encode()

    async def main():
        async def get(path):
            async with shared.get(server.url + path) as response:
                return await response.text()

        @runback.agent
        async def agent(name):
            return await asyncio.gather(*(get(f"/{name}/{number}") for number in range(20)))

        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=4)) as shared:
            return await asyncio.gather(*(agent.with_options(id=name)(name) for name in "ab"))

    _assert_each_under_its_own_run(journal, asyncio.run(main()))


def test_an_aiohttp_without_the_hook_point_is_refused():
    old = SimpleNamespace(ClientSession=SimpleNamespace(_request=lambda method, url: None))
    with pytest.raises(LookupError, match="middlewares"):
        aiohttp_adapter.hook(old)
