import json
import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import runback
from runback.core.log.retention import STAGES, stage_due
from runback.core.settings import Periods, Retention
from runback.maintenance import pruning, sweeping
from tests.support import trajectories
from tests.support.stores import everything, sql
from tests.support.world import World

NAME, LATER = "Quillon Madeup", "Vesper Madeup"
DAY = 86_400_000_000

look_up = runback.step(name="look_up")(lambda question: {"asked": question})


@runback.agent
def desk(who):
    """Its second question grows from the first, and its last step is large."""
    history = [f"{who} writes line {number}: {os.environ.get('SALT')}" for number in range(300)]
    first = look_up(history)
    look_up([*history, first.get("note", LATER)])
    return len(look_up([who, "x" * 300_000, first.get("note", LATER)]))


def record(id, who=NAME, **options):
    desk.with_options(id=id, **options)(who)
    return id


def fork(journal, run, at=1):
    return journal.fork(run, at=at, result={"note": "changed"}, agent=desk).id


def hashes(journal, run):
    return [step.input_hash for step in journal.show(run).steps]


@pytest.mark.parametrize(
    ("rules", "has_acted", "by_age"),
    [
        (Retention(), False, "content content content"),
        (Retention("30d"), False, "content hashes hashes"),
        (Retention("30d", "1y"), True, "content hashes metadata"),
        (Retention(None, "30d"), False, "content metadata metadata"),
        (Retention("30d", "90d", Periods("1y")), False, "content hashes metadata"),
        (Retention("30d", "90d", Periods("1y")), True, "content content metadata"),
        (Retention("1d", "2d", Periods("30d", "Forever")), True, "content hashes hashes"),
    ],
)
def test_each_stage_comes_after_its_period(rules, has_acted, by_age):
    stages = [stage_due(rules, days * DAY, has_acted=has_acted) for days in (29, 31, 400)]
    assert " ".join(STAGES[stage] for stage in stages) == by_age


def test_content_goes_first_then_hashes_and_the_chain_still_verifies(journal):
    before = hashes(journal, record("r", tags={"tier": "gold"}))
    links = sql(journal, "SELECT link FROM entries")
    digest = bytes.fromhex(before[0].partition(":")[2])

    assert [each.kept for each in journal.prune(content="0s").pruned] == ["hashes"]
    run = journal.show("r")
    assert (run.kept, run.input, run.outcome, hashes(journal, "r")) == ("hashes", None, {}, before)
    assert run.steps[0].availability == {"input": "expired", "output": "expired"}
    assert sql(journal, "SELECT link FROM entries")[:-1] == links
    assert NAME.encode() not in everything(journal)
    assert digest in everything(journal)
    assert journal.check().ok
    assert journal.prune(content="0s").pruned == ()

    assert [each.kept for each in journal.prune(hashes="0s").pruned] == ["metadata"]
    run = journal.show("r")
    assert (run.tags, hashes(journal, "r")) == ({"tier": "gold"}, [None] * 3)
    assert [(step.name, step.status) for step in run.steps] == [("look_up", "ok")] * 3
    assert digest not in everything(journal)
    assert journal.check().ok


def test_a_dry_run_says_what_would_go_and_changes_nothing(journal):
    record("r")
    before = sql(journal, "SELECT * FROM entries")
    assert journal.prune(content="0s", dry_run=True).pruned[0].run == "r"
    assert journal.erase("r", dry_run=True).pruned[0].kept == "erased"
    assert sql(journal, "SELECT * FROM entries") == before


def test_young_pinned_and_waiting_runs_and_those_with_effects_are_kept(journal, write):
    write("runback.toml", '[retention]\ncontent = "0s"\n[retention.effects]\ncontent = "1y"')
    record("old")
    journal.pin(record("pinned"))
    runback.agent(lambda: World().effect("pay")()).with_options(id="acted")()
    with pytest.raises(runback.Waiting):
        runback.agent(lambda: runback.ask("Well?")).with_options(id="waiting")()
    assert journal.prune(content="1d").pruned == ()
    report = journal.prune()
    assert [each.run for each in report.pruned] == ["old"]
    assert {each.run: each.reason for each in report.spared} == {
        "pinned": "it is pinned",
        "waiting": "it is waiting",
    }
    assert journal.replay("pinned").verdict == "match"
    assert "it is pinned" in journal.erase("pinned").unfinished[0]
    journal.unpin("pinned")
    assert len(journal.erase(["pinned", "waiting"]).pruned) == 2
    assert journal.inbox() == []


