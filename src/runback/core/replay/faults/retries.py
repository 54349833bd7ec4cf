"""Recognises a retry, whose input may have a fresh key, id, time or count of attempts."""

from __future__ import annotations

import re
from collections.abc import Iterator

from runback.core.codec import Tree
from runback.core.compare.difference import canonical, first_difference
from runback.core.compare.varying_text import stable_part

_KEY = (
    r"[\w-]*(?:idempot|dedup)[\w-]*|idem(?:_?key)?|key|nonce|client_?(?:token|ref|reference)"
    r"|(?:payment|charge|refund|transfer|transaction|txn|retry|unique)_?key"
    r"|(?:client_?)?(?:request|operation|op|call)[_-]?(?:id|key|token)"
)
_KEY_FIELD = re.compile(_KEY, re.IGNORECASE)
_KEY_IN_FORM = re.compile(rf"(?:^|&)(?:{_KEY})=([^&]+)", re.IGNORECASE)
_FRESH_FIELD = re.compile(
    rf"(?:^|[.\[\"])(?:{_KEY}|[\w-]*(?:attempt|retry|retries|timestamp)[\w-]*|timeout)[\"\]]*$",
    re.IGNORECASE,
)
_RANDOM_OR_TIME = re.compile(
    r"(?<![0-9a-z])(?=[a-f]*\d)(?=\d*[a-f])[0-9a-f]{8,}(?![0-9a-z])|(?<!\d)1\d{9,18}(?:\.\d+)?"
    r"|\d\d%3A\d\d%3A\d\d(?:\.\d+)?"
)
_CLOCK_SCALES = (1, 1e3, 1e6, 1e9)
_YEARS_2020_TO_2060 = (1.58e9, 2.84e9)


def is_same_request(recorded: Tree, asked: Tree) -> bool:
    """Whether two inputs differ only in what a retry draws afresh."""
    return first_difference(recorded, asked, (), _is_fresh) is None


def _is_fresh(path: str, recorded: Tree, asked: Tree) -> bool:
    is_plain_key = path.rpartition(".")[2] == "key"
    if _FRESH_FIELD.search(path) and not is_plain_key:
        return True
    if type(recorded) is str and type(asked) is str:
        return _stable(recorded) == _stable(asked)
    if is_plain_key:
        # A field named `key` may as well say which record is meant, unless one side lacks it.
        return type(recorded) is not type(asked)
    return _is_timestamp(recorded) and _is_timestamp(asked)


def _stable(text: str) -> str:
    return _RANDOM_OR_TIME.sub("*", stable_part(_KEY_IN_FORM.sub("", text)))


def _is_timestamp(value: Tree) -> bool:
    if type(value) not in (int, float):
        return False
    earliest, latest = _YEARS_2020_TO_2060
    return any(earliest * scale < value < latest * scale for scale in _CLOCK_SCALES)


def key_among(arguments: Tree) -> str | None:
    """Returns the idempotency key in a call's arguments, a request's body or its query, if any."""
    keys = list(_keys(arguments, depth=3))
    return canonical(keys).decode() if keys else None


def _keys(tree: Tree, depth: int) -> Iterator[Tree]:
    if type(tree) is str:
        yield from _KEY_IN_FORM.findall(tree)
    elif type(tree) is dict and depth:
        for name, value in sorted(tree.items()):
            if not _KEY_FIELD.fullmatch(name):
                yield from _keys(value, depth - 1)
            elif value:
                yield value
