import json
import os
import random
from pathlib import Path

import pytest

import runback
from tests.support.stores import sql

echo = runback.step(name="echo")(lambda value: value)


@runback.agent
def agent():
    return [echo("first"), echo(["second " * 5] * 3)]


def flips(journal, table, column, key, every=1):
    """Flips each byte in turn, and puts it back."""
    chance = random.Random(0)
    update = f"UPDATE {table} SET {column} = ? WHERE {key} = ?"
    for place, data in sql(journal, f"SELECT {key}, {column} FROM {table} WHERE {column} NOT NULL"):
        for at in range(0, len(data), every):
            flipped = bytearray(data)
            flipped[at] ^= 1 << chance.randrange(8)
            journal._store.database.write([(update, (bytes(flipped), place))])
            yield place, at
        sql(journal, update, data, place)


@pytest.mark.parametrize(
    ("table", "column", "key", "every"),
    [
        ("entries", "entry", "position", 3),
        ("entries", "link", "position", 8),
        ("entries", "content", "position", 1),
        ("blobs", "data", "digest", 23),
    ],
)
def test_one_flipped_byte_anywhere_is_caught(journal, write, table, column, key, every):
    write("work/file.txt", "some text")
    agent.with_options(id="r", workspace="work")()
    caught = [
        (place, [each.run for each in journal.check().damage][:1])
        for place in flips(journal, table, column, key, every)
    ]
    assert len(caught) > 10
    assert [each for each in caught if each[1] != ["r"]] == []
    assert journal.check().ok


def test_it_names_what_is_damaged_and_what_is_still_usable(cli, journal):
    large = runback.agent(lambda: [echo("small"), echo(os.urandom(300_000).hex())][0])
    large.with_options(id="large")()
    agent.with_options(id="sound")()
    assert "no damage" in cli("check").stdout
    sql(journal, "DELETE FROM blobs WHERE length(data) > 100000")
    report = json.loads(cli("check", "--json", code=1).stdout)
    assert [(each["run"], each["steps"]) for each in report["damage"]] == [("large", [2])]
    assert report["intact"] == ["sound"]
    assert "the content of 1 of its 2 steps" in cli("check", code=1).stdout


@pytest.mark.parametrize(
    ("harm", "found"),
    [
        ("DELETE FROM entries WHERE position = (1 << 32) + 1", "chain of run r breaks"),
        (
            "DELETE FROM entries WHERE position BETWEEN (1 << 32) + 3 AND (1 << 32) + 9",
            "lost its end",
        ),
        ("DELETE FROM runs WHERE id = 'r'", "run r is missing"),
        ("UPDATE runs SET status = 'failed' WHERE id = 'r'", "list of runs does not match"),
        ("UPDATE runs SET stage = 1 WHERE id = 'r'", "lost its end"),
        ("DELETE FROM tags", "index of tags"),
        ("DELETE FROM entries WHERE position >> 32 = 1", "lost its beginning"),
    ],
)
def test_what_is_missing_or_misfiled_is_found(journal, harm, found):
    agent.with_options(id="r", tags={"a": "b"})()
    journal.fork("r", at=2, result=1)
    sql(journal, harm)
    assert found in " ".join(each.what for each in journal.check().damage)


def test_a_store_that_is_no_database_is_damage_and_none_at_all_is_not(cli, journal):
    cli("check")
    assert not os.path.exists(journal.url)
    os.mkdir(journal.url)
    Path(journal.url, "journal.db").write_bytes(b"not a database" * 100)
    assert "not a database" in cli("check", code=1).stdout
