"""Stores pandas' frames, series, indexes and scalars. pandas is used only if the agent loaded it.

Each column is stored as a description of its dtype and a list of plain values. Where possible, a
frame's columns are stored under their names, so that a redaction path can name a column.
"""

from __future__ import annotations

import sys
from typing import Any

from runback.core.codec import arrays

_INDEXES = {
    *("Index", "RangeIndex", "MultiIndex", "CategoricalIndex", "IntervalIndex"),
    *("DatetimeIndex", "TimedeltaIndex", "PeriodIndex"),
}
_SCALARS = {"Timestamp", "Timedelta", "Period", "Interval"}
_MISSING = {"NAType": "NA", "NaTType": "NaT"}
_CLASSES = {"DataFrame", "Series", "Categorical", *_INDEXES, *_SCALARS, *_MISSING}


def _pandas() -> Any:
    return sys.modules["pandas"]


def is_pandas_class(cls: type) -> bool:
    return cls.__name__ in _CLASSES and cls.__module__.partition(".")[0] == "pandas"


def pack(value: Any) -> dict[str, Any]:
    kind = type(value).__name__
    if kind in _MISSING:
        return {"value": None}
    if kind == "RangeIndex":
        return {"name": value.name, "value": [value.start, value.stop, value.step]}
    if kind == "MultiIndex":
        codes = [level.tolist() for level in value.codes]
        return {"names": list(value.names), "levels": list(value.levels), "value": codes}
    if kind == "DataFrame":
        parts = _pack_frame(value)
    else:
        dtype, items = _pack_column(_pandas().Index([value]) if kind in _SCALARS else value)
        parts = {"dtype": dtype, "value": items}
    if kind == "Series" or kind in _INDEXES:
        parts["name"] = value.name
    if kind in ("DatetimeIndex", "TimedeltaIndex") and value.freq is not None:
        if _pandas().tseries.frequencies.to_offset(value.freqstr) != value.freq:
            raise TypeError("its frequency has no name")
        parts["freq"] = value.freqstr
    if kind in ("DataFrame", "Series"):
        parts["index"] = value.index
        if value.attrs:
            parts["attrs"] = dict(value.attrs)
    return parts


def unpack(cls: Any, parts: dict[str, Any]) -> Any:
    kind = cls.__name__
    if kind in _MISSING:
        return getattr(_pandas(), _MISSING[kind])
    if kind == "RangeIndex":
        start, stop, step = parts["value"]
        return cls(start, stop, step, name=parts["name"])
    if kind == "MultiIndex":
        codes = [list.copy(level) for level in parts["value"]]
        return cls(levels=parts["levels"], codes=codes, names=parts["names"])
    if kind == "DataFrame":
        frame = _unpack_frame(parts)
        frame.attrs = parts.get("attrs", {})
        return frame

    column = _unpack_column(parts["dtype"], parts["value"])
    if kind == "Categorical":
        return column
    if kind == "Series":
        series = cls(column, index=parts["index"], dtype=column.dtype, name=parts["name"])
        series.attrs = parts.get("attrs", {})
        return series
    index = _pandas().Index(column, dtype=column.dtype, tupleize_cols=False)
    if kind in _SCALARS:
        return index.tolist()[0]
    index.name = parts["name"]
    return cls(index, freq=parts["freq"]) if "freq" in parts else index


def overwrite(target: Any, new: Any) -> bool:
    """Changes a frame or series as pandas' `inplace=True` does. Other types are immutable."""
    if not hasattr(target, "_update_inplace"):
        return False
    target._update_inplace(new)
    target.attrs = new.attrs
    if target.ndim == 1:
        target.name = new.name
    return True


def _pack_frame(frame: Any) -> dict[str, Any]:
    dtypes = []
    columns = []
    for _, series in frame.items():
        dtype, items = _pack_column(series)
        dtypes.append(dtype)
        columns.append(items)
    parts = {"columns": frame.columns, "dtypes": dtypes}
    names = list(frame.columns)
    if frame.columns.is_unique and all(type(name) is str for name in names):
        return {**parts, "value": dict(zip(names, columns, strict=True))}
    return {**parts, "value": columns}


