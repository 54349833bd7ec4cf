"""Recognises credentials in headers, URLs and environment variables, so that none is stored."""

from __future__ import annotations

import re
from collections.abc import Container
from functools import lru_cache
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
# A cursor looks like a credential. If it were redacted, the requests for two pages would match.
_CURSOR_NAME = re.compile(r"(?:page|next|continuation|cursor|sync|pagination|delta|skip)_?token$")
_AMBIGUOUS_NAME = re.compile(
    r"key|session(?:_?id)?|pass|appid"
    r"|(?!.*(?:access|refresh|auth|api|bearer|private|security|secret|csrf|^id)).*token"
)
_SECRET_VARIABLE = re.compile(r"_(?:key|pat)$|passphrase$|secret_key_base$|^aws_bearer_token_")
_PLAIN_VARIABLE = re.compile(
    r"^pwd$|^desktop_session$|session_?id$|(?:^|_)(?:public|publishable|cache|idempotency|partition"
    r"|sort|object|s3|project|issue|ticket|record|row|foreign)_key$"
)
_USER_INFO = re.compile(r"(?<=://)[^/?#\s]*@")
_SECRET_IN_PATH = re.compile(r"(?<=/bot)\d+:[\w-]+|(?<=hooks\.slack\.com/services/)[\w/]+")
_PARAMETER = re.compile(r"(?<=[?&#;])([^=&#?;\s]+)=([^&#\s]+)")
_URL = re.compile(r"://[^\s'\"<>]+|/[^\s'\"<>?]*\?[^\s'\"<>]+")
_SECRET_IN_MESSAGE = re.compile(r"(?<=header value )b?'.*'|(?<=Bearer )[\w.~+/=-]{8,}")


def is_secret(name: str) -> bool:
    """Whether a header or query parameter of this name is a credential."""
    name = re.sub(r"\W+", "_", name.lower()).strip("_")
    return bool(_SECRET_NAME.search(name)) and not _CURSOR_NAME.search(name)


@lru_cache(maxsize=1024)
def is_secret_variable(name: str) -> bool:
    """Whether an environment variable of this name holds a credential.

    After redaction, all values of such a variable match each other. So a variable that identifies
    something, such as `CACHE_KEY`, must not count.
    """
    name = name.lower().rstrip("0123456789").rstrip("_")
    if not is_secret(name) and not _SECRET_VARIABLE.search(name):
        return False
    return not _PLAIN_VARIABLE.search(name)


def scrub_url(url: str, known: Container[str] | None = None) -> str:
    """Returns the URL without its credentials.

    A parameter such as `?key=` may hold either a credential or the name of a record. If the values
    that are `known` to be credentials are given, any other value leaves a short fingerprint, so
    that the requests for two records do not match.
    """

    def scrub_parameter(match: re.Match[str]) -> str:
        raw_name, raw_value = match.groups()
        name, value = unquote(raw_name), unquote(raw_value)
        if value.startswith(REDACTED):
            # In a replay, a variable's placeholder may stand where the credential was.
            if value.startswith(f"{REDACTED}~") and is_secret(name):
                return f"{raw_name}={REDACTED}"
            return match[0]
        if not is_secret(name):
            # The value may be another URL, escaped, with credentials of its own.
            if "://" in value and value != raw_value:
                scrubbed = scrub_url(value, known)
                if scrubbed != value:
                    return f"{raw_name}={quote(scrubbed, safe='')}"
            return match[0]
        if known is not None and _AMBIGUOUS_NAME.fullmatch(name.lower()) and value not in known:
            return f"{raw_name}={REDACTED}-{blake3(value.encode(errors='replace')).hexdigest(4)}"
        return f"{raw_name}={REDACTED}"

    url = _SECRET_IN_PATH.sub(REDACTED, _USER_INFO.sub(f"{REDACTED}@", url, count=1))
    return _PARAMETER.sub(scrub_parameter, url)


def scrub_text(text: str) -> str:
    """Returns the text without the credentials in its URLs and in the headers that it quotes."""
    return _SECRET_IN_MESSAGE.sub(REDACTED, _URL.sub(lambda match: scrub_url(match[0]), text))
