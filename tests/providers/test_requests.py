import copy

import pytest

from runback.providers import detect, named, only_reads, read_message
from runback.providers.conversation import Message, Prompt, ToolCall
from runback.providers.editing import with_setting

TURNS = [{"role": "user", "content": "hi"}]
CHAT = {"model": "m", "messages": TURNS}
RESPONSES = {"model": "m", "input": "hi"}
MESSAGES = {**CHAT, "max_tokens": 9}
GEMINI = {"contents": [{"parts": [{"text": "hi"}]}]}
ON_VERTEX = {"anthropic_version": "vertex-2023-10-16", "messages": TURNS, "max_tokens": 9}
VERTEX = "/v1/projects/p/locations/l/publishers"

CALLS = [
    ("/v1/chat/completions", CHAT, "openai.chat"),
    ("/v1beta/openai/chat/completions", CHAT, "openai.chat"),
    ("/openai/deployments/m/chat/completions", {"messages": TURNS}, "openai.chat"),
    ("/v1/completions", {"model": "m", "prompt": "hi"}, "openai.chat"),
    ("/gateway/responses", RESPONSES, "openai.responses"),
    ("/v1/responses/compact", {"model": "m", "input": TURNS}, "openai.responses"),
    ("/v1/messages", MESSAGES, "anthropic.messages"),
    (f"{VERTEX}/anthropic/models/m:rawPredict", ON_VERTEX, "anthropic.messages"),
    (f"{VERTEX}/anthropic/models/m:streamRawPredict", ON_VERTEX, "anthropic.messages"),
    ("/v1beta/models/m:generateContent", GEMINI, "gemini.generate"),
    (f"{VERTEX}/google/models/m:streamGenerateContent", GEMINI, "gemini.generate"),
]


@pytest.mark.parametrize(("path", "body", "name"), CALLS)
def test_a_model_call_is_recognised_on_any_base_path(path, body, name):
    provider = detect(path, body)
    assert provider.name == name
    assert named(name) is provider
    assert provider.model(path, body) == "m"
    assert provider.prompt(path, body).messages == (Message("user", "hi"),)
    assert not only_reads(path, body)


@pytest.mark.parametrize(("path", "body", "name"), CALLS)
def test_the_model_is_swapped_wherever_the_request_names_it(path, body, name):
    before = copy.deepcopy(body)
    new_path, new_body = named(name).with_model(path, body, "other")
    assert detect(new_path, new_body).model(new_path, new_body) == "other"
    assert new_path == path.replace("/m:", "/other:").replace("/m/", "/other/")
    assert body == before


def test_vertex_gets_no_model_in_the_body():
    path = f"{VERTEX}/anthropic/models/m:rawPredict"
    assert named("anthropic.messages").with_model(path, ON_VERTEX, "claude@1") == (
        f"{VERTEX}/anthropic/models/claude@1:rawPredict",
        ON_VERTEX,
    )


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/messages", {"channel": "sales", "text": "hi"}),
        ("/messages", {"messages": TURNS}),
        ("/messages", CHAT),
        ("/messages", {**MESSAGES, "messages": [{"to": "ann", "text": "hi"}]}),
        ("/v1/threads/x/messages", TURNS[0]),
        ("/v1/messages/batches", {"requests": [{"params": MESSAGES}]}),
        ("/surveys/1/responses", {"input": "yes"}),
        ("/surveys/1/responses", {"model": "m", "input": [{"question": 1}]}),
        ("/v1/responses/resp_1/cancel", RESPONSES),
        ("/tasks/1/completions", {"prompt": "hi"}),
        ("/v1/chat/completions/chatcmpl-1", CHAT),
        ("/v1/chat/completions", [CHAT]),
        ("/v1beta/cachedContents", GEMINI),
        ("/v1beta/models/m:generateContent", {"contents": "hi"}),
        ("/documents/embeddings", {"input": "hi"}),
        ("/v1/embeddings", {"model": "m", "vectors": [[0.1]]}),
        ("/posts/7/moderations", {"input": "ban"}),
        ("/leaderboard/rerank", {"season": 3}),
        ("/query", {"sql": "delete from orders"}),
        ("/v1/vector_stores/vs_1/files", {"query": "hi"}),
        ("/collections/docs/points/delete", {"points": [1]}),
        ("/records/namespaces/docs/upsert", {"query": "hi"}),
        ("/v1/tokenize", {"card": "4242"}),
        (f"{VERTEX}/google/models/imagen:predict", {"instances": []}),
    ],
)
def test_other_posts_are_taken_for_neither_a_model_call_nor_a_read(path, body):
    assert detect(path, body) is None
    assert not only_reads(path, body)


