"""The text that replaces a secret. It has no character that JSON or a URL would escape.

    RUNBACK-REDACTED~OPENAI_API_KEY~       the value of an environment variable
    RUNBACK-REDACTED~DB_PASSWORD.url~      the same, escaped for a URL
    RUNBACK-REDACTED-0123456789abcdef      any other string, by its fingerprint
    RUNBACK-REDACTED-n0123456789abcdef     a number, by its fingerprint

The common start is called the marker.
"""

from __future__ import annotations

import base64
import re
from collections.abc import Iterator

from blake3 import blake3

from runback.core.credentials import REDACTED
from runback.core.redaction.encodings import decoded_parts, decompress, encoded_forms
from runback.core.values.nodes import Tree, serialise

PLACEHOLDER = re.compile(rf"({REDACTED}(?:-n?[0-9a-f]{{16}}|~[A-Za-z0-9_.]+~))")
NUMBER_PREFIX = f"{REDACTED}-n"
ENCODED_MARKERS = encoded_forms(REDACTED)
"""How the marker looks in base64 and in hex."""

_ENCODED_MARKER_KEYWORDS = [form.characters[:12] for form in ENCODED_MARKERS]
MARKER_KEYWORDS = (REDACTED, *_ENCODED_MARKER_KEYWORDS)

_BYTES_NODE = re.compile(rb'"\$runback":"(?:bytes|bytearray)","value":"(?!RUNBACK-)([^"]*)"')
_PLACEHOLDER_IN_ANY_CASE = re.compile(rf"{REDACTED}(?:-n?[0-9a-f]{{16}}|~\w)", re.IGNORECASE)
_DIGITS_TO_LETTERS = str.maketrans("0123456789", "ghijklmnop")
_MAX_SECRET_LENGTH = 8192


def placeholder_for(secret: str | float) -> str:
    if isinstance(secret, str):
        return f"{REDACTED}-{blake3(secret.encode(errors='replace')).hexdigest(8)}"
    return NUMBER_PREFIX + blake3(serialise(secret)).hexdigest(8)


def variable_placeholder(name: str) -> str:
    return f"{REDACTED}~{re.sub(r'[^A-Za-z0-9_.]', '_', name)}~"


def placeholders(data: bytes) -> list[str]:
    """Lists the placeholders in an encoded value, including those in base64 and hex."""
    return [found for text in _searchable_texts(data) for found in PLACEHOLDER.findall(text)]


def has_placeholder(data: bytes) -> bool:
    """Whether an encoded value holds a placeholder, even if the agent encoded or lower-cased it."""
    return any(map(_PLACEHOLDER_IN_ANY_CASE.search, _searchable_texts(data)))


def _searchable_texts(data: bytes) -> Iterator[str]:
    """Yields an encoded value as text, and the decoded form of each part that may hide a marker."""
    texts = [data.decode("latin-1")]
    for encoded in _BYTES_NODE.findall(data):
        text, compress = decompress(base64.b64decode(encoded))
        if compress or has_encoded_marker(text):
            texts.append(text)
    for text in texts:
        yield text
        for form in ENCODED_MARKERS:
            if form.search(text):
                yield from decoded_parts(text, form)


def has_marker(text: str) -> bool:
    """Whether anything in a text was redacted, even if the agent has since encoded it."""
    return any(map(text.__contains__, MARKER_KEYWORDS))


def has_encoded_marker(text: str) -> bool:
    return any(map(text.__contains__, _ENCODED_MARKER_KEYWORDS))


def with_readable_placeholders(text: str) -> str:
    """Rewrites placeholders without digits and capitals, which would pass for numbers or ids."""
    if REDACTED not in text:
        return text

    def readable(match: re.Match[str]) -> str:
        name = match[0].removeprefix(REDACTED).strip("-~")
        return f"[redacted {name.lower().translate(_DIGITS_TO_LETTERS)}]"

    return PLACEHOLDER.sub(readable, text)


def describe_lost_secret(placeholder: str) -> str:
    """Says why a value with this placeholder cannot be restored, as the reason for a gap."""
    if variable := re.search(r"~(\w+)", placeholder):
        return f"it held the value of {variable[1]}, which is not set"
    return "it held a secret that was redacted and cannot be recovered"


def differ_only_by_redaction(left: Tree, right: Tree) -> bool:
    """Whether two values differ only where one has a placeholder and the other has its secret.

    A secret is redacted from the moment that a rule finds it. In a replay, that moment may be
    earlier or later than in the recording.
    """
    if type(left) is not str:
        left, right = right, left
    if type(left) is not str:
        return False
    if type(right) in (int, float):
        return left == placeholder_for(right)
    if type(right) is not str or REDACTED not in left + right:
        return False
    while left != right:
        common = _common_start(left, right)
        left, right = left[common:], right[common:]
        remainders = _skip_secret(left, right) or _skip_secret(right, left)
        if remainders is None:
            return False
        left, right = remainders
    return True


def _common_start(left: str, right: str) -> int:
    """How far the texts agree. The result never lies inside a placeholder."""
    offset = 0
    for piece in PLACEHOLDER.split(left):
        if right.startswith(piece, offset):
            offset += len(piece)
            continue
        if not PLACEHOLDER.fullmatch(piece):
            in_right = PLACEHOLDER.search(right, offset)
            if in_right and left.startswith(right[: in_right.start()]):
                return in_right.start()
        break
    return offset


def _skip_secret(redacted: str, plain: str) -> tuple[str, str] | None:
    """If `redacted` starts with a placeholder and `plain` with its secret, returns what follows."""
    placeholder = PLACEHOLDER.match(redacted)
    if placeholder is None:
        return None
    remainder = redacted[placeholder.end() :]
    other = PLACEHOLDER.match(plain)
    if other and _without_escaping(placeholder[0]) == _without_escaping(other[0]):
        return remainder, plain[other.end() :]
    # The secret's length is unknown, so each prefix is tried against the fingerprint.
    hasher = blake3()
    for length, character in enumerate(plain[:_MAX_SECRET_LENGTH], 1):
        hasher.update(character.encode(errors="replace"))
        if placeholder[0].endswith(hasher.hexdigest(8)):
            return remainder, plain[length:]
    return None


def _without_escaping(placeholder: str) -> str:
    """Drops a suffix such as `.url`. Whether a key needs escaping depends on the key's value."""
    return placeholder.rstrip("~").partition(".")[0]
