"""Reads the words in the names of steps, so that `refund` can be related to `list_refunds`."""

from __future__ import annotations

import re
from urllib.parse import urlsplit

from runback.core.codec import Tree
from runback.core.log.entries import StepRecord
from runback.core.log.recording import Recording

_WORD = re.compile(r"[A-Z]?[a-z]{2,}|[A-Z]{2,}(?![a-z])")
_ENDING = re.compile(r"(?<=\w{3})(?:ments?|ations?|ings?|ed|es|s|e)$")
_DOUBLED_LETTER = re.compile(r"(\w)\1$")
PAST_TENSES = {"paid": "pay", "sent": "send", "made": "make", "bought": "buy", "written": "write"}


def words_in(text: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(text)]


def stem(word: str) -> str:
    return _DOUBLED_LETTER.sub(r"\1", _ENDING.sub("", PAST_TENSES.get(word, word)))


def stems(text: str) -> frozenset[str]:
    return frozenset(map(stem, words_in(text)))


def title_of(recording: Recording, step: StepRecord) -> str:
    """Returns the step's name, or for a request its method and path, which say more."""
    given = recording.tree_or_none(step.input) if step.kind == "http" else None
    if not isinstance(given, dict) or "url" not in given:
        return step.name
    return request_title(given)


def request_title(given: Tree) -> str:
    return f"{given.get('method')} {urlsplit(str(given['url'])).path}"


_EMPTY_WORDS = stems("get post put patch delete api rest the to for by of smtp redis postgres")


def subject_of(recording: Recording, step: StepRecord) -> frozenset[str]:
    """Returns the stems that say what the step is about."""
    return stems(title_of(recording, step)) - _EMPTY_WORDS
