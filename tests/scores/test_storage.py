import zipfile

import msgspec
import pytest

import runback
from runback.core.scores import parse_comparison
from runback.journal import store_of

pytestmark = pytest.mark.usefixtures("any_store")

KEY = "sk-proj-" + "a1B2c3D4" * 6


def selected(journal, *comparisons, failed=False):
    return {run.id for run in journal.runs(score=comparisons, failed=failed)}


def rewrite_bundle(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            if name.startswith("runs/"):
                fields = msgspec.msgpack.decode(data)
                change(fields)
                data = msgspec.msgpack.encode(fields)
            archive.writestr(name, data)


def test_a_later_score_replaces_only_that_givers_and_the_history_stays(journal, pair):
    failing, run = pair
    link = journal.show(run)._recording.link
    journal.score(run, "correct", False, by="first")
    assert selected(journal, failed=True) == {failing, run}
    journal.score(run, "correct", True, by="second")
    assert selected(journal, failed=True) == {failing, run}
    journal.score(run, "correct", "pass", by="first")
    assert selected(journal, failed=True) == {failing}
    assert selected(journal, "correct=fail") == set()
    assert [each.value for each in journal.scores(run, history=True)] == [1, False, True, True]
    assert [each.by for each in journal.scores(run)] == ["tau-bench", "first", "second"]
    assert (journal.show(run).status, journal.show(run)._recording.link) == ("ok", link)


def test_conditions_select_by_number_verdict_and_label(journal, pair):
    low, high = pair
    journal.score(low, "tone", "Rude", step="refund")
    journal.score(high, "tone", 0.1)
    journal.score(high, "done", True)
    expected = {
        "reward": {low, high},
        "reward=0.0": {low},
        "reward<1": {low},
        "reward>=1": {high},
        "reward!=0": {high},
        "tone=rude": {low},
        "tone!=rude": {high},
        "tone=0.1": {high},
        "tone!=0.1": {low},
        "done=pass": {high},
        "absent!=1": set(),
    }
    assert {each: selected(journal, each) for each in expected} == expected
    scores = [*journal.scores(low), *journal.scores(high)]
    for text, runs in expected.items():
        assert {each.run for each in scores if parse_comparison(text).holds_for(each)} == runs
    assert selected(journal, "reward=1", "tone=rude") == set()


def test_a_secret_in_a_score_is_not_stored(journal, pair):
    journal.score(pair[0], f"a {KEY}", KEY, by=KEY, reason=f"It printed {KEY}.\0")
    stored = journal.scores(pair[0])[-1]
    assert stored.reason.startswith("It printed ")
    assert KEY[8:] not in repr(stored)


def test_pruning_removes_reasons_and_erasure_removes_scores(journal, pair):
    pruned, erased = pair
    for run in pair:
        journal.score(run, "correct", False, reason="Zoë was refunded twice.")
    journal.export(pair, "before.runback")
    journal.erase(erased)
    journal.prune(content="0s")
    journal.import_("before.runback")
    journal.import_("runs.json")
    assert [(each.value, each.reason) for each in journal.scores(pruned, history=True)] == [
        (0, None),
        (False, None),
    ]
    assert journal.scores(erased, history=True) == []
    with pytest.raises(runback.Error, match="erased"):
        journal.score(erased, "correct", True)


@pytest.mark.parametrize("way", ["bundle", "copy"])
def test_scores_travel_and_a_second_transfer_adds_only_the_new_ones(journal, pair, way):
    run = pair[0]
    other = runback.Journal("other")
    for value in (False, True):
        journal.score(run, "correct", value, step=2, reason="Why.")
        if way == "bundle":
            journal.export(run, "run.runback")
            other.import_("run.runback")
        else:
            journal.copy(run, to="other", stay=True)
        assert other.scores(run, history=True) == journal.scores(run, history=True)
    assert len(other.scores(run, history=True)) == 3


def test_a_bundle_from_before_there_were_scores_gets_its_sources(journal, pair):
    journal.export(pair, "old.runback")
    rewrite_bundle("old.runback", lambda fields: fields.pop("scores"))
    other = runback.Journal("other")
    other.import_("old.runback")
    assert other.scores(pair[1]) == journal.scores(pair[1])
    assert selected(other, failed=True) == {pair[0]}


@pytest.mark.parametrize("damage", [{"run": "another"}, {"value": float("nan")}, {"step": -1}])
def test_a_bundle_with_a_damaged_score_is_refused(journal, pair, damage):
    journal.export(pair[0], "run.runback")
    rewrite_bundle("run.runback", lambda fields: fields["scores"][0].update(damage))
    with pytest.raises(runback.Error, match="a score that is not valid"):
        runback.Journal("other").import_("run.runback")


def test_a_run_that_was_imported_and_pruned_before_there_were_scores_gets_its_reward(journal, pair):
    journal.prune(content="0s")
    as_migrated = ["DELETE FROM scores", "INSERT INTO unscored SELECT key FROM runs"]
    store_of(journal).database.write([(sql, ()) for sql in as_migrated])
    assert selected(journal, failed=True) == {pair[0]}
    assert len(journal.scores(pair[0], history=True)) == 1


def test_a_reader_who_cannot_write_gets_the_scores_of_earlier_imports(journal, pair, monkeypatch):
    def refuse(statements):
        raise runback.Error("The store cannot be written.")

    database = store_of(journal).database
    database.write([("DELETE FROM scores", ()), ("INSERT INTO unscored SELECT key FROM runs", ())])
    monkeypatch.setattr(database, "write", refuse)
    assert selected(journal, failed=True) == {pair[0]}
    assert selected(journal, "reward>0") == {pair[1]}
    assert [each.value for each in journal.scores(pair[1])] == [1]
