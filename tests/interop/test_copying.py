import json
import shutil
from pathlib import Path

import pytest

import runback
from runback.core.log.entries import Note
from runback.store import importing, open_store
from runback.store.reader import load
from runback.store.writer import Writer

paid = []
look = runback.step(name="look")(lambda: "".join(map(str, range(70_000))))


@runback.effect(undo=lambda call: paid.remove(call.args[0]))
def pay(what):
    paid.append(what)
    if Path("work").is_dir():
        Path("work", what).write_text("paid")


@runback.agent
def errand():
    look()
    pay("first")
    pay(runback.ask("Next?"))
    pay(runback.ask("And last?"))
    return len(paid)


@pytest.fixture
def waiting(journal):
    paid.clear()
    Path("work").mkdir()
    with pytest.raises(runback.Waiting):
        errand.with_options(id="r", workspace="work", tags={"tier": "gold"})()
    return journal


@pytest.fixture
def other():
    return runback.Journal("other")


def go_on(journal, answer):
    journal.answer("r", journal.inbox()[0].step, answer, by="Ada")
    return journal.resume("r")


def homes(*journals):
    return [journal.url for journal in journals if journal.runs() and not journal.show("r").home]


def test_a_run_goes_to_a_team_and_back_with_its_files(waiting, postgres):
    team = runback.Journal(postgres)
    assert waiting.copy("r", to=postgres).to_json()["runs"] == ({"run": "r", "home": team.url},)
    shutil.rmtree("work")
    assert go_on(team, "second").status == "waiting"
    assert waiting.inbox() == []
    for act in (waiting.resume, lambda run: waiting.rollback(run, to=0)):
        with pytest.raises(runback.Error, match="copy of run r, which continues in postgresql://"):
            act("r")

    team.copy("r", to=waiting)
    assert go_on(waiting, "third").outcome["value"] == 3
    assert paid == sorted(path.name for path in Path("work").iterdir()) != []
    assert homes(waiting, team) == [waiting.url]
    assert waiting.check().ok and team.check().ok and team.runs(tags={"tier": "gold"})


def test_a_run_that_stays_can_be_forked_there_and_is_brought_up_to_date(waiting, other):
    waiting.copy("r", to=other, stay=True)
    fork = other.fork("r", at="look", result="", agent=errand)
    go_on(waiting, "second")
    waiting.copy("r", to=other, stay=True)
    assert other.show("r").steps == waiting.show("r").steps
    assert homes(waiting, other) == [waiting.url]
    assert [each.home for each in other.copy(fork.id, to=waiting).runs] == [waiting.url] * 2
    assert waiting.check().ok and other.check().ok


def test_a_fork_brings_its_parent_as_a_copy_even_a_pruned_one(waiting, other):
    fork = waiting.fork("r", at=2, result=None, agent=errand).id
    waiting.erase("r")
    assert [each.home for each in waiting.copy(fork, to=other).runs] == [waiting.url, other.url]
    assert other.show(fork, "look").output == look()
    assert other.check().ok


@pytest.mark.parametrize("cut", ["add_copies", "await_handover", "give_up", "accept_handover"])
def test_a_copy_that_is_cut_short_never_leaves_two_and_can_be_finished(
    waiting, other, monkeypatch, cut
):
    def fail(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as cutting, pytest.raises(KeyboardInterrupt):
        cutting.setattr(importing, cut, fail)
        waiting.copy("r", to=other)
    assert homes(waiting, other) in ([], [waiting.url])
    if other.runs():
        other.copy("r", to=waiting)
        assert homes(waiting, other) in ([], [waiting.url])
    waiting.copy("r", to=other)
    assert homes(waiting, other) == [other.url]
    assert go_on(other, "second").status == "waiting"


def test_a_copy_hands_over_nothing(waiting, other):
    waiting.copy("r", to=other)
    third = runback.Journal("third")
    assert waiting.copy("r", to=third).runs[0].home == other.url
    other.copy("r", to=third)
    waiting.copy("r", to=other)
    assert homes(waiting, other, third) == [third.url]


def test_a_writer_that_wakes_after_the_handover_is_fenced_off(waiting, other):
    sleeper = Writer.reopen(open_store(), recording := load(open_store(), "r"))
    waiting.copy("r", to=other)
    sleeper.add(Note("gaps", recording.opening.launch))
    with pytest.raises(runback.Error, match="taken over"):
        sleeper.commit()


def test_what_cannot_be_handed_over_is_refused(waiting, other):
    with pytest.raises(runback.Error, match="already"):
        waiting.copy("r", to=waiting.url)
    runback.agent(lambda: 1).with_options(id="r", store=other.url)()
    with pytest.raises(runback.Error, match="of its own"):
        waiting.copy("r", to=other)
    with pytest.raises(runback.Error, match="another run with the id"):
        waiting.copy("r", to=other, stay=True)
    with pytest.raises(runback.Error, match="in use"):
        runback.agent(lambda: waiting.copy(runback.current().id, to=other))()
    runback.agent(lambda: 1).with_options(id="member", group="crew")()
    with pytest.raises(runback.Error, match="in the group crew"):
        waiting.copy("member", to=other)
    assert homes(waiting) == [waiting.url]


def test_the_command(waiting, other, cli):
    done = cli("copy", "--tag", "tier=gold", "--to", "other", "--stay")
    assert done.stdout == f"Copied 1 run to {other.url}.\n  r can be resumed here\n"
    report = json.loads(cli("copy", "last", "--to", "other", "--json").stdout)
    assert report == {"to": other.url, "runs": [{"run": "r", "home": other.url}]}
