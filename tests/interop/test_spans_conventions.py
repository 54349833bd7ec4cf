import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import UNSET

from runback.interop.spans import assemble, read_documents
from tests.support.spans import (
    CALL,
    FUNCTION,
    MESSAGES,
    PARAMETERS,
    REPLY,
    TOOL,
    TOOLS,
    agent,
    chat,
    logs,
    otlp,
    span,
    talk,
    tool,
    trace_of,
)

CITY = {"city": "Tromsø"}
TIGHT = '{"city":"Troms\\u00f8"}'


def text(content):
    return [{"type": "text", "content": content}]


OLD = {
    "llm.request.type": "chat",
    "gen_ai.request.model": "m-1",
    "gen_ai.usage.prompt_tokens": 31,
    "gen_ai.usage.completion_tokens": 4,
    "gen_ai.prompt.3.role": "tool",
    "gen_ai.prompt.3.content": "Sleet",
    "gen_ai.prompt.3.tool_call_id": "call_1",
    "gen_ai.prompt.0.role": "system",
    "gen_ai.prompt.0.content": "Be brief.",
    "gen_ai.prompt.1.role": "user",
    "gen_ai.prompt.1.content": '[{"type": "text", "text": "Weather in Tromsø?"}]',
    "gen_ai.prompt.2.role": "assistant",
    "gen_ai.prompt.2.tool_calls.0.id": "call_1",
    "gen_ai.prompt.2.tool_calls.0.name": "weather",
    "gen_ai.prompt.2.tool_calls.0.arguments": TIGHT,
    "gen_ai.completion.0.role": "assistant",
    "gen_ai.completion.0.content": "Sleet.",
    "llm.request.functions.0.name": "weather",
    "llm.request.functions.0.description": "Looks it up.",
    "llm.request.functions.0.parameters": json.dumps(PARAMETERS),
}
ASKED = {"type": "tool_call", "id": "call_1", "name": "weather", "arguments": CITY}
ANSWERED = {"type": "tool_call_response", "id": "call_1", "response": "Sleet"}
STRUCTURED = {
    "gen_ai.system_instructions": text("Be brief."),
    "gen_ai.input.messages": [
        {"role": "user", "parts": text("Weather in Tromsø?")},
        {"role": "assistant", "parts": [{"type": "reasoning", "content": "Hm."}, ASKED]},
        {"role": "tool", "parts": [ANSWERED]},
    ],
    "gen_ai.output.messages": [{"role": "assistant", "parts": text("Sleet.")}],
    "gen_ai.tool.definitions": [{"type": "function", **TOOL}],
}
NEW = chat(31, 4, **{key: json.dumps(value) for key, value in STRUCTURED.items()})
EVENTS = [
    ("gen_ai.system.message", {"content": "Be brief."}),
    ("gen_ai.user.message", {"content": "Weather in Tromsø?"}),
    ("gen_ai.assistant.message", {"tool_calls": [CALL]}),
    ("gen_ai.tool.message", {"content": "Sleet", "id": "call_1"}),
    ("gen_ai.choice", {"index": 0, "message": {"content": "Sleet."}}),
]
AS_TEXT = [(name, {"gen_ai.event.content": json.dumps(body)}) for name, body in EVENTS]
USE = {"toolUseId": "call_1", "name": "weather", "input": CITY}
RESULT = {"toolUseId": "call_1", "content": [{"text": "Sleet"}]}
STRANDS = [
    ("gen_ai.system.message", {"content": '[{"text": "Be brief."}]'}),
    ("gen_ai.user.message", {"content": '[{"text": "Weather in Tromsø?"}]'}),
    ("gen_ai.assistant.message", {"content": json.dumps([{"toolUse": USE}])}),
    ("gen_ai.tool.message", {"content": json.dumps([{"toolResult": RESULT}])}),
    ("gen_ai.choice", {"message": '[{"text": "Sleet."}]'}),
]
FIRST_EVENTS = [
    ("gen_ai.content.prompt", {"gen_ai.prompt": json.dumps(MESSAGES)}),
    ("gen_ai.content.completion", {"gen_ai.completion": json.dumps([REPLY])}),
]
LLM = {"openinference.span.kind": "LLM", "llm.model_name": "m-1"}
OPENINFERENCE = {
    **LLM,
    "llm.token_count.prompt": 31,
    "llm.token_count.completion": 4,
    "llm.input_messages.0.message.role": "system",
    "llm.input_messages.0.message.content": "Be brief.",
    "llm.input_messages.1.message.role": "user",
    "llm.input_messages.1.message.contents.0.message_content.type": "text",
    "llm.input_messages.1.message.contents.0.message_content.text": "Weather in Tromsø?",
    "llm.input_messages.2.message.role": "assistant",
    "llm.input_messages.2.message.tool_calls.0.tool_call.id": "call_1",
    "llm.input_messages.2.message.tool_calls.0.tool_call.function.name": "weather",
    "llm.input_messages.2.message.tool_calls.0.tool_call.function.arguments": TIGHT,
    "llm.input_messages.3.message.role": "tool",
    "llm.input_messages.3.message.content": "Sleet",
    "llm.input_messages.3.message.tool_call_id": "call_1",
    "llm.output_messages.0.message.role": "assistant",
    "llm.output_messages.0.message.content": "Sleet.",
    "llm.tools.0.tool.json_schema": json.dumps(TOOLS[0]),
}
BLOCKS = [
    {"role": "user", "content": "Weather in Tromsø?"},
    {
        "role": "assistant",
        "content": [{"type": "tool_use", "id": "call_1", "name": "weather", "input": CITY}],
    },
    {
        "role": "user",
        "content": [{"type": "tool_result", "tool_use_id": "call_1", "content": "Sleet"}],
    },
]
ANTHROPIC = {
    **LLM,
    "input.value": json.dumps({"system": "Be brief.", "messages": BLOCKS}),
    "output.value": json.dumps(
        {
            "type": "message",
            "content": [{"type": "text", "text": "Sleet."}],
            "usage": {"input_tokens": 1, "cache_read_input_tokens": 30, "output_tokens": 4},
        }
    ),
}
LOGFIRE = {
    "request_data": json.dumps({"model": "m-1", "messages": MESSAGES, "tools": TOOLS}),
    "response_data": json.dumps(
        {"message": REPLY, "usage": {"prompt_tokens": 31, "completion_tokens": 4}}
    ),
}
PYDANTIC = chat(31, 4, events=json.dumps([{"event.name": name, **body} for name, body in EVENTS]))
GEMINI = [
    {"role": "user", "parts": [{"text": "Weather in Tromsø?"}]},
    {
        "role": "model",
        "parts": [{"function_call": {"id": "call_1", "name": "weather", "args": CITY}}],
    },
    {"role": "user", "parts": [{"function_response": {"name": "weather", "response": "Sleet"}}]},
]
CAPITALS = {"type": "OBJECT", "properties": {"city": {"type": "STRING"}}}
CONFIG = {
    "system_instruction": "Be brief.",
    "tools": [{"function_declarations": [{**TOOL, "parameters": CAPITALS}]}],
}
ADK = {
    "gcp.vertex.agent.llm_request": json.dumps(
        {"model": "m-1", "config": CONFIG, "contents": GEMINI}
    ),
    "gcp.vertex.agent.llm_response": json.dumps(
        {
            "content": {"role": "model", "parts": [{"text": "Sleet."}]},
            "usage_metadata": {
                "prompt_token_count": 31,
                "candidates_token_count": 1,
                "thoughts_token_count": 3,
            },
        }
    ),
}
ANY_AGENT = {
    **chat(31, 4),
    "gen_ai.operation.name": "call_llm",
    "gen_ai.input.messages": json.dumps(MESSAGES),
    "gen_ai.output": "Sleet.",
}
LANGCHAIN = [
    *MESSAGES[:2],
    {"role": "assistant", "content": "", "additional_kwargs": {"tool_calls": [CALL]}},
    MESSAGES[3],
    {"role": "tool", "content": TOOLS[0]},
]
LANGFUSE = {
    "langfuse.observation.type": "generation",
    "langfuse.observation.model.name": "m-1",
    "langfuse.observation.input": json.dumps(LANGCHAIN),
    "langfuse.observation.output": '"Sleet."',
    "langfuse.observation.usage_details": '{"input": 1, "input_cache_read": 30, "output": 4}',
}
DETAILS = ("gen_ai.client.inference.operation.details", STRUCTURED)

