"""A Python caller cannot pass a command-line flag, so no library message may ask for one."""

import ast
import re
from pathlib import Path

import pytest

import runback
from docs import reference

PACKAGE = Path(runback.__file__).parent
# These speak to a user of the command line, or are the translation itself.
FRONT_ENDS = ("cli/", "viewer/", "demo/", "query/flags.py")

FLAG = re.compile(r"(?<![\w-])(?:--[a-z][a-z-]*|-o)(?![\w-])")
# A command that can be pasted. It ends with its line, its sentence or its backticks.
COMMAND = re.compile(r"\brunback (?:[a-z]+|\{\})(?:(?![.,;] )[^\n`])*")


def strings_in(source):
    """Yields each string that is not a docstring. An f-string has {} for each of its values."""
    tree = ast.parse(source)
    skipped = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if node in skipped:
            continue
        if isinstance(node, ast.JoinedStr):
            skipped.update(node.values)
            parts = (part.value if isinstance(part, ast.Constant) else "{}" for part in node.values)
            yield node.lineno, "".join(parts)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.lineno, node.value


def bare_flags(source):
    """A string that is nothing but a flag is a word of a command, and not a message."""
    return [
        (line, flag)
        for line, text in strings_in(source)
        if not FLAG.fullmatch(text.strip())
        for flag in FLAG.findall(COMMAND.sub("", text))
    ]


@pytest.mark.slow
def test_no_library_message_names_a_bare_flag():
    ours = {
        flag
        for context in reference.contexts()
        for parameter in context.command.params
        for flag in parameter.opts
    }
    found = []
    for file in sorted(PACKAGE.rglob("*.py")):
        name = file.relative_to(PACKAGE).as_posix()
        if not name.startswith(FRONT_ENDS):
            flags = bare_flags(file.read_text("utf-8"))
            found += [f"{name}:{line}: {flag}" for line, flag in flags if flag in ours]
    assert not found, "Write the keyword in backticks, as in `at=3`:\n" + "\n".join(found)


@pytest.mark.parametrize(
    ("source", "flags"),
    [
        ('Error("No step.", "Give --at.")', ["--at"]),
        ('Error(f"Fork at {step} with --result.")', ["--result"]),
        ('Error("Run `runback resume` with --yes.")', ["--yes"]),
        ('Error("See: runback runs. Or pass --yes.")', ["--yes"]),
        ('Error("No step.", "Give `at=`.")', []),
        ('Error(f"Go back with: runback rollback {run} --to 0")', []),
        ('"""A docstring may mention --json."""', []),
    ],
)
def test_a_bare_flag_is_told_from_a_whole_command(source, flags):
    assert [flag for _, flag in bare_flags(source)] == flags
