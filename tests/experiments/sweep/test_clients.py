"""A fault reaches the agent as its client would raise it."""

import http.client
import json
import smtplib
import time
import urllib.error
from contextlib import suppress
from pathlib import Path

import aiohttp
import httpx
import httpx2
import openai
import pytest
import requests

import runback
from tests.support.clients import CLIENTS, send_on_a_bare_socket
from tests.support.mail import PASSWORD, MailServer
from tests.support.server import completion

pytestmark = pytest.mark.slow

ERRORS = {
    "httpx": (httpx.ConnectError, httpx.ReadTimeout, httpx.RemoteProtocolError),
    "requests": (
        requests.ConnectionError,
        requests.ReadTimeout,
        requests.exceptions.ChunkedEncodingError,
    ),
    "aiohttp": (aiohttp.ClientConnectorError, TimeoutError, aiohttp.ClientPayloadError),
    "urllib": (urllib.error.URLError, TimeoutError, http.client.IncompleteRead),
    "httpx2": (httpx2.ConnectError, httpx2.ReadTimeout, httpx2.RemoteProtocolError),
}


@pytest.mark.parametrize("client", ERRORS)
def test_a_client_raises_its_own_errors(journal, record, server, client):
    seen = []

    def agent():
        try:
            seen.append(CLIENTS[client]("POST", f"{server.url}/refunds", data=b"{}").status)
        except Exception as error:
            seen.append(error)
        return type(seen[-1]).__name__

    run, agent = record(agent)
    for fault, error in zip(("error", "timeout", "cut_off"), ERRORS[client], strict=True):
        fork = journal.fork(run, at=1, fault=fault, agent=agent)
        assert isinstance(seen[-1], error)
        assert journal.replay(fork.id, agent=agent).verdict == "match"
    journal.fork(run, at=1, fault="429", agent=agent)
    assert seen[-1] == 429
    assert len(server.received) == 1


def test_urllib3_retries_a_refused_request_and_not_one_that_was_sent(sweep, server):
    found = sweep(lambda: CLIENTS["urllib3"]("POST", server.url).status, "error,lost_answer")
    assert [case.fault for case in found.covered] == ["error", "error:persistent", "lost_answer"]
    assert found.findings == ()


def test_a_deadline_of_tenacity_is_no_loop(sweep, server):
    tenacity = pytest.importorskip("tenacity", reason="the frameworks bring it")

    @tenacity.retry(stop=tenacity.stop_after_delay(600), wait=tenacity.wait_fixed(1))
    def agent():
        requests.get(server.url).raise_for_status()

    found = sweep(lambda: agent(), "500")
    assert (found.findings, found.not_covered, len(found.covered)) == ((), (), 2)


def look_up_order(order):
    return {"total": 5}


def send_refund(order):
    with open("refunds.txt", "a") as refunds:
        print(order, file=refunds)
    return {"refunded": 5}


def send_refund_once(order):
    if not Path("refunds.txt").exists():
        Path("refunds.txt").write_text(order)
    return {"refunded": 5}


def tool_loop(server, tools, tries):
    """A plain loop that retries each tool, and then tells the model of the error."""
    client = openai.OpenAI(base_url=server.url, api_key="k")
    offered = [{"type": "function", "function": {"name": tool.__name__}} for tool in tools]

    def answer(request):
        told = [each["content"] for each in request.json["messages"] if each["role"] == "tool"]
        done = sum("Error" not in each for each in told)
        if done == len(tools):
            return completion("The refund was sent.")
        function = {"name": tools[done].__name__, "arguments": '{"order": "A1"}'}
        call = {"id": f"call_{len(told)}", "type": "function", "function": function}
        return completion({"role": "assistant", "content": None, "tool_calls": [call]})

    def use(call):
        tool = next(tool for tool in tools if tool.__name__ == call.function.name)
        for _ in range(tries):
            try:
                return json.dumps(tool(**json.loads(call.function.arguments)))
            except OSError:
                time.sleep(3600)
        return "Error: no answer"

    def agent():
        messages = [{"role": "user", "content": "Refund A1."}]
        while True:
            reply = client.chat.completions.create(model="m", messages=messages, tools=offered)
            said = reply.choices[0].message
            if not said.tool_calls:
                return said.content
            messages.append(said.model_dump(exclude_none=True))
            for call in said.tool_calls:
                messages.append({"role": "tool", "tool_call_id": call.id, "content": use(call)})

    server.answer = answer
    return agent


