"""Stored values back to Python. Decoding imports nothing and calls no constructor of the user's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from runback.core.codec.classes import find_class, has_finaliser
from runback.core.codec.instances import EXCEPTION, FAMILIES, Family, Parts
from runback.core.codec.standard_types import BY_NAME
from runback.core.stored_names import stored_as
from runback.core.values.nodes import TAG, UNSTORABLE, Path, Tree, descend, format_path, parse

_TAG_BYTES = TAG.encode()
_FAMILIES = {family.name: family for family in FAMILIES}


@stored_as("runback.core.codec.decode:Undecodable")
class Undecodable(Exception):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(path, reason)
        self.path = format_path(path)
        self.reason = reason


def decode(data: bytes) -> Any:
    try:
        tree = parse(data)
        return Decoder().value(tree, ()) if _TAG_BYTES in data else tree
    except RecursionError:
        raise Undecodable((), "it nests too deeply") from None


def decode_leniently(data: bytes) -> Any:
    """For inspection: a part that cannot be rebuilt here stays in its stored form."""
    tree = parse(data)
    try:
        return _LenientDecoder().value(tree, ()) if _TAG_BYTES in data else tree
    except RecursionError:
        return tree


class Decoder:
    def __init__(self, classes: Mapping[str, type] | None = None) -> None:
        self._classes = dict(classes or {})

    def value(self, tree: Tree, path: Path) -> Any:
        if type(tree) is list:
            return [self.value(item, (*path, index)) for index, item in enumerate(tree)]
        if type(tree) is not dict:
            return tree
        parts = {key: self.value(item, descend(tree, key, path)) for key, item in tree.items()}
        return self._rebuild(parts, path) if TAG in parts else parts

    def _rebuild(self, parts: Parts, path: Path) -> Any:
        name = parts[TAG]
        try:
            if name == UNSTORABLE:
                raise LookupError(parts["value"])
            # A forged range of any length takes a few bytes, and would be unrolled.
            if range in map(type, parts.values()) and ":" not in name:
                raise ValueError("it holds a range in place of a list")
            if family := _FAMILIES.get(name):
                return family.unpack(self._class(family, parts), parts)
            if form := BY_NAME.get(name):
                return form.unpack(parts["value"])
            raise LookupError(f"no type is registered as {name}")
        except Exception as problem:
            plain = type(problem) in (LookupError, ValueError)
            raise Undecodable(path, str(problem) if plain else repr(problem)) from None

    def _class(self, family: Family, parts: Parts) -> type:
        name = parts["class"]
        root = BaseException if family is EXCEPTION else object
        cls = self._classes.get(name) or find_class(name, root)
        if cls is None and family is EXCEPTION:
            cls = _stand_in_exception(name, parts.get("bases", ()), parts["message"])
        if cls is None or not family.includes(cls):
            raise LookupError(f"the class {name} is not loaded: it was renamed, or not imported")
        self._classes[name] = cls
        return cls


class _LenientDecoder(Decoder):
    def _class(self, family: Family, parts: Parts) -> type:
        if has_finaliser(cls := super()._class(family, parts)):
            raise LookupError("an instance would run code when it is dropped")
        return cls

    def _rebuild(self, parts: Parts, path: Path) -> Any:
        try:
            return super()._rebuild(parts, path)
        except Undecodable:
            return parts


def _stand_in_exception(name: str, ancestors: list[str], message: str) -> type:
    """No handler can name a class that is not loaded, so one with the same name and the same
    loaded ancestors is caught by exactly the same handlers."""
    bases = [base for ancestor in ancestors if (base := find_class(ancestor, BaseException))]
    module, _, qualified = name.partition(":")
    return type(
        qualified.rpartition(".")[2],
        (*bases, BaseException),
        {"__module__": module, "__qualname__": qualified, "__str__": lambda _: message},
    )
