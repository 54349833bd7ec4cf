import asyncio
import operator
from functools import reduce
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import pytest

import runback
from tests.support.scripted import calls_then_reports, forked, model_that, round_trip

if not all(map(find_spec, ("langgraph", "langchain", "langchain_openai"))):
    pytest.skip("langgraph, langchain or langchain-openai is missing", allow_module_level=True)

from langchain.agents import create_agent
from langchain.messages import ToolMessage
from langchain.tools import ToolRuntime, tool
from langchain_openai import ChatOpenAI
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.store.base import GetOp
from langgraph.store.base.batch import AsyncBatchedBaseStore
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, Send, interrupt
from typing_extensions import TypedDict

EXAMPLE = Path(__file__).parents[3] / "examples" / "langgraph_agent.py"
THREAD = {"configurable": {"thread_id": "t"}}


class State(TypedDict):
    log: Annotated[list, operator.add]


@runback.step
def look(at):
    return f"saw {at}"


def chain(saver, state=State, **nodes):
    graph = StateGraph(state)
    for before, (name, node) in zip([START, *nodes], nodes.items(), strict=False):
        graph.add_node(name, node, input_schema=state).add_edge(before, name)
    return graph.compile(checkpointer=saver)


def looking(state):
    return {"log": [look(len(state["log"]))]}


def replayed(journal, agent):
    value = agent()
    replay = journal.replay("last", agent=agent)
    assert (replay.verdict, replay.first_mismatch) == ("match", None)
    return value, journal.show("last").steps


def chat(server):
    return ChatOpenAI(model="stand-in", base_url=f"{server.url}/v1", api_key="made-up")


def test_the_example_records_replays_and_forks(cli, server):
    server.answer = calls_then_reports("find_order", {"order_id": "A-17"})
    run, fork = round_trip(
        *(cli, server, ["python", EXAMPLE]),
        tool="find_order",
        result={"status": "lost"},
        executions=lambda: len(Path("lookups.log").read_text().split()),
    )
    assert [step["name"] for step in run["steps"] if step["kind"] != "model"] == [
        *("checkpointer.get", "input", "after start", "after model"),
        *("find_order", "after tools", "after model"),
    ]
    assert fork["outcome"]["after"]["stdout"] == 'The tool said: {"status": "lost"}\n'


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("durability", ["async", "sync", "exit"])
def test_a_thread_is_served_as_it_was_and_left_alone(journal, durability, is_async):
    saver = InMemorySaver()
    graph = chain(saver, node=looking)
    graph.invoke({"log": ["old"]}, THREAD)

    def turn(text):
        if is_async:
            return asyncio.run(graph.ainvoke({"log": [text]}, THREAD, durability=durability))
        return graph.invoke({"log": [text]}, THREAD, durability=durability)

    @runback.agent
    def agent():
        turn("one")
        turn("two")
        return graph.get_state(THREAD).values["log"]

    value = agent()
    assert value == ["old", "saw 1", "one", "saw 3", "two", "saw 5"]
    saved = [each.checkpoint["id"] for each in saver.list(THREAD)]
    load, *steps = journal.show("last").steps
    assert (load.kind, load.effect, load.input) == ("memory", False, {"thread": "t"})
    assert load.output["checkpoint"]["channel_values"]["log"] == ["old", "saw 1"]
    marks = [step.facts["checkpoint_id"] for step in steps if step.kind == "checkpoint"]
    assert marks == saved[::-1][3:]

    assert journal.replay("last", agent=agent).verdict == "match"
    changed = forked(journal, agent, at="look", result="blind")
    assert changed == ["old", "saw 1", "one", "blind", "two", "saw 5"]
    assert [each.checkpoint["id"] for each in saver.list(THREAD)] == saved


def asking(state):
    return {"log": [interrupt("may I?")]}


def test_an_interrupt_in_a_subgraph_is_resumed_within_a_run_and_across_runs(journal):
    inner = chain(None, first=looking, ask=asking, again=asking)
    graph = chain(InMemorySaver(), inner=inner)

    @runback.agent
    def start():
        graph.invoke({"log": []}, THREAD)
        return graph.invoke(Command(resume="yes"), THREAD)["__interrupt__"][0].value

    assert replayed(journal, start)[0] == "may I?"
    finish = runback.agent(lambda: graph.invoke(Command(resume="sure"), THREAD)["log"])
    assert replayed(journal, finish)[0] == ["saw 0", "yes", "sure"]


@pytest.mark.parametrize("is_async", [False, True])
def test_parallel_subgraphs_replay_every_time(journal, is_async):
    graph = StateGraph(State).add_node("inner", chain(None, one=looking, two=looking))
    graph.add_conditional_edges(START, lambda _: [Send("inner", {"log": [0] * n}) for n in (0, 2)])
    compiled = graph.compile(checkpointer=InMemorySaver())

    @runback.agent
    def agent():
        given = {"log": []}, THREAD
        return asyncio.run(compiled.ainvoke(*given)) if is_async else compiled.invoke(*given)

    assert agent() == {"log": ["saw 0", "saw 1", 0, 0, "saw 2", "saw 3"]}
    assert {journal.replay("last", agent=agent).verdict for _ in range(10)} == {"match"}


