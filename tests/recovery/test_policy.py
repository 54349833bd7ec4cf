import datetime as dt
import enum
import sys
from dataclasses import dataclass
from decimal import Decimal

import pytest

import runback
from runback.core.expressions import ConditionError, evaluate
from tests.support.world import World

NARROW = '[authority]\nscopes = ["orders:*"]\nidentity = "support-bot"\n'
tickets = []


def open_ticket(value):
    tickets.append(value)
    return "a colleague will look"


def pay_less(value):
    return SELF[0](value // 2)


SELF = []


@pytest.fixture
def shop():
    world = World()
    tickets.clear()
    look = runback.step(name="look", scope="orders:read")(lambda: world.do("look", 900))
    pay = world.effect("pay", scope="payments:write")
    SELF[:] = [pay]
    world.agent = runback.agent(lambda: pay(look())).with_options(id="shop")
    return world


def decisions(journal, run="shop"):
    return [(step.name, step.status, step.decision) for step in journal.show(run).steps]


def test_a_call_beyond_its_grant_is_denied_and_each_step_says_who_and_why(journal, shop, write):
    write("runback.toml", NARROW)
    with pytest.raises(runback.Denied, match="needs the scope payments:write"):
        shop.agent()
    assert decisions(journal) == [("look", "ok", "allowed"), ("pay", "denied", "denied")]
    look, pay = journal.describe("shop")["steps"]
    assert (look["identity"], look["policy"]) == (pay["identity"], pay["policy"])
    assert (pay["identity"], len(pay["policy"]), shop.log) == ("support-bot", 12, ["look"])
    assert journal.replay("shop").verdict == "match"


def test_it_can_be_escalated_to_a_person(journal, shop, write):
    write("runback.toml", NARROW + 'beyond_scope = "Escalate"')
    with pytest.raises(runback.Waiting, match="payments:write"):
        shop.agent()
    journal.approve("shop", "pay", by="ops")
    assert (shop.agent(), shop.log) == (900, ["look", "pay"])


def test_a_fallback_answers_in_its_place_and_is_an_effect_of_its_own(journal, shop, write):
    write("runback.toml", NARROW + f'[tools.pay]\nfallback = "{__name__}:open_ticket"')
    assert (shop.agent(), tickets) == ("a colleague will look", [900])
    assert decisions(journal)[1:] == [
        ("pay", "denied", "fallback"),
        ("open_ticket", "ok", "allowed"),
    ]
    assert journal.replay("shop").verdict == "match"
    assert journal.fork("shop", at=1, result=5).withheld[0]["name"] == "open_ticket"
    assert [effect.name for effect in journal.rollback("shop", to=1, dry_run=True).effects] == [
        "open_ticket"
    ]
    assert (shop.log, tickets) == (["look"], [900])


def test_a_fallback_cannot_reach_the_tool_that_it_stands_for(shop, write):
    write("runback.toml", NARROW + f'[tools.pay]\nfallback = "{__name__}:pay_less"')
    with pytest.raises(runback.Denied):
        shop.agent()
    assert shop.log == ["look"]


class Tier(enum.Enum):
    GOLD = "gold"


@dataclass
class Order:
    total: Decimal
    tier: Tier = Tier.GOLD


ARGUMENTS = {"cents": 100, "share": 0.5, "to": "a@b.example", "order": Order(Decimal("10.50"))}
ARGUMENTS |= {"items": (1, 2), "day": dt.date(2026, 3, 1)}


@pytest.mark.parametrize(
    ("true", "false"),
    [
        ("cents > 99", "cents > 100"),
        ("args.cents == 100.0", "args['cents'] != 100"),
        ("cents > 99.5 && 0 < share", "1 <= share"),
        ("to.endsWith('.example')", "to.matches('^b')"),
        ("order.total > 10 && order.tier == 'gold'", "order.total > 10.5"),
        ("items.exists(item, item > 1)", "size(items) > 2"),
        ("day >= '2026-03-01'", "has(args.note)"),
    ],
)
def test_a_condition_reads_the_arguments(true, false):
    depth = sys.getrecursionlimit()
    assert (evaluate(true, ARGUMENTS), evaluate(false, ARGUMENTS)) == (True, False)
    assert sys.getrecursionlimit() == depth


@pytest.mark.parametrize("condition", ["to > 5", "cents", "__import__('os')", "items[9] > 1"])
def test_a_condition_that_is_neither_true_nor_false_says_so(condition):
    with pytest.raises(ConditionError) as caught:
        evaluate(condition, ARGUMENTS)
    assert "a@b" not in str(caught.value)


@pytest.mark.parametrize(("limit", "log"), [(899, ["look"]), (900, ["look", "pay"])])
def test_a_call_waits_only_if_it_meets_the_condition(journal, shop, write, limit, log):
    write("runback.toml", f'[tools.pay]\napproval = "value > {limit}"')
    try:
        shop.agent()
    except runback.Waiting as waiting:
        assert "when value > 899" in str(waiting)
    assert shop.log == log


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ("[tools.pay]\naproval = true", "'aproval' in [tools.pay].*Did you mean approval"),
        ("[autority]\nscopes = []", "'autority'.*Did you mean authority"),
        ('[tools.pay]\napproval = "value >"', "`approval` in [tools.pay].*not valid CEL"),
        ('[tools.pay]\napproval = ""', "`approval` in [tools.pay].*not valid CEL"),
        ("[tools.pay]\napproval = 1", "in [tools.pay].*wrong type"),
        ('[authority]\nbeyond_scope = "allow"', "`beyond_scope` in [authority].*escalate"),
        ('[authority]\nexpires = "soon"', "`expires` in [authority].*not a span"),
        ('[authority]\nnotify = "tell"', "`notify` in [authority].*module:function"),
        ('[tools.pay]\napproval = "valeu > 1"', "[tools.pay] of runback.toml.*did you mean value"),
        ("[tools.'*']\napproval = true", r"[tools.\*] would guard nothing"),
        ("[tools.lopk]\napproval = true", "runback.toml has [tools.lopk].*Did you mean look"),
        ("[tools.pay]\napproval = true\nfunction = 'shopp:pay'", "shopp:pay.*guard nothing"),
        ("[tools.pay]\napproval = true\nfunction = 'json.tol:pay'", "guard nothing"),
        ("[tools.pay]\napproval = true\nfunction = 'json:pay'", "guard nothing"),
        ("[tools.Pay]\napproval = true", "runback.toml has [tools.Pay].*Did you mean pay"),
        ("[tools.loook]\napproval = true", "runback.toml has [tools.loook].*Did you mean look"),
    ],
)
def test_a_mistake_in_the_policy_fails_closed(shop, write, settings, named):
    write("runback.toml", settings)
    with pytest.raises(runback.Error, match="(?s)" + named.replace("[", r"\[")) as caught:
        shop.agent()
    assert "runback.toml" in str(caught.value) and "pay" not in shop.log


