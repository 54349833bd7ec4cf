"""Reads a command that may start the agent by way of other programs, before it is started."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from runback.core.log.recording import Recording
from runback.launch.boot.runback_wrapped import SCRIPT_RUNNERS, SHELLS, WRAPPERS, program_name
from runback.runtime.base.commands import find_program, is_interpreter, is_python

_MAX_SCRIPT_BYTES = 1 << 16
_CLEARS_VARIABLES = {"-", "-i", "--ignore-environment", "PYTHONPATH", "--unset=PYTHONPATH"}
_UV_PLACES = ("UV_PROJECT", "UV_WORKING_DIR", "UV_WORKING_DIRECTORY")
_NAMES_PYTHON = re.compile(r"python|\.py\b|\b(uvx?|poetry|pdm|pipenv|hatch|venv)\b")


def is_wrapper(command: Sequence[str], directory: str) -> bool:
    """Whether the command's program starts other commands, of which one may be a Python agent."""
    if os.name != "posix":
        return False
    program = find_program(command, directory)
    if program_name(list(command)) in WRAPPERS:
        return True
    return _is_shell_script(program) and not is_python(command, directory)


def is_uv_outside_project(
    command: Sequence[str], directory: str, environment: Mapping[str, str]
) -> bool:
    """Whether the command is uv itself, and nothing suggests a project that it could sync."""
    if program_name(list(command)) != "uv" or runs_script(command, directory):
        return False
    if any(name in environment for name in _UV_PLACES):
        return False
    # Any argument may name the project, as in `--project=shop` or `shop/agent.py`.
    for word in (".", *command[1:]):
        place = Path(os.path.abspath(os.path.join(directory, word.rpartition("=")[2])))
        if any(os.path.isfile(folder / "pyproject.toml") for folder in (place, *place.parents)):
            return False
    return True


def python_part(command: Sequence[str]) -> Sequence[str]:
    """Returns the words from the interpreter or the Python file on, if the command names one."""
    for index, word in enumerate(command):
        is_python_word = is_interpreter(word) or word.endswith(".py")
        if is_python_word and program_name(list(command[index:])) not in WRAPPERS:
            return command[index:]
    return ()


def runs_script(command: Sequence[str], directory: str) -> bool:
    """Whether a wrapper has commands of its own, as a shell script does and `uv run` does not."""
    for word in command[: len(command) - len(python_part(command))]:
        if os.path.basename(word) in SCRIPT_RUNNERS:
            return True
        found = shutil.which(os.path.join(directory, word) if os.sep in word else word)
        is_launcher = os.path.basename(word) in WRAPPERS
        if found and not is_launcher and _is_shell_script(found):
            return not is_python([found], directory)
    return False


def starts_python(command: Sequence[str], directory: str) -> bool:
    """Whether the wrapper's words alone show that the agent is Python, as in `uv run agent.py`."""
    python = python_part(command)
    if not python or program_name(list(command)) not in WRAPPERS or runs_script(command, directory):
        return False
    before = command[: len(command) - len(python)]
    if "env" in map(os.path.basename, before) and _CLEARS_VARIABLES.intersection(before):
        return False
    # In `uv run node agent.js input.py` the Python file is only an argument.
    programs = [word for word in before if os.sep not in word and shutil.which(word)]
    return all(word in WRAPPERS or is_interpreter(word) for word in programs)


def keeping_python_path(command: Sequence[str], folder: str) -> list[str]:
    """Keeps `folder` on the path in a command such as `env PYTHONPATH=src python agent.py`."""
    words = list(command)
    for index in range(len(words) - len(python_part(command))):
        if words[index].startswith("PYTHONPATH="):
            words[index] = words[index].replace("=", f"={folder}{os.pathsep}", 1)
    return words


def python_script_text(command: Sequence[str]) -> str:
    """Returns the command's words and the scripts among them, if any of that mentions Python."""
    text = " ".join(command)
    for word in (*command, "Makefile") if "make" in command else command:
        path = shutil.which(word) or word
        if word.endswith((".sh", "Makefile")) or _is_shell_script(path):
            text += _beginning(path)
    return text if _NAMES_PYTHON.search(text) else ""


def repeats_script(command: Sequence[str], recording: Recording) -> bool:
    """Whether a rerun with this command, or with the recorded one, runs a script's own commands."""
    launch = recording.launch
    if launch.is_proxied:
        return False
    if command:
        return is_wrapper(command, os.getcwd()) and not starts_python(command, os.getcwd())
    return any(gap.kind == "script" for gap in recording.gaps)


def _is_shell_script(path: str) -> bool:
    first_line = _beginning(path).partition("\n")[0]
    if not first_line.startswith("#!"):
        return False
    return any(os.path.basename(word) in SHELLS for word in first_line[2:].split())


def _beginning(path: str) -> str:
    if not os.path.isfile(path):
        return ""
    try:
        with open(path, "rb") as file:
            return file.read(_MAX_SCRIPT_BYTES).decode(errors="replace")
    except OSError:
        return ""
