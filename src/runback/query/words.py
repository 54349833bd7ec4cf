"""Splits text into the words that a search compares, and a search into its phrases.

The databases index these words and never split text themselves, because their tokenisers disagree
about addresses, numbers and scripts. This module alone decides what matches.
"""

from __future__ import annotations

import re
import unicodedata
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import pairwise

from blake3 import blake3

from runback.core.errors import Error

MAX_SEARCH_WORDS = 200
_LONGEST_WORD = 64
_SNIPPET_BEFORE, _SNIPPET_LENGTH = 40, 160
_PART_LENGTH = 100_000
_BOUNDARY = re.compile("[ \n,.。]")
_QUOTE = re.compile('["“”]')
_UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR")


class _Separators(dict[int, str]):
    """A table for `str.translate` that leaves only words and the spaces between them."""

    def __missing__(self, code: int) -> str:
        character = chr(code)
        name = unicodedata.name(character, "")
        if unicodedata.category(character)[0] not in "LNM" or name.startswith("VARIATION"):
            self[code] = " "
        elif name.startswith(_UNSPACED_SCRIPTS):
            self[code] = f" {character} "
        else:
            self[code] = character
        return self[code]


_SEPARATORS = _Separators()
_ASCII_SEPARATORS = bytes(code if chr(code).isalnum() else ord(" ") for code in range(256)).lower()
"""The same table for ASCII, which also changes letters to lower case."""


def words_of(text: str) -> list[str]:
    """Returns the runs of letters and digits in a text, in lower case.

    In a script that is written without spaces, each character is a word. A very long word becomes
    its hash, since the databases limit a word's length.
    """
    if text.isascii():
        words = text.encode().translate(_ASCII_SEPARATORS).decode().split()
    else:
        # Symbols go first, or the normal form would turn a sign such as ™ into letters.
        spaced = unicodedata.normalize("NFC", text).translate(_SEPARATORS)
        words = unicodedata.normalize("NFKC", spaced).casefold().translate(_SEPARATORS).split()
    if max(map(len, words), default=0) <= _LONGEST_WORD:
        return words
    return [word if len(word) <= _LONGEST_WORD else digest_of(word) for word in words]


def joined_words(text: str) -> str:
    """Returns the words of a text of any length, with a space between them."""
    return " ".join(filter(None, (" ".join(words_of(part)) for part in parts_of(text))))


def parts_of(text: str) -> Iterator[str]:
    """Cuts a long text between words, since a list of all its words would be far larger."""
    start = 0
    while boundary := _BOUNDARY.search(text, start + _PART_LENGTH):
        yield text[start : boundary.start()]
        start = boundary.start()
    yield text[start:]


def digest_of(text: str) -> str:
    """Returns a single word that stands for exactly this text."""
    return blake3(text.encode(errors="replace")).hexdigest(16)


def phrases_of(search: str) -> list[str]:
    """Returns what a run must hold to match a search: phrases, with a space between their words.

    Text in double quotes is one phrase. So is each other piece between spaces, such as `a@b.org`.

    Raises:
        Error: The search has no word, or too many.
    """
    pieces: list[str] = []
    for index, part in enumerate(_QUOTE.split(search)):
        is_quoted = index % 2 == 1
        pieces += [part] if is_quoted else part.split()
    phrases = [words for words in map(words_of, pieces) if words]
    if not phrases:
        raise Error(
            f"There is no word to search for in {search[:80]!r}.",
            "Give `search=` letters or digits. Punctuation and symbols are not searched.",
        )
    if sum(map(len, phrases)) > MAX_SEARCH_WORDS:
        raise Error(f"A search can have up to {MAX_SEARCH_WORDS} words.", "Shorten `search=`.")
    return [" ".join(words) for words in phrases]


def holds(words: str, phrase: str) -> bool:
    """Whether the phrase occurs among these words, which have a space between them."""
    return f" {phrase} " in f" {words} "


def relevance(words: str, phrases: Sequence[str]) -> tuple[bool, int]:
    """Ranks a text: first by holding the search as it was typed, then by its count of phrases."""
    return holds(words, " ".join(phrases)), sum(holds(words, phrase) for phrase in phrases)


def snippet_of(text: str, phrases: Sequence[str]) -> str:
    """Returns one line of the text, from shortly before the best match of a search."""
    text = " ".join(_around_match(text, phrases).split())
    words = f" {' '.join(words_of(text))} "
    places = (words.find(f" {phrase} ") for phrase in (" ".join(phrases), *phrases))
    place = next((place for place in places if place >= 0), 0)
    words_before = words.count(" ", 0, place)
    # Changing the case can change the length, so the match is found by counting words.
    match = bisect_left(range(len(text)), True, key=lambda n: _count(text[:n]) > words_before)
    start = 0
    if match > _SNIPPET_BEFORE:
        space = text.find(" ", match - _SNIPPET_BEFORE, match)
        start = space + 1 if space >= 0 else match - _SNIPPET_BEFORE
    end = start + _SNIPPET_LENGTH
    opening = "…" if start else ""
    closing = "…" if end < len(text) else ""
    return opening + text[start:end] + closing


def _around_match(text: str, phrases: Sequence[str]) -> str:
    """Returns the part of a long text that matches best, together with its neighbours."""
    parts = list(parts_of(text))
    if len(parts) == 1:
        return text
    ranks = [relevance(" ".join(words_of(one + other)), phrases) for one, other in pairwise(parts)]
    best = ranks.index(max(ranks))
    return "".join(parts[best : best + 3])


def _count(text: str) -> int:
    return len(words_of(text))
