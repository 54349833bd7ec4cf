"""A graph's questions to a person, their answers, edits to its state, and its random ids."""

import asyncio
import operator
import uuid
from importlib.util import find_spec
from typing import Annotated

import pytest
from click.testing import CliRunner

import runback
from runback.cli import fork, inbox, runs, show
from tests.support.scripted import calls_then_reports, forked
from tests.viewer.reading import Visitor

if not all(map(find_spec, ("langgraph", "langchain", "langchain_openai"))):
    pytest.skip("langgraph, langchain or langchain-openai is missing", allow_module_level=True)

from langchain.agents import create_agent
from langchain.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import Command, Send, interrupt
from typing_extensions import TypedDict

THREAD = {"configurable": {"thread_id": "t"}}


class State(TypedDict, total=False):
    log: Annotated[list, operator.add]
    cents: int


@runback.step
def echo(value):
    return value


def chain(saver, state=State, stop_before=None, **nodes):
    graph = StateGraph(state)
    for before, (name, node) in zip([START, *nodes], nodes.items(), strict=False):
        graph.add_node(name, node, input_schema=state).add_edge(before, name)
    return graph.compile(checkpointer=saver, interrupt_before=stop_before)


def asking(state):
    return {"log": [interrupt("may I?")]}


def printed(command, *words):
    done = CliRunner().invoke(command.command, words, catch_exceptions=False)
    return " ".join(done.output.split())


def assert_replays(journal, agent, run="last"):
    replay = journal.replay(run, agent=agent)
    assert (replay.verdict, replay.first_mismatch) == ("match", None)


@pytest.fixture
def refunds(server):
    """An agent whose tool asks first, and the answers that the tool has got."""
    answers = []

    @tool
    def refund(order: str) -> str:
        """Refunds."""
        answer = interrupt(f"Refund {order}?")
        answers.append(answer)
        return f"{answer} for {order}"

    server.answer = calls_then_reports("refund", {"order": "A1"})
    model = ChatOpenAI(model="stand-in", base_url=f"{server.url}/v1", api_key="made-up")
    return create_agent(model, [refund], checkpointer=InMemorySaver()), answers


def test_a_question_is_shown_until_a_later_run_continues_the_thread(journal, refunds):
    graph, _ = refunds
    ask = runback.agent(lambda: len(graph.invoke({"messages": ["go"]}, THREAD)["__interrupt__"]))
    assert ask.with_options(id="first")() == 1
    run = journal.show("first")
    assert (run.status, run.step("refund").status) == ("asked", "asked")
    assert [each.id for each in journal.runs(status="asked", tags={"thread": "t"})] == ["first"]
    assert 'interrupted for a person: "Refund A1?"' in printed(runs)
    shown = printed(show, "first")
    assert 'interrupted for a person: "Refund A1?"' in shown
    assert "error" not in shown and "runback resume" not in shown
    assert "Refund A1?" in printed(inbox)
    visitor = Visitor(journal)
    assert all("Refund A1?" in visitor.get(page).text for page in ("/inbox", "/runs/first"))
    assert_replays(journal, ask)
    assert journal.check().ok

    runback.agent(lambda: graph.get_state(THREAD).next).with_options(id="look")()
    [request] = journal.inbox()
    assert (request.run, request.needs, request.input["question"]) == (
        "first",
        "reply",
        "Refund A1?",
    )

    reply = runback.agent(lambda: graph.invoke(Command(resume="yes"), THREAD)["messages"][-1].text)
    assert reply.with_options(id="second")() == "The tool said: yes for A1"
    assert (journal.show("second").status, journal.inbox()) == ("ok", [])
    assert "thread t, previous run first, next run second" in printed(show, "look")
    assert_replays(journal, reply)
    assert forked(journal, reply, at="answer", result="no") == "The tool said: no for A1"


def test_a_run_forks_at_its_answer_its_tool_and_its_model(journal, refunds):
    graph, answers = refunds
    given = ["yes"]

    @runback.agent
    def agent():
        [asked] = graph.invoke({"messages": ["go"]}, THREAD)["__interrupt__"]
        command = Command(resume={asked.id: echo(given[0])})
        return graph.invoke(command, THREAD)["messages"][-1].text

    agent()
    step = journal.show("last", "answer")
    assert (step.kind, step.input["question"], step.output) == ("human", "Refund A1?", "yes")
    assert_replays(journal, agent)
    assert forked(journal, agent, at="refund#2", result="late") == "The tool said: late"
    assert forked(journal, agent, at="model#2", result="Done.") == "Done."
    assert forked(journal, agent, at="model", resample=True) == "The tool said: yes for A1"
    assert answers == ["yes"]
    assert forked(journal, agent, at="echo", result="maybe") == "The tool said: maybe for A1"
    fork = journal.fork("last", agent=agent, at="answer", result="no")
    assert journal.show(fork.id).outcome["value"] == "The tool said: no for A1"
    assert_replays(journal, agent, fork.id)
    with pytest.raises(runback.Error, match="cannot resume with null"):
        journal.fork("last", agent=agent, at="answer", result=None)


