import codecs
import json
from dataclasses import dataclass
from pathlib import Path

import pytest

import runback
from runback.cli.changes import _read_text
from runback.query import formatting
from tests.support.desk import Desk, pays
from tests.support.server import Server
from tests.support.world import World


@pytest.fixture
def desk(server):
    desk = Desk(server)
    desk.record()
    return desk


@pytest.mark.parametrize(
    ("change", "sent"),
    [
        ({"model": "large"}, {"model": "large"}),
        ({"set": {"temperature": 0.5}}, {"temperature": 0.5}),
        ({"resample": True}, {}),
    ],
)
def test_a_model_call_is_asked_live_with_that_change_alone(journal, desk, server, change, sent):
    recorded = journal.show("desk", 2).input["body"]
    fork = journal.fork("desk", at=1, **change)
    assert [request.json for request in server.received] == [recorded | sent]
    assert [part["steps"] for part in fork.changed] == [[2]]
    assert not (fork.confounded or fork.next_decision.changed or desk.ran)
    assert journal.replay(fork.id).verdict == "match"


def test_instructions_replace_the_system_message(journal, desk, server):
    desk.slips = lambda request: "nothing" in request.json["messages"][0]["content"]
    fork = journal.fork("desk", at=2, instructions="Pay nothing.")
    system, user = server.received[0].json["messages"]
    assert (system, user["role"]) == ({"role": "system", "content": "Pay nothing."}, "user")
    assert (fork.next_decision.changed, fork.outcome.after["value"]) == (True, 1)


def test_another_endpoint_gets_its_own_key_and_never_the_agents(journal, desk, server, monkeypatch):
    with Server() as other:
        other.answer = server.answer
        journal.fork("desk", at=2, model=f"large@{other.url}/api")
        monkeypatch.setenv("RUNBACK_MODEL_API_KEY", "other-key")
        fork = journal.fork("desk", at=2, model=f"large@{other.url}/api")
    assert not server.received
    assert {(r.path, r.json["model"]) for r in other.received} == {
        ("/api/chat/completions", "large")
    }
    assert [r.headers.get("authorization") for r in other.received] == [None, "Bearer other-key"]
    assert "other-key" not in json.dumps(journal.describe(fork.id))


@pytest.mark.parametrize("model", ["m@ftp://host", "m@https://me:secret@host/v1", "https://host"])
def test_an_endpoint_that_cannot_be_one_is_refused(journal, desk, model):
    with pytest.raises(runback.Error, match="is not a valid address for a model") as caught:
        journal.fork("desk", at=2, model=model)
    assert "secret" not in str(caught.value)


def test_refresh_asks_todays_world(journal, desk):
    desk.percent = lambda order: 40
    fork = journal.fork("desk", at=1, refresh="policy")
    assert (desk.ran, fork.outcome.after["value"]) == (["policy"], 40)
    with pytest.raises(runback.Error, match="pay is an effect"):
        journal.fork("desk", at=1, refresh="pay")


def test_a_policy_reaches_every_decision_from_the_position_on(journal, desk, write):
    narrow = write("narrow.toml", '[authority]\nscopes = ["orders:read"]')
    fork = journal.fork("desk", at=1, policy=narrow)
    assert (fork.status, journal.show(fork.id, "pay").status) == ("failed", "denied")
    assert fork.effects.changed
    assert formatting.effects(fork.effects.after) == "pay(cents=100) [denied]"
    wide = write("wide.toml", '[authority]\nscopes = ["payments:write"]')
    again = journal.fork(fork.id, at="pay", policy=wide)
    assert (again.status, journal.show(again.id, "pay").origin) == ("ok", "simulated")
    assert not desk.ran


@dataclass
class Cart:
    items: list
    note: str = ""


def test_state_is_edited_at_the_checkpoint_and_keeps_its_types(journal):
    @runback.agent
    def agent():
        state = runback.checkpoint("cart", {"cart": Cart(["pen", "ink"]), "paid": 1})
        return [type(state["cart"]).__name__, state["cart"].items, state["paid"]]

    agent()
    fork = journal.fork("last", at="cart", state={"cart.items[1]": "cap"})
    assert fork.outcome.after["value"] == ["Cart", ["pen", "cap"], 1]
    again = journal.fork(fork.id, at="cart", state={"paid": 2})
    assert again.outcome.after["value"] == ["Cart", ["pen", "cap"], 2]
    for path in ("cart.colour", "cart.items[7]", "paidd"):
        with pytest.raises(runback.Error, match="The state has nothing at"):
            journal.fork("last", at="cart", state={path: 0})


