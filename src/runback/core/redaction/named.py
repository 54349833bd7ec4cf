"""Credentials that only a name gives away: `"password": "…"`, `password=…` and the like.

Source code, schemas and documentation use the same names for things that are no secret. So a value
is left alone if it is a template, a description, a stock word or an expression.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Literal, NamedTuple

from runback.core.credentials import GROUP_TOKEN, REDACTED, is_secret_variable

Kind = Literal["password", "token", "cursor", ""]

_KINDS: dict[Kind, re.Pattern[str]] = {
    "password": re.compile(r"(?:passw(?:or)?d|passphrase|secret(?:_?(?:access_?)?key)?)$"),
    "cursor": re.compile(r"(?:page|next|continuation|cursor|sync|pagination)_?token$|cursor$"),
    "token": re.compile(
        r"(?:^|(?:access|refresh|auth|api|bearer|session|security|private|bot|^id)_?)token$"
    ),
}
_STOCK_WORDS = frozenset(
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
_VARIABLE = re.compile(r"[A-Za-z_.]+[,)]*")
_CALL = re.compile(r"[A-Za-z_][\w.]*[(\[]")

# Each starts with plain text, for which `re` has a quick search.
_ENDS_OF_NAMES = {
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


class Named(NamedTuple):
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


def fits(kind: Kind, value: str) -> bool:
    """Whether a value under a name of this kind is what the name suggests."""
    if not kind or REDACTED in value:
        return False
    if kind != "password":
        # A group's token only names a step, and a rollback has to read it again.
        return _TOKEN.fullmatch(value) is not None and GROUP_TOKEN.fullmatch(value) is None
    is_stock = value.lower() in _STOCK_WORDS or _TEMPLATE.fullmatch(value)
    return not (is_stock or _DESCRIPTION.match(value))


def is_password_in_pwd(name: str, value: str) -> bool:
    """A field named `pwd` holds either a password or the working directory."""
    return name == "pwd" and not _FOLDER.match(value) and fits("password", value)


def may_hold_named(encoded: str) -> bool:
    """For JSON, whose strings have to be looked at one by one if this is true."""
    if "@" in encoded and _IN_URL.search(encoded):
        return True
    if "curl " in encoded and _CURL.search(encoded):
        return True
    return any(_kind_in_text(name) for name, _ in _names(encoded))


def named_values(text: str) -> Iterator[Named]:
    for name, at in _names(text):
        kind = _kind_in_text(name)
        span = _value_after(text, name, at) if kind else None
        if span and fits(kind, text[span[0] : span[1]]):
            yield Named(name, kind, *span)
    for found in _IN_URL.finditer(text) if "@" in text else ():
        if found[1] != found[2] and fits("password", found[2]):
            yield Named("password", "password", *found.span(2))
    for option in _CURL.finditer(text) if "curl " in text else ():
        login = _LOGIN.match(text, option.end())
        if login and login[1] != login[2] and fits("password", login[2]):
            yield Named("password", "password", *login.span(2))


def _names(text: str) -> Iterator[tuple[str, int]]:
    """Each name that may be a credential's and that a value may follow, and where it ends."""
    for sign, end_of_name in _ENDS_OF_NAMES.items():
        if sign not in text:
            continue
        for found in _compiled(end_of_name).finditer(text):
            end = found.end()
            name = _NAME.search(text, max(end - 48, 0), end)
            if name and (text[end] != " " or name[1].startswith("--")):
                yield name[1], end


def _kind_in_text(name: str) -> Kind:
    if kind := kind_of(name):
        return kind
    if name in ("pwd", "Pwd", "PWD") or name.endswith(("_PASS", "_PWD", "PASSPHRASE")):
        return "password"
    return "token" if name.isupper() and is_secret_variable(name) else ""


def _value_after(text: str, name: str, at: int) -> tuple[int, int] | None:
    is_option = name.startswith("--")
    before = text[max(at - len(name) - 80, 0) : at - len(name)]
    if name.lower() == "pwd" and not before.endswith((";", "; ")):
        # Outside a connection string, this may be the working directory.
        field = _FIELD.match(text, at)
        return field.span("value") if field and is_password_in_pwd(name, field["value"]) else None
    if name == "token" and before.endswith(("?", "&")):
        return None  # In a link, this is as likely to name a page or a download.
    if quoted := _FIELD.match(text, at) or (is_option and _NEXT_ARGUMENT.match(text, at)):
        return quoted.span("value")
    bare = _BARE.match(text, at)
    if bare is None or _CALL.match(bare["value"]):
        return None
    start, value = bare.start("value"), bare["value"]
    if bare[1] == "=":
        is_setting = _AFTER_A_SETTING.search(before) or _BEFORE_A_SETTING.match(text, bare.end())
        is_literal = is_setting or name.isupper() or is_option or not _VARIABLE.fullmatch(value)
    elif bare[1] == ": ":
        is_literal = bool(_END_OF_LINE.match(text, bare.end())) and not _VARIABLE.fullmatch(value)
    else:
        is_literal = not _VARIABLE.fullmatch(value) and not value.startswith("-")
    return (start, start + len(value.rstrip(",.)"))) if is_literal else None
