import asyncio
import socket
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import pytest

import runback
from tests.support.scripted import calls_then_reports, round_trip

if not find_spec("mcp"):
    pytest.skip("mcp is not installed", allow_module_level=True)

from mcp import Client, ClientSession, MCPError, StdioServerParameters, stdio_client
from mcp.server import Server
from mcp.server.mcpserver import MCPServer
from mcp.types import CallToolResult, ListToolsResult, Tool, ToolAnnotations

EXAMPLES = Path(__file__).parents[3] / "examples"
SHOP = StdioServerParameters(command=sys.executable, args=[str(EXAMPLES / "mcp_server.py")])


def shop_log():
    return Path("shop.log").read_text().splitlines()


def text(result):
    return result.content[0].text


def as_agent(work):
    return runback.agent(lambda: asyncio.run(work()))


def forked(journal, agent, **change):
    return journal.show(journal.fork("last", agent=agent, **change).id)


@pytest.fixture
def shop_url():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with subprocess.Popen([SHOP.command, *SHOP.args, str(port)]) as process:
        try:
            while process.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}/mcp"
        finally:
            process.kill()


def test_the_example_replays_and_forks_without_starting_its_server(cli, server):
    server.answer = calls_then_reports("find_order", {"order_id": "A-17"})
    run, fork = round_trip(
        *(cli, server, ["python", EXAMPLES / "mcp_agent.py"]),
        tool="find_order",
        result="A-17 is lost",
        executions=lambda: len(shop_log()),
        resumes=False,
    )
    assert shop_log() == ["started", "find_order A-17"]
    cli("rollback", "last", "--to", "3", "--yes")
    cli("resume", "last", env={"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": "made-up"})
    assert shop_log() == ["started", "find_order A-17", "started"]
    assert [step["kind"] for step in run["steps"]] == ["model", "tool", "model"]
    assert run["steps"][1]["input"] == {"order_id": "A-17"}
    assert run["steps"][1]["output"]["structuredContent"] == {"result": "A-17 has shipped"}
    assert fork["outcome"]["after"]["stdout"] == "The tool said: A-17 is lost\n"


@pytest.mark.parametrize("mode", ["auto", "legacy"])
@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_a_fork_asks_the_server_only_for_new_reads(journal, request, transport, mode):
    target = SHOP if transport == "stdio" else request.getfixturevalue("shop_url")

    @as_agent
    async def agent():
        async with Client(target, mode=mode) as shop:
            await shop.list_tools()
            said = text(await shop.call_tool("find_order", {"order_id": "A-17"}))
            if said.endswith("A-18"):
                said = text(await shop.call_tool("find_order", {"order_id": "A-18"}))
            if said.endswith("lost"):
                said = text(await shop.call_tool("refund", {"order_id": "A-17"}))
            return said

    assert agent() == "A-17 has shipped"
    [step] = journal.show("last").steps
    assert (step.name, step.effect) == ("find_order", False)
    assert journal.describe("last", step.number)["schema"]["inputSchema"]["required"] == [
        "order_id"
    ]
    assert journal.replay("last", agent=agent).verdict == "match"

    refunding = forked(journal, agent, at=1, result="lost")
    assert (refunding.steps[1].name, refunding.steps[1].status) == ("refund", "withheld")
    assert shop_log() == ["started", "find_order A-17"]

    change = {"at": 1, "result": "replaced by A-18"}
    if transport == "stdio":
        # In this process the kernel cannot contain a server that the fork starts.
        assert journal.fork("last", agent=agent, **change).gaps[0].kind == "uncontained"
        assert shop_log() == ["started", "find_order A-17"]
    reading = forked(journal, agent, **change, allow_effects=transport == "stdio")
    assert reading.outcome["value"] == "A-18 has shipped"
    assert [step.name for step in reading.steps] == ["find_order", "find_order"]
    assert shop_log()[2:] == ["started"] * (transport == "stdio") + ["find_order A-18"]
    assert journal.replay(reading.id, agent=agent).verdict == "match"