def test_a_replay_keeps_the_writes_of_parallel_nodes_from_the_checkpointer(journal):
    graph = StateGraph(State).add_node("node", looking)
    graph.add_conditional_edges(START, lambda _: [Send("node", {"log": [0] * n}) for n in (0, 2)])
    saver = InMemorySaver()
    agent = runback.agent(lambda: graph.compile(checkpointer=saver).invoke({"log": []}, THREAD))
    agent()
    saver.delete_thread("t")
    assert journal.replay("last", agent=agent).verdict == "match"
    assert not any(saver.writes.values())


def test_history_updates_and_time_travel_replay(journal):
    saver = InMemorySaver()
    graph = chain(saver, node=looking)
    graph.invoke({"log": ["old"]}, THREAD)

    @runback.agent
    def agent():
        graph.update_state(THREAD, {"log": ["edited"]})
        history = list(graph.get_state_history(THREAD))
        earlier = next(state for state in history if state.next == ("node",))
        again = graph.invoke(None, earlier.config)["log"]
        saver.delete_thread("other")
        return [[state.values["log"] for state in history], again]

    value = agent()
    assert value == [[["old", "saw 1", "edited"], ["old", "saw 1"], ["old"], []], ["old", "saw 1"]]
    other = {"configurable": {"thread_id": "other"}}
    graph.invoke({"log": []}, other)
    assert journal.replay("last", agent=agent).verdict == "match"
    assert graph.get_state(other).values == {"log": ["saw 0"]}


def test_a_delta_channel_is_unverifiable_only_on_an_older_thread(journal):
    class Deltas(TypedDict):
        log: Annotated[list, DeltaChannel(lambda log, writes: reduce(operator.add, writes, log))]

    graph = chain(InMemorySaver(), Deltas, node=looking)
    agent = runback.agent(lambda: [graph.invoke({"log": ["a"]}, THREAD) for _ in range(2)][1])
    assert replayed(journal, agent)[0] == {"log": ["a", "saw 1", "a", "saw 3"]}
    agent()
    assert journal.replay("last", agent=agent).verdict == "unverifiable"


def test_a_store_is_read_from_the_recording_and_never_written_again(journal):
    store = InMemoryStore()
    store.put(("users",), "ada", {"tier": "gold"})

    @runback.agent
    def agent():
        tier = store.get(("users",), "ada").value["tier"]
        asyncio.run(store.aput(("seen",), "ada", {"tier": tier}))
        return [tier, [item.key for item in store.search(("seen",))]]

    assert agent() == ["gold", ["ada"]]
    steps = journal.show("last").steps
    assert [(step.kind, step.name, step.effect) for step in steps] == [
        ("memory", "store.get", False),
        ("memory", "store.put", True),
        ("memory", "store.search", False),
    ]
    assert steps[1].input == {"namespace": ("seen",), "key": "ada", "value": {"tier": "gold"}}

    store.delete(("seen",), "ada")
    store.delete(("users",), "ada")
    assert journal.replay("last", agent=agent).verdict == "match"
    fork = journal.fork("last", at=1, result={"tier": "tin"}, agent=agent)
    assert [(each["name"], each["input"]["value"]) for each in fork.withheld] == [
        ("store.put", {"tier": "tin"})
    ]
    assert store.search(()) == []
    assert forked(journal, agent, at=3, result={"bob": {"tier": "tin"}}) == ["gold", ["bob"]]


def test_a_fork_finds_what_the_run_put_in_a_store_of_its_own(journal):
    choose = runback.step(lambda: "a", name="choose")

    @runback.agent
    def agent():
        store = InMemoryStore()
        for key in "ab":
            store.put(("n",), key, {"key": key})
        return store.batch([GetOp(("n",), choose())])[0].value

    assert replayed(journal, agent)[0] == {"key": "a"}
    assert forked(journal, agent, at="choose", result="b") == {"key": "b"}


def test_a_batching_store_takes_one_step_for_each_call(journal):
    batches = []

    class Batching(AsyncBatchedBaseStore):
        async def abatch(self, ops):
            batches.append(len(ops))
            return [None] * len(ops)

    async def use():
        store = Batching()
        await asyncio.gather(store.aget(("n",), "a"), store.aget(("n",), "b"))
        await store.aput(("n",), "b", {})

    _, steps = replayed(journal, runback.agent(lambda: asyncio.run(use())))
    assert ([step.name for step in steps], batches) == (["store.get"] * 2 + ["store.put"], [2, 1])


