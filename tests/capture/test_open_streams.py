"""The chunks of an unfinished response, which a crash would leave behind, hold no secret."""

import json
import threading

import httpx
import pytest

import runback
from runback.core.redaction import streams
from tests.support.server import Reply

IN_ENVIRONMENT = "made-up-credential-123456"
WITH_A_SHAPE = "sk-ant-api03-" + "Zq7xK2mW9p" * 5


def events(text):
    pieces = [text[start : start + 4] for start in range(0, len(text), 4)]
    deltas = [{"choices": [{"index": 0, "delta": {"content": piece}}]} for piece in pieces]
    return [f"data: {json.dumps(delta)}\n\n".encode() for delta in deltas]


def cut_anywhere(text):
    whole = b"".join(events(text))
    return [whole[start : start + 90] for start in range(0, len(whole), 90)]


def plain(text):
    return [text[start : start + 9].encode() for start in range(0, len(text), 9)]


@pytest.mark.parametrize("secret", [IN_ENVIRONMENT, WITH_A_SHAPE], ids=["variable", "shape"])
@pytest.mark.parametrize("split", [events, cut_anywhere, plain])
def test_the_pieces_of_a_secret_are_replaced(any_store, server, monkeypatch, secret, split):
    monkeypatch.setenv("SHOP_API_KEY", IN_ENVIRONMENT)
    journal = runback.Journal()
    chunks = split(f"Good morning to you. It is {secret} and that is all for today.")
    taken = threading.Semaphore(0)

    def send():
        for chunk in chunks:
            yield chunk
            assert taken.acquire(timeout=30)

    server.answer = lambda request: Reply(send(), headers={"content-type": "text/event-stream"})
    on_disk = []

    def look():
        on_disk[:] = journal.describe("last", 1)["partial_output"][1:]

    @runback.agent
    def agent():
        with httpx.Client(verify=False) as client, client.stream("GET", server.url) as response:
            for count, _ in enumerate(response.iter_raw(), 1):
                if count == len(chunks):
                    look()
                taken.release()

    agent()
    text = "".join(on_disk)
    if split is not plain:
        text = streams.joined_chunks(text)
    assert len(on_disk) == len(chunks)
    assert text.startswith("Good morning")
    assert text.endswith("for today.")
    assert not any(secret[start : start + 4] in text for start in range(len(secret) - 3))
    final = json.dumps(journal.describe("last", 1)["output"])
    assert secret[-8:] not in final + streams.joined_chunks(final.replace('\\"', '"'))
