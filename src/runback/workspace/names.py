"""The names that no snapshot may hold, and helpers for paths."""

from __future__ import annotations

import os
import re

RULES_FILE = ".gitignore"

_PARTIAL = r"\.runback-[0-9a-f]{16}\.partial"
is_partial = re.compile(_PARTIAL).fullmatch
"""Whether this is a file that a restore had not finished writing."""

is_reserved = re.compile(rf"\.git|\.runback|{_PARTIAL}", re.IGNORECASE).fullmatch
"""Whether no snapshot may hold this name. Many file systems take `.GIT` for `.git`."""


def partial_name() -> str:
    return f".runback-{os.urandom(8).hex()}.partial"


def is_allowed(name: str) -> bool:
    """Whether this is a single name, not a path, and a snapshot may hold it."""
    return not (name in ("", ".", "..") or "/" in name or "\0" in name or is_reserved(name))


def joined(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def is_within(path: str, folder: str) -> bool:
    """Compares two absolute paths. A folder is within itself."""
    return path == folder or path.startswith(folder.rstrip("/") + "/")
