"""The fixture's gate, rerun and acceptance, with a loopback stand-in for the model."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.repository import commit
from tests.support.server import completion

pytestmark = pytest.mark.slow

AGENT = """
    import json, os, urllib.request
    import runback

    PROMPT = "Help."

    @runback.effect
    def refund(cents):
        assert "RECORDING" in os.environ

    @runback.agent
    def desk(order):
        messages = [{"role": "user", "content": f"{PROMPT} {order}"}]
        body = json.dumps({"model": "m", "messages": messages}).encode()
        url = os.environ["MODEL"] + "/chat/completions"
        request = urllib.request.Request(url, body, {"content-type": "application/json"})
        reply = json.load(urllib.request.urlopen(request))["choices"][0]["message"]
        refund(int(reply["content"]))

    if __name__ == "__main__":
        desk(input())
"""
TESTS = """
    import os
    from shop import desk

    def test_replay(recorded):
        recorded.replay("one", agent=desk)

    def test_gate(recorded):
        recorded.gate(agent=desk, base="HEAD")

    def test_no_base(recorded):
        recorded.gate(agent=desk)

    def test_rerun(recorded):
        recorded.rerun("one", agent=desk)

    def test_check(recorded):
        recorded.rerun("one", agent=desk, check='called("refund", {"cents": 400})')

    def test_judge(recorded):
        model = f"judge@{os.environ['MODEL']}"
        recorded.rerun("one", agent=desk, judge="Was it right?", judge_model=model)

    def test_imported(recorded):
        recorded.rerun(store="chat.json", command=["python", "shop.py"])
"""
REFUND = {"name": "refund", "arguments": '{"cents": 200}'}
CONVERSATION = [
    {"role": "user", "content": "A"},
    {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": REFUND}]},
    {"role": "tool", "tool_call_id": "1", "content": "done"},
]


@pytest.fixture
def run_tests(server, write, journal, tmp_path, monkeypatch):
    def answer(request):
        if request.json["model"] == "judge":
            code = re.search(r"code is (\w+)", request.json["messages"][0]["content"])[1]
            reply = {"answer": "no", "steps": [2], "reason": "Too much.", "code": code}
            return completion(json.dumps(reply))
        return completion("400" if "generous" in json.dumps(request.json) else "200")

    server.answer = answer
    write("repo/shop.py", AGENT)
    write("repo/test_shop.py", TESTS)
    write("repo/chat.json", json.dumps(CONVERSATION))
    monkeypatch.chdir(tmp_path / "repo")
    monkeypatch.setenv("MODEL", server.url)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    call = [sys.executable, "-c", "import shop; shop.desk.with_options(id='one')('A')"]
    subprocess.run(call, env={**os.environ, "RECORDING": "1"}, check=True)
    journal.export(["one"], "recordings.runback")
    commit(".")

    def run_tests(*options):
        command = [sys.executable, "-m", "pytest", "-p", "pytest_runback", "-rA", *options]
        environment = {**os.environ, "COLUMNS": "200"}
        return subprocess.run(command, capture_output=True, text=True, env=environment).stdout

    return run_tests


def test_a_changed_refund_fails_with_its_difference_until_it_is_accepted(run_tests):
    Path("shop.py").write_text(Path("shop.py").read_text().replace("Help.", "Be generous."))
    printed = run_tests()
    difference = "refund changes cents from 200 to 400"
    assert f"test_gate - Failed: effects: 1 of 1 run: {difference}" in printed
    assert "the change did worse than its control in 8" in printed
    assert f"test_rerun - Failed: effects: {difference}" in printed
    assert "test_no_base - Failed: A gate needs" in printed
    assert f"test_imported - Failed: effects: {difference}" in printed
    assert "judge: Too much. (steps 2)" in printed
    assert "6 failed, 1 passed" in printed

    printed = run_tests("--runback-accept", "-k", "replay or gate or rerun")
    assert f"accepted: one: {difference}" in printed
    assert "3 passed" in printed
