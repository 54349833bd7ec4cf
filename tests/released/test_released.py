"""What a released version stored opens, whole, in this one. `make.py` wrote each `format-N`."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

import runback
from runback.store.schema import MIGRATIONS
from tests.released.contents import DUMPED_SCHEMA, contents
from tests.support.postgres import connect

HERE = Path(__file__).parent
FORMATS = sorted(folder.name for folder in HERE.glob("format-*"))
SOURCES = ["sqlite", "postgres", "bundle"]
AGENT_OF = {
    **{name: name for name in ("values", "stream", "race", "support", "order", "ship")},
    "rolled-back": "support",
    "resumed": "pay",
    "approved": "close",
    "edit": "edit",
}
ORDINARY, ERRORS = ".", "errors"
"""The folders of the two sets of runs. The PostgreSQL dump holds both sets."""


@pytest.fixture(params=FORMATS)
def released(request, monkeypatch):
    shutil.copy(HERE / "agents.py", ".")
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:9")
    monkeypatch.setenv("SHOP_API_KEY", "another-made-up-key")
    # The recorded commands name `python` without a path.
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    return HERE / request.param


@pytest.fixture
def open_released(released, request, monkeypatch):
    """Gives a function that puts a set of runs into this test's store, and opens the store."""

    def open_released(source, runs):
        if source == "sqlite":
            shutil.copytree(released / runs / "store", os.environ["RUNBACK_STORE"])
        elif source == "bundle":
            runback.Journal().import_(released / runs / "runs.runback")
        else:
            url = request.getfixturevalue("postgres")
            dump = (released / "postgres" / "dump.sql").read_text()
            with connect(request.getfixturevalue("postgres_server")) as connection:
                connection.execute(dump.replace(DUMPED_SCHEMA, url.rpartition("schema=")[2]))
            monkeypatch.setenv("RUNBACK_STORE", url)
        return runback.Journal()

    return open_released


def held_by(folder):
    return list(map(json.loads, (folder / "contents.jsonl").read_text().splitlines()))


def lost(held, found):
    """A later version may tell more, but not less, and nothing else."""
    if isinstance(held, dict) and isinstance(found, dict):
        return [each for key in held for each in lost(held[key], found.get(key))]
    if isinstance(held, list) and isinstance(found, list) and len(held) == len(found):
        return [each for pair in zip(held, found, strict=True) for each in lost(*pair)]
    return [] if held == found else [(held, found)]


def command(agent):
    return [sys.executable, "agents.py", agent]


def test_todays_format_is_checked_in():
    for part in ("store", "runs.runback", "errors", "postgres", "judged"):
        fixture = HERE / f"format-{len(MIGRATIONS)}" / part
        assert fixture.exists(), "Run: python -m tests.released.make"


def test_a_loss_is_noticed_and_an_addition_is_not():
    assert lost([{"a": {"b": 1}}], [{"a": {"b": 1, "c": 2}, "d": 3}]) == []
    assert lost([{"a": {"b": 1}}], [{"a": {}}]) == [(1, None)]
    assert lost([1, 2], [1]) == [([1, 2], [1])]


@pytest.mark.parametrize(("source", "folder"), [("sqlite", ORDINARY), ("postgres", "postgres")])
def test_the_store_holds_all_that_it_held(open_released, released, source, folder):
    store = open_released(source, ORDINARY)
    assert store.check().ok
    assert lost(held_by(released / folder), list(contents(store))) == []
    [experiment] = store.experiments()
    assert experiment.unchanged == 1
    assert [each.change for each in store.review("support").notes] == ["the policy"]
    assert [link["taker"] for link in store.describe("order")["links"]] == ["ship"]
    assert [(each.run, each.step) for each in store.inbox() if each.needs == "approve"] == [
        ("waiting", 2)
    ]


@pytest.mark.parametrize("source", SOURCES)
def test_its_runs_can_be_searched(open_released, source):
    store = open_released(source, ORDINARY)
    calling = {run.id for run in store.runs() if any(step.name == "refund" for step in run.steps)}
    assert {"support", "rolled-back"} <= calling
    assert {run.id for run in store.runs(calling="refund")} == calling
    hits = {each.run.id: each.hit for each in store.listing(search="REFUND")}
    whole = {run.id for run in store.runs() if run.kept == "content"}
    assert calling & whole <= hits.keys() < whole
    assert all("refund" in hit.snippet.lower() for hit in hits.values())


def test_the_store_of_errors_holds_all_that_it_held(open_released, released):
    store = open_released("sqlite", ERRORS)
    assert store.check().ok
    assert lost(held_by(released / ERRORS), list(contents(store))) == []