@pytest.mark.parametrize(("refund", "count"), [(send_refund, 1), (send_refund_once, 0)])
def test_unlabelled_tools_are_judged_by_what_they_do(sweep, server, refund, count):
    found = sweep(tool_loop(server, [look_up_order, refund], tries=2), "lost_answer")
    assert found.effects == (refund.__name__,)
    assert [(each.kind, each.step) for each in found.findings] == [("repeated_effect", 4)][:count]
    assert found.not_covered == ()
    assert Path("refunds.txt").read_text().split() == ["A1"]


def test_an_sdk_retries_by_itself_and_gets_the_recorded_answer(journal, record, server):
    run, agent = record(tool_loop(server, [look_up_order], tries=1))
    fork = journal.fork(run, at=1, fault="429", agent=agent)
    statuses = [step.facts.get("http_status") for step in journal.show(fork.id).steps]
    assert (statuses, fork.outcome.changed) == ([429, 200, None, 200], False)
    assert len(server.received) == 2


def test_a_whole_reply_in_words_is_cut_off_by_the_token_limit(journal, record, server):
    server.answer = lambda request: completion("12345678")

    def agent():
        client = openai.OpenAI(base_url=server.url, api_key="k")
        messages = [{"role": "user", "content": "Count to eight."}]
        [choice] = client.chat.completions.create(model="m", messages=messages).choices
        return [choice.message.content, choice.finish_reason]

    run, agent = record(agent)
    fork = journal.fork(run, at=1, fault="cut_off", agent=agent)
    assert fork.outcome.after["value"] == ["1234", "length"]


@pytest.mark.parametrize("yes", [False, True])
def test_the_model_is_asked_only_with_consent(sweep, server, yes):
    found = sweep(tool_loop(server, [send_refund], tries=1), "lost_answer", yes=yes)
    assert [(each.kind, each.needs_model) for each in found.findings] == (
        [("repeated_effect", True)] if yes else []
    )
    assert [case.cause for case in found.not_covered] == ([] if yes else ["model"])
    assert (found.spent.model_calls, found.estimate.model_calls) == ((2, 0) if yes else (0, 1))


def test_a_budget_keeps_the_model_from_being_asked(sweep, server):
    agent = tool_loop(server, [send_refund], tries=1)
    found = sweep(agent, "lost_answer", yes=True, max_tokens=1)
    assert ([case.cause for case in found.not_covered], len(server.received)) == (["budget"], 2)


def test_a_tool_that_runs_again_makes_no_connection_of_its_own(sweep, server):
    @runback.step
    def get_order():
        send_on_a_bare_socket(server.url)
        return requests.get(server.url).json()

    found = sweep(lambda: get_order(), "500")
    assert (found.verdict, len(found.not_covered)) == ("not covered", 1)


def test_a_retry_after_a_disconnection_sends_mail_twice(sweep):
    def agent():
        for _ in range(2):
            with suppress(smtplib.SMTPServerDisconnected):
                with smtplib.SMTP("127.0.0.1", mail.port, local_hostname="here") as smtp:
                    smtp.login("ann", PASSWORD)
                    smtp.sendmail("a@example.com", ["b@example.com"], "Subject: Hello\n\nHello.")
                return

    with MailServer() as mail:
        [finding] = sweep(agent, "lost_answer").findings
    assert (finding.kind, finding.name, mail.connections) == ("repeated_effect", "smtp.sendmail", 1)


@pytest.mark.parametrize(("ending", "count"), [("", 1), (" ON CONFLICT DO NOTHING", 0)])
def test_a_transaction_whose_commit_is_lost_may_insert_twice(sweep, postgres_server, ending, count):
    import psycopg

    def agent():
        for _ in range(2):
            with suppress(psycopg.OperationalError):
                with psycopg.connect(postgres_server) as connection:
                    connection.execute("CREATE TEMPORARY TABLE refunds (cents int)")
                    connection.execute(f"INSERT INTO refunds VALUES (5){ending}")
                return

    found = sweep(agent, "lost_answer")
    assert [each.kind for each in found.findings] == ["repeated_effect"][:count]
    assert [case.name for case in found.covered] == ["postgres.COMMIT"]
