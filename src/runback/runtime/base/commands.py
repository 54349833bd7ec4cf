"""Reads a command before it is started: whether Runback can attach to it, and what it runs."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from runback.core.errors import Error

_PYTHON = re.compile(r"(python|pypy)[\d.]*[tw]?(\.exe)?", re.IGNORECASE)
# A console script names Python in its first line, or its second where the path is long. The shims
# of version managers hand over to it without starting anything else.
_SCRIPT = re.compile(
    rb"#![^\n]*(python|pypy)|#!/bin/sh\n'''exec' |#!.*exec \S*(pyenv|asdf)\W* exec", re.S
)
_CODE = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb")
_EXAMPLE = "runback record -- python agent.py"


def find_program(command: Sequence[str], directory: str) -> str:
    if not command or not command[0]:
        raise Error("There is no command to run.", f"Put it after --, as in: {_EXAMPLE}")
    program = command[0]
    found = shutil.which(os.path.join(directory, program) if os.sep in program else program)
    if found is None:
        is_script = program.endswith(".py")
        raise Error(
            f"The command {program!r} was not found, or cannot be executed.",
            f"Try: python {program}" if is_script else "Check its name, and your PATH.",
        )
    return found


def is_interpreter(program: str) -> bool:
    return bool(_PYTHON.fullmatch(os.path.basename(program)))


def is_python(command: Sequence[str], directory: str) -> bool:
    found = find_program(command, directory)
    if is_interpreter(found):
        return True
    if found.lower().endswith(".exe"):
        # On Windows a console script is a program too, and its folder is what tells.
        return Path(found).parent.name.lower() == "scripts"
    return bool(_SCRIPT.match(_beginning(found)))


def main_file(command: Sequence[str]) -> str | None:
    """The agent's own file, as far as the command shows it: a script, a module, or the program."""
    if not command:
        return None
    words = list(command)
    if is_interpreter(command[0]):
        _, script, module = read_arguments(command[1:])
        words = [script] if script else [f"-m{module}", *command[2:]]
    for word in words:
        # A server is given its agent as `package.module:app`.
        module = word.removeprefix("-m").partition(":")[0].replace(".", os.sep)
        paths = word, os.path.join(word, "__main__.py"), f"{module}.py", f"{module}/__main__.py"
        for path in filter(os.path.isfile, paths):
            is_code = path.endswith(_CODE) or (word == words[0] and not is_interpreter(path))
            if is_code and not _is_installed(path):
                return path
    return None


def _is_installed(program: str) -> bool:
    return Path(program).parent.name.lower() in ("bin", "scripts") and not program.endswith(_CODE)


def check_command(command: Sequence[str], directory: str) -> None:
    if not is_python(command, directory):
        raise Error(
            f"{command[0]!r} is not Python or a Python script, so Runback cannot attach to it.",
            "A run that was recorded in Python needs Python. If this command starts it, put "
            "Runback inside, as in: uv run runback replay last -- python agent.py",
        )
    if is_interpreter(command[0]):
        _check_options(command[1:], directory)
    else:
        first_line = _beginning(find_program(command, directory)).partition(b"\n")[0]
        options = _PYTHON.split(os.fsdecode(first_line))[-1].split()
        _check_options([word for word in options if word.startswith("-")], directory)


def _beginning(file: str) -> bytes:
    try:
        with open(file, "rb") as script:
            return script.read(1024)
    except OSError:
        return b""


def _check_options(arguments: Sequence[str], directory: str) -> None:
    flags, script, _ = read_arguments(arguments)
    if shut := set(flags) & set("EIS"):
        raise Error(f"Python's -{min(shut)} option shuts Runback out.", "Leave it out.")
    if script is not None and not Path(directory, script).exists():
        raise Error(f"There is no file {script} in {directory}.", "Check the command.")


class Arguments(NamedTuple):
    flags: str
    """The letters of the options that take no value."""
    script: str | None = None
    module: str | None = None


def read_arguments(arguments: Sequence[str]) -> Arguments:
    """What the interpreter makes of its arguments."""
    rest, flags = iter(arguments), ""
    for argument in rest:
        if argument == "-" or argument.startswith("--"):
            break
        if not argument.startswith("-"):
            return Arguments(flags, script=argument)
        letters, valued, value = re.split("([cmWX]|$)", argument[1:], maxsplit=1)
        flags += letters
        if valued and not value:
            value = next(rest, "")
        if valued in ("c", "m"):
            return Arguments(flags, module=value if valued == "m" else None)
    return Arguments(flags)