@pytest.mark.parametrize("runs", [ORDINARY, ERRORS], ids=["ordinary", "errors"])
def test_the_bundle_holds_all_that_it_held(open_released, released, runs):
    bundle = open_released("bundle", runs)
    stay_behind = ("is_pinned", "group")
    held = [
        {key: value for key, value in line.items() if key not in stay_behind}
        for line in held_by(released / runs)
    ]
    assert bundle.check().ok
    assert lost(held, list(contents(bundle))) == []


@pytest.mark.parametrize("released", FORMATS[1:], indirect=True)
@pytest.mark.parametrize("source", ["sqlite", "bundle"])
def test_scores_sweeps_and_gates_are_kept(open_released, released, source):
    journal = open_released(source, "judged")
    assert journal.check().ok
    assert lost(held_by(released / "judged"), list(contents(journal))) == []
    scores = {each["name"]: each["value"] for each in journal.describe("support")["scores"]}
    assert scores == {"tone": "curt", "correct": False}
    [fork, *_] = [run for run in journal.runs() if run.parent]
    assert journal.replay(fork, command=command("support")).verdict == "match"
    if source == "sqlite":
        reports = {type(each): each for each in journal.experiments()}
        assert reports[runback.GateReport].identical == 1
        assert reports[runback.Sweep].findings


@pytest.mark.slow
@pytest.mark.parametrize("source", SOURCES)
def test_their_runs_replay(open_released, source):
    journal = open_released(source, ORDINARY)
    forks = {run.id: "support" for run in journal.runs() if run.parent}
    verdicts = {
        run: journal.replay(run, command=command(agent)).verdict
        for run, agent in (AGENT_OF | forks).items()
    }
    assert forks
    assert verdicts == dict.fromkeys(verdicts, "match")
    assert journal.replay("support", command=command("pay")).verdict == "drift"


@pytest.mark.parametrize("source", SOURCES)
def test_runs_that_hold_runbacks_own_errors_replay(open_released, source):
    """Each agent ends as it was recorded only if the replayed error has its old class."""
    journal = open_released(source, ERRORS)
    verdicts = {
        run: journal.replay(run, command=command(run)).verdict
        for run in ("denied", "rejected", "abandoned")
    }
    behind_proxy = journal.describe("hung-up")["command"]
    verdicts["hung-up"] = journal.replay("hung-up", command=behind_proxy, yes=True).verdict
    assert verdicts == dict.fromkeys(verdicts, "match")


def test_a_recorded_command_that_names_the_demo_replays(open_released):
    journal = open_released("sqlite", ERRORS)
    recorded = journal.describe("demo")["command"]
    assert recorded == ["python", "-m", "runback.demo.agent"]
    assert journal.replay("demo", command=recorded).verdict == "match"


@pytest.mark.slow
@pytest.mark.parametrize("source", ["sqlite", "postgres"])
def test_the_stores_runs_go_on(open_released, source):
    store = open_released(source, ORDINARY)
    assert store.resume("crashed", command=command("pay")).status == "ok"
    store.approve("waiting", "close_account", by="on-call")
    assert store.resume("waiting", command=command("close")).outcome["stdout"] == "closed A-1\n"
    assert store.rollback("support", to="known", command=command("support")).status == "done"
    assert store.check().ok


@pytest.mark.slow
@pytest.mark.parametrize("source", ["sqlite", "postgres"])
def test_runs_that_hold_runbacks_own_errors_go_on(open_released, source, monkeypatch):
    store = open_released(source, ERRORS)
    resumed = store.resume("rejected-waiting", command=command("rejected"))
    assert resumed.outcome["stdout"] == "rejected: True\n"
    assert store.rollback("denied", to="denied", command=command("denied")).status == "done"
    assert store.rollback("undo-failed", command=command("hotel")).status == "done"
    again = store.rollback("irreversible", partial=True, command=command("letter"))
    assert again.status == "incomplete"
    monkeypatch.setenv("PAY", "1")
    resumed = store.resume("denied-crashed", command=command("denied"))
    assert resumed.outcome["stdout"] == "denied\n1\n"
    assert store.check().ok


def test_a_bundles_runs_fork_and_are_not_resumed(open_released):
    """A bundle's runs are copies, so a fork is the only way to go on with one."""
    bundle = open_released("bundle", ERRORS)
    with pytest.raises(runback.Error, match="bundle"):
        bundle.resume("rejected-waiting", command=command("rejected"))
    bundle.fork("denied", at="refund", result={"refunded": 2}, command=command("denied"))
    [fork] = [run for run in bundle.runs() if run.parent == "denied"]
    assert (fork.status, fork.outcome["stdout"]) == ("ok", "denied\n")
