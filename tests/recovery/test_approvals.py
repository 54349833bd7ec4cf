import asyncio
import contextlib
import contextvars
import json
import os
import time
from decimal import Decimal

import pytest

import runback
from tests.support.world import World

GATE = "[tools.pay]\napproval = true\n"
notified = []


def notify(request):
    notified.append(request)


@pytest.fixture(autouse=True)
def gate(write):
    notified.clear()
    return write("runback.toml", GATE)


def waits(agent, *args):
    with pytest.raises(runback.Waiting):
        result = agent(*args)
        asyncio.run(result) if asyncio.iscoroutine(result) else None


@pytest.fixture
def shop():
    world = World()
    world.extra = 0
    due, pay = world.read("due"), world.effect("pay", undo=world.undo)
    world.agent = runback.agent(lambda: pay(due(10) + world.extra)).with_options(id="shop")
    return world


@pytest.fixture
def later(monkeypatch):
    real, shift = time.time_ns, [0]
    monkeypatch.setattr(time, "time_ns", lambda: real() + shift[0])
    return lambda hours: shift.__setitem__(0, shift[0] + hours * 3600 * 10**9)


def test_a_call_waits_is_approved_and_runs_once(journal, shop):
    waits(shop.agent), waits(shop.agent)
    [request] = journal.inbox()
    assert (request.run, request.step, request.needs, request.input) == (
        "shop",
        2,
        "approve",
        {"value": 10},
    )
    assert (journal.show("shop").status, shop.log) == ("waiting", ["due"])
    journal.approve("shop", "pay", by="ops")
    assert (journal.inbox(), shop.agent(), shop.agent(), shop.log) == ([], 10, 10, ["due", "pay"])
    step = journal.show("shop", "pay")
    assert (step.status, step.decision, step.approval.by) == ("ok", "approved", "ops")
    assert step.approval.requested < step.approval.decided < step.ended
    assert (journal.replay("shop").verdict, shop.log) == ("match", ["due", "pay"])


def test_diff_tells_the_policy_from_the_person(journal, shop, gate):
    for run, args in (("as-asked", None), ("edited", {"value": 5})):
        waits(shop.agent.with_options(id=run))
        journal.approve(run, "pay", by="ops", args=args)
        journal.resume(run)
    gate.write_text("")
    shop.agent()
    assert journal.diff("shop", "as-asked").factors == ("permissions",)
    assert journal.diff("as-asked", "edited").factors == ("human",)


def test_a_rejection_wins_where_the_policy_is_gone(journal, shop, gate):
    waits(shop.agent)
    journal.reject("shop", 2, by="ops", reason="too much")
    gate.write_text("")
    for _ in range(2):
        with pytest.raises(runback.Denied, match="ops rejected pay: too much"):
            shop.agent()
    assert shop.log == ["due"]


def test_a_request_outlives_its_policy(journal, shop, gate):
    waits(shop.agent)
    gate.write_text("")
    waits(shop.agent), waits(shop.agent)
    assert shop.log == ["due"]


def test_an_approval_covers_no_other_arguments(journal, shop):
    waits(shop.agent)
    journal.approve("shop", 2, by="ops")
    shop.extra = 890
    with pytest.raises(runback.Diverged, match="changed at value"):
        shop.agent()
    assert shop.log == ["due"]


@pytest.mark.slow
def test_an_approval_covers_no_other_policy_but_survives_other_edits(journal, shop, gate):
    waits(shop.agent)
    journal.approve("shop", 2, by="ops")
    gate.write_text('[tools.pay]\napproval = "value > 1"\n')
    waits(shop.agent)
    assert "the policy has changed since the last approval" in journal.inbox()[0].reason
    journal.approve("shop", 2, by="ops")
    gate.write_text(gate.read_text() + "[checkpoints]\nevery_steps = 3")
    assert shop.agent() == 10


def test_a_request_and_an_approval_expire(journal, shop, gate, later):
    gate.write_text(GATE + 'expires = "2h"')
    waits(shop.agent)
    later(3)
    with pytest.raises(runback.Error, match="expired at"):
        journal.approve("shop", 2, by="ops")
    waits(shop.agent)
    journal.approve("shop", 2, by="ops")
    later(3)
    waits(shop.agent)
    assert "the last approval has expired" in journal.inbox()[0].reason
    journal.approve("shop", 2, by="ops")
    later(1)
    assert (shop.agent(), shop.log) == (10, ["due", "pay"])


def test_neither_a_fork_nor_a_rollback_revives_an_approval(journal, shop):
    waits(shop.agent)
    journal.approve("shop", 2, by="ops")
    assert journal.fork("shop", at=1, result=10, allow_effects=True).withheld
    shop.agent()
    assert journal.fork("shop", at=1, result=11, allow_effects=True).withheld
    assert journal.rollback("shop", to="pay").status == "done"
    waits(shop.agent)
    assert shop.log == ["due", "pay", "undo 10"]


