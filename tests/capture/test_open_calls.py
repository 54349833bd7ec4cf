"""Which tool calls are open when, as the finder of functions is told."""

import json

import httpx
import pytest
from msgspec.structs import replace

import runback
from runback import providers
from runback.capture.functions import discovery
from runback.capture.functions.open_call import OpenCall
from runback.capture.http import exchange
from runback.providers.calls import CallReader
from runback.providers.results import results_in
from runback.runtime.base import environment
from tests.support import inline
from tests.support.scripted import model_that
from tests.support.server import completion


@pytest.fixture
def events(monkeypatch):
    """What the finder is told, in one list with the calls that the agent carries out."""
    monkeypatch.setattr(inline, "ran", seen := [])
    monkeypatch.setattr(discovery, "expect", lambda calls: seen.extend(calls))
    monkeypatch.setattr(discovery, "conclude", lambda call, told: seen.append((call, told)))
    return seen


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("loop", inline.LOOPS)
def test_a_call_is_open_from_the_answer_until_its_result_is_told(server, events, loop, stream):
    server.answer = model_that(inline.refunds_if_allowed)
    runback.agent(lambda: loop(server.url, inline.RESULTS, stream))()
    policy, refund = events[0], events[3]
    assert events == [
        *(policy, ("read_terms", {}), (policy, '{"refunds": true}')),
        *(refund, ("pay_back", {"order": 7}), (refund, '{"paid": 20}')),
    ]
    assert (refund.name, refund.arguments) == ("pay_back", {"order": 7})
    assert refund.schema == {"name": "pay_back", "description": None, "parameters": inline.OBJECT}


def call(name, call_id="", **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"id": call_id, "type": "function", "function": function}


def asking(*calls):
    return {"role": "assistant", "tool_calls": list(calls)}


def telling(text, call_id=""):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


def ask(server, messages, answer="Done."):
    server.answer = lambda request: completion(answer)
    httpx.post(f"{server.url}/chat/completions", json={"model": "m", "messages": messages})


def told(events):
    return [(event[0].arguments, event[1]) for event in events if isinstance(event, tuple)]


@pytest.mark.parametrize("ids", [("a", "b"), ("same", "same"), ("", "")])
def test_parallel_calls_get_their_own_results_whatever_their_ids(server, events, ids):
    calls = asking(call("look", ids[0], n=1), call("look", ids[1], n=2))

    @runback.agent
    def agent():
        ask(server, [inline.ASK], calls)
        history = [inline.ASK, calls, telling("one", ids[0]), telling("two", ids[1])]
        ask(server, history, calls)
        # A request that is sent again tells nothing new, though equal calls are open.
        ask(server, history[:] if ids[0] != "a" else [inline.ASK])
        ask(server, [*history, calls, telling("three", ids[0]), telling("four", ids[1])])

    agent()
    one, two = {"n": 1}, {"n": 2}
    assert told(events) == [(one, "one"), (two, "two"), (one, "three"), (two, "four")]


def test_equal_calls_in_two_conversations_are_told_apart(server, events):
    calls = asking(call("look", "call_1"))
    first, second = ([{"role": "user", "content": name}] for name in ("Ann", "Bob"))

    @runback.agent
    def agent():
        ask(server, first, calls)
        ask(server, second, calls)
        for _ in range(2):
            ask(server, [*first, calls, telling("for Ann", "call_1")])

    agent()
    for_ann, for_bob = events[:2]
    assert events[2:] == [(for_ann, "for Ann"), (for_bob, None)]


def test_a_result_is_paired_by_id_where_the_provider_keeps_the_conversation(server, events):
    hosted = {"type": "shell_call", "call_id": "h", "environment": {"type": "container_auto"}}
    own = {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"}
    server.answer = lambda request: {"output": [hosted, own] if not server.received[1:] else []}
    result = {"type": "function_call_output", "call_id": "c", "output": "seen"}

    @runback.agent
    def agent():
        httpx.post(f"{server.url}/responses", json={"model": "m", "input": "hi"})
        following = {"model": "m", "previous_response_id": "r", "input": [result]}
        httpx.post(f"{server.url}/responses", json=following)

    agent()
    assert (events[0].name, events[1:]) == ("look", [(events[0], "seen")])


@pytest.mark.parametrize(
    ("path", "more"),
    [
        ("/chat/completions", {"messages": [inline.ASK]}),
        ("/responses", {"input": "hi"}),
        ("/messages", {"messages": [inline.ASK], "max_tokens": 9}),
        ("/models/m:streamGenerateContent", {"contents": [{"parts": [{"text": "hi"}]}]}),
    ],
)
def test_a_streamed_call_is_reported_once_by_the_line_that_completes_it(path, more):
    request = {"model": "m", "stream": True, **more}
    dialect = providers.detect(path, request)
    answer = {"text": "Hm.", "tool_calls": [{"name": "look", "arguments": {"at": "the end"}}]}
    stream = dialect.render(path, "alt=sse", request, answer)[1].encode()
    reader = CallReader(dialect)
    reported = {at: reader.feed(stream[at : at + 1]) for at in range(len(stream))}
    [(at, [(_, found)])] = [(at, calls) for at, calls in reported.items() if calls]
    assert at == stream.index(b"\n", stream.index(b"the end"))
    assert (found.name, found.arguments, reader.finish()) == ("look", {"at": "the end"}, [])


def test_only_the_end_of_a_long_conversation_is_read():
    class Unread(dict):
        def get(self, *_):
            raise AssertionError("an old turn was read")

    messages = [*[Unread()] * 1000, *[inline.ASK] * 20, asking(call("look")), telling("seen")]
    assert [result.text for result in results_in({"messages": messages}, reach=16)] == ["seen"]


def test_nothing_opens_in_a_run_that_was_recorded_without_finding_tools(
    journal, server, events, monkeypatch
):
    server.answer = model_that(inline.refunds_if_allowed)
    agent = runback.agent(lambda: inline.chat(server.url, inline.RESULTS, False))
    with monkeypatch.context() as released:
        launch = environment.describe_launch
        released.setattr(
            environment, "describe_launch", lambda *a: replace(launch(*a), finds_tools=False)
        )
        released.setattr(exchange, "conversations_of", lambda *_, **__: None)
        agent()
    fork = journal.fork("last", at=2, resample=True, agent=agent)
    assert [step.kind for step in journal.show(fork.id).steps] == ["model"] * 3
    assert not any(isinstance(event, OpenCall) for event in events)
