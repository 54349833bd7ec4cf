"""The adapter for Dify's engine, against a stand-in with the interface of its `SlimClient`."""

from types import SimpleNamespace

import pytest

import runback
from runback.capture.frameworks import graphon

CREDENTIALS = {"endpoint_pass": "a short one"}
sent = []


class SlimClient:
    def invoke_chunks(self, *, plugin_id, action, data):
        sent.append(data)
        if action != "invoke_llm":
            yield {"num_tokens": 3}
            return
        usage = {"prompt_tokens": 3, "completion_tokens": 1}
        yield {"delta": {"index": 0, "message": {"content": data["model"]}, "usage": usage}}

    def extract(self, *, plugin_id=None):
        sent.append(plugin_id)
        return {"tools": []}


graphon.hook(SimpleNamespace(SlimClient=SlimClient))


def act(action, **data):
    data["credentials"] = CREDENTIALS
    return list(SlimClient().invoke_chunks(plugin_id="shop", action=action, data=data))


@runback.agent
def workflow(sends=False):
    SlimClient().extract(plugin_id="shop")
    act("get_llm_num_tokens", model="small")
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    chunks = act("invoke_llm", model="small", prompt_messages=messages, model_parameters={})
    text = chunks[0]["delta"]["message"]["content"]
    if sends:
        act("invoke_tool", tool="send", tool_parameters={"text": text})
    return text


@pytest.fixture(autouse=True)
def _nothing_sent():
    sent.clear()


def test_each_action_is_a_step_without_the_credentials(journal):
    assert workflow(sends=True) == "small"
    steps = journal.show("last").steps
    assert [(step.kind, step.name) for step in steps] == [
        *[("tool", "extract"), ("tool", "get_llm_num_tokens")],
        *[("model", "dify"), ("tool", "send")],
    ]
    described = journal.describe("last")
    assert described["steps"][2]["usage"] == {"input_tokens": 3, "output_tokens": 1}
    assert "a short one" not in str(described)
    assert (journal.replay("last").verdict, len(sent)) == ("match", 4)


def test_a_fork_changes_the_model_call(journal):
    workflow()
    run = journal.show("last")
    assert journal.fork(run, at="model", model="large").outcome.after["value"] == "large"
    journal.fork(run, at="model", instructions="Be kind.")
    assert sent[-1]["prompt_messages"][0]["content"] == "Be kind."
    assert sent[-1]["credentials"] == CREDENTIALS
    assert journal.fork(run, at="model", result="No.").outcome.after["value"] == "No."


def test_a_fork_does_not_run_a_plugins_tool(journal):
    workflow(sends=True)
    fork = journal.fork("last", at="model", result="No.")
    assert (len(fork.withheld), len(sent)) == (1, 4)
