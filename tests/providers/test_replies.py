import json

import pytest

from runback.providers import named
from runback.providers.conversation import Message, Reply, ToolCall, Usage

CHAT, RESPONSES = named("openai.chat"), named("openai.responses")
ANTHROPIC, GEMINI = named("anthropic.messages"), named("gemini.generate")
CUT = "the stream ended early"
UNREPORTED = Usage(absent="the response reports no usage")


def sse(*events):
    return "".join(f"data: {json.dumps(event, ensure_ascii=False)}\n\n" for event in events)


def chunk(finish=None, **delta):
    return {"model": "m", "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def piece(index, call_id=None, **function):
    return chunk(tool_calls=[{"index": index, "id": call_id, "function": function}])


def block(index, start, *deltas):
    return [
        {"type": "content_block_start", "index": index, "content_block": start},
        *({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas),
    ]


def candidate(*parts, **rest):
    return {"modelVersion": "m", "candidates": [{"content": {"parts": parts}, **rest}]}


CHAT_EVENTS = [
    chunk(content="Hel"),
    chunk(content="lo"),
    piece(0, "c1", name="zoom", arguments='{"by"'),
    piece(0, arguments=": 2}"),
    {**chunk("tool_calls"), "usage": {"prompt_tokens": 10, "completion_tokens": 5}},
]
RESPONSES_EVENTS = [
    {"type": "response.created", "response": {"model": "m", "status": "in_progress"}},
    {"output_index": 0, "item": {"type": "message", "role": "assistant", "content": []}},
    {"type": "response.output_text.delta", "output_index": 0, "delta": "Hel"},
    {"type": "response.output_text.delta", "output_index": 0, "delta": "lo"},
    {"output_index": 1, "item": {"type": "function_call", "call_id": "c1", "name": "zoom"}},
    {"type": "response.function_call_arguments.delta", "output_index": 1, "delta": '{"by": 2}'},
    {
        "response": {
            "model": "m",
            "status": "completed",
            "usage": {"input_tokens": 10, "output_tokens": 5},
        }
    },
]
CACHED = {"input_tokens": 1, "cache_read_input_tokens": 7, "cache_creation_input_tokens": 2}
CACHE_COUNTS = {"anthropic": {"cache_read_tokens": 7, "cache_write_tokens": 2}}
ANTHROPIC_EVENTS = [
    {"type": "message_start", "message": {"model": "m", "usage": {**CACHED, "output_tokens": 1}}},
    *block(0, {"type": "thinking"}, {"thinking": "hm"}),
    *block(1, {"type": "text", "text": ""}, {"text": "Hel"}, {"text": "lo"}),
    *block(
        2,
        {"type": "tool_use", "id": "c1", "name": "zoom", "input": {}},
        {"partial_json": '{"by"'},
        {"partial_json": ": 2}"},
    ),
    {"type": "message_delta", "usage": {"input_tokens": None, "output_tokens": 5}},
]
GEMINI_EVENTS = [
    candidate({"text": "hm", "thought": True}, {"text": "Hel"}),
    {
        **candidate(
            {"text": "lo"}, {"functionCall": {"id": "c1", "name": "zoom", "args": {"by": 2}}}
        ),
        "usageMetadata": {"promptTokenCount": 99, "candidatesTokenCount": 1},
    },
    {
        **candidate({"text": ""}, finishReason="STOP"),
        "usageMetadata": {
            "promptTokenCount": 8,
            "toolUsePromptTokenCount": 2,
            "candidatesTokenCount": 2,
            "thoughtsTokenCount": 3,
        },
    },
]
STREAMS = {
    "chat": (CHAT, sse(*CHAT_EVENTS), None),
    "responses": (RESPONSES, sse(*RESPONSES_EVENTS), None),
    "anthropic": (ANTHROPIC, sse(*ANTHROPIC_EVENTS), 10),
    "gemini": (GEMINI, sse(*GEMINI_EVENTS), None),
    "gemini array": (GEMINI, json.dumps(GEMINI_EVENTS, indent=1), None),
}
ANSWER = Message("assistant", "Hello", (ToolCall("zoom", {"by": 2}, "c1"),))
every_provider = pytest.mark.parametrize(
    "provider", [CHAT, RESPONSES, ANTHROPIC, GEMINI], ids=lambda provider: provider.name
)


@pytest.mark.parametrize("stream", STREAMS)
def test_a_stream_is_assembled_and_counts_cached_and_reasoning_tokens(stream):
    provider, text, _ = STREAMS[stream]
    usage = Usage(10, 5, **CACHE_COUNTS.get(stream, {}))
    assert provider.reply(text) == Reply("m", ANSWER, usage, is_whole=True)


@pytest.mark.parametrize("stream", STREAMS)
def test_a_cut_stream_keeps_what_arrived_and_no_provisional_count(stream):
    provider, text, known_input = STREAMS[stream]
    usage = Usage(known_input, None, CUT, **CACHE_COUNTS.get(stream, {}))
    assert provider.reply(text[:-15]) == Reply("m", ANSWER, usage)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_events_may_have_comments_several_lines_and_no_last_line_end(newline):
    lines = [
        "\ufeff: keep-alive",
        "",
        "event: chunk",
        'data:{"choices":',
        ": between",
        'data: [{"delta": {"content": "a\u2028b"}}]}',
        "",
        sse(chunk("stop", content="!")).strip(),
    ]
    assert CHAT.reply(newline.join(lines)).message.text == "a\u2028b!"


def test_a_chat_stream_without_usage_says_so():
    assert CHAT.reply(sse(chunk("stop", content="hi")) + "data: [DONE]\n\n").usage == UNREPORTED


def test_a_running_count_is_not_the_usage_of_a_cut_stream():
    running = {**chunk(content="hi"), "usage": {"prompt_tokens": 10, "completion_tokens": 1}}
    assert CHAT.reply(sse(running)).usage == Usage(absent=CUT)


@pytest.mark.parametrize(
    "pieces",
    [
        [piece(0, "a", name="f"), piece(1, "b", name="g"), piece(0, arguments="[1]")],
        [piece(0, "a", name="f", arguments="[1]"), piece(0, "b", name="g")],
        [piece(None, "a", name="f", arguments="[1]"), piece(None, "b", name="g")],
        [
            piece(0, "a", name="f", arguments="["),
            piece(0, "a", name="f", arguments="1]"),
            piece(1, "b", name="g"),
        ],
    ],
    ids=["interleaved", "one index", "no index", "repeated name"],
)
def test_parallel_calls_are_told_apart_however_a_server_numbers_them(pieces):
    calls = CHAT.reply(sse(*pieces)).message.tool_calls
    assert calls == (ToolCall("f", [1], "a"), ToolCall("g", {}, "b"))


def test_only_the_first_of_several_choices_is_read():
    other = {"choices": [{"index": 1, "delta": {"content": "no"}}]}
    assert CHAT.reply(sse(other, chunk(content="yes"), other)).message.text == "yes"


@pytest.mark.parametrize(("total", "generated"), [(15, 5), (18, 8)])
def test_reasoning_is_counted_once_inside_or_beside_the_completion(total, generated):
    usage = {
        "prompt_tokens": 10,
        "completion_tokens": 5,
        "completion_tokens_details": {"reasoning_tokens": 3},
        "total_tokens": total,
    }
    assert CHAT.reply(json.dumps({"usage": usage})).usage == Usage(10, generated)


@pytest.mark.parametrize("count", [0, -1, True, "7", 1.5, 2**63])
def test_a_filler_or_malformed_count_is_absent(count):
    usage = {"prompt_tokens": count, "completion_tokens": count}
    assert CHAT.reply(json.dumps({"usage": usage})).usage == UNREPORTED


def test_a_blocked_gemini_prompt_generated_nothing():
    blocked = {
        "promptFeedback": {"blockReason": "SAFETY"},
        "usageMetadata": {"promptTokenCount": 4, "totalTokenCount": 4},
    }
    assert GEMINI.reply(sse(blocked)) == Reply(None, None, Usage(4, 0), is_whole=True)


@every_provider
@pytest.mark.parametrize("frame", [json.dumps, sse, lambda error: json.dumps([error])])
def test_an_error_has_no_message_and_no_usage(provider, frame):
    reply = provider.reply(frame({"error": {"message": "overloaded"}}))
    assert reply == Reply(None, None, Usage(absent="the response is an error"), error="error")


@every_provider
@pytest.mark.parametrize(
    "text",
    ["", "<h1>502</h1>", '{"choices": [', "[" * 100_000, '{"a":' * 100_000, '{"a": "\ud800"}'],
    ids=["empty", "html", "cut", "deep array", "deep object", "surrogate"],
)
def test_an_unreadable_body_says_so(provider, text):
    assert provider.reply(text) == Reply(None, None, Usage(absent="the response could not be read"))


def test_what_anthropic_spent_on_compacting_is_counted():
    own = {"input_tokens": 20, "output_tokens": 5}
    compaction = {"type": "compaction", **CACHED, "output_tokens": 300}
    usage = {**own, "iterations": [compaction, {"type": "message", **own}]}
    counted = ANTHROPIC.reply(json.dumps({"content": [], "usage": usage})).usage
    assert counted == Usage(30, 305, **CACHE_COUNTS["anthropic"])


def argument(path, **value):
    pieces = [{"jsonPath": path, **value}]
    return candidate({"functionCall": {"partialArgs": pieces, "willContinue": True}})


VERTEX_EVENTS = [
    candidate({"functionCall": {"name": "zoom", "willContinue": True}}),
    argument("$.at[0].name", stringValue="Hel"),
    argument("$.at[0].name", stringValue="lo"),
    argument("$.at[1]", boolValue=False),
    argument("$['by']", numberValue=2),
    candidate({"functionCall": {}}),
    candidate({"functionCall": {"name": "look"}}, finishReason="STOP"),
]


def test_a_gemini_call_that_is_streamed_in_pieces_is_one_call():
    assert GEMINI.reply(sse(*VERTEX_EVENTS)).message.tool_calls == (
        ToolCall("zoom", {"at": [{"name": "Hello"}, False], "by": 2}),
        ToolCall("look", {}),
    )
