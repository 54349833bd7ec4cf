"""Values to bytes. Encoding never raises: it runs inside the user's agent."""

from __future__ import annotations

from math import isfinite
from typing import Any

import msgspec

from runback.core.codec.classes import has_finaliser, name_of
from runback.core.codec.decode import Decoder, Undecodable
from runback.core.codec.instances import FAMILIES
from runback.core.codec.standard_types import BY_TYPE
from runback.core.credentials import scrub_text
from runback.core.values.nodes import (
    TAG,
    UNSTORABLE,
    Encoded,
    Tree,
    UnserializableField,
    parse,
    serialise,
    unserializable_fields,
)

MAX_DEPTH = 150
MAX_BYTES = 900_000_000
"""Just under the largest value that SQLite and PostgreSQL hold."""

_HUGE = 10**300


def encode(value: object) -> Encoded:
    walk = Walk()
    return walk.seal(walk.whole(value))


def encode_checked(value: object) -> Encoded:
    """Encodes a value that will be served later, having checked that it can be rebuilt."""
    walk = Walk()
    encoded = walk.seal(walk.whole(value))
    # Dropping a copy would run its finaliser, which may free what the original still needs.
    if encoded.unserializable or not walk.classes or any(map(has_finaliser, walk.classes.values())):
        return encoded
    try:
        copy = Decoder(walk.classes).value(parse(encoded.data), ())
    except Undecodable as problem:
        return Encoded(encoded.data, (UnserializableField(problem.path, problem.reason),))
    if isinstance(value, BaseException) and not _same_message(value, copy):
        reason = f"{name_of(type(value))} keeps part of its message where it cannot be read"
        return Encoded(encoded.data, (UnserializableField("", reason),))
    return encoded


def _same_message(error: BaseException, copy: object) -> bool:
    try:
        return scrub_text(str(error)) == scrub_text(str(copy))
    except Exception:
        return False


def _is_text(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


class Walk:
    """One pass over a value."""

    def __init__(self) -> None:
        self.classes: dict[str, type] = {}
        self.holed = False

    def seal(self, tree: Tree) -> Encoded:
        data = serialise(tree)
        if len(data) > MAX_BYTES:
            data = serialise(self._hole(f"it is larger than {MAX_BYTES:,} bytes"))
        return Encoded(data, tuple(unserializable_fields(parse(data))) if self.holed else ())

    def whole(self, value: object) -> Tree:
        try:
            return self._tree(value, 0)
        except RecursionError:
            return self._hole(f"it contains itself, or nests more than {MAX_DEPTH} deep")
        except RuntimeError as problem:
            return self._hole(f"it changed while it was being read ({problem})")

    def _tree(self, value: Any, depth: int) -> Tree:
        cls = type(value)
        if cls is str:
            if value.isascii() or _is_text(value):
                return value
        elif value is None or cls is bool:
            return value
        elif cls is int:
            if -_HUGE < value < _HUGE:
                return value
        elif cls is float:
            if isfinite(value):
                return value
        elif depth > MAX_DEPTH:
            raise RecursionError
        elif cls is list:
            return [self._tree(item, depth + 1) for item in value]
        elif cls is dict:
            tree = value.copy()
            for key, item in tree.items():
                if type(key) is not str or key == TAG or not (key.isascii() or _is_text(key)):
                    break
                if type(item) is not str or not item.isascii():
                    tree[key] = self._tree(item, depth + 1)
            else:
                return tree
        elif cls is Encoded:
            self.holed = self.holed or bool(value.unserializable)
            return msgspec.Raw(value.data)
        return self._node(value, depth)

    def _node(self, value: object, depth: int) -> Tree:
        cls = type(value)
        try:
            if form := BY_TYPE.get(cls):
                parts = {TAG: form.name, "value": form.pack(value)}
            elif family := next((family for family in FAMILIES if family.includes(cls)), None):
                parts = {TAG: family.name, "class": name_of(cls), **family.pack(value)}
            else:
                return self._hole(f"{name_of(cls)} is not a type that Runback can store")
        except Exception as problem:
            return self._hole(f"{name_of(cls)} could not be stored: {problem!r}")
        self.classes[name_of(cls)] = cls
        return {name: self._tree(part, depth + 1) for name, part in parts.items()}

    def _hole(self, reason: str) -> Tree:
        self.holed = True
        return {TAG: UNSTORABLE, "value": reason.encode(errors="replace").decode()}


def has_plain_keys(mapping: dict[Any, Any]) -> bool:
    for key in mapping:
        if type(key) is not str or key == TAG or not (key.isascii() or _is_text(key)):
            return False
    return True
