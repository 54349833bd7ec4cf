"""The formats of the model families on Bedrock, as AWS documents them."""

import json

import pytest

from runback.providers import detect, named, only_reads
from runback.providers.conversation import Message, ToolCall, Usage
from runback.providers.editing import with_setting
from runback.providers.results import results_in, with_result

METRICS = {"amazon-bedrock-invocationMetrics": {"inputTokenCount": 7, "outputTokenCount": 2}}
CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
HELLO = {"messages": [{"role": "user", "content": [{"text": "Hi"}]}]}
FAMILIES = {
    "meta.llama3-8b-instruct-v1%3A0": (
        {"prompt": "Hi"},
        [{"generation": "Hel"}, {"generation": "lo", "stop_reason": "stop", **METRICS}],
    ),
    "mistral.mistral-7b-instruct-v0%3A2": (
        {"prompt": "Hi"},
        [{"outputs": [{"text": "Hel"}]}, {"outputs": [{"text": "lo"}], **METRICS}],
    ),
    "amazon.titan-text-lite-v1": (
        {"inputText": "Hi"},
        [{"outputText": "Hel"}, {"outputText": "lo", **METRICS}],
    ),
    "openai.gpt-oss-20b-1%3A0": (
        CHAT,
        [
            {"choices": [{"delta": {"content": "Hello"}}]},
            {"choices": [{"delta": {}, "finish_reason": "stop"}], **METRICS},
        ],
    ),
    "mistral.mistral-large-2407-v1%3A0": (
        CHAT,
        [
            {"choices": [{"message": {"content": "Hel"}, "stop_reason": None}]},
            {"choices": [{"message": {"content": "lo"}, "stop_reason": "stop"}], **METRICS},
        ],
    ),
}


@pytest.mark.parametrize("model", FAMILIES)
def test_each_family_is_read_and_written(model):
    body, events = FAMILIES[model]
    path = f"/model/{model}/invoke"
    provider = detect(path, body)
    assert provider.prompt(path, body).messages == (Message("user", "Hi"),)
    reply = provider.reply("".join(f"event: chunk\ndata: {json.dumps(e)}\n\n" for e in events))
    assert (reply.message.text, reply.usage, reply.is_whole) == ("Hello", Usage(7, 2), True)
    for ending in ("", "-with-response-stream"):
        written = provider.reply(provider.render(path + ending, "", body, "Bye")[1])
        assert (written.message.text, written.is_whole) == ("Bye", True)
        assert written.usage.input_tokens is None


@pytest.mark.parametrize(
    ("path", "body", "is_read"),
    [
        ("/model/amazon.titan-embed-text-v2%3A0/invoke", {"inputText": "Hi"}, True),
        ("/model/m/count-tokens", {"input": {"converse": HELLO}}, True),
        ("/guardrail/g/version/1/apply", {"source": "INPUT", "content": []}, True),
        ("/model/stability.sd3-large-v1%3A0/invoke", {"prompt": "A cat"}, False),
        ("/model/7/converse", {"messages": ["Hi"]}, False),
    ],
)
def test_what_is_no_model_call(path, body, is_read):
    assert (detect(path, body), only_reads(path, body)) == (None, is_read)


def test_a_tool_that_bedrock_runs_is_not_the_agents_and_may_write():
    converse = named("bedrock.converse")
    content = [
        {"toolUse": {"toolUseId": "1", "name": "nova_grounding", "type": "server_tool_use"}},
        {"citationsContent": {"content": [{"text": "Found."}]}},
        {"toolUse": {"toolUseId": "2", "name": "f", "input": {"a": 1}}},
    ]
    reply = converse.reply(json.dumps({"output": {"message": {"content": content}}}))
    assert reply.message == Message("assistant", "Found.", (ToolCall("f", {"a": 1}, "2"),))
    for name, can_write in (("nova_grounding", False), ("send_mail", True)):
        tools = {"toolConfig": {"tools": [{"systemTool": {"name": name}}]}}
        assert converse.can_write(tools) is can_write


def test_a_failed_result_is_replaced_by_a_successful_one():
    failed = {"toolUseId": "1", "status": "error", "content": [{"text": "No."}]}
    request = {"messages": [{"role": "user", "content": [{"toolResult": failed}]}]}
    [old] = results_in(request)
    [new] = results_in(with_result(request, old, "Yes."))
    assert [(old.text, old.is_error), (new.text, new.is_error)] == [("No.", True), ("Yes.", False)]


@pytest.mark.parametrize(
    ("provider", "key", "added"),
    [
        ("bedrock.converse", "max_tokens", {"inferenceConfig": {"maxTokens": 1}}),
        ("bedrock.converse", "top_k", {"additionalModelRequestFields": {"top_k": 1}}),
        ("bedrock.converse", "outputConfig.effort", {"outputConfig": {"effort": 1}}),
        ("bedrock.nova", "topK", {"inferenceConfig": {"topK": 1}}),
        ("bedrock.anthropic", "top_k", {"top_k": 1}),
    ],
)
def test_a_setting_goes_where_the_api_takes_it(provider, key, added):
    assert with_setting(provider, HELLO, key, 1) == HELLO | added
