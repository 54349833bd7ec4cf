"""CrewAI has an environment of its own, and is slow to import, so each test does much."""

import json
import os
from pathlib import Path

import pytest

from tests.support.scripted import calls_then_reports, model_that, round_trip

PYTHON = os.environ.get("RUNBACK_TEST_CREWAI_PYTHON")
EXAMPLE = Path(__file__).parents[3] / "examples" / "crewai_agent.py"

pytestmark = pytest.mark.skipif(not PYTHON, reason="RUNBACK_TEST_CREWAI_PYTHON is not set")


@pytest.fixture
def env(server, tmp_path, monkeypatch):
    # Compiling CrewAI anew for each process would triple the time.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    return {
        "OPENAI_BASE_URL": f"{server.url}/v1",
        "OPENAI_API_KEY": "made-up",
        "OTEL_SDK_DISABLED": "true",
        "HOME": str(tmp_path),
        "XDG_DATA_HOME": str(tmp_path),
    }


def lines(name):
    return Path(name).read_text().splitlines()


def test_the_example_records_replays_and_forks(cli, server, env, journal):
    server.answer = calls_then_reports("find_order", {"order_id": "A-17"})
    run, fork = round_trip(
        *(cli, server, [PYTHON, EXAMPLE]),
        tool="find_order",
        result={"status": "lost"},
        executions=lambda: len(lines("lookups.log")),
        env=env,
    )
    assert [step["kind"] for step in run["steps"]] == ["model", "tool", "model"]
    step = journal.show("last", "find_order")
    assert (step.input, step.effect) == ({"order_id": "A-17"}, True)
    assert step.output == {"id": "A-17", "status": "shipped"}
    assert journal.describe("last", step.number)["schema"]["parameters"]["required"] == ["order_id"]
    assert "The tool said: {'status': 'lost'}\n" in fork["outcome"]["after"]["stdout"]


def test_every_way_to_call_a_tool_is_one_step(cli, env, write, journal):
    agent = write(
        "agent.py",
        """
        import asyncio, runback
        from crewai.tools import BaseTool, tool

        def did(name):
            with open("ran.log", "a") as log:
                print(name, file=log)
            return name

        @tool("Pay Back", max_usage_count=2)
        def pay(cents: int) -> str:
            "Pays."
            return did(f"paid {cents}")

        @tool
        @runback.step
        async def marked(word: str) -> str:
            "Reads."
            return did(word)

        class Failing(BaseTool):
            name: str = "failing"
            description: str = "Fails."

            def _run(self, why: str):
                raise LookupError(did(why))

        class Own(Failing):
            name: str = "own"

            def run(self, why):
                return did(why)

        print(pay.run(cents=1), pay.to_structured_tool().invoke('{"cents": 2}'))
        print(pay.current_usage_count, asyncio.run(marked.arun(word="read")), Own().run("own"))
        try:
            asyncio.run(Failing().to_structured_tool().ainvoke({"why": "broken"}))
        except LookupError as error:
            print(error)
        """,
    )
    write("fixes.py", "def pay(cents): return f'spared {cents}'")
    printed = "paid 1 paid 2\n2 read own\nbroken\n"
    assert cli("record", "--", PYTHON, agent, env=env).stdout == printed
    assert [(s.name, s.input, s.effect, s.status) for s in journal.show("last").steps] == [
        ("pay_back", {"cents": 1}, True, "ok"),
        ("pay_back", {"cents": 2}, True, "ok"),
        ("marked", {"word": "read"}, False, "ok"),
        ("own", {"why": "own"}, True, "ok"),
        ("failing", {"why": "broken"}, True, "error"),
    ]
    fork = cli("fork", "last", "--at", "2", "--tool", "pay_back=fixes:pay", "--json", env=env)
    after = json.loads(fork.stdout)["outcome"]["after"]
    assert after["stdout"] == printed.replace("paid 2", "spared 2")
    assert lines("ran.log") == ["paid 1", "paid 2", "read", "own", "broken"]


def test_a_fork_may_delegate_and_read_from_an_mcp_server(cli, server, env, write, journal):
    """CrewAI brings version 1 of the MCP client."""
    write(
        "shop.py",
        """
        from mcp.server.fastmcp import FastMCP

        shop = FastMCP("shop", log_level="ERROR")
        try:
            log = open("shop.log", "a", buffering=1)
        except PermissionError:
            log = open("/dev/null", "w")

        @shop.tool(annotations={"readOnlyHint": True})
        def find_order(order_id: str) -> str:
            "Looks up an order."
            print(order_id, file=log)
            return f"{order_id} has shipped"

        print("started", file=log)
        shop.run()
        """,
    )
    agent = write(
        "agent.py",
        """
        import sys
        from crewai import Agent, Crew, Task
        from crewai.mcp import MCPServerStdio

        shop = MCPServerStdio(command=sys.executable, args=["shop.py"])
        same = {"goal": "Help.", "backstory": "None.", "llm": "gpt-4o-mini"}
        clerk = Agent(role="Clerk", **same)
        clerk.tools = clerk.get_mcp_tools([shop])
        boss = Agent(role="Boss", allow_delegation=True, **same)
        task = Task(description="Go.", expected_output="Words.", agent=boss)
        print(Crew(agents=[boss, clerk], tasks=[task]).kickoff())
        """,
    )

    def answer(request):
        tools = [tool["function"]["name"] for tool in request.json["tools"]]

        def decide(prompt):
            if said := [message.text for message in prompt.messages if message.role == "tool"]:
                return said[-1]
            if tools[0].startswith("delegate"):
                return delegation("A-17")
            order = "A-18" if "A-18" in request.body.decode() else "A-17"
            return {"tool_calls": [{"name": tools[0], "arguments": {"order_id": order}}]}

        return model_that(decide)(request)

    def delegation(order):
        arguments = {"task": f"Find {order}.", "context": "None.", "coworker": "Clerk"}
        return {"tool_calls": [{"name": "delegate_work_to_coworker", "arguments": arguments}]}

    server.answer = answer
    assert "A-17 has shipped" in cli("record", "--", PYTHON, agent, env=env).stdout
    steps = [(s.kind, s.name, s.effect) for s in journal.show("last").steps if s.kind != "model"]
    assert steps == [("agent", "delegate_work_to_coworker", False), ("tool", "find_order", False)]
    recorded = lines("shop.log")
    cli("replay", "last", env=env)
    assert lines("shop.log") == recorded

    change = "--at", "1", "--result", json.dumps(delegation("A-18"))
    fork = json.loads(cli("fork", "last", *change, "--json", env=env).stdout)
    assert "A-18 has shipped" in fork["outcome"]["after"]["stdout"]
    assert lines("shop.log") == recorded
