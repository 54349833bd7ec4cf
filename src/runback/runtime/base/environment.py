"""What a run depends on besides its steps: code, Python, packages and environment."""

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

from runback.core.codec.classes import SCRIPT_MODULE
from runback.core.credentials import is_secret_variable, scrub_text
from runback.core.log.recording import BASE_URL_NAMES, Launch
from runback.core.values.hashing import digest_of
from runback.runtime.base.call_sites import is_users
from runback.runtime.base.context import unrecorded

_MAX_DIRTY = 200
_MAX_HASHED_BYTES = 4 << 20


def describe_launch(
    command: Sequence[str], function: str | None = None, file: str | None = None
) -> Launch:
    environment = os.environ
    return Launch(
        directory=os.getcwd(),
        command=tuple(map(scrub_text, command)),
        function=function,
        file=file,
        hash_seed=environment.get("PYTHONHASHSEED"),
        base_urls={
            name: scrub_text(environment[name])
            for name in environment
            if name.endswith(BASE_URL_NAMES)
        },
        credentials=tuple(sorted(filter(_is_secret, environment))),
        finds_tools=True,
        has_details=True,
        records_memory=True,
    )


_is_secret = functools.cache(is_secret_variable)


@functools.cache
def conditions(directory: str) -> dict[str, Any]:
    """Taken once in a process, whose code does not change when the files do."""
    return {
        "python": f"{platform.python_implementation()} {platform.python_version()}",
        "platform": sys.platform,
        "packages": _packages(),
        **_code(directory),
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
    """Read from folder names: `importlib.metadata` would add a second to a large environment."""
    found: dict[str, str] = {}
    for folder in sys.path:
        with suppress(OSError):
            for entry in os.listdir(folder or "."):
                if entry.endswith(".dist-info"):
                    name, _, version = entry.removesuffix(".dist-info").partition("-")
                    found.setdefault(name.replace("_", "-").lower(), version)
    return dict(sorted(found.items()))


def _code(directory: str) -> dict[str, Any]:
    place = Path(directory)
    root = next((path for path in (place, *place.parents) if (path / ".git").exists()), None)
    report = root and _git(root, "status", "--porcelain=v2", "--branch", "--no-renames", "-z")
    if not root or not report:
        return {"commit": None, "dirty": None}
    commit, names = None, []
    for line in report.split("\0"):
        if line.startswith("# branch.oid ") and not line.endswith(")"):
            commit = line.split()[-1]
        elif fields := {"1": 8, "u": 10, "?": 1}.get(line[:1]):
            names.append(line.split(" ", fields)[-1])
    dirty = {name: _hash(root / name) for name in names[:_MAX_DIRTY]}
    if len(names) > _MAX_DIRTY:
        dirty[f"({len(names) - _MAX_DIRTY} more)"] = None
    return {"commit": commit, "dirty": dirty}


def head(directory: str) -> str | None:
    """The commit that is checked out there."""
    place = Path(directory)
    is_in_repository = any((path / ".git").exists() for path in (place, *place.parents))
    found = _git(place, "rev-parse", "HEAD") if is_in_repository else None
    return found and found.strip()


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


class _Sources:
    """The user's own modules that are loaded, each with its file's name and hash."""

    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._found: dict[str, Any] = {}
        self._paths: set[str] = set()

    def paths(self) -> list[str]:
        self()
        return list(self._paths)

    def __call__(self) -> dict[str, Any]:
        if len(sys.modules) != len(self._seen) or "__main__" not in self._found:
            for name in sys.modules.keys() - (self._seen - {"__main__"}):
                self._look_at(name)
            self._seen = set(sys.modules)
        return dict(sorted(self._found.items()))

    def _look_at(self, name: str) -> None:
        module = sys.modules.get(name)
        names = vars(module) if type(module) is type(sys) else {}
        # `__file__` may lead to a scratch copy, and a script that has run to its end has none.
        file = getattr(names.get("__loader__"), "path", None) or names.get("__file__")
        is_main = name in ("__main__", SCRIPT_MODULE)
        if isinstance(file, str) and (is_main or is_users(file)):
            self._paths.add(os.path.abspath(file))
            key = "__main__" if is_main else name
            self._found[key] = {"file": os.path.basename(file), "hash": _hash(Path(file))}


sources = _Sources()
