"""mini-swe-agent's own command fixes a bug in a git repository, with no Runback settings."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.support.scripted import model_that
from tests.support.unmodified import (
    NEEDS_FRAMEWORKS,
    SCRIPTS,
    kill_at_model_call,
    kill_when,
    rows,
    tool_call,
    tool_results,
    tool_steps,
)

pytestmark = NEEDS_FRAMEWORKS

MINI = SCRIPTS / "mini", "-m", "openai/gpt-4o-mini", "-y", "--exit-immediately", "-t", "Fix add."

READ = "cat calc.py"
FIX = "sed -i 's/a - b/a + b/' calc.py"
TEST = "python -B check.py"
LOG = "python -B log_fix.py"
SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
COMMANDS = [READ, FIX, TEST, LOG, SUBMIT]

BROKEN = "def add(a, b): return a - b\n"
FIXED = "def add(a, b): return a + b\n"
FILES = {
    "calc.py": BROKEN,
    "check.py": """
        import calc, pause

        pause.if_asked("check")
        if calc.add(2, 2) != 4:
            raise SystemExit("1 failed")
        print("1 passed")
    """,
    "log_fix.py": """
        import sqlite3, pause

        with sqlite3.connect("ledger.db") as ledger:
            ledger.execute("CREATE TABLE IF NOT EXISTS fixes (name TEXT)")
            ledger.execute("INSERT INTO fixes VALUES ('add')")
        with open("CHANGES.txt", "a") as changes:
            print("Fixed add.", file=changes)
        pause.if_asked("log_fix")
        print("Logged.")
    """,
    "pause.py": """
        import time
        from pathlib import Path

        def if_asked(name):
            request = Path.home() / f"pause-{name}"
            if request.exists():
                request.write_text("paused")
                while request.exists():
                    time.sleep(0.02)
                raise SystemExit(1)
    """,
}


def decide(prompt):
    """The stand-in fixes the bug if it sees one, tests, and logs the fix if the test passes."""
    results = tool_results(prompt)
    if not results:
        command = READ
    elif "a - b" in results[-1]:
        command = FIX
    elif "1 passed" in results[-1]:
        command = LOG
    elif "1 failed" in results[-1] or "Logged." in results[-1]:
        command = SUBMIT
    else:
        command = TEST
    return tool_call("bash", command=command)


@pytest.fixture(autouse=True)
def _repository(server, write, tmp_path, monkeypatch):
    server.answer = model_that(decide)
    for name, source in FILES.items():
        write(f"repository/{name}", source)
    monkeypatch.chdir(tmp_path / "repository")
    monkeypatch.setenv("PATH", str(SCRIPTS), prepend=os.pathsep)
    git = "git", "-c", "user.name=Ada", "-c", "user.email=ada@example.com"
    for words in (["init"], ["add", "."], ["commit", "-m", "Add the calculator"]):
        subprocess.run([*git, *words], check=True, capture_output=True)


def assert_one_step_a_command(run, commands):
    calls = [(step["name"], step["input"]) for step in tool_steps(run)]
    assert calls == [("bash", {"command": command}) for command in commands]


def assert_fixed_and_logged_once():
    assert Path("calc.py").read_text() == FIXED
    assert rows("ledger.db", "fixes") == [("add",)]
    assert Path("CHANGES.txt").read_text() == "Fixed add.\n"


def last_told(server):
    """What the model was told of each command, in the last request that it received."""
    messages = server.received[-1].json["messages"]
    return [json.loads(message["content"]) for message in messages if message["role"] == "tool"]


def fork_without_the_fix(report):
    """Shows the model a file with no bug in it, so that it goes straight on to the test."""
    return report("fork", "last", "--at", "bash", "--result", json.dumps(FIXED))


def test_it_records_replays_and_forks_and_writes_once(report, server):
    report("record", "--", *MINI)
    run = report("show", "last")
    assert_fixed_and_logged_once()
    assert_one_step_a_command(run, COMMANDS)
    assert not any(step["inferred"] for step in tool_steps(run))

    connections = len(server.connections)
    replay = report("replay", "last")
    assert (replay["verdict"], replay["matched"]) == ("match", len(run["steps"]))
    assert len(server.connections) == connections
    assert_fixed_and_logged_once()

    fork = fork_without_the_fix(report)
    assert last_told(server)[0]["output"] == FIXED
    assert fork["next_decision"]["changed"]
    assert_fixed_and_logged_once()

    # With no workspace the test cannot run. It is withheld, or served and said to be so.
    test = tool_steps(report("show", fork["id"]))[1]
    assert test["input"] == {"command": TEST}
    if test["status"] != "withheld":
        assert test["number"] in fork["from_original_world"]


def test_in_a_workspace_the_test_of_a_fork_without_the_fix_runs_and_fails(report, server):
    report("record", "--workspace", ".", "--", *MINI)
    fork = fork_without_the_fix(report)
    assert last_told(server)[1:] == [{"returncode": 1, "output": "1 failed\n"}]
    assert (fork["status"], fork["from_original_world"]) == ("ok", [])
    assert_one_step_a_command(report("show", fork["id"]), [READ, TEST, SUBMIT])
    assert_fixed_and_logged_once()


def test_killed_between_commands_it_resumes_and_writes_once(report, server):
    kill_at_model_call(server, lambda request: b"Logged." in request.body, "record", "--", *MINI)
    assert_fixed_and_logged_once()

    asked = len(server.received)
    assert report("resume", "last")["status"] == "ok"
    assert len(server.received) == asked + 1
    assert_fixed_and_logged_once()
    assert_one_step_a_command(report("show", "last"), COMMANDS)


def kill_in_script(name, *words):
    """The script outlives the kill, in a session of its own, and ends once the file is gone."""
    request = Path.home() / f"pause-{name}"
    request.touch()
    try:
        kill_when(lambda: request.read_text() == "paused", *words)
    finally:
        request.unlink()


def advised_settle(report):
    """The start of the `settle` command that a resume advises: the word, the run and the step."""
    waiting = report("resume", "last", code=75)
    [words] = set(re.findall(r"runback (settle \S+ \S+)", "\n".join(waiting["next"])))
    return words.split()


def test_killed_in_a_command_it_finishes_by_the_advised_settle_and_resume(cli, report, server):
    kill_in_script("check", "record", "--", *MINI)
    cli(*advised_settle(report), "--not-done")

    kill_in_script("log_fix", "resume", "last")
    assert_fixed_and_logged_once()
    cli(*advised_settle(report), "--done", '"Logged. Ada saw the row."')

    assert report("resume", "last")["status"] == "ok"
    outputs = [result["output"] for result in last_told(server)]
    assert outputs == [BROKEN, "", "1 passed\n", "Logged. Ada saw the row."]
    assert_fixed_and_logged_once()
