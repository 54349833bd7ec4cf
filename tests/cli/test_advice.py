"""What the commands tell a new user to do next is true, and leads somewhere."""

import sqlite3
from contextlib import closing

import httpx
import pytest

import runback
from runback.cli import main
from runback.cli.fork import _outcome
from runback.experiments.fork import Contrast
from tests.support.server import completion

LONG = "word " * 60

SHOP = """
    import os, sqlite3, runback

    database = sqlite3.connect("shop.db")

    @runback.step
    def count():
        return database.execute("select count(*) from orders").fetchone()[0]

    @runback.effect
    def order():
        database.execute("insert into orders values (1)")
        database.commit()
        if "CRASH" in os.environ:
            os._exit(9)

    print("found", count())
    order()
"""


@pytest.fixture
def shop(write):
    with closing(sqlite3.connect("shop.db")) as database:
        database.execute("create table orders (qty)")
    return write("agent.py", SHOP)


@pytest.fixture
def said(capfd):
    def said(*words):
        capfd.readouterr()
        try:
            main(list(words))
        except SystemExit as stop:
            assert not stop.code
        return " ".join("".join(capfd.readouterr()).split())

    return said


@pytest.mark.slow
def test_a_workspace_cures_a_fork_that_reads_later_writes(cli, shop, said):
    recorded = cli("record", "--id", "plain", "--", "python", "agent.py").stderr
    for report in (recorded, said("show", "plain"), said("audit", "plain")):
        assert "sees its current rows" in report
    cured = cli("record", "--id", "cured", "--workspace", ".", "--", "python", "agent.py")
    assert "current rows" not in cured.stderr
    shop.write_text(shop.read_text().replace("count(*)", "count(qty)"))
    report = cli("fork", "plain", "--at", "count", "--code").stderr
    assert "shop.db as it is now" in report and "--samples" not in report
    assert "the code in agent.py, to the current version (step 1 ran again)" in report
    fork = cli("fork", "cured", "--at", "count", "--code")
    assert fork.stdout == cured.stdout and "as it is now" not in fork.stderr


@pytest.mark.slow
def test_an_uncaught_rejection_says_to_catch_it(cli, shop, write, said):
    write("runback.toml", "[tools.order]\napproval = true\n")
    cli("record", "--id", "u", "--", "python", "agent.py", code=75, input="")
    said("reject", "u", "order", "--by", "ann", "--reason", "no")
    report = cli("resume", "u", "--yes", code=1).stderr
    cure = "Step 2 (order) was rejected, and the agent did not catch runback.Denied."
    assert report.count(cure) == 1
    assert "roll it back" not in report and "Continue with" not in report
    shown = said("show", "u")
    assert cure in shown and "1 read" in shown
    assert "rejected by ann, time includes the wait" in shown and "denied, rejected" not in shown
    caught = "\ntry:\n    order()\nexcept Exception:\n    pass\n"
    shop.write_text(shop.read_text().replace("\norder()\n", caught))
    cli("resume", "u", "--yes")


@pytest.mark.slow
def test_a_resume_that_only_fails_again_recommends_a_rollback(cli, write):
    write("agent.py", "import runback\n1 / runback.step(name='zero')(lambda: 0)()")
    cli("record", "--id", "u", "--", "python", "agent.py", code=1)
    report = cli("resume", "u", code=1).stderr
    assert "Continue with: runback rollback u" in report
    assert "Continue with: runback resume" not in report


def test_an_unknown_outcome_is_settled_before_the_resume(cli, shop, said):
    cli("record", "--id", "u", "--", "python", "agent.py", code=9, env={"CRASH": "1"})
    shown = said("show", "u")
    assert shown.index("real system") < shown.index("settle u 2") < shown.index("resume u")
    assert "would have returned" in cli("resume", "u", code=75).stderr
    assert "real system" in said("inbox")
    step = said("show", "u", "2")
    assert "idempotency key" in step and "(automatic:" in step and "really ran" in step


def test_a_failed_model_call_is_not_a_changed_decision(server, said):
    server.answer = lambda request: completion("hello")
    url = f"{server.url}/chat/completions"
    topic = runback.step(name="topic")(lambda: "a")

    def chat():
        body = {"model": "small", "messages": [{"role": "user", "content": topic()}]}
        return httpx.post(url, json=body).status_code

    runback.agent(chat).with_options(id="run")()
    server.stop()
    fork = runback.Journal().fork("run", at=1, result="b")
    assert not (fork.next_decision.changed or fork.next_decision.is_compared)
    assert fork.model_failure["step"] == 2 and "ConnectError" in fork.model_failure["reason"]
    report = said("fork", "run", "--at", "1", "--result", '"b"')
    assert "unknown, because the model call (step 2) failed" in report
    assert not (fork.outcome.changed or fork.outcome.is_compared) and "before" not in report
    assert "--samples" not in report and "from the recording" in report


def test_a_diff_of_a_run_with_itself_names_its_newest_fork(journal, said):
    runback.agent(lambda: runback.step(name="rate")(lambda: 1)()).with_options(id="bad")()
    journal.fork("bad", at=1, result=2)
    newest = journal.fork("bad", at=1, result=3)
    report = said("diff", "bad", "last")
    assert "Both names mean the same run" in report and f"diff bad {newest.id}" in report


@pytest.mark.parametrize(
    ("before", "after", "place"),
    [
        ({"stdout": "a\nold\nend\n"}, {"stdout": "a\nnew\nend\n"}, "printed line 2"),
        ({"stdout": f"1\n{LONG}old\n"}, {"stdout": f"2\n{LONG}new\n"}, "the last printed line"),
        ({"value": [LONG, "old"]}, {"value": [LONG, "new"]}, "value[1]"),
    ],
)
def test_a_changed_outcome_shows_the_part_that_differs(before, after, place):
    ending = {"exit_code": 0} if "stdout" in before else {}
    shown = _outcome(Contrast(before | ending, after | ending, True))
    title, first, second = str(shown).splitlines()
    assert title == f"changed, at {place}"
    assert first.endswith('old"') and second.endswith('new"')