ONE_CHAT = {
    "old attributes": [otlp(span(1, OLD))],
    "new attributes": [otlp(span(1, NEW))],
    "structured attributes": [otlp(span(1, chat(31, 4, **STRUCTURED)))],
    "openinference": [otlp(span(1, OPENINFERENCE))],
    "logfire": [otlp(span(1, LOGFIRE))],
    "adk": [otlp(span(1, ADK))],
    "langfuse": [otlp(span(1, LANGFUSE))],
    "one event of details": [otlp(span(1, chat(31, 4), events=[DETAILS]))],
}
WITHOUT_TOOLS = {
    "span events": [otlp(span(1, chat(31, 4), events=EVENTS))],
    "span events as text": [otlp(span(1, chat(31, 4), events=AS_TEXT))],
    "the first events": [otlp(span(1, chat(31, 4), events=FIRST_EVENTS))],
    "log events": [logs(1, EVENTS), otlp(span(1, chat(31, 4)))],
    "log events sent twice": [logs(1, EVENTS), otlp(span(1, chat(31, 4))), logs(1, EVENTS)],
    "strands": [otlp(span(1, chat(31, 4), events=STRANDS))],
    "pydantic ai": [otlp(span(1, PYDANTIC))],
    "a provider's payloads": [otlp(span(1, ANTHROPIC))],
    "any-agent": [otlp(span(1, ANY_AGENT))],
}


