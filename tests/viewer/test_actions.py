import json
import sys
from pathlib import Path

import pytest

import runback
from runback.viewer.edits import ForkEdits
from runback.viewer.forms import ForkForm, edits_of
from runback.viewer.rendering import _environment
from tests.support.server import completion
from tests.viewer.reading import Page, Visitor


def ledger():
    return Path("ledger").read_text().splitlines()


@pytest.mark.slow
def test_a_call_is_edited_approved_resumed_and_rolled_back(visitor, journal, desk):
    desk("refund")
    page = visitor.get("/runs/refund/steps/10")
    assert "State since step 1" in page.text
    assert "cents Before 0 After 24900" in page.text
    assert "added notes.txt" in visitor.get("/runs/refund/steps/11").text
    assert "retry of 8" in page.text

    decision = "/runs/refund/steps/12/decision"
    edit = {"decision": "edit", "by": "reviewer", "arguments": '{"order_id": "A-1", "cents": 5}'}
    assert "Approved with changes" in visitor.send("/inbox", decision, **edit).text
    assert ledger() == ["reserved"]
    assert "approved by reviewer with edits" in visitor.send("/inbox", "/runs/refund/resume").text
    assert ledger() == ["reserved", "refunded 5"]

    plan = visitor.post("/runs/refund/rollback", to="11")
    assert "planned" in plan.text
    assert "notes.txt" in plan.text
    stale = visitor.post("/runs/refund/rollback", to="12", seen=plan.value_of("seen"))
    assert "has changed since that plan" in stale.text
    assert ledger() == ["reserved", "refunded 5"]
    visitor.post("/runs/refund/rollback", to="11", seen=plan.value_of("seen"))
    assert ledger()[2:] == ["taken back", "released"]
    assert journal.show("refund").status == "rolled_back"
    assert "undone by" in visitor.get("/runs/refund/export").text


def test_a_long_plan_shows_first_the_files_that_the_run_did_not_change():
    changes = [
        {"path": f"{n}.txt", "change": "removed", "is_foreign": n == 150} for n in range(200)
    ]
    parts = _environment(is_export=False).get_template("parts.html").module
    assert "150.txt changed outside the run" in Page(parts.file_changes(changes)).text


def test_a_call_is_rejected_and_a_question_answered(visitor, journal, write):
    write("runback.toml", "[tools.pay]\napproval = true\n")
    agents = {"pay": runback.effect(name="pay")(lambda: None), "ask": lambda: runback.ask("Who?")}
    for id, agent in agents.items():
        with pytest.raises(runback.Waiting):
            runback.agent(lambda agent=agent: agent()).with_options(id=id)()
    assert "Who?" in visitor.get("/inbox").text

    visitor.send(
        "/inbox", "/runs/pay/steps/1/decision", decision="reject", by="reviewer", reason="too much"
    )
    assert visitor.get("/inbox").value_of("by") == "reviewer"
    visitor.send(
        "/inbox", "/runs/ask/steps/1/decision", decision="answer", by="reviewer", answer="42"
    )
    assert journal.show("pay", 1).decision == "rejected"
    assert journal.show("ask", 1).output == "42"
    assert journal.inbox() == []


def test_an_effect_in_doubt_is_settled(visitor, journal, desk):
    desk("crash")
    assert "outcome unknown" in visitor.get("/inbox").text
    decision = "/runs/crash/steps/1/decision"
    seen = visitor.get("/inbox").seen_by(decision)
    visitor.post(decision, decision="done", result="sent", by="Ada", seen=seen)
    assert journal.show("crash", 1).output == "sent"
    stale = visitor.post(decision, 409, decision="not_done", by="Bob", seen=seen)
    assert "Settled: it happened. send_mail, by Ada" in stale.text
    assert journal.show("crash", 1).output == "sent"
    assert "done, by Ada" in visitor.get("/runs/crash/steps/1").text


def test_a_fork_takes_nothing_from_the_request_but_its_one_change(visitor, journal, write):
    source = """
        import os, runback
        print(runback.step(name="price")(lambda: 1)())
        for name in ["pay", "tip"] if os.path.exists("again") else ["pay"]:
            runback.effect(name=name)(lambda: open("paid", "w").close())()
    """
    journal.record([sys.executable, write("agent.py", source)], id="a")
    Path("paid").rename("again")
    more = {"command": "touch paid", "tool": "price=os:getcwd", "allow_effects": "1", "yes": "1"}
    page = visitor.post("/runs/a/steps/1/fork", change="result", result="2", model="m", **more)

    fork = journal.runs()[0]
    assert visitor.path == f"/compare?a=a&b={fork.id}"
    assert "tip was withheld" in page.text
    assert journal.describe(fork)["fork"]["changed"] == [{"change": "result", "to": 2}]
    assert not Path("paid").exists()


