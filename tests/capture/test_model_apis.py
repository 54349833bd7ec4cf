"""Ollama, stored and background responses, Azure and Vertex AI, with real SDKs and stand-ins."""

import json
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import anthropic
import httpx
import openai
import pytest
from google import genai

import runback
from runback import providers
from runback.capture import versions
from runback.runtime.base import environment
from tests.capture.test_sdks import HI, provider
from tests.support import stock
from tests.support.server import Reply, Server

needs_ollama = pytest.mark.skipif(not find_spec("ollama"), reason="ollama is not installed")
LOOPS = [
    pytest.param(stock.ollama_chat, False, marks=needs_ollama),
    pytest.param(stock.ollama_chat, True, marks=needs_ollama),
    *((stock.responses, how) for how in ("plain", "poll", "twice", "stream", "reconnect")),
    *((stock.interactions, how) for how in ("plain", "poll", "stream")),
]
NAILS = {"tool_calls": [{"name": "count_stock", "arguments": {"item": "iron nails"}}]}


@pytest.fixture(autouse=True)
def _stand_in(server, monkeypatch):
    server.answer = stock.StandIn()
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    yield
    for clients in (stock.client_of, azure, vertex):
        clients.cache_clear()


def record(loop, url, how):
    agent = runback.agent(lambda: loop(url, how))
    assert agent.with_options(id="run")() == "small says 5 bolts"


def answer_in(fork):
    return fork.outcome.after.get("value", fork.outcome.after)


def posts(server):
    return [request.json for request in server.received if request.method == "POST"]


@pytest.mark.slow
@pytest.mark.parametrize(("loop", "how"), LOOPS)
def test_a_tool_loop_records_replays_and_forks(journal, server, loop, how):
    record(loop, server.url, how)
    run = journal.describe("run")
    first, tool, last = [step for step in run["steps"] if step["kind"] != "http"]
    assert (first["kind"], tool["name"], last["kind"]) == ("model", "count_stock", "model")
    assert "function" in journal.show("run").steps[tool["number"] - 1].facts
    assert first["reply"]["tool_calls"][0]["arguments"] == stock.BOLTS
    assert last["reply"]["text"] == "small says 5 bolts"
    assert first["usage"] == last["usage"] == {"input_tokens": 10, "output_tokens": 3}
    assert (run["usage"]["model_calls"], run["usage"]["output_tokens"]) == (2, 6)

    received = len(server.received)
    assert journal.replay("run").verdict == "match"
    assert len(server.received) == received

    at = last["number"]
    forks = {
        "small says none": journal.fork("run", at="count_stock", result="none"),
        "large says 5 bolts": journal.fork("run", at=at, model="large"),
        "small shouts 5 bolts": journal.fork("run", at=at, instructions="shouts"),
        "small says 5 bolts": journal.fork("run", at=at, resample=True),
        "Enough.": journal.fork("run", at=at, result="Enough."),
        "small says 10 iron nails": journal.fork("run", at=1, result=NAILS),
    }
    assert [answer_in(fork) for fork in forks.values()] == list(forks)
    assert len(posts(server)) == 2 + 5
    server.stop()
    assert {journal.replay(fork.id).verdict for fork in forks.values()} == {"match"}


@pytest.mark.parametrize("loop", [stock.responses, stock.interactions])
def test_a_fork_of_a_fork_still_sends_a_given_reply_in_place_of_its_id(journal, server, loop):
    record(loop, server.url, "plain")
    given = journal.fork("run", at=1, result=NAILS)
    assert answer_in(journal.fork(given.id, at=3, model="large")) == "large says 10 iron nails"


def test_a_given_reply_that_keeps_the_recorded_id_is_not_taken_for_the_recorded_one(
    journal, server
):
    record(stock.responses, server.url, "plain")
    document = journal.describe("run")["steps"][0]["output"]["body"]
    document["output"][0] |= {"call_id": "call_other", "arguments": '{"item": "nuts"}'}
    assert answer_in(journal.fork("run", at=1, result=document)) == "small says 4 nuts"


def test_a_reply_can_be_given_at_the_request_that_fetched_it(journal, server):
    record(stock.responses, server.url, "poll")
    assert answer_in(journal.fork("run", at=3, result=NAILS)) == "small says 10 iron nails"


