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
# A console script names Python in its first line, or in its second if the path is long. The shim of
# a version manager counts too, because it starts nothing but Python.
_PYTHON_SCRIPT = re.compile(
    rb"#![^\n]*(python|pypy)|#!/bin/sh\n'''exec' |#!.*exec \S*(pyenv|asdf)\W* exec", re.S
)
_CODE_SUFFIXES = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb")


def find_program(command: Sequence[str], directory: str) -> str:
    """Returns the path of the command's program, or raises `Error`."""
    if not command or not command[0]:
        raise Error("There is no command to run.", "For example: runback record -- python agent.py")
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
    """Whether the command's program is a Python interpreter or a Python script."""
    found = find_program(command, directory)
    if is_interpreter(found):
        return True
    if found.lower().endswith(".exe"):
        # On Windows a console script is an .exe file, which only its folder gives away.
        return Path(found).parent.name.lower() == "scripts"
    return bool(_PYTHON_SCRIPT.match(_first_bytes(found)))


def main_file(command: Sequence[str]) -> str | None:
    """Returns the agent's own file, if the command names it as a script, module or program."""
    if not command:
        return None
    program: str | None = command[0]
    words = list(command)
    if is_interpreter(command[0]):
        python = read_arguments(command[1:])
        program = python.script
        if python.script:
            words = [python.script]
        elif python.module:
            words = [python.module, *python.arguments]
        else:
            words = list(python.arguments)
    for word in words:
        # A server is given its agent as `package.module:app`.
        module = word.removeprefix("-m").partition(":")[0].replace(".", os.sep)
        paths = word, os.path.join(word, "__main__.py"), f"{module}.py", f"{module}/__main__.py"
        for path in filter(os.path.isfile, paths):
            is_program = word == program and not is_interpreter(path)
            if (is_program or path.endswith(_CODE_SUFFIXES)) and not _is_installed(path):
                return path
    return None


def _is_installed(program: str) -> bool:
    return Path(program).parent.name.lower() in ("bin", "scripts") and not program.endswith(
        _CODE_SUFFIXES
    )


def check_command(command: Sequence[str], directory: str) -> None:
    """Raises `Error` unless Runback will be able to attach to the command's process."""
    if not is_python(command, directory):
        raise Error(
            f"{command[0]!r} is not Python or a Python script, so Runback cannot attach to it.",
            "A run that was recorded in Python needs Python. If this command starts it, put "
            "Runback inside, as in: LAUNCHER runback replay last -- python agent.py",
        )
    if is_interpreter(command[0]):
        _check_arguments(command[1:], directory)
    else:
        first_line = _first_bytes(find_program(command, directory)).partition(b"\n")[0]
        options = _PYTHON.split(os.fsdecode(first_line))[-1].split()
        _check_arguments([word for word in options if word.startswith("-")], directory)


def _first_bytes(file: str) -> bytes:
    try:
        with open(file, "rb") as script:
            return script.read(1024)
    except OSError:
        return b""


def check_options(arguments: Sequence[str]) -> None:
    """Raises `Error` if Python would ignore PYTHONPATH, or would not import `sitecustomize`."""
    for flag in "EIS":
        if flag in read_arguments(arguments).flags:
            raise Error(f"Python's -{flag} option shuts Runback out.", "Leave it out.")


def _check_arguments(arguments: Sequence[str], directory: str) -> None:
    check_options(arguments)
    python = read_arguments(arguments)
    if python.script and not Path(directory, python.script).exists():
        raise Error(f"There is no file {python.script} in {directory}.", "Check the command.")


class PythonCommand(NamedTuple):
    """The interpreter's command line, taken apart."""

    flags: str = ""
    """The letters of the options that take no value."""
    valued_options: tuple[str, ...] = ()
    """Each `-W` or `-X`, followed by its value."""
    switch: str = ""
    """`-m` or `-c`. It is empty for a script."""
    target: str = ""
    """The module, the code or the script. It is empty if the command line names none."""
    arguments: tuple[str, ...] = ()
    """The words after the target."""

    @property
    def script(self) -> str | None:
        return self.target if self.target and not self.switch else None

    @property
    def module(self) -> str | None:
        return self.target if self.switch == "-m" else None

    @property
    def options(self) -> tuple[str, ...]:
        """The words that give another interpreter the same options."""
        return (*(f"-{flag}" for flag in self.flags), *self.valued_options)


def read_arguments(arguments: Sequence[str]) -> PythonCommand:
    """Parses the words that follow `python`, as far as the first long option."""
    words = iter(arguments)
    flags = ""
    valued_options: tuple[str, ...] = ()
    for word in words:
        if word == "-" or word.startswith("--"):
            break
        if not word.startswith("-"):
            return PythonCommand(flags, valued_options, "", word, tuple(words))
        # One word may hold several flags and then an option with its value, as in `-uWignore`.
        letters, option, value = re.split("([cmWX]|$)", word[1:], maxsplit=1)
        flags += letters
        if not option:
            continue
        value = value or next(words, "")
        if option in "cm":
            return PythonCommand(flags, valued_options, f"-{option}", value, tuple(words))
        valued_options += (f"-{option}", value)
    return PythonCommand(flags, valued_options)
