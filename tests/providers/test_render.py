"""What `render` writes is judged by the providers' own SDKs."""

import json

import anthropic
import httpx
import httpx2
import openai
import pytest
from google import genai

from runback.core.errors import Error
from runback.providers import detect, named

MODEL = "some-model"
URL = "http://127.0.0.1"
TURNS = [{"role": "user", "content": "hi"}]
CALLS = [("zoom", {"by": 2, "on": "é"}), ("stop", {})]
TOOL_CALLS = [{"name": name, "arguments": arguments} for name, arguments in CALLS]
REQUESTS = {
    "openai.chat": ("/v1/chat/completions", {"model": MODEL, "messages": TURNS}),
    "openai.responses": ("/v1/responses", {"model": MODEL, "input": "hi"}),
    "anthropic.messages": ("/v1/messages", {"model": MODEL, "messages": TURNS, "max_tokens": 9}),
    "gemini.generate": (f"/v1/models/{MODEL}:generateContent", {"contents": [{"parts": []}]}),
}


def answering(answer, library=httpx2):
    def handle(request):
        path, body = request.url.path, json.loads(request.content)
        kind, text = detect(path, body).render(path, request.url.query.decode(), body, answer)
        return library.Response(200, headers={"content-type": kind}, content=text.encode())

    return library.Client(transport=library.MockTransport(handle))


def strict(sdk, answer):
    return sdk(
        api_key="k", base_url=URL, http_client=answering(answer), _strict_response_validation=True
    )


def ask_chat(answer, streamed):
    completions = strict(openai.OpenAI, answer).chat.completions
    if streamed:
        usage = {"include_usage": True}
        with completions.stream(model=MODEL, messages=TURNS, stream_options=usage) as stream:
            completion = stream.get_final_completion()
    else:
        completion = completions.create(model=MODEL, messages=TURNS)
    [choice] = completion.choices
    calls = [call.function for call in choice.message.tool_calls or ()]
    assert choice.finish_reason == ("tool_calls" if calls else "stop")
    assert (completion.model, completion.usage.total_tokens) == (MODEL, 0)
    return choice.message.content or "", [(call.name, json.loads(call.arguments)) for call in calls]


def ask_responses(answer, streamed):
    responses = strict(openai.OpenAI, answer).responses
    if streamed:
        with responses.stream(model=MODEL, input="hi") as stream:
            deltas = [each.delta for each in stream if each.type == "response.output_text.delta"]
            response = stream.get_final_response()
        assert "".join(deltas) == response.output_text
    else:
        response = responses.create(model=MODEL, input="hi")
    assert (response.model, response.status, response.usage) == (MODEL, "completed", None)
    calls = [item for item in response.output if item.type == "function_call"]
    return response.output_text, [(call.name, json.loads(call.arguments)) for call in calls]


def ask_anthropic(answer, streamed):
    messages = strict(anthropic.Anthropic, answer).messages
    if streamed:
        with messages.stream(model=MODEL, messages=TURNS, max_tokens=9) as stream:
            message = stream.get_final_message()
    else:
        message = messages.create(model=MODEL, messages=TURNS, max_tokens=9)
    calls = [(block.name, block.input) for block in message.content if block.type == "tool_use"]
    assert (message.model, message.stop_reason) == (MODEL, "tool_use" if calls else "end_turn")
    return "".join(block.text for block in message.content if block.type == "text"), calls


def ask_gemini(answer, streamed):
    options = genai.types.HttpOptions(base_url=URL, httpx_client=answering(answer, httpx))
    client = genai.Client(api_key="k", vertexai=False, http_options=options)
    if streamed:
        [response] = client.models.generate_content_stream(model=MODEL, contents="hi")
    else:
        response = client.models.generate_content(model=MODEL, contents="hi")
    assert (response.model_version, response.usage_metadata) == (MODEL, None)
    return response.text or "", [(call.name, call.args) for call in response.function_calls or ()]


