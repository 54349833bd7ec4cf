"""Decodes stored values. Decoding imports nothing, and calls no constructor of a user's class."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from runback.core.codec.classes import find_class, has_finaliser
from runback.core.codec.instances import CLASS_CODECS, EXCEPTION, ClassCodec, Parts
from runback.core.codec.standard_types import BY_NAME
from runback.core.stored_names import stored_as
from runback.core.values.nodes import TAG, UNSTORABLE, Path, Tree, descend, format_path, parse

_TAG_BYTES = TAG.encode()
_CLASS_CODEC_BY_TAG = {codec.tag: codec for codec in CLASS_CODECS}


@stored_as("runback.core.codec.decode:Undecodable")
class Undecodable(Exception):
    """The part of a stored value at `path` cannot be rebuilt in this process."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(path, reason)
        self.path = format_path(path)
        self.reason = reason


def decode(data: bytes) -> Any:
    """Rebuilds a stored value with its types, or raises `Undecodable`."""
    try:
        tree = parse(data)
        return Decoder().decode(tree, ()) if _TAG_BYTES in data else tree
    except RecursionError:
        raise Undecodable((), "it nests too deeply") from None


def decode_leniently(data: bytes) -> Any:
    """Decodes a value for inspection. A part that cannot be rebuilt stays in its stored form."""
    tree = parse(data)
    try:
        return _LenientDecoder().decode(tree, ()) if _TAG_BYTES in data else tree
    except RecursionError:
        return tree


class Decoder:
    def __init__(self, classes: Mapping[str, type] | None = None) -> None:
        """`classes` maps stored names to classes. Other names are looked up in loaded modules."""
        self._classes = dict(classes or {})

    def decode(self, tree: Tree, path: Path) -> Any:
        if type(tree) is list:
            return [self.decode(item, (*path, index)) for index, item in enumerate(tree)]
        if type(tree) is not dict:
            return tree
        parts = {key: self.decode(item, descend(tree, key, path)) for key, item in tree.items()}
        return self._rebuild(parts, path) if TAG in parts else parts

    def _rebuild(self, parts: Parts, path: Path) -> Any:
        tag = parts[TAG]
        try:
            if tag == UNSTORABLE:
                raise LookupError(parts["value"])
            # A forged range of any length takes a few bytes to store, and unpacking would expand
            # it. Only a registered type, whose tag has a colon, may be stored as a range.
            if range in map(type, parts.values()) and ":" not in tag:
                raise ValueError("it holds a range in place of a list")
            if class_codec := _CLASS_CODEC_BY_TAG.get(tag):
                return class_codec.unpack(self._class_of(class_codec, parts), parts)
            if type_codec := BY_NAME.get(tag):
                return type_codec.unpack(parts["value"])
            raise LookupError(f"no type is registered as {tag}")
        except Exception as problem:
            is_explained = type(problem) in (LookupError, ValueError)
            raise Undecodable(path, str(problem) if is_explained else repr(problem)) from None

    def _class_of(self, codec: ClassCodec, parts: Parts) -> type:
        name = parts["class"]
        root = BaseException if codec is EXCEPTION else object
        cls = self._classes.get(name) or find_class(name, root)
        if cls is None and codec is EXCEPTION:
            cls = _substitute_exception_class(name, parts.get("bases", ()), parts["message"])
        if cls is None or not codec.handles(cls):
            raise LookupError(f"the class {name} is not loaded: it was renamed, or not imported")
        self._classes[name] = cls
        return cls


class _LenientDecoder(Decoder):
    def _class_of(self, codec: ClassCodec, parts: Parts) -> type:
        cls = super()._class_of(codec, parts)
        if has_finaliser(cls):
            raise LookupError("an instance would run code when it is dropped")
        return cls

    def _rebuild(self, parts: Parts, path: Path) -> Any:
        try:
            return super()._rebuild(parts, path)
        except Undecodable:
            return parts


def _substitute_exception_class(name: str, ancestors: list[str], message: str) -> type:
    """Makes a class to replace an exception class that is not loaded.

    No `except` clause can name a class that is not loaded. So a class with the same name and the
    same loaded ancestors is caught by exactly the same clauses.
    """
    bases = [base for ancestor in ancestors if (base := find_class(ancestor, BaseException))]
    module, _, qualified_name = name.partition(":")
    return type(
        qualified_name.rpartition(".")[2],
        (*bases, BaseException),
        {"__module__": module, "__qualname__": qualified_name, "__str__": lambda _: message},
    )
