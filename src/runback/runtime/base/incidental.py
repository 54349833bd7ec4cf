"""Masks the parts of a text that rightly differ between two processes of an unchanged agent."""

from __future__ import annotations

import os
import re

from runback.core.compare.varying_text import without_temporary_paths

_WHOLE_NUMBER = re.compile(r"(?<![^\W_])(?<![$€£])(?<!\d[.,])\d+(?![^\W_]|[.,]\d)")
_NAMED_ID = re.compile(r"((?<![a-z])(?:p?pid|process[ _-]?id)\W{1,5})(\d+)\b", re.IGNORECASE)
_LEAST_DISTINCTIVE_ID = 1000
"""A smaller number is more likely a count or a flag than a process id."""


def without_incidentals(text: str) -> str:
    """Puts `*` for the random part of a temporary path, and for this process's or its parent's id.

    A small id, as in a container, is replaced only where the text calls it a process id. A large
    amount may equal an id by coincidence, so treat two texts as the same if they are equal either
    before or after this function.
    """
    pids = {str(os.getpid()), str(os.getppid())}
    large_pids = {pid for pid in pids if int(pid) >= _LEAST_DISTINCTIVE_ID}
    text = without_temporary_paths(text)
    text = _NAMED_ID.sub(lambda found: f"{found[1]}*" if found[2] in pids else found[0], text)
    return _WHOLE_NUMBER.sub(lambda found: "*" if found[0] in large_pids else found[0], text)
