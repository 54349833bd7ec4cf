import json
import socket
import subprocess
import threading

import pytest

import runback
from runback.reports.audit import audit
from runback.reports.contents import Contents
from tests.support.desk import Desk
from tests.support.reviewing import POLICY, expired, failing, imported, persist, printed, record
from tests.support.world import World

AGENT = """
import httpx, runback, sys

request = {"model": "small", "messages": [{"role": "user", "content": "Hello"}]}
httpx.post(sys.argv[1] + "/v1/chat/completions", json=request)
runback.effect(name="pay", scope="payments:write")(lambda: 1)()
runback.checkpoint("paid", {"paid": True})
"""


def statuses(report):
    return {finding.aspect: finding.status for finding in report.findings}


def finding(report, aspect):
    return next(each for each in report.findings if each.aspect == aspect)


def commit():
    identity = "-c", "user.name=test", "-c", "user.email=test@example.com"
    for words in (["init"], ["add", "."], [*identity, "commit", "-m", "Start"]):
        subprocess.run(["git", *words], check=True, capture_output=True)


@pytest.mark.slow
def test_a_run_can_preserve_everything(journal, cli, write, server, capsys):
    server.answer = lambda request: {"model": "small-1", "choices": []}
    write("agent.py", AGENT), write("runback.toml", POLICY), write(".gitignore", "store\n")
    commit()
    cli("record", "--", "python", "agent.py", server.url)
    report = json.loads(printed(capsys, "audit", "last", "--json"))
    assert [each["status"] for each in report["findings"]] == ["preserved"] * 10
    assert (report["supports"], report["obstacles"]["replay"]) == ("replay", [])
    assert "The recording supports reconstruction and replay." in printed(capsys, "audit", "last")


def test_uncommitted_code_is_partial(journal, write):
    write("agent.py", "old"), commit(), write("agent.py", "new")
    code = finding(journal.audit(record(lambda: None)), "code")
    assert (code.status, "agent.py" in code.gaps[0].reason) == ("partial", True)


def test_each_gap_of_a_bare_run_has_a_remedy(journal, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    report = journal.audit(record(lambda: runback.step(kind="model")(lambda: "words")()))
    assert {aspect: s for aspect, s in statuses(report).items() if s != "preserved"} == {
        **dict.fromkeys(("code", "configuration", "state"), "partial"),
        **dict.fromkeys(("model", "permissions"), "missing"),
    }
    for each in report.findings:
        assert bool(each.gaps) == (each.status != "preserved")
        assert all(gap.remedy for gap in each.gaps)


def test_it_promises_a_replay_only_where_one_matches(journal, server):
    lock = runback.step(name="lock")(threading.Lock)
    inside = runback.step(name="outer")(lambda: bool(lock()))
    address = "127.0.0.1", int(server.url.rpartition(":")[2])
    for run, body, tools, supports in (
        ("whole", lambda: World().read("due")(), "preserved", "replay"),
        ("unstorable", lambda: bool(lock()), "partial", "reconstruction"),
        ("skipped", lambda: inside(), "partial", "replay"),
        ("socket", lambda: socket.create_connection(address).close(), "missing", "reconstruction"),
        ("waiting", lambda: runback.ask("Go?"), "preserved", "reconstruction"),
    ):
        report = journal.audit(record(body, run))
        assert (run, statuses(report)["tools"], report.supports) == (run, tools, supports)
        assert (journal.replay(run).verdict == "match") == (supports == "replay")


def test_an_effect_in_doubt_is_a_gap_until_it_is_settled(journal):
    world = World(cut="pay")
    record(lambda: (world.effect("mail")(), world.effect("pay")()))
    effects = finding(journal.audit("run"), "effects")
    assert (effects.status, effects.kept) == ("partial", "1 succeeded, 1 with outcome unknown")
    assert (effects.gaps[0].steps, "runback settle run" in effects.gaps[0].remedy) == ((2,), True)
    journal.settle("run", "pay", "paid")
    found = statuses(journal.audit("run"))
    assert (found["effects"], found["human_decisions"]) == ("preserved", "preserved")


def test_an_effect_that_raised_may_have_acted(journal):
    pay = failing(TimeoutError(), effect=True)
    [gap] = finding(journal.audit(record(lambda: persist(pay))), "effects").gaps
    assert (gap.steps, gap.reason) == ((1,), "failed, and may have acted before that")


def test_a_decision_is_preserved_with_its_name(journal):
    record(lambda: runback.ask("Go?"))
    journal.answer("run", "ask", "yes", by="ops")
    decisions = finding(journal.audit("run"), "human_decisions")
    assert (decisions.status, decisions.kept) == ("preserved", "1 decision, by ops")


def test_a_redacted_value_is_partial(journal, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "made-up-8f3k2j9d7s")
    report = journal.audit(record(lambda: bool(World().read("key")("made-up-8f3k2j9d7s"))))
    assert [gap.reason for gap in finding(report, "tools").gaps] == [
        "arguments: redacted",
        "results: redacted",
    ]
    assert report.supports == journal.replay("run").verdict.replace("match", "replay")


@pytest.mark.parametrize("how", ["expired", "not captured"])
def test_a_run_without_its_values_supports_only_a_rerun(journal, server, write, how):
    write("runback.toml", POLICY + '[capture]\ndefault = "hashes"' * (how != "expired"))
    Desk(server).record()
    run = journal.show("desk")
    report = audit(Contents(expired(run)._recording)) if how == "expired" else journal.audit(run)
    found = statuses(report)
    assert (found["instructions"], found["tools"]) == ("missing", "missing")
    assert (found["model"], found["effects"]) == ("preserved", "preserved")
    assert (report.supports, report.command) == ("rerun", None)
    assert report.obstacles["reconstruction"] == (f"values are {how} at steps 1, 2, 3",)


def test_an_imported_run_can_be_reconstructed_and_not_replayed(journal, write, capsys):
    report = journal.audit(imported(journal, write))
    found = statuses(report)
    assert (report.supports, found["context"], found["tools"]) == (
        "reconstruction",
        "preserved",
        "preserved",
    )
    lacking = "code", "configuration", "instructions", "state", "permissions", "human_decisions"
    assert {found[aspect] for aspect in lacking} == {"missing"}
    assert "it was imported" in printed(capsys, "audit", "last")
