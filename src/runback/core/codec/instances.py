"""How instances of the user's and libraries' classes are stored: by class name and contents.

An instance is rebuilt without running `__init__`, validators or `__post_init__`. They already ran
when the value was recorded, and might give a different result the second time.
"""

from __future__ import annotations

import dataclasses
import enum
import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, NamedTuple

from runback.core.codec import arrays, frames
from runback.core.codec.classes import attributes_of, native_base, set_attributes
from runback.core.credentials import scrub_text
from runback.core.stored_names import name_of

Parts = dict[str, Any]


class ClassCodec(NamedTuple):
    """Stores the instances of one kind of class, such as enums or dataclasses.

    `pack` returns the parts of a node, apart from its tag and class. `unpack` receives the class
    and those parts decoded.
    """

    tag: str
    handles: Callable[[type], bool]
    pack: Callable[[Any], Parts]
    unpack: Callable[[Any, Parts], Any]


def _pack_enum(member: enum.Enum) -> Parts:
    return {"value": member._value_ if isinstance(member, enum.Flag) else member._name_}


def _unpack_enum(cls: type[enum.Enum], parts: Parts) -> enum.Enum:
    if issubclass(cls, enum.Flag):
        return cls(parts["value"])
    # A member is stored by name, but a person who overrides a result may give its value instead.
    by_value = {
        member._value_: member
        for member in cls.__members__.values()
        if type(member._value_) in (str, int)
    }
    members = {**by_value, **cls.__members__}
    if parts["value"] not in members:
        raise ValueError(f"{cls.__name__} has no member {parts['value']}")
    return members[parts["value"]]


def _require_fields(cls: type, fields: Collection[str], stored: Collection[str]) -> None:
    for field in fields:
        if field not in stored:
            raise ValueError(f"{cls.__name__} has gained the field {field!r} since the recording")


def _unpack_dataclass(cls: Any, parts: Parts) -> object:
    required = [
        field.name
        for field in dataclasses.fields(cls)
        if field.init and field.default is dataclasses.MISSING
    ]
    _require_fields(cls, required, parts["value"])
    instance = object.__new__(cls)
    set_attributes(instance, parts["value"])
    return instance


def _is_pydantic_model(cls: type) -> bool:
    pydantic = sys.modules.get("pydantic.main")
    return pydantic is not None and issubclass(cls, pydantic.BaseModel)


def _pack_model(model: Any) -> Parts:
    parts = {"value": dict(vars(model)), "set": sorted(model.__pydantic_fields_set__)}
    for part in ("extra", "private"):
        values = getattr(model, f"__pydantic_{part}__", None)
        if values is not None:
            parts[part] = values
    return parts


def _unpack_model(cls: Any, parts: Parts) -> object:
    _require_fields(cls, cls.model_fields, parts["value"])
    model = object.__new__(cls)
    vars(model).update(parts["value"])
    object.__setattr__(model, "__pydantic_fields_set__", set(parts["set"]))
    object.__setattr__(model, "__pydantic_extra__", parts.get("extra"))
    object.__setattr__(model, "__pydantic_private__", parts.get("private"))
    return model


def _is_validation_error(cls: type) -> bool:
    return cls is getattr(sys.modules.get("pydantic_core"), "ValidationError", None)


def _unpack_validation_error(cls: Any, parts: Parts) -> object:
    custom_error = sys.modules["pydantic_core"].PydanticCustomError
    errors = []
    for error in parts["value"]:
        # Only Pydantic's built-in error types have a URL, and only they can be given by name.
        if "url" not in error:
            error = {**error, "type": custom_error(error["type"], error["msg"])}
        errors.append(error)
    return cls.from_exception_data(parts["title"], errors)


def _is_url(cls: type) -> bool:
    return cls.__module__.startswith("pydantic") and hasattr(cls, "unicode_string")


# The fields that built-in exceptions keep outside `args` and `__dict__`.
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
    base = native_base(cls)
    arguments = tuple(parts["value"])
    error: BaseException = base.__new__(cls, *arguments)
    with suppress(TypeError):
        base.__init__(error, *arguments)
    BaseException.args.__set__(error, arguments)  # type: ignore[attr-defined]
    if isinstance(error, OSError) and not {"errno", "strerror"} & parts.get("native", {}).keys():
        # The class has its own constructor, as smtplib's errors do, and its arguments are no errno.
        del error.errno, error.strerror, error.filename
    for name, value in parts.get("native", {}).items():
        object.__setattr__(error, name, value)
    set_attributes(error, parts.get("fields", {}))
    return error


_BUILTIN_PACKERS: dict[type, Callable[[Any], Any]] = {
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
    parts = {"value": _BUILTIN_PACKERS[native_base(type(instance))](instance)}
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


EXCEPTION = ClassCodec(
    "exception", lambda cls: issubclass(cls, BaseException), _pack_exception, _unpack_exception
)
# The order matters, because a class can be of several kinds: a `StrEnum` is also a `str`.
CLASS_CODECS = (
    ClassCodec("enum", lambda cls: issubclass(cls, enum.Enum), _pack_enum, _unpack_enum),
    ClassCodec(
        "validation_error",
        _is_validation_error,
        lambda error: {"message": str(error), "title": error.title, "value": error.errors()},
        _unpack_validation_error,
    ),
    EXCEPTION,
    ClassCodec(
        "url", _is_url, lambda url: {"value": str(url)}, lambda cls, parts: cls(parts["value"])
    ),
    ClassCodec("array", arrays.is_array, arrays.pack_array, arrays.unpack_array),
    ClassCodec("numpy_scalar", arrays.is_scalar, arrays.pack_scalar, arrays.unpack_scalar),
    ClassCodec("pandas", frames.is_pandas_class, frames.pack, frames.unpack),
    ClassCodec(
        "subclass",
        lambda cls: native_base(cls) in _BUILTIN_PACKERS,
        _pack_subclass,
        _unpack_subclass,
    ),
    ClassCodec("pydantic", _is_pydantic_model, _pack_model, _unpack_model),
    ClassCodec(
        "dataclass",
        dataclasses.is_dataclass,
        lambda instance: {"value": attributes_of(instance)},
        _unpack_dataclass,
    ),
)


def codec_for_class(cls: type) -> ClassCodec | None:
    for codec in CLASS_CODECS:
        if codec.handles(cls):
            return codec
    return None
