"""Finds classes by their stored names among the loaded classes, without importing anything."""

from __future__ import annotations

import sys
from types import MemberDescriptorType
from typing import Any

from runback.core.stored_names import CLASS_BY_STORED_NAME, name_of

_IMMUTABLE_TYPE = 1 << 8
"""CPython's `Py_TPFLAGS_IMMUTABLETYPE`, which classes written in Python do not have."""


def find_class(name: str, root: type = object) -> type | None:
    """Returns the loaded subclass of `root` that has this stored name, if there is one."""
    own_class = CLASS_BY_STORED_NAME.get(name)
    if own_class and issubclass(own_class, root):
        return own_class
    module, _, qualified_name = name.partition(":")
    found: object = sys.modules.get(module)
    # Going through `__dict__` keeps a lazy module's `__getattr__` from importing anything.
    for part in qualified_name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if isinstance(found, type) and issubclass(found, root):
        return found
    return _newest_subclass(name, root)


def _newest_subclass(name: str, root: type) -> type | None:
    """Finds a class that no module lists, such as a local class or a parametrised generic model."""
    qualified_name = name.partition(":")[2]
    queue = [root]
    seen = {id(root)}
    newest = None
    for cls in queue:
        if cls.__qualname__ == qualified_name and name_of(cls) == name:
            newest = cls
        children: list[type] = type.__subclasses__(cls)
        for child in children:
            if id(child) not in seen:
                seen.add(id(child))
                queue.append(child)
    return newest


def has_finaliser(cls: type) -> bool:
    return hasattr(cls, "__del__")


def native_base(cls: type) -> Any:
    """The nearest ancestor that is not written in Python. It decides how instances are created."""
    return next(base for base in cls.__mro__ if base.__flags__ & _IMMUTABLE_TYPE)


def _slots(cls: type) -> dict[str, MemberDescriptorType]:
    return {
        name: member
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType)
    }


def attributes_of(instance: object) -> dict[str, Any]:
    """An instance's attributes, from both its `__dict__` and its slots."""
    attributes = dict(getattr(instance, "__dict__", ()))
    attributes.pop("__orig_class__", None)
    for name, member in _slots(type(instance)).items():
        try:
            attributes[name] = member.__get__(instance)
        except AttributeError:
            continue
    return attributes


def set_attributes(instance: object, attributes: dict[str, Any]) -> None:
    """Sets attributes without running the class's own code, even if the class is frozen."""
    slots = _slots(type(instance))
    for name, value in attributes.items():
        if name in slots:
            slots[name].__set__(instance, value)
        else:
            vars(instance)[name] = value