def test_an_erased_customer_is_nowhere_in_the_store_and_disk_is_returned(cli, journal, write):
    write("work/letter.txt", f"Dear {NAME}")
    write("agent.py", f"import runback\nprint(runback.step(name='a')(str)('{NAME}'))\n")
    tag = f"customer={NAME}"
    cli("record", "--tag", tag, "--workspace", "work", "--", "python", "agent.py", NAME)
    noisy = runback.agent(lambda: look_up([NAME, os.urandom(500_000).hex()]))
    noisy.with_options(tags={"customer": NAME}, identity=NAME)()
    fork(journal, record("r", tags={"customer": NAME}))
    journal.note("r", wrong=f"{NAME} was overcharged", found="a call", change="none", by="on-call")
    check = lambda run: 1 / 0  # noqa: E731
    journal.cohort(at=1, result={"note": NAME}, check=check, name="desk", agent=desk)
    record("other", "Somebody Else")
    size = sum(file.stat().st_size for file in Path(journal.url).iterdir())

    report = json.loads(cli("prune", "--erase-tag", tag, "--json").stdout)
    assert {each["kept"] for each in report["pruned"]} == {"erased"}
    assert b"Quillon" not in everything(journal)
    assert sum(file.stat().st_size for file in Path(journal.url).iterdir()) < size - 500_000
    assert journal.check().ok
    assert journal.replay("other").verdict == "match"


@pytest.mark.parametrize("how", [{"content": "0s"}, {"hashes": "0s"}, None])
def test_forks_stay_whole_until_their_own_turn(journal, how):
    child = fork(journal, record("r"), at=2)
    grandchild = fork(journal, child, at=3)
    before = journal.describe(grandchild)

    def remove(run, *kept):
        for each in kept:
            journal.pin(each)
        report = journal.prune(**how) if how else journal.erase(run)
        assert [(each.run, each.shared_with) for each in report.pruned] == [(run, kept)]
        assert journal.check().ok
        for each in kept:
            assert journal.replay(each, agent=desk).verdict == "match"
            journal.unpin(each)

    remove("r", child, grandchild)
    assert journal.show("r").steps[0].input is None
    remove(child, grandchild)
    assert journal.describe(grandchild)["steps"] == before["steps"]
    remove(grandchild)
    assert b"Madeup" not in everything(journal)


def test_a_parent_keeps_only_what_its_forks_share(journal):
    child = fork(journal, record("r"))
    journal.erase("r")
    assert LATER.encode() not in everything(journal)
    again = journal.fork(child, at=1, result={"note": LATER}, agent=desk).id
    assert journal.replay(again, agent=desk).verdict == "match"
    assert len(journal.erase("r", forks=True).pruned) == 2
    assert b"Madeup" not in everything(journal)


def test_a_fork_keeps_the_files_that_it_shares(journal, write):
    write("work/kept.txt", "kept")
    save = runback.effect(name="save", undo="workspace", simulate=lambda text: 0)(
        lambda text: Path("saved.txt").write_text(text)
    )

    @runback.agent(workspace="work")
    def agent():
        save("first")
        save(look_up(Path("saved.txt").read_text()).get("note", LATER))

    os.chdir("work")
    agent.with_options(id="r", workspace=".")()
    child = journal.fork("r", at=2, result={"note": "changed"}, agent=agent).id
    journal.erase("r")
    assert journal.check().ok
    assert journal.replay(child, agent=agent).verdict == "match"
    assert LATER.encode() not in everything(journal)


def test_a_run_that_is_going_is_spared_and_loses_nothing(journal):
    record("old")
    reports = []

    @runback.agent
    def agent():
        desk(NAME)
        reports.append(journal.erase(["old", "live"]))
        return desk(NAME)

    agent.with_options(id="live")()
    assert reports[0].unfinished == ("Run live was not erased: it is running.",)
    assert journal.check().ok
    assert journal.show("live").steps[3].input["question"][1] == "x" * 300_000


def test_a_blob_that_a_run_stores_again_during_a_sweep_stays(journal, monkeypatch):
    record("old")
    delete_marked_blobs = sweeping.maintenance.delete_marked_blobs
    monkeypatch.setattr(
        sweeping.maintenance,
        "delete_marked_blobs",
        lambda *given: record("new") and delete_marked_blobs(*given),
    )
    journal.erase("old")
    assert journal.check().ok
    assert journal.replay("new").verdict == "match"


def test_a_second_prune_does_not_let_the_first_delete_what_a_run_needs(journal, monkeypatch):
    record("old")
    delete_marked_blobs = sweeping.maintenance.delete_marked_blobs

    def late(store, *given):
        record("new")
        sweeping.maintenance.mark_blobs(store)
        return delete_marked_blobs(store, *given)

    with monkeypatch.context() as patch:
        patch.setattr(sweeping.maintenance, "delete_marked_blobs", late)
        assert "another prune" in journal.erase("old").unfinished[0]
    assert journal.check().ok
    assert not journal.erase("new").unfinished
    assert NAME.encode() not in everything(journal)
    assert sql(journal, "SELECT * FROM doomed") == []


