"""The gate on an agent that does not import Runback, in a git repository."""

import json
import sys
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import pytest

from runback.cli import main
from tests.support.repository import commit, git
from tests.support.scripted import model_that
from tests.support.server import Reply
from tests.support.unmodified import tool_call

AGENT = """
    import json, pathlib, sys, urllib.request
    from desk import prompts, tools

    url = pathlib.Path(".env").read_text()
    messages = [{"role": "system", "content": prompts.SYSTEM}]
    messages.append({"role": "user", "content": sys.argv[1]})
    while True:
        body = json.dumps({"model": "m", "messages": messages}).encode()
        request = urllib.request.Request(url, body, {"content-type": "application/json"})
        message = json.load(urllib.request.urlopen(request))["choices"][0]["message"]
        messages.append(message)
        if not message.get("tool_calls"):
            break
        for call in message["tool_calls"]:
            tool = getattr(tools, call["function"]["name"])
            result = json.dumps(tool(**json.loads(call["function"]["arguments"])))
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
"""
TOOLS = """
    def look_up(order):
        return {"cents": 200}

    def refund(order, cents):
        with open("ledger.txt", "a") as ledger:
            ledger.write(f"{order} {cents}\\n")
        return "done"
"""
pytestmark = pytest.mark.slow


def decide(prompt, usual=200):
    system, order = prompt.messages[0].text, prompt.messages[1].text
    calls = [tool_call("look_up", order=order)]
    if "twice" in system:
        calls += [tool_call("look_up", order=order), tool_call("look_up", order="other")]
    cents = {"Help.": usual, "Be generous.": 400}.get(system, 200)
    calls.append(tool_call("refund", order=order, cents=cents))
    turn = sum(message.role == "assistant" for message in prompt.messages)
    return calls[turn] if turn < len(calls) else "Done."


def edit(file, old, new):
    Path(file).write_text(Path(file).read_text().replace(old, new))


@pytest.fixture
def gate(server, write, journal, tmp_path, monkeypatch, capfd):
    """The agent lies in a subfolder, needs an ignored file, and imports through PYTHONPATH."""
    server.answer = model_that(decide)
    script = write("repo/app/agent.py", AGENT)
    write("repo/app/.env", f"{server.url}/v1/chat/completions")
    write("repo/src/desk/__init__.py", "")
    write("repo/src/desk/prompts.py", "SYSTEM = 'Help.'\n")
    write("repo/src/desk/tools.py", TOOLS)
    write("repo/.gitignore", ".env\nledger.txt\n__pycache__\n")
    monkeypatch.chdir(tmp_path / "repo")
    commit(".")
    monkeypatch.chdir("app")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "repo/src"))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    assert journal.record([sys.executable, str(script), "<A>"]).status == "ok"
    server.received.clear()

    def gate(*words, code):
        capfd.readouterr()
        with pytest.raises(SystemExit) as exit:
            main(["gate", *map(str, words)])
        printed = capfd.readouterr()
        assert exit.value.code == code, printed
        assert Path(tmp_path, "repo/app/ledger.txt").read_text() == "<A> 200\n"
        return printed.out or printed.err

    return gate


def test_a_prompt_that_changes_a_refund_fails(gate, server, tmp_path):
    edit("../src/desk/prompts.py", "Help.", "Be generous.")
    before = git("status", "--short"), git("worktree", "list"), Path("../.git/index").read_bytes()
    markdown, junit = tmp_path / "report.md", tmp_path / "junit.xml"
    printed = gate("--base", "HEAD", "--report", markdown, "--junit", junit, code=1)
    for report in (printed, markdown.read_text()):
        assert "1 of 1 run: refund changes cents from 200 to 400" in report
    assert len(ElementTree.parse(junit).findall(".//failure")) == 2
    prompts = {request.json["messages"][0]["content"] for request in server.received}
    assert prompts == {"Help.", "Be generous."}
    index = Path("../.git/index").read_bytes()
    assert (git("status", "--short"), git("worktree", "list"), index) == before


def test_more_reads_in_a_bundle_are_equivalent_and_leave_no_trace(gate, journal, server, tmp_path):
    bundle = tmp_path / "runs.runback"
    journal.export(["last"], bundle)
    edit("../src/desk/prompts.py", "Help.", "Look twice.")
    # The control slips, so its refund runs contained, and must not reach the ignored ledger.
    server.answer = model_that(partial(decide, usual=300))
    assert "never run" in gate(bundle, "--base", "HEAD", code=2)
    command = "--", sys.executable, "agent.py", "{args}"
    report = json.loads(gate(bundle, "--base", "HEAD", "--json", *command, code=0))
    assert (report["equivalent"], report["pairs"]) == (1, {"total": 1, "worse": 0, "better": 1})
    assert (len(journal.runs()), journal.experiments()) == (1, [])


def test_code_that_no_run_executed_is_named(gate, server):
    edit("../src/desk/tools.py", "{cents}", "{cents * 2}")
    edit("agent.py", "while True", "def started():\n    pass\nstarted()\nwhile True")
    Path("unused.py").write_text("X = 1\n")
    report = json.loads(gate("--base", "HEAD", "--json", code=0))
    assert (report["identical"], server.received) == (1, [])
    assert report["unreached"] == [
        {"file": "app/unused.py", "functions": []},
        {"file": "src/desk/tools.py", "functions": ["refund"]},
    ]
    assert report["untested_tools"] == ["refund"]


