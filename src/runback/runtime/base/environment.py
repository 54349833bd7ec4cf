"""Describes what a run depends on besides its steps: code, Python, packages and variables."""

from __future__ import annotations

import functools
import os
import platform
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from runback.core.credentials import is_secret_variable, scrub_text
from runback.core.log.recording import CAPTURE_VERSION, Launch, is_address_variable
from runback.core.stored_names import SCRIPT_MODULE
from runback.core.values.hashing import digest_of
from runback.runtime.base.call_sites import is_users
from runback.runtime.base.context import unrecorded

_MAX_DIRTY = 200
_MAX_HASHED_BYTES = 4 << 20
_FIELDS_BEFORE_PATH = {"1": 8, "u": 10, "?": 1}
"""For the lines of `git status --porcelain=v2` about changed, unmerged and untracked files."""


def describe_launch(
    command: Sequence[str], function: str | None = None, file: str | None = None
) -> Launch:
    """Returns what a rerun needs in order to start the agent as it was started now."""
    environment = os.environ
    return Launch(
        directory=os.getcwd(),
        command=tuple(map(scrub_text, command)),
        function=function,
        file=file,
        hash_seed=environment.get("PYTHONHASHSEED"),
        base_urls={
            name: scrub_text(environment[name]) for name in environment if is_address_variable(name)
        },
        credentials=tuple(sorted(filter(_is_secret, environment))),
        finds_tools=True,
        has_details=True,
        records_memory=True,
        capture_version=CAPTURE_VERSION,
    )


_is_secret = functools.cache(is_secret_variable)


@functools.cache
def conditions(directory: str) -> dict[str, Any]:
    """Returns the versions of Python, the packages and the code.

    The result is cached, because a process's code does not change when the files do.
    """
    return {
        "python": f"{platform.python_implementation()} {platform.python_version()}",
        "platform": sys.platform,
        "packages": _packages(),
        **_git_state(directory),
    }


@functools.cache
def runback_import_paths() -> list[str]:
    """Returns the folders from which a Python that lacks Runback can import it."""
    folders = set()
    for package in ("runback", "msgspec", "zstandard", "blake3", "pathspec"):
        spec = find_spec(package)
        if spec and spec.origin:
            folders.add(str(Path(spec.origin).parents[1]))
    return list(folders)


def _packages() -> dict[str, str]:
    """Reads folder names, because `importlib.metadata` takes a second in a large environment."""
    found: dict[str, str] = {}
    for folder in sys.path:
        with suppress(OSError):
            for entry in os.listdir(folder or "."):
                if entry.endswith(".dist-info"):
                    name, _, version = entry.removesuffix(".dist-info").partition("-")
                    found.setdefault(name.replace("_", "-").lower(), version)
    return dict(sorted(found.items()))


def _repository_root(directory: str) -> Path | None:
    start = Path(directory)
    for folder in (start, *start.parents):
        if (folder / ".git").exists():
            return folder
    return None


def _git_state(directory: str) -> dict[str, Any]:
    """Returns the commit, and the hashes of the files that differ from it."""
    unknown = {"commit": None, "dirty": None}
    root = _repository_root(directory)
    if root is None:
        return unknown
    report = _git(root, "status", "--porcelain=v2", "--branch", "--no-renames", "-z")
    if not report:
        return unknown
    commit = None
    names = []
    for line in report.split("\0"):
        # Before the first commit, the line ends with "(initial)".
        if line.startswith("# branch.oid ") and not line.endswith(")"):
            commit = line.split()[-1]
        elif fields := _FIELDS_BEFORE_PATH.get(line[:1]):
            names.append(line.split(" ", fields)[-1])
    dirty = {name: _hash(root / name) for name in names[:_MAX_DIRTY]}
    if len(names) > _MAX_DIRTY:
        dirty[f"({len(names) - _MAX_DIRTY} more)"] = None
    return {"commit": commit, "dirty": dirty}


def head(directory: str) -> str | None:
    """Returns the commit that is checked out in a folder, if the folder is in a repository."""
    if _repository_root(directory) is None:
        return None
    output = _git(Path(directory), "rev-parse", "HEAD")
    return None if output is None else output.strip()


def _git(root: Path, *arguments: str) -> str | None:
    with suppress(OSError, subprocess.SubprocessError), unrecorded():
        command = ["git", "--no-optional-locks", "-C", str(root), *arguments]
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=10, check=True
        )
        return done.stdout.decode(errors="replace")
    return None


def _hash(file: Path) -> str | None:
    with suppress(OSError):
        if file.is_file() and file.stat().st_size <= _MAX_HASHED_BYTES:
            return f"blake3:{digest_of(file.read_bytes())[1:].hex()}"
    return None


class _LoadedSources:
    """A call returns the user's own modules that are loaded, each with its file's name and hash.

    A file is hashed when its module is first seen, which is as near as possible to its import.
    """

    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._found: dict[str, Any] = {}
        self._paths: set[str] = set()

    def paths(self) -> list[str]:
        self()
        return list(self._paths)

    def __call__(self) -> dict[str, Any]:
        if sys.modules.keys() != self._seen:
            loaded = set(sys.modules)
            for name in (loaded - self._seen) | {"__main__"}:
                self._add(name)
            self._seen = loaded
        elif "__main__" not in self._found:
            self._add("__main__")
        return dict(sorted(self._found.items()))

    def _add(self, name: str) -> None:
        module = sys.modules.get(name)
        names = vars(module) if type(module) is type(sys) else {}
        # `__file__` may lead to a scratch copy, and a script that has run to its end has none.
        file = getattr(names.get("__loader__"), "path", None) or names.get("__file__")
        is_main = name in ("__main__", SCRIPT_MODULE)
        if isinstance(file, str) and (is_main or is_users(file)):
            self._paths.add(os.path.abspath(file))
            key = "__main__" if is_main else name
            self._found[key] = {"file": os.path.basename(file), "hash": _hash(Path(file))}


sources = _LoadedSources()
