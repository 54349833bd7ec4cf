"""Credentials that can be told by their looks.

A wrong yes is not free: a run whose secret cannot be had again does not resume or fork. So each
shape needs its issuer's prefix, or the name of a field and a value that is no word.
"""

from __future__ import annotations

import base64
import re
from bisect import bisect_right
from functools import cache

from runback.core.credentials import REDACTED

_TOKEN = r"(?=(?:[\w.~+/=-]|\\+/)*\d)(?:[\w.~+/=-]|\\+/){12,}"
_QUOTE = r"""\\*["']"""
_SCHEME = "(?:(?:Bearer|Basic|Token) )"
_ISSUED = r"(?:proj|ant|or|svcacct|admin|lf|live|test)-[\w-]{12,}"
_RANDOM = r"(?=[\w-]*[A-Za-z0-9]{16}|[\w-]*\d{4})[\w-]{16,}"
_NAME = r"(?:[a-z]{1,14}\d{0,3}[_-])+[a-z]{1,14}\d{0,3}"
_VALUE = rf"{_QUOTE}\s*(?::|,(?!\s*{_QUOTE}{_NAME}{_QUOTE}))\s*{_QUOTE}"
"""After a comma comes the value of a pair, or else the next in a list of names."""


def _key(prefix: str, rest: str) -> str:
    """It starts a word, or follows an escaped line break."""
    return rf"({prefix}(?:(?<![A-Za-z0-9]{prefix})|(?<=\\[nrt]{prefix}))(?:{rest}))"


def _field(end: str, *starts: str, value: str = _TOKEN) -> str:
    before = "|".join(f"(?<=(?i:{start}){end})" for start in starts)
    return rf"{end}(?:{before}){_VALUE}(?i:{_SCHEME}?)({value}){_QUOTE}"


def _plain(length: int) -> str:
    return f"[A-Za-z0-9]{{{length},}}"


# A pattern is tried only where its sign occurs. Each starts with plain text, for which `re` has a
# search that is many times quicker than its general one.
_SHAPES = {
    "sk-": [_key("sk-", f"{_ISSUED}|{_RANDOM}")],
    "k_": [
        *(_key(kind, f"(?:live|test)_{_plain(16)}") for kind in ("sk_", "rk_")),
        _key("gsk_", _plain(16)),
    ],
    **{kind: [_key(kind, r"[A-Z0-9]{16}\b")] for kind in ("AKIA", "ASIA")},
    "AIza": [_key("AIza", r"[\w-]{30,}")],
    "gh": [rf"(gh[pous]_(?:(?<![A-Za-z0-9]gh._)|(?<=\\[nrt]gh._)){_plain(20)})"],
    "github_pat_": [_key("github_pat_", r"\w{22,}")],
    "glpat-": [_key("glpat-", r"[\w-]{20,}")],
    "hf_": [_key("hf_", _plain(30))],
    "xai-": [_key("xai-", _plain(30))],
    "xox": [_key("xox", "[abeprs]-[A-Za-z0-9-]{10,}")],
    "eyJ": [_key("eyJ", r"[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]{8,}")],
    "PRIVATE KEY": [
        r"(-----BEGIN[A-Z ]* PRIVATE KEY-----[\w\s\\+/=:,-]{32,9000}?-----END[A-Z ]*-+)"
    ],
    "://": [r"""://[^\s:/@"'\\]*:((?=[^\s@]*\d)[^\s/@"'\\{}<>$]{8,})@"""],
    "Bearer ": [rf"Bearer ({_TOKEN})"],
    "uthorization": [
        rf"uthorization(?:{_QUOTE})?\s*[:,]\s*(?:{_QUOTE})?{_SCHEME}([\w.~+/=-]{{12,}})",
        _field("uthorization", "a"),
    ],
    **{end: [_field(end, "api", "api[-_]")] for end in ("key", "Key", "KEY")},
    "_token": [_field("_token", "access", "refresh")],
    "_secret": [_field("_secret", "client")],
    "ookie": [_field("ookie", "c", value=r"""[\w.-]+=[^"'\\]{8,}""")],
}
_compiled = cache(lambda pattern: re.compile(pattern, re.ASCII))
_SHORTEST = 15
_BASIC = re.compile(r"Basic ((?:[A-Za-z0-9+/]{4}){2,}+(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?)")

_OPAQUE_NAME = r"(?:encrypted_(?:content|index|stdout)|[sS]ignature|b64_json)"
_OPAQUE_VALUE = r"(?!sk-)[\w+/=-]{64,}+"
_OPAQUE_FIELD = re.compile(rf"{_OPAQUE_NAME}(?:{_QUOTE}\s*:\s*|=){_QUOTE}({_OPAQUE_VALUE})")
_is_opaque_name = re.compile(rf"{_OPAQUE_NAME}$").search
_is_opaque_value = re.compile(_OPAQUE_VALUE).fullmatch
_NOISE = re.compile(r"[\w+/-]{48}", re.ASCII)


def is_opaque(field: str, value: str) -> bool:
    """Whether a provider has sealed or signed it, and wants it back exactly as it is."""
    return bool(_is_opaque_name(field) and _is_opaque_value(value))


class OpaqueFields:
    """The places of such values in a text that holds JSON."""

    def __init__(self, text: str) -> None:
        self._edges = [edge for found in _OPAQUE_FIELD.finditer(text) for edge in found.span(1)]

    def __contains__(self, place: int) -> bool:
        return bisect_right(self._edges, place) % 2 == 1


def credentials_in(text: str) -> list[str]:
    """In plain text, or in JSON."""
    if len(text) < _SHORTEST:
        return []
    patterns = [pattern for sign in _SHAPES if sign in text for pattern in _SHAPES[sign]]
    matches = [found for pattern in patterns for found in _compiled(pattern).finditer(text)]
    if not matches:
        return []
    opaque = OpaqueFields(text)
    return [
        found[1]
        for found in matches
        if not (REDACTED in found[1] or found.start(1) in opaque or _is_chance(found))
    ]


def _is_chance(found: re.Match[str]) -> bool:
    """Whether a key's prefix stands in the midst of base64, where every few letters turn up."""
    start = found.start(1)
    noise = _NOISE.fullmatch(found.string, max(start - 48, 0), start)
    if noise is None:
        return False
    return min(sum(map(str.isupper, noise[0])), sum(map(str.islower, noise[0]))) >= 8


def basic_logins(text: str) -> dict[str, str]:
    """The `user:password` behind each token of HTTP's Basic scheme."""
    logins = {}
    for token in _BASIC.findall(text) if "Basic " in text else ():
        login = base64.b64decode(token).decode(errors="surrogateescape")
        if ":" in login and login.isprintable():
            logins[token] = login
    return logins
