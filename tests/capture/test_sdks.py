"""The real SDKs, against a loopback stand-in for each provider."""

import asyncio
import json
from urllib.parse import urlsplit

import anthropic
import openai
import pytest
from google import genai

import runback
from runback import providers
from tests.support.server import Reply, completion

HI = [{"role": "user", "content": "hi"}]


def provider(request):
    """Answers with the name of the model that was asked."""
    url = urlsplit(request.path)
    dialect = providers.detect(url.path, request.json)
    answer = f"I am {dialect.model(url.path, request.json)}"
    content_type, text = dialect.render(url.path, url.query, request.json, answer)
    chunks = (line.encode() for line in text.splitlines(keepends=True))
    return Reply(chunks, headers={"content-type": content_type})


def chat(url):
    client = openai.OpenAI(base_url=url, api_key="k")
    return client.chat.completions.create(model="small", messages=HI).choices[0].message.content


def chat_stream(url):
    client = openai.OpenAI(base_url=url, api_key="k")
    chunks = client.chat.completions.create(model="small", messages=HI, stream=True)
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


def chat_async_stream(url):
    async def ask():
        async with openai.AsyncOpenAI(base_url=url, api_key="k") as client:
            chunks = await client.chat.completions.create(model="small", messages=HI, stream=True)
            return "".join([c.delta.content or "" async for chunk in chunks for c in chunk.choices])

    return asyncio.run(ask())


def responses(url):
    client = openai.OpenAI(base_url=url, api_key="k")
    return client.responses.create(model="small", input="hi").output_text


def responses_stream(url):
    client = openai.OpenAI(base_url=url, api_key="k")
    with client.responses.stream(model="small", input="hi") as stream:
        return stream.get_final_response().output_text


def messages(url):
    async def ask():
        async with anthropic.AsyncAnthropic(base_url=url, api_key="k") as client:
            return await client.messages.create(model="small", max_tokens=9, messages=HI)

    return asyncio.run(ask()).content[0].text


def messages_stream(url):
    client = anthropic.Anthropic(base_url=url, api_key="k")
    with client.messages.stream(model="small", max_tokens=9, messages=HI) as stream:
        return "".join(stream.text_stream)


def gemini(url):
    with genai.Client(api_key="k", http_options={"base_url": url}) as client:
        return client.models.generate_content(model="small", contents="hi").text


def gemini_stream(url):
    with genai.Client(api_key="k", http_options={"base_url": url}) as client:
        chunks = client.models.generate_content_stream(model="small", contents="hi")
        return "".join(chunk.text or "" for chunk in chunks)


@pytest.mark.parametrize(
    "ask",
    [
        *(chat, chat_stream, chat_async_stream, responses, responses_stream),
        *(messages, messages_stream, gemini, gemini_stream),
    ],
)
def test_a_model_call_records_forks_and_replays(server, journal, ask):
    server.answer = provider
    assert runback.agent(lambda: ask(server.url))() == "I am small"
    (step,) = journal.describe("last")["steps"]
    assert (step["kind"], step["status"], step["model"]) == ("model", "ok", "small")
    assert step["reply"]["text"] == "I am small"

    switched = journal.fork("last", at=1, model="large")
    assert switched.outcome.after["value"] == switched.next_decision.after["text"] == "I am large"
    assert journal.diff("last", switched.id).factors == ("model",)
    server.stop()
    edited = journal.fork("last", at=1, result="I was edited")
    assert edited.outcome.after["value"] == "I was edited"
    assert [journal.replay(run).verdict for run in ("last", switched.id, edited.id)] == [
        "match"
    ] * 3
    assert len(server.received) == 2


def test_each_retry_is_a_step_with_its_model_settings_and_usage(server, journal):
    busy = Reply({"error": {"message": "busy"}}, 429, {"retry-after-ms": "1"})
    replies = iter([busy, busy, completion("hello", model="small-2026")])
    server.answer = lambda request: next(replies)
    client = openai.OpenAI(base_url=server.url, api_key="k")
    runback.agent(lambda: client.chat.completions.create(model="small", messages=HI, top_p=0.5))()
    run = journal.describe("last")
    assert [(step["status"], step["retry_of"]) for step in run["steps"]] == [
        *(("error", None), ("error", 1), ("ok", 2)),
    ]
    assert "input_tokens" not in run["steps"][0]["usage"]
    assert run["steps"][2]["usage"] == {"input_tokens": 10, "output_tokens": 3}
    assert run["conditions"]["settings"] == [{"top_p": 0.5}]
    assert run["conditions"]["models"][0]["answered_by"] == "small-2026"
    assert journal.replay("last").verdict == "match"


def test_an_sdks_error_raised_through_an_effect_keeps_its_fields(server, journal):
    server.answer = lambda request: Reply({"error": {"code": "nope"}}, 400)
    ask = runback.effect(name="ask")(lambda: chat(server.url))

    @runback.agent
    def agent():
        try:
            ask()
        except openai.BadRequestError as error:
            return [error.status_code, error.code, json.loads(error.response.text)]

    assert agent() == [400, "nope", {"error": {"code": "nope"}}]
    assert journal.replay("last").verdict == "match"
