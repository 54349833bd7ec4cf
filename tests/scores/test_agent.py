import asyncio
import sys

import pytest

import runback


@runback.step
def count_shelves():
    return 3


def history(journal, run):
    return [(each.source, each.value) for each in journal.scores(run, history=True)]


def test_outside_a_run_a_score_does_nothing(journal):
    runback.score("reward", 1)
    assert journal.runs() == []


def test_a_replay_stores_no_score_and_a_fork_gets_its_own(any_store, journal):
    @runback.agent
    def seller():
        runback.score("reward", count_shelves(), reason="Items in stock.")

    seller()
    assert journal.replay("last", agent=seller).verdict == "match"
    fork = journal.fork("last", at=1, result=0, agent=seller)
    assert history(journal, "last") == [("agent", 3)]
    assert history(journal, fork.id) == [("agent", 0)]
    assert [journal.describe(run)["failed"] for run in ("last", fork.id)] == [False, True]


def test_a_running_run_takes_scores_from_outside_and_from_its_event_loop(any_store, journal):
    @runback.agent
    async def seller():
        count_shelves()
        journal.score(runback.current().id, "tone", "curt")
        runback.score("counted", True, step=1)
        await asyncio.sleep(0)
        return count_shelves()

    assert asyncio.run(seller()) == 3
    assert history(journal, "last") == [("person", "curt"), ("agent", True)]
    assert (journal.show("last").status, journal.check().ok) == ("ok", True)


@pytest.mark.slow
def test_a_score_survives_a_kill_and_a_resume_does_not_repeat_it(journal, write, monkeypatch):
    write(
        "agent.py",
        """
        import os, runback

        @runback.step
        def look(number):
            return number

        runback.score("looked", look(1) + int(os.environ.get("BONUS", 0)))
        if "KILL" in os.environ:
            os.kill(os.getpid(), 9)
        runback.score("reward", look(2))
        """,
    )
    with monkeypatch.context() as patch:
        patch.setenv("KILL", "1")
        run = journal.record([sys.executable, "agent.py"])
    assert history(journal, run) == [("agent", 1)]
    assert [each.id for each in journal.runs(failed=True)] == [run.id]
    journal.score(run, "tone", "curt")
    assert journal.resume(run).status == "ok"
    assert journal.runs(failed=True) == []
    assert history(journal, run) == [("agent", 1), ("person", "curt"), ("agent", 2)]
    monkeypatch.setenv("BONUS", "5")
    assert journal.replay(run).verdict == "match"
    assert len(history(journal, run)) == 3
