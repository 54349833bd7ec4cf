import sys

import pytest

ADDRESSES = {
    "OPENAI_BASE_URL": "http://127.0.0.1:1/v1",
    "OLLAMA_HOST": "127.0.0.1:2",
    "AWS_ENDPOINT_URL_BEDROCK_RUNTIME": "http://127.0.0.1:3",
    "AWS_REGION": "eu-west-1",
}


def test_a_fork_from_another_shell_goes_to_the_recorded_addresses(journal, write, monkeypatch):
    agent = f"""
    import os, runback
    runback.step(name="look")(lambda: 1)()
    print(*map(os.environ.get, {[*ADDRESSES, "UNRELATED"]}))
    """
    with pytest.MonkeyPatch.context() as shell:
        for name, value in {**ADDRESSES, "UNRELATED": "x"}.items():
            shell.setenv(name, value)
        journal.record([sys.executable, str(write("agent.py", agent))], id="run")
    for name in ADDRESSES:
        monkeypatch.delenv(name, raising=False)

    fork = journal.fork("run", at="look", result=2)
    assert journal.show(fork.id).outcome["stdout"].split() == [*ADDRESSES.values(), "None"]