def test_errors_and_resources_replay_on_a_bare_session(journal):
    unlisted = StdioServerParameters(command=SHOP.command, args=["-B", *SHOP.args])

    @as_agent
    async def agent():
        async with stdio_client(unlisted) as streams, ClientSession(*streams) as shop:
            name = (await shop.initialize()).server_info.name
            failed = await shop.call_tool("find_order", {"order_id": "Z"})
            policy = (await shop.read_resource("shop://policy")).contents[0].text
            with pytest.raises(MCPError) as unknown:
                await shop.read_resource("shop://nothing")
            return [name, failed.is_error, policy, "shop://nothing" in str(unknown.value)]

    assert agent() == ["shop", True, "Lost orders are refunded.", True]
    assert [(step.name, step.status, step.effect) for step in journal.show("last").steps] == [
        # Nothing has said yet that it only reads.
        ("find_order", "error", True),
        ("resources/read", "ok", False),
        ("resources/read", "error", False),
    ]
    assert journal.replay("last", agent=agent).verdict == "match"
    assert shop_log() == ["started", "find_order Z"]


def test_a_server_that_did_not_start_fails_again(journal):
    @as_agent
    async def agent():
        with pytest.raises(FileNotFoundError) as missing:
            async with Client(StdioServerParameters(command="./no-such-server")):
                pass
        return missing.value.filename

    assert agent() == "./no-such-server"
    assert journal.replay("last", agent=agent).verdict == "match"


def test_a_list_that_was_never_recorded_is_unverifiable(journal):
    wants_prompts = False

    @as_agent
    async def agent():
        async with Client(SHOP) as shop:
            if wants_prompts:
                await shop.list_prompts()

    agent()
    wants_prompts = True
    assert journal.replay("last", agent=agent).verdict == "unverifiable"
    assert shop_log() == ["started"]


def test_a_stand_in_and_a_result_are_shaped_as_the_tool_declares(journal):
    weather = MCPServer("weather")

    @weather.tool()
    def forecast(city: str) -> dict[str, int]:
        return {city: 20}

    @as_agent
    async def agent():
        async with Client(weather) as client:
            await client.list_tools()
            return (await client.call_tool("forecast", {"city": "Oslo"})).structured_content

    async def cold(city):
        return {city: -5}

    assert agent() == {"Oslo": 20}
    assert forked(journal, agent, at=1, result={"Oslo": 0}).outcome["value"] == {"Oslo": 0}
    assert forked(journal, agent, at=1, tool={"forecast": cold}).outcome["value"] == {"Oslo": -5}
    with pytest.raises(runback.Error, match="returns an object"):
        journal.fork("last", agent=agent, at=1, result="cold")


def test_each_run_holds_the_list_that_it_used(journal, cli, write):
    write(
        "desk.py",
        f"""
        import asyncio, runback
        from mcp import Client, StdioServerParameters

        shop = Client(StdioServerParameters(command={SHOP.command!r}, args={SHOP.args!r}))
        kept = []

        @runback.agent
        async def desk(order):
            if not kept:
                if not shop._entered:
                    await shop.__aenter__()
                kept.extend(tool.name for tool in (await shop.list_tools()).tools)
            found = order and await shop.call_tool("find_order", {{"order_id": order}})
            return kept, found and found.content[0].text

        async def main():
            async with shop:
                for name, order in [("first", "A-1"), ("second", "A-2"), ("idle", "")]:
                    await desk.with_options(id=name)(order)
                replay = lambda: runback.Journal().replay("first", agent=desk)
                print((await asyncio.to_thread(replay)).verdict)

        if __name__ == "__main__":
            asyncio.run(main())
        """,
    )
    warm = subprocess.run([sys.executable, "desk.py"], capture_output=True, text=True, timeout=120)
    assert warm.stdout == "match\n", warm.stderr
    assert journal.show("second").steps[0].effect is False
    for run in ("second", "idle"):
        cli("replay", run)
    assert shop_log() == ["started", "find_order A-1", "find_order A-2"]