def test_a_guarded_function_that_its_module_lacks_stops_the_run_at_the_import(write, monkeypatch):
    write("runback.toml", "[tools.pay]\napproval = true\nfunction = 'unguarded:pya'")
    monkeypatch.syspath_prepend(write("unguarded.py", "def pay(): raise SystemExit").parent)
    with pytest.raises(runback.Error, match="unguarded:pya"):
        runback.agent(lambda: __import__("unguarded").pay())()


def test_a_rule_under_the_functions_name_holds_a_step_that_has_another(write):
    def lower_price(): ...

    write("runback.toml", "[tools.lower_price]\napproval = true")
    with pytest.raises(runback.Waiting, match="Did you mean discount"):
        runback.agent(lambda: runback.effect(name="discount")(lower_price)())()


def test_two_tools_with_names_alike_are_not_taken_for_a_mistake(write):
    write("runback.toml", "[tools.wipe_file]\napproval = true")
    world = World()
    world.effect("wipe_file")
    assert runback.agent(lambda: world.effect("wipe_files")(1))() == 1


def test_a_fork_under_another_policy_stops_where_that_would_wait(journal, shop, write):
    shop.agent()
    strict = write("strict.toml", '[tools.pay]\napproval = "value > 100"')
    [withheld] = journal.fork("shop", at=1, policy=strict, allow_effects=True).withheld
    assert (withheld["name"], withheld["reason"]) == ("pay", "needs approval when value > 100")
    lax = write("lax.toml", '[tools.pay]\napproval = "value > 1000"')
    assert not journal.fork("shop", at=1, policy=lax).outcome.changed
    assert shop.log == ["look", "pay"]


def test_a_live_replay_asks_no_read_that_the_policy_guards(journal, shop, write):
    shop.agent()
    write("runback.toml", "[tools.look]\napproval = true")
    assert (journal.replay("shop", live=True).verdict, shop.log) == (
        "unverifiable",
        ["look", "pay"],
    )


def test_an_effect_in_doubt_is_not_repeated_against_todays_policy(journal, write):
    world = World(cut="pay")
    pay = world.effect("pay", idempotent=True, scope="payments:write")
    agent = runback.agent(lambda: pay(1)).with_options(id="cut")
    with pytest.raises(KeyboardInterrupt):
        agent()
    write("runback.toml", NARROW)
    with pytest.raises(runback.Waiting, match="may or may not"):
        agent()
    journal.settle("cut", "pay", runback.NOT_DONE)
    with pytest.raises(runback.Denied):
        agent()
    assert world.log == ["pay"]
