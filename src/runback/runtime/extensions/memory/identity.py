"""Tells apart the objects on which a step is called, by hashes of their plain data.

The recorded result of `alice.pay(5)` must not be returned for `bob.pay(5)`. But an object also
holds much that rightly differs from one process to the next. So only small, plain attributes count,
and only if the step's code mentions them. Connections, caches, credentials and times never count.
"""

from __future__ import annotations

import datetime
import decimal
import enum
import functools
import re
import uuid
from collections.abc import Callable, Iterator
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

from runback.core.credentials import is_secret
from runback.core.values.hashing import digest_of
from runback.runtime.base.incidental import without_incidentals
from runback.runtime.extensions.memory import objects
from runback.runtime.state.run import RunContext

_MAX_DEPTH = 3
_MAX_FIELDS = 40
_MAX_ITEMS = 50
_PLAIN = (str, bytes, int, float, enum.Enum, PurePath, uuid.UUID, decimal.Decimal, datetime.date)
_CACHE_OR_CONNECTION = re.compile(
    r"cache|(^|_)(memo(i[sz]ed)?s|memoi[sz]ed|conn|connection|connected|pool|sock|socket)($|_)"
    r"|^_+memo$|^__"
)
_PROCESS_SPECIFIC = re.compile(
    r"(^|_)(pid|fd|port|timeout|deadline|expires|expiry|timestamp|started|created|t0)($|_)"
    r"|(^|_)(start_time|last_(call|request|time|used|seen))($|_)"
)
_RANDOM_PARTS = re.compile(r"(?<=[/\\])tmp\w{8}\b|(?<=127\.0\.0\.1:)\d+|(?<=localhost:)\d+")
"""The name of a temporary folder, and the port of a local server."""
_READS_EVERY_FIELD = {"asdict", "astuple", "model_dump", "model_dump_json", "vars", "__dict__"}


def plain_data(owners: dict[str, Any], names: set[str]) -> dict[str, Any]:
    """Returns the data that identifies these objects, by paths such as `self.account.id`.

    `names` are the attributes that the step's code mentions.
    """
    found: dict[str, Any] = {}
    reads_all = not names.isdisjoint(_READS_EVERY_FIELD)
    for label, owner in owners.items():
        fields = dict(_fields(label, owner, lambda name: reads_all or name in names, 0))
        if not fields:
            # The code passes the object on, or only uses its client. Its public strings then count.
            public = _fields(label, owner, lambda name: not name.startswith("_"), _MAX_DEPTH - 1)
            fields = {path: value for path, value in public if isinstance(value, str)}
        found |= fields
    return dict(sorted(found.items())[:_MAX_FIELDS])


def is_lasting(path: str, value: Any) -> bool:
    """Whether a field is a string or an id, as opposed to a counter or a flag."""
    return isinstance(value, str) or path.endswith((".id", "_id"))


def hashes_of(data: dict[str, Any], run: RunContext) -> dict[str, str]:
    """Returns the data as the fact `object` holds it.

    A field whose text has random parts gets a second hash, without those parts.
    """
    hashes = {}
    for path, value in data.items():
        exact = run.values.redactor.redact_text(text_of(value)).encode(errors="backslashreplace")
        if run.values.path_mapping:
            exact = run.values.path_mapping.to_original(exact)
        text = exact.decode(errors="replace")
        forms = dict.fromkeys((text, _RANDOM_PARTS.sub("", without_incidentals(text))))
        hashes[path] = " ".join(digest_of(form.encode())[1:5].hex() for form in forms)
    return hashes


def text_of(value: Any) -> str:
    """Returns a text that is the same for equal data in any process."""
    if isinstance(value, set | frozenset):
        return str(sorted(map(text_of, value)))
    if isinstance(value, list | tuple):
        return str([text_of(item) for item in value])
    return str(value) if isinstance(value, PurePath) else repr(value)


def _fields(
    path: str, value: Any, is_read: Callable[[str], bool], depth: int
) -> Iterator[tuple[str, Any]]:
    if _is_plain(value):
        yield path, value
    elif depth < _MAX_DEPTH:
        for name, member in _members(value, is_read, is_owner=depth == 0):
            if identifies(name):
                yield from _fields(f"{path}.{name}", member, is_read, depth + 1)


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, set, frozenset):
        is_small = 0 < len(value) <= _MAX_ITEMS
        return is_small and all(issubclass(type(item), _PLAIN) for item in list(value))
    return issubclass(type(value), _PLAIN)


def _members(
    value: Any, is_read: Callable[[str], bool], *, is_owner: bool
) -> list[tuple[str, Any]]:
    cls = type(value)
    if cls is dict:
        entries = list(value.items()) if len(value) <= _MAX_ITEMS else []
        return [(key, item) for key, item in entries if type(key) is str and key.isidentifier()]
    if issubclass(cls, type):
        return [("name", value.__qualname__)] if is_owner else []
    if not (objects.is_users_object(value) or cls is SimpleNamespace):
        return []
    if issubclass(cls, tuple):
        return list(zip(getattr(cls, "_fields", ()), value, strict=False))
    of_class: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        of_class |= {name: member for name, member in vars(base).items() if is_read(name)}
    attributes = {name: member for name, member in of_class.items() if _is_plain(member)}
    attributes |= objects.read_attributes(value)
    return [
        (name, member)
        for name, member in attributes.items()
        if is_read(name) and type(of_class.get(name)) is not functools.cached_property
    ]


@functools.lru_cache(maxsize=4096)
def identifies(name: str) -> bool:
    """Whether an attribute or a variable of this name may say which object this is."""
    lowered = name.lower()
    is_incidental = _CACHE_OR_CONNECTION.search(lowered) or _PROCESS_SPECIFIC.search(lowered)
    return not (is_incidental or is_secret(name))