def test_an_unknown_name_is_no_provider():
    assert named("openai") is None


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/embeddings", RESPONSES),
        ("/openai/deployments/m/embeddings", {"input": ["hi"]}),
        ("/v1/responses/input_tokens", RESPONSES),
        ("/v1/messages/count_tokens", CHAT),
        (f"{VERTEX}/anthropic/models/count-tokens:rawPredict", CHAT),
        ("/v1beta/models/m:countTokens", GEMINI),
        ("/v1/chat/moderations", {"model": "m", "input": []}),
        ("/v2/rerank", {"model": "m", "query": "hi", "documents": ["a"]}),
        ("/v2/embed", {"model": "m", "texts": ["hi"]}),
        ("/api/embed", {"model": "m", "input": "hi"}),
        ("/v1/tokenize", {"model": "m", "text": "hi"}),
        ("/query", {"topK": 3, "vector": [0.1]}),
        ("/collections/docs/points/query/batch", {"searches": []}),
        ("/api/v2/tenants/t/databases/d/collections/c/query", {"query_embeddings": []}),
        ("/v1beta/models/m:embedContent", {"content": {}}),
        ("/v1beta/models/m:batchEmbedContents", {"requests": []}),
        (f"{VERTEX}/google/models/text-embedding-005:predict", {"instances": []}),
    ],
)
def test_embeddings_token_counts_and_searches_only_read(path, body):
    assert only_reads(path, body)
    assert detect(path, body) is None


def says(role, *content):
    return {"role": role, "content": list(content)}


TEXT = {"type": "text", "text": "Look"}
FUNCTION = {"name": "zoom", "arguments": '{"by": 2}'}
THE_SAME_CONVERSATION = {
    "openai.chat": {
        "messages": [
            {"role": "developer", "content": "Be brief"},
            says("user", TEXT, {"type": "image_url", "image_url": {"url": "data:"}}),
            {**says("assistant", TEXT), "tool_calls": [{"id": "c1", "function": FUNCTION}]},
            {"role": "tool", "tool_call_id": "c1", "content": '{"ok": true}'},
        ]
    },
    "openai.responses": {
        "instructions": "Be brief",
        "input": [
            says("user", {**TEXT, "type": "input_text"}, {"type": "input_image"}),
            {"type": "reasoning", "summary": []},
            says("assistant", {**TEXT, "type": "output_text"}),
            {"type": "function_call", "call_id": "c1", **FUNCTION},
            {"type": "function_call_output", "call_id": "c1", "output": '{"ok": true}'},
        ],
    },
    "anthropic.messages": {
        "system": [{"type": "text", "text": "Be brief"}],
        "messages": [
            says("user", TEXT, {"type": "image", "source": {}}),
            says(
                "assistant",
                {"type": "thinking", "thinking": "hm"},
                TEXT,
                {"type": "tool_use", "id": "c1", "name": "zoom", "input": {"by": 2}},
            ),
            says("user", {"type": "tool_result", "tool_use_id": "c1", "content": '{"ok": true}'}),
        ],
    },
    "gemini.generate": {
        "systemInstruction": {"parts": [{"text": "Be brief"}]},
        "contents": [
            {"parts": [{"text": "Look"}, {"inline_data": {"mimeType": "image/png"}}]},
            {
                "role": "model",
                "parts": [
                    {"text": "hm", "thought": True},
                    {"text": "Look"},
                    {"functionCall": {"id": "c1", "name": "zoom", "args": {"by": 2}}},
                ],
            },
            {"role": "user", "parts": [{"functionResponse": {"response": {"ok": True}}}]},
        ],
    },
}


@pytest.mark.parametrize("name", THE_SAME_CONVERSATION)
def test_one_conversation_reads_the_same_in_every_provider(name):
    body = {"model": "m", "tools": [{"name": "zoom"}], "seed": 1, **THE_SAME_CONVERSATION[name]}
    assert named(name).prompt("/models/m:generateContent", body) == Prompt(
        model="m",
        messages=(
            Message("system", "Be brief"),
            Message("user", "Look\n[image]"),
            Message("assistant", "Look", (ToolCall("zoom", {"by": 2}, "c1"),)),
            Message("tool", '{"ok": true}'),
        ),
        tools=({"name": "zoom"},),
        settings={"seed": 1},
    )