@pytest.mark.parametrize(
    ("form", "words"),
    [
        ({"change": "tool", "tool": "a=b:c"}, "Pick one change"),
        ({"change": "policy", "policy": "runback.toml"}, "Pick one change"),
        ({"change": "model", "model": "m@http://127.0.0.1:9/v1"}, "no address"),
        ({"change": "set", "setting": "api_base", "value": '"http:\\/\\/127.0.0.1"'}, "no address"),
        ({"change": "set", "setting": "tools", "value": '[{"type": "mcp"}]'}, "no address"),
        ({"change": "result", "result": "{'mine': 1}"}, "{'mine': 1}"),
        ({"change": "instructions", "instructions": " "}, "Nothing is changed"),
    ],
)
def test_a_change_that_cannot_be_made_is_refused_before_anything_runs(
    visitor, journal, form, words
):
    runback.agent(lambda: runback.step(lambda: 1)()).with_options(id="a")()
    assert words in visitor.post("/runs/a/steps/1/fork", 400, **form).text
    assert len(journal.runs()) == 1


@pytest.mark.parametrize(
    ("form", "edits"),
    [
        ({"change": "result", "result": "null"}, ForkEdits(result=None)),
        ({"change": "state", "path": "cart[0]", "state": "1"}, ForkEdits(state={"cart[0]": 1})),
        ({"change": "model", "model": "org/name@1"}, ForkEdits(model="org/name@1")),
        ({"change": "set", "setting": "seed", "value": "0"}, ForkEdits(set={"seed": 0})),
        ({"change": "instructions", "instructions": "a\r\nb"}, ForkEdits(instructions="a\nb")),
        ({"change": "refresh", "refresh": "price", "result": "1"}, ForkEdits(refresh="price")),
    ],
)
def test_a_form_comes_to_one_change(form, edits):
    assert edits_of(form, ForkForm([], {})) == edits


@runback.agent
def pays():
    runback.effect(name="pay")(lambda cents: None)(runback.step(name="price")(lambda: 1)())


def pay_another_way(cents):
    return "paid"


def test_the_form_tells_of_a_replaced_tool_that_would_run(visitor, journal):
    pays.with_options(id="a")()
    assert "Effects are not performed" in visitor.get("/runs/a/steps/1/fork").text
    fork = journal.fork("a", at=1, tool={"pay": pay_another_way}).id
    form = visitor.get(f"/runs/{fork}/steps/1/fork").text
    assert "still apply: the tool pay" in form
    assert "Effects are not performed" not in form


def test_a_run_from_a_bundle_is_never_started(journal, tmp_path):
    runback.agent(lambda: runback.step(lambda: 1)()).with_options(id="a")()
    journal.export("a", "a.runback")
    (other := runback.Journal(tmp_path / "other")).import_(["a.runback"])
    visitor = Visitor(other)
    assert "came in a bundle" in visitor.get("/runs/a").text
    assert "Fork from here" not in visitor.get("/runs/a/steps/1").text
    assert "Run the fork" not in visitor.get("/runs/a/steps/1/fork").text
    for path in ("steps/1/fork", "steps/1/decision", "resume", "rollback"):
        page = visitor.post(f"/runs/a/{path}", 400, change="result", result="2")
        assert "came in a bundle" in page.text


def test_an_imported_run_is_forked_by_the_stand_in(visitor, journal, write, server, monkeypatch):
    talk = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Go away"}]
    (run,) = journal.import_([write("chat.json", json.dumps(talk))]).runs
    assert "imported trace" in visitor.post(f"/runs/{run}/resume", 400).text
    fork = f"/runs/{run}/steps/1/fork"
    assert "no model to ask" in visitor.get(fork).text
    assert "no endpoint is given" in visitor.post(fork, change="model", model="kind").text

    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    assert "no model to ask" not in visitor.get(fork).text
    server.answer = lambda _: completion("Welcome")
    assert 'Next decision changed A "Go away" B "Welcome"' in (
        visitor.post(fork, change="model", model="kind").text
    )


def test_what_a_rollback_left_is_shown_and_closed(visitor, journal):
    mail = runback.effect(name="mail")(lambda to: None)
    runback.agent(lambda: mail("ann")).with_options(id="run")()
    journal.rollback("run", to=0, partial=True)
    assert "Rollback incomplete" in visitor.get("/runs/run").text
    assert 'mail(to="ann")' in visitor.get("/runs/run").text
    assert "was not undone: it has no undo" in visitor.get("/inbox").text
    page = visitor.send(
        "/inbox", "/runs/run/steps/1/decision", decision="undone", by="bob", back="inbox"
    )
    assert ("Nothing is waiting" in page.text, journal.show("run").status) == (True, "rolled_back")
