"""Which tool calls are open when, as the finder of functions is told."""

import pytest

import runback
from runback.capture.functions import discovery
from tests.support import inline
from tests.support.scripted import model_that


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
        *(policy, ("get_policy", {}), (policy, '{"refunds": true}')),
        *(refund, ("refund", {"order": 7}), (refund, '{"paid": 20}')),
    ]
    assert (refund.name, refund.arguments) == ("refund", {"order": 7})
    assert refund.schema == {"name": "refund", "description": None, "parameters": inline.OBJECT}
