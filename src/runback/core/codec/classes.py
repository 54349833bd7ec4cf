"""Names classes, and finds them again among those already loaded. Nothing is ever imported."""

from __future__ import annotations

import sys
from types import MemberDescriptorType
from typing import Any

from runback.core.stored_names import CLASS_BY_STORED_NAME, STORED_NAME_BY_CLASS_ID

SCRIPT_MODULE = "__runback_main__"
"""The name under which a script is loaded without running its `__main__` block."""

_IMMUTABLE_TYPE = 1 << 8


def name_of(definition: Any) -> str:
    """`module:Qualified.Name` of a class or function."""
    if stored_name := STORED_NAME_BY_CLASS_ID.get(id(definition)):
        return stored_name
    module = getattr(definition, "__module__", None)
    name = getattr(definition, "__qualname__", type(definition).__qualname__)
    return f"{'__main__' if module == SCRIPT_MODULE else module}:{name}"


def find_class(name: str, root: type = object) -> type | None:
    if (own := CLASS_BY_STORED_NAME.get(name)) and issubclass(own, root):
        return own
    module, _, qualified = name.partition(":")
    found: object = sys.modules.get(module)
    # Going through `__dict__` keeps a lazy module's `__getattr__` from importing anything.
    for part in qualified.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if isinstance(found, type) and issubclass(found, root):
        return found
    return _newest_subclass(name, root)


def _newest_subclass(name: str, root: type) -> type | None:
    """For classes that no module lists: local ones, and parametrised generic models."""
    qualified = name.partition(":")[2]
    queue, seen, newest = [root], {id(root)}, None
    for cls in queue:
        if cls.__qualname__ == qualified and name_of(cls) == name:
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
    """The nearest ancestor that is not written in Python, and so lays out the instance."""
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
    found = dict(getattr(instance, "__dict__", ()))
    found.pop("__orig_class__", None)
    for name, member in _slots(type(instance)).items():
        try:
            found[name] = member.__get__(instance)
        except AttributeError:
            continue
    return found


def set_attributes(instance: object, attributes: dict[str, Any]) -> None:
    """Sets attributes without running the class's own code, frozen or not."""
    slots = _slots(type(instance))
    for name, value in attributes.items():
        if name in slots:
            slots[name].__set__(instance, value)
        else:
            vars(instance)[name] = value
