import asyncio
import json
import sqlite3
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

import pytest

import runback
from tests.support.scripted import forked, model_that

if not find_spec("agents"):
    pytest.skip("openai-agents is not installed", allow_module_level=True)

from agents import Agent, OpenAIResponsesModel, Runner, SQLiteSession, function_tool
from openai import AsyncOpenAI


class Listed:
    """Has the protocol's shape, and no more."""

    session_id = "ann"

    def __init__(self):
        self.items = []

    def load(self):
        return self.items

    def save(self, items):
        self.items = items

    async def get_items(self, limit=None):
        return self.load()[-(limit or 0) :]

    async def add_items(self, items):
        self.save(self.load() + items)

    async def pop_item(self):
        *rest, last = self.load()
        self.save(rest)
        return last

    async def clear_session(self):
        self.save([])


class Labelled(Listed):
    """Dies with its process, though nothing shows that."""

    def __init__(self):
        self.items, self.label = [], "desk"


class Filed(Listed):
    def __init__(self):
        self.path = Path("chat.json")

    def load(self):
        return json.loads(self.path.read_text()) if self.path.exists() else []

    def save(self, items):
        self.path.write_text(json.dumps(items))


def in_file():
    return SQLiteSession("ann", "chat.db")


def rows():
    with closing(sqlite3.connect("chat.db")) as db:
        return db.execute("select count(*) from agent_messages").fetchone()[0]


def desk(server, open_session, paid):
    """Two turns. The answer to the second is all that the model is shown of the first."""

    def decide(prompt):
        texts = [message.text for message in prompt.messages if message.text]
        if texts[-1] == "refund":
            return {"tool_calls": [{"name": "refund", "arguments": {}}]}
        return "|".join(texts) if texts[-1] == "recap" else "done"

    @function_tool
    def refund() -> str:
        paid.append(1)
        return "paid"

    async def talk():
        client = AsyncOpenAI(base_url=f"{server.url}/v1", api_key="made-up")
        agent = Agent("desk", model=OpenAIResponsesModel("stand-in", client), tools=[refund])
        session = open_session()
        await Runner.run(agent, "refund", session=session)
        return (await Runner.run(agent, "recap", session=session)).final_output

    server.answer = model_that(decide)
    return runback.agent(lambda: asyncio.run(talk()))


@pytest.mark.parametrize(
    "open_session", [in_file, Filed, Labelled, Listed, lambda: SQLiteSession("ann")]
)
def test_a_conversation_resumes_replays_and_forks(journal, server, write, open_session):
    write("runback.toml", "[tools.refund]\napproval = true")
    paid = []
    agent = desk(server, open_session, paid)
    with pytest.raises(runback.Waiting):
        agent.with_options(id="r")()
    journal.approve("r", "refund", by="ann")
    assert (agent.with_options(id="r")(), paid) == ("refund|paid|done|recap", [1])
    assert journal.replay("r", agent=agent).verdict == "match"
    if open_session is in_file:
        thread = journal.show("r", "session.get_items").input["session"]
        assert [run.id for run in journal.runs(tags={"thread": thread})] == ["r"]
    assert forked(journal, agent, at="refund", result="no") == "refund|no|done|recap"
    fork = next(run for run in journal.runs() if run.parent)
    assert journal.replay(fork.id, agent=agent).verdict == "match"
    if open_session is in_file:
        assert (rows(), journal.show("r").gaps) == (6, ())
    if open_session is Filed:
        assert len(Filed().load()) == 6


@pytest.mark.parametrize("has_landed", [False, True])
def test_a_write_that_was_cut_short_is_made_once(server, has_landed):
    interrupts = [KeyboardInterrupt]

    class Cut(Filed):
        def save(self, items):
            if has_landed or not interrupts:
                super().save(items)
            if interrupts:
                raise interrupts.pop()

    agent = desk(server, Cut, []).with_options(id="r")
    with pytest.raises(KeyboardInterrupt):
        agent()
    assert agent() == "refund|paid|done|recap"


def test_a_rollback_takes_the_turn_out_of_the_session(journal, server):
    agent = desk(server, in_file, [])
    agent()
    report = journal.rollback("last", to="session.get_items#2", agent=agent)
    assert (report.status, rows()) == ("done", 4)