def test_an_imported_run_with_effects_is_kept_for_their_period(journal, write):
    write("runback.toml", '[retention]\ncontent = "0s"\n[retention.effects]\ncontent = "forever"')
    trajectories.imported(journal, trajectories.codex(), "a.jsonl")
    assert journal.prune().pruned == ()


def test_an_erased_run_does_not_deny_its_effects(journal):
    runback.agent(lambda: World().effect("pay")()).with_options(id="acted")()
    journal.erase("acted")
    assert "did not take place" not in str(journal.review("acted").to_json())


def test_a_fork_made_during_a_prune_stays_whole(journal, monkeypatch):
    record("r")
    rewrite, made = pruning.maintenance.rewrite, []

    def late(*given):
        made.extend([] if made else [fork(journal, "r", at=3)])
        rewrite(*given)

    monkeypatch.setattr(pruning.maintenance, "rewrite", late)
    assert journal.erase("r").pruned[0].shared_with == tuple(made)
    assert journal.replay(made[0], agent=desk).verdict == "match"


def test_a_reader_that_keeps_old_pages_alive_is_reported(journal, monkeypatch):
    monkeypatch.setattr("runback.store.sqlite._READERS_SECONDS", 0)
    record("r")
    with closing(sqlite3.connect(Path(journal.url, "journal.db"))) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM runs").fetchall()
        assert "another process is reading" in journal.erase("r").unfinished[0]
    assert journal.prune().unfinished == ()
    assert NAME.encode() not in everything(journal)


def test_an_erasure_by_tag_that_was_cut_short_can_be_finished(journal, monkeypatch):
    record("r", tags={"customer": "7"})
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(pruning, "sweep", lambda *_: 1 / 0)
        journal.erase(tags={"customer": "7"})
    with pytest.raises(runback.Error) as refusal:
        journal.erase(tags={"customer": "7"})
    assert refusal.value.hint.endswith("runback prune --erase r")
    journal.erase("r")
    assert NAME.encode() not in everything(journal)


def test_a_damaged_run_can_still_be_erased(journal):
    record("r")
    sql(journal, "UPDATE entries SET link = x'00' WHERE position & 255 = 2")
    assert "damage" in journal.prune(content="0s").spared[0].reason
    assert journal.erase("r").pruned[0].kept == "nothing"
    assert NAME.encode() not in everything(journal)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["--content=0s", "--erase=r"])
def test_every_command_copes_with_a_run_that_has_expired(cli, journal, write, server, how):
    write("work/a.txt", "a")
    post = f"httpx.post('{server.url}/chat/completions', json=dict(messages=[dict(role='user')]))"
    write("agent.py", f"import httpx, runback\nrunback.checkpoint('c', [1])\n{post}\nexit(1)")
    cli("record", "--id", "r", "--workspace", "work", "--", "python", "agent.py", code=1)
    record("other")
    cli("prune", how)
    assert "expired" in cli("show", "r").stdout
    assert "expired" in cli("show", "r", "2").stdout
    assert json.loads(cli("replay", "r", "--json", code=3).stdout)["verdict"] == "unverifiable"
    assert journal.replay("r").guard == "none"
    assert journal.audit("r").to_json() and journal.review("r").to_json()
    assert journal.scorecard().to_json() and journal.describe("r")["kept"] != "content"
    assert all(claim.verdict == "unverifiable" for claim in journal.claims("r").claims)
    assert journal.export("r", "r.jsonl") and journal.export("r", "r.json", format="otlp")
    assert journal.diff("r", "other").first
    cli("fork", "r", "--at", "2", "--resample", code=3)
    assert journal.blame("r", check=lambda run: False).step is None
    for refused in (journal.resume, journal.rollback):
        with pytest.raises(runback.Error, match="has expired"):
            refused("r")


def test_bad_calls_remove_nothing(cli, journal):
    record("r")
    assert "not a span" in cli("prune", "--content", "30", code=2).stderr
    assert "No run has" in cli("prune", "--erase-tag", "a=b", code=2).stderr
    assert "no run 'x'" in cli("prune", "--erase", "r", "--erase", "x", code=2).stderr
    assert "Pruned 0 runs" in cli("prune").stdout
    assert journal.show("r").kept == "content"


@pytest.mark.parametrize("how", [{"content": "0s"}, {"hashes": "0s"}])
def test_diff_claims_nothing_about_what_has_expired(journal, how):
    record("a"), record("b", "Somebody Else"), journal.pin(record("whole"))
    assert journal.diff("a", "whole").is_outcome_compared
    journal.prune(**how)
    assert journal.diff("a", "b").uncompared == (1, 2, 3)
    diff = journal.diff("a", "whole")
    assert (diff.first_difference, diff.is_outcome_compared) == (None, False)
