import asyncio
import dataclasses
import json
import time

import pytest

import runback
from runback.reports.scorecard import scorecard
from runback.store.database import Damaged
from tests.support.desk import Desk
from tests.support.reviewing import POLICY, expired, failing, imported, persist, printed, record
from tests.support.world import World

HOUR = 3600


@pytest.fixture
def later(monkeypatch):
    real, shifts = time.time_ns, []
    monkeypatch.setattr(time, "time_ns", lambda: real() + sum(shifts) * HOUR * 10**9)
    return shifts.append


def hours(seconds):
    return round(seconds / HOUR, 1)


def test_what_was_not_measured_is_left_out_and_what_was_may_be_zero(journal, capsys):
    record(lambda: None)
    card = json.loads(printed(capsys, "scorecard", "--json"))
    assert [name for name, value in card.items() if value is None] == [
        *("accepted_quality", "traceability", "failure_handling"),
        *("recovery_time", "waiting_time", "deciding_time", "correcting_time"),
    ]
    assert (card["manual_intervention_rate"], card["preventable_retries"]) == (0, 0)
    assert (card["total_effort"]["tokens"], card["total_effort"]["cost"]) == (None, None)
    rows = [line for line in printed(capsys, "scorecard").splitlines() if line.startswith("  ")]
    assert [row.split("  ")[1] for row in rows] == [
        *("manual intervention rate", "preventable retries"),
        *("steps", "model calls", "running time", "human decisions"),
    ]


def test_quality_counts_only_the_runs_that_were_reviewed(journal):
    for run in ("good", "corrected", "both", "unseen"):
        record(lambda: None, run)
    for run in ("good", "both"):
        journal.signoff(run, owner="lead", version="1", fallback="by hand")
    for run in ("corrected", "both"):
        journal.note(run, by="ops", wrong="a", found="b", change="c")
    assert journal.scorecard().accepted_quality == 1 / 3


def test_an_action_is_traceable_with_its_identity_authority_and_outcome(journal, write):
    def pay(cut=None):
        return World(cut).effect("pay", scope="payments:write")()

    record(pay, "bare")
    card = journal.scorecard()
    assert (card.traceability, card.basis["traceability"]) == (None, "no run has a policy")
    write("runback.toml", POLICY)
    record(pay, "whole"), record(pay, "cut", "pay"), record(pay, "also whole")
    card = journal.scorecard()
    assert card.traceability == 0.5
    assert card.basis["traceability"].endswith(
        "1 without outcome; 1 without identity; 1 without authority"
    )


def test_a_failure_is_handled_if_nothing_is_left_half_done(journal):
    def handled(run):
        return journal.scorecard(tags={"case": run}).failure_handling

    pay, flaky = World().undoable("pay"), failing(TimeoutError())
    record(lambda: persist(flaky), "retried", case="retried")
    record(lambda: failing(ValueError())(), "harmless", case="harmless")
    record(lambda: (pay(), failing(ValueError())()), "half", case="half")
    assert list(map(handled, ("retried", "harmless", "half"))) == [1, 1, 0]
    journal.rollback("half", to=0)
    assert handled("half") == 1


def test_a_retry_is_preventable_if_the_failure_was_not_a_passing_one(journal):
    for case, errors in {
        "futile": [ValueError()] * 3,
        "passing": [TimeoutError()] * 3,
        "lucky": [ValueError()],
    }.items():
        record(lambda: persist(failing(*errors)), case, case=case)  # noqa: B023
        expected = 2 if case == "futile" else 0
        assert journal.scorecard(tags={"case": case}).preventable_retries == expected
    assert (
        scorecard([expired(journal.show("futile"))], {}, {"futile": []}).preventable_retries is None
    )


def test_recovery_runs_from_the_failure_to_the_finish(journal, later):
    fetch = failing(TimeoutError())
    record(lambda: fetch())
    assert journal.scorecard().recovery_time is None
    later(2)
    journal.resume("run")
    card = journal.scorecard()
    assert (hours(card.recovery_time), hours(card.total_effort.seconds)) == (2, 0)


def test_recovery_by_retries_runs_from_the_first_failure(journal, later):
    fetch = failing(TimeoutError(), TimeoutError())
    record(lambda: persist(lambda: later(1) or fetch()))
    assert hours(journal.scorecard().recovery_time) == 2


def test_waits_side_by_side_count_once_and_are_no_effort(journal, write, later):
    write("runback.toml", "[tools.pay]\napproval = true")

    @runback.effect
    async def pay(cents):
        return cents

    @runback.agent
    async def both():
        return await asyncio.gather(pay(1), pay(2))

    with pytest.raises(runback.Waiting):
        asyncio.run(both.with_options(id="run")())
    record(lambda: None, "alone")
    card = journal.scorecard()
    assert (card.waiting_time, card.manual_intervention_rate) == (None, 0.5)
    assert card.basis["waiting_time"].endswith("still open: 2")
    for step in (1, 2):
        later(1)
        journal.approve("run", step, by="ops")
    later(5)
    journal.resume("run")
    card = journal.scorecard()
    assert (hours(card.waiting_time), card.total_effort.decisions) == (2, 2)
    assert hours(card.total_effort.seconds) == 0


def test_a_request_that_lapsed_was_waited_for_too(journal, write, later):
    write("runback.toml", '[tools.pay]\napproval = true\nexpires = "2h"')
    record(lambda: World().effect("pay")())
    later(3), journal.resume("run"), later(1)
    journal.reject("run", "pay", by="ops", reason="no")
    assert hours(journal.scorecard().waiting_time) == 4


def test_effort_is_known_only_if_all_of_its_parts_are(journal, server, write):
    desk = Desk(server)
    desk.record("one"), desk.record("two")
    journal.fork("one", at=1, result={"percent": 5})
    effort = journal.scorecard().total_effort
    assert (effort.steps, effort.model_calls, effort.tokens, effort.cost) == (6, 2, 26, None)
    write("runback.toml", "[prices.small]\ninput = 1e6\noutput = 2e6")
    assert journal.scorecard().total_effort.cost == 32
    record(lambda: runback.step(kind="model")(lambda: "words")())
    assert journal.scorecard().total_effort.tokens is None


def test_an_import_says_nothing_of_people_or_retries(journal, write):
    imported(journal, write)
    card = journal.scorecard()
    assert (card.runs, card.manual_intervention_rate, card.preventable_retries) == (1, None, None)
    assert (card.total_effort.seconds, card.total_effort.decisions) == (None, None)


def test_a_damaged_run_is_named_and_left_out(journal):
    def load():
        raise Damaged("the store", "its chain breaks")

    run = journal.show(record(lambda: None))
    card = scorecard([run, dataclasses.replace(run, id="bad", _load=load)], {}, {run.id: []})
    assert (card.runs, card.unreadable) == (1, ("bad",))


def test_runs_are_chosen_as_for_a_cohort(capsys):
    record(lambda: World().read("due")(), "one", tier="gold"), record(lambda: 1 / 0, "two")
    for words in (["--tag", "tier=gold"], ["--status", "FAILED"], ["--calling", "due"]):
        assert json.loads(printed(capsys, "scorecard", *words, "--json"))["runs"] == 1
    assert "No recorded run" in printed(capsys, "scorecard", "--agent", "other", code=2)
    assert "not a time" in printed(capsys, "scorecard", "--since", "soon", code=2)
