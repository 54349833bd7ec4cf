"""Recognises credentials by their shape, such as `sk-...` keys, JWTs and `Bearer` tokens.

A false positive has a cost, because a run cannot be resumed or forked if a redacted value cannot be
restored. So each shape requires either an issuer's prefix, or a field's name together with a value
that is not an ordinary word.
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
_LABELLED_KEY = r"(?:proj|ant|or|svcacct|admin|lf|live|test)-[\w-]{12,}"
_RANDOM_KEY = r"(?=[\w-]*[A-Za-z0-9]{16}|[\w-]*\d{4})[\w-]{16,}"
_FIELD_NAME = r"(?:[a-z]{1,14}\d{0,3}[_-])+[a-z]{1,14}\d{0,3}"
_SEPARATOR = rf"{_QUOTE}\s*(?::|,(?!\s*{_QUOTE}{_FIELD_NAME}{_QUOTE}))\s*{_QUOTE}"
"""Separates a name from its value. A comma counts, unless another field's name follows it."""


def _key(prefix: str, rest: str) -> str:
    """A pattern for a key whose prefix starts a word or follows an escaped line break."""
    return rf"({prefix}(?:(?<![A-Za-z0-9]{prefix})|(?<=\\[nrt]{prefix}))(?:{rest}))"


def _field(end: str, *starts: str, value: str = _TOKEN) -> str:
    """A pattern for the value of a field whose name is one of `starts`, followed by `end`."""
    before = "|".join(f"(?<=(?i:{start}){end})" for start in starts)
    return rf"{end}(?:{before}){_SEPARATOR}(?i:{_SCHEME}?)({value}){_QUOTE}"


def _alphanumeric(length: int) -> str:
    return f"[A-Za-z0-9]{{{length},}}"


# A pattern is tried only on a text that holds its keyword. Each pattern starts with literal text,
# for which `re` has a much faster search.
_SHAPES = {
    "sk-": [_key("sk-", f"{_LABELLED_KEY}|{_RANDOM_KEY}")],
    "k_": [
        *(_key(kind, f"(?:live|test)_{_alphanumeric(16)}") for kind in ("sk_", "rk_")),
        _key("gsk_", _alphanumeric(16)),
    ],
    **{kind: [_key(kind, r"[A-Z0-9]{16}\b")] for kind in ("AKIA", "ASIA")},
    "AIza": [_key("AIza", r"[\w-]{30,}")],
    **{kind: [_key(kind, _alphanumeric(20))] for kind in ("ghp_", "gho_", "ghu_", "ghs_")},
    "github_pat_": [_key("github_pat_", r"\w{22,}")],
    "glpat-": [_key("glpat-", r"[\w-]{20,}")],
    "hf_": [_key("hf_", _alphanumeric(30))],
    "xai-": [_key("xai-", _alphanumeric(30))],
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
KEYWORDS = (*_SHAPES, "Basic ")
"""This module finds nothing in a text that holds none of these."""

_compiled = cache(lambda pattern: re.compile(pattern, re.ASCII))
_MIN_CREDENTIAL_LENGTH = 15
_BASIC_TOKEN = re.compile(
    r"Basic ((?:[A-Za-z0-9+/]{4}){2,}+(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?)"
)

_OPAQUE_NAME = r"(?:encrypted_(?:content|index|stdout)|[sS]ignature|b64_json)"
_OPAQUE_VALUE = r"(?!sk-)[\w+/=-]{64,}+"
_OPAQUE_FIELD = re.compile(rf"{_OPAQUE_NAME}(?:{_QUOTE}\s*:\s*|=){_QUOTE}({_OPAQUE_VALUE})")
_is_opaque_name = re.compile(rf"{_OPAQUE_NAME}$").search
_is_opaque_value = re.compile(_OPAQUE_VALUE).fullmatch
_BASE64_RUN = re.compile(r"[\w+/-]{48}", re.ASCII)


def is_opaque(field: str, value: str) -> bool:
    """Whether a provider encrypted or signed the value, and so needs it back unchanged."""
    return bool(_is_opaque_name(field) and _is_opaque_value(value))


class OpaqueFields:
    """The offsets that lie inside opaque values, in a text that holds JSON."""

    def __init__(self, text: str) -> None:
        self._edges = [edge for match in _OPAQUE_FIELD.finditer(text) for edge in match.span(1)]

    def __contains__(self, offset: int) -> bool:
        return bisect_right(self._edges, offset) % 2 == 1


def credentials_in(text: str) -> list[str]:
    """Returns the credentials in a plain text or in JSON."""
    if len(text) < _MIN_CREDENTIAL_LENGTH:
        return []
    matches: list[re.Match[str]] = []
    for keyword, patterns in _SHAPES.items():
        if keyword in text:
            for pattern in patterns:
                matches += _compiled(pattern).finditer(text)
    if not matches:
        return []
    opaque = OpaqueFields(text)
    return [
        match[1]
        for match in matches
        if not (REDACTED in match[1] or match.start(1) in opaque or _is_inside_base64(match))
    ]


def _is_inside_base64(match: re.Match[str]) -> bool:
    """Whether a key's prefix is in the middle of base64, where it can occur by chance."""
    start = match.start(1)
    preceding = _BASE64_RUN.fullmatch(match.string, max(start - 48, 0), start)
    if preceding is None:
        return False
    upper_count = sum(map(str.isupper, preceding[0]))
    lower_count = sum(map(str.islower, preceding[0]))
    return upper_count >= 8 and lower_count >= 8


def basic_logins(text: str) -> dict[str, str]:
    """The `user:password` behind each token of HTTP's Basic scheme."""
    if "Basic " not in text:
        return {}
    logins = {}
    for token in _BASIC_TOKEN.findall(text):
        login = base64.b64decode(token).decode(errors="surrogateescape")
        if ":" in login and login.isprintable():
            logins[token] = login
    return logins
