"""Agents that are started by `uv run`, a shell script or another wrapper."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import runback
from runback.launch import fencing
from runback.launch.wrapper_commands import (
    is_uv_outside_project,
    is_wrapper,
    runs_script,
    starts_python,
)
from tests.support.proxied import upstreams
from tests.support.server import completion

PYTHON = shlex.quote(sys.executable)
AGENT = """
    import os, sys, time, runback

    @runback.step
    def look_up():
        return 5

    @runback.effect(simulate=lambda cents: None)
    def pay(cents):
        with open(os.environ["LEDGER"], "a") as ledger:
            ledger.write(f"{cents} ")

    cents = look_up()
    pay(cents)
    if os.path.exists("crash"):
        os.kill(os.getpid(), 9)
    pay(cents + 1)
    ours = ("RUNBACK_JOB", "RUNBACK_PROXY", "OPENAI_BASE_URL", "UV_OFFLINE", "PYTHONPATH")
    print(cents, {name: os.environ[name] for name in ours if name in os.environ})
"""
needs_kernel = pytest.mark.skipif(not fencing.can_isolate(), reason="it needs Landlock")
needs_node = pytest.mark.skipif(not shutil.which("node"), reason="it needs Node")


@pytest.fixture(autouse=True)
def ledger(write, tmp_path, monkeypatch):
    write("agent.py", AGENT)
    monkeypatch.setenv("LEDGER", str(tmp_path / "ledger"))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    return tmp_path / "ledger"


@pytest.fixture
def script(write):
    def script(*lines, name="run.sh"):
        write(name, "\n".join(["#!/bin/sh", *lines, ""])).chmod(0o755)
        return [f"./{name}"]

    return script


@pytest.fixture
def uv(write, tmp_path, monkeypatch):
    """The real uv, in a project whose own environment lacks Runback."""
    program = pytest.importorskip("uv").find_uv_bin()
    write("pyproject.toml", '[project]\nname = "shop"\nversion = "1"\nrequires-python = ">=3.11"')
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("UV_PYTHON", sys.executable)
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")
    monkeypatch.delenv("VIRTUAL_ENV", raising=False)
    return [program, "run"]


def names(run):
    return [step.name for step in run.steps]


@pytest.mark.parametrize(
    ("line", "wraps", "has_script", "is_python"),
    [
        ("env A=1 timeout 5 python3 agent.py", True, False, True),
        ("env uv run --with rich agent.py", True, False, True),
        ("env -i python3 agent.py", True, False, False),
        ("env cat agent.py", True, False, False),
        ("env ./run.sh agent.py", True, True, False),
        ("./run.sh", True, True, False),
        ("sh -c true", True, True, False),
        ("PYTHON -m poetry run python agent.py", True, False, True),
        ("PYTHON agent.py sh", False, False, False),
        ("cat agent.py", False, False, False),
    ],
)
def test_a_command_is_read_before_it_starts(script, line, wraps, has_script, is_python):
    script("true")
    words = shlex.split(line.replace("PYTHON", PYTHON))
    found = is_wrapper(words, "."), runs_script(words, "."), starts_python(words, ".")
    assert found == (wraps, has_script, is_python)


@pytest.mark.slow
def test_uv_run_is_recorded_resumed_replayed_and_forked(journal, uv, ledger):
    Path("crash").touch()
    run = journal.record([*uv, "python", "agent.py"])
    assert (run.name, names(run)) == ("agent.py", ["look_up", "pay"])
    Path("crash").unlink()
    assert journal.resume(run).status == "ok"
    replay = journal.replay(run)
    assert (replay.verdict, replay.matched, replay.uncaptured) == ("match", 3, ())
    assert replay.outcome["stdout"] == "5 {}\n"
    assert journal.fork(run, at="look_up", result=7).outcome.after["stdout"] == "7 {}\n"
    assert ledger.read_text() == "5 6 "


@pytest.mark.slow
def test_uv_runs_the_current_code_in_the_copy_of_a_workspace(journal, uv, write):
    run = journal.record([*uv, "agent.py"], workspace=".")
    assert journal.replay(run).verdict == "match"
    write("agent.py", AGENT.replace("cents + 1", "cents + 2"))
    assert journal.replay(run).verdict == "drift"


def test_env_may_set_the_python_path(journal):
    run = journal.record(["timeout", "60", "env", "PYTHONPATH=src", sys.executable, "agent.py"])
    assert (len(run.steps), run.outcome["stdout"]) == (3, "5 {'PYTHONPATH': 'src'}\n")


def test_a_wrapper_written_in_python_is_not_the_agent(journal, write):
    write("site-packages/probe.py", "")
    source = f"""\
        #!{sys.executable}
        import subprocess, sys
        subprocess.run([sys.executable, "site-packages/probe.py"])
        subprocess.run(sys.argv[2:])
    """
    write("poetry", source).chmod(0o755)
    write("shop", f"#!{sys.executable}\nimport runpy\nrunpy.run_path('agent.py')").chmod(0o755)
    run = journal.record(["./poetry", "run", "./shop"])
    assert (names(run), run.gaps) == (["look_up", "pay", "pay"], ())


@pytest.mark.slow
@needs_kernel
def test_a_scripts_own_commands_are_contained_and_reported(journal, script, write, ledger):
    write("app/agent.py", AGENT)
    helper = f"{PYTHON} -c 'print(1)' > /dev/null"
    run = journal.record(script("echo ran >> trace", helper, "cd app", f"exec {PYTHON} agent.py"))
    assert (len(run.steps), run.outcome["stdout"]) == (3, "5 {}\n")
    replay = journal.replay(run)
    assert (replay.verdict, replay.file_guard) == ("match", "kernel")
    assert [gap.kind for gap in replay.uncaptured] == ["script"]
    with pytest.raises(runback.Error, match="yes=True"):
        journal.fork(run, at="look_up", result=7)
    assert journal.fork(run, at="look_up", result=7, yes=True).outcome.after["stdout"] == "7 {}\n"
    assert (Path("trace").read_text(), ledger.read_text()) == ("ran\n", "5 6 ")


@pytest.mark.slow
@needs_kernel
def test_what_the_kernel_refuses_a_script_is_not_drift(journal, script):
    run = journal.record(script(f"{PYTHON} agent.py", "echo done >> trace"))
    replay = journal.replay(run)
    assert (replay.verdict, replay.gaps[0].kind) == ("unverifiable", "kernel")
    script(f"{PYTHON} agent.py > out")
    with pytest.raises(runback.Error, match="Permission denied"):
        journal.replay(run)


@pytest.mark.slow
@needs_kernel
def test_a_replay_keeps_a_script_off_the_network(journal, script, server):
    notify = f"import urllib.request as web; web.urlopen('{server.url}', b'done')"
    run = journal.record(script(f"{PYTHON} agent.py", f'{PYTHON} -c "{notify}"'))
    assert (journal.replay(run).verdict, len(server.received)) == ("unverifiable", 1)


def test_a_script_is_not_repeated_without_consent(journal, script, ledger):
    Path("crash").touch()
    command = script("echo ran >> trace", f"{PYTHON} agent.py")
    run = journal.record(command, id="order")
    Path("crash").unlink()
    with pytest.raises(runback.Error, match="yes=True"):
        journal.resume(run)
    assert Path("trace").read_text() == "ran\n"
    assert journal.record(command, id="order").status == "ok"
    assert ledger.read_text() == "5 6 "


@pytest.mark.slow
def test_each_of_several_pythons_is_a_run(journal, script, write, ledger, capfd):
    write("prepare.py", "print('ready')")
    first = journal.record(script(f"{PYTHON} prepare.py", f"{PYTHON} agent.py"), tags={"a": "b"})
    assert "a run of its own: agent.py" in capfd.readouterr().err
    second = journal.show("last")
    assert (second.name, len(second.steps), second.tags) == ("agent.py", 3, {"a": "b"})
    replay = journal.replay(first, yes=True)
    assert replay.verdict == "unverifiable"
    assert "second Python program, agent.py" in replay.gaps[0].reason
    assert ledger.read_text() == "5 6 "


@needs_node
@pytest.mark.slow
def test_a_node_agent_in_a_script_goes_through_the_proxy(
    journal, script, write, server, monkeypatch
):
    for name, url in upstreams(server).items():
        monkeypatch.setenv(name, url)
    server.answer = lambda request: completion("Hello.")
    write("tool.py", "print('a tool')")
    source = f"""
        import {{ execFileSync }} from "node:child_process";
        execFileSync({sys.executable!r}, ["tool.py"]);
        const body = JSON.stringify({{ model: "m", messages: [{{ role: "user", content: "" }}] }});
        await fetch(process.env.OPENAI_BASE_URL + "/chat/completions", {{ method: "POST", body }});
    """
    write("agent.mjs", source)
    run = journal.record(script("node agent.mjs"))
    assert ([step.kind for step in run.steps], run.status) == (["model"], "ok")
    assert journal.replay(run, yes=True).verdict == "match"
    first = journal.record(script(f"{PYTHON} tool.py", "node agent.mjs"))
    proxied = journal.show("last")
    assert (first.steps, [step.kind for step in proxied.steps]) == ((), ["model"])
    assert (first.status, proxied.status, len(server.received)) == ("ok", "ok", 2)


def test_the_policy_reaches_a_scripts_other_pythons(journal, script, write, ledger):
    write("runback.toml", "[tools.pay]\napproval = true")
    run = journal.record(script(f"{PYTHON} -c 'import agent'"))
    assert (run.status, ledger.exists()) == ("failed", False)


def test_a_script_that_replaces_the_python_path_is_told_so(journal, script, capfd):
    run = journal.record(script(f"PYTHONPATH=src {PYTHON} -m this"))
    assert [gap.kind for gap in run.gaps] == ["tools"]
    assert "PYTHONPATH=src:$PYTHONPATH" in capfd.readouterr().err


def test_a_python_that_cannot_load_runback_goes_through_the_proxy(journal, write, capfd):
    write("broken/msgspec.py", "raise ImportError('built for another Python')")
    run = journal.record(["env", "PYTHONPATH=broken", sys.executable, "-m", "this"])
    assert (run.status, [gap.kind for gap in run.gaps]) == ("ok", ["tools"])
    printed = capfd.readouterr()
    assert printed.out.count("The Zen of Python") == 1
    assert "built for another Python" in printed.err


def test_the_workers_of_a_server_below_a_script_are_recorded(journal, script, write):
    write("web.py", "def handle(number):\n    return number")
    worker = "[sys.executable, '-c', 'import web; web.handle(1)']"
    write("serve.py", f"import subprocess, sys\nsubprocess.run({worker})")
    batch = journal.record_each("web:handle", script(f"{PYTHON} serve.py"))
    assert [run.outcome["value"] for run in batch.runs] == [1]


def test_a_run_from_the_proxy_is_replayed_through_the_proxy(journal, script):
    run = journal.record(script(f"{PYTHON} -m this"), proxy=True)
    replay = journal.replay(run, yes=True)
    assert (replay.verdict, replay.guard) == ("match", "none")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_agent_below_a_shell_ends_with_the_launcher(script, write, number):
    write("agent.py", "import sys, time\nprint('up', file=sys.stderr, flush=True)\ntime.sleep(50)")
    command = [sys.executable, "-m", "runback", "record", "--", *script(f"{PYTHON} agent.py")]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as launcher:
        assert launcher.stderr.readline() == b"up\n"
        began = time.monotonic()
        os.kill(launcher.pid, number)
        launcher.stderr.read()
    assert time.monotonic() - began < 30


@pytest.mark.parametrize(
    ("line", "variables", "is_outside"),
    [
        ("uv run python agent.py", {}, True),
        ("uv run --project=shop agent.py", {}, False),
        ("uv run shop/agent.py", {}, False),
        ("uv run agent.py", {"UV_PROJECT": "shop"}, False),
        ("uv run ./run.sh", {}, False),
        ("./run.sh", {}, False),
    ],
)
def test_uv_is_outside_a_project_only_if_nothing_names_one(script, line, variables, is_outside):
    script("cd shop && uv run agent.py")
    Path("shop").mkdir()
    Path("shop/pyproject.toml").touch()
    assert is_uv_outside_project(line.split(), ".", variables) == is_outside
    assert not is_uv_outside_project(line.split(), "shop", variables)


@pytest.mark.slow
def test_uv_gives_no_warning_outside_a_project(journal, uv, ledger, capfd):
    Path("pyproject.toml").unlink()
    run = journal.record([*uv, "python", "agent.py"])
    assert journal.replay(run).verdict == "match"
    assert "--no-sync" not in capfd.readouterr().err
