import collections
import dataclasses
import datetime as dt
import enum
import json
import math
import pathlib
import sys
import threading
import types
import typing
import uuid
from decimal import Decimal
from fractions import Fraction

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

import runback
from runback.core.codec import (
    ArgumentEncoder,
    Undecodable,
    decode,
    decode_leniently,
    encode,
    encode_checked,
    overwrite,
)


class Tier(enum.StrEnum):
    GOLD = "gold"


class Access(enum.Flag):
    READ = 1
    WRITE = 2


@dataclasses.dataclass(frozen=True, slots=True)
class Line:
    tier: Tier
    sizes: tuple


@dataclasses.dataclass
class Order:
    line: Line
    placed: dt.datetime
    total: Decimal = dataclasses.field(init=False, default=Decimal(0))


class Point(typing.NamedTuple):
    x: int
    y: tuple


T = typing.TypeVar("T")


class Page(pydantic.BaseModel, typing.Generic[T], extra="allow"):
    items: list[T]
    size: int = 10
    _cursor: str = "start"

    @pydantic.field_validator("size")
    @classmethod
    def doubled(cls, size):
        return size * 2


class Shout(str):
    pass


class Refused(Exception):
    def __init__(self, *, status, retry_after):
        super().__init__(f"refused with {status}")
        self.status, self.retry_after = status, retry_after


def round_trip(value):
    encoded = encode_checked(value)
    assert not encoded.unserializable
    return decode(encoded.data)


def order():
    result = Order(Line(Tier.GOLD, (1, 2)), dt.datetime(2026, 1, 2, 3, 4, tzinfo=dt.UTC))
    result.total = Decimal("12.50")
    return result


@pytest.mark.parametrize(
    "value",
    [
        *(None, True, 0, -0.0, 1.0, 1e300, 2**64, -(2**200), math.inf, "", "é😀\0", "\ud800x"),
        *(b"\xff\0", bytearray(b"a"), (1, [2, (3,)]), {1}, frozenset({(1, 2)}), range(1, 9, 2), 2j),
        *({1: "a", (2, 3): None}, {"\udc00": 1}, {"$runback": "tuple", "value": [1]}),
        *(Decimal("1.10"), Fraction(1, 3), uuid.UUID(int=7), pathlib.Path("a/b")),
        *(pathlib.PureWindowsPath("c:/a"), dt.date(2026, 1, 2), dt.time(1, 2, fold=1)),
        dt.datetime(2026, 1, 2, tzinfo=dt.timezone(dt.timedelta(hours=2), "EET")),
        *(dt.timedelta(-1, 2, 3), collections.OrderedDict(b=1, a=2), collections.Counter("aab")),
        *(collections.deque([1], 3), collections.defaultdict(list, a=[1])),
        *(types.SimpleNamespace(a=(1,)), Tier.GOLD, Access.READ | Access.WRITE, Point(1, (2,))),
        pydantic.HttpUrl("https://example.com/a"),
        *(Shout("hey"), order(), Page[Line](items=[Line(Tier.GOLD, ())], size=2, more=b"x")),
    ],
    ids=ascii,
)
def test_a_value_comes_back_equal_and_of_the_same_type(value):
    copy = round_trip(value)
    assert (copy, type(copy), repr(copy)) == (value, type(value), repr(value))


def test_nan_and_enormous_integers_come_back():
    nan, huge = round_trip([math.nan, 10**5000])
    assert math.isnan(nan)
    assert huge == 10**5000


values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text(st.characters(exclude_categories=()))
    | st.sampled_from(["$runback", "value"])
    | st.binary()
    | st.datetimes()
    | st.decimals(allow_nan=False),
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text() | st.integers() | st.just("$runback"), inner)
    ),
    max_leaves=12,
)


@given(values)
def test_any_nesting_comes_back(value):
    assert repr(round_trip(value)) == repr(value)


def test_a_model_keeps_which_fields_were_set_and_its_private_state():
    page = Page[int](items=[1])
    page._cursor = "next"
    copy = round_trip(page)
    assert (copy.model_dump(exclude_unset=True), copy._cursor) == ({"items": [1]}, "next")


def test_a_time_that_pydantic_parsed_comes_back():
    moment = pydantic.TypeAdapter(dt.datetime).validate_python("2026-01-02T03:04:05+02:00")
    assert round_trip(moment).isoformat() == "2026-01-02T03:04:05+02:00"


def raised(action):
    with pytest.raises(Exception) as caught:
        action()
    return caught.value


