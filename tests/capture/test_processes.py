import asyncio
import os
import select
import signal
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE, check_output

import pytest

import runback

MARK = "echo x >> marks; "


def marks():
    return len(Path("marks").read_text().split())


def run():
    done = subprocess.run(MARK + "cat; exit 3", shell=True, input=b"\xffin", capture_output=True)
    return done.returncode, done.stdout, done.stderr


def checked():
    with pytest.raises(subprocess.CalledProcessError) as caught:
        check_output(["sh", "-c", MARK + "echo out; exit 2"], text=True)
    return caught.value.returncode, caught.value.output


def timed_out():
    with pytest.raises(subprocess.TimeoutExpired) as caught:
        subprocess.run(["sh", "-c", MARK + "exec sleep 60"], timeout=0.3)
    return str(caught.value.cmd)


def statuses():
    return os.system(MARK + "exit 1"), subprocess.call(["true"]), subprocess.getoutput("echo hi")


def communicated():
    process = subprocess.Popen(MARK + "tr a b", shell=True, stdin=PIPE, stdout=PIPE)
    return process.communicate(b"aa"), process.returncode


def conversed():
    command = ["sh", "-c", MARK + "cat"]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True) as process:
        process.stdin.write("one\ntwo\n")
        process.stdin.close()
        lines = list(process.stdout)
    return lines, process.returncode


def piped():
    first = subprocess.Popen(MARK + "echo a", shell=True, stdout=PIPE)
    return (
        check_output(["tr", "a", "b"], stdin=first.stdout),
        first.wait(),
        os.popen("echo c").read(),
    )


def awaited():
    async def talk():
        process = await asyncio.create_subprocess_shell(MARK + "cat", stdin=PIPE, stdout=PIPE)
        process.stdin.write(b"one\ntwo\n")
        await process.stdin.drain()
        first = await process.stdout.readline()
        process.stdin.close()
        rest = [line async for line in process.stdout]
        other = await asyncio.create_subprocess_exec("echo", "hi", stdout=PIPE)
        return first, rest, await process.wait(), await other.communicate(), other.returncode

    return asyncio.run(talk())


def signalled():
    command = map(str, ["sh", "-c", MARK + "echo up; exec sleep 60"])
    process = subprocess.Popen(command, stdout=PIPE, start_new_session=True)
    line = bytearray(3)
    process.stdout.readinto(line)
    os.kill(process.pid, 0)
    os.killpg(os.getpgid(process.pid), signal.SIGTERM)
    return line, process.wait(), check_output(iter(["echo", "a"]))


@pytest.mark.parametrize(
    "agent",
    [run, checked, timed_out, statuses, communicated, conversed, piped, awaited, signalled],
)
def test_a_subprocess_is_the_same_when_recorded_and_does_not_run_in_a_replay(journal, agent):
    assert agent() == runback.agent(agent)()
    run = journal.show("last")
    assert ({step.kind for step in run.steps}, run.steps[0].effect) == ({"process"}, True)
    assert [gap for gap in run.gaps if gap.kind != "native"] == []
    replay = journal.replay("last")
    assert (replay.verdict, replay.first_mismatch, replay.gaps, marks()) == ("match", None, (), 2)


def test_a_fork_overrides_or_withholds_a_process_unless_it_is_known_to_read(journal, write):
    word = runback.step(name="word")(lambda: "a")
    runback.agent(lambda: check_output(["echo", word()]))()
    assert journal.show("last", "echo").output["stdout"] == "a\n"
    assert journal.show(journal.fork("last", at="echo", result="z").id).outcome["value"] == b"z"
    assert journal.fork("last", at=1, result="b").withheld[0]["input"] == {"command": ["echo", "b"]}
    write("runback.toml", "[tools.echo]\neffect = false")
    # It is no longer an effect, but in this process the kernel cannot contain it.
    read = journal.fork("last", at=1, result="b")
    assert (read.withheld, [gap.kind for gap in read.gaps]) == ((), ["uncontained"])
    allowed = journal.fork("last", at=1, result="b", allow_effects=True)
    assert journal.show(allowed.id).outcome["value"] == b"b\n"


def test_a_process_inside_a_tool_belongs_to_it(journal):
    look = runback.step(name="look")(lambda: check_output([sys.executable, "-c", "print(1)"]))
    runback.agent(lambda: look())()
    assert [(step.parent, step.effect) for step in journal.show("last").steps] == [
        *((None, False), (1, False)),
    ]


def test_how_a_command_is_run_is_matched_too(journal):
    options = {"shell": True}
    runback.agent(lambda: check_output("true", **options))()
    options.clear()
    assert journal.replay("last").first_mismatch.path == "shell"


def test_the_descriptor_of_a_pipe_is_a_gap(journal):
    @runback.agent
    def agent():
        with subprocess.Popen(["echo"], stdout=PIPE) as process:
            select.select([process.stdout], [], [])

    agent()
    assert "process" in [gap.kind for gap in journal.show("last").gaps]
    assert journal.replay("last").verdict == "unverifiable"


@pytest.mark.parametrize("option", ["-E", "-sI"])
def test_a_script_whose_first_line_shuts_runback_out_is_not_started(cli, write, option):
    write("script", f"#!{sys.executable} {option}\nopen('ran', 'w')").chmod(0o755)
    assert "shuts Runback out" in cli("record", "./script", code=2).stderr
    assert not Path("ran").exists()
