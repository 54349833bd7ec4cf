"""How each type from the standard library is stored, and the way to add others."""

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

from runback.core.codec.classes import name_of
from runback.core.errors import Error

T = TypeVar("T")


class Form(NamedTuple):
    """`pack` gives a simpler value, which is encoded in turn; `unpack` gets it back decoded."""

    name: str
    pack: Callable[[Any], Any]
    unpack: Callable[[Any], Any]


BY_TYPE: dict[type, Form] = {}
BY_NAME: dict[str, Form] = {}


def register(cls: type[T], *, encode: Callable[[T], Any], decode: Callable[[Any], T]) -> None:
    """Teaches Runback to store instances of exactly `cls`.

    `encode` returns anything that Runback can store already, and `decode` rebuilds the instance
    from it.
    """
    if not isinstance(cls, type) or not callable(encode) or not callable(decode):
        raise Error(
            "register() takes a class and two functions.",
            "For example: runback.register(Money, encode=str, decode=Money.parse)",
        )
    _add(cls, name_of(cls), encode, decode)


def _add(cls: type, name: str, pack: Callable[[Any], Any], unpack: Callable[[Any], Any]) -> None:
    BY_TYPE[cls] = BY_NAME[name] = Form(name, pack, unpack)


def _base64(data: bytes | bytearray) -> str:
    return base64.b64encode(data).decode()


def _pairs(mapping: Mapping[Any, Any]) -> list[list[Any]]:
    return [[key, value] for key, value in mapping.items()]


def _unpack_pairs(pairs: list[Any]) -> list[tuple[Any, Any]]:
    return [(key, value) for key, value in pairs]


def _pack_moment(moment: dt.datetime | dt.time) -> Any:
    zone = moment.tzinfo
    if not moment.fold and (zone is None or zone is dt.UTC):
        return moment.isoformat()
    if zone is not None and type(zone) not in BY_TYPE and type(zone).__name__ == "TzInfo":
        # Pydantic's fixed offset, which equals the standard one.
        zone = dt.timezone(zone.utcoffset(None) or dt.timedelta())
    return [moment.replace(tzinfo=None).isoformat(), zone, moment.fold]


def _unpack_moment(cls: type[dt.datetime] | type[dt.time], packed: Any) -> dt.datetime | dt.time:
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


# The encoder uses the first four only for what JSON cannot hold: lone surrogates, enormous
# integers, NaN and the infinities, and keys that are not text.
_add(
    str,
    "str",
    lambda text: _base64(text.encode("utf-8", "surrogatepass")),
    lambda packed: base64.b64decode(packed).decode("utf-8", "surrogatepass"),
)
_add(int, "int", hex, lambda packed: int(packed, 16))
_add(float, "float", repr, float)
_add(dict, "dict", _pairs, lambda packed: dict(_unpack_pairs(packed)))

_add(bytes, "bytes", _base64, base64.b64decode)
_add(bytearray, "bytearray", _base64, lambda packed: bytearray(base64.b64decode(packed)))
_add(tuple, "tuple", list, tuple)
_add(set, "set", list, set)
_add(frozenset, "frozenset", list, frozenset)
_add(range, "range", lambda r: [r.start, r.stop, r.step], lambda packed: range(*packed))
_add(complex, "complex", lambda c: [c.real, c.imag], lambda packed: complex(*packed))
_add(Decimal, "decimal", str, Decimal)
_add(Fraction, "fraction", lambda f: [f.numerator, f.denominator], lambda p: Fraction(p[0], p[1]))
_add(UUID, "uuid", str, UUID)
_add(type(Path()), "path", str, Path)
_add(PurePosixPath, "posix_path", str, PurePosixPath)
_add(PureWindowsPath, "windows_path", str, PureWindowsPath)
_add(dt.date, "date", dt.date.isoformat, dt.date.fromisoformat)
_add(dt.time, "time", _pack_moment, lambda packed: _unpack_moment(dt.time, packed))
_add(dt.datetime, "datetime", _pack_moment, lambda packed: _unpack_moment(dt.datetime, packed))
_add(
    dt.timedelta,
    "timedelta",
    lambda span: [span.days, span.seconds, span.microseconds],
    lambda packed: dt.timedelta(*packed),
)
_add(dt.timezone, "timezone", lambda zone: list(zone.__reduce__()[1]), lambda p: dt.timezone(*p))
_add(ZoneInfo, "zone", lambda zone: zone.key, ZoneInfo)
_add(OrderedDict, "ordered_dict", _pairs, lambda packed: OrderedDict(_unpack_pairs(packed)))
_add(
    defaultdict,
    "defaultdict",
    _pack_defaultdict,
    lambda packed: defaultdict(_FACTORIES.get(packed["factory"]), packed["items"]),
)
_add(
    deque,
    "deque",
    lambda d: {"items": list(d), "maxlen": d.maxlen},
    lambda p: deque(list.copy(p["items"]), p["maxlen"]),
)
_add(SimpleNamespace, "namespace", lambda n: dict(vars(n)), lambda p: SimpleNamespace(**p))
