"""A command or a decorator loads only the code that it uses."""

import subprocess
import sys

import pytest

import runback

LIBRARIES = ("rich.console", "flask", "httpx", "pydantic", "celpy", "psycopg", "asyncio")


def modules_after(code):
    script = f"import sys\n{code}\nprint(*sys.modules, file=sys.stderr)"
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    return set(done.stderr.split())


def command(*words):
    return f"""
import runpy
sys.argv[1:] = {words}
try:
    runpy.run_module("runback", run_name="__main__")
except SystemExit as exit:
    assert not exit.code
"""


def among(modules, *names):
    return modules & {*LIBRARIES, *(f"runback.{name}" for name in names)}


def test_decorated_tools_that_run_outside_any_run_load_nothing_that_records():
    modules = modules_after(
        "from runback import agent, effect, step\n"
        "agent(lambda: None)\n"
        "assert step(lambda: 1)() == effect(lambda: 1)() == 1"
    )
    assert "runback.sdk.agents" in modules
    unwanted = "capture", "launch", "store", "providers", "core.codec", "core.redaction"
    assert not among(modules, *unwanted, "runtime.state")
    assert "msgspec" not in modules


def test_listing_runs_loads_nothing_that_reads_their_values():
    runback.agent(lambda: None)()
    runback.Journal().listing()
    modules = modules_after(command("runs"))
    assert "runback.cli.runs" in modules
    unwanted = "capture", "launch", "providers", "core.codec", "core.redaction", "reports"
    assert not among(modules, *unwanted, "experiments.checks", "runtime.state")


@pytest.mark.parametrize("words", [["show", "last"], ["diff", "last", "last"]])
def test_a_command_that_only_reads_loads_nothing_that_runs_an_agent(words):
    runback.agent(lambda: None)()
    modules = modules_after(command(*words))
    assert f"runback.cli.{words[0]}" in modules
    assert not among(modules, "capture", "launch", "experiments.checks", "runtime.state")


def test_the_list_of_commands_does_not_load_capture():
    modules = modules_after(command("--help"))
    assert "runback.cli.fork" in modules
    assert not among(modules, "capture")
