"""Recognises credentials by the name before them, as in `"password": "..."` and `password=...`.

Source code, schemas and documentation use the same names for things that are not secrets. So a
value is left alone if it is a template, a description, a common word or an expression.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Literal, NamedTuple

from runback.core.credentials import GROUP_TOKEN, REDACTED, is_secret_variable
from runback.core.redaction.spans import Span

Kind = Literal["password", "token", "cursor", ""]
"""What a name suggests about its value. A cursor looks like a token, but is not a secret."""

_KINDS: dict[Kind, re.Pattern[str]] = {
    "password": re.compile(r"(?:passw(?:or)?d|passphrase|secret(?:_?(?:access_?)?key)?)$"),
    "cursor": re.compile(r"(?:page|next|continuation|cursor|sync|pagination)_?token$|cursor$"),
    "token": re.compile(
        r"(?:^|(?:access|refresh|auth|api|bearer|session|security|private|bot|^id)_?)token$"
    ),
}
_COMMON_WORDS = frozenset(
    """password passwd pass pwd secret changeme admin root user guest test example default
    postgres mysql redis string str text hidden masked redacted required optional unknown
    true false yes no none null undefined""".split()  # noqa: SIM905
)
_TEMPLATE = re.compile(
    r"[*•xX.\s]*|\$[A-Z_]+|\$[a-z_]+|\$\d|\$?\{.*\}|\$\(.*|<.*>|\[.*\]|%s|%\(\w+\)s|%\w+%|\?"
    r"|(?i:your[_ -].*)"
)
_DESCRIPTION = re.compile(r"(?i)(?=.* )(?:.*\b)?(?:passwords?|secrets?|field|required)\b(?![_-])")
_TOKEN = re.compile(r"(?!0x)(?=.*\d)(?=.*[A-Za-z])(?:[\w.~+/=|:-]|\\+/){16,}", re.ASCII)
_IDENTIFIER = re.compile(r"[A-Za-z_.]+[,)]*")
_CALL = re.compile(r"[A-Za-z_][\w.]*[(\[]")

# Maps a keyword to a pattern for the end of a name. Each pattern starts with literal text, for
# which `re` has a much faster search. The first letter is left out, so that either case matches.
_NAME_ENDINGS = {
    "assw": "assw(?:or)?d",
    "ASSW": "ASSW(?:OR)?D",
    "assphrase": "assphrase",
    "ecret": "ecret(?:_?(?:[aA]ccess_?)?[kK]ey)?",
    "ECRET": "ECRET",
    "oken": "oken",
    "OKEN": "OKEN",
    "ursor": "ursor",
    "wd=": "wd",
    'pwd"': "pwd",
    "pwd\\": "pwd",
    "WD=": "WD",
    "PASS": "PASS(?:PHRASE)?",
    "_KEY": "_KEY",
}
KEYWORDS = ("://", "curl ", *_NAME_ENDINGS)
"""This module finds nothing in a text that holds none of these."""

_BEFORE_A_VALUE = r"""(?=",\{"value":"|\\*["']\s*[:,]\s*\\*["']|=|:? \S)"""
_compiled = cache(lambda end: re.compile(end + _BEFORE_A_VALUE))
_NAME = re.compile(r"(?:\\[nrt])?([\w-]*)\Z", re.ASCII)
_QUOTED = r"""(?P<quote>\\*["'])(?!(?P=quote))(?P<value>.{1,512}?)(?<!\\)(?P=quote)"""
_FIELD = re.compile(rf"""(?:\\*["']\s*:\s*|=){_QUOTED}""")
_NEXT_ARGUMENT = re.compile(rf"""(?:\\*["']\s*,\s*| ){_QUOTED}""")
_BARE = re.compile(r"""(=|: | )(?P<value>[^\s;&"'`\\=][^\s;&"'`\\]{0,511})""")
_AFTER_A_SETTING = re.compile(r"(?:[;?&]|; |\w=[^\s,]+ )\Z")
_BEFORE_A_SETTING = re.compile(r"[;& ][\w ]{1,24}=")
_END_OF_LINE = re.compile(r"\r?\n|\\+[rn]|\Z")
_IN_URL = re.compile(r"""://([^\s:/@"'\\]*):([^\s/@"'\\]{1,512})@""")
_CURL = re.compile(r"curl (?:[^\n|;]{0,300}? )?(?:-u ?|--user[ =])")
_LOGIN = re.compile(r"""\\*["']?([^\s:"'\\]+):([^\s"'`\\]{1,512})""")
_FOLDER = re.compile(r"[.~]|.*[/\\]")


class NamedValue(NamedTuple):
    """A name, and the span of the value that follows the name."""

    name: str
    kind: Kind
    start: int
    end: int


@lru_cache(maxsize=4096)
def kind_of(name: str) -> Kind:
    name = name.lower().replace("-", "_").lstrip("_")
    for kind, pattern in _KINDS.items():
        if pattern.search(name):
            return kind
    return ""


def is_plausible(kind: Kind, value: str) -> bool:
    """Whether a value under a name of this kind is what the name suggests."""
    if not kind or REDACTED in value:
        return False
    if kind != "password":
        # A group's token only names a step, and a rollback has to be able to read it.
        return _TOKEN.fullmatch(value) is not None and GROUP_TOKEN.fullmatch(value) is None
    if value.lower() in _COMMON_WORDS:
        return False
    return not _TEMPLATE.fullmatch(value) and not _DESCRIPTION.match(value)


def is_password_in_pwd(name: str, value: str) -> bool:
    """A field named `pwd` holds either a password or the working directory."""
    return name == "pwd" and not _FOLDER.match(value) and is_plausible("password", value)


def may_hold_named_value(encoded: str) -> bool:
    """A quick test of JSON text. If it is true, the strings have to be searched one by one."""
    if "@" in encoded and _IN_URL.search(encoded):
        return True
    if "curl " in encoded and _CURL.search(encoded):
        return True
    return next(_credential_names(encoded), None) is not None


def named_values(text: str) -> Iterator[NamedValue]:
    for name, kind, name_end in _credential_names(text):
        span = _value_after(text, name, name_end)
        if span and is_plausible(kind, text[span[0] : span[1]]):
            yield NamedValue(name, kind, *span)
    for login in _logins(text):
        user, password = login.groups()
        if user != password and is_plausible("password", password):
            yield NamedValue("password", "password", *login.span(2))


def _logins(text: str) -> Iterator[re.Match[str]]:
    """Finds each `user:password` in a URL or in a curl command."""
    if "@" in text:
        yield from _IN_URL.finditer(text)
    if "curl " in text:
        for option in _CURL.finditer(text):
            if login := _LOGIN.match(text, option.end()):
                yield login


def _credential_names(text: str) -> Iterator[tuple[str, Kind, int]]:
    """Yields each credential's name that a value may follow, with its kind and its end."""
    for keyword, pattern in _NAME_ENDINGS.items():
        if keyword not in text:
            continue
        for ending in _compiled(pattern).finditer(text):
            end = ending.end()
            match = _NAME.search(text, max(end - 48, 0), end)
            if match is None:
                continue
            name = match[1]
            # Only a command's option is separated from its value by a space alone.
            if text[end] == " " and not name.startswith("--"):
                continue
            if kind := _kind_in_text(name):
                yield name, kind, end


def _kind_in_text(name: str) -> Kind:
    if kind := kind_of(name):
        return kind
    if name in ("pwd", "Pwd", "PWD") or name.endswith(("_PASS", "_PWD", "PASSPHRASE")):
        return "password"
    return "token" if name.isupper() and is_secret_variable(name) else ""


def _value_after(text: str, name: str, name_end: int) -> Span | None:
    """Returns the span of the literal value that follows a name, if there is one."""
    name_start = name_end - len(name)
    before = text[max(name_start - 80, 0) : name_start]
    quoted = _FIELD.match(text, name_end)
    if name.lower() == "pwd" and not before.endswith((";", "; ")):
        # Outside a connection string, this may be the working directory.
        if quoted and is_password_in_pwd(name, quoted["value"]):
            return quoted.span("value")
        return None
    if name == "token" and before.endswith(("?", "&")):
        # In a link, this is just as likely to identify a page or a download.
        return None
    if quoted is None and name.startswith("--"):
        quoted = _NEXT_ARGUMENT.match(text, name_end)
    if quoted:
        return quoted.span("value")
    bare = _BARE.match(text, name_end)
    if bare is None or not _is_literal(bare, name, before):
        return None
    start = bare.start("value")
    return start, start + len(bare["value"].rstrip(",.)"))


def _is_literal(bare: re.Match[str], name: str, before: str) -> bool:
    """Whether an unquoted value is data, rather than code such as `password=args.password`."""
    separator, value = bare.groups()
    if _CALL.match(value):
        return False
    is_identifier = _IDENTIFIER.fullmatch(value) is not None
    if separator == ": ":
        return not is_identifier and _END_OF_LINE.match(bare.string, bare.end()) is not None
    if separator == " ":
        return not is_identifier and not value.startswith("-")
    if not is_identifier or name.isupper() or name.startswith("--"):
        return True
    # A word is still a literal among other settings, as in a connection string.
    return bool(_AFTER_A_SETTING.search(before) or _BEFORE_A_SETTING.match(bare.string, bare.end()))
