"""Finds a line that the user's code printed in the recording, and does not print any more.

The order of lines does not count, since concurrent tasks may print in any. Nor does it count how
often a line comes in a row, since a loop that waits prints as often as the wait takes.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from difflib import get_close_matches
from itertools import groupby

from runback.core.compare.difference import ABSENT, Difference, first_difference
from runback.core.compare.varying_text import stable_part
from runback.core.compare.volatile import Volatile
from runback.core.credentials import REDACTED

STDOUT = "stdout"
"""The name under which `[volatile]` lists patterns of lines."""
_MAX_CANDIDATES = 200
_MAX_COMPARED = 300


def first_lost_line(
    recorded: Sequence[str], printed: Sequence[str], excused: Sequence[str]
) -> Difference | None:
    """With the new line that is most like it. In an `excused` pattern, `*` is any text."""
    expected = Counter(line for line, _ in groupby(recorded))
    lost = expected - Counter(printed)
    if not lost:
        return None
    added = list((Counter(printed) - expected).elements())
    spare = Counter(map(stable_part, added))
    with_secrets = [line for line in added if REDACTED in line][:_MAX_CANDIDATES]
    patterns = [re.compile(re.escape(text).replace(r"\*", ".*")) for text in excused]
    for line in lost.elements():
        stable = stable_part(line)
        if spare[stable]:
            spare[stable] -= 1
        elif stable and not any(pattern.fullmatch(line) for pattern in patterns):
            candidates = added[:_MAX_CANDIDATES] if REDACTED in line else with_secrets
            if not _differs_only_in_secrets(line, candidates):
                return Difference(STDOUT, line, _closest(line, added))
    return None


def _differs_only_in_secrets(line: str, candidates: Sequence[str]) -> bool:
    mark_optional = Volatile(STDOUT, {})
    return any(first_difference(line, other, (), mark_optional) is None for other in candidates)


def _closest(line: str, added: Sequence[str]) -> object:
    by_start = {other[:_MAX_COMPARED]: other for other in added[:_MAX_CANDIDATES]}
    found = get_close_matches(line[:_MAX_COMPARED], by_start, n=1, cutoff=0.4)
    return by_start[found[0]] if found else ABSENT


def pattern_for(recorded: str, printed: object) -> str:
    """The recorded line, with `*` for each word that differs."""
    words, others = recorded.split(" "), str(printed).split(" ")
    if not isinstance(printed, str) or len(words) != len(others):
        return recorded
    pattern = [word if word == other else "*" for word, other in zip(words, others, strict=True)]
    # A pattern with no word left would excuse other lines too.
    return recorded if set(pattern) == {"*"} else " ".join(pattern)
