import json

import httpx
import pytest

import runback
from tests.support.desk import Desk
from tests.support.server import Reply


def test_a_world_that_stood_still_matches_and_only_reads_are_asked(journal, server):
    desk = Desk(server)
    desk.record()
    replay = journal.replay("desk", live=True)
    assert (replay.verdict, replay.asked) == ("match", (1,))
    assert (desk.ran, server.received) == (["policy"], [])


def test_every_drift_is_reported_with_then_and_now(journal):
    world, paid = {"a": 1, "b": 2, "c": 3}, []
    read = runback.step(name="read")(lambda key: {"n": world[key]})
    pay = runback.effect(name="pay")(paid.append)
    runback.agent(lambda: [pay(read(key)["n"]) for key in "abc"])()
    world["a"] = 10
    del world["c"]
    replay = journal.replay("last", live=True)
    first, second = replay.drifts
    assert (replay.verdict, replay.first_mismatch, paid) == ("drift", first, [1, 2, 3])
    assert (first.step, first.path, first.expected, first.got) == (1, "output.n", 1, 10)
    assert (second.step, second.expected, "KeyError" in str(second.got)) == (5, {"n": 3}, True)
    assert journal.replay("last").verdict == "match"


def test_a_read_that_holds_an_effect_is_not_asked(journal):
    paid = []
    pay = runback.effect(name="pay")(paid.append)
    runback.agent(lambda: runback.step(name="look")(lambda: pay(1))())()
    assert (journal.replay("last", live=True).verdict, paid) == ("unverifiable", [1])


def test_a_read_that_has_come_to_hold_an_effect_does_not_perform_it(journal):
    paid, today = [], []
    pay = runback.effect(name="pay")(paid.append)
    runback.agent(lambda: runback.step(name="look")(lambda: [pay(n) for n in today])())()
    today.append(1)
    assert (journal.replay("last", live=True).verdict, paid) == ("unverifiable", [])


def test_http_is_compared_without_its_headers_and_nothing_is_posted(journal, server):
    body = {"stock": 3}
    server.answer = lambda request: Reply(body, headers={"x-id": str(len(server.received))})
    runback.agent(lambda: [httpx.request(verb, server.url).json() for verb in ("GET", "POST")])()
    assert journal.replay("last", live=True).verdict == "match"
    body["stock"] = 0
    assert journal.replay("last", live=True).first_mismatch.path == "output.body.stock"
    assert [request.method for request in server.received] == ["GET", "POST", "GET", "GET"]


@pytest.mark.slow
def test_the_command_shows_both_sides(cli, write):
    write("agent.py", "import runback\nprint(runback.step(lambda: open('stock').read())())")
    write("stock", "plenty")
    cli("record", "--", "python", "agent.py")
    write("stock", "sold out")
    report = cli("replay", "last", "--live", code=1).stderr
    assert "plenty" in report and "sold out" in report
    found = json.loads(cli("replay", "last", "--live", "--json", code=1).stdout)["first_mismatch"]
    assert (found["expected"], found["got"]) == ("plenty", "sold out")
