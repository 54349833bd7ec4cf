"""Reduces English words to stems, so that prose can be compared with field and tool names."""

from __future__ import annotations

import re
from functools import lru_cache

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_ENDING = re.compile(r"(?<=...)(?:ations?|ments?|ings?|ions?|ed|es|(?<!s)s|e)$")
_IRREGULAR = {
    "sent": "send",
    "paid": "pay",
    "made": "make",
    "wrote": "write",
    "written": "write",
    "bought": "buy",
    "sold": "sell",
    "ran": "run",
    "built": "build",
    "done": "do",
}
_FAILURE = re.compile(
    r"n['\u2019]t\b|\b(?:not|no|never|nothing|none|neither|cannot|unable|fail\w*|errors?|denied"
    r"|declined|refused|rejected|unsuccessful|timed out|rolled back|undone)\b",
    re.I,
)
_NO_FAILURE = re.compile(r"\b(?:no|without(?: any)?) (?:errors?|failures?|problems?)\b", re.I)


@lru_cache(maxsize=4096)
def stem(word: str) -> str:
    """Returns the stem, which need not be a word: `updating` gives `updat`."""
    word = _IRREGULAR.get(word.lower(), word.lower())
    word = _ENDING.sub("", re.sub(r"(?<=..)ie[sd]$", "y", word))
    return word[:-1] if len(word) > 3 and word[-1] == word[-2] else word


def stems(text: str) -> list[str]:
    """Returns the stems of the words in prose, or in a name of any case style."""
    return [stem(word) for word in _WORD.findall(text)]


def vocabulary(text: str) -> frozenset[str]:
    return frozenset(stems(text))


FILLERS = vocabulary(
    "a an the i we you it they them your our my its their this that these those is are was were be "
    "been has have had will would of for to from in on at by with as and or now currently just "
    "also already all both successfully come s ve"
)
GETTERS = vocabulary("get find list search read fetch look lookup check query show view load")


def content(text: str) -> list[str]:
    """Returns the stems of the words that carry meaning."""
    return [word for word in stems(text) if word not in FILLERS]


def tells_of_failure(text: str) -> bool:
    return bool(_FAILURE.search(_NO_FAILURE.sub("", text)))
