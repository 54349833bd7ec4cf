"""How instances of the user's own classes are stored: by class name and contents.

They are rebuilt without `__init__`, validators or `__post_init__`, which already ran once and may
not give the same result twice.
"""

from __future__ import annotations

import dataclasses
import enum
import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, NamedTuple

from runback.core.codec import arrays, frames
from runback.core.codec.classes import attributes_of, name_of, native_base, set_attributes
from runback.core.credentials import scrub_text

Parts = dict[str, Any]


class Family(NamedTuple):
    """`pack` gives the parts of a node beside its tag and class; `unpack` gets them decoded."""

    name: str
    includes: Callable[[type], bool]
    pack: Callable[[Any], Parts]
    unpack: Callable[[Any, Parts], Any]


def _pack_enum(member: enum.Enum) -> Parts:
    return {"value": member._value_ if isinstance(member, enum.Flag) else member._name_}


def _unpack_enum(cls: type[enum.Enum], parts: Parts) -> enum.Enum:
    if issubclass(cls, enum.Flag):
        return cls(parts["value"])
    # A member is stored by name. Someone writing `--result` may well give its value.
    by_value = {m._value_: m for m in cls.__members__.values() if type(m._value_) in (str, int)}
    members = {**by_value, **cls.__members__}
    if parts["value"] not in members:
        raise ValueError(f"{cls.__name__} has no member {parts['value']}")
    return members[parts["value"]]


def _require(cls: type, fields: Collection[str], stored: Collection[str]) -> None:
    for field in fields:
        if field not in stored:
            raise ValueError(f"{cls.__name__} has gained the field {field!r} since the recording")


def _unpack_dataclass(cls: Any, parts: Parts) -> object:
    required = [
        field.name
        for field in dataclasses.fields(cls)
        if field.init and field.default is dataclasses.MISSING
    ]
    _require(cls, required, parts["value"])
    instance = object.__new__(cls)
    set_attributes(instance, parts["value"])
    return instance


def _is_model(cls: type) -> bool:
    pydantic = sys.modules.get("pydantic.main")
    return pydantic is not None and issubclass(cls, pydantic.BaseModel)


def _pack_model(model: Any) -> Parts:
    parts = {"value": dict(vars(model)), "set": sorted(model.__pydantic_fields_set__)}
    for part in ("extra", "private"):
        if (held := getattr(model, f"__pydantic_{part}__", None)) is not None:
            parts[part] = held
    return parts


def _unpack_model(cls: Any, parts: Parts) -> object:
    _require(cls, cls.model_fields, parts["value"])
    model = object.__new__(cls)
    vars(model).update(parts["value"])
    object.__setattr__(model, "__pydantic_fields_set__", set(parts["set"]))
    object.__setattr__(model, "__pydantic_extra__", parts.get("extra"))
    object.__setattr__(model, "__pydantic_private__", parts.get("private"))
    return model


def _is_validation_error(cls: type) -> bool:
    return cls is getattr(sys.modules.get("pydantic_core"), "ValidationError", None)


def _unpack_validation_error(cls: Any, parts: Parts) -> object:
    custom = sys.modules["pydantic_core"].PydanticCustomError
    errors = [
        error if "url" in error else {**error, "type": custom(error["type"], error["msg"])}
        for error in parts["value"]
    ]
    return cls.from_exception_data(parts["title"], errors)


def _is_url(cls: type) -> bool:
    return cls.__module__.startswith("pydantic") and hasattr(cls, "unicode_string")


# What built-in exceptions keep outside `args` and `__dict__`.
_NATIVE_FIELDS: dict[type, tuple[str, ...]] = {
    OSError: ("errno", "strerror", "filename", "filename2"),
    ImportError: ("name", "path"),
    AttributeError: ("name",),
    NameError: ("name",),
}


def _scrubbed(value: Any) -> Any:
    return scrub_text(value) if type(value) is str else value


def _pack_exception(error: BaseException) -> Parts:
    native = {
        name: getattr(error, name)
        for cls, names in _NATIVE_FIELDS.items()
        if isinstance(error, cls)
        for name in names
        if getattr(error, name) is not None
    }
    optional = {
        "fields": {name: _scrubbed(value) for name, value in attributes_of(error).items()},
        "native": native,
        "bases": [name_of(base) for base in type(error).__mro__[1:-2]],
    }
    return {
        "message": scrub_text(str(error)),
        "value": [_scrubbed(argument) for argument in error.args],
        **{name: part for name, part in optional.items() if part},
    }


def _unpack_exception(cls: type[BaseException], parts: Parts) -> BaseException:
    base, arguments = native_base(cls), tuple(parts["value"])
    error: BaseException = base.__new__(cls, *arguments)
    with suppress(TypeError):
        base.__init__(error, *arguments)
    BaseException.args.__set__(error, arguments)  # type: ignore[attr-defined]
    for name, value in parts.get("native", {}).items():
        object.__setattr__(error, name, value)
    set_attributes(error, parts.get("fields", {}))
    return error


_PLAIN: dict[type, Callable[[Any], Any]] = {
    str: str.__str__,
    int: int.__int__,
    float: float.__float__,
    bytes: bytes.__bytes__,
    tuple: lambda items: list(tuple.__iter__(items)),
    frozenset: list,
    list: list.copy,
    set: list,
    dict: dict.copy,
}


def _pack_subclass(instance: object) -> Parts:
    parts = {"value": _PLAIN[native_base(type(instance))](instance)}
    if fields := attributes_of(instance):
        parts["fields"] = fields
    return parts


def _unpack_subclass(cls: type, parts: Parts) -> object:
    base = native_base(cls)
    instance = base.__new__(cls, parts["value"])
    if base in (list, set, dict):
        base.__init__(instance, parts["value"])
    set_attributes(instance, parts.get("fields", {}))
    return instance


EXCEPTION = Family(
    "exception", lambda cls: issubclass(cls, BaseException), _pack_exception, _unpack_exception
)
FAMILIES = (
    Family("enum", lambda cls: issubclass(cls, enum.Enum), _pack_enum, _unpack_enum),
    Family(
        "validation_error",
        _is_validation_error,
        lambda error: {"message": str(error), "title": error.title, "value": error.errors()},
        _unpack_validation_error,
    ),
    EXCEPTION,
    Family("url", _is_url, lambda url: {"value": str(url)}, lambda cls, parts: cls(parts["value"])),
    Family("array", arrays.is_array, arrays.pack_array, arrays.unpack_array),
    Family("numpy_scalar", arrays.is_scalar, arrays.pack_scalar, arrays.unpack_scalar),
    Family("pandas", frames.is_of_pandas, frames.pack, frames.unpack),
    Family("subclass", lambda cls: native_base(cls) in _PLAIN, _pack_subclass, _unpack_subclass),
    Family("pydantic", _is_model, _pack_model, _unpack_model),
    Family(
        "dataclass",
        dataclasses.is_dataclass,
        lambda instance: {"value": attributes_of(instance)},
        _unpack_dataclass,
    ),
)
