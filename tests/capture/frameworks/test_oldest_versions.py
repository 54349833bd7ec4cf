"""The oldest supported release of each main library, in an environment of their own."""

import os
from pathlib import Path

import pytest

from tests.support.scripted import calls_then_reports

PYTHON = os.environ.get("RUNBACK_TEST_OLDEST_PYTHON")
EXAMPLES = Path(__file__).parents[3] / "examples"

pytestmark = pytest.mark.skipif(not PYTHON, reason="RUNBACK_TEST_OLDEST_PYTHON is not set")


@pytest.mark.parametrize(
    ("program", "tool", "at", "result", "printed"),
    [
        ("langgraph_interrupt.py yes", "refund", "answer", "no", "declined"),
        ("openai_agents_agent.py", "find_order", "find_order", "lost", "lost"),
        ("pydantic_ai_agent.py", "find_order", "find_order", "lost", "lost"),
        ("plain_loop.py", "get_policy", "get_policy", "none", '"none"'),
    ],
)
def test_an_example_records_replays_and_forks(
    journal, server, monkeypatch, program, tool, at, result, printed
):
    # Compiling a framework anew for each process would triple the time.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "made-up")
    server.answer = calls_then_reports(tool, {"order_id": "A-17"})
    script, *arguments = program.split()

    run = journal.record([PYTHON, str(EXAMPLES / script), *arguments])
    assert (run.status, run.gaps) == ("ok", ())
    step = run.step(tool)
    assert (step.kind, step.input) == ("tool", {"order_id": "A-17"})
    assert "inferred" not in step.facts
    logs = {log: log.read_text() for log in Path().glob("*.log")}

    asked = len(server.received)
    replay = journal.replay(run)
    assert (replay.verdict, replay.matched) == ("match", len(run.steps))
    assert len(server.received) == asked

    fork = journal.fork(run, at=at, result=result)
    assert fork.status == "ok"
    assert journal.show(fork.id).outcome["stdout"].endswith(f"The tool said: {printed}\n")
    assert {log: log.read_text() for log in Path().glob("*.log")} == logs
