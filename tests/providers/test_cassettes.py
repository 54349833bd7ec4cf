import json
from urllib.parse import urlsplit

import pytest

from runback.providers import detect
from runback.providers.conversation import Usage
from tests.support.cassettes import exchanges, needs_cassettes

pytestmark = needs_cassettes


class Call:
    def __init__(self, exchange):
        self.id, self.status = exchange.id, exchange.status
        self.path, self.body = urlsplit(exchange.url).path, json.loads(exchange.request_body)
        self.text = exchange.decoded_body.decode()
        self.provider = detect(self.path, self.body)
        if self.provider:
            self.prompt = self.provider.prompt(self.path, self.body)
            self.reply = self.provider.reply(self.text)


@pytest.fixture(scope="module")
def posts():
    return [Call(exchange) for exchange in exchanges() if exchange.method == "POST"]


@pytest.fixture(scope="module")
def calls(posts):
    return {post.id: post for post in posts if post.provider}


def test_every_post_is_recognised_but_traces(posts):
    assert {post.path.rpartition("/")[2] for post in posts if not post.provider} == {
        "ingest",
    }


def test_every_answer_has_a_message_and_every_error_has_none(calls):
    for call in calls.values():
        assert call.prompt.model, call.id
        if call.status == 200:
            assert call.reply.message.text or call.reply.message.tool_calls, call.id
            assert call.reply.model or call.path.endswith("/compact"), call.id
        else:
            assert call.reply.message is None, call.id
            assert call.reply.usage == Usage(absent="the response is an error"), call.id


def test_usage_is_absent_only_where_the_provider_gave_none(calls):
    assert {
        call.id for call in calls.values() if call.status == 200 and call.reply.usage.absent
    } == {
        "http-otel-contrib/chat_completion_streaming_not_complete#0",
        "http-pydantic-ai/openai_responses/openai_responses_model_retry#0",
    }


def test_only_the_calls_with_mcp_servers_can_write(calls):
    writing = {call.id for call in calls.values() if call.provider.can_write(call.body)}
    assert writing == {name for name in calls if "mcp_servers" in name}
    assert writing


@pytest.mark.parametrize(
    ("cassette", "tool", "arguments", "usage"),
    [
        ("llm-openai/tool_use_basic", "multiply", {"a": 1231, "b": 2331}, Usage(54, 20)),
        ("llm-openai/tools_streaming_variant_d", "llm_version", {}, Usage(57, 17)),
        (
            "llm-openai/responses_tool_use_streaming",
            "multiply",
            {"a": 1231, "b": 2331},
            Usage(58, 23),
        ),
        ("llm-anthropic/tools", "pelican_name_generator", {}, Usage(542, 62)),
        (
            "llm-gemini/tools_with_gemini_3_thought_signatures",
            "multiply",
            {"x": 5, "y": 3},
            Usage(60, 48),
        ),
    ],
)
def test_a_streamed_call_is_the_one_the_agent_sent_back(calls, cassette, tool, arguments, usage):
    reply, later = calls[f"http-{cassette}#0"].reply, calls[f"http-{cassette}#1"].prompt
    sent_back = [call for message in later.messages for call in message.tool_calls]
    for call in reply.message.tool_calls[0], sent_back[0]:
        assert (call.name, call.arguments) == (tool, arguments)
    assert reply.usage == usage
    assert later.messages[-1].role == "tool"


def test_a_whole_response_is_passed_through_or_streamed_without_loss(calls):
    plain = [call for call in calls.values() if call.status == 200 and call.text.startswith("{")]
    assert len({call.provider.name for call in plain}) == 4
    for call in plain:
        document = json.loads(call.text)
        kind, text = call.provider.render(call.path, "", call.body, document)
        assert (kind, json.loads(text)) == ("application/json", document), call.id

        path = call.path.replace(":generate", ":streamGenerate")
        body = {**call.body, "stream": True, "stream_options": {"include_usage": True}}
        kind, text = call.provider.render(path, "alt=sse", body, document)
        assert (kind, call.provider.reply(text)) == ("text/event-stream", call.reply), call.id


def test_a_response_cut_anywhere_gives_the_true_output_count_or_none(calls):
    for call in calls.values():
        for eighth in range(8):
            usage = call.provider.reply(call.text[: len(call.text) * eighth // 8]).usage
            assert usage.output_tokens in (None, call.reply.usage.output_tokens), call.id
            assert usage.output_tokens or usage.absent, call.id
