"""numpy and pandas values are stored exactly."""

import datetime as dt
import subprocess
import sys
from decimal import Decimal

import pytest

import runback
from runback.core.codec import Undecodable, decode, encode, encode_checked, parse
from runback.core.compare.difference import first_difference

np = pytest.importorskip("numpy")
pd = pytest.importorskip("pandas")

RECORD = np.dtype([("who", "U4"), ("at", "f4", (2,)), ("more", [("n", ">i2")])], align=True)
ARRAYS = [
    np.array([[0.1, np.nan], [-0.0, np.inf]], "f4"),
    np.asfortranarray(np.arange(6, dtype=">u2").reshape(2, 3)),
    np.arange(10)[::-3],
    np.array([2**64 - 1], "u8"),
    np.array(True),
    np.zeros((0, 3), "f2"),
    np.array([1 + 2j], "c8"),
    np.array([1], "g") / 3,
    np.array(["2026-01-02T03:04:05.000000006", "NaT"], "M8[ns]"),
    np.array([3], "m8[2D]"),
    np.array(["é", "longer"], "U9"),
    np.array([b"\xff\0a"]),
    np.array([[1, 2], None, Decimal("1.10")], object),
    np.array([("ann", (1, 2), (3,))], RECORD),
]
SCALARS = [np.float64(0.1), np.int8(-3), np.bool_(True), np.str_("a"), np.datetime64("2026-01")]
SCALARS += [
    pd.Timestamp("2026-07-01 01:30:00.000000001", tz="Europe/Lisbon"),
    *(pd.Timedelta(5, "ns"), pd.Period("2026Q1"), pd.Interval(1, 2), pd.NA, pd.NaT),
]


def frame():
    columns = {
        "cents": [1, 2],
        "share": [0.1, np.nan],
        "text": ["a", None],
        "objects": pd.Series(["a", "b"], dtype=object),
        "mixed": [dt.date(2026, 1, 1), {"a": 1}],
        "nullable": pd.array([2**62 + 1, None], "Int64"),
        "flag": pd.array([None, True], "boolean"),
        "string": pd.array(["a", None], "string"),
        "size": pd.Categorical(["s", None], ["s", "l"], ordered=True),
        "when": pd.to_datetime(["2026-01-01", None]).tz_localize("Asia/Tokyo"),
        "month": pd.period_range("2026-01", periods=2, freq="M"),
        "band": pd.cut([1, 5], 2),
    }
    made = pd.DataFrame(columns)
    made.attrs["unit"] = "cents"
    return made


def round_trip(value):
    encoded = encode_checked(value)
    assert encoded.unserializable == ()
    copy = decode(encoded.data)
    assert type(copy) is type(value)
    assert encode(copy) == encoded
    return copy


def test_arrays_and_scalars_come_back_exactly():
    for array in ARRAYS:
        copy = round_trip(array)
        assert (copy.dtype, repr(copy), copy.flags.writeable) == (array.dtype, repr(array), True)
        np.testing.assert_array_equal(copy, array, strict=True)
    assert round_trip(ARRAYS[1]).flags.f_contiguous
    for scalar in SCALARS:
        assert repr(round_trip(scalar)) == repr(scalar)


def test_frames_series_and_indexes_come_back_exactly():
    whole = frame()
    days = pd.date_range("2026-01-01", periods=2, freq="B", name="day")
    for each in (
        *(whole, whole.iloc[:0], whole[[]], pd.DataFrame(), whole.set_index(days)),
        whole.set_index(["cents", "size"]),
        pd.DataFrame([[1, "a"]], columns=[0, 0]),
        whole.groupby("text").agg({"cents": ["sum", "mean"]}),
    ):
        copy = round_trip(each)
        pd.testing.assert_frame_equal(
            copy, each, check_exact=True, check_index_type=True, check_column_type=True
        )
        assert copy.attrs == each.attrs
    for _, series in whole.items():
        pd.testing.assert_series_equal(round_trip(series), series, check_exact=True)
        pd.testing.assert_index_equal(round_trip(pd.Index(series)), pd.Index(series), exact=True)


def test_what_would_lose_something_is_a_gap_and_a_forgery_is_refused():
    for value in (np.ma.masked_equal([1, 2], 1), pd.Series([0, 1], dtype="Sparse[int]")):
        assert encode_checked(value).unserializable
    forged = encode(np.array(["a"] * 50)).data.replace(b"<U1", b"<U500000000")
    with pytest.raises(Undecodable, match="too large"):
        decode(forged)


def test_decoding_loads_neither_library():
    data = encode([np.zeros(1), frame()]).data
    program = (
        "import sys; from runback.core.codec import decode_leniently\n"
        "array, frame = decode_leniently(sys.stdin.buffer.read())\n"
        "print(frame['value']['cents'], {'numpy', 'pandas'} & sys.modules.keys())"
    )
    done = subprocess.run([sys.executable, "-c", program], input=data, capture_output=True)
    assert done.stdout == b"[1, 2] set()\n"


def test_a_run_with_frames_resumes_and_stores_no_secret(journal, write, monkeypatch, tmp_path):
    secret = "made-up-3f9a1c77e2b4"
    monkeypatch.setenv("SHOP_API_KEY", secret)
    write("runback.toml", "[tools.pay]\napproval = true")
    ran = []

    @runback.step
    def load():
        ran.append("load")
        return pd.DataFrame({"note": [f"use {secret}"], "cents": [5]})

    @runback.step
    def double(table, array):
        ran.append("double")
        table["cents"] *= 2
        array *= 2
        return np.array([secret])

    @runback.effect
    def pay(cents):
        ran.append(cents)

    @runback.agent
    def agent():
        table, array = load(), np.ones(2, int)
        texts = double(table, array)
        pay(table["cents"].sum() + array.sum())
        return table["note"][0] == f"use {texts[0]}" == f"use {secret}"

    with pytest.raises(runback.Waiting):
        agent.with_options(id="r")()
    journal.approve("r", "pay", by="ann")
    assert agent.with_options(id="r")() is True
    assert ran == ["load", "double", 14]
    assert journal.replay("r", agent=agent).verdict == "match"
    assert secret not in journal.show("r", "load").output["note"][0]
    assert secret not in journal.show("r", "double").output[0]


def test_a_recording_that_could_not_store_an_array_is_compared_on_its_class():
    unstorable = {
        "$runback": "unstorable",
        "value": "numpy:ndarray is not a type that Runback can store",
    }
    assert first_difference(unstorable, parse(encode(np.zeros(1)).data)) is None
    assert first_difference(unstorable, parse(encode(np.int8(1)).data))
