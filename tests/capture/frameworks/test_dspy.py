import asyncio
import json
from importlib.util import find_spec
from pathlib import Path

import pytest

import runback
from tests.support.scripted import forked, model_that, replayed, round_trip
from tests.support.server import Reply

if not find_spec("dspy"):
    pytest.skip("dspy is not installed", allow_module_level=True)

import dspy

EXAMPLE = Path(__file__).parents[3] / "examples" / "dspy_agent.py"


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DSPY_CACHEDIR", str(tmp_path / "cache"))
    dspy.configure_cache(disk_cache_dir=str(tmp_path / "cache"))
    yield
    dspy.cache.disk_cache.close()


def model(server, **options):
    return dspy.LM("openai/gpt-4o-mini", api_base=f"{server.url}/v1", api_key="made-up", **options)


def calling(name, **arguments):
    return {"tool_calls": [{"name": name, "arguments": arguments}]}


def calls_then_submits(name, **arguments):
    def decide(prompt):
        results = [message.text for message in prompt.messages if message.role == "tool"]
        return calling("submit", answer=results[-1]) if results else calling(name, **arguments)

    return model_that(decide)


def stock(item: str) -> str:
    """Counts an item."""
    if item == "ghost":
        raise LookupError("no such item")
    return f"3 of {item}"


def react(server, tool=stock, *, is_async=False, **options):
    def run():
        program = dspy.ReAct("question -> answer", tools=[tool])
        with dspy.context(lm=model(server, **options)):
            if is_async:
                return asyncio.run(program.acall(question="How many?")).answer
            return program(question="How many?").answer

    return run


def kinds(journal):
    return [step.kind for step in journal.show("last").steps]


@pytest.mark.slow
def test_the_example_records_replays_and_forks(cli, server):
    server.answer = calls_then_submits("find_order", order_id="A-17")
    run, fork = round_trip(
        *(cli, server, ["python", EXAMPLE]),
        tool="find_order",
        result={"status": "lost"},
        executions=lambda: len(Path("lookups.log").read_text().split()),
    )
    assert [step["kind"] for step in run["steps"]] == ["model", "tool", "model"]
    assert run["gaps"] == []
    assert json.loads(fork["outcome"]["after"]["stdout"]) == {"status": "lost"}


@pytest.mark.parametrize("is_async", [False, True])
def test_react_forks_at_a_tool_and_at_a_model_call(server, journal, is_async):
    server.answer = calls_then_submits("stock", item="pens")
    agent = runback.agent(react(server, is_async=is_async))
    value, [tool] = replayed(journal, agent)
    assert (value, kinds(journal)) == ("3 of pens", ["model", "tool", "model"])
    assert (tool.name, tool.input, len(server.received)) == ("stock", {"item": "pens"}, 2)

    assert forked(journal, agent, at="stock", result="none") == "none"
    assert forked(journal, agent, at=1, result=calling("submit", answer="made up")) == "made up"
    assert forked(journal, agent, at=3, model="other") == "3 of pens"
    assert server.received[-1].json["model"] == "other"
    # No fork has left its answer in the real cache.
    assert (react(server, is_async=is_async)(), len(server.received)) == ("3 of pens", 4)


@pytest.mark.parametrize("is_async", [False, True])
def test_the_model_sees_a_tools_traceback_as_without_runback(server, journal, is_async):
    server.answer = calls_then_submits("stock", item="ghost")
    run = react(server, is_async=is_async, cache=False)
    value, [tool] = replayed(journal, runback.agent(run))
    assert (value, tool.status) == (run(), "error")
    assert 'raise LookupError("no such item")' in value
    assert str(Path(runback.__file__).parent) not in value


def test_a_decorated_tool_that_fails_replays_too(server, journal):
    server.answer = calls_then_submits("stock", item="ghost")
    value, [tool] = replayed(journal, runback.agent(react(server, runback.step(stock))))
    assert (value.endswith("LookupError: no such item"), tool.effect) == (True, False)


@pytest.mark.parametrize("where", ["memory", "disk"])
def test_a_hit_in_the_cache_is_a_step_and_a_replay_needs_no_cache(server, journal, where):
    server.answer = calls_then_submits("stock", item="pens")
    react(server)()
    if where == "disk":
        dspy.cache.reset_memory_cache()
    agent = runback.agent(react(server))
    assert (agent(), len(server.received)) == ("3 of pens", 2)
    assert kinds(journal) == ["memory", "tool", "memory"]
    dspy.cache.reset_memory_cache()
    dspy.cache.disk_cache.clear()
    assert (journal.replay("last", agent=agent).verdict, len(server.received)) == ("match", 2)
    assert forked(journal, agent, at="stock", result="none") == "none"
    assert forked(journal, agent, at=1, model="other") == "3 of pens"
    assert [request.json["model"] for request in server.received[3:]] == ["other"] * 2


def test_a_repeated_question_gets_the_forks_own_answer(server, journal):
    server.answer = model_that(lambda prompt: "recorded")
    agent = runback.agent(lambda: [model(server)("Hi")[0] for _ in range(2)])
    assert replayed(journal, agent)[0] == ["recorded"] * 2
    assert kinds(journal) == ["model", "memory"]
    fork = journal.fork("last", agent=agent, at=1, result="made up")
    assert fork.outcome.after["value"] == ["made up"] * 2
    assert (journal.replay(fork.id, agent=agent).verdict, len(server.received)) == ("match", 1)


def test_a_stream_and_a_retry_are_steps(server, journal):
    answers = iter([lambda request: Reply({}, 503), model_that(lambda prompt: "streamed")])
    server.answer = lambda request: next(answers)(request)

    @runback.agent
    async def agent():
        program = dspy.streamify(lambda: dspy.Prediction(answer=model(server)("Hi")[0]))
        *pieces, last = [each async for each in program()]
        return bool(pieces), last.answer

    assert asyncio.run(agent()) == (True, "streamed")
    assert [step.status for step in journal.show("last").steps] == ["error", "ok"]
    assert server.received[-1].json["stream"] is True
    assert (journal.replay("last", agent=agent).verdict, len(server.received)) == ("match", 2)


def test_a_reply_given_for_a_hit_is_refused_and_a_hit_counts_as_a_decision(server, journal):
    server.answer = calls_then_submits("stock", item="pens")
    react(server)()
    agent = runback.agent(react(server)).with_options(id="run")
    agent()
    with pytest.raises(runback.Error, match="hit in DSPy's cache") as refused:
        journal.fork("run", agent=agent, at=1, result=calling("stock", item="ink"))
    assert ("cache=False" in refused.value.hint, len(server.received)) == (True, 2)
    entry = journal.show("run").step(3).output
    assert journal.fork("run", agent=agent, at=1, result=entry).next_decision.changed

    same = journal.fork("run", agent=agent, at=1, resample=True).next_decision
    assert not same.changed
    assert same.before["tool_calls"] == calling("stock", item="pens")["tool_calls"]
    other = journal.fork("run", agent=agent, at="stock", result="none").next_decision
    assert other.changed
    assert other.after["tool_calls"] == calling("submit", answer="none")["tool_calls"]


def test_a_hit_with_only_text_is_the_same_decision_as_that_text_from_the_model(server, journal):
    server.answer = model_that(lambda prompt: "hello")
    model(server)("Hi")
    agent = runback.agent(lambda: model(server)("Hi")[0])
    agent()
    decision = journal.fork("last", agent=agent, at=1, resample=True).next_decision
    assert (decision.before["text"], decision.changed) == ("hello", False)
