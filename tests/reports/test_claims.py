"""`claim()`, live checks, and the command."""

import asyncio
import json

import httpx
import pytest

import runback
from tests.support.server import Reply


def verdicts(report):
    return [claim.verdict for claim in report.claims]


def reader(world, name="read"):
    return runback.step(name=name)(lambda key: json.loads(json.dumps(world[key])))


def test_three_claims_give_match_drift_and_unverifiable(journal):
    world, paid = {"order": {"id": "A-1", "total": 1200.5}, "stock": {"units": 3}}, []
    read, pay = reader(world), runback.effect(name="pay")(paid.append)

    @runback.agent
    def agent():
        said = {
            "Order A-1 comes to $1,200.50.": read("order"),
            "There are 3 units in stock.": read("stock"),
            "It will arrive by May 20.": None,
        }
        pay(1)
        for text, evidence in said.items():
            runback.claim(text, evidence=evidence)
        return " ".join(said)

    agent()
    assert verdicts(journal.claims("last")) == ["match", "match", "unverifiable"]
    world["stock"]["units"] = 0
    report = journal.claims("last", live=True)
    assert (verdicts(report), paid) == (["match", "drift", "unverifiable"], [1])
    assert isinstance(report, runback.Claims) and report.verdict == "drift"
    found = [
        claim.evidence and (claim.evidence.step, claim.evidence.path) for claim in report.claims
    ]
    assert found == [(1, "output.total"), (2, "output.units"), None]


@pytest.mark.parametrize(
    ("result", "text", "verdict"),
    [
        ({"state": "shipped"}, "It has left the warehouse.", "match"),
        ({"state": "shipped"}, "Order A-1 has shipped.", "match"),
        ({"state": "shipped"}, "Order A-2 has shipped.", "unverifiable"),
        ({"state": "pending"}, "Order A-1 has been delivered.", "unverifiable"),
        ({"state": "pending", "shipping": 15}, "It has shipped.", "unverifiable"),
        ({"state": "cancelled"}, "It was cancelled.", "match"),
        ({"state": "shipped"}, "I cancelled it.", "unverifiable"),
        (3, "We have 3 left.", "match"),
        (3, "We have 4 left.", "drift"),
        ({"stock": 3, "shelf": 9}, "There are 4 in stock.", "drift"),
        ({"a": 20, "b": 30}, "Together they cost $50.", "unverifiable"),
        (["x", "y"], "I found 2 orders.", "match"),
        (["x", "y"], "I found 3 orders.", "unverifiable"),
    ],
)
def test_a_claims_words_are_set_against_its_evidence(journal, result, text, verdict):
    runback.agent(lambda: runback.claim(text, evidence=reader({"A-1": result})("A-1")))()
    assert verdicts(journal.claims("last")) == [verdict]


def test_a_value_must_be_the_answer_of_exactly_one_earlier_step(journal):
    read = reader({"a": "yes", "b": "yes", "c": {"x": 1}, "d": '{"y": 1}'})
    model = runback.step(kind="model", name="model")(lambda: "surely")

    @runback.agent
    def agent():
        runback.claim("One", evidence=read("a"))
        runback.claim("Two", evidence=read("b"))
        runback.claim("Three", evidence=runback.agent(lambda: read("c"))())
        runback.claim("Four", evidence=json.loads(read("d")))
        runback.claim("Five", evidence="made up")
        runback.claim("Six", evidence=object())
        runback.claim("Seven", evidence=model())

    agent()
    claims = journal.claims("last").claims
    assert [c.text for c in claims if c.verdict == "match"] == ["One", "Three", "Four"]
    assert "ambiguous" in claims[1].reason and "own words" in claims[6].reason
    assert claims[2].evidence.name == "read"
    assert journal.replay("last").verdict == "match"


def test_a_step_tells_equal_values_apart_and_may_be_another_runs(journal):
    read = reader({"a": "yes", "b": "yes"})
    runback.agent(lambda: read("a")).with_options(id="earlier")()

    @runback.agent
    def agent():
        read("a"), read("b")
        runback.claim("Here", evidence=journal.show(runback.current().id, 2))
        runback.claim("There", evidence=journal.show("earlier", 1))

    agent.with_options(id="later")()
    found = [(c.verdict, c.evidence.run, c.evidence.step) for c in journal.claims("later").claims]
    assert found == [("match", "later", 2), ("match", "earlier", 1)]
    assert verdicts(journal.claims("later", live=True)) == ["match", "unverifiable"]


def test_a_failed_step_backs_a_claim_of_failure_and_none_of_success(journal):
    @runback.effect
    def refund():
        raise OSError("completed")

    @runback.agent
    def agent():
        try:
            refund()
        except OSError as error:
            runback.claim("The refund failed.", evidence=error)
            runback.claim("The refund completed with no errors.", evidence=error)

    agent()
    assert verdicts(journal.claims("last")) == ["match", "drift"]


