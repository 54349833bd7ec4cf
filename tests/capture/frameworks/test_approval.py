from importlib.util import find_spec
from pathlib import Path

import pytest

import runback
from tests.support.scripted import model_that

EXAMPLES = Path(__file__).parents[3] / "examples"


def decide(prompt):
    """smolagents wants its answer as a call too."""
    said = prompt.messages[-1]
    if said.role == "tool":
        return "Done."
    is_over = "Observation:" in said.text
    name, given = (
        ("final_answer", {"answer": "Done."}) if is_over else ("find_order", {"order_id": "A-17"})
    )
    return {"tool_calls": [{"name": name, "arguments": given}]}


@pytest.fixture
def held(cli, server, write, monkeypatch):
    def held(package, example):
        if find_spec(package) is None:
            pytest.skip(f"{package} is not installed")
        server.answer = model_that(decide)
        monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "made-up")
        write("runback.toml", """[tools.find_order]\napproval = "order_id.startsWith('A-')" """)
        cli("record", "--", "python", EXAMPLES / f"{example}_agent.py", code=75)
        # The tool's own step waits, and the model's answer is not held as well.
        steps = runback.Journal().show("last").steps
        assert [step.kind for step in steps if step.name == "find_order"] == ["tool"]

    return held


@pytest.mark.parametrize(
    ("package", "example"),
    [
        *((name, name) for name in ("langgraph", "pydantic_ai", "smolagents")),
        *(("agents", "openai_agents"), ("autogen_agentchat", "autogen")),
    ],
)
def test_a_frameworks_tool_waits_and_runs_with_the_approved_arguments(
    journal, server, held, package, example
):
    held(package, example)
    assert not Path("lookups.log").exists()
    journal.approve("last", "find_order", by="ops", args={"order_id": "A-18"})
    assert journal.resume("last").status == "ok"
    assert (Path("lookups.log").read_text().split(), len(server.received)) == (["A-18"], 2)


def test_an_mcp_tool_waits_and_is_approved_only_as_it_is(journal, held):
    held("mcp", "mcp")
    with pytest.raises(runback.Error, match="cannot be edited"):
        journal.approve("last", "find_order", by="ops", args={"order_id": "A-18"})
    journal.approve("last", "find_order", by="ops")
    assert journal.resume("last").step("find_order").status == "ok"