def _unpack_frame(parts: dict[str, Any]) -> Any:
    pandas = _pandas()
    stored = parts["value"]
    lists = stored.values() if isinstance(stored, dict) else stored
    columns = {}
    for position, (dtype, items) in enumerate(zip(parts["dtypes"], lists, strict=True)):
        column = _unpack_column(dtype, items)
        # Without the explicit dtype, pandas would infer another dtype for a column of objects.
        columns[position] = pandas.Series(column, dtype=column.dtype)
    frame = pandas.DataFrame(columns) if columns else pandas.DataFrame(index=parts["index"])
    frame.index = parts["index"]
    frame.columns = parts["columns"]
    return frame


def _pack_column(column: Any) -> tuple[Any, Any]:
    """Returns a description of the column's dtype, and the column's items."""
    pandas = _pandas()
    dtype = column.dtype
    if isinstance(dtype, sys.modules["numpy"].dtype):
        return arrays.pack_dtype(dtype), arrays.pack_flat(column.to_numpy())
    array = getattr(column, "array", column)
    if isinstance(dtype, pandas.CategoricalDtype):
        description = {"kind": "category", "categories": dtype.categories, "ordered": dtype.ordered}
        return description, array.codes.tolist()
    if isinstance(dtype, pandas.DatetimeTZDtype):
        # pandas 2 uses pytz, whose zones are stored by name.
        zone = getattr(dtype.tz, "zone", dtype.tz)
        return {"kind": "datetime", "unit": dtype.unit, "zone": zone}, array.asi8.tolist()
    if isinstance(dtype, pandas.PeriodDtype):
        return {"kind": "period", "name": dtype.name}, array.asi8.tolist()
    if isinstance(dtype, pandas.IntervalDtype):
        ends, left = _pack_column(array.left)
        _, right = _pack_column(array.right)
        return {"kind": "interval", "ends": ends, "closed": dtype.closed}, [left, right]

    if isinstance(dtype, pandas.StringDtype):
        uses_nan = dtype.na_value is not pandas.NA
        description = {"kind": "string", "storage": dtype.storage, "uses_nan": uses_nan}
    elif _is_known_by_name(dtype):
        description = {"kind": "nullable", "name": dtype.name}
    else:
        raise TypeError(f"the dtype {dtype} is not supported")
    pairs = zip(array.tolist(), array.isna(), strict=True)
    return description, [None if is_missing else item for item, is_missing in pairs]


def _is_known_by_name(dtype: Any) -> bool:
    pandas = _pandas()
    is_built_in = type(dtype).__module__.partition(".")[0] == "pandas"
    if not is_built_in or isinstance(dtype, pandas.SparseDtype):
        return False
    return bool(pandas.api.types.pandas_dtype(dtype.name) == dtype)


def _unpack_column(dtype: Any, items: list[Any]) -> Any:
    pandas = _pandas()
    numpy = sys.modules["numpy"]
    kind = dtype.get("kind") if isinstance(dtype, dict) else None
    if kind is None:
        return arrays.unpack_items(items, arrays.unpack_dtype(dtype))
    if type(items) is not list:
        raise ValueError("its items are not a list")
    if kind == "category":
        return pandas.Categorical.from_codes(items, dtype["categories"], dtype["ordered"])
    if kind == "datetime":
        times = arrays.unpack_items(items, numpy.dtype(f"datetime64[{dtype['unit']}]"))
        return pandas.DatetimeIndex(times).tz_localize("UTC").tz_convert(dtype["zone"]).array
    if kind == "period":
        ordinals = arrays.unpack_items(items, numpy.dtype("int64"))
        period = pandas.api.types.pandas_dtype(dtype["name"])
        return pandas.arrays.PeriodArray(ordinals, dtype=period)
    if kind == "interval":
        left, right = (_unpack_column(dtype["ends"], ends) for ends in items)
        return pandas.arrays.IntervalArray.from_arrays(left, right, closed=dtype["closed"])
    if kind == "string":
        missing = {"na_value": numpy.nan} if dtype["uses_nan"] else {}
        return pandas.array(items, dtype=pandas.StringDtype(dtype["storage"], **missing))
    return pandas.array(items, dtype=dtype["name"])
