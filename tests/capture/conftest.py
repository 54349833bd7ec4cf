import asyncio
import os

import pytest

import runback


@pytest.fixture
def round_trip(journal, server):
    """Records, stops the server, replays, and gives what the agent saw both times."""

    def round_trip(function):
        result = runback.agent(function)()
        value = asyncio.run(result) if asyncio.iscoroutine(result) else result
        server.stop()
        replay = journal.replay("last")
        assert (replay.verdict, replay.first_mismatch, replay.gaps) == ("match", None, ())
        return value

    return round_trip


@pytest.fixture
def aws(monkeypatch, tmp_path):
    """Gives the stand-in's credentials, and hides the machine's own and its metadata service."""
    bedrock = pytest.importorskip("tests.support.bedrock", reason="boto3 is not installed")
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    variables = {
        **bedrock.VARIABLES,
        "AWS_DEFAULT_REGION": "eu-west-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(tmp_path / ".aws" / "config"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / ".aws" / "credentials"),
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return bedrock