def step_of(attributes, **fields):
    [step] = trace_of(otlp(span(1, attributes, **fields))).steps
    return step


@pytest.mark.parametrize("convention", [*ONE_CHAT, *WITHOUT_TOOLS])
def test_one_chat_is_the_same_conversation_in_every_convention(convention):
    trace = trace_of(*{**ONE_CHAT, **WITHOUT_TOOLS}[convention])
    [step] = trace.steps
    assert (step.chat.messages, step.chat.reply) == (MESSAGES, REPLY)
    assert (step.chat.model, step.chat.input_tokens, step.chat.output_tokens) == ("m-1", 31, 4)
    assert step.chat.tools == (TOOLS if convention in ONE_CHAT else None)
    assert (step.lacks, trace.warnings, trace.output) == ([], [], "Sleet.")


def test_a_message_said_twice_is_there_twice():
    again = [EVENTS[1], EVENTS[1], EVENTS[-1]]
    [step] = trace_of(otlp(span(1, chat())), logs(1, again)).steps
    assert step.chat.messages == [MESSAGES[1], MESSAGES[1]]


def test_what_is_missing_is_none():
    said = step_of(chat()).chat
    assert (said.messages, said.reply, said.tools) == (None, None, None)
    assert (said.input_tokens, said.output_tokens) == (None, None)
    assert step_of(chat(0, 0)).chat.output_tokens is None
    assert step_of(chat(5, 0)).chat.output_tokens == 0
    assert (step_of(tool("t")).input, step_of(tool("t")).output) == (UNSET, UNSET)


def test_events_without_content_are_no_conversation():
    empty = [("gen_ai.user.message", {}), ("gen_ai.choice", {"index": 0, "message": {}})]
    said = step_of(chat(), events=empty).chat
    assert (said.messages, said.reply) == (None, None)


def without(attributes, prefix):
    return {key: value for key, value in attributes.items() if not key.startswith(prefix)}