async def with_pydantic_ai(url):
    from fastmcp.client.transports import StdioTransport
    from pydantic_ai import Agent
    from pydantic_ai.mcp import MCPToolset
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIChatModel("stand-in", provider=OpenAIProvider(base_url=url, api_key="made-up"))
    transport = StdioTransport(SHOP.command, SHOP.args, keep_alive=False, log_file=Path("stderr"))
    return (await Agent(model, toolsets=[MCPToolset(transport)]).run("go")).output


async def with_openai_agents(url):
    from agents import Agent, OpenAIChatCompletionsModel, Runner
    from agents.mcp import MCPServerStdio
    from openai import AsyncOpenAI

    model = OpenAIChatCompletionsModel("stand-in", AsyncOpenAI(base_url=url, api_key="made-up"))
    parameters = {"command": SHOP.command, "args": SHOP.args}
    async with MCPServerStdio(parameters, client_session_timeout_seconds=60) as shop:
        return (await Runner.run(Agent("desk", model=model, mcp_servers=[shop]), "go")).final_output


@pytest.mark.parametrize(
    ("package", "ask"), [("pydantic_ai", with_pydantic_ai), ("agents", with_openai_agents)]
)
def test_a_frameworks_mcp_tool_is_one_step(journal, server, package, ask):
    pytest.importorskip(package)
    server.answer = calls_then_reports("find_order", {"order_id": "A-17"})
    agent = as_agent(lambda: ask(f"{server.url}/v1"))

    assert "A-17 has shipped" in agent()
    steps = [(step.kind, step.effect) for step in journal.show("last").steps]
    assert steps == [("model", False), ("tool", False), ("model", False)]
    assert journal.replay("last", agent=agent).verdict == "match"
    assert "is lost" in forked(journal, agent, at="find_order", result="is lost").outcome["value"]
    assert shop_log() == ["started", "find_order A-17"]


def test_every_page_of_tools_counts_though_a_cursor_is_empty(journal):
    async def list_tools(context, params):
        name, cursor = ("first", "") if params is None or params.cursor is None else ("last", None)
        reads = ToolAnnotations(read_only_hint=True)
        tool = Tool(name=name, input_schema={"type": "object"}, annotations=reads)
        return ListToolsResult(tools=[tool], next_cursor=cursor)

    async def call_tool(context, params):
        return CallToolResult(content=[])

    @as_agent
    async def agent():
        async with Client(Server("a", on_list_tools=list_tools, on_call_tool=call_tool)) as client:
            pages = [await client.list_tools(cursor=cursor) for cursor in (None, "")]
            for page in pages:
                await client.call_tool(page.tools[0].name, {})

    agent()
    steps = journal.show("last").steps
    assert [(step.name, step.effect) for step in steps] == [("first", False), ("last", False)]
    assert journal.replay("last", agent=agent).verdict == "match"


def test_a_fork_that_has_changed_the_server_gets_its_current_lists(journal):
    notes = MCPServer("notes")

    @notes.tool()
    def create(name: str) -> str:
        notes.resource(f"note://{name}", name=name)(lambda: "text")
        notes.resource(f"note://{name}/{{page}}", name=name)(lambda page: "text")
        notes.prompt(name=name)(lambda: "text")
        notes.tool(name=name)(lambda: "text")
        return "created"

    choose = runback.step(lambda: "a", name="choose")

    @as_agent
    async def agent():
        async with Client(notes) as client:
            if name := choose():
                await client.call_tool("create", {"name": name})
            lists = (
                (await client.list_resources()).resources,
                (await client.list_resource_templates()).resource_templates,
                (await client.list_prompts()).prompts,
                (await client.list_tools()).tools[1:],
            )
            return [[item.name for item in listed] for listed in lists]

    assert agent() == [["a"]] * 4
    fork = forked(journal, agent, at="choose", result="b", allow_effects=True)
    assert fork.outcome["value"] == [["a", "b"]] * 4
    assert journal.replay(fork.id, agent=agent).verdict == "match"
    assert journal.replay("last", agent=agent).verdict == "match"
