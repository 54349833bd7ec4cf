"""The runs of one conversation are linked, whether a tag or an adapter names their thread."""

import pytest

import runback
from runback.capture.framework_api.state import MemoryCall, current_task, thread_facts
from tests.viewer.reading import Visitor


@runback.step
def think():
    return "thought"


@runback.agent
def turn(thread=None):
    if thread:
        task = current_task()
        call = MemoryCall("load", {}, lambda: None, effect=False)
        call.per_run_facts = thread_facts(task.run, thread)
        call.run(task)
    return think()


def in_thread(journal, thread):
    return [run.id for run in journal.runs(tags={"thread": thread})]


def test_a_run_names_its_neighbours_and_forks_are_none(journal):
    turn.with_options(id="a")("t")
    turn.with_options(id="other")("u")
    journal.fork("a", at=1, result=None, agent=turn)
    turn.with_options(id="b", tags={"thread": "t"})()
    turn.with_options(id="c", tags={"thread": "t"})("t")
    assert [journal.describe(run)["threads"] for run in "abc"] == [
        [{"thread": "t", "previous": None, "next": "b"}],
        [{"thread": "t", "previous": "a", "next": "c"}],
        [{"thread": "t", "previous": "b", "next": None}],
    ]
    assert [run.id for run in journal.runs(tags={"thread": "t"}, limit=2)] == ["c", "b"]
    assert "In the thread t" in Visitor(journal).get("/runs/b").text
    assert journal.check().ok


def test_a_bundle_keeps_the_thread_and_erasure_removes_it(journal, tmp_path):
    turn.with_options(id="a")("t")
    journal.export("a", "a.runback")
    other = runback.Journal(tmp_path / "other")
    other.import_("a.runback")
    assert in_thread(other, "t") == ["a"]
    journal.erase(tags={"thread": "t"})
    assert in_thread(journal, "t") == []
    assert journal.describe("a")["threads"] == []


@pytest.mark.parametrize("thread", ["made-up-secret-0123456789", "long" * 2000, "nul\0"])
def test_a_secret_or_awkward_name_is_stored_as_its_hash(journal, monkeypatch, thread):
    monkeypatch.setenv("SHOP_API_KEY", "made-up-secret-0123456789")
    turn.with_options(id="a")(thread)
    [link] = journal.describe("a")["threads"]
    assert link["thread"] != thread
    assert in_thread(journal, link["thread"]) == ["a"]
