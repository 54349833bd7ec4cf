"""`record`, `replay` and `fork` of a command that is not Python."""

import json
import os
import pty
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import runback
from tests.support.proxied import foreign, upstreams
from tests.support.scripted import calls_then_reports
from tests.support.server import CUT, Reply, completion
from tests.support.stores import everything

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "node" / "agent.mjs"
MODULES = os.environ.get("RUNBACK_TEST_NODE_MODULES")
SECRET = "made-up-credential-123456"

ASK = """
    import http.client, json, os, sys, urllib.parse

    def ask(text, timeout=30):
        base = urllib.parse.urlsplit(os.environ["OPENAI_BASE_URL"])
        link = http.client.HTTPConnection(base.netloc, timeout=timeout)
        body = {"model": "m", "messages": [{"role": "user", "content": text}]}
        headers = {"connection": "close"}
        link.request("POST", f"{base.path}/chat/completions", json.dumps(body), headers)
        try:
            return link.getresponse()
        except TimeoutError:
            link.close()
            raise
"""


@pytest.fixture(autouse=True)
def _stand_ins(server, monkeypatch):
    for name, url in upstreams(server).items():
        monkeypatch.setenv(name, url)


@pytest.fixture
def agent(write):
    return lambda source: foreign(write("agent.py", ASK + source))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("node"), reason="Node.js is not installed")
@pytest.mark.skipif(not MODULES, reason="RUNBACK_TEST_NODE_MODULES names no folder with openai")
def test_a_node_agent_records_replays_and_forks(cli, server, journal, monkeypatch):
    Path("node_modules").symlink_to(MODULES)
    shutil.copy(EXAMPLE, ".")
    server.answer = calls_then_reports("get_weather", {"city": "Oslo"})
    key = {"OPENAI_API_KEY": SECRET}
    said = "The tool said: 4 degrees and rain in Oslo\n"

    recorded = cli("record", "--", "node", "agent.mjs", env=key)
    run = journal.show("last")
    assert (recorded.stdout, run.outcome) == (said, {"exit_code": 0, "stdout": said})
    assert [step.kind for step in run.steps] == ["model", "tool", "model"]
    assert (run.steps[1].name, run.steps[1].output) == ("get_weather", "4 degrees and rain in Oslo")
    assert [request.json.get("stream") for request in server.received] == [None, True]
    assert server.received[0].headers["authorization"] == f"Bearer {SECRET}"
    assert SECRET.encode() not in everything(journal)

    connections = len(server.connections)
    replay = json.loads(cli("replay", "last", "--yes", "--strict", "--json").stdout)
    assert (replay["verdict"], replay["matched"], replay["guard"]) == ("match", 3, "none")
    drifted = cli("replay", "last", "--yes", env={"MODEL": "other"}, code=1)
    assert "400 Runback: The run has stopped: step 1" in drifted.stderr
    assert len(server.connections) == connections

    bergen = {"tool_calls": [{"name": "get_weather", "arguments": {"city": "Bergen"}}]}
    monkeypatch.setenv("OPENAI_API_KEY", SECRET)
    fork = journal.fork("last", at=1, result=bergen, yes=True)
    assert fork.outcome.after["stdout"] == said.replace("Oslo", "Bergen")
    cli("fork", "last", "--at", "model#2", "--model", "larger", "--yes")
    assert [request.json["model"] for request in server.received[2:]] == ["gpt-5-mini", "larger"]


def test_a_shell_script_is_recorded_with_its_output_and_a_gap(write, journal, capfd):
    write("agent.sh", "#!/bin/sh\necho hello\nexit 3\n").chmod(0o755)
    run = journal.record(["./agent.sh"])
    assert (run.status, run.outcome) == ("failed", {"exit_code": 3, "stdout": "hello\n"})
    assert (capfd.readouterr().out, [gap.kind for gap in run.gaps]) == ("hello\n", ["tools"])
    replay = journal.replay(run, yes=True, stdout=subprocess.DEVNULL)
    assert (replay.verdict, capfd.readouterr().out) == ("match", "")
    assert journal.replay(run, yes=True, command=["true"]).first_mismatch.path == "exit_code"


def test_running_it_again_needs_consent(cli, server, journal, agent):
    server.answer = lambda request: completion("hi")
    journal.record(agent("\n    ask('a').read(); open('ran', 'a').write('x')"))
    for words in (["replay", "last"], ["fork", "last", "--at", "1", "--result", '"no"']):
        refused = cli(*words, code=2, stdin=subprocess.DEVNULL).stderr
        assert "own tools were not recorded" in refused
        assert "--yes" in refused
    with pytest.raises(runback.Error, match="yes=True"):
        journal.replay("last")
    assert (Path("ran").read_text(), len(journal.runs())) == ("x", 1)


@pytest.mark.parametrize(("typed", "code", "ran"), [(b"y\n", 0, b"ran\n"), (b"\n", 2, b"")])
def test_a_terminal_is_asked_for_consent(journal, typed, code, ran):
    journal.record(["sh", "-c", "echo ran"])
    ours, theirs = pty.openpty()
    os.write(ours, typed)
    command = [sys.executable, "-m", "runback", "replay", "last"]
    done = subprocess.run(command, stdin=theirs, stdout=subprocess.PIPE, stderr=theirs, timeout=60)
    os.close(ours)
    os.close(theirs)
    assert (done.returncode, done.stdout) == (code, ran)


