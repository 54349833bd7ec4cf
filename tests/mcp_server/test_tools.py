"""The official client calls the tools: in this process, and once over stdio."""

import asyncio
import json
import os
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.server import completion
from tests.support.trajectories import openai, tau

if not find_spec("mcp"):
    pytest.skip("mcp is not installed", allow_module_level=True)

from mcp import Client, StdioServerParameters

from runback.cli import main
from runback.mcp_server.answers import MAX_CHARACTERS
from runback.mcp_server.server import Tools

NOISY_AGENT = """
    import os, runback

    @runback.step
    def price():
        return 5

    @runback.effect
    def pay(cents):
        open("paid", "a").write(f"{cents}\\n")

    print("not JSON")
    os.write(1, b"nor this\\n")
    cents = price()
    pay(cents)
"""


@pytest.fixture
def runs(journal):
    """A run that fails, and one that passes after a long request."""
    long = {**tau(2, 1.0), "traj": openai("Exchange the kettle. " + "Please. " * 3000 + "The end.")}
    Path("runs.json").write_text(json.dumps([tau(1, 0.0), long]))
    return journal.import_("runs.json").runs


@pytest.fixture
def call(journal):
    def call(tool, /, *, models=(), seconds=60, is_error=False, **arguments):
        async def ask():
            async with Client(Tools(journal, models, seconds).server()) as client:
                return await client.call_tool(tool, arguments)

        result = asyncio.run(ask())
        [content] = result.content
        assert result.is_error == is_error, content.text
        assert len(content.text) <= MAX_CHARACTERS
        return content.text

    return call


def test_search_triage_show_and_diff_lead_to_a_step(call, runs):
    failing, passing = runs
    assert json.loads(call("search", failed=True))["scores"] == ["reward=0"]
    found = json.loads(call("search", search="KETTLE"))
    assert (found["run"], "kettle" in found["hit"]["snippet"]) == (passing, True)
    assert call("search", limit=1).endswith("For more, raise limit.")
    assert call("search", search="teapot") == "No run matches."
    assert failing in call("triage")
    assert "refund(" in call("triage", run=failing)
    assert "6 effect ok: refund(" in call("show", run=failing)
    assert 'output: "ok"' in call("show", run=failing, step="refund")
    assert '"step": 1' in call("diff", left=failing, right=passing)
    assert 'first_difference: "none"' in call("diff", left=failing, right=failing)
    assert "There is no run" in call("show", run="absent", is_error=True)


def test_a_long_answer_comes_in_pages_that_lose_nothing(call, runs):
    pages = [call("show", run=runs[1], step=1, page=page) for page in (1, 2, 3, 4)]
    assert pages[0].endswith("[Page 1 of 4. For more, call again with page=2.]")
    whole = "".join(page.partition("\n[Page ")[0] for page in pages)
    assert whole.count("Please. ") == 3000
    assert "The last page is 4" in call("show", run=runs[1], step=1, page=5, is_error=True)


@pytest.mark.parametrize(
    "refused",
    [
        {"allow_effects": True},
        {"yes": True},
        {"command": ["true"]},
        {"check": "true"},
        {"tool": {"refund": "fixes:refund"}},
        {"policy": "other.toml"},
        {"set": {"api_base": "URL"}},
        {"model": "other@URL"},
        {"model": "../other"},
    ],
)
def test_a_fork_takes_nothing_that_only_the_user_may_give(call, journal, runs, server, refused):
    arguments = json.loads(json.dumps(refused).replace("URL", server.url))
    said = call("fork", run=runs[0], at=7, resample=True, is_error=True, **arguments)
    assert said.startswith(("The arguments are not valid", "A fork takes only the name"))
    assert (server.received, len(journal.runs())) == ([], 2)


def test_without_the_package_the_command_names_the_extra(monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "runback.mcp_server.server")
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(SystemExit, match="2"):
        main(["mcp"])
    printed = capsys.readouterr()
    assert (printed.out, "runback[mcp]" in printed.err) == ("", True)


@pytest.mark.slow
def test_an_imported_run_is_forked_with_a_model_that_the_user_offers(call, journal, runs, server):
    server.answer = lambda request: completion("The stand-in's answer.")
    said = call("fork", run=runs[0], at=7, model="local", models=[f"local@{server.url}/v1"])
    assert "The stand-in's answer." in said
    assert [request.json["model"] for request in server.received] == ["local"]


@pytest.mark.slow
def test_over_stdio_an_agents_output_stays_off_the_wire_and_no_effect_is_performed(journal, write):
    write("agent.py", NOISY_AGENT)
    run = journal.record([sys.executable, "agent.py"]).id
    faults = []

    async def note(message):
        if isinstance(message, Exception):
            faults.append(message)

    async def converse():
        words = ["-m", "runback", "mcp"]
        server = StdioServerParameters(command=sys.executable, args=words, env=dict(os.environ))
        async with Client(server, message_handler=note) as client:
            tools = await client.list_tools()
            replay = await client.call_tool("replay", {"run": run})
            fork = await client.call_tool("fork", {"run": run, "at": "price", "result": 7})
            return [tool.name for tool in tools.tools], replay.content[0].text, fork.content[0].text

    names, replay, fork = asyncio.run(converse())
    assert names == ["search", "triage", "show", "diff", "replay", "fork"]
    assert 'verdict: "match"' in replay
    assert "withheld: " in fork
    assert (faults, Path("paid").read_text()) == ([], "5\n")


@pytest.mark.slow
def test_a_run_from_a_bundle_is_not_started(call, journal, write):
    write("agent.py", "open('ran', 'a').write('once')")
    other = type(journal)("other")
    other.export(other.record([sys.executable, "agent.py"]), "run.runback")
    journal.import_("run.runback")
    assert "came in a bundle" in call("replay", run="last", is_error=True)
