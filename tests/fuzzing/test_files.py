"""Stored values, bundles and traces come from other people. None may crash what reads it."""

import datetime as dt
import json
import zipfile
from contextlib import closing, suppress
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import msgspec
import pytest

import runback
from runback.core.codec import Undecodable, decode, decode_leniently, encode, parse, serialise
from runback.core.log.entries import link_after, to_datetime
from runback.interop import bundles, documents
from runback.store.importing import RunCopy
from tests.fuzzing.capped import ROUNDS, capped
from tests.fuzzing.damage import DEPTHS, garbled, gzip_bomb, mutated, nested, zstd_bomb

CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
CHAT = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "a", "content": "1"},
    {"role": "assistant", "content": "It is $1."},
]


def is_refused(data):
    decode_leniently(data)
    try:
        decode(data)
    except Undecodable:
        return True
    return False


@capped
def test_no_stored_value_makes_decoding_crash(chance):
    today = dt.datetime(2026, 1, 1, tzinfo=dt.UTC)
    values = b"x", {1}, range(3), Decimal(1), Fraction(1, 3), today, {(1,): 2j}, KeyError(10**400)
    trees = parse(encode(list(values)).data)
    forged = (serialise(mutated(chance.choice(trees), chance)) for _ in range(ROUNDS * 30))
    assert sum(map(is_refused, forged))


@capped
def test_a_small_value_cannot_fill_the_memory_or_take_for_ever(_):
    vast = {"$runback": "range", "value": [0, 10**8, 1]}
    bombs = {
        **dict.fromkeys(("tuple", "set", "timedelta"), vast),
        **dict.fromkeys(("dict", "ordered_dict"), (vast,)),
        "deque": {"items": vast, "maxlen": None},
        "fraction": ["1e999999999"],
    }
    for form, value in bombs.items():
        assert is_refused(serialise({"$runback": form, "value": value}))
    assert decode(encode((range(10**8),)).data) == (range(10**8),)


def is_imported(journal, data):
    Path("file").write_bytes(data)
    try:
        added = journal.import_("file").added
    except runback.Error:
        return False
    for run in added:
        for read in (journal.describe, journal.audit, journal.review, journal.claims):
            with suppress(runback.Error):
                read(run)
    return True


def members_of_a_bundle():
    pay = runback.effect(name="pay")(lambda cents: {"paid": cents})
    runback.agent(lambda: pay(runback.checkpoint("c", 5)), name="a").with_options(id="r")()
    runback.Journal().export("r", "r.runback")
    with zipfile.ZipFile("r.runback") as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(members):
    with zipfile.ZipFile("forged.runback", "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return Path("forged.runback").read_bytes()


@capped
def test_no_forged_bundle_crashes_an_import_or_what_reads_it(chance):
    members, accepted = members_of_a_bundle(), 0
    copy = msgspec.msgpack.decode(members["runs/0"], type=RunCopy)
    for round in range(ROUNDS):
        entries = [msgspec.msgpack.decode(row.entry) for row in copy.entries]
        place = chance.randrange(len(entries))
        entries[place] = mutated(entries[place], chance)
        rows, link = [], b""
        for row, packed in zip(copy.entries, map(msgspec.msgpack.encode, entries), strict=True):
            rows.append(row._replace(entry=packed, link=(link := link_after(link, packed))))
        forged = msgspec.msgpack.encode(msgspec.structs.replace(copy, entries=rows))
        other = runback.Journal(f"store-{round}")
        with closing(other._store.database):
            accepted += is_imported(other, zipped(members | {"runs/0": forged}))
            is_imported(other, zipped(members | {"runs/0": garbled(forged, chance)}))
            is_imported(other, garbled(Path("r.runback").read_bytes(), chance))
            assert other.check().ok
    assert 0 < accepted < ROUNDS


def test_a_forged_time_can_still_be_shown():
    assert [to_datetime(time).astimezone(dt.UTC).year for time in (-(2**62), 2**62)] == [1970, 2200]


@capped
def test_no_trace_crashes_an_import_or_what_reads_it(chance):
    journal = runback.Journal()
    assert is_imported(journal, serialise(CHAT))
    journal.export("last", "spans.json", format="otlp", content=True)
    for document in CHAT, json.loads(Path("spans.json").read_text()):
        forged = (serialise(mutated(document, chance)) for _ in range(ROUNDS))
        assert sum(is_imported(journal, data) for data in forged)
        for _ in range(ROUNDS):
            is_imported(journal, garbled(serialise(document), chance))
    assert journal.check().ok


@capped
def test_a_small_file_cannot_fill_the_memory_or_the_stack(_):
    # Measuring up to the real limits takes seconds. The bombs stay far larger than the cap.
    bundles.MAX_BYTES = documents.MAX_BYTES = 16 << 20
    journal, members = runback.Journal("other"), members_of_a_bundle()
    for bomb in gzip_bomb(1024), zipped(members | {"blobs/00": zstd_bomb(4096)}):
        Path("bomb").write_bytes(bomb)
        with pytest.raises(runback.Error, match="the limit"):
            journal.import_("bomb")
    # Deflated, and by its entry in the directory 100 bytes long.
    liar = bytearray(zipped({"manifest.json": gzip_bomb(1024)[10:]}))
    entry = liar.rindex(b"PK\1\2")
    liar[entry + 10], liar[entry + 24 : entry + 28] = 8, (100).to_bytes(4, "little")
    assert not is_imported(journal, liar)
    for text in map(nested, DEPTHS):
        assert not is_imported(journal, text.encode())
        assert not is_imported(journal, zipped(members | {"runs/0": b"\x91" * len(text)}))
        # JSON within a string gets past the limit on the file's own depth.
        call = {**CALL, "function": {"name": "f", "arguments": f'{{"a": {text}}}'}}
        asked, answered = {**CHAT[1], "tool_calls": [call]}, {**CHAT[2], "content": text}
        is_imported(journal, serialise([CHAT[0], asked, answered, CHAT[3]]))
    assert journal.check().ok
