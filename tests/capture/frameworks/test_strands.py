"""Strands has no adapter and an environment of its own. It streams from Bedrock through boto3."""

import json
import os
from pathlib import Path

import pytest

PYTHON = os.environ.get("RUNBACK_TEST_STRANDS_PYTHON")
EXAMPLE = Path(__file__).parents[3] / "examples" / "strands_agent.py"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not PYTHON, reason="RUNBACK_TEST_STRANDS_PYTHON is not set"),
]


def test_the_example_records_replays_and_forks(cli, server, journal, aws, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.setenv("AWS_ENDPOINT_URL_BEDROCK_RUNTIME", server.url)
    server.answer = bedrock = aws.Bedrock("find_order")

    def report(*words):
        return json.loads(cli(*words, "--json").stdout)

    assert '"state": "shipped"' in cli("record", "--", PYTHON, EXAMPLE).stdout
    run = journal.describe("last")
    assert [(step["kind"], step["name"]) for step in run["steps"]] == [
        ("model", "bedrock.converse"),
        ("tool", "find_order"),
        ("model", "bedrock.converse"),
    ]
    assert [request.path.rpartition("/")[2] for request in server.received] == [
        "converse-stream"
    ] * 2
    assert journal.show("last", "find_order").output == {"id": "A-17", "state": "shipped"}

    connections = len(server.connections)
    with monkeypatch.context() as elsewhere:
        for name in (*aws.VARIABLES, "AWS_DEFAULT_REGION"):
            elsewhere.delenv(name)
        replay = report("replay", run["id"])
    assert (replay["verdict"], replay["matched"], replay["gaps"]) == ("match", 3, [])
    assert len(server.connections) == connections

    fork = report("fork", run["id"], "--at", "find_order", "--result", '{"state": "lost"}')
    assert 'The tool said: {"state": "lost"}' in fork["outcome"]["after"]["stdout"]

    fork = report("fork", run["id"], "--at", 1, "--model", "us.amazon.nova-pro-v1:0")
    assert (fork["status"], bedrock.models[3:]) == ("ok", ["us.amazon.nova-pro-v1:0"] * 2)
    assert Path("lookups.log").read_text() == "A-17\n"
