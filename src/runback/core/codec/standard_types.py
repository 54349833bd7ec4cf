"""How each type from the standard library is stored, and how users register other types."""

from __future__ import annotations

import base64
import datetime as dt
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

from runback.core.errors import Error
from runback.core.stored_names import name_of

T = TypeVar("T")


class TypeCodec(NamedTuple):
    """Stores the instances of exactly one type.

    `pack` returns a simpler value, which is then encoded. `unpack` receives that value decoded.
    """

    tag: str
    pack: Callable[[Any], Any]
    unpack: Callable[[Any], Any]


BY_TYPE: dict[type, TypeCodec] = {}
BY_NAME: dict[str, TypeCodec] = {}


def register(cls: type[T], *, encode: Callable[[T], Any], decode: Callable[[Any], T]) -> None:
    """Tells Runback how to store instances of a class that it cannot store by itself.

    Call this in every process that records or replays such instances, for example next to the
    class's definition: `runback.register(Money, encode=str, decode=Money.parse)`.

    Args:
        cls: The class. Its subclasses are not covered, and need their own registration.
        encode: Converts an instance to any value that Runback can already store.
        decode: Rebuilds an instance from the value that `encode` returned.

    Raises:
        Error: If `cls` is not a class, or `encode` or `decode` is not callable.
    """
    if not isinstance(cls, type) or not callable(encode) or not callable(decode):
        raise Error(
            "runback.register() takes a class, an `encode` function and a `decode` function.",
            "For example: runback.register(Money, encode=str, decode=Money.parse)",
        )
    _add(cls, name_of(cls), encode, decode)


def _add(cls: type, tag: str, pack: Callable[[Any], Any], unpack: Callable[[Any], Any]) -> None:
    BY_TYPE[cls] = BY_NAME[tag] = TypeCodec(tag, pack, unpack)


def _base64(data: bytes | bytearray) -> str:
    return base64.b64encode(data).decode()


def _pack_pairs(mapping: Mapping[Any, Any]) -> list[list[Any]]:
    return [[key, value] for key, value in mapping.items()]


def _unpack_pairs(pairs: list[Any]) -> list[tuple[Any, Any]]:
    return [(key, value) for key, value in pairs]


def _pack_time(value: dt.datetime | dt.time) -> Any:
    zone = value.tzinfo
    if not value.fold and (zone is None or zone is dt.UTC):
        return value.isoformat()
    if zone is not None and type(zone) not in BY_TYPE and type(zone).__name__ == "TzInfo":
        # Pydantic has its own class for a fixed offset, which equals the standard `timezone`.
        zone = dt.timezone(zone.utcoffset(None) or dt.timedelta())
    return [value.replace(tzinfo=None).isoformat(), zone, value.fold]


def _unpack_time(cls: type[dt.datetime] | type[dt.time], packed: Any) -> dt.datetime | dt.time:
    if isinstance(packed, str):
        return cls.fromisoformat(packed)
    return cls.fromisoformat(packed[0]).replace(tzinfo=packed[1], fold=packed[2])


_FACTORIES = {
    cls.__name__: cls for cls in (list, dict, set, tuple, int, float, str, Counter, deque)
}


def _pack_defaultdict(mapping: defaultdict[Any, Any]) -> Any:
    factory = mapping.default_factory
    name = next((name for name, known in _FACTORIES.items() if known is factory), None)
    if factory is not None and name is None:
        raise TypeError("its default factory is code")
    return {"factory": name, "items": dict(mapping)}


# The encoder uses these four only for what JSON cannot hold: lone surrogates, enormous integers,
# NaN and the infinities, and keys that are not strings.
_add(
    str,
    "str",
    lambda text: _base64(text.encode("utf-8", "surrogatepass")),
    lambda packed: base64.b64decode(packed).decode("utf-8", "surrogatepass"),
)
_add(int, "int", hex, lambda packed: int(packed, 16))
_add(float, "float", repr, float)
_add(dict, "dict", _pack_pairs, lambda packed: dict(_unpack_pairs(packed)))

_add(bytes, "bytes", _base64, base64.b64decode)
_add(bytearray, "bytearray", _base64, lambda packed: bytearray(base64.b64decode(packed)))
_add(tuple, "tuple", list, tuple)
_add(set, "set", list, set)
_add(frozenset, "frozenset", list, frozenset)
_add(range, "range", lambda span: [span.start, span.stop, span.step], lambda packed: range(*packed))
_add(complex, "complex", lambda number: [number.real, number.imag], lambda packed: complex(*packed))
_add(Decimal, "decimal", str, Decimal)
_add(
    Fraction,
    "fraction",
    lambda number: [number.numerator, number.denominator],
    lambda packed: Fraction(packed[0], packed[1]),
)
_add(UUID, "uuid", str, UUID)
_add(type(Path()), "path", str, Path)
_add(PurePosixPath, "posix_path", str, PurePosixPath)
_add(PureWindowsPath, "windows_path", str, PureWindowsPath)
_add(dt.date, "date", dt.date.isoformat, dt.date.fromisoformat)
_add(dt.time, "time", _pack_time, lambda packed: _unpack_time(dt.time, packed))
_add(dt.datetime, "datetime", _pack_time, lambda packed: _unpack_time(dt.datetime, packed))
_add(
    dt.timedelta,
    "timedelta",
    lambda span: [span.days, span.seconds, span.microseconds],
    lambda packed: dt.timedelta(*packed),
)
_add(
    dt.timezone,
    "timezone",
    lambda zone: list(zone.__reduce__()[1]),
    lambda packed: dt.timezone(*packed),
)
_add(ZoneInfo, "zone", lambda zone: zone.key, ZoneInfo)
_add(OrderedDict, "ordered_dict", _pack_pairs, lambda packed: OrderedDict(_unpack_pairs(packed)))
_add(
    defaultdict,
    "defaultdict",
    _pack_defaultdict,
    lambda packed: defaultdict(_FACTORIES.get(packed["factory"]), packed["items"]),
)
_add(
    deque,
    "deque",
    lambda queue: {"items": list(queue), "maxlen": queue.maxlen},
    lambda packed: deque(list.copy(packed["items"]), packed["maxlen"]),
)
_add(
    SimpleNamespace,
    "namespace",
    lambda namespace: dict(vars(namespace)),
    lambda packed: SimpleNamespace(**packed),
)
