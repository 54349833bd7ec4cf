"""`runback proxy`, for programs that Runback does not start."""

import http.client
import json
import signal
import socket
import threading
from contextlib import closing

import anthropic
import httpx
import openai
import pytest
from google import genai

from tests.support.proxied import standing, upstreams
from tests.support.scripted import model_that
from tests.support.server import Reply
from tests.support.stores import everything

SECRET = "made-up-credential-123456"
ASKED = {"model": "m", "messages": [{"role": "user", "content": "hi"}]}


@pytest.fixture(autouse=True)
def _fake_providers(server, monkeypatch):
    for name, url in upstreams(server).items():
        monkeypatch.setenv(name, url)


def _ask_all(urls):
    chat = openai.OpenAI(base_url=urls["OPENAI_BASE_URL"], api_key=SECRET).chat.completions
    claude = anthropic.Anthropic(base_url=urls["ANTHROPIC_BASE_URL"], api_key=SECRET).messages
    google = genai.Client(api_key=SECRET, http_options={"base_url": urls["GOOGLE_GEMINI_BASE_URL"]})
    gemini, contents = google.models, {"model": "m", "contents": "hi"}
    with claude.stream(**ASKED, max_tokens=9) as stream:
        streamed = "".join(stream.text_stream)
    chunks = [chunk for chunk in chat.create(**ASKED, stream=True) if chunk.choices]
    return [
        streamed,
        "".join(chunk.choices[0].delta.content or "" for chunk in chunks),
        "".join(chunk.text or "" for chunk in gemini.generate_content_stream(**contents)),
        claude.create(**ASKED, max_tokens=9).content[0].text,
        chat.create(**ASKED).choices[0].message.content,
        gemini.generate_content(**contents).text,
    ]


@pytest.mark.slow
def test_all_three_providers_record_and_replay(server, journal, cli):
    server.answer = model_that(lambda prompt: "hello")
    with standing("--id", "chat", "--tag", "app=dify", stop=signal.SIGTERM) as proxy:
        assert _ask_all(proxy.urls) == ["hello"] * 6
    run = journal.show("chat")
    assert (proxy.code, run.status, run.tags) == (0, "ok", {"app": "dify"})
    assert [(step.kind, step.status) for step in run.steps] == [("model", "ok")] * 6
    assert SECRET.encode() not in everything(journal)

    _ask_all(upstreams(server))
    for request in server.received:
        assert SECRET in str(request.headers)
        for name in ("connection", "accept-encoding"):
            request.headers.pop(name, None)
    assert server.received[:6] == server.received[6:]

    server.stop()
    with standing("--replay", "chat") as proxy:
        assert _ask_all(proxy.urls) == ["hello"] * 6
    assert (proxy.code, "match (6 of 6 steps matched)" in proxy.notes) == (0, True)
    assert "runback proxy --replay chat" in cli("replay", "chat", "--yes", code=2).stderr


@pytest.mark.slow
def test_a_stream_is_passed_on_as_it_comes_and_a_stop_is_final(server):
    got_first = threading.Event()

    def chunks():
        yield b"one"
        assert got_first.wait(30)
        yield b"two"

    def read(proxy, body):
        url, seen = proxy.urls["OPENAI_BASE_URL"] + "/chat/completions", []
        with httpx.stream("POST", url, content=iter([json.dumps(body).encode()])) as response:
            for chunk in response.iter_bytes():
                seen.append(chunk)
                got_first.set()
        return response.status_code, response.headers.get("x-should-retry"), seen

    server.answer = lambda request: Reply(chunks())
    with standing() as proxy:
        assert read(proxy, ASKED) == (200, None, [b"one", b"two"])
    with standing("--replay", "last") as proxy:
        assert read(proxy, {**ASKED, "model": "other"})[:2] == (400, "false")
        assert read(proxy, ASKED)[:2] == (400, "false")
    assert (proxy.code, "changed at body.model" in proxy.notes) == (1, True)
    assert len(server.received) == 1