def test_a_tool_with_other_data_is_judged_by_the_requests_inside_it(gate, journal, server):
    server.answer = partial(_model_or_shop, server.answer)
    tools = "../src/desk/tools.py"
    edit(tools, "def look_up", "from urllib.request import urlopen\nRATE = 2\ndef look_up")
    post = f"urlopen('{server.url}/refunds', b'%d' % (cents * min(RATE, 2))).read()"
    edit(tools, "    with open", f"    {post}\n    with open")
    git("commit", "--all", "--message", "Tell the shop")
    Path("ledger.txt").unlink()
    journal.record([sys.executable, "agent.py", "<A>"])
    server.received.clear()
    edit(tools, "RATE = 2", "RATE = 3")
    assert "1 identical" in gate("--base", "HEAD", "--limit", 1, code=0)
    edit(tools, "RATE = 3", "RATE = 1")
    [row] = json.loads(gate("--base", "HEAD", "--limit", 1, "--json", code=1))["rows"]
    assert [(each["kind"], each["path"]) for each in row["differences"]] == [("changed", "body")]
    assert server.received == []


def _model_or_shop(model, request):
    return Reply({}) if request.path == "/refunds" else model(request)


def test_a_new_policy_names_the_calls_that_would_wait(gate):
    rules = '[tools.refund]\napproval = "cents > 100"\n[tools.look_up]\napproval = "order == \'B\'"'
    Path("runback.toml").write_text(rules)
    printed = gate("--base", "HEAD", code=1)
    assert "1 call of refund would now wait for approval" in printed
    assert "look_up" not in printed


def test_a_wrong_base_or_checkout_is_never_a_pass(gate, monkeypatch, tmp_path):
    assert "names no commit" in gate("--base", "--all", code=2)
    assert "needs --base" in gate(code=2)
    assert "There is no file last" in gate("last", "--base", "HEAD", code=2)
    monkeypatch.chdir(tmp_path)
    assert "inside the git repository" in gate("--base", "HEAD", code=2)
    git("clone", "--depth=1", (tmp_path / "repo").as_uri(), "clone")
    monkeypatch.chdir("clone")
    assert "shallow" in gate("--base", "HEAD~1", code=2)
    assert "outside this repository" in gate("--base", "HEAD", code=3)


def test_a_cohort_of_a_code_change_has_the_recorded_commit_as_its_control(gate, journal, server):
    edit("../src/desk/prompts.py", "Help.", "Be generous.")
    git("commit", "--all", "--message", "Be generous")
    check = lambda run: any(step["input"].get("cents") == 400 for step in run["steps"])  # noqa: E731
    [row] = journal.cohort(at=1, code=True, check=check).rows
    assert (row.changed, row.control, bool(row.control_fork)) == ("pass", "fail", True)
    samples = journal.fork(row.run, at=1, code=True, base="HEAD~1", check=check).samples
    assert [samples["passes"][arm]["count"] for arm in ("changed", "control")] == [1, 0]


def test_a_changed_refund_is_accepted_with_one_command(gate, journal, server, tmp_path):
    bundle = tmp_path / "runs.runback"
    journal.export(["last"], bundle)
    edit("agent.py", '["arguments"])))', '["arguments"].replace("200", "400"))))')
    edit(
        "../src/desk/tools.py",
        "    with open",
        "    urlopen(open('.env').read(), b'')\n    with open",
    )
    edit("../src/desk/tools.py", "def look_up", "from urllib.request import urlopen\ndef look_up")
    command = "--base", "HEAD", "--", sys.executable, "agent.py", "{args}"
    assert "1 run replaced" in gate(bundle, "--accept", *command, code=0)
    printed = gate(bundle, *command, code=0)
    assert ("1 identical" in printed, "what follows refund" in printed) == (True, True)
    assert server.received == []


def test_an_edited_file_reaches_a_workspace_or_is_named(gate, journal, server, tmp_path):
    Path("prompt.txt").write_text("Help.")
    Path("notes.txt").write_text("One.")
    edit("agent.py", "prompts.SYSTEM", "open('prompt.txt').read()")
    git("add", ".")
    git("commit", "--message", "Read the prompt")
    Path("ledger.txt").unlink()
    journal.record([sys.executable, "agent.py", "<A>"], workspace=".")
    Path("prompt.txt").write_text("Please help.")
    Path("notes.txt").write_text("Two.")
    server.received.clear()
    junit = tmp_path / "junit.xml"
    report = json.loads(gate("--base", "HEAD", "--limit", 1, "--json", "--junit", junit, code=0))
    prompts = {request.json["messages"][0]["content"] for request in server.received}
    assert (report["equivalent"], prompts) == (1, {"Help.", "Please help."})
    assert report["reason"].endswith("but the change to app/notes.txt was not tested")
    [skipped] = ElementTree.parse(junit).findall(".//skipped")
    assert skipped.text == "app/notes.txt: no run opened it"