@pytest.mark.parametrize(
    ("attributes", "lack"),
    [
        ({**NEW, "gen_ai.input.messages": NEW["gen_ai.input.messages"][:40]}, "is cut off"),
        ({**NEW, "gen_ai.output.messages": "<omitted>"}, "gen_ai.output.messages is not JSON"),
        ({**NEW, "gen_ai.system_instructions": '[{"type": "te'}, "instructions is cut off"),
        ({**LLM, "input.value": '{"messages": [{"role": "us'}, "its prompt is cut off"),
        ({**LLM, "input.value": "__REDACTED__"}, "hid input.value"),
        ({**LLM, "input.value": "system: Be brief.\nuser: Hi"}, "flattened"),
        ({**LLM, "input.value": '{"content": "role"}'}, "not understood"),
        ({**OLD, "gen_ai.prompt.2.tool_calls.0.arguments": '{"city": "Tr'}, "are cut off"),
        (without(OPENINFERENCE, "llm.input_messages.1"), "lacks 1 of its items"),
        (without(OLD, "gen_ai.prompt.0.content"), "lacks its content"),
        (without(OLD, "gen_ai.prompt.2.tool_calls.0.arguments"), "lacks its arguments"),
        (chat(**talk(MESSAGES[3:], REPLY)), "result without the call"),
        (tool("t", **{"gen_ai.tool.call.result": '{"rows": [1, 2'}), "its output is cut off"),
    ],
)
def test_what_is_cut_off_or_hidden_is_named(attributes, lack):
    assert lack in "; ".join(step_of(attributes).lacks)


def test_dropped_attributes_are_named():
    assert step_of(NEW, droppedAttributesCount=3).lacks == [
        "the tracer dropped 3 of its attributes"
    ]


def test_raw_keeps_only_what_the_step_does_not_hold():
    cut = {**NEW, "gen_ai.output.messages": '[{"role": "assis', "team": "blue"}
    raw = step_of(cut).raw["attributes"]
    assert (raw["team"], raw["gen_ai.output.messages"]) == ("blue", '[{"role": "assis')
    assert "gen_ai.input.messages" not in raw


def test_a_whole_request_makes_up_for_messages_that_were_dropped():
    request = {"input.value": json.dumps({"messages": MESSAGES})}
    step = step_of({**without(OPENINFERENCE, "llm.input_messages.1"), **request})
    assert (step.chat.messages, step.lacks) == (MESSAGES, [])


def test_an_unknown_convention_is_reported():
    trace = trace_of(otlp(span(1, {"acme.llm.prompt": "Hi", "acme.total_tokens": 3})))
    assert trace.steps == []
    assert "'lab' are in an unknown dialect" in trace.warnings[0]
    assert "acme.llm.prompt" in trace.warnings[0]
    half_known = trace_of(otlp(span(1, chat(3, 1, **{"acme.prompt.messages": "[]"}))))
    assert "acme.prompt.messages" in half_known.warnings[0]


def test_cached_tokens_count_once():
    cached = "gen_ai.usage.cache_read.input_tokens"
    assert step_of(chat(100, 1, **{cached: 80})).chat.input_tokens == 100
    assert step_of(chat(4, 1, **{cached: 80})).chat.input_tokens == 84
    inclusive = '{"input": 31, "input_cache_read": 30, "output": 4, "total": 35}'
    given = {**LANGFUSE, "langfuse.observation.usage_details": inclusive}
    assert step_of(given).chat.input_tokens == 31


def test_settings_have_the_names_of_chat_completions():
    given = {"temperature": "0.2", "stop_sequences": ["1"], "max_tokens": -1, "seed": ""}
    attributes = chat(**{f"gen_ai.request.{key}": value for key, value in given.items()})
    assert step_of(attributes).chat.settings == {"temperature": 0.2, "stop": ["1"]}


def test_calls_in_separate_messages_are_one_reply_and_choices_are_not():
    second = {**CALL, "id": "call_2"}
    koog = {f"gen_ai.completion.{n}.content": json.dumps([c]) for n, c in enumerate([CALL, second])}
    assert step_of(chat(**koog)).chat.reply["tool_calls"] == [CALL, second]
    assert step_of(chat(**koog, **{"gen_ai.request.choice.count": 2})).chat.reply == MESSAGES[2]


def test_an_image_is_kept_and_other_media_are_named():
    parts = [{"type": "blob", "modality": "image", "mime_type": "image/png", "content": "AAAA"}]
    step = step_of(chat(**talk([{"role": "user", "parts": parts}], REPLY)))
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    assert (step.chat.messages[0]["content"], step.lacks) == ([image], [])
    parts = [{"type": "file", "modality": "audio", "file_id": "f"}]
    assert step_of(chat(**talk([{"role": "user", "parts": parts}], REPLY))).lacks


