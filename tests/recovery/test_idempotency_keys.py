"""A request that carries an idempotency key, which its client draws anew in each process."""

import json
import os
import signal
import sys
import uuid

import pytest
import requests

import runback
from tests.support.clients import CLIENTS
from tests.support.server import Reply
from tests.viewer.reading import Visitor

IDEMPOTENT = '[http."127.0.0.1/charges"]\nidempotent = true\n'


def keys_of(server):
    return [request.headers.get("idempotency-key") for request in server.received]


def library_key():
    """A key that is not replayed, like one that a library draws."""
    with open("/dev/urandom", "rb") as source:
        return str(uuid.UUID(bytes=source.read(16)))


@pytest.mark.slow
def test_a_killed_payment_is_shown_with_its_key_and_sent_again_under_it(
    journal, server, write, cli
):
    source = """
        import os, sys, openai

        client = openai.OpenAI(base_url=sys.argv[1], api_key="none")
        # The SDKs of payment services have the same generated client, with this header named.
        client._idempotency_header = "Idempotency-Key"
        for order in ("A1", "A2"):
            pid = {"x-request-id": str(os.getpid())}
            client.post("/charges", body={"order": order}, cast_to=object, options={"headers": pid})
    """
    write("agent.py", source)

    def answer(request):
        if len(server.received) == 1:
            os.kill(int(request.headers["x-request-id"]), signal.SIGKILL)
        # The client retries this under the key that it has drawn.
        return Reply({}, 503 if len(server.received) == 2 else 200, {"retry-after-ms": "1"})

    server.answer = answer
    journal.record([sys.executable, "agent.py", server.url], id="run")
    [key] = keys_of(server)
    [pending] = json.loads(cli("inbox", "--json").stdout)
    assert pending["idempotency_key"] == key
    assert "carries an idempotency key" in pending["reason"]
    assert key in cli("inbox").stdout
    assert key in Visitor(journal).get("/inbox").text

    write("runback.toml", IDEMPOTENT)
    assert journal.resume("run").status == "ok"
    assert [sent == key for sent in keys_of(server)] == [True, True, True, False]
    recorded = [step["request_key"] for step in journal.describe("run")["steps"]]
    assert recorded == keys_of(server)[1:]


def pay(server, client="requests", key=None):
    headers = {"Idempotency-Key": key or library_key()}
    return CLIENTS[client]("POST", f"{server.url}/charges", headers=headers, data=b"A1").status


def cut_off(agent, monkeypatch):
    """Records the agent, and interrupts it once the service has its first request."""

    def send(adapter, *args, original=requests.adapters.HTTPAdapter.build_response):
        original(adapter, *args).close()
        raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(requests.adapters.HTTPAdapter, "build_response", send)
        agent.with_options(id="run")()


def test_without_the_setting_a_person_decides_and_the_key_is_kept(journal, server, monkeypatch):
    agent = runback.agent(lambda: pay(server))
    cut_off(agent, monkeypatch)
    assert journal.resume("run", agent=agent).status == "waiting"
    assert [pending.idempotency_key for pending in journal.inbox()] == keys_of(server)
    journal.settle("run", 1, runback.NOT_DONE)
    assert journal.resume("run", agent=agent).status == "ok"
    first, second = keys_of(server)
    assert first == second


def test_a_request_without_a_key_is_never_sent_again(journal, server, write, monkeypatch):
    write("runback.toml", IDEMPOTENT)
    agent = runback.agent(lambda: requests.post(f"{server.url}/charges").ok)
    cut_off(agent, monkeypatch)
    assert journal.resume("run", agent=agent).status == "waiting"
    assert (len(server.received), journal.inbox()[0].idempotency_key) == (1, None)


@pytest.mark.parametrize("client", CLIENTS)
def test_a_retry_after_the_resume_has_the_key_of_the_try_before(journal, server, client):
    interruptions = [KeyboardInterrupt]

    @runback.agent
    def agent():
        key = library_key()
        pay(server, client, key)
        if interruptions:
            raise interruptions.pop()
        pay(server, client, key)

    with pytest.raises(KeyboardInterrupt):
        agent.with_options(id="run")()
    assert journal.resume("run", agent=agent).status == "ok"
    first, second = server.received
    assert (first.headers["idempotency-key"], b"A1") == (
        second.headers["idempotency-key"],
        second.body,
    )


def test_a_tool_that_starts_afresh_keeps_the_key_of_its_request(journal, server, monkeypatch):
    charge = runback.effect(name="charge")(lambda: pay(server))
    agent = runback.agent(lambda: (charge(), charge()))
    cut_off(agent, monkeypatch)
    [pending] = journal.inbox()
    assert (pending.name, [pending.idempotency_key]) == ("charge", keys_of(server))
    journal.settle("run", 1, runback.NOT_DONE)
    assert journal.resume("run", agent=agent).status == "ok"
    first, second, third = keys_of(server)
    assert first == second != third


def test_a_key_that_was_redacted_is_not_replaced_by_another(journal, server, write, monkeypatch):
    write("runback.toml", IDEMPOTENT + "[redact]\npatterns = ['ann-[\\w-]+']\n")
    agent = runback.agent(lambda: pay(server, key=f"ann-{library_key()}"))
    cut_off(agent, monkeypatch)
    assert "ann-" not in journal.describe("run", 1)["request_key"]
    with pytest.raises(runback.Error, match="idempotency key was redacted"):
        journal.resume("run", agent=agent)
    assert len(server.received) == 1
