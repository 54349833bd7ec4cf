"""CrewAI is slow to import, so one program uses all of its stores."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.capture.frameworks.test_crewai import PYTHON, env  # noqa: F401
from tests.support.scripted import calls_then_reports

pytestmark = pytest.mark.skipif(not PYTHON, reason="RUNBACK_TEST_CREWAI_PYTHON is not set")

AGENT = """
from crewai import Agent, Crew, Task
from crewai.flow.flow import Flow, listen, start
from crewai.flow.persistence import SQLiteFlowPersistence, persist
from crewai.knowledge.storage.base_knowledge_storage import BaseKnowledgeStorage
from crewai.memory.unified_memory import Memory
from crewai.tools import tool

class Shelf(BaseKnowledgeStorage):
    def search(self, query, **options):
        return open("shelf.txt").read().split()

    def save(self, documents):
        with open("shelf.txt", "a") as shelf:
            print(*documents, file=shelf)

    asearch = asave = reset = areset = lambda self: None

@tool
def refund() -> str:
    "Pays."
    with open("paid.txt", "a") as paid:
        paid.write("paid ")
    return "paid"

memory = Memory(storage="memories", embedder=lambda texts: [[1.0, 0.0]] * len(texts))
filed = {"scope": "/", "categories": ["desk"], "importance": 0.5}

@persist(SQLiteFlowPersistence("flows.db"))
class Desk(Flow):
    @start()
    def count(self):
        self.state["turns"] = self.state.get("turns", 0) + 1
        Shelf().save(["policy"])
        memory.remember("Ann called.", **filed)

    @listen(count)
    def answer(self):
        clerk = Agent(role="Clerk", goal="Help.", backstory="None.", llm="gpt-4o-mini")
        task = Task(description="Go.", expected_output="Words.", agent=clerk, tools=[refund])
        said = Crew(agents=[clerk], tasks=[task]).kickoff()
        found = [match.record.content for match in memory.recall("Ann", depth="shallow")]
        print("RESULT", self.state["turns"], said, found, Shelf().search(["a"]))

Desk(suppress_flow_events=True).kickoff(inputs={"id": "ann"})
"""


@pytest.mark.slow
def test_its_stores_resume_and_are_left_alone_by_a_fork(cli, server, env, write, journal):  # noqa: F811
    server.answer = calls_then_reports("refund", {})
    write("runback.toml", "[tools.refund]\napproval = true")
    cli("record", "--id", "r", "--", PYTHON, write("agent.py", AGENT), env=env, code=75)
    journal.approve("r", "refund", by="ann")
    result = "RESULT 1 The tool said: paid ['Ann called.'] ['policy']\n"
    assert result in cli("resume", "r", env=env).stdout
    assert [step.name for step in journal.show("r").steps if step.kind == "memory"] == [
        *("flow.load_state", "knowledge.save", "memory.remember", "flow.save_state"),
        *("memory.recall", "knowledge.search", "flow.save_state"),
    ]
    fork = cli("fork", "r", "--at", "refund", "--result", '"no"', "--json", env=env)
    assert result.replace("paid", "no") in json.loads(fork.stdout)["outcome"]["after"]["stdout"]
    assert (Path("paid.txt").read_text(), Path("shelf.txt").read_text()) == ("paid ", "policy\n")
    with closing(sqlite3.connect("flows.db")) as db:
        assert db.execute("select count(*) from flow_states").fetchone() == (2,)