POSITIONAL = '{"args": ["Tromsø"], "kwargs": {}, "sanitize_inputs_outputs": false}'
MESSAGE = {"type": "tool", "tool_call_id": "call_1", "content": "Sleet"}
ONE_TOOL = [
    tool("weather", **{"gen_ai.tool.call.arguments": TIGHT, "gen_ai.tool.call.result": "Sleet"}),
    tool("weather", **{"gen_ai.tool.args": TIGHT, "gen_ai.output": "Sleet"}),
    {"gen_ai.tool.name": "weather", "tool_arguments": TIGHT, "tool_response": "Sleet"},
    {"gcp.vertex.agent.tool_call_args": TIGHT, "gcp.vertex.agent.tool_response": "Sleet"},
    {
        "openinference.span.kind": "TOOL",
        "tool.parameters": json.dumps(PARAMETERS),
        "input.value": POSITIONAL,
        "output.value": "Sleet",
    },
    {
        "traceloop.span.kind": "tool",
        "traceloop.entity.input": json.dumps({"input_str": str(CITY), "inputs": CITY}),
        "traceloop.entity.output": '{"output": "Sleet", "kwargs": {}}',
    },
    {
        "langfuse.observation.type": "span",
        "langfuse.observation.input": FUNCTION["arguments"],
        "langfuse.observation.output": json.dumps(MESSAGE),
    },
]


@pytest.mark.parametrize("attributes", ONE_TOOL)
def test_one_tool_is_the_same_step_in_every_convention(attributes):
    step = step_of(attributes, name="weather")
    assert (step.kind, step.name, step.input, step.output) == ("tool", "weather", CITY, "Sleet")


def test_beeai_events_make_one_step_of_each_call():
    kind = "openinference.span.kind"
    chunks = {f"llm.output_messages.{n}.message.content": t for n, t in enumerate(["Sle", "et."])}
    result = {"tool.name": "Weather", "tool.parameters": TIGHT, "output.value": "Sleet"}
    named = {
        "backend.openai.chat.start-1": {**LLM, "input.value": "Hi"},
        "backend.openai.chat.success-1": {**LLM, **chunks},
        "backend.openai.chat.finish-1": LLM,
        "tool.weather.start-1": {kind: "TOOL", "tool.parameters": TIGHT},
        "tool.weather.success-1": {kind: "TOOL", "output.value": "Sleet"},
        "agent.react.update-1": {kind: "AGENT", **result},
        "agent.react.update-2": {kind: "AGENT", **result, "tool.name": "Other"},
    }
    spans = [span(n, each, parent=1, name=name) for n, (name, each) in enumerate(named.items(), 2)]
    model, *tools = trace_of(otlp(span(1, {kind: "AGENT", "beeai.version": "0"}), *spans)).steps
    assert model.chat.reply == REPLY
    assert [(step.name, step.input, step.output) for step in tools] == [
        ("Weather", CITY, "Sleet"),
        ("Other", CITY, "Sleet"),
    ]


_FIELDS = "role type content parts text tool_calls function name id arguments args messages"
_FIELDS += " kwargs message index choices candidates usage input output tools config response"
_WORDS = st.sampled_from([*_FIELDS.split(), "user", "assistant", "tool", "tool_call", "image"])
_JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 3) | _WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_WORDS, inner, max_size=4),
    max_leaves=8,
)
_SAMPLES = [OLD, NEW, OPENINFERENCE, ANTHROPIC, LOGFIRE, PYDANTIC, ADK, ANY_AGENT, LANGFUSE]


@settings(max_examples=150)
@given(st.sampled_from([*_SAMPLES, *ONE_TOOL, agent("a")]), _JSON, st.booleans(), st.data())
def test_no_value_of_an_attribute_breaks_a_convention(attributes, junk, is_text, data):
    key = data.draw(st.sampled_from(sorted(attributes)))
    changed = {**attributes, key: json.dumps(junk) if is_text else junk}
    events = [(name, {"gen_ai.event.content": junk}) for name, _ in EVENTS[3:]]
    list(assemble(read_documents([otlp(span(1, changed, events=events), span(2, NEW))])))
