"""The levels at which a rerun is contained, and the signs that the kernel refused something."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

_WEAKEST_FIRST = ("none", "python", "kernel-tcp", "kernel")
# The kernel reports a refusal only to the code that made the call. These are the words in which the
# system, Python, Node and SQLite pass it on.
_REFUSAL = re.compile(
    r"permission denied|PermissionError|\bEACCES\b|readonly database|unable to open database",
    re.IGNORECASE,
)
_NETWORK = {
    "kernel": "kernel, so native code and child processes were cut off too",
    "kernel-tcp": "kernel for TCP, so native code could have sent only UDP",
    "python": "Python only, so a library that connects from C or Rust might not have been stopped",
    "none": "none",
}
_FILES = {
    "kernel": "kernel, so native code and child processes could not change real files",
    "python": "Python only, so native code could have changed real files",
    "none": "none",
}


def weakest(levels: Iterable[str | None]) -> str | None:
    """Returns the level that held for all of several reruns, or None if there were none."""
    known = [level for level in levels if level]
    return min(known, key=_WEAKEST_FIRST.index, default=None)


def in_words(guard: str | None, file_guard: str | None) -> list[str]:
    """Returns one sentence for each level that is known."""
    lines = []
    if guard in _NETWORK:
        lines.append(f"Network guard: {_NETWORK[guard]}.")
    if file_guard in _FILES:
        lines.append(f"File guard: {_FILES[file_guard]}.")
    return lines


def refusal_in(text: str) -> str | None:
    """Returns the last line that reports a refusal, shortened to the words around it."""
    for line in reversed(text.splitlines()):
        if found := _REFUSAL.search(line):
            return line[max(found.start() - 100, 0) : found.end() + 200].strip()
    return None


def new_refusal(recorded: object, now: object) -> str | None:
    """Returns the last refusal in `now`, if its strings report more refusals than `recorded`."""
    before = "\n".join(_strings_in(recorded))
    after = "\n".join(_strings_in(now))
    if len(_REFUSAL.findall(after)) > len(_REFUSAL.findall(before)):
        return refusal_in(after)
    return None


def _strings_in(tree: object) -> Iterator[str]:
    stack = [tree]
    while stack:
        item = stack.pop()
        if isinstance(item, str):
            yield item
        elif isinstance(item, dict):
            stack += item.values()
        elif isinstance(item, list | tuple):
            stack += item