def test_a_reference_to_an_item_of_a_given_reply_is_replaced_by_the_item(journal, server):
    client = openai.OpenAI(base_url=server.url, api_key="k").responses

    @runback.agent
    def agent():
        [call] = client.create(model="small", input=stock.QUESTION).output
        items = [
            {"role": "user", "content": stock.QUESTION},
            {"type": "item_reference", "id": call.id},
            {"type": "function_call_output", "call_id": call.call_id, "output": "7"},
        ]
        return client.create(model="small", input=items).output_text

    with pytest.raises(openai.BadRequestError):
        # The stand-in keeps no items, so only a request with the item itself succeeds.
        agent()
    assert answer_in(journal.fork("last", at=1, result=NAILS)) == "small says 7"


@pytest.mark.parametrize("loop", [stock.responses, stock.interactions])
def test_another_server_is_sent_the_recorded_conversation(journal, server, loop):
    record(loop, server.url, "plain")
    with Server() as other:
        other.answer = stock.StandIn("b")
        fork = journal.fork("run", at=3, model=f"large@{other.url}")
        assert (answer_in(fork), len(other.received)) == ("large says 5 bolts", 1)


@pytest.mark.parametrize("how", ["plain", "poll"])
def test_a_reply_that_an_approver_edited_is_sent_in_place_of_its_id(journal, server, how):
    Path("runback.toml").write_text("[tools.count_stock]\napproval = true")

    def inline():
        client = openai.OpenAI(base_url=server.url, api_key="k").responses
        said = client.create(
            model="small", input=stock.QUESTION, tools=[stock.TOOL], background=how == "poll"
        )
        while said.status == "in_progress":
            said = client.retrieve(said.id)
        [call] = said.output
        result = {"type": "function_call_output", "call_id": call.call_id, "output": call.arguments}
        return client.create(
            model="small", input=[result], previous_response_id=said.id
        ).output_text

    agent = runback.agent(inline)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("runback.capture.functions.search.find_candidates", lambda *_: [])
        with pytest.raises(runback.Waiting):
            agent.with_options(id="run")()
        journal.approve("run", "count_stock", by="ops", args={"item": "nuts"})
        assert journal.resume("run", agent=agent).status == "ok"
    sent = posts(server)[-1]
    assert "previous_response_id" not in sent
    assert json.loads(sent["input"][1]["arguments"]) == {"item": "nuts"}


@pytest.mark.parametrize(
    ("loop", "how", "code"),
    [
        *((stock.responses, how, "server_error") for how in ("poll", "reconnect")),
        pytest.param(stock.ollama_chat, True, "error", marks=needs_ollama),
    ],
)
def test_a_reply_that_fails_is_an_error_and_a_resume_asks_again(journal, server, loop, how, code):
    server.answer.fails = True
    if loop is stock.ollama_chat:
        loop = ollama_text
    with pytest.raises(RuntimeError):
        runback.agent(lambda: loop(server.url, how))()
    step = journal.describe("last")["steps"][0]
    assert (step["kind"], step["status"], step["model_error"]) == ("model", "error", code)
    assert journal.replay("last").verdict == "match"
    server.answer.fails = False
    assert journal.resume("last").status == "ok"
    assert journal.replay("last").verdict == "match"


def test_a_resume_goes_on_polling_and_counts_the_tokens_once(journal, server):
    stand_in = server.answer
    server.answer = lambda request: (
        stand_in(request) if request.method == "POST" else Reply({}, 503)
    )
    with pytest.raises(openai.InternalServerError):
        record(stock.responses, server.url, "poll")
    assert journal.describe("run")["usage"]["output_tokens"] is None
    server.answer = stand_in
    assert journal.resume("run").status == "ok"
    assert (len(posts(server)), journal.describe("run")["usage"]["output_tokens"]) == (2, 6)
    assert journal.replay("run").verdict == "match"


def test_a_cohort_does_not_count_a_failure_in_the_background_as_a_regression(journal, server):
    record(stock.responses, server.url, "poll")
    server.answer.fails = True
    cohort = journal.cohort(at=1, model="large", check=lambda run: run["status"] == "ok")
    assert cohort.rows[0].reason == "the last model call failed with server_error"


def ollama_text(url, stream):
    import ollama

    try:
        return [
            part.message.content for part in ollama.Client(host=url).chat("m", HI, stream=stream)
        ]
    except ollama.ResponseError as error:
        raise RuntimeError(error.error) from None


@pytest.mark.parametrize(("loop", "how"), [LOOPS[1], (stock.responses, "poll"), LOOPS[-1]])
def test_an_older_run_keeps_its_steps(journal, server, monkeypatch, loop, how):
    with monkeypatch.context() as older:
        older.setattr(environment, "CAPTURE_VERSION", 0)
        older.setattr(versions, "CAPTURE_VERSION", 0)
        record(loop, server.url, how)
    assert "tool" not in {step.kind for step in journal.show("run").steps}
    server.stop()
    assert journal.replay("run").verdict == "match"