def test_streamed_parallel_tools_replay(journal, server):
    ran = []

    @tool
    def plain(word: str, runtime: ToolRuntime) -> str:
        """Repeats."""
        ran.append(runtime.tool_call_id)
        return word

    @tool
    @runback.step
    def marked(word: str, runtime: ToolRuntime) -> str:
        """Shouts."""
        ran.append(runtime.tool_call_id)
        return word.upper()

    def decide(prompt):
        results = [message.text for message in prompt.messages if message.role == "tool"]
        calls = [{"name": name, "arguments": {"word": "hi"}} for name in ("plain", "marked")]
        return " ".join(results) or {"tool_calls": calls}

    server.answer = model_that(decide)

    async def stream():
        graph = create_agent(chat(server), [plain, marked], checkpointer=InMemorySaver())
        parts = graph.astream({"messages": ["go"]}, THREAD, stream_mode="messages")
        return "".join([part.text async for part, at in parts if at["langgraph_node"] == "model"])

    value, steps = replayed(journal, runback.agent(lambda: asyncio.run(stream())))
    assert (value, len(ran)) == ("hi HI", 2)
    tools = [step for step in steps if step.kind == "tool"]
    assert sorted((step.name, step.output) for step in tools) == [("marked", "HI"), ("plain", "hi")]


@pytest.mark.filterwarnings("ignore:.*beta")
def test_a_graph_used_as_a_tool_is_entered_again(journal):
    helper = chain(None, node=looking).as_tool(name="helper", description="Helps.")
    agent = runback.agent(lambda: helper.invoke({"log": []})["log"])
    _, steps = replayed(journal, agent)
    assert [(step.kind, step.parent) for step in steps] == [("agent", None), ("tool", 1)]
    assert forked(journal, agent, at="look", result="blind") == ["blind"]


def test_a_tool_that_interrupts_and_then_commands_replays(journal, server):
    ran = []

    @tool
    def refund(runtime: ToolRuntime) -> Command:
        """Refunds."""
        ran.append("refund")
        message = ToolMessage(interrupt("may I?"), tool_call_id=runtime.tool_call_id)
        return Command(update={"messages": [message]})

    @runback.agent
    def agent():
        graph = create_agent(chat(server), [refund], checkpointer=InMemorySaver())
        [asked] = graph.invoke({"messages": ["go"]}, THREAD)["__interrupt__"]
        return graph.invoke(Command(resume={asked.id: "yes"}), THREAD)["messages"][-1].content

    server.answer = calls_then_reports("refund", {})
    assert (replayed(journal, agent)[0], len(ran)) == ("The tool said: yes", 2)
    assert forked(journal, agent, at="refund#2", result="no") == "The tool said: no"


def test_a_handoff_passes_on_the_conversation_of_the_run_that_it_is_served_in(journal, server):
    @tool
    def transfer(runtime: ToolRuntime) -> Command:
        """Hands over."""
        message = ToolMessage("handed over", tool_call_id=runtime.tool_call_id)
        return Command(update={"messages": [*runtime.state["messages"], message]})

    @runback.agent
    def agent():
        state = create_agent(chat(server), [transfer]).invoke({"messages": [look("it")]})
        return [message.content for message in state["messages"]]

    server.answer = calls_then_reports("transfer", {})
    rest = ["", "handed over", "The tool said: handed over"]
    assert replayed(journal, agent)[0] == ["saw it", *rest]
    assert forked(journal, agent, at="look", result="blind") == ["blind", *rest]


@runback.effect
def pay():
    return "paid"


@pytest.mark.parametrize("durability", ["async", "exit"])
@pytest.mark.parametrize("goes_on", [False, True])
def test_a_resume_refuses_a_thread_that_has_gone_on(journal, write, durability, goes_on):
    write("runback.toml", "[tools.pay]\napproval = true")
    saver = InMemorySaver()
    chat = chain(saver, node=looking)
    graph = chain(saver, node=looking, pay=lambda _: {"log": [pay(), pay()]})
    chat.invoke({"log": ["old"]}, THREAD)

    @runback.agent
    def agent():
        graph.get_state(THREAD)
        return graph.invoke({"log": ["refund"]}, THREAD, durability=durability)["log"]

    resume = agent.with_options(id="r")
    # The second time is a resume, which saves the run's checkpoints again.
    for step in ("pay", "pay#2"):
        with pytest.raises(runback.Waiting):
            resume()
        journal.approve("r", step, by="ann")
    if not goes_on:
        assert resume() == ["old", "saw 1", "refund", "saw 3", "paid", "paid"]
        return
    later = chat.invoke({"log": ["later"]}, THREAD)["log"]
    with pytest.raises(runback.Error, match="thread 't' has new turns since run r stopped"):
        resume()
    assert chat.get_state(THREAD).values["log"] == later
    assert journal.show("r", "pay#2").status == "waiting"


def test_a_resume_does_not_delete_a_thread_that_has_gone_on(journal, write):
    write("runback.toml", "[tools.pay]\napproval = true")
    saver = InMemorySaver()
    graph = chain(saver, node=looking)

    @runback.agent
    def agent():
        saver.delete_thread("t")
        graph.invoke({"log": ["fresh"]}, THREAD)
        pay()

    for _ in range(2):
        with pytest.raises(runback.Waiting):
            agent.with_options(id="r")()
    later = graph.invoke({"log": ["later"]}, THREAD)["log"]
    with pytest.raises(runback.Error, match="has new turns"):
        agent.with_options(id="r")()
    assert graph.get_state(THREAD).values["log"] == later
