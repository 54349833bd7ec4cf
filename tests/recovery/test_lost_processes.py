"""An agent is killed while a command that it started is running. What it is then advised works."""

import signal
from pathlib import Path

import pytest

AGENT = """
    import asyncio, subprocess, sys
    from subprocess import PIPE

    # The first time, it kills the agent as soon as that is waiting for it.
    COMMAND = "echo x >> runs; [ -e killed ] || { touch killed; sleep 0.5; kill -9 $PPID; }; cat"

    def communicate():
        process = subprocess.Popen(COMMAND, shell=True, stdin=PIPE, stdout=PIPE)
        return process.communicate(b"real")[0].decode(), process.wait()

    def lines():
        with subprocess.Popen(COMMAND, shell=True, stdin=PIPE, stdout=PIPE, text=True) as process:
            process.stdin.write("real")
            process.stdin.close()
            return "".join(process.stdout), process.wait()

    def wait():
        process = subprocess.Popen(f"echo real | ({COMMAND})", shell=True, stdout=PIPE, text=True)
        code = process.wait()
        return process.stdout.read().strip(), code

    async def awaited():
        process = await asyncio.create_subprocess_shell(COMMAND, stdin=PIPE, stdout=PIPE)
        return (await process.communicate(b"real"))[0].decode(), await process.wait()

    async def awaited_read():
        process = await asyncio.create_subprocess_shell(COMMAND, stdin=PIPE, stdout=PIPE)
        process.stdin.write(b"real")
        process.stdin.close()
        return (await process.stdout.read()).decode(), await process.wait()

    result = globals()[sys.argv[1]]()
    print(*(asyncio.run(result) if asyncio.iscoroutine(result) else result))
"""
OTHER_WAYS = ("lines", "wait", "awaited", "awaited_read")


@pytest.mark.parametrize(
    ("ruling", "printed", "runs"),
    [(["--done", '"given"'], "given 0\n", 1), (["--not-done"], "real 0\n", 2)],
)
@pytest.mark.parametrize(
    "way", ["communicate", *(pytest.param(way, marks=pytest.mark.slow) for way in OTHER_WAYS)]
)
def test_settling_it_lets_the_run_finish(cli, journal, write, way, ruling, printed, runs):
    write("agent.py", AGENT)
    cli("record", "--id", "run", "--", "python", "agent.py", way, code=128 + signal.SIGKILL)
    advice = cli("resume", "run", code=75).stderr
    [wait] = journal.show("run").outcome["waits"]
    assert f"runback settle run {wait['step']} {ruling[0]}" in advice
    assert len(Path("runs").read_text().split()) == 1
    cli("settle", "run", wait["step"], *ruling)
    assert cli("resume", "run").stdout == printed
    assert cli("replay", "run").stdout == printed
    assert len(Path("runs").read_text().split()) == runs
