"""The stdio shim, between the real MCP client and a real server."""

import json
import signal
import sys
from pathlib import Path

import pytest

from runback.proxy import shim
from tests.support.proxied import foreign, upstreams

pytest.importorskip("mcp")

SERVER = """
    from mcp.server.mcpserver import MCPServer
    from mcp.types import ToolAnnotations

    def log(line):
        with open("log", "a") as file:
            print(line, file=file)

    log("started")
    server = MCPServer("shop")

    @server.tool(annotations=ToolAnnotations(readOnlyHint=True))
    def price(item: str) -> int:
        log("price")
        return 10

    @server.tool()
    def refund(cents: int) -> str:
        log(f"refund {cents}")
        return f"refunded {cents}"

    server.run()
"""

AGENT = """
    import asyncio, os, sys
    from mcp import Client, StdioServerParameters

    via = ["--via", os.environ["RUNBACK_PROXY"]]
    shim = ["-m", "runback", "proxy", "--mcp", *via, "--", sys.executable, "server.py"]

    async def main():
        server = StdioServerParameters(command=sys.executable, args=shim)
        async with Client(server, mode=MODE) as client:
            print([tool.name for tool in (await client.list_tools()).tools])
            price = (await client.call_tool("price", {"item": "tea"})).structured_content["result"]
            print((await client.call_tool("refund", {"cents": price})).content[0].text)

    asyncio.run(main())
"""


@pytest.fixture(autouse=True)
def _stand_ins(server, monkeypatch):
    for name, url in upstreams(server).items():
        monkeypatch.setenv(name, url)


def _log():
    return Path("log").read_text().splitlines()


@pytest.mark.parametrize("mode", ["legacy", "auto"])
def test_tool_calls_are_steps_and_a_replay_starts_no_server(write, journal, mode):
    write("server.py", SERVER)
    write("fixes.py", "def price(item): return 20")
    run = journal.record(foreign(write("agent.py", AGENT.replace("MODE", repr(mode)))))
    assert run.outcome == {"exit_code": 0, "stdout": "['price', 'refund']\nrefunded 10\n"}
    assert [(step.name, step.effect) for step in run.steps[1:]] == [
        *(("tools/list", False), ("price", False), ("refund", True))
    ]
    assert run.step("refund").input == {"cents": 10}

    replay = journal.replay(run, yes=True, strict=True)
    assert (replay.verdict, replay.matched) == ("match", 4)
    assert _log() == ["started", "price", "refund 10"]

    fork = journal.fork(run, at="price", tool={"price": "fixes:price"}, yes=True)
    assert (fork.withheld[0]["input"], len(_log())) == ({"cents": 20}, 3)
    fork = journal.fork(run, at="price", result=30, allow_effects=True, yes=True)
    assert fork.outcome.after["stdout"].endswith("refunded 30\n")
    assert _log()[3:] == ["started", "refund 30"]


def test_without_a_proxy_it_says_so_and_runs_the_server(cli, server, monkeypatch):
    monkeypatch.delenv("RUNBACK_PROXY", raising=False)
    server.stop()
    for via, why in (([], "RUNBACK_PROXY is not set"), (["--via", server.url], "none listens")):
        done = cli("proxy", "--mcp", *via, "--", "cat", input="passed on\n")
        assert (done.stdout, why in done.stderr) == ("passed on\n", True)


def test_a_server_that_ends_without_answering_leaves_no_outcome(journal):
    request = json.dumps(
        {"jsonrpc": "2.0", "id": 7, "method": "tools/call", "params": {"name": "a"}}
    )
    script = f"echo '{request}' | {sys.executable} -m runback proxy --mcp -- true"
    run = journal.record(["sh", "-c", script])
    answer = json.loads(run.outcome["stdout"])
    assert (answer["id"], "no answer" in answer["error"]["message"]) == (7, True)
    assert [(step.effect, step.status) for step in run.steps] == [(True, "cancelled")]
    assert journal.replay(run, yes=True).verdict == "unverifiable"


ECHO = """
    import json, sys
    for line in sys.stdin:
        answer = {"jsonrpc": "2.0", "id": json.loads(line)["id"], "result": {}}
        print(json.dumps([answer]), flush=True)
"""


def test_a_batch_is_taken_apart_and_a_servers_own_method_is_an_effect(journal, write):
    effects = {"prompts/get": False, "resources/subscribe": False, "orders/complete": True}
    batch = json.dumps([{"jsonrpc": "2.0", "id": method, "method": method} for method in effects])
    line = f"{sys.executable} -m runback proxy --mcp -- {sys.executable} {write('echo.py', ECHO)}"
    run = journal.record(["sh", "-c", f"echo '{batch}' | {line}"])
    answers = map(json.loads, run.outcome["stdout"].splitlines())
    assert {answer["id"]: answer["result"] for answer in answers} == {m: {} for m in effects}
    assert {step.name: step.effect for step in run.steps} == effects


def test_a_server_that_outstays_its_input_is_terminated_before_it_is_killed(monkeypatch):
    monkeypatch.setattr(shim, "_TIMEOUT", 0.05)
    server = shim._Server(["sleep", "60"], client=None)
    server._start()
    server.close()
    assert server._process.wait() == -signal.SIGTERM
