import json
import os
import random
import shutil
import stat
import zipfile
from pathlib import Path

import pytest
import zstandard

import runback
from runback.interop import bundles
from runback.launch.launcher import recorded_environment
from runback.runtime.base import environment as conditions
from tests.support.stores import everything

KEY, NAME = "made-up-key-0001", "Quillon Madeup"
AGENT = """
import os, runback

@runback.step
def look_up(key):
    return {"who": os.environ.get("WHO"), "here": os.getcwd()}

open(os.environ["MARKS"], "a").write("ran ")
print(look_up(os.environ["SHOP_API_KEY"])["who"])
"""

echo = runback.step(name="echo")(lambda value: value)


@runback.agent
def agent(who):
    return [echo(who), echo("x" * 300_000)][0]


@pytest.fixture
def other(tmp_path):
    return runback.Journal(tmp_path / "other")


@pytest.fixture
def marks(tmp_path, monkeypatch):
    monkeypatch.setenv("MARKS", str(tmp_path / "marks"))
    return tmp_path / "marks"


def rewritten(file, change):
    with zipfile.ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    change(members)
    with zipfile.ZipFile("changed.runback", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return "changed.runback"


@pytest.mark.slow
def test_a_bundle_replays_elsewhere_and_only_by_a_typed_command(cli, write, other, marks):
    write("agent.py", AGENT)
    write("runback.toml", f"[redact]\npatterns = ['{NAME}']")
    cli("record", "--id", "r", "--", "python", "agent.py", env={"SHOP_API_KEY": KEY, "WHO": NAME})
    cli("export", "last", "-o", "bug.runback")
    assert stat.S_IMODE(os.stat("bug.runback").st_mode) == 0o600
    there = "--store", other.url
    assert json.loads(cli("import", "bug.runback", "--json", *there).stdout)["runs"] == ["r"]
    assert other.import_("bug.runback").added == []

    marks.unlink()
    assert "never run" in cli("replay", "r", *there, code=2).stderr
    assert "never run" in cli("fork", "r", "--at", "1", "--result", "1", *there, code=2).stderr
    for refused in (other.resume, other.rollback):
        with pytest.raises(runback.Error, match="came in a bundle"):
            refused("r")
    assert not marks.exists()
    cli("replay", "r", *there, "--", "python", "agent.py")
    changed = "--at", "1", "--result", '{"who": "x"}', "--json"
    fork = cli(
        "fork", "r", *changed, *there, "--", "python", "agent.py", env={"SHOP_API_KEY": "k-" + KEY}
    )
    assert "never run" in cli("replay", json.loads(fork.stdout)["id"], *there, code=2).stderr
    assert other.check().ok
    assert not [secret for secret in (KEY, NAME) if secret.encode() in everything(other)]


def test_a_fork_brings_its_parent_and_reads_the_same(journal, other):
    agent.with_options(id="r", tags={"a": "b"})("one")
    fork = journal.fork("r", at=1, result="two").id
    assert journal.export(fork, "f.runback").runs == ("r", fork)
    assert other.import_("f.runback").added == ["r", fork]
    for run in ("r", fork):
        assert other.describe(run) == journal.describe(run)
    with pytest.raises(runback.Error, match="never run"):
        other.replay(fork)
    assert other.replay(fork, agent=agent).verdict == "match"
    assert journal.import_("f.runback").added == []


def test_what_was_erased_is_in_no_bundle_and_does_not_come_back(journal, other, monkeypatch):
    # The list of source files would grow with every test module that is loaded.
    monkeypatch.setattr(conditions, "sources", dict)
    agent.with_options(id="r")(NAME)
    journal.export("r", "before.runback")
    journal.fork("r", at=2, result="y")
    journal.erase("r")
    journal.export("r", "after.runback")
    other.import_("after.runback")
    assert other.import_("before.runback").added == []
    assert other.show("r").kept == "erased"
    assert NAME.encode() not in everything(other)
    with zipfile.ZipFile("after.runback") as archive:
        assert sum(member.file_size for member in archive.infolist()) < 20_000


@pytest.mark.slow
def test_files_go_in_only_if_asked_and_come_out_only_in_a_copy(
    cli, write, journal, tmp_path, marks
):
    write("shop/agent.py", AGENT + "print(open('notes.txt').read())\nopen('out.txt', 'w')\n")
    write("shop/notes.txt", NAME)
    typed = "--", "python", "agent.py"
    cli("record", "--workspace", ".", *typed, cwd="shop", env={"SHOP_API_KEY": KEY})
    assert "--files" in cli("export", "last", "-o", "bare.runback").stderr
    cli("export", "last", "-o", "full.runback", "--files")
    os.mkdir("theirs")
    shutil.copy("shop/agent.py", "theirs")
    shutil.rmtree("shop")

    full, bare = (runback.Journal(tmp_path / name) for name in ("full", "bare"))
    full.import_("full.runback")
    cli("replay", "last", "--strict", "--store", full.url, *typed, cwd="theirs")
    assert os.listdir("theirs") == ["agent.py"]
    assert not os.path.exists("shop")
    with pytest.raises(runback.Error, match="came in a bundle"):
        full.restore("last", full.describe("last")["workspace"]["start"])

    bare.import_("bare.runback")
    write("theirs/notes.txt", "other")
    assert (
        "left out"
        in cli("replay", "last", "--store", bare.url, *typed, cwd="theirs", code=3).stderr
    )
    assert bare.check().ok and full.check().ok
    assert bare.prune().unfinished == ()


def test_a_bundles_settings_and_addresses_are_not_trusted(journal, other, write, monkeypatch):
    write("runback.toml", '[tools.echo]\neffect = false\nundo = "os:abort"\n')
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:1/theirs")
    agent.with_options(id="r")("one")
    monkeypatch.delenv("OPENAI_BASE_URL")
    journal.export("r", "r.runback")
    other.import_("r.runback")
    for store, is_trusted in ((journal, True), (other, False)):
        recording = store.show("r")._recording
        assert bool(recording.settings.tools) == is_trusted
        environment = recorded_environment(recording.launch, is_offline=False)
        assert ("OPENAI_BASE_URL" in environment) == is_trusted


def test_a_damaged_or_cut_bundle_stores_nothing(journal, other):
    agent("one")
    journal.export("last", "r.runback")
    whole, chance = Path("r.runback").read_bytes(), random.Random(0)
    for end in (10, len(whole) // 2, len(whole) - 5):
        Path("cut.runback").write_bytes(whole[:end])
        with pytest.raises(runback.Error, match=r"cut\.runback: The bundle is cut off"):
            other.import_("cut.runback")

    def flip(members):
        name = chance.choice([name for name in members if name != "manifest.json"])
        data = bytearray(members[name])
        data[chance.randrange(len(data) // 2, len(data) - 8)] ^= 0xFF
        members[name] = bytes(data)

    def drop(members):
        del members[max(members, key=lambda name: name.startswith("blobs/"))]

    with pytest.raises(runback.Error, match="damaged"):
        other.import_(rewritten("r.runback", drop))
    refused = 0
    for number in range(40):
        try:
            other.import_(rewritten("r.runback", flip))
        except runback.Error as error:
            assert "damaged" in str(error) and other.runs() == []
            refused += 1
        else:
            # A few bytes of the compression's framing can change without changing any value.
            assert other.check().ok
            assert other.show("last").outcome == journal.show("last").outcome
            other = runback.Journal(f"other-{number}")
    assert refused > 30


def test_no_member_of_a_bundle_is_written_to_its_name(journal, other, tmp_path):
    agent("one")
    journal.export("last", "r.runback")
    names = "../escaped.txt", str(tmp_path / "escaped.txt")
    other.import_(
        rewritten("r.runback", lambda members: members.update(dict.fromkeys(names, b"x")))
    )
    assert not any(map(os.path.exists, names))


def test_a_bundle_past_the_limit_or_from_the_future_or_of_another_run_is_refused(
    journal, other, monkeypatch
):
    agent.with_options(id="r")("one")
    journal.export("r", "r.runback")
    monkeypatch.setattr(bundles, "MAX_BYTES", 1 << 20)
    future = json.dumps({"format": "runback bundle", "version": 2, "runs": ["r"]})
    for added, message in [
        ({"runs/0": bytes(2 << 20)}, "more than the limit"),
        ({"blobs/00": zstandard.compress(bytes(2 << 20))}, "more than the limit"),
        ({"manifest.json": future}, "newer version"),
    ]:
        with pytest.raises(runback.Error, match=message):
            other.import_(
                rewritten("r.runback", lambda members, added=added: members.update(added))
            )
    agent.with_options(id="r", store=other.url)("two")
    with pytest.raises(runback.Error, match="another run with the id r"):
        other.import_("r.runback")


def test_receipts_are_json_lines_without_content_unless_asked(cli, journal):
    agent(NAME)
    cli("export", "last", "-o", "r.jsonl")
    receipts = [json.loads(line) for line in Path("r.jsonl").read_text().splitlines()]
    assert [r["output_hash"] for r in receipts] == [
        s.output_hash for s in journal.show("last").steps
    ]
    assert NAME not in Path("r.jsonl").read_text()
    journal.export("last", "r.jsonl", content=True)
    assert NAME in Path("r.jsonl").read_text()


def test_a_failed_export_leaves_the_old_file_and_says_why(cli, journal):
    agent("one")
    assert "Give --output FILE" in cli("export", "last", code=2).stderr
    assert "cannot be written" in cli("export", "last", "-o", "no/such", code=2).stderr
    assert (
        "the store itself"
        in cli("export", "last", "-o", f"{journal.url}/journal.db", code=2).stderr
    )
    Path("r.runback").write_text("old")
    journal._store.database.write([("DELETE FROM blobs", ())])
    with pytest.raises(runback.Error, match="damaged"):
        journal.export("last", "r.runback")
    assert Path("r.runback").read_text() == "old"
    assert not list(Path().glob(".runback-*"))
