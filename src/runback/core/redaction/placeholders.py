"""What stands where a secret was. It has no character that JSON or a URL would escape."""

from __future__ import annotations

import base64
import re
from collections.abc import Iterator

from blake3 import blake3

from runback.core.codec import Tree, serialise
from runback.core.credentials import REDACTED
from runback.core.redaction.encodings import decoded_parts, spellings_of, unpack

PLACEHOLDER = re.compile(rf"({REDACTED}(?:-n?[0-9a-f]{{16}}|~[A-Za-z0-9_.]+~))")
NUMBER = f"{REDACTED}-n"
ENCODED_MARKS = spellings_of(REDACTED)
"""How a placeholder begins in base64 and in hex."""

_MARK_SIGNS = [spelling.characters[:12] for spelling in ENCODED_MARKS]
_BYTES = re.compile(rb'"\$runback":"(?:bytes|bytearray)","value":"([^"]*)"')
_MENTION = re.compile(rf"{REDACTED}(?:-n?[0-9a-f]{{16}}|~\w)", re.IGNORECASE)
_LETTERS = str.maketrans("0123456789", "ghijklmnop")
_LONGEST = 8192


def placeholder_for(secret: str | float) -> str:
    if isinstance(secret, str):
        return f"{REDACTED}-{blake3(secret.encode(errors='replace')).hexdigest(8)}"
    return NUMBER + blake3(serialise(secret)).hexdigest(8)


def variable_placeholder(name: str) -> str:
    return f"{REDACTED}~{re.sub(r'[^A-Za-z0-9_.]', '_', name)}~"


def placeholders(data: bytes) -> list[str]:
    return [found for text in _readings(data) for found in PLACEHOLDER.findall(text)]


def _readings(data: bytes) -> Iterator[str]:
    """An encoded value as text, and then whatever in it may hide a placeholder, decoded."""
    texts = [data.decode("latin-1")]
    for packed in _BYTES.findall(data):
        unpacked = unpack(base64.b64decode(packed))
        if unpacked.pack or has_encoded_mark(unpacked.text):
            texts.append(unpacked.text)
    for text in texts:
        yield text
        for spelling in ENCODED_MARKS:
            yield from decoded_parts(text, spelling)


def has_encoded_mark(text: str) -> bool:
    return any(sign in text for sign in _MARK_SIGNS)


def has_marker(text: str) -> bool:
    """Whether anything in a text was redacted, even if the agent has encoded it since."""
    return REDACTED in text or has_encoded_mark(text)


def with_readable_placeholders(text: str) -> str:
    """For reading as prose, where digits and capitals would pass for a number or an id."""

    def blank(found: re.Match[str]) -> str:
        return (
            f"[redacted {found[0].removeprefix(REDACTED).strip('-~').lower().translate(_LETTERS)}]"
        )

    return PLACEHOLDER.sub(blank, text) if REDACTED in text else text


def describe_lost_secret(placeholder: str) -> str:
    """Why a value cannot be had, for a gap."""
    if variable := re.search(r"~(\w+)", placeholder):
        return f"it held the value of {variable[1]}, which is not set"
    return "it held a secret that was redacted, and cannot be had again"


def has_placeholder(data: bytes) -> bool:
    """Whether it holds a placeholder, even one that an agent has encoded or put in lower case."""
    return any(_MENTION.search(text) for text in _readings(data))


def are_alike(one: Tree, other: Tree) -> bool:
    """Whether two values differ only in that one has a placeholder for what the other spells out.
    A secret is known from the moment that a rule finds it, which in a replay may be another."""
    if type(one) is not str:
        one, other = other, one
    if type(one) is str and type(other) in (int, float):
        return one == placeholder_for(other)
    if type(one) is not str or type(other) is not str or REDACTED not in one + other:
        return False
    while one != other:
        shared = _shared(one, other)
        one, other = one[shared:], other[shared:]
        if rests := _past_placeholder(one, other) or _past_placeholder(other, one):
            one, other = rests
        else:
            return False
    return True


def _shared(one: str, other: str) -> int:
    """How far the two agree, short of any placeholder in which they part."""
    at = 0
    for piece in PLACEHOLDER.split(one):
        if not other.startswith(piece, at):
            if PLACEHOLDER.fullmatch(piece):
                return at
            theirs = PLACEHOLDER.search(other, at)
            return theirs.start() if theirs and one.startswith(other[: theirs.start()]) else at
        at += len(piece)
    return at


def _variable(placeholder: str) -> str:
    """Without the name of its spelling, since one key has characters to escape and another none."""
    return placeholder.rstrip("~").partition(".")[0]


def _past_placeholder(redacted: str, plain: str) -> tuple[str, str] | None:
    if found := PLACEHOLDER.match(redacted):
        other = PLACEHOLDER.match(plain)
        if other and _variable(found[0]) == _variable(other[0]):
            return redacted[found.end() :], plain[other.end() :]
        hasher = blake3()
        for length, character in enumerate(plain[:_LONGEST], 1):
            if found[0].endswith(hasher.update(character.encode(errors="replace")).hexdigest(8)):
                return redacted[found.end() :], plain[length:]
    return None
