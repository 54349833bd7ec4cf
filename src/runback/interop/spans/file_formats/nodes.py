"""Reads JSON of an expected shape, and says where it has another."""

from __future__ import annotations

import re
from collections.abc import Iterator
from decimal import Decimal
from math import isfinite
from typing import Any

from msgspec import Raw

from runback.core.errors import Error
from runback.interop.documents import parse_one
from runback.interop.traces import microseconds
from runback.providers.loose import show

TRACE_ID, SPAN_ID = 32, 16
"""Their lengths in hexadecimal digits."""

HEX = re.compile(r"[0-9a-fA-F]+")
_WHOLE = re.compile(r"-?[0-9]{1,40}")
_NUMBER = re.compile(r"-?[0-9]{1,40}(?:\.[0-9]{1,40})?(?:[eE][+-]?[0-9]{1,3})?")
_LAST_MOMENT = 253_402_300_799_000_000
"""The end of the year 9999, past which Python has no dates."""


class Node:
    """A value and its position. Null and absent are the same."""

    __slots__ = ("_above", "_label", "value")

    def __init__(self, value: Any, label: str, above: Node | None = None) -> None:
        self.value, self._label, self._above = value, label, above

    def error(self, problem: str, hint: str = "") -> Error:
        labels = [self._label]
        node = self._above
        while node:
            labels.append(node._label)
            node = node._above
        position = "".join(reversed(labels))
        return Error(f"{position} {problem}.", hint or "Correct it, or export the trace again.")

    def is_not(self, expected: str) -> Error:
        if self.value is None:
            return self.error("is missing")
        return self.error(f"should be {expected}, but is {show([self.value])[1:-1][:60]}")

    def has(self, *keys: str) -> bool:
        return isinstance(self.value, dict) and any(key in self.value for key in keys)

    def get(self, *keys: str) -> Node:
        """The first of the fields that has a value."""
        fields = self.fields()
        key = next((key for key in keys if fields.get(key) is not None), keys[0])
        return Node(fields.get(key), f".{key}", self)

    def fields(self) -> dict[str, Any]:
        if self.value is None:
            return {}
        if not isinstance(self.value, dict):
            raise self.is_not("an object")
        return self.value

    def items(self) -> list[Node]:
        if self.value is not None and not isinstance(self.value, list):
            raise self.is_not("a list")
        return [Node(item, f"[{index}]", self) for index, item in enumerate(self.value or ())]

    def parsed_items(self) -> Iterator[Node]:
        """Of a list whose items may still be unparsed JSON."""
        for item in self.items():
            if isinstance(item.value, Raw):
                yield Node(parse_one(bytes(item.value)), item._label, self)
            else:
                yield item

    def text(self) -> str | None:
        if self.value is not None and not isinstance(self.value, str):
            raise self.is_not("text")
        return self.value or None

    def whole(self) -> int | None:
        """JSON writers put a number of 64 bits in quotes, or round it to a float."""
        value = self.value
        if value is None or type(value) is int:
            return value
        if isinstance(value, str) and _WHOLE.fullmatch(value):
            return int(value)
        if isinstance(value, str) and _NUMBER.fullmatch(value):
            # A float would round a time in nanoseconds.
            value = Decimal(value)
            if value == int(value):
                return int(value)
        if isinstance(value, float) and value.is_integer():
            return int(value)
        raise self.is_not("a whole number")

    def real(self) -> Any:
        """A number in quotes is one too. NaN and the infinities stay the text that they are."""
        is_quoted = isinstance(self.value, str) and _NUMBER.fullmatch(self.value)
        return float(self.value) if is_quoted and isfinite(float(self.value)) else self.value

    def id(self, digits: int) -> str | None:
        """In lower-case hexadecimal where it is a number, so that envelopes agree on it."""
        value = self.value
        if isinstance(value, str) and len(value) > digits and _WHOLE.fullmatch(value):
            # Too long for hexadecimal: a number that was quoted to keep its precision.
            value = int(value) if 0 <= int(value) < 16**digits else value
        if type(value) is int and 0 <= value < 16**digits:
            value = f"{value:x}"
        if value is not None and not isinstance(value, str):
            raise self.is_not("an id")
        if value and HEX.fullmatch(bare := value.removeprefix("0x")):
            return bare.lower().zfill(digits) if bare.strip("0") else None
        return value or None

    def own_id(self, digits: int) -> str:
        if (found := self.id(digits)) is None:
            raise self.is_not("an id")
        return found

    def time(self, per_microsecond: int) -> int | None:
        """Zero stands for a time that was never set."""
        return self._checked((self.whole() or 0) // per_microsecond)

    def any_time(self) -> int | None:
        """ISO 8601, or a count since 1970 whose size gives its unit away."""
        value = self.value
        if isinstance(value, str) and not _WHOLE.fullmatch(value):
            if (time := microseconds(value)) is None:
                raise self.is_not("a time in ISO 8601")
            return self._checked(time)
        count = value if isinstance(value, float) and abs(value) < 1e14 else self.whole() or 0
        for limit, unit in ((10**11, 10**6), (10**14, 1000), (10**17, 1)):
            if count < limit:
                return self._checked(round(count * unit))
        return self.time(1000)

    def _checked(self, time: int) -> int | None:
        if not 0 <= time <= _LAST_MOMENT:
            raise self.is_not("a time between 1970 and 9999")
        return time or None


def dropped(attributes: int | None, events: int | None = None) -> list[str]:
    counts = {"attributes": attributes, "events": events}
    return [f"the tracer dropped {count} of its {what}" for what, count in counts.items() if count]


def is_error(code: object) -> bool:
    """A status code as a number, or as a name such as `STATUS_CODE_ERROR`."""
    return code in (2, "2") or (isinstance(code, str) and code.upper().endswith("ERROR"))