@needs_ollama
@pytest.mark.parametrize("stream", [False, True])
def test_ollama_generates_text(journal, server, stream):
    import ollama

    def answer(request):
        said = f"{request.json.get('system')} {request.json.get('options')}"
        return {"response": said, "done": True, "prompt_eval_count": 4, "eval_count": 2}

    @runback.agent
    def agent():
        parts = ollama.Client(host=server.url).generate("small", "hi", stream=stream)
        return "".join(part.response for part in (parts if stream else [parts]))

    server.answer = answer
    assert agent.with_options(id="run")() == "None None"
    [step] = journal.describe("run")["steps"]
    assert (step["name"], step["usage"]["output_tokens"]) == ("ollama.generate", 2)
    changed = journal.fork("run", at=1, instructions="Be brief.", set={"seed": 1})
    assert answer_in(changed) == "Be brief. {'seed': 1}"
    assert answer_in(journal.fork("run", at=1, result="Hello.")) == "Hello."


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/api/chat", {"messages": HI}),
        ("/api/chat", {"model": "m", "messages": HI, "chat_id": 7}),
        ("/api/generate", {"model": "m", "prompt": "an invoice", "send_to": "a@example.com"}),
        ("/v1/interactions", {"model": "m", "input": "called", "customer": 7}),
        ("/v1beta/interactions", {"agent": "deep-research", "input": "hi"}),
    ],
)
def test_a_route_that_only_looks_like_a_models_stays_an_effect(journal, server, path, body):
    server.answer = lambda request: {}
    runback.agent(lambda: httpx.post(server.url + path, json=body).status_code)()
    [step] = journal.show("last").steps
    assert (step.kind, step.effect) == ("http", True)


def test_an_interaction_with_a_remote_tool_may_write():
    api = providers.named("gemini.interactions")
    assert api.can_write({"tools": [{"type": "mcp_server", "url": "https://example.com"}]})
    assert not api.can_write({"tools": [stock.TOOL, {"type": "google_search"}]})


@cache
def azure(url):
    return openai.AzureOpenAI(azure_endpoint=url, api_key="k", api_version="2025-04-01-preview")


def azure_chat(url):
    said = azure(url).chat.completions.create(model="small", messages=HI)
    return said.choices[0].message.content


def azure_responses(url):
    return azure(url).responses.create(model="small", input="hi").output_text


def azure_claude(url):
    client = anthropic.AnthropicFoundry(base_url=f"{url}/anthropic", api_key="k")
    return client.messages.create(model="small", max_tokens=9, messages=HI).content[0].text


def vertex_claude(url):
    client = anthropic.AnthropicVertex(
        base_url=f"{url}/v1", region="us-east5", project_id="p", access_token="t"
    )
    with client.messages.stream(model="small", max_tokens=9, messages=HI) as stream:
        return "".join(stream.text_stream)


@cache
def vertex(url):
    from google.oauth2.credentials import Credentials

    place = {"project": "p", "location": "us-east5", "credentials": Credentials("t")}
    return genai.Client(vertexai=True, http_options={"base_url": url}, **place)


def vertex_gemini(url):
    return vertex(url).models.generate_content(model="small", contents="hi").text


def vertex_interactions(url):
    return vertex(url).interactions.create(model="small", input="hi").output_text


@pytest.mark.parametrize(
    "ask",
    [azure_chat, azure_responses, azure_claude, vertex_claude, vertex_gemini, vertex_interactions],
)
def test_a_call_through_azure_or_vertex_ai_records_replays_and_forks(journal, server, ask):
    server.answer = provider
    assert runback.agent(lambda: ask(server.url)).with_options(id="run")() == "I am small"
    [step] = journal.describe("run")["steps"]
    assert (step["kind"], step["model"], step["effect"]) == ("model", "small", False)
    assert answer_in(journal.fork("run", at=1, model="large")) == "I am large"
    assert "small" not in server.received[-1].path
    journal.fork("run", at=1, instructions="Be brief.")
    assert b"Be brief." in server.received[-1].body
    journal.fork("run", at=1, resample=True)
    assert answer_in(journal.fork("run", at=1, result="Given.")) == "Given."
    assert (journal.replay("run").verdict, len(server.received)) == ("match", 4)