def test_a_retry_after_an_error_needs_its_own_approval(journal):
    tries = []
    pay = runback.effect(name="pay")(lambda: tries.append(1) or 1 / 0)

    @runback.agent
    def agent():
        for _ in range(3):
            with contextlib.suppress(ZeroDivisionError):
                pay()

    waits(agent)
    journal.approve("last", 1, by="ops")
    assert (journal.resume("last").status, tries) == ("waiting", [1])
    assert [request.step for request in journal.inbox()] == [2]


def test_a_wrong_decision_changes_nothing_and_says_why(journal, shop):
    def refused(why, step=2, **options):
        before = journal.describe("shop")
        with pytest.raises(runback.Error, match=why):
            journal.approve("shop", step, **{"by": "ops", **options})
        assert journal.describe("shop") == before

    waits(shop.agent)
    refused("is not waiting for approval: it is ok", step=1)
    refused("has no step", step=9)
    refused("is not a name", by=" ")
    refused("has no argument 'valeu'", args={"valeu": 1})
    refused("as a JSON object", args=[1])
    with pytest.raises(runback.Error, match="it waits for an approval"):
        journal.answer("shop", 2, "yes", by="ops")
    journal.approve("shop", 2, by="lead")
    refused("already approved by lead")
    journal.reject("shop", 2, by="lead", reason="on second thoughts")
    refused("already rejected by lead")


def test_edited_arguments_are_what_runs_is_repeated_and_is_undone(journal):
    paid, undone = [], []

    @runback.effect(idempotent=True, undo=lambda call: undone.append(call.args))
    def pay(price, tip, note="none"):
        paid.append((price, tip, note))
        if len(paid) == 1:
            raise KeyboardInterrupt

    same = Decimal(10)
    agent = runback.agent(lambda: pay(same, same)).with_options(id="tip")
    waits(agent)
    journal.approve("tip", "pay", by="ops", args={"tip": 2, "note": "capped"})
    with pytest.raises(KeyboardInterrupt):
        agent()
    agent()
    assert paid == [(same, Decimal(2), "capped")] * 2 and type(paid[0][1]) is Decimal
    step = journal.describe("tip", "pay")
    assert (step["asked"]["note"], step["input"]["note"], step["approval"]["is_edited"]) == (
        "none",
        "capped",
        True,
    )
    assert journal.replay("tip").verdict == "match"
    journal.rollback("tip", to=1)
    assert undone[0][:2] == (10, 2)


def test_parallel_calls_each_get_a_request_and_catching_does_not_help(journal):
    paid = []

    @runback.effect
    async def pay(cents):
        paid.append(cents)

    async def stubborn(cents):
        for _ in range(3):
            with contextlib.suppress(BaseException):
                return await pay(cents)

    @runback.agent
    async def agent():
        await asyncio.gather(stubborn(1), stubborn(2), return_exceptions=True)
        return "done"

    waits(agent)
    assert [request.input for request in journal.inbox()] == [{"cents": 1}, {"cents": 2}]
    with pytest.raises(runback.Error, match="Give the step's number"):
        journal.approve("last", "pay", by="ops")
    journal.approve("last", 2, by="ops")
    assert (journal.resume("last").status, paid) == ("waiting", [2])
    journal.approve("last", "pay", by="ops")
    assert (journal.resume("last").status, paid, len(journal.show("last").steps)) == (
        "ok",
        [2, 1],
        2,
    )


@pytest.mark.slow
def test_the_second_of_two_sub_agents_of_one_name_is_approved_in_another_process(
    cli, write, tmp_path
):
    write("runback.toml", '[tools.pay]\napproval = "cents > 1"')
    source = """
        import runback
        log = lambda line: open("log", "a").write(line + "\\n")
        mail = runback.effect(name="mail")(lambda: log("mail"))
        pay = runback.effect(name="pay")(lambda cents: log(f"pay {cents}"))
        clerk = runback.agent(name="clerk")(lambda cents: [mail(), pay(cents)])
        clerk(1), clerk(2)
        print(runback.ask("Anything else?"))
    """
    write("agent.py", source)
    assert (
        "runback approve"
        in cli("record", "--identity", "clerk", "--", "python", "agent.py", code=75).stderr
    )
    assert '{"cents": 2}' in cli("inbox").stdout
    write("agent.py", source + "    def unrelated(): pass")
    cli("approve", "last", "pay", "--by", "ops", "--args", '{"cents": 3}')
    assert "runback answer" in cli("resume", "last", code=75).stderr
    [request] = json.loads(cli("inbox", "--json").stdout)
    assert (request["needs"], request["input"]) == ("answer", {"question": "Anything else?"})
    assert request["identity"] == "clerk"
    cli("answer", "last", request["step"], "-5", "--by", "ops")
    assert cli("resume", "last").stdout == cli("replay", "last").stdout == "-5\n"
    assert (tmp_path / "log").read_text().split("\n") == ["mail", "pay 1", "mail", "pay 3", ""]


