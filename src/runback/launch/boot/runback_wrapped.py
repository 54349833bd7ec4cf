"""Decides whether a Python that a wrapper has started is the agent.

A wrapper is a command that starts other commands, such as `uv run` or a shell script. Every Python
below it inherits the variables that make Runback attach: Poetry itself, pip, or a tool of a Node
agent. The agent is the first Python that runs a program of the user's, and has nothing but wrappers
between itself and the launcher.

That Python may be any version, so this file imports only the standard library. The launcher imports
it too, as `runback.launch.boot.runback_wrapped`.
"""

from __future__ import annotations

import os
import re
import sys

SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "ash", "fish"}
SCRIPT_RUNNERS = SHELLS | {"make", "gmake", "just", "task", "tox", "nox", "poe"}
"""These run commands of their own besides the agent."""
WRAPPERS = SCRIPT_RUNNERS | {
    *("env", "timeout", "gtimeout", "nice", "ionice", "nohup", "stdbuf", "time", "taskset"),
    *("flock", "caffeinate", "dotenv", "direnv", "doppler", "op", "mise"),
    *("uv", "uvx", "poetry", "pdm", "pipenv", "pipx", "hatch", "rye", "pixi"),
    *("conda", "mamba", "micromamba"),
}
_TOOLS = {
    *("runback", "pip", "ensurepip", "venv", "virtualenv", "build", "compileall", "py_compile"),
    *("json.tool", "site", "sysconfig", "black", "mypy", "aws", "gcloud", "az"),
}
"""Python programs that a script may call, and that are never its agent."""

CLAIM = "agent"
"""The file that whoever takes the run creates. An agent locks it, and writes its process id."""
OTHERS = "others"
"""The file that lists the Python programs that started after the agent."""

_LIBRARY_FILE = re.compile(r"(^|/)((site|dist)-packages|virtualenv)/")
_PYTHON = re.compile(r"(python|pypy)[\d.]*[tw]?", re.IGNORECASE)


def _target(words: list[str]) -> tuple[str, str]:
    """Returns what Python's command line runs: the letter `c` or `m` or none, and its value."""
    arguments = iter(words[1:])
    for word in arguments:
        if not word.startswith("-"):
            return "", word
        if word == "-" or word.startswith("--"):
            break
        option = re.search("([cmWX])(.*)", word, re.DOTALL)
        if option:
            value = option[2] or next(arguments, "")
            if option[1] in "cm":
                return option[1], value
    return "", ""


def program_name(words: list[str]) -> str:
    """Names the program of a command line. For Python, that is its script or its module."""
    name = os.path.basename(words[0]).lstrip("-")
    if not _PYTHON.fullmatch(name):
        return name
    switch, target = _target(words)
    if switch == "c" or not target:
        return name
    return os.path.basename(target)


def own_words() -> list[str]:
    return list(getattr(sys, "orig_argv", None) or [sys.executable, *sys.argv])


def may_be_agent(command: list[str], launcher: int) -> bool:
    """Whether this process runs a program of the user's, on behalf of the wrapper `command`."""
    switch, target = _target(own_words())
    if switch == "c":
        # A script uses one-liners as it uses `sed`. One that the user typed is meant as the agent.
        is_program = target in command
    else:
        name = re.sub(r"[\d.]+$", "", os.path.basename(target))
        # A wrapper runs files of its own libraries, for instance to inspect an interpreter.
        is_library = bool(_LIBRARY_FILE.search(target)) and target not in command
        is_program = bool(target) and not is_library and name not in WRAPPERS | _TOOLS
    return is_program and _has_only_wrappers_above(launcher)


def _has_only_wrappers_above(launcher: int) -> bool:
    process = os.getppid()
    # A process whose parent has ended is adopted by the first process.
    while process not in (launcher, 0, 1):
        process, words = _describe(process)
        if words and program_name(words) not in WRAPPERS:
            return False
    return True


def _describe(process: int) -> tuple[int, list[str]]:
    """Returns a process's parent and its command line. The parent is 0 if the process is gone."""
    try:
        if sys.platform == "linux":
            with open(f"/proc/{process}/stat", "rb") as status:
                parent = status.read().rpartition(b")")[2].split()[1]
            with open(f"/proc/{process}/cmdline", "rb") as line:
                words = line.read().split(b"\0")[:-1]
        else:
            import subprocess

            listing = ["ps", "-ww", "-o", "ppid=", "-o", "args=", "-p", str(process)]
            parent, *words = subprocess.run(listing, capture_output=True).stdout.split()
        return int(parent), [os.fsdecode(word) for word in words]
    except (OSError, ValueError, IndexError):
        return 0, []


def claim_as_agent(folder: str) -> bool:
    """Takes the run, unless somebody has it. The lock is held until this process ends."""
    import fcntl

    draft = os.path.join(folder, f"{CLAIM}-{os.getpid()}")
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT, 0o600)
    fcntl.lockf(descriptor, fcntl.LOCK_EX)
    os.write(descriptor, str(os.getpid()).encode())
    try:
        os.link(draft, os.path.join(folder, CLAIM))
    except FileExistsError:
        os.close(descriptor)
        return False
    return True


def claim_for_launcher(folder: str) -> bool:
    """Takes the run, unless somebody has it. No Python is attached to after this."""
    try:
        os.close(os.open(os.path.join(folder, CLAIM), os.O_CREAT | os.O_EXCL, 0o600))
    except FileExistsError:
        return False
    return True


def agent_process(folder: str) -> int | None:
    """Returns the id of the process that has taken the run as its agent."""
    try:
        with open(os.path.join(folder, CLAIM), encoding="ascii") as claim:
            return int(claim.read())
    except (OSError, ValueError):
        return None


def note_other_program(folder: str, name: str) -> None:
    with open(os.path.join(folder, OTHERS), "ab") as others:
        others.write(os.fsencode(name) + b"\n")


def restore_environment(changes: dict[str, list[str | None]], folders: list[str]) -> None:
    """Takes back what the launcher added to the environment, and keeps what the wrapper set."""
    for name, (original, given) in changes.items():
        if os.environ.get(name) == given:
            if original is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = original
    places = os.environ.pop("PYTHONPATH", "").split(os.pathsep)
    kept = [place for place in places if place not in folders]
    if kept:
        os.environ["PYTHONPATH"] = os.pathsep.join(kept)
    sys.path[:] = [place for place in sys.path if place not in folders]
    os.environ.pop("RUNBACK_JOB", None)