def test_another_answer_from_the_program_is_drift(journal):
    given = ["yes"]

    @runback.agent
    def agent():
        graph = chain(InMemorySaver(), ask=asking)
        graph.invoke({"log": []}, THREAD)
        graph.invoke(Command(resume=given[0]), THREAD)

    agent()
    given[0] = "no"
    mismatch = journal.replay("last", agent=agent).first_mismatch
    assert (mismatch.name, mismatch.expected, mismatch.got) == ("answer", "yes", "no")


def test_a_replayed_step_uses_up_its_answer(journal):
    confirm = runback.step(lambda: interrupt("first?"), name="confirm")

    @runback.agent
    def agent():
        graph = chain(InMemorySaver(), ask=lambda _: {"log": [confirm(), interrupt("second?")]})
        graph.invoke({"log": []}, THREAD)
        graph.invoke(Command(resume="a"), THREAD)
        return graph.invoke(Command(resume="b"), THREAD)["log"]

    assert agent() == ["a", "b"]
    assert_replays(journal, agent)
    assert forked(journal, agent, at="confirm#3", result="x") == ["x", "b"]
    assert forked(journal, agent, at="answer", result="y") == ["y", "b"]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("durability", ["async", "exit"])
def test_parallel_questions_stay_open_until_each_is_answered(journal, durability, is_async):
    builder = StateGraph(State)
    builder.add_node("ask", lambda given: {"log": [interrupt(given["log"])]})
    builder.add_conditional_edges(START, lambda _: [Send("ask", {"log": name}) for name in "ab"])

    @runback.agent
    def agent():
        graph = builder.compile(checkpointer=InMemorySaver())

        def turn(given):
            if is_async:
                return asyncio.run(graph.ainvoke(given, THREAD, durability=durability))
            return graph.invoke(given, THREAD, durability=durability)

        ids = {asked.value: asked.id for asked in turn({"log": []})["__interrupt__"]}
        turn(Command(resume={echo(ids["a"]): "yes"}))

    agent()
    assert [request.input["question"] for request in journal.inbox()] == ["b"]
    for _ in range(3):
        assert_replays(journal, agent)


def test_a_stream_that_is_left_at_the_question_has_asked(journal):
    @task
    def confirm():
        return interrupt("may I?")

    @runback.agent
    def agent():
        workflow = entrypoint(InMemorySaver())(lambda _: confirm().result())
        for chunk in workflow.stream("go", THREAD):
            if "__interrupt__" in chunk:
                break

    agent()
    assert [request.input["question"] for request in journal.inbox()] == ["may I?"]
    assert_replays(journal, agent)


def test_a_resume_repeats_a_question_and_its_answer(journal, write):
    write("runback.toml", "[tools.pay]\napproval = true")
    confirm = runback.step(lambda: interrupt("may I?"), name="confirm")
    pay = runback.effect(lambda answer: f"paid on {answer}", name="pay")
    saver = InMemorySaver()

    @runback.agent
    def agent():
        graph = chain(saver, ask=lambda _: {"log": [pay(confirm())]})
        [asked] = graph.invoke({"log": []}, THREAD)["__interrupt__"]
        return graph.invoke(Command(resume={asked.id: "yes"}), THREAD)["log"]

    with pytest.raises(runback.Waiting):
        agent.with_options(id="r")()
    journal.approve("r", "pay", by="ann")
    assert agent.with_options(id="r")() == ["paid on yes"]
    assert (journal.show("r").status, journal.inbox()) == ("ok", [])
    assert_replays(journal, agent)


def test_a_breakpoint_is_a_question_too(journal):
    graph = chain(InMemorySaver(), stop_before=["pay"], pay=lambda _: {"log": ["paid"]})
    runback.agent(lambda: graph.invoke({"log": []}, THREAD))()
    assert [request.input for request in journal.inbox()] == [
        {"thread": "t", "breakpoint": ["pay"]}
    ]
    assert runback.agent(lambda: graph.invoke(None, THREAD))() == {"log": ["paid"]}
    assert journal.inbox() == []


