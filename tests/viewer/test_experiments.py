"""What the forms for forks and experiments accept, and the pages of a gate and a sweep."""

import json
from pathlib import Path

import pytest

import runback
from runback.query import editing
from runback.viewer import whole_values
from runback.viewer.edits import ForkEdits
from runback.viewer.forms import ForkForm, edits_of
from tests.viewer import examples

RECORDED = {"result": '{\n  "n": 1\n}', "format": "json", "model": "m", "instructions": "Hi\x07\n"}
OFFER = ForkForm(["result", "model", "instructions", "resample"], RECORDED)
UNTOUCHED = {**RECORDED, "result": '{\r\n  "n": 1\r\n}', "instructions": "Hi\\u0007\r\n"}
COHORT = {"at": "price", "change": "result", "result": "2", "check": "expression"}
NEW_COHORT = "/experiments/new/cohort"


@pytest.mark.parametrize(
    ("typed", "edits"),
    [
        ({"change": "instructions", "result": '{"n": true}'}, ForkEdits(result={"n": True})),
        ({"change": "resample", "model": "n"}, ForkEdits(model="n")),
        ({"change": "resample"}, ForkEdits(resample=True)),
        ({"change": "model", "model": "n", "result": "2"}, ForkEdits(result=2, model="n")),
        ({"change": "result", "format": "text"}, ForkEdits(result=RECORDED["result"])),
        ({"change": "result", "format": "text", "result": ""}, ForkEdits(result="")),
    ],
)
def test_a_fork_changes_what_was_edited_whichever_tab_is_showing(typed, edits):
    assert edits_of(UNTOUCHED | typed, OFFER) == edits


@pytest.mark.parametrize("typed", [{"change": "model"}, {"change": "result", "result": '{"n":1}'}])
def test_an_untouched_value_is_no_change(typed):
    with pytest.raises(runback.Error, match="Nothing is changed"):
        edits_of(UNTOUCHED | typed, OFFER)


@pytest.mark.parametrize(
    "text", ['{"a": [1.50, "\\u00e9"]}', '{"a":[1,2]}', '{\n    "a": 1\n}', "[a 1", "1\r\n", "\n1"]
)
def test_an_edit_of_text_changes_nothing_else_in_it(text):
    fields = editing.result_fields(text)
    typed = {**fields, "change": "result", "result": fields["result"].replace("1", "7")}
    offer = ForkForm(["result"], fields, recorded_text=text)
    assert edits_of(typed, offer).result == text.replace("1", "7")


def test_whole_values_mark_every_difference_and_nothing_else():
    before = {"a": 1, "long": "x" * 5000, "z": "old"}
    found = whole_values.sides(json.dumps(before), json.dumps(before | {"a": 2, "z": "new"}))
    assert [text for kind, text in found.pieces[1] if kind] == ["2", "new"]
    assert found.fields == [("a", "1", "2"), ("z", '"old"', '"new"')]
    assert before["long"] in "".join(text for _, text in found.pieces[0])
    assert not any(kind for kind, _ in whole_values.sides(before, before).pieces[0])


def test_a_decision_is_compared_beyond_its_start(visitor, journal, write):
    for word in ("granted", "refused"):
        reply = {"role": "assistant", "content": f"{'Dear customer. ' * 30}It is {word}."}
        chat = json.dumps([{"role": "user", "content": "A refund?"}, reply])
        journal.import_([write(f"{word}.json", chat)])
    left, right = journal.runs()
    decision = visitor.get(f"/compare?a={left.id}&b={right.id}").text.partition("Outcome")[0]
    assert "It is granted" in decision and "It is refused" in decision


@runback.agent
def priced():
    return runback.step(name="price")(lambda: 1)()


@pytest.mark.parametrize(
    ("form", "words"),
    [
        ({"expression": "touch ran"}, "touch ran"),
        ({"expression": "os:getcwd"}, "os:getcwd"),
        ({"check": "named", "name": "touch ran"}, "has no check"),
        ({"check": "command", "command": "touch ran"}, "Pick a check"),
        ({"check": "judge", "question": "Ok?", "judge_model": "m@http://127.0.0.1"}, "no address"),
        ({"expression": "true", "model": "m@http://127.0.0.1"}, "no address"),
        ({"expression": "true", "at": "prize"}, "no step “prize”"),
        ({"expression": "true", "budget": "nan"}, "a number above 0"),
    ],
)
def test_a_cohort_that_a_page_may_not_start_is_refused(visitor, journal, form, words):
    priced()
    assert words in visitor.post(NEW_COHORT, 400, **COHORT | form, start="yes").text
    assert (journal.experiments(), Path("ran").exists()) == ([], False)


def test_only_the_estimate_that_was_seen_is_started(visitor, journal, write):
    write("runback.toml", '[checks.own]\ncommand = "touch ran"\n')
    priced()
    form = {**COHORT, "check": "named", "name": "own"}
    page = visitor.post(NEW_COHORT, **form)
    assert "The check is own: touch ran" in page.text
    priced()
    page = visitor.post(NEW_COHORT, **form, start=page.value_of("start"))
    assert "Nothing was started" in page.text
    assert (journal.experiments(), Path("ran").exists()) == ([], False)


def test_a_page_continues_no_cohort_with_a_typed_command(visitor, journal):
    priced()
    cohort = journal.cohort(at=1, result=2, check="exit 7", jobs=1)
    assert "Continue…" not in visitor.get(f"/experiments/{cohort.id}").text
    page = visitor.post(f"/experiments/new/continuation?cohort={cohort.id}", 400)
    assert "runback.toml does not name" in page.text


def test_no_experiment_starts_a_run_from_a_bundle(journal, visitor, tmp_path):
    priced.with_options(id="a")()
    journal.export("a", "a.runback")
    (other := runback.Journal(tmp_path / "other")).import_(["a.runback"])
    form = {**COHORT, "expression": "true", "run": "a", "max_samples": "3"}
    for kind in ("cohort", "blame", "sweep"):
        page = type(visitor)(other).post(f"/experiments/new/{kind}", 400, **form)
        assert "came in a bundle" in page.text


def test_a_gate_leads_with_its_effects_and_a_sweep_with_its_findings(visitor, journal):
    gate, sweep = examples.gate_and_sweep(journal)
    page = visitor.get(f"/experiments/{gate.id}")
    assert page.text.index("tip changes cents from 200 to 400") < page.text.index(gate.reason)
    assert f"/compare?a=tipped&b={gate.rows[0].samples[0].changed.fork}" in page.links
    assert 'Checked with called("tip")' in page.text
    page = visitor.get(f"/experiments/{sweep.id}")
    assert f"/runs/{sweep.findings[0].fork}" in page.links
    assert 'Checked with called("tip")' in page.text
    listed = visitor.get("/experiments").links
    assert {f"/experiments/{gate.id}", f"/experiments/{sweep.id}"} <= set(listed)


def test_no_experiment_starts_a_fork_whose_replaced_tool_would_run(visitor, journal):
    priced.with_options(id="a")()
    fork = journal.fork("a", at=1, tool={"price": "os:getpid"}).id
    assert "replaced tool" in visitor.post("/experiments/new/sweep", 400, run=fork).text
