import csv
import datetime as dt
import io
import json
import random
import shlex
import sqlite3
import sys
import threading

import pytest

import runback
from runback.experiments.checks import judge
from runback.runtime.base import concurrency
from tests.support.desk import Desk, pays
from tests.support.server import Reply

REPAIR = {"at": "policy", "tool": {"policy": lambda order: {"percent": 50}}, "check": pays(50)}
PRICES = '[prices."sm*"]\ninput = 1000\noutput = 10000'


@pytest.fixture
def desk(server):
    return Desk(server)


@pytest.fixture
def five(desk):
    for order in range(5):
        desk.record(f"run-{order}", order, queue="odd" if order % 2 else "even")
    return desk


def counts(cohort):
    return cohort.improved, cohort.regressed, cohort.unchanged, cohort.unverifiable


@pytest.mark.slow
def test_two_hundred_runs_give_the_known_share(journal, desk):
    kinds = ["stale"] * 60 + ["hopeless"] * 30 + ["fragile"] * 10 + ["right"] * 100
    random.Random(1).shuffle(kinds)
    then = {"stale": 100, "hopeless": 7, "fragile": 50, "right": 50}
    now = then | {"stale": 50, "fragile": 9}
    desk.percent = lambda order: then[kinds[order]]
    for order in range(200):
        desk.record(f"run-{order}", order)
    desk.percent = lambda order: now[kinds[order]]
    cohort = journal.cohort(at="policy", refresh="policy", check=pays(50))
    assert (counts(cohort), cohort.verdict) == ((60, 10, 130, 0), "improvement")
    assert cohort.difference.low < cohort.difference.estimate == 0.25 < cohort.difference.high
    fixed = {row.run for row in cohort.rows if row.result == "improved"}
    assert fixed == {f"run-{order}" for order, kind in enumerate(kinds) if kind == "stale"}
    assert "pay" not in desk.ran


@pytest.mark.slow
def test_failures_that_any_second_try_fixes_are_no_improvement(journal, desk):
    desk.percent, desk.slips = lambda order: 50, lambda request: True
    for order in range(12):
        desk.record(f"run-{order}", order)
    desk.slips = lambda request: False
    cohort = journal.cohort(at="model", set={"user": "idle"}, check=pays(50))
    assert (cohort.improved, cohort.control["improved"]) == (12, 12)
    assert (cohort.verdict, cohort.difference.estimate) == ("inconclusive", 0)


def test_runs_are_chosen_by_tag_status_time_agent_and_tool(journal, five):
    with pytest.raises(ZeroDivisionError):
        runback.agent(name="other")(lambda: runback.step(name="look")(int)() / 0)()

    def chosen(**filters):
        return journal.cohort(**REPAIR, **filters, dry_run=True).pending

    third = journal.show("run-2").started
    assert [chosen(), chosen(tags={"queue": "odd"}), chosen(status="failed")] == [6, 2, 1]
    assert [chosen(name="other"), chosen(calling="pay"), chosen(limit=2)] == [1, 5, 2]
    assert [chosen(since=third), chosen(until=third.isoformat()), chosen(since="1h")] == [4, 3, 6]
    with pytest.raises(runback.Error, match="No recorded run in"):
        chosen(since=dt.datetime.now() + dt.timedelta(days=1))
    with pytest.raises(runback.Error, match="is not a time"):
        chosen(since="last week")
    assert (journal.experiments(), len(journal.runs())) == ([], 6)


@pytest.mark.slow
def test_a_broken_run_does_not_sink_the_others(journal, five, tmp_path):
    runback.agent(lambda: 50).with_options(id="elsewhere")()
    with sqlite3.connect(next((tmp_path / "store").glob("*.db"))) as database:
        first = "SELECT min(position) FROM entries"
        database.execute(f"UPDATE entries SET link = x'00' WHERE position = ({first})")
    cohort = journal.cohort(**REPAIR)
    reasons = {row.run: row.reason for row in cohort.rows if row.reason}
    assert counts(cohort) == (4, 0, 0, 2)
    assert "damaged" in reasons["run-0"] and "policy" in reasons["elsewhere"]


def test_a_model_that_is_down_is_no_regression(journal, five, server):
    server.answer = lambda request: Reply({"error": "no key"}, 401)
    cohort = journal.cohort(at="model", model="large", check=pays(100))
    assert (counts(cohort), cohort.verdict) == ((0, 0, 0, 5), "inconclusive")
    assert "failed with status 401" in cohort.rows[0].reason