def test_a_python_run_takes_no_other_command(journal):
    journal.record([sys.executable, "-c", "pass"])
    with pytest.raises(runback.Error, match="'true' is not Python"):
        journal.replay("last", command=["true"], yes=True)
    with pytest.raises(runback.Error, match="sh ended without starting a Python agent"):
        journal.replay("last", command=["sh", "-c", "true"], yes=True)


@pytest.mark.parametrize("ending", ["abandoned", "cut", "timed out"])
def test_a_stream_replays_with_its_ending(server, journal, agent, ending):
    done = threading.Event()

    def chunks():
        yield b"one\n"
        if ending == "cut":
            yield CUT
        done.wait(30)

    server.answer = lambda request: Reply(chunks())
    command = agent(f"""
    response = ask("a")
    print(response.read1())
    response.fp.raw._sock.settimeout(0.3)
    try:
        {"response.close()" if ending == "abandoned" else "response.read1()"}
    except Exception as error:
        print(type(error).__name__)
    """)
    run = journal.record(command)
    done.set()
    error = {"abandoned": "", "cut": "IncompleteRead\n", "timed out": "TimeoutError\n"}[ending]
    assert (run.outcome["stdout"], run.steps[0].output["body"]) == (f"b'one\\n'\n{error}", "one\n")
    replay = journal.replay(run, yes=True, strict=True)
    assert (replay.verdict, replay.gaps, len(server.received)) == ("match", (), 1)


@pytest.mark.parametrize("is_answered", [True, False], ids=["answered late", "never answered"])
def test_a_call_that_the_agent_gave_up_on_times_out_again(server, journal, agent, is_answered):
    go_on = threading.Event()

    def answer(request):
        if request is server.received[0]:
            go_on.wait(30)
        elif is_answered:
            go_on.set()
        return b"late"

    server.answer = answer
    command = agent("""
    try:
        ask("a", timeout=0.5)
    except TimeoutError:
        print("again:", ask("a").read())
    """)
    assert journal.record(command).outcome["stdout"] == "again: b'late'\n"
    go_on.set()
    replay = journal.replay("last", yes=True, strict=True)
    assert (replay.verdict, replay.matched) == ("match", 2)


def test_parallel_calls_finish_in_their_recorded_order(server, journal, agent):
    second_is_done = threading.Event()

    def answer(request):
        text = request.json["messages"][0]["content"]
        {"slow": lambda: second_is_done.wait(30), "after": second_is_done.set}.get(text, int)()
        return text.encode()

    server.answer = answer
    command = agent("""
    import threading
    slow = threading.Thread(target=lambda: print(ask("slow").read().decode()))
    slow.start()
    print(ask("quick").read().decode())
    ask("after").read()
    slow.join()
    """)
    assert journal.record(command).outcome["stdout"] == "quick\nslow\n"
    replay = journal.replay("last", yes=True, strict=True)
    assert (replay.verdict, replay.matched) == ("match", 3)


def test_a_provider_that_is_down_is_a_502_both_times(server, journal, agent):
    server.stop()
    run = journal.record(agent("\n    print(ask('a').status)"))
    assert (run.outcome["stdout"], run.steps[0].status) == ("502\n", "error")
    assert journal.replay(run, yes=True, strict=True).verdict == "match"


def test_an_agent_that_ignores_a_stop_is_ended(journal, agent, monkeypatch):
    monkeypatch.setattr("runback.proxy.command._SECONDS_TO_EXIT", 0.1)
    journal.record(["true"])
    agent("\n    while True: ask('a').read()")
    replay = journal.replay("last", yes=True, command=[sys.executable, "agent.py"])
    assert (replay.verdict, replay.first_mismatch.reason) == ("drift", "extra")


def test_a_policy_file_is_kept_by_its_absolute_path(write, journal, agent, tmp_path):
    write("quiet.toml", '[http."127.0.0.1/*"]\nignore = true\n')
    run = journal.record(agent("\n    print(ask('a').read())"), policy="quiet.toml")
    assert (run.outcome["stdout"], len(run.steps)) == ("""b'{"ok": true}'\n""", 0)
    assert [gap.kind for gap in run.gaps] == ["tools"]
    assert run._recording.launch.policy == str(tmp_path / "quiet.toml")
    assert journal.replay(run, yes=True).outcome["stdout"] == "b'{}'\n"


def test_its_files_are_rolled_back_and_it_is_resumed(cli, server, journal, agent, write):
    server.answer = lambda request: completion("hi")
    notes = write("ws/notes", "")
    turns = "\n    for n in 'ab': ask(n).read(); open(f'ws/{n}', 'w').write(n)"
    journal.record(agent(turns), workspace="ws")
    assert journal.replay("last", yes=True).verdict == "match"
    assert journal.rollback("last", to=2).status == "done"
    assert sorted(os.listdir(notes.parent)) == ["a", "notes"]
    assert "--yes" in cli("resume", "last", code=2, stdin=subprocess.DEVNULL).stderr
    assert (journal.resume("last", yes=True).status, len(server.received)) == ("ok", 3)