def test_an_answer_is_served_and_a_fork_can_change_it(journal):
    agent = runback.agent(lambda: runback.ask(runback.ask("Which?"))).with_options(id="q")
    waits(agent)
    journal.answer("q", "ask", {"colour": "blue"}, by="ops")
    waits(agent)
    assert journal.answer("q", "ask", None, by="ops").decision == "answered"
    assert (agent(), journal.replay("q", live=True).verdict) == (None, "match")
    assert journal.fork("q", at=2, result="no").outcome.after["value"] == "no"
    assert journal.fork("q", at=1, result="red").withheld[0]["input"] == {"question": "red"}
    with pytest.raises(runback.Error, match="outside any"):
        runback.ask("Anyone?")


def test_the_hook_is_told_of_each_request_once(journal, shop, gate):
    gate.write_text(GATE + f'[authority]\nnotify = "{__name__}:notify"')
    waits(shop.agent), waits(shop.agent)
    journal.replay("shop")
    assert notified == journal.inbox() != []


def test_a_hook_that_fails_loses_no_request(journal, shop, gate):
    gate.write_text(GATE + '[authority]\nnotify = "no_such_module:notify"')
    with pytest.warns(UserWarning, match="nobody was notified"):
        waits(shop.agent)
    assert len(journal.inbox()) == 1


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
@pytest.mark.parametrize(
    ("typed", "code", "printed", "decisions"),
    [
        ("maybe\ny\nblue\n", 0, "paid blue", ["approved", "answered"]),
        ("n too much\n", 1, "rejected pay: too much", ["rejected"]),
        ("l\n", 75, "runback approve", ["undecided"]),
    ],
)
def test_on_a_terminal_a_person_is_asked(journal, write, typed, code, printed, decisions):
    from tests.support.terminal import on_a_terminal

    pay = "runback.effect(name='pay')(lambda note: 'paid')('\\x1b[2J\\x9b')"
    write("agent.py", f"import runback\nprint({pay}, runback.ask('Colour?'))")
    status, screen = on_a_terminal(["record", "--", "python", "agent.py"], typed)
    assert (status, printed in screen, "\x1b[2J" in screen or "\x9b" in screen) == (
        code,
        True,
        False,
    )
    assert [step.decision for step in journal.show("last").steps] == decisions


def test_a_sibling_that_outlives_a_waiting_run_performs_nothing(journal):
    world = World()
    pay, mail = world.effect("pay"), world.effect("mail")

    async def main():
        over, tasks = asyncio.Event(), []

        async def late(call):
            await over.wait()
            return call()

        @runback.agent
        async def agent():
            tasks.extend(asyncio.create_task(late(call)) for call in (pay, mail))
            pay()

        with pytest.raises(runback.Waiting):
            await agent()
        over.set()
        await asyncio.gather(*tasks, return_exceptions=True)

    asyncio.run(main())
    assert (world.log, len(journal.inbox())) == ([], 1)


def test_work_that_a_finished_run_left_behind_is_still_under_its_policy(write):
    write("runback.toml", '[tools.pay]\napproval = "value > 100"')
    world, left = World(), []
    pay = world.effect("pay")
    runback.agent(lambda: left.append(contextvars.copy_context()))()
    with pytest.raises(runback.Denied, match=r"value > 100.*after its end"):
        left[0].run(pay, 900)
    assert (left[0].run(pay, 5), pay(900), world.log) == (5, 900, ["pay", "pay"])


def test_an_edit_of_another_type_changes_nothing(journal, shop):
    waits(shop.agent)
    with pytest.raises(runback.Error, match="is an integer, and the edit is text"):
        journal.approve("shop", "pay", by="ops", args={"value": "5"})
    journal.approve("shop", "pay", by="ops", args={"value": 5})
    assert shop.agent() == 5


def with_a_meddler(edit):
    """An agent whose other task edits the arguments of `pay` while its intent is written."""
    paid = []

    @runback.effect(name="pay")
    async def pay(order):
        paid.append(dict(order))

    @runback.agent
    async def agent():
        order = {"cents": 5}
        asyncio.get_running_loop().call_soon(order.update, edit)
        try:
            return await pay(order)
        except runback.Denied as denial:
            return denial.message

    return agent.with_options(id="r"), paid


def test_an_approval_does_not_cover_what_another_task_makes_of_the_arguments(journal):
    agent, paid = with_a_meddler({"cents": 5000})
    waits(agent)
    journal.approve("r", "pay", by="ops")
    asyncio.run(agent())
    [step] = journal.show("r").steps
    assert (paid, step.status, step.decision) == ([{"cents": 5}], "ok", "approved")
    assert journal.replay("r", agent=agent).verdict == "match"


def test_a_call_runs_with_the_arguments_on_which_its_condition_was_judged(journal, gate):
    gate.write_text('[tools.pay]\napproval = "order.cents > 100"\n')
    agent, paid = with_a_meddler({"cents": 5000})
    asyncio.run(agent())
    run = journal.show("r")
    assert (run.steps[0].status, run.steps[0].input) == ("ok", {"order": {"cents": 5}})
    assert (paid, list(run.gaps)) == ([{"cents": 5}], [])
    assert journal.replay("r", agent=agent).verdict == "match"