@pytest.mark.parametrize(
    ("source", "verdict", "reason"),
    [
        ("import json, sys; assert json.load(sys.stdin) == {'a': 1}", "pass", None),
        ("raise SystemExit(1)", "fail", None),
        ("assert False", "fail", None),
        ("raise SystemExit(7)", "unverifiable", "the check exited with 7"),
        ("assert False, 'a\\nValueError: b'", "fail", None),
        ("try: {}[1]\nexcept KeyError: assert False", "fail", None),
        ("raise SystemExit('too much')", "fail", None),
        ("raise OSError('a\\n  b c')", "unverifiable", "the check crashed with OSError: a"),
        ("{}['steps']", "unverifiable", "the check crashed with KeyError: 'steps'"),
    ],
)
def test_a_check_passes_fails_or_is_broken(source, verdict, reason):
    assert judge(shlex.join([sys.executable, "-c", source]), {"a": 1}, 60)[:2] == (verdict, reason)


def test_a_check_that_hangs_is_neither():
    assert judge("sleep 600", {}, 0.05)[:2] == ("unverifiable", "the check took over 0.05 seconds")
    release = threading.Event()
    assert judge(lambda run: release.wait(), {}, 0.05).reason == "the check took over 0.05 seconds"
    release.set()
    assert judge("sleep 600", {}, 600, release).reason == "the check was interrupted"


@pytest.mark.parametrize(
    "check",
    [
        lambda run: None,
        lambda run: "fail",
        lambda run: 0,
        lambda run: sys.exit(1),
        f"{sys.executable} -m no_such_check",
        shlex.join([sys.executable, "-c", "raise ExceptionGroup('all', [OSError()])"]),
        r"printf 'TypeError: x\n    at a.js:1\n\nNode.js v22.1.0\n' >&2; exit 1",
    ],
)
def test_a_check_that_says_neither_yes_nor_no_is_broken(check):
    assert judge(check, {}, 60).verdict == "unverifiable"


def test_an_async_check_is_awaited():
    async def check(run):
        return run["ok"]

    assert [judge(check, {"ok": ok}, 60).verdict for ok in (True, False)] == ["pass", "fail"]


def test_the_estimate_comes_before_any_spending_and_the_cost_after(journal, five, server, write):
    write("runback.toml", PRICES)
    seen = []
    confirm = lambda cohort: seen.append((cohort.estimate, len(server.received)))  # noqa: E731
    cohort = journal.cohort(**REPAIR, confirm=confirm)
    [(estimate, asked)] = seen
    assert (asked, estimate.tokens, estimate.cost) == (0, 130, 0.4)
    assert (cohort.spent.model_calls, cohort.spent.tokens, cohort.spent.cost) == (10, 130, 0.4)
    assert (cohort.before.cost, cohort.after.cost, cohort.after.seconds > 0) == (0.2, 0.2, True)


def test_an_unknown_price_is_not_zero_and_keeps_no_budget(journal, five):
    assert journal.cohort(**REPAIR, limit=1).spent.cost is None
    with pytest.raises(runback.Error, match="no budget can be kept"):
        journal.cohort(**REPAIR, budget=1)


@pytest.mark.parametrize("limit", [{"budget": 0.17}, {"max_tokens": 60}])
def test_a_budget_stops_it_and_resuming_pays_for_nothing_twice(journal, five, server, write, limit):
    write("runback.toml", PRICES)
    cut = journal.cohort(**REPAIR, **limit)
    assert (cut.improved, cut.pending, len(server.received)) == (2, 3, 4)
    whole = journal.resume_cohort(cut.id, check=REPAIR["check"], tool=REPAIR["tool"])
    assert (whole.improved, whole.pending, len(server.received)) == (5, 0, 10)
    assert runback.Journal().experiments() == [whole]


def test_a_rate_spaces_the_model_calls(journal, five, monkeypatch):
    waits = []

    async def wait(self, seconds):
        waits.append(seconds)

    monkeypatch.setattr(concurrency._ThreadWaiter, "wait", wait)
    journal.cohort(**REPAIR, rate=2, jobs=3)
    assert [seconds for seconds in waits if seconds > 10] == [90] * 10


@pytest.mark.slow
def test_effects_are_performed_only_when_allowed_and_never_by_the_control(journal, five):
    journal.cohort(**REPAIR)
    assert five.ran == []
    journal.cohort(**REPAIR, allow_effects=True)
    assert five.ran == ["pay"] * 5


def test_resuming_repeats_no_effect_of_a_fork_that_was_cut_short(journal, five, monkeypatch):
    def crash(*row):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("runback.store.experiments.add_row", crash)
        journal.cohort(**REPAIR, allow_effects=True, jobs=1)
    paid, again = len(five.ran), {"check": REPAIR["check"], "tool": REPAIR["tool"]}
    assert paid and counts(journal.resume_cohort("last", **again)) == (5 - paid, 0, 0, paid)
    journal.resume_cohort("last", **again, retry=True)
    assert five.ran == ["pay"] * 5


