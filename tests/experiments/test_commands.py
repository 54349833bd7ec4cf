"""Forks of agents that run commands in a workspace."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import runback
from runback.isolation import fence

needs_the_kernel = pytest.mark.skipif(not fence.is_available(), reason="it needs Landlock")

AGENT = """
    import subprocess, sys
    import runback

    def bash(command):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(command, shell=True, **options).communicate()[0]

    for command in runback.step(name="plan")(lambda: ["sed -i s/bug/fix/ code", "cat code"])():
        print(bash(command), end="")
"""


@pytest.fixture
def fork(cli, write):
    write("repo/code", "bug\n")
    write("repo/agent.py", AGENT)

    def fork(plan, *, is_tool=False, env=None):
        if not Path("store").exists():
            if is_tool:
                write("repo/runback.toml", '[tools.bash]\nfunction = "agent:bash"')
            cli("record", "--workspace", ".", "--", "python", "agent.py", cwd="repo")
        words = ["--at", "plan", "--result", json.dumps(plan), "--json"]
        report = json.loads(cli("fork", "last", *words, cwd="repo", env=env).stdout)
        assert Path("repo/code").read_text() == "fix\n"
        return report

    return fork


@needs_the_kernel
@pytest.mark.parametrize("is_tool", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_command_whose_files_differ_runs_in_the_scratch_copy(fork, journal, is_tool):
    report = fork(["cat code"], is_tool=is_tool)
    assert (report["status"], report["outcome"]["after"]["stdout"]) == ("ok", "bug\n")
    assert [each["files"] for each in report["ran_contained"]] == ["scratch"]
    assert report["from_original_world"] == []
    assert journal.replay(report["id"], stdout=subprocess.DEVNULL).verdict == "match"


@needs_the_kernel
@pytest.mark.slow
@pytest.mark.parametrize("is_tool", [True, False])
def test_a_command_whose_files_are_the_same_is_served(fork, is_tool):
    extra = fork(["sed -i s/bug/fix/ code", "cat code", "wc -c code"], is_tool=is_tool)
    assert extra["outcome"]["after"]["stdout"] == "fix\n4 code\n"
    assert (len(extra["ran_contained"]), extra["from_original_world"]) == (1, [])
    other_way = fork(["echo fix > code", "cat code"])
    assert (len(other_way["ran_contained"]), len(other_way["from_original_world"]) > 0) == (1, True)


@pytest.mark.slow
@needs_the_kernel
def test_a_command_reaches_nothing_real(fork, server, tmp_path):
    get = f"import urllib.request as u; u.urlopen('{server.url}')"
    with subprocess.Popen(["sleep", "60"]) as bystander:
        commands = [
            f'{sys.executable} -S -c "{get}" 2>/dev/null || echo offline',
            f"(echo x > {tmp_path}/outside) 2>/dev/null || echo fenced",
            f"kill {bystander.pid} 2>/dev/null || echo alone",
        ]
        report, is_alive = fork(commands), bystander.poll() is None
        bystander.kill()
    assert report["outcome"]["after"]["stdout"] == "offline\nfenced\nalone\n"
    assert (server.received, is_alive, Path("outside").exists()) == ([], True, False)


@pytest.mark.slow
def test_without_the_kernel_such_a_command_is_withheld(fork):
    report = fork(["cat code"], is_tool=True, env={"RUNBACK_GUARD": "python"})
    [withheld] = report["withheld"]
    assert (withheld["name"], report["outcome"]["after"]["stdout"]) == ("bash", "")
    assert withheld["cause"].endswith("the kernel cannot contain a process here")


def test_a_tool_that_read_a_file_which_differs_is_not_served(journal, write):
    write("repo/code", "bug")
    is_broken = runback.step(name="is_broken")(lambda: True)
    fix = runback.effect(name="fix", undo="workspace")(lambda: Path("code").write_text("fix"))
    read = runback.step(name="read")(lambda: Path("code").read_text())
    status = runback.step(name="status")(lambda: "green")

    @runback.agent(workspace=".")
    def agent():
        if is_broken():
            fix()
        return read(), status()

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir("repo")
        agent()
        fork = journal.fork("last", at=1, result=False)
        unapplied = journal.fork("last", at="fix", result=3)
    assert [step.output for step in journal.show(fork.id).steps] == [False, "bug", "green"]
    assert (fork.from_original_world, unapplied.from_original_world) == ((3,), (4,))


def communicate():
    with subprocess.Popen(["echo", "real"], stdout=subprocess.PIPE) as process:
        printed = process.communicate()[0]
    return printed.decode(), process.returncode, process.wait()


@pytest.mark.parametrize(
    ("result", "seen"),
    [("text", ("text", 0, 0)), ({"returncode": 3}, ("real\n", 3, 3)), (4, ("real\n", 4, 4))],
)
def test_a_result_for_communicate_reaches_the_agent(journal, result, seen):
    got = []
    runback.agent(lambda: got.append(communicate()))()
    fork = journal.fork("last", at="echo.communicate", result=result)
    assert journal.replay(fork.id).verdict == "match"
    assert got[1:] == [seen, seen]


@pytest.mark.parametrize(
    ("at", "result", "message"),
    [
        ("echo", "text", "only starts a process"),
        ("echo.communicate", {"output": "text"}, "has no field 'output'"),
        ("echo.wait#1", "text", "does not return what the process printed"),
        ("true", "text", "does not return what the process printed"),
        ("false", "text", "does not return what the process printed"),
        ("claim", "text", "returns nothing to the agent"),
    ],
)
def test_a_result_that_cannot_reach_the_agent_is_an_error(journal, at, result, message):
    @runback.agent
    def agent():
        communicate()
        subprocess.call(["true"])
        subprocess.run(["false"])
        runback.claim("It ran.")

    agent()
    with pytest.raises(runback.Error, match=message):
        journal.fork("last", at=at, result=result)
