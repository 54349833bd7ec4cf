"""The levels at which a rerun is contained, and the signs that the kernel refused something."""

from __future__ import annotations

import re
from collections.abc import Iterable

_WEAKEST_FIRST = ("none", "python", "kernel-tcp", "kernel")
_REFUSAL = re.compile(
    r"permission denied|PermissionError|\bEACCES\b|readonly database|unable to open database",
    re.IGNORECASE,
)
_NETWORK = {
    "kernel": "kernel, so native clients and child processes were cut off too",
    "kernel-tcp": "kernel for TCP, so a native client could have sent only UDP",
    "python": "Python only, so a native client could have got out",
    "none": "none",
}
_FILES = {
    "kernel": "kernel, so native code and child processes could not change real files",
    "python": "Python only, so native code could have changed real files",
    "none": "none",
}


def weakest(levels: Iterable[str | None]) -> str | None:
    """The level that held for all of several reruns. None if there were none."""
    return min(filter(None, levels), key=_WEAKEST_FIRST.index, default=None)


def in_words(guard: str | None, file_guard: str | None) -> list[str]:
    """One sentence for each level that is known."""
    lines = []
    if guard:
        lines.append(f"Network guard: {_NETWORK[guard]}.")
    if file_guard:
        lines.append(f"File guard: {_FILES[file_guard]}.")
    return lines


def count_refusals(text: str) -> int:
    """The kernel tells only the caller that it refused. These are the words in which the system,
    Python, Node and SQLite pass that on."""
    return len(_REFUSAL.findall(text))


def refusal_in(text: str) -> str | None:
    """The last line of the text that tells of a refusal."""
    lines = [line.strip() for line in text.splitlines() if _REFUSAL.search(line)]
    return lines[-1][:300] if lines else None
