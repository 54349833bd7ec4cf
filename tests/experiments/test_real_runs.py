"""Replays and forks real tau-bench conversations.

They all take the same path through Runback, so by default only enough are played to cover every
tool and every shape of message. Set RUNBACK_TESTS_ALL_TAU_RUNS=1 to play them all.
"""

import json
import os
import ssl
from itertools import pairwise

import httpx2
import openai
import pytest

import runback
from tests.support import tau
from tests.support.server import completion

TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def features_of(messages):
    features = set()
    for earlier, message in pairwise(messages):
        text = message.get("content") or ""
        shape = earlier["role"], message["role"], *sorted(message)
        features.add((*shape, bool(text), text.isascii(), text.startswith("Error")))
        for call in message.get("tool_calls", ()):
            has_arguments = bool(json.loads(call["function"]["arguments"]))
            features.add((call["function"]["name"], has_arguments))
    features.add(("ends with", messages[-1]["role"]))
    features.add(("has arguments", bool(tau.first_argument(messages))))
    return features


def chosen_files():
    """Returns the longest and the shortest run, and others until every feature is covered."""
    if not tau.FILES or os.environ.get("RUNBACK_TESTS_ALL_TAU_RUNS"):
        return tau.FILES
    runs = {file: tau.trajectory(file) for file in tau.FILES}
    features = {file: features_of(messages) for file, messages in runs.items()}
    by_length = sorted(runs, key=lambda file: len(runs[file]))
    chosen = [by_length[0], by_length[-1]]
    missing = set().union(*features.values()) - features[chosen[0]] - features[chosen[1]]
    while missing:
        chosen.append(max(by_length, key=lambda file: len(features[file] & missing)))
        missing -= features[chosen[-1]]
    return chosen


@pytest.mark.skipif(not tau.FILES, reason="no tau-bench runs in ../shared/data")
@pytest.mark.parametrize("file", chosen_files() or [None], ids=lambda file: file and file.stem)
def test_a_real_run_replays_and_forks_and_an_edit_is_located(server, journal, file):
    messages, ran = tau.trajectory(file), []
    server.answer = lambda request: completion(messages[len(request.json["messages"])])
    client = openai.OpenAI(base_url=server.url, api_key="k", http_client=httpx2.Client(verify=TLS))

    def agent(edit=None):
        return runback.agent(lambda: tau.play(messages, client, ran, edit))

    agent()()
    steps = journal.show("last").steps
    assert len(steps) == len(messages) - 1

    at = next(step.number for step in steps[len(steps) // 2 :] if step.kind != "model")
    server.received.clear()
    ran.clear()
    fork = journal.fork("last", at=at, result="changed")
    assert (fork.status, ran) == ("ok", [])
    asked = [len(request.json["messages"]) for request in server.received]
    assert asked == [step.number for step in steps[at:] if step.kind == "model"]

    server.stop()
    assert journal.replay("last").verdict == "match"
    mismatch = journal.replay("last", agent=agent("system")).first_mismatch
    assert (mismatch.step, mismatch.reason) == (2, "changed")
    assert mismatch.path == "body.messages[0].content"
    if found := tau.first_argument(messages):
        mismatch = journal.replay("last", agent=agent("argument")).first_mismatch
        assert (mismatch.step, mismatch.path, mismatch.got) == (*found, "edited")
    assert ran == []
