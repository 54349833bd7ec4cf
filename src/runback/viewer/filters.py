"""Reads the filter form, which the list of runs and the triage page share."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping
from dataclasses import replace
from urllib.parse import parse_qsl, urlencode

from runback.core.errors import Error
from runback.query import selection
from runback.query.selection import RunFilter

FIELDS = (
    *("q", "status", "failed", "score", "tag", "agent"),
    *("calling", "model", "thread", "since", "until", "limit"),
)
_MAX_TERMS = 20
_MAX_LENGTH = 500
_APOSTROPHE = re.compile(r"(?<=\w)'(?=\w)")


def asked_in(values: Mapping[str, str]) -> dict[str, str]:
    """Returns the fields that were filled in."""
    texts = {name: values.get(name, "").replace("\0", "").strip() for name in FIELDS}
    return {name: text[:_MAX_LENGTH] for name, text in texts.items() if text}


def pack(asked: Mapping[str, str], group: str = "") -> str:
    """Returns the parameter `among`, by which a run's page knows the list that led to it."""
    return urlencode({**asked, "group": group} if group else asked)


def unpack(among: str) -> tuple[dict[str, str], str]:
    """Returns the filter's fields, and the id of the triage group, if there is one."""
    values = dict(parse_qsl(among))
    return asked_in(values), values.get("group", "")


def run_filter(asked: Mapping[str, str]) -> RunFilter:
    """Returns the filter for the form's fields, or raises an `Error` for one that is not valid."""
    words, tags = terms(asked.get("q", ""))
    others, more_tags = terms(asked.get("tag", ""))
    if others:
        raise Error(f"{others[0]!r} is not a tag.", "Write it as name=value.")
    limit = asked.get("limit", "")
    if limit and not (limit.isdecimal() and 0 < int(limit) < 1 << 31):
        raise Error(f"{limit[:40]!r} is not a number of runs.", "Give a whole number from 1.")
    same = ("status", "calling", "model", "thread", "since", "until")
    wanted = selection.filter_of(
        {
            **{name: asked.get(name) for name in same},
            "name": asked.get("agent"),
            "score": [each for each in asked.get("score", "").split(",") if each.strip()],
            "failed": "failed" in asked,
            "limit": int(limit) if limit else None,
        }
    )
    return replace(wanted, words=tuple(words), tags=tags | more_tags)


def terms(search: str) -> tuple[list[str], dict[str, str]]:
    """Splits a search into words and `name=value` tags. Quotes keep a term with spaces whole."""
    # An apostrophe inside a word opens no quotation.
    plain = _APOSTROPHE.sub("\0", search).replace("“", '"').replace("”", '"')
    lexer = shlex.shlex(plain, posix=True)
    lexer.whitespace_split = True
    lexer.commenters = lexer.escape = ""
    try:
        found = [term.replace("\0", "'") for term in lexer]
    except ValueError:
        found = search.replace('"', " ").split()
    words = []
    tags = {}
    for term in filter(None, found[:_MAX_TERMS]):
        name, equals, value = term.partition("=")
        if name and equals and not name.endswith(" ") and "://" not in name:
            tags[name] = value
        else:
            words.append(term)
    return words, tags