def test_it_is_no_open_relay_and_answers_no_browser(server, journal):
    cases = [
        ("GET", "/openai/v1/models", {"origin": "http://page.invalid"}, 403),
        ("GET", "/openai/v1/models", {"sec-fetch-site": "cross-site"}, 403),
        ("GET", "/openai/v1/models", {"host": "rebound.invalid"}, 403),
        ("GET", "/mcp", {"origin": "null"}, 403),
        ("GET", f"{server.url}/v1/models", {}, 404),
        ("CONNECT", server.url.removeprefix("http://"), {}, 501),
        ("GET", "/anthropic@127.0.0.1/", {}, 404),
        ("GET", "/openai/v1/%2e%2e/admin", {}, 404),
        ("POST", "/openai/v1/files", {"content-length": "many"}, 400),
        ("GET", "/openai/v1/realtime", {"upgrade": "websocket"}, 400),
        ("GET", "/openai/v1/models?limit=1", {}, 200),
    ]
    with standing() as proxy:
        for method, target, headers, status in cases:
            address = proxy.urls["RUNBACK_PROXY"].removeprefix("http://")
            with closing(http.client.HTTPConnection(address)) as link:
                link.request(method, target, headers=headers)
                assert link.getresponse().status == status, (target, headers)
    assert [request.path for request in server.received] == ["/v1/models?limit=1"]
    assert len(journal.show("last").steps) == 1


def _exchange(proxy, *requests):
    """Sends raw requests on one connection, and returns all that comes back."""
    port = int(proxy.urls["RUNBACK_PROXY"].rpartition(":")[2])
    with socket.create_connection(("127.0.0.1", port), 30) as link, link.makefile("rb") as replies:
        link.sendall(b"".join(requests))
        return replies.read()


def test_it_speaks_http_as_plain_clients_expect(server):
    server.answer = lambda request: Reply(b"pong")
    start = b"POST /openai/v1/files HTTP/1.1\r\nHost: localhost\r\n"
    chunked = start + b"Transfer-Encoding: chunked\r\n\r\n1\r\na\r\n1\r\nb\r\n0\r\n\r\n"
    last = start + b"Expect: 100-continue\r\nConnection: close\r\nContent-Length: 1\r\n\r\nc"
    with standing() as proxy:
        both = _exchange(proxy, chunked, last)
        old = _exchange(proxy, b"GET /openai/v1/models HTTP/1.0\r\nHost: localhost\r\n\r\n")
        broken = _exchange(proxy, start + b"Transfer-Encoding: chunked\r\n\r\nno size\r\n")
        garbage = _exchange(proxy, b"not http\r\n\r\n")
    assert both.count(b"4\r\npong\r\n0\r\n\r\n") == 2
    assert b"HTTP/1.1 100 " in both
    assert old.endswith(b"\r\n\r\npong")
    assert broken.startswith(b"HTTP/1.1 400 ")
    assert garbage.startswith(b"HTTP/1.1 400 ")
    assert [request.body for request in server.received] == [b"ab", b"c", b""]


@pytest.mark.parametrize(
    ("words", "env", "message"),
    [
        ("--port PORT", {}, "cannot be used"),
        ("--replay none", {}, "none"),
        ("--replay last --id a", {}, "writes no run"),
        ("--mcp", {}, "takes a server's command"),
        ("--mcp --via nowhere -- true", {}, "not the address"),
        ("-- true", {}, "takes no command"),
        ("", {"ANTHROPIC_BASE_URL": "nowhere"}, "ANTHROPIC_BASE_URL is not an HTTP base URL"),
    ],
)
def test_bad_input_is_explained_and_leaves_no_run(cli, server, journal, words, env, message):
    words = words.replace("PORT", server.url.rpartition(":")[2]).split()
    assert message in cli("proxy", *words, env=env, code=2).stderr
    assert journal.runs() == []


def test_it_does_not_forward_to_itself(cli, server):
    server.stop()
    refused = cli("proxy", "--port", server.url.rpartition(":")[2], code=2)
    assert "OPENAI_BASE_URL points at the proxy itself" in refused.stderr
