"""A rollback undoes only what took place, and calls nothing clean that is not."""

import json
import subprocess
import sys
from contextlib import suppress

import pytest

import runback
from tests.support.world import World


def record(*steps):
    runback.agent(lambda: [step() for step in steps]).with_options(id="run")()


def waiting(journal):
    return [(request.name, request.needs) for request in journal.inbox()]


def book_three(world):
    book = world.undoable("book")
    return [lambda city=city: book(city) for city in ("Lisbon", "Porto", "Faro")]


def declined(refunds, **options):
    @runback.effect(undo=lambda call: refunds.append(call.result), **options)
    def charge(cents):
        raise ValueError("declined")

    return charge


def test_a_run_that_ended_well_goes_back_to_the_start(journal):
    world = World()
    record(*book_three(world))
    report = journal.rollback("run")
    assert world.log[3:] == ["undo Faro", "undo Porto", "undo Lisbon"]
    assert (report.status, report.at, report.staying) == ("done", 1, ())
    assert (journal.show("run").status, journal.show("run").rollback) == ("rolled_back", report)


def test_so_does_a_run_that_only_waits_for_an_answer(journal):
    world = World()
    with pytest.raises(runback.Waiting):
        record(*book_three(world), lambda: runback.ask("Anything else?"))
    assert len(journal.rollback("run").effects) == 3


@pytest.mark.slow
def test_the_effects_that_stay_are_named_with_their_arguments(cli, write):
    write(
        "a.py",
        """
        import runback

        @runback.effect(undo=lambda call: None)
        def book(city):
            return city

        book("Lisbon"), book("Porto"), 1 / 0
        """,
    )
    cli("record", "python", "a.py", code=1)
    report = cli("rollback", "last", "--yes").stdout
    assert 'undone        step 2 book(city="Porto")' in report
    assert 'staying       step 1 book(city="Lisbon")' in report
    assert 'staying: step 1 book(city="Lisbon")' in cli("show", "last").stdout


@pytest.mark.slow
def test_what_is_left_waits_in_the_inbox_until_a_person_closes_it(cli, journal):
    world = World()
    record(world.effect("mail"), world.effect("book", undo=lambda call: 1 / 0))
    journal.rollback("run", to=0, partial=True)
    assert journal.show("run").status == "partly_rolled_back"
    assert waiting(journal) == [("mail", "undo"), ("book", "undo")]
    assert "ZeroDivisionError" in journal.inbox()[1].reason
    assert json.loads(cli("show", "run", "--json").stdout)["rollback"]["status"] == "incomplete"

    cli("settle", "run", "book", "--undone", "--by", "ann")
    assert waiting(journal) == [("mail", "undo")]
    assert journal.show("run").status == "partly_rolled_back"
    with pytest.raises(runback.Error, match="already closed"):
        journal.close_leftover("run", "book", undone=False, by="bob")
    journal.close_leftover("run", "mail", undone=True, by="bob")
    run = journal.show("run")
    assert (waiting(journal), run.status, run.rollback.status) == ([], "rolled_back", "done")
    assert [fate.reason for fate in run.rollback.effects] == [
        "by hand, says ann",
        "by hand, says bob",
    ]
    assert journal.resume("run").status == "ok"
    assert (journal.replay("run").verdict, journal.check().damage) == ("match", ())


def test_an_effect_that_is_kept_leaves_the_inbox_and_the_rollback_incomplete(journal):
    record(World().effect("mail"))
    journal.rollback("run", to=0, partial=True)
    assert waiting(journal) == [("mail", "undo")]
    journal.close_leftover("run", "mail", undone=False, by="ann")
    run = journal.show("run")
    assert (waiting(journal), run.status) == ([], "partly_rolled_back")
    assert run.rollback.status == "incomplete"
    assert journal.resume("run").status == "waiting"


def test_a_leftover_outlasts_a_resume(journal):
    world, steps = World(), ["mail"]
    record(lambda: world.effect(steps[0])())
    journal.rollback("run", to=0, partial=True)
    steps[0] = "call"
    assert (journal.resume("run").status, waiting(journal)) == ("ok", [("mail", "undo")])
    journal.close_leftover("run", "mail", undone=True, by="ann")
    assert (waiting(journal), journal.replay("run").verdict) == ([], "match")


