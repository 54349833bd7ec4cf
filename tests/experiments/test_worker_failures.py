"""A worker that is lost to its caller, but may itself go on."""

import threading
from contextlib import contextmanager

import pytest

import runback
from runback.experiments import loop
from runback.experiments.executors import SingleForkExecutor
from runback.experiments.worker_failures import TRIES, Outage, write_off
from tests.support.desk import Desk, pays

CHANGE = {"at": "policy", "refresh": "policy", "check": pays(50)}


class Unreliable(SingleForkExecutor):
    """Each of `mishaps` gets one job, as a function that carries it out and one that loses it."""

    def __init__(self):
        super().__init__(None, None, {})
        self.mishaps = []

    def run(self, spec, recording):
        def work():
            return SingleForkExecutor.run(self, spec, recording)

        if not self.mishaps:
            return work()
        raise self.mishaps.pop(0)(work, lambda: write_off(spec, recording))


def before_it_begins(work, lose):
    return lose()


def with_its_answer(work, lose):
    work()
    return lose()


@pytest.fixture
def desk(server):
    desk = Desk(server)
    desk.record()
    desk.percent = lambda order: 50
    return desk


@pytest.fixture
def engine(monkeypatch):
    engine = Unreliable()
    opened = contextmanager(lambda *_, **__: (yield engine))
    monkeypatch.setattr(loop, "open_executor", opened)
    return engine


def test_a_lost_fork_counts_once_but_is_paid_for_twice(journal, desk, engine):
    whole = journal.cohort(**CHANGE)
    engine.mishaps = [with_its_answer, before_it_begins]
    cohort = journal.cohort(**CHANGE)
    assert (cohort.improved, len(cohort.rows)) == (1, 1)
    assert cohort.spent.model_calls == whole.spent.model_calls + 1


def test_a_fork_that_takes_every_worker_down_is_given_up(journal, desk, engine):
    engine.mishaps = [before_it_begins] * TRIES
    [row] = journal.cohort(**CHANGE).rows
    assert row.result == "unverifiable" and "was lost, 3 times" in row.reason


def test_a_fork_that_has_acted_is_not_run_again(journal, desk, engine):
    engine.mishaps = [with_its_answer]
    [row] = journal.cohort(**CHANGE, allow_effects=True).rows
    assert "after it started an effect" in row.reason and row.fork
    journal.resume_cohort("last", check=pays(50), retry=True)
    assert desk.ran.count("pay") == 1


def test_a_worker_that_begins_late_finds_its_id_taken(journal, desk, engine):
    def late(work, lose):
        lost = lose()
        with pytest.raises(runback.Error, match="already a run"):
            work()
        return lost

    engine.mishaps = [late]
    assert journal.cohort(**CHANGE, allow_effects=True).improved == 1
    assert desk.ran.count("pay") == 1 and journal.check().ok


def test_a_worker_that_goes_on_cannot_act(journal, desk, engine):
    is_reading, is_written_off, errors = threading.Event(), threading.Event(), []

    def percent(order):
        is_reading.set()
        is_written_off.wait(60)
        return 50

    def cut_off(work, lose):
        def go_on():
            with pytest.raises(runback.Error, match="taken over") as raised:
                work()
            errors.append(raised.value)

        (worker := threading.Thread(target=go_on)).start()
        is_reading.wait(60)
        lost = lose()
        is_written_off.set()
        worker.join()
        return lost

    desk.percent, engine.mishaps = percent, [cut_off]
    assert journal.cohort(**CHANGE, allow_effects=True).improved == 1
    assert errors and desk.ran.count("pay") == 1


def test_an_outage_leaves_the_runs_pending(journal, desk, engine):
    engine.mishaps = [lambda work, lose: Outage("The cluster was lost.")]
    with pytest.raises(runback.Error, match="cluster was lost"):
        journal.cohort(**CHANGE)
    assert journal.experiment("last").pending == 1
    assert journal.resume_cohort("last", check=pays(50)).improved == 1
