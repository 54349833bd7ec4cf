"""Encodes Python values as JSON bytes.

Encoding runs inside the user's agent, so it never raises. A part that cannot be stored becomes an
`unstorable` node that gives the reason. The reason is hashed with the rest of the value, so its
wording is part of the stored format.
"""

from __future__ import annotations

from collections.abc import Iterable
from math import isfinite
from typing import Any

import msgspec

from runback.core.codec.classes import has_finaliser
from runback.core.codec.decode import Decoder, Undecodable
from runback.core.codec.instances import codec_for_class
from runback.core.codec.standard_types import BY_TYPE
from runback.core.credentials import scrub_text
from runback.core.stored_names import name_of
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

INT_LIMIT = 10**300
"""An integer of this magnitude or more is stored as a node, because JSON parsers reject it."""


def encode(value: object) -> Encoded:
    builder = TreeBuilder()
    return builder.finish(builder.build(value))


def encode_checked(value: object) -> Encoded:
    """Encodes a value that a replay will return, and checks that it can be decoded again."""
    builder = TreeBuilder()
    encoded = builder.finish(builder.build(value))
    if encoded.unserializable or not builder.classes:
        return encoded
    # Dropping a copy would run its finaliser, which may free what the original still needs.
    if any(map(has_finaliser, builder.classes.values())):
        return encoded
    try:
        copy = Decoder(builder.classes).decode(parse(encoded.data), ())
    except Undecodable as problem:
        return Encoded(encoded.data, (UnserializableField(problem.path, problem.reason),))
    if isinstance(value, BaseException) and not _has_same_message(value, copy):
        reason = f"{name_of(type(value))} keeps part of its message where it cannot be read"
        return Encoded(encoded.data, (UnserializableField("", reason),))
    return encoded


def _has_same_message(error: BaseException, copy: object) -> bool:
    try:
        return scrub_text(str(error)) == scrub_text(str(copy))
    except Exception:
        return False


class TreeBuilder(msgspec.Struct):
    """Turns the parts of one value into JSON data, and remembers what it met on the way."""

    classes: dict[str, type] = {}
    """The class of each node, by its stored name."""
    has_unserializable: bool = False

    def build(self, value: object) -> Tree:
        try:
            if type(value) is dict or type(value) is list:
                return self._tree(value, 0)
            # `_tree` recognises a scalar only as an item, so any other value is put in a list.
            return self._tree([value], -1)[0]
        except RecursionError:
            return self._unstorable(f"it contains itself, or nests more than {MAX_DEPTH} deep")
        except RuntimeError as problem:
            return self._unstorable(f"it changed while it was being read ({problem})")

    def finish(self, tree: Tree) -> Encoded:
        data = serialise(tree)
        if len(data) > MAX_BYTES:
            data = serialise(self._unstorable(f"it is larger than {MAX_BYTES:,} bytes"))
        if not self.has_unserializable:
            return Encoded(data)
        return Encoded(data, tuple(unserializable_fields(parse(data))))

    def _tree(self, value: Any, depth: int) -> Tree:
        """Converts anything but a JSON scalar.

        Most items of most values are JSON scalars, so the loop skips them without making a call.
        It works on a copy, because another thread may change the original.
        """
        is_dict = type(value) is dict
        if not is_dict and type(value) is not list:
            return self._node(value, depth)
        tree = value.copy()
        entries: Iterable[tuple[Any, Any]] = tree.items() if is_dict else enumerate(tree)
        for key, item in entries:
            if is_dict and not (
                type(key) is str and key != TAG and (key.isascii() or _is_valid_unicode(key))
            ):
                return self._node(value, depth)
            cls = type(item)
            if cls is str:
                if item.isascii() or _is_valid_unicode(item):
                    continue
            elif item is None or cls is bool:
                continue
            elif cls is int:
                if abs(item) < INT_LIMIT:
                    continue
            elif cls is float:
                if isfinite(item):
                    continue
            elif depth >= MAX_DEPTH:
                raise RecursionError
            tree[key] = self._tree(item, depth + 1)
        return tree

    def _node(self, value: Any, depth: int) -> Tree:
        cls = type(value)
        if cls is Encoded:
            if value.unserializable:
                self.has_unserializable = True
            return msgspec.Raw(value.data)
        try:
            if type_codec := BY_TYPE.get(cls):
                parts = {TAG: type_codec.tag, "value": type_codec.pack(value)}
            elif class_codec := codec_for_class(cls):
                parts = {TAG: class_codec.tag, "class": name_of(cls), **class_codec.pack(value)}
            else:
                return self._unstorable(f"{name_of(cls)} is not a type that Runback can store")
        except Exception as problem:
            return self._unstorable(f"{name_of(cls)} could not be stored: {problem!r}")
        self.classes[name_of(cls)] = cls
        return dict(zip(parts, self._tree(list(parts.values()), depth), strict=True))

    def _unstorable(self, reason: str) -> Tree:
        self.has_unserializable = True
        return {TAG: UNSTORABLE, "value": reason.encode(errors="replace").decode()}


def has_plain_keys(mapping: dict[Any, Any]) -> bool:
    """Whether the dict can be stored as a JSON object, rather than as a node."""
    for key in mapping:
        if type(key) is not str or key == TAG or not (key.isascii() or _is_valid_unicode(key)):
            return False
    return True


def _is_valid_unicode(text: str) -> bool:
    """False for a string with a lone surrogate, which JSON in UTF-8 cannot hold."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
