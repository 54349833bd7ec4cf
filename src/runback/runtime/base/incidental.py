"""Takes out of a text what rightly differs between two processes of an unchanged agent."""

from __future__ import annotations

import os
import re

from runback.core.compare.varying_text import without_temporary_paths

_WHOLE_NUMBER = re.compile(r"(?<![^\W_])(?<![$€£])(?<!\d[.,])\d+(?![^\W_]|[.,]\d)")
_NAMED_ID = re.compile(r"((?<![a-z])(?:p?pid|process[ _-]?id)\W{1,5})(\d+)\b", re.IGNORECASE)
_LEAST_DISTINCTIVE_ID = 1000
"""A smaller number is more likely a count or a flag than a process id."""


def without_incidentals(text: str) -> str:
    """With `*` for the random part of a temporary path, and for the id of this process or its
    parent. A small id, as in a container, is replaced only where the text calls it one.

    A larger amount may equal an id by chance. So take two texts for the same if they are equal
    either as they are or after this."""
    own = {str(number) for number in (os.getpid(), os.getppid())}
    distinctive = {number for number in own if int(number) >= _LEAST_DISTINCTIVE_ID}
    text = without_temporary_paths(text)
    text = _NAMED_ID.sub(lambda found: f"{found[1]}*" if found[2] in own else found[0], text)
    return _WHOLE_NUMBER.sub(lambda found: "*" if found[0] in distinctive else found[0], text)