@pytest.mark.parametrize("took_place", [False, True])
def test_an_effect_that_raised_is_undone_only_on_a_persons_word(journal, took_place):
    world, refunds = World(), []
    with pytest.raises(ValueError, match="declined"):
        record(world.undoable("book"), lambda: declined(refunds)(900))
    report = journal.rollback("run", to=0)
    assert (refunds, report.status, world.log) == ([], "incomplete", ["book", "undo book"])
    assert waiting(journal) == [("charge", "settle")]
    journal.settle("run", "charge", {"id": 7} if took_place else runback.NOT_DONE, by="ann")
    if took_place:
        assert waiting(journal) == [("charge", "undo")]
        assert journal.inbox()[0].commands[0] == "runback rollback run"
        assert journal.rollback("run").status == "done"
    assert refunds == ([{"id": 7}] if took_place else [])
    run = journal.show("run")
    assert (waiting(journal), run.status, run.rollback.status) == ([], "rolled_back", "done")
    assert journal.replay("run").verdict == "match"


def test_an_effect_with_no_outcome_is_not_undone_unasked(journal, cut_short):
    refunds = []

    @runback.effect(undo=lambda call: refunds.append(call.result))
    def charge():
        raise KeyboardInterrupt

    cut_short(runback.agent(lambda: charge()))
    assert (journal.rollback("run").status, refunds) == ("incomplete", [])
    journal.settle("run", "charge", "ch_1", by="ann")
    assert (journal.rollback("run").status, refunds) == ("done", ["ch_1"])


@pytest.mark.parametrize(
    ("options", "refunded"),
    [
        ({}, []),
        ({"settle": lambda call: runback.NOT_DONE}, []),
        ({"settle": lambda call: "ch_1"}, ["ch_1"]),
        ({"idempotent": True}, [None]),
    ],
)
def test_an_attempt_follows_the_same_rule(journal, options, refunded):
    refunds = []

    def pay():
        with suppress(ValueError), runback.attempt():
            declined(refunds, **options)(900)

    record(pay)
    assert refunds == refunded
    assert waiting(journal) == ([] if options else [("charge", "settle")])
    if not options:
        assert "it raised, so a person has to say" in journal.inbox()[0].reason
        journal.settle("run", "charge", runback.NOT_DONE, by="ann")
    assert (waiting(journal), journal.replay("run").verdict) == ([], "match")


NEEDS_A_VARIABLE = """
    import os, sys
    import runback

    def address():
        return os.environ.get("SHOP") or FAILURE

    AT_IMPORT

    @runback.effect(undo=lambda call: None)
    def book():
        pass

    DECORATOR
    def main():
        address(), book(), runback.ask("Go on?")

    if __name__ == "__main__":
        main()
"""


@pytest.mark.parametrize(
    ("failure", "at_import", "decorator", "shown"),
    [
        ("os.environ['SHOP']", "address()", "", "KeyError: 'SHOP'"),
        ("os.environ['SHOP']", "", "@runback.agent", "KeyError: 'SHOP'"),
        pytest.param("sys.exit(4)", "", "", "exited with status 4", marks=pytest.mark.slow),
        pytest.param(
            *("sys.exit('Set SHOP')", "address()", "@runback.agent", "Set SHOP"),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_an_agent_that_fails_to_start_shows_its_own_error(
    cli, write, journal, monkeypatch, failure, at_import, decorator, shown
):
    source = NEEDS_A_VARIABLE.replace("FAILURE", failure).replace("AT_IMPORT", at_import)
    write("a.py", source.replace("DECORATOR", decorator))
    monkeypatch.setenv("SHOP", "open")
    if decorator:
        subprocess.run([sys.executable, "a.py"], capture_output=True, check=False)
    else:
        cli("record", "python", "a.py", code=75)
    monkeypatch.delenv("SHOP")
    link = journal.show("last")._recording.link
    for go in (journal.resume, lambda run: journal.rollback(run, to=0, partial=True)):
        with pytest.raises(runback.Error) as raised:
            go("last")
        assert shown in raised.value.message
        assert "Put the code back" not in raised.value.hint
    assert journal.show("last")._recording.link == link


def test_files_that_were_not_put_back_are_one_item_in_the_inbox(journal, tmp_path):
    notes = tmp_path / "ws" / "notes"
    notes.parent.mkdir()
    notes.write_text("first")
    edit = runback.effect(name="edit", undo="workspace")(lambda text: notes.write_text(text))
    agent = runback.agent(workspace=notes.parent)(lambda: (edit("second"), edit("third")))
    agent.with_options(id="run")()
    notes.write_text("a person's")
    assert journal.rollback("run", to=0, partial=True).status == "incomplete"
    assert journal.show("run").status == "partly_rolled_back"
    assert waiting(journal) == [("workspace", "undo")]
    assert "notes" in journal.inbox()[0].reason
    journal.close_leftover("run", "workspace", undone=True, by="ann")
    run = journal.show("run")
    assert (waiting(journal), run.status, run.rollback.status) == ([], "rolled_back", "done")
