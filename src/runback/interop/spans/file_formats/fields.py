"""Converts span records into structs, and names the position of whatever does not fit.

msgspec checks the structure. The `Field` types here read ids, numbers and times, which exporters
write in many forms. A position is a JSON path such as `$.resourceSpans[0]`.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any, Generic, TypeVar

import msgspec

from runback.core.errors import Error
from runback.interop.traces import microseconds
from runback.providers.loose import as_count, first, show

T = TypeVar("T")

MAX_SPANS = 200_000
TRACE_ID_DIGITS = 32
SPAN_ID_DIGITS = 16
HEX = re.compile(r"[0-9a-fA-F]+")
NUMBER = re.compile(r"-?[0-9]{1,40}(?:\.[0-9]{1,40})?(?:[eE][+-]?[0-9]{1,3})?")

_INTEGER = re.compile(r"-?[0-9]{1,40}")
_TIME_UNITS = ((10**11, 10**6), (10**14, 1000), (10**17, 1))
"""The counts below which a time is in seconds, milliseconds and microseconds, with each unit."""


def convert(value: Any, shape: type[T], position: str) -> T:
    try:
        return msgspec.convert(value, shape, dec_hook=_read_field)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$")
        if not problem.startswith("should be"):
            problem = f"is not valid: {problem[0].lower()}{problem[1:]}"
        raise format_error(position + path.rstrip("`"), problem) from None


def format_error(position: str, problem: str, hint: str = "") -> Error:
    return Error(f"{position} {problem}.", hint or "Correct the file, or export the trace again.")


def check_counts(spans_per_trace: Iterable[int]) -> None:
    count = max(spans_per_trace, default=0)
    if count > MAX_SPANS:
        raise Error(
            f"A trace has {count:,} spans, and the limit is {MAX_SPANS:,}.",
            "Export the file without that trace, or with only a part of it.",
        )


def items(record: Any, keys: Sequence[str], position: str) -> Iterator[tuple[Any, str]]:
    """Yields each item, with its position, of the list under the first key that has a value."""
    if record is None:
        return
    fields = convert(record, dict[str, Any], position)
    for key in keys:
        if fields.get(key) is not None:
            for index, item in enumerate(convert(fields[key], list[Any], f"{position}.{key}")):
                yield item, f"{position}.{key}[{index}]"
            return


def renamed(record: Any, spellings: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """Returns the record's value for each field, under whichever spelling the record uses."""
    values = {name: first(record, *keys) for name, keys in spellings.items()}
    return {name: value for name, value in values.items() if value is not None}


def dropped(attributes: int | None, events: int | None = None) -> list[str]:
    """Describes what a tracer reports that it dropped from a span."""
    counts = {"attributes": attributes, "events": events}
    return [f"the tracer dropped {count} of its {what}" for what, count in counts.items() if count]


def is_error(code: object) -> bool:
    """Whether a status code is the number for an error, or a name such as `STATUS_CODE_ERROR`."""
    return code in (2, "2") or (isinstance(code, str) and code.upper().endswith("ERROR"))


def should_be(expected: str, value: object) -> ValueError:
    as_json = show([value])[1:-1]
    return ValueError(f"should be {expected}, but is {as_json[:60]}")


class Field(Generic[T]):
    """A struct field that `read` converts. `read` raises ValueError for an invalid value."""

    def __init__(self, raw: Any = None) -> None:
        self.value = self.read(raw)

    def read(self, raw: Any) -> T:
        raise NotImplementedError


def _read_field(field_type: type[Field[Any]], raw: Any) -> Field[Any]:
    return field_type(raw)


class TraceId(Field[str]):
    def read(self, raw: Any) -> str:
        return required_id(raw, TRACE_ID_DIGITS)


class SpanId(Field[str]):
    def read(self, raw: Any) -> str:
        return required_id(raw, SPAN_ID_DIGITS)


class OptionalTraceId(Field[str | None]):
    def read(self, raw: Any) -> str | None:
        return read_id(raw, TRACE_ID_DIGITS)


class OptionalSpanId(Field[str | None]):
    def read(self, raw: Any) -> str | None:
        return read_id(raw, SPAN_ID_DIGITS)


class Integer(Field[int]):
    def read(self, raw: Any) -> int:
        return _read_integer(raw)


class Microseconds(Field[int | None]):
    def read(self, raw: Any) -> int | None:
        return _checked_time(_read_integer(raw), raw)


class Nanoseconds(Field[int | None]):
    """A time that is written in nanoseconds. Its `value` is in microseconds."""

    def read(self, raw: Any) -> int | None:
        return _checked_time(_read_integer(raw) // 1000, raw)


class AnyTime(Field[int | None]):
    """A time in ISO 8601, or a count since 1970 whose size shows its unit.

    The JavaScript SDK writes a pair of seconds and nanoseconds.
    """

    def read(self, raw: Any) -> int | None:
        if isinstance(raw, list) and len(raw) == 2:
            seconds, nanoseconds = map(_read_integer, raw)
            return _checked_time(seconds * 10**6 + nanoseconds // 1000, raw)
        if isinstance(raw, str) and not _INTEGER.fullmatch(raw):
            time = microseconds(raw)
            if time is None:
                raise should_be("a time in ISO 8601", raw)
            return _checked_time(time, raw)
        may_have_fraction = isinstance(raw, float) and abs(raw) < 1e14
        count = raw if may_have_fraction else _read_integer(raw)
        for limit, unit in _TIME_UNITS:
            if count < limit:
                return _checked_time(round(count * unit), raw)
        return _checked_time(count // 1000, raw)


def read_id(raw: Any, digits: int) -> str | None:
    """Returns a numeric id in lower-case hexadecimal, so that all file formats agree on it.

    Any other text is returned unchanged. An id that is empty or all zeros is None.
    """
    # Digits that are too many for hexadecimal are a number that was quoted to keep its precision.
    is_quoted_number = isinstance(raw, str) and len(raw) > digits and _INTEGER.fullmatch(raw)
    number = int(raw) if is_quoted_number else raw
    if type(number) is int and 0 <= number < 16**digits:
        raw = f"{number:x}"
    if raw is None:
        return None
    if not isinstance(raw, str):
        raise should_be("an id", raw)
    hexadecimal = raw.removeprefix("0x")
    if not HEX.fullmatch(hexadecimal):
        return raw or None
    return hexadecimal.lower().zfill(digits) if hexadecimal.strip("0") else None


def required_id(raw: Any, digits: int) -> str:
    found = read_id(raw, digits)
    if found is None:
        raise should_be("an id", raw)
    return found


def _read_integer(raw: Any) -> int:
    """JSON writers put a 64-bit number in quotes, or round it to a float. Null reads as zero."""
    if raw is None:
        return 0
    if type(raw) is int:
        return raw
    if isinstance(raw, str) and _INTEGER.fullmatch(raw):
        return int(raw)
    if isinstance(raw, str) and NUMBER.fullmatch(raw):
        # A float would round a time in nanoseconds.
        number = Decimal(raw)
        if number == int(number):
            return int(number)
    if isinstance(raw, float) and raw.is_integer():
        return int(raw)
    raise should_be("a whole number", raw)


def _checked_time(time: int, raw: Any) -> int | None:
    """Zero stands for a time that was never set."""
    if as_count(time) is None:
        raise should_be("a time since 1970 that fits in 64 bits", raw)
    return time or None
