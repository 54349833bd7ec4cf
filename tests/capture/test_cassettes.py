"""Real traffic with model providers, through every client."""

from urllib.parse import urlsplit

import pytest

import runback
from runback.capture.functions import search
from runback.capture.http.wire import scrub_headers
from tests.support.cassettes import exchanges, needs_cassettes
from tests.support.clients import CLIENTS
from tests.support.server import Reply

# The stand-in frames each message itself.
FRAMING = ("host", "connection", "content-length", "transfer-encoding")


def _unframed(headers):
    return {name: value for name, value in headers.items() if name not in FRAMING}


@pytest.fixture(autouse=True)
def no_heap_search(monkeypatch):
    """The cassettes' tools do not exist here, and a test process has a very large heap."""
    monkeypatch.setattr(search, "find_candidates", lambda *_: [])


@needs_cassettes
@pytest.mark.parametrize("client", CLIENTS)
def test_every_exchange_reaches_the_client_unchanged_and_replays(server, journal, client):
    def answer(request):
        exchange = exchanges()[int(request.headers["x-exchange"])]
        body, headers = exchange.response_body, exchange.response_headers
        if "transfer-encoding" in headers:
            body = iter([body[start : start + 4096] for start in range(0, len(body), 4096)])
        return Reply(body, exchange.status, _unframed(headers))

    def send(index, exchange):
        path = urlsplit(exchange.url)._replace(scheme="", netloc="").geturl()
        headers = {**_unframed(exchange.request_headers), "x-exchange": str(index)}
        data = exchange.request_body or None
        return CLIENTS[client](exchange.method, server.url + path, headers=headers, data=data)

    server.answer, passes = answer, []
    runback.agent(lambda: passes.append([send(*each) for each in enumerate(exchanges())]))()
    server.stop()
    replay = journal.replay("last")
    steps = [each for each in exchanges() if not each.url.endswith("/traces/ingest")]
    recorded = journal.show("last").steps
    assert (replay.verdict, replay.matched) == ("match", len(recorded))
    assert sum(step.kind != "tool" for step in recorded) == len(steps)
    for exchange, sent, live, served in zip(exchanges(), server.received, *passes, strict=True):
        assert sent.body == exchange.request_body, exchange.id
        assert (live.status, live.body) == (exchange.status, exchange.decoded_body), exchange.id
        headers = {name.lower(): value for name, value in live.headers}
        assert _unframed(exchange.response_headers).items() <= headers.items(), exchange.id
        if exchange in steps:
            assert served == live._replace(headers=scrub_headers(live.headers)), exchange.id
