"""Stores numpy's arrays and scalars. numpy is used only if the agent has loaded it.

An array is stored as its dtype, its shape and a flat list of plain values, never as its buffer.
So it can be read and compared like any other value, and redaction sees its text.
"""

from __future__ import annotations

import math
import sys
from typing import Any

from runback.core.values.nodes import Encoded, serialise

_MAX_ITEMS = 50_000_000
_MAX_BYTES = 1 << 32
"""Limits decoding, because a few stored bytes can name a dtype of any width."""


def _numpy() -> Any:
    return sys.modules["numpy"]


def is_array(cls: type) -> bool:
    """False for subclasses such as masked arrays, which hold more than this module stores."""
    return cls.__module__ == "numpy" and cls is getattr(sys.modules.get("numpy"), "ndarray", None)


def is_scalar(cls: type) -> bool:
    return cls.__module__ == "numpy" and issubclass(cls, _numpy().generic)


def pack_array(array: Any) -> dict[str, Any]:
    parts = {
        "dtype": pack_dtype(array.dtype),
        "shape": list(array.shape),
        "value": pack_flat(array.ravel()),
    }
    if array.flags.f_contiguous and not array.flags.c_contiguous:
        parts["order"] = "F"
    return parts


def unpack_array(_: type, parts: dict[str, Any]) -> Any:
    array = unpack_items(parts["value"], unpack_dtype(parts["dtype"])).reshape(parts["shape"])
    return array.copy(order="F") if parts.get("order") == "F" else array


def overwrite(target: Any, new: Any) -> bool:
    if not target.flags.writeable or target.shape != new.shape or target.dtype != new.dtype:
        return False
    target[...] = new
    return True


def pack_scalar(scalar: Any) -> dict[str, Any]:
    array = _numpy().asarray(scalar).reshape(1)
    return {"dtype": pack_dtype(array.dtype), "value": pack_items(array)[0]}


def unpack_scalar(_: type, parts: dict[str, Any]) -> Any:
    return unpack_items([parts["value"]], unpack_dtype(parts["dtype"]))[0]


def pack_dtype(dtype: Any) -> Any:
    if dtype.names is not None:
        fields = [dtype.fields[name] for name in dtype.names]
        return {
            "names": list(dtype.names),
            "formats": [pack_dtype(field[0]) for field in fields],
            "offsets": [field[1] for field in fields],
            "itemsize": dtype.itemsize,
            "aligned": dtype.isalignedstruct,
        }
    if dtype.subdtype:
        return [pack_dtype(dtype.base), list(dtype.shape)]
    name = "T" if dtype.kind == "T" else dtype.str
    if _numpy().dtype(name) != dtype:
        raise TypeError(f"the dtype {dtype} is not supported")
    return name


def unpack_dtype(packed: Any) -> Any:
    if isinstance(packed, dict):
        packed = {**packed, "formats": [unpack_dtype(field) for field in packed["formats"]]}
    elif isinstance(packed, list):
        packed = unpack_dtype(packed[0]), tuple(packed[1])
    return _numpy().dtype(packed)


def pack_flat(array: Any) -> Any:
    """Like `pack_items`, but encodes plain numbers at once so that the encoder skips them."""
    if array.size > _MAX_ITEMS:
        raise ValueError(f"it has more than {_MAX_ITEMS:,} items")
    kind = array.dtype.kind
    is_finite = kind == "f" and array.dtype.char != "g" and _numpy().isfinite(array).all()
    items = pack_items(array)
    return Encoded(serialise(items)) if is_finite or kind in "biumM" else items


def pack_items(array: Any) -> list[Any]:
    """The items of a one-dimensional array. A record is a dict, so that its fields have names."""
    dtype = array.dtype
    if dtype.names is not None:
        records: list[dict[str, Any]] = [{} for _ in range(len(array))]
        for name in dtype.names:
            items = pack_items(array[name].ravel())
            size = math.prod(dtype[name].shape)
            for index, record in enumerate(records):
                field = items[index * size : (index + 1) * size]
                record[name] = field if dtype[name].shape else field[0]
        return records
    if dtype.kind in "mM":
        array = array.astype("int64")
    elif dtype.char == "g":
        # Python's float has too little precision for a long double.
        return [_numpy().format_float_scientific(item, unique=True) for item in array]
    elif dtype.char == "G":
        raise TypeError(f"the dtype {dtype} is not supported")
    return list(array.tolist())


def unpack_items(items: list[Any], dtype: Any) -> Any:
    numpy = _numpy()
    if type(items) is not list:
        raise ValueError("its items are not a list")
    if len(items) * dtype.itemsize > _MAX_BYTES:
        raise ValueError("it is too large")
    if dtype.names is not None:
        records = numpy.zeros(len(items), dtype)
        for name in dtype.names:
            field = [record[name] for record in items]
            if dtype[name].shape:
                field = [item for part in field for item in list.copy(part)]
            records[name] = unpack_items(field, dtype[name].base).reshape(records[name].shape)
        return records
    if dtype.kind == "O":
        return numpy.fromiter(items, dtype, len(items))
    if any(type(item) in (list, tuple, range) for item in items):
        raise ValueError("its items are not a flat list")
    if dtype.kind in "mM":
        return numpy.array(items, "int64").astype(dtype)
    if dtype.kind in "US" and items:
        # A placeholder may be longer than the secret that it stands for.
        widest = numpy.dtype((dtype.type, max(map(len, items))))
        if widest.itemsize > dtype.itemsize:
            return unpack_items(items, widest)
    return numpy.array(items, dtype)
