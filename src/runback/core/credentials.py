"""Recognises credentials in headers, URLs and environment variables, so that none is stored."""

from __future__ import annotations

import re
from collections.abc import Container
from urllib.parse import quote, unquote

from blake3 import blake3

REDACTED = "RUNBACK-REDACTED"

GROUP_TOKEN = re.compile(
    r"rb1\.([1-9][0-9]{0,8})\.([0-9]{1,9})\.([0-9a-f]{12})\.([\w.~%-]+)", re.ASCII
)
"""The token that links two runs of a group. It looks like a credential, but only names a step."""

_SECRET_NAME = re.compile(
    r"(?:^|_)(?:auth|authori[sz]ation|bearer|jwt|sig|pass|pwd|session(?:_?id)?)$"
    r"|(?:api|access|secret|private|subscription|auth|app|license|functions|consumer|client|user)"
    r"_?key(?:_?id)?$"
    r"|(?:token|secret|passw(?:or)?d|credentials?|signature|cookie2?)$|^(?:x_)?key$|^appid$"
)
# Cursors look like credentials, but two pages must not come to match.
_CURSOR_NAME = re.compile(r"(?:page|next|continuation|cursor|sync|pagination|delta|skip)_?token$")
_AMBIGUOUS_NAME = re.compile(
    r"key|session(?:_?id)?|pass|appid"
    r"|(?!.*(?:access|refresh|auth|api|bearer|private|security|secret|csrf|^id)).*token"
)
_SECRET_VARIABLE = re.compile(r"_(?:key|pat)$|passphrase$|secret_key_base$")
_PLAIN_VARIABLE = re.compile(
    r"^pwd$|^desktop_session$|session_?id$|(?:^|_)(?:public|publishable|cache|idempotency|partition"
    r"|sort|object|s3|project|issue|ticket|record|row|foreign)_key$"
)
_USER_INFO = re.compile(r"(?<=://)[^/?#\s]*@")
_IN_PATH = re.compile(r"(?<=/bot)\d+:[\w-]+|(?<=hooks\.slack\.com/services/)[\w/]+")
_PARAMETER = re.compile(r"(?<=[?&#;])([^=&#?;\s]+)=([^&#\s]+)")
_URL = re.compile(r"://[^\s'\"<>]+|/[^\s'\"<>?]*\?[^\s'\"<>]+")
_IN_MESSAGE = re.compile(r"(?<=header value )b?'.*'|(?<=Bearer )[\w.~+/=-]{8,}")


def is_secret(name: str) -> bool:
    """Whether a header or query parameter of this name is a credential."""
    name = re.sub(r"\W+", "_", name.lower()).strip("_")
    return bool(_SECRET_NAME.search(name)) and not _CURSOR_NAME.search(name)


def is_secret_variable(name: str) -> bool:
    """Any value of such a variable matches any other, so one that names a thing must not count."""
    name = name.lower().rstrip("0123456789").rstrip("_")
    is_named_so = is_secret(name) or _SECRET_VARIABLE.search(name)
    return bool(is_named_so) and not _PLAIN_VARIABLE.search(name)


def scrub_url(url: str, known: Container[str] | None = None) -> str:
    """`?key=` may hold a credential or the name of a record. Given the values that are `known` to
    be credentials, any other leaves a fingerprint, so that two records do not come to match."""

    def parameter(found: re.Match[str]) -> str:
        name, value = unquote(found[1]), unquote(found[2])
        if value.startswith(REDACTED):
            # A replay puts a variable's name where its value was.
            is_variable = value.startswith(f"{REDACTED}~") and is_secret(name)
            return f"{found[1]}={REDACTED}" if is_variable else found[0]
        if not is_secret(name):
            inner = scrub_url(value, known) if "://" in value and value != found[2] else value
            return found[0] if inner == value else f"{found[1]}={quote(inner, safe='')}"
        if known is not None and _AMBIGUOUS_NAME.fullmatch(name.lower()) and value not in known:
            return f"{found[1]}={REDACTED}-{blake3(value.encode(errors='replace')).hexdigest(4)}"
        return f"{found[1]}={REDACTED}"

    url = _IN_PATH.sub(REDACTED, _USER_INFO.sub(f"{REDACTED}@", url, count=1))
    return _PARAMETER.sub(parameter, url)


def scrub_text(text: str) -> str:
    """The text without the credentials in its URLs, or in a header that it quotes."""
    return _IN_MESSAGE.sub(REDACTED, _URL.sub(lambda found: scrub_url(found[0]), text))
