"""Reading Python's command line."""

import pytest

from runback.launch.warm import program
from runback.runtime.base.commands import read_arguments


@pytest.mark.parametrize(
    ("line", "options", "script", "module", "arguments"),
    [
        ("agent.py -m other", "", "agent.py", None, "-m other"),
        ("-u -W ignore agent.py a", "-u -W ignore", "agent.py", None, "a"),
        ("-uBXdev -mpkg.agent a", "-u -B -X dev", None, "pkg.agent", "a"),
        ("-um agent -E", "-u", None, "agent", "-E"),
        ("-c pass a", "", None, None, "a"),
        ("-u - a", "-u", None, None, ""),
        ("--version", "", None, None, ""),
    ],
)
def test_options_are_told_from_the_programs_arguments(line, options, script, module, arguments):
    command = read_arguments(line.split())
    assert (command.script, command.module) == (script, module)
    assert " ".join(command.options) == options
    assert " ".join(command.arguments) == arguments


@pytest.mark.parametrize("line", ["-i agent.py", "-x agent.py", "-m", "-W", "-", ""])
def test_a_preloaded_process_declines_what_it_cannot_imitate(line):
    assert program.parse(line.split()) is None
