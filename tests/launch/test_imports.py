"""The code that starts and captures runs is loaded only when a run starts."""

import subprocess
import sys

import pytest

import runback


def modules_after(code):
    script = f"import sys\n{code}\nprint(*sys.modules, file=sys.stderr)"
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    return set(done.stderr.split())


def test_the_decorators_load_neither_capture_nor_the_launcher():
    modules = modules_after("from runback import agent, effect, step; agent(lambda: None)")
    assert "runback.sdk.agents" in modules
    assert not modules & {"runback.capture", "runback.launch"}


@pytest.mark.parametrize("words", [["runs"], ["show", "last"], ["--help"]])
def test_a_command_that_only_reads_does_not_load_capture(words):
    runback.agent(lambda: None)()
    code = f"""
import runpy
sys.argv[1:] = {words}
try:
    runpy.run_module("runback", run_name="__main__")
except SystemExit as exit:
    assert not exit.code
"""
    modules = modules_after(code)
    assert "runback.cli" in modules
    assert "runback.capture" not in modules