def test_a_run_from_before_these_steps_replays(journal, monkeypatch):
    @runback.agent
    def agent():
        graph = chain(InMemorySaver(), ask=asking)
        graph.invoke({"log": []}, THREAD)
        return graph.invoke(Command(resume="yes"), THREAD)

    with monkeypatch.context() as older:
        older.setattr("runback.runtime.base.environment.CAPTURE_VERSION", 0)
        older.setattr("runback.capture.versions.CAPTURE_VERSION", 0)
        agent()
    assert not {"interrupt", "answer"} & {step.name for step in journal.show("last").steps}
    assert_replays(journal, agent)


def test_an_edited_state_is_saved_and_its_edges_are_followed_again(journal):
    builder = StateGraph(State)
    builder.add_node("quote", lambda _: {"cents": 500, "log": ["quoted"]})
    builder.add_node("review", asking).add_node("pay", lambda state: {"log": [state["cents"]]})
    builder.add_edge(START, "quote").add_edge("review", "pay")
    ways = {0: END, 500: "pay"}
    builder.add_conditional_edges("quote", lambda state: ways.get(state["cents"], "review"))

    @runback.agent
    def agent():
        graph = builder.compile(checkpointer=InMemorySaver())
        state = graph.invoke({"log": []}, THREAD)
        if "__interrupt__" in state:
            state = graph.invoke(Command(resume="reviewed"), THREAD)
        assert graph.get_state(THREAD).values == state
        return state["log"]

    def edited(at="after quote", **state):
        return forked(journal, agent, at=at, state=state)

    assert agent() == ["quoted", 500]
    assert edited(cents=0) == ["quoted"]
    assert edited(log=["new"]) == ["new", 500]
    assert edited("after pay", **{"log[1]": 7}) == ["quoted", 7]
    fork = journal.fork("last", agent=agent, at="after quote", state={"cents": 900})
    assert journal.show(fork.id).outcome["value"] == ["quoted", "reviewed", 900]
    assert_replays(journal, agent, fork.id)
    again = journal.fork(fork.id, agent=agent, at="after quote", state={"log[0]": "again"})
    assert journal.show(again.id).outcome["value"] == ["again", "reviewed", 900]
    with pytest.raises(runback.Error, match="has only the keys log, cents"):
        edited(unheard_of=1)
    with pytest.raises(runback.Error, match="not a checkpoint that follows a node"):
        edited("input", cents=1)


def test_an_edit_reaches_the_messages_and_the_tool_calls_of_an_agent(journal, refunds, server):
    graph, _ = refunds
    agent = runback.agent(
        lambda: graph.invoke({"messages": ["go"]}, THREAD)["__interrupt__"][0].value
    )
    assert agent() == "Refund A1?"
    state = {"messages[-1].tool_calls[0].args.order": "B2"}
    assert forked(journal, agent, at="after model", state=state) == "Refund B2?"
    forked(journal, agent, at="after start", state={"messages[0].content": "hurry"})
    assert server.received[-1].json["messages"][0]["content"] == "hurry"


def test_the_ids_of_messages_and_checkpoints_are_the_recorded_ones(journal, server):
    server.answer = calls_then_reports("unused", {})
    model = ChatOpenAI(model="stand-in", base_url=f"{server.url}/v1", api_key="made-up")

    def reply(state):
        return {"messages": [model.invoke(state["messages"]), ("user", "thanks")]}

    @runback.agent
    def agent():
        graph = chain(InMemorySaver(), MessagesState, reply=reply)
        messages = graph.invoke({"messages": ["hello"]}, THREAD)["messages"]
        graph.update_state(THREAD, {"messages": ["bye"]})
        checkpoint = graph.get_state(THREAD).config["configurable"]["checkpoint_id"]
        return echo([checkpoint, *(message.id for message in messages)])

    ids = agent()
    assert len(set(ids)) == 4
    assert_replays(journal, agent)
    assert set(agent()).isdisjoint(ids)


def test_another_answer_is_the_only_cause_and_a_fork_at_the_question_says_so(journal, refunds):
    graph, _ = refunds

    @runback.agent
    def agent():
        thread = {"configurable": {"thread_id": str(uuid.uuid4())}}
        graph.invoke({"messages": ["go"]}, thread)
        return graph.invoke(Command(resume="yes"), thread)["messages"][-1].text

    agent.with_options(id="run")()
    refused = journal.fork("run", agent=agent, at="answer", result="no")
    assert [cause.factor for cause in journal.diff("run", refused.id).causes] == ["human"]
    assert refused.repeated_at is None

    early = journal.fork("run", agent=agent, at="refund", result="none")
    again = journal.show("run").step("refund#2").number
    assert early.repeated_at == again
    assert f"--at {again}" in dict(fork._fields(early))["note"]
