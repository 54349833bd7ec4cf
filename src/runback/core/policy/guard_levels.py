"""The levels at which a rerun is contained, and the signs that the kernel refused something."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

_WEAKEST_FIRST = ("none", "python", "kernel-tcp", "kernel")
# The kernel tells only the caller that it refused. These are the words in which the system, Python,
# Node and SQLite pass that on.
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
    if guard in _NETWORK:
        lines.append(f"Network guard: {_NETWORK[guard]}.")
    if file_guard in _FILES:
        lines.append(f"File guard: {_FILES[file_guard]}.")
    return lines


def refusal_in(text: str) -> str | None:
    """The last line of the text that tells of a refusal, cut down to the words around it."""
    for line in reversed(text.splitlines()):
        if found := _REFUSAL.search(line):
            return line[max(found.start() - 100, 0) : found.end() + 200].strip()
    return None


def new_refusal(recorded: object, now: object) -> str | None:
    """A refusal that the texts in `now` tell of, if they tell of more than those recorded."""
    before, after = "\n".join(_texts(recorded)), "\n".join(_texts(now))
    if len(_REFUSAL.findall(after)) > len(_REFUSAL.findall(before)):
        return refusal_in(after)
    return None


def _texts(tree: object) -> Iterator[str]:
    waiting = [tree]
    while waiting:
        item = waiting.pop()
        if isinstance(item, str):
            yield item
        elif isinstance(item, dict):
            waiting += item.values()
        elif isinstance(item, list | tuple):
            waiting += item
