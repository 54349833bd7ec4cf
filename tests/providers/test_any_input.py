"""Readers run inside the user's agent, so no input may make them raise or return a wrong type."""

import contextlib
import json

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from runback.core.errors import Error
from runback.providers import detect, named, only_reads, read_message
from runback.providers.calls import CallReader, offered_tools
from runback.providers.results import results_in, with_result
from runback.providers.streams import read_events
from tests.providers.test_replies import (
    ANTHROPIC_EVENTS,
    CHAT_EVENTS,
    GEMINI_EVENTS,
    RESPONSES_EVENTS,
    sse,
)
from tests.providers.test_requests import CALLS, THE_SAME_CONVERSATION, sandbox

PROVIDERS = [named(name) for name in THE_SAME_CONVERSATION]
ANSWER = {"text": "hi", "tool_calls": [{"name": "f", "arguments": {"a": 1}}]}
REQUESTS = [*THE_SAME_CONVERSATION.values(), *(body for _, body, _ in CALLS), sandbox("allowlist")]
DOCUMENTS = [json.loads(provider.render("", "", {}, ANSWER)[1]) for provider in PROVIDERS]
STREAMS = [CHAT_EVENTS, RESPONSES_EVENTS, ANTHROPIC_EVENTS, GEMINI_EVENTS]

paths = st.sampled_from([path for path, _, _ in CALLS]) | st.text()
any_json = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=4), inner),
    max_leaves=3,
)
examples = settings(
    max_examples=80,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)


def variants(value, junk):
    """`value` with `junk` in each of its places in turn. Random JSON would never get that deep."""
    yield junk
    if isinstance(value, dict):
        for key, item in value.items():
            yield from ({**value, key: variant} for variant in variants(item, junk))
    elif isinstance(value, list | tuple):
        for at, item in enumerate(value):
            yield from ([*value[:at], each, *value[at + 1 :]] for each in variants(item, junk))


def damaged(originals):
    return st.tuples(st.sampled_from(originals), any_json).map(lambda pair: variants(*pair))


def assert_well_typed(record):
    msgspec.convert(msgspec.to_builtins(record), type(record))


@pytest.mark.slow
@examples
@given(paths, damaged(REQUESTS))
def test_any_request_can_be_read(path, bodies):
    for body in bodies:
        assert detect(path, body) in (None, *PROVIDERS)
        assert isinstance(only_reads(path, body), bool)
        for provider in PROVIDERS:
            assert isinstance(provider.can_write(body), bool)
            assert_well_typed(provider.prompt(path, body))
        request = body if isinstance(body, dict) else {}
        assert all(type(name) is str for name in offered_tools(request))
        for result in results_in(request):
            assert_well_typed(result)
            assert with_result(request, result, "a new text") != request


@pytest.mark.slow
@examples
@given(damaged([*STREAMS, *DOCUMENTS]))
def test_any_response_can_be_read(values):
    for value in values:
        text = sse(*value) if isinstance(value, list) else json.dumps(value)
        for provider in PROVIDERS:
            reply = provider.reply(text)
            assert_well_typed(reply)
            counts = reply.usage.input_tokens, reply.usage.output_tokens
            assert (None in counts) == bool(reply.usage.absent)
            reader = CallReader(provider)
            assert all(call.name for _, call in reader.feed(text.encode()) + reader.finish())


@examples
@given(st.text() | st.text('data: {}[]",\r\n1'))
def test_any_text_can_be_read(text):
    for provider in PROVIDERS:
        assert provider.reply(text).usage.absent


@examples
@given(damaged([ANSWER, *DOCUMENTS]))
def test_any_answer_is_rendered_or_refused_with_a_hint(answers):
    for answer in answers:
        assert_well_typed(read_message(answer))
        for provider in PROVIDERS:
            with contextlib.suppress(Error):
                kind, _ = provider.render(
                    "/models/m:streamGenerateContent", "alt=sse", {"stream": True}, answer
                )
                assert kind == "text/event-stream"


@pytest.mark.parametrize("name", ["ollama.chat", "ollama.generate", "gemini.interactions"])
@pytest.mark.parametrize("junk", [None, 7, "x", [], [{}], {"type": []}])
def test_a_damaged_exchange_with_ollama_or_interactions_can_be_read(name, junk):
    provider = named(name)
    answer = "hi" if name == "ollama.generate" else ANSWER
    document = json.loads(provider.render("", "", {"stream": False}, answer)[1])
    events = read_events(provider.render("", "", {"stream": True}, answer)[1])
    texts = list(map(json.dumps, variants(document, junk)))
    for each in variants(events, junk):
        if isinstance(each, list):
            texts += [sse(*each), "".join(f"{json.dumps(event)}\n" for event in each)]
    for text in texts:
        assert_well_typed(provider.reply(text))
        reader = CallReader(provider)
        assert all(call.name for _, call in reader.feed(text.encode()) + reader.finish())

    result = {"type": "function_result", "call_id": "c", "result": [{"type": "text", "text": "1"}]}
    turns = [{"type": "text", "text": "hi"}, *document.get("steps", ()), result]
    for body in variants({"model": "m", "input": turns, "prompt": "hi", "system": "s"}, junk):
        assert_well_typed(provider.prompt("", body))
        for found in results_in(body if isinstance(body, dict) else {}):
            assert with_result(body, found, "a new text") != body