@pytest.mark.slow
def test_runs_that_an_outage_spoilt_can_be_tried_again(journal, five, server):
    answer, server.answer = server.answer, lambda request: Reply({"error": "busy"}, 429)
    down = journal.cohort(**REPAIR)
    server.answer = answer
    with pytest.raises(runback.Error, match=r"The new policy .* cannot be imported"):
        journal.resume_cohort(down.id, check=REPAIR["check"], retry=True)
    again = {"check": REPAIR["check"], "tool": REPAIR["tool"]}
    assert counts(journal.resume_cohort(down.id, **again)) == (0, 0, 0, 5)
    whole = journal.resume_cohort(down.id, **again, retry=True)
    assert (counts(whole), whole.spent.model_calls) == ((5, 0, 0, 0), 15)


def prints(text):
    return lambda run: run["outcome"]["stdout"] == text


def test_a_fork_that_hangs_is_given_up(journal, cli, write):
    write("agent.py", "import runback, time\ntime.sleep(runback.step(int, name='wait')(0))")
    cli("record", "--", "python", "agent.py")
    cohort = journal.cohort(at="wait", result=600, check=prints(""), fork_timeout=1)
    assert [row.reason for row in cohort.rows] == ["The agent took over 1 seconds."]


@pytest.mark.slow
def test_samples_and_blame_give_up_a_fork_that_hangs_too(cli, write):
    source = "import runback, time\ntime.sleep(runback.step(lambda: {}, name='wait')())"
    write("agent.py", source.format(0))
    cli("record", "--", "python", "agent.py")
    write("agent.py", source.format(600))
    limit, fork = ("--fork-timeout", 3), ("fork", "last", "--at", "wait", "--result", 600)
    blamed = cli("blame", "last", "--check", "exit 1", "--max-samples", 1, *limit, code=3)
    assert "1: The agent took over 3 seconds." in blamed.stdout
    assert "took over 3 seconds" in cli(*fork, "--samples", 2, *limit, code=2).stderr
    assert "--fork-timeout applies only with --samples" in cli(*fork, *limit, code=2).stderr


def test_an_edit_to_the_code_is_not_credited_to_the_change(journal, cli, write):
    source = "import runback\nrunback.step(int, name='due')(1)\nprint({!r})"
    write("agent.py", source.format("no"))
    cli("record", "--", "python", "agent.py")
    write("agent.py", source.format("yes"))
    cohort = journal.cohort(at="due", result=2, check=prints("yes\n"))
    assert (cohort.improved, cohort.control["improved"], cohort.confounded) == (1, 1, True)
    assert cohort.difference.estimate == 0


@pytest.mark.slow
def test_a_control_that_would_run_the_edited_code_is_none(journal, cli, write):
    source = "import runback\nprint(runback.step(str, name='ask', kind='model')({!r}))"
    write("agent.py", source.format("no"))
    cli("record", "--", "python", "agent.py")
    write("agent.py", source.format("yes"))
    cohort = journal.cohort(at="ask", code=True, check=prints("yes\n"))
    assert (cohort.improved, cohort.control["asked"], cohort.difference.estimate) == (1, 0, None)
    samples = journal.fork("last", at="ask", code=True, samples=2).samples
    assert [len(runs) for runs in samples["runs"].values()] == [2, 0]
    assert samples["no_control"] == cohort.rows[0].control_reason is not None


def test_csv_keeps_recorded_text_as_text(journal, five):
    cohort = journal.cohort(**REPAIR, limit=1)
    row = type(cohort.rows[0])("-run", "unverifiable", "=HYPERLINK(1)\nmore")
    text = type(cohort)(**{**cohort.to_json(), "rows": (*cohort.rows, row)}).to_csv()
    first, second = csv.DictReader(io.StringIO(text, newline=""))
    assert (first["run"], first["result"], first["spent_tokens"]) == ("run-4", "improved", "26")
    assert (second["run"], second["reason"]) == ("'-run", "'=HYPERLINK(1)\nmore")


@pytest.mark.slow
def test_from_the_command_line(cli, write, tmp_path):
    write("agent.py", "import runback, sys\nprint(runback.step(int, name='due')(sys.argv[1]))")
    write(
        "check.py",
        "import json, sys\nsys.exit(json.load(sys.stdin)['outcome']['stdout'] != '5\\n')",
    )
    for due in (1, 5, 9):
        cli("record", "--tag", "a=b", "--", "python", "agent.py", due)
    words = "cohort", "--at", "due", "--result", 5, "--check", f"{sys.executable} check.py"
    found = json.loads(cli(*words, "--tag", "a=b", "--json").stdout)
    assert [found[key] for key in ("improved", "regressed", "unchanged")] == [2, 0, 1]
    assert "inconclusive" in cli("experiments", found["id"], "--csv", "out.csv").stdout
    assert len((tmp_path / "out.csv").read_text().splitlines()) == 4
    assert "No recorded run in" in cli(*words, "--tag", "a=c", code=2).stderr
    assert "is a folder" in cli(*words, "--csv", ".", code=2).stderr
    assert "3: The run has no step" in cli("cohort", "--at", "nowhere", *words[3:], code=3).stdout
    assert "exited with 127" in cli(*words[:-1], "no-such-check", code=3).stdout