def test_outside_a_run_it_does_nothing_and_its_text_is_checked(journal):
    assert runback.claim("So it is.", evidence=object()) is None
    assert journal.runs() == []
    with pytest.raises(runback.Error, match="statement in words"):
        runback.claim({"total": 1})


def test_claims_are_replayed_forked_and_resumed(journal):
    world = {"price": 10}
    read = reader(world)

    @runback.agent
    async def agent():
        price = read("price")
        await asyncio.sleep(0)
        runback.claim(f"It costs ${price}.", evidence=price)
        if world.get("asks", True):
            runback.claim("She agreed.", evidence=runback.ask("Well?"))

    with pytest.raises(runback.Waiting):
        asyncio.run(agent.with_options(id="r")())
    journal.answer("r", "ask", "yes", by="ann")
    steps = journal.resume("r").steps
    assert [step.kind for step in steps] == ["tool", "claim", "human", "claim"]
    assert verdicts(journal.claims("r")) == ["match", "match"]
    assert journal.replay("r").verdict == "match"

    world.update(price=11, asks=False)
    fork = journal.fork("r", at=1, refresh=["read"])
    (claim,) = journal.claims(fork.id).claims
    assert (claim.text, claim.verdict, claim.evidence.value) == ("It costs $11.", "match", 11)


THEN = {"at": 1, "state": "shipped", "items": [{"n": "a", "price": 10}, {"n": "b", "price": 20}]}
A, B = THEN["items"]


@pytest.mark.parametrize(
    ("today", "in_answer", "claimed"),
    [
        ({}, "match", "match"),
        ({"at": 2}, "match", "match"),
        ({"items": [B, A]}, "match", "match"),
        ({"state": "lost"}, "match", "drift"),
        ({"at": 2, "items": [{"n": "a", "price": 11}, B]}, "drift", "drift"),
        ({"items": [{"n": "a", "price": 20}, {"n": "b", "price": 10}]}, "drift", "drift"),
        (None, "unverifiable", "unverifiable"),
    ],
)
def test_live_drift_is_about_the_fields_that_the_words_rest_on(journal, today, in_answer, claimed):
    world = {"order": THEN}
    read = reader(world)

    @runback.agent
    def agent():
        runback.claim("It is shipped, for $10.", evidence=read("order"))
        return "One is $10."

    agent()
    world.pop("order") if today is None else world.update(order=THEN | today)
    assert verdicts(journal.claims("last", live=True)) == [claimed, in_answer]


def test_live_a_claim_without_figures_rests_on_the_whole_answer(journal, server):
    body = {"available": True}
    server.answer = lambda request: Reply(body)
    runback.agent(lambda: runback.claim("We have it.", evidence=httpx.get(server.url).json()))()
    assert verdicts(journal.claims("last", live=True)) == ["match"]
    body["available"] = False
    (claim,) = journal.claims("last", live=True).claims
    assert (claim.verdict, claim.evidence.path) == ("drift", "output.body.available")


def test_live_a_read_that_the_agent_no_longer_reaches_is_unverifiable(journal):
    read = reader({"a": 10, "b": 10})
    runback.agent(lambda: f"It is ${read('a')}.")()
    report = journal.claims("last", live=True, agent=runback.agent(lambda: read("b")))
    assert verdicts(report) == ["unverifiable"] and "changed" in report.claims[0].reason
    with pytest.raises(runback.Error, match="`live=True`"):
        journal.claims("last", command=["python", "agent.py"])


def test_an_effect_whose_outcome_is_unknown_backs_nothing(cli, journal, write):
    source = """
        import os, runback
        runback.step(kind="model", name="model")(lambda: "I have refunded you.")()
        runback.effect(name="refund")(lambda: os._exit(9))()
    """
    write("agent.py", source)
    cli("record", "--", "python", "agent.py", code=9)
    (claim,) = journal.claims("last").claims
    assert (claim.verdict, claim.evidence.status) == ("unverifiable", "unknown")


@pytest.mark.slow
def test_the_command(cli, write):
    source = """
        import runback
        price = runback.step(name="price")(lambda: float(open("price").read()))()
        runback.claim("It is [red]cheap\\x1b[H.", evidence=price)
        print(f"It costs ${price:,.2f}.")
    """
    write("agent.py", source)
    write("price", "1200.5")
    cli("record", "--", "python", "agent.py")
    page = cli("claims", "last").stdout
    assert "[red]cheap\\x1b[H" in page and "output = 1200.5  blake3:" in page
    assert "is a heuristic" in page
    write("price", "1300")
    report = json.loads(cli("claims", "last", "--live", "--json", code=1).stdout)
    claim = report["claims"][1]
    assert (claim["text"], claim["verdict"], claim["evidence"]["step"]) == ("$1,200.50", "drift", 1)
    assert "1300" in claim["reason"] and "true" in report["caveat"]


def test_a_run_with_nothing_to_check_is_unverifiable(cli):
    runback.agent(lambda: "Have a nice day.")()
    assert "nothing to check" in cli("claims", "last", code=3).stdout