@pytest.mark.parametrize(
    "error",
    [
        KeyError("a"),
        Refused(status=429, retry_after=dt.timedelta(seconds=3)),
        raised(lambda: pathlib.Path("/no/such/file").read_text()),
        raised(lambda: b"\xff".decode()),
        raised(lambda: json.loads("{")),
        raised(lambda: Page[int](items=["x"])),
        ExceptionGroup("two", [ValueError(1), KeyError(2)]),
        SystemExit(3),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_exception_comes_back_with_its_fields(error):
    copy = round_trip(error)
    assert (type(copy), str(copy), repr(copy)) == (type(error), str(error), repr(error))
    for field in ("status", "retry_after", "errno", "filename", "code", "lineno", "reason"):
        assert getattr(copy, field, None) == getattr(error, field, None)


def test_an_exception_whose_class_is_gone_is_caught_by_the_same_handlers():
    data = encode(Refused(status=429, retry_after=1)).data.replace(b":Refused", b":Gone")
    copy = decode(data)
    assert isinstance(copy, Exception)
    assert (type(copy).__name__, str(copy), copy.status) == ("Gone", "refused with 429", 429)


def test_a_renamed_class_is_named_with_its_field_and_can_still_be_inspected():
    data = encode({"orders": [order()]}).data.replace(b":Line", b":Gone")
    with pytest.raises(Undecodable) as caught:
        decode(data)
    assert caught.value.path == "orders[0].line"
    assert decode_leniently(data)["orders"][0].line["value"]["sizes"] == (1, 2)


def test_decoding_imports_nothing(write, monkeypatch, tmp_path):
    write("planted.py", "open('marker', 'w')\nclass Line: pass")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(Undecodable, match="not loaded"):
        decode(b'{"$runback": "dataclass", "class": "planted:Line", "value": {}}')
    assert "planted" not in sys.modules
    assert not (tmp_path / "marker").exists()


def test_a_class_of_another_kind_is_not_built():
    with pytest.raises(Undecodable):
        decode(b'{"$runback": "dataclass", "class": "threading:Thread", "value": {}}')


def test_what_cannot_be_stored_is_named_and_the_rest_is_kept():
    encoded = encode({"id": 1, "held": [threading.Lock()]})
    assert [field.path for field in encoded.unserializable] == ["held[0]"]
    assert decode_leniently(encoded.data)["id"] == 1


def test_a_value_that_contains_itself_is_unserializable():
    loop = []
    loop += [loop, loop]
    assert "contains itself" in encode(loop).unserializable[0].reason
    assert ArgumentEncoder().encode("f", {"loop": loop}).unserializable[0].path == "loop"


def test_a_registered_type_is_stored_and_a_broken_decoder_is_noticed_at_once():
    class Money:
        def __init__(self, cents):
            self.cents = cents

    assert encode(Money(5)).unserializable
    runback.register(Money, encode=lambda money: money.cents, decode=Money)
    assert round_trip([Money(5)])[0].cents == 5
    runback.register(Money, encode=lambda money: money.cents, decode=lambda cents: 1 / 0)
    assert "ZeroDivisionError" in encode_checked(Money(5)).unserializable[0].reason


EDITS = {
    "append": lambda m, i: m.append({"role": "user", "n": 1, "parts": ["x"]}),
    "many": lambda m, i: m.extend({"role": f"r{k}", "n": 0.0, "parts": []} for k in range(40)),
    "drop": lambda m, i: m.pop(i),
    "text": lambda m, i: m[i].update(role="edited"),
    "true": lambda m, i: m[i].update(n=True),
    "float": lambda m, i: m[i].update(n=1.0),
    "sign": lambda m, i: m[i].update(n=-0.0),
    "deep": lambda m, i: m[i]["parts"].append((1,)),
    "nan": lambda m, i: m[i].update(n=float("nan")),
    "tag": lambda m, i: m[i].update({"$runback": "tuple"}),
    "surrogate": lambda m, i: m[i].update(role="\ud800"),
    "cut": lambda m, i: m.__delitem__(slice(i + 8, None)),
    "object": lambda m, i: m[i].update(line=Line(Tier.GOLD, (i,))),
}


@given(st.lists(st.tuples(st.sampled_from(sorted(EDITS)), st.integers(0, 99)), max_size=8))
def test_remembering_a_conversation_never_hides_an_edit(edits):
    messages = [{"role": str(index), "n": 1, "parts": []} for index in range(66)]
    encoder = ArgumentEncoder()
    encoder.encode("model", {"messages": messages})
    before = encoder.encode("model", {"messages": messages})
    for name, index in edits:
        EDITS[name](messages, index % len(messages))
        expected = encode({"messages": messages})
        assert bool(encoder.edited(before)) == (expected.data != bytes(before.rope))
        before = encoder.encode("model", {"messages": messages})
        assert bytes(before.rope) == expected.data


def test_an_edit_is_repeated_in_place_through_every_reference():
    inner, kept = {"n": 1}, {"k": 2}
    outer = {"inner": inner, "list": [{"gone": 1}, kept]}
    assert overwrite(outer, {"inner": {"n": 5}, "list": [{"k": 2}, 3]})
    assert outer == {"inner": {"n": 5}, "list": [{"k": 2}, 3]}
    assert outer["inner"] is inner
    assert outer["list"][0] is kept
    assert not overwrite("text", "other")


@given(st.dictionaries(st.text(max_size=3), values | st.floats() | st.just(10**300), max_size=4))
def test_arguments_are_encoded_like_any_other_value(arguments):
    assert bytes(ArgumentEncoder().encode("f", arguments).rope) == encode(arguments).data


@pytest.mark.parametrize(("old", "new"), [(1, True), (1, 1.0), (0.0, -0.0), (None, 0), ("a", "b")])
def test_a_replaced_scalar_argument_counts_as_an_edit(old, new):
    encoder = ArgumentEncoder()
    arguments = encoder.encode("f", {"changed": old, "same": 7})
    assert encoder.edited(arguments) == {}
    arguments.values["changed"] = new
    assert list(encoder.edited(arguments)) == ["changed"]