@pytest.mark.parametrize("ask", [ask_chat, ask_responses, ask_anthropic, ask_gemini])
@pytest.mark.parametrize("streamed", [False, True], ids=["plain", "streamed"])
@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("Two\n\nlines\u2028é", ("Two\n\nlines\u2028é", [])),
        ("", ("", [])),
        ({"tool_calls": TOOL_CALLS}, ("", CALLS)),
        ({"text": "On it", "tool_calls": TOOL_CALLS}, ("On it", CALLS)),
    ],
    ids=["text", "empty", "calls", "both"],
)
def test_the_sdk_reads_the_answer_that_was_given(ask, streamed, answer, expected):
    assert ask(answer, streamed) == expected


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
def test_a_legacy_completion_is_answered_with_text():
    completions = strict(openai.OpenAI, "Done").completions
    assert completions.create(model=MODEL, prompt="hi").choices[0].text == "Done"
    [chunk] = completions.create(model=MODEL, prompt="hi", stream=True)
    assert chunk.choices[0].text == "Done"


def test_a_legacy_completion_cannot_call_tools():
    with pytest.raises(Error, match="cannot call tools"):
        named("openai.chat").render(
            "/completions", "", {"prompt": "hi"}, {"tool_calls": TOOL_CALLS}
        )


def test_a_whole_anthropic_response_is_streamed_with_its_thinking_and_usage():
    thinking = {"type": "thinking", "thinking": "hm", "signature": "c2ln"}
    path, body = REQUESTS["anthropic.messages"]
    document = json.loads(detect(path, body).render(path, "", body, "Done")[1])
    document["content"].insert(0, thinking)
    document["usage"] = {"input_tokens": 10, "output_tokens": 5}
    with strict(anthropic.Anthropic, document).messages.stream(**body) as stream:
        message = stream.get_final_message()
    assert message.content[0].to_dict() == thinking
    assert (message.usage.input_tokens, message.usage.output_tokens) == (10, 5)


def test_gemini_streams_an_array_unless_events_are_asked_for():
    _, body = REQUESTS["gemini.generate"]
    kind, text = named("gemini.generate").render("/models/m:streamGenerateContent", "", body, "Hi")
    [chunk] = json.loads(text)
    assert kind == "application/json"
    assert chunk["candidates"][0]["content"]["parts"] == [{"text": "Hi"}]


@pytest.mark.parametrize("name", REQUESTS)
def test_a_given_answer_reads_back_with_its_ids_and_no_usage(name):
    path, body = REQUESTS[name]
    _, text = named(name).render(path, "", body, {"tool_calls": [{"name": "f", "id": "mine"}]})
    reply = named(name).reply(text)
    assert reply.message.tool_calls[0].id == "mine"
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (None, None)


@pytest.mark.parametrize("name", ["openai.chat", "openai.responses", "anthropic.messages"])
def test_ids_repeat_for_the_same_request_and_differ_between_calls_and_requests(name):
    path, body = REQUESTS[name]

    def ids(body):
        _, text = named(name).render(path, "", body, {"tool_calls": TOOL_CALLS})
        return [call.id for call in named(name).reply(text).message.tool_calls]

    assert ids(body) == ids(body)
    assert len({*ids(body), *ids({**body, "seed": 1})}) == 4


@pytest.mark.parametrize("name", REQUESTS)
@pytest.mark.parametrize("answer", [None, 7, ["hi"], {"answer": "hi"}])
def test_any_other_answer_is_refused_with_the_accepted_forms(name, answer):
    path, body = REQUESTS[name]
    with pytest.raises(Error) as refused:
        named(name).render(path, "", body, answer)
    assert json.dumps(answer) in refused.value.message
    assert '"tool_calls"' in refused.value.hint
    assert f"a complete {name} response" in refused.value.hint


@pytest.mark.parametrize("name", ["anthropic.messages", "gemini.generate"])
def test_arguments_must_be_an_object_where_the_format_has_no_other_way(name):
    path, body = REQUESTS[name]
    with pytest.raises(Error, match="call to f are not a JSON object"):
        named(name).render(path, "", body, {"tool_calls": [{"name": "f", "arguments": "{oh"}]})