def offers(*tools):
    return {"tools": list(tools)}


def sandbox(network):
    return offers({"type": "shell", "environment": {"network_policy": {"type": network}}})


@pytest.mark.parametrize(
    ("name", "body", "writes"),
    [
        ("openai.chat", CHAT, False),
        ("openai.chat", offers({"type": "function"}, {"type": "custom"}), False),
        ("openai.chat", offers({"type": "function"}, {"type": "mcp"}), True),
        ("openai.responses", offers({"type": "web_search_2025_08_26"}), False),
        ("openai.responses", offers({"type": "code_interpreter", "container": {}}), False),
        ("openai.responses", offers({"type": "code_interpreter", "container": "c"}), True),
        ("openai.responses", offers({"type": "shell", "environment": {"container_id": "c"}}), True),
        ("openai.responses", {"input": "Hi", "previous_response_id": "resp_1"}, False),
        ("openai.responses", {"input": "Hi", "conversation": "conv_1"}, True),
        ("openai.responses", offers({"type": "mcp", "connector_id": "connector_gmail"}), True),
        ("openai.responses", offers({"type": "send_fax"}), True),
        ("openai.responses", sandbox("disabled"), False),
        ("openai.responses", sandbox("allowlist"), True),
        ("openai.responses", {"input": [offers({"type": "mcp"})]}, True),
        ("openai.responses", {"prompt": {"id": "pmpt_1"}}, True),
        ("anthropic.messages", offers({"name": "zoom"}, {"type": "bash_20250124"}), False),
        ("anthropic.messages", offers({"type": "code_execution_20250825"}), False),
        ("anthropic.messages", offers({"type": "browser_toolset_20260801"}), False),
        ("anthropic.messages", {"mcp_servers": []}, False),
        ("anthropic.messages", {"mcp_servers": [{"name": "mail"}]}, True),
        ("anthropic.messages", offers({"type": "send_fax_20270101"}), True),
        ("gemini.generate", offers({"functionDeclarations": [{}], "google_search": {}}), False),
        ("gemini.generate", offers({"mcpServers": [{"name": "mail"}]}), True),
        ("gemini.generate", {"tools": {"sendFax": {}}}, True),
        ("gemini.generate", {"cachedContent": "cachedContents/1"}, True),
    ],
)
def test_only_a_call_that_may_change_something_outside_can_write(name, body, writes):
    assert named(name).can_write(body) is writes


def test_a_gemini_setting_goes_where_the_api_has_it():
    body = with_setting("gemini.generate", {}, "serviceTier", "flex")
    body = with_setting("gemini.generate", body, "temperature", 0)
    assert body == {"serviceTier": "flex", "generationConfig": {"temperature": 0}}


@pytest.mark.parametrize(
    ("value", "text", "calls"),
    [
        ("hi", "hi", ()),
        ({"text": ""}, "", ()),
        (says("assistant", TEXT), "Look", ()),
        ({"text": "hi", "tool_calls": [{"name": "f"}]}, "hi", (ToolCall("f", {}),)),
        ({"tool_calls": [{"name": "f", "arguments": {"a": 1}}]}, "", (ToolCall("f", {"a": 1}),)),
        ({"tool_calls": [{"name": "f", "arguments": "{oh"}]}, "", (ToolCall("f", "{oh"),)),
        (
            {"content": None, "tool_calls": [{"id": "c1", "function": FUNCTION}]},
            "",
            (ToolCall("zoom", {"by": 2}, "c1"),),
        ),
    ],
)
def test_a_plain_value_is_read_as_an_assistant_message(value, text, calls):
    assert read_message(value) == Message("assistant", text, calls)


@pytest.mark.parametrize(
    "value",
    [
        None,
        7,
        ["hi"],
        {},
        {"text": 7},
        {"text": "hi", "toolcalls": []},
        {"role": "user", "content": "hi"},
        says("assistant", {"type": "tool_use", "name": "f"}),
        {"tool_calls": ["f"]},
        {"tool_calls": [{"arguments": {}}]},
    ],
)
def test_any_other_value_is_no_message(value):
    assert read_message(value) is None
