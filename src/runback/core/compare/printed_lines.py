"""Finds a line that the user's code printed in the recording, but not in the replay.

The order of the lines does not count, because concurrent tasks may print in any order. Immediate
repeats of a line do not count either, because a polling loop prints for as long as it waits.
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
_MAX_COMPARED_LENGTH = 300


def first_lost_line(
    recorded: Sequence[str], printed: Sequence[str], ignored: Sequence[str]
) -> Difference | None:
    """Returns the first recorded line that was not printed, with the most similar new line.

    In the patterns of `ignored`, `*` stands for any text.
    """
    expected = Counter(line for line, _ in groupby(recorded))
    lost = expected - Counter(printed)
    if not lost:
        return None
    added = list((Counter(printed) - expected).elements())
    unmatched = Counter(map(stable_part, added))
    with_secrets = [line for line in added if REDACTED in line][:_MAX_CANDIDATES]
    patterns = [re.compile(re.escape(text).replace(r"\*", ".*")) for text in ignored]
    for line in lost.elements():
        stable = stable_part(line)
        if unmatched[stable]:
            unmatched[stable] -= 1
            continue
        if not stable or any(pattern.fullmatch(line) for pattern in patterns):
            continue
        candidates = added[:_MAX_CANDIDATES] if REDACTED in line else with_secrets
        if not _differs_only_in_secrets(line, candidates):
            return Difference(STDOUT, line, _closest(line, added))
    return None


def _differs_only_in_secrets(line: str, candidates: Sequence[str]) -> bool:
    is_ignored = Volatile(STDOUT, {})
    return any(first_difference(line, other, (), is_ignored) is None for other in candidates)


def _closest(line: str, added: Sequence[str]) -> object:
    by_start = {other[:_MAX_COMPARED_LENGTH]: other for other in added[:_MAX_CANDIDATES]}
    closest = get_close_matches(line[:_MAX_COMPARED_LENGTH], by_start, n=1, cutoff=0.4)
    return by_start[closest[0]] if closest else ABSENT


def pattern_for(recorded: str, printed: object) -> str:
    """The recorded line, with `*` for each word that differs."""
    if not isinstance(printed, str):
        return recorded
    words, others = recorded.split(" "), printed.split(" ")
    if len(words) != len(others):
        return recorded
    pattern = [word if word == other else "*" for word, other in zip(words, others, strict=True)]
    # A pattern with no word left would match unrelated lines too.
    return recorded if set(pattern) == {"*"} else " ".join(pattern)
