import json
import subprocess

import pytest


@pytest.fixture(autouse=True)
def _environment(_isolated, server, tmp_path, monkeypatch):
    """Leads every SDK to the stand-in, and turns telemetry off. Nothing here sets up Runback."""
    home = tmp_path / "home"
    home.mkdir()
    variables = {
        "HOME": str(home),
        "OPENAI_BASE_URL": f"{server.url}/v1",
        "OPENAI_API_BASE": f"{server.url}/v1",
        "OPENAI_API_KEY": "made-up",
        "ANTHROPIC_BASE_URL": server.url,
        "ANTHROPIC_API_KEY": "made-up",
        "GOOGLE_GEMINI_BASE_URL": server.url,
        "GOOGLE_API_KEY": "made-up",
        "AGNO_TELEMETRY": "false",
        "AWS_EC2_METADATA_DISABLED": "true",
        "DO_NOT_TRACK": "1",
        "NO_GCE_CHECK": "true",
        # Otherwise mini-swe-agent asks its first-time questions.
        "MSWEA_CONFIGURED": "true",
        # As its documentation advises for a model that has no price.
        "MSWEA_COST_TRACKING": "ignore_errors",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    for name in ("XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    # Compiling a framework anew for each process would triple the time.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)


@pytest.fixture
def report(cli):
    """Runs a Runback command with no input, and gives its JSON."""

    def report(command, *words, code=0):
        return json.loads(
            cli(command, "--json", *words, code=code, stdin=subprocess.DEVNULL).stdout
        )

    return report