def test_code_runs_only_the_reads_that_were_edited(journal, cli, write):
    source = """
        import runback
        @runback.step
        def rate(): return {}
        @runback.step
        def price(): print("asked"); return open("price").read()
        print(rate(), price())
    """
    write("agent.py", source.format(1)), write("price", "old")
    cli("record", "--", "python", "agent.py")
    assert "the code is as it was" in cli("fork", "last", "--at", 1, "--code", code=2).stderr
    write("agent.py", source.format(22)), write("price", "new")
    fork = json.loads(cli("fork", "last", "--at", 1, "--code", "--json").stdout)
    assert fork["outcome"]["after"]["stdout"] == "asked\n22 old\n"
    assert (fork["changed"][0]["steps"], fork["confounded"]) == ([1], False)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model": "large"}, "no model call"),
        ({"set": {"seed": 1}}, "no model call"),
        ({"instructions": "x"}, "no model call"),
        ({"resample": True}, "no model call"),
        ({"refresh": "policy"}, "no such read"),
        ({"tool": {"policy": dict}}, "no such tool"),
        ({"state": {"a": 1}}, "not a checkpoint"),
        ({}, "needs a change"),
        ({"modle": "large"}, "not a kind of change"),
        ({"tool": "policy=fixes:policy"}, "`tool` cannot be a str"),
        ({"tool": {"policy": 50}}, "not a function"),
        ({"instructions": Path("prompt.txt")}, "`instructions` cannot be"),
    ],
)
def test_a_change_that_never_takes_hold_is_an_error(journal, desk, change, cause):
    with pytest.raises(runback.Error, match=cause):
        journal.fork("desk", at="pay", **change)


def test_several_changes_are_confounded(journal, desk):
    fork = journal.fork("desk", at=1, result={"percent": 5}, model="large")
    assert (fork.confounded, len(fork.changed)) == (True, 2)


@pytest.mark.parametrize(("amount", "flagged"), [(5, (3,)), (1, ())])
def test_reads_after_a_different_effect_come_from_the_original_world(journal, amount, flagged):
    world = World()
    pay = world.effect("pay", simulate=lambda value: value)
    runback.agent(lambda: [pay(world.read("due")(1)), world.read("balance")()])()
    assert journal.fork("last", at="due", result=amount).from_original_world == flagged


def test_a_check_judges_both_sides(journal, desk):
    fork = journal.fork("desk", at=1, result={"percent": 50}, check=pays(50))
    assert fork.check == {"before": "fail", "after": "pass", "reason": None}


@pytest.mark.parametrize(
    "saved",
    [
        b"Be brief.\nBe kind.",
        codecs.BOM_UTF8 + b"Be brief.\r\nBe kind.\r\n\r\n",
        "Be brief.\r\nBe kind.\r\n".encode("utf-16"),
    ],
)
def test_an_instructions_file_reads_the_same_however_it_was_saved(tmp_path, saved):
    (tmp_path / "prompt").write_bytes(saved)
    assert _read_text("prompt") == "Be brief.\nBe kind."


def test_a_fork_of_a_fork_keeps_asking_as_its_parent_did(journal, desk, server):
    first = journal.fork("desk", at=1, model="large", set={"seed": 1}, instructions="Be fair.")
    second = journal.fork(first.id, at=1, set={"seed": 2})
    third = journal.fork(second.id, at=1, result={"percent": 50})
    asked = server.received[-1].json
    assert (asked["model"], asked["seed"]) == ("large", 2)
    assert asked["messages"][0]["content"] == "Be fair."
    assert ([part["change"] for part in third.changed], third.confounded) == (["result"], False)
    assert [part["to"] for part in third.held["kept"]] == ["large", "Be fair.", 2]
    assert journal.fork(third.id, at=1, result={"percent": 50}).held["served"] == [2, 3]


def doubled(value):
    return 2 * value


@pytest.mark.parametrize(("tool", "value"), [(doubled, 10), (lambda value: 2 * value, 5)])
def test_a_fork_of_a_fork_keeps_its_parents_tool_or_says_that_it_is_lost(journal, tool, value):
    world = World()
    runback.agent(lambda: world.read("price")(world.read("count")(1)))()
    first = journal.fork("last", at=1, tool={"price": tool})
    again = journal.fork(first.id, at="count", result=5)
    assert again.outcome.after["value"] == value
    assert again.confounded == bool(again.held["lost"]) == (tool is not doubled)
