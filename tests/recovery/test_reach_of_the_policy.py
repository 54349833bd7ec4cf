"""A call that needs approval does not run without it, wherever it is made from."""

import asyncio
import multiprocessing
import queue
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import pytest

import runback
from tests.support.world import World

GATE = '[tools.refund]\napproval = "cents > 100"\n'
SHOP = """
    def refund(cents):
        return f"paid {cents}"

    def attempt(cents):
        try:
            return refund(cents)
        except Exception as error:
            return type(error).__name__
"""
MARKED_SHOP = "\n    import runback\n    @runback.effect" + SHOP
IN_WORKERS = """
    if __name__ == "__main__":
        import multiprocessing, os, subprocess, sys
        if sys.argv[1:] == ["child"]:
            sys.exit(print(attempt(5), attempt(900)))
        if sys.argv[1] == "system":
            os.system(f"{sys.executable} shop.py child")
        elif sys.argv[1] == "subprocess":
            code = "from shop import attempt; print(attempt(5), attempt(900))"
            own = {"PYTHONPATH": os.environ.get("PYTHONPATH", "")}
            subprocess.run([sys.executable, "-c", code], env=own)
        else:
            with multiprocessing.get_context(sys.argv[1]).Pool(1) as pool:
                print(*pool.map(attempt, [5, 900]))
"""


@pytest.mark.parametrize(
    ("how", "is_marked"),
    [
        ("spawn", False),
        ("subprocess", True),
        pytest.param("spawn", True, marks=pytest.mark.slow),
        pytest.param("subprocess", False, marks=pytest.mark.slow),
        pytest.param("forkserver", False, marks=pytest.mark.slow),
        pytest.param("forkserver", True, marks=pytest.mark.slow),
        pytest.param("system", False, marks=pytest.mark.slow),
    ],
)
def test_the_policy_follows_the_agent_into_its_children(cli, write, how, is_marked):
    write("runback.toml", GATE if is_marked else GATE + 'function = "shop:refund"')
    write("shop.py", (MARKED_SHOP if is_marked else SHOP) + IN_WORKERS)
    assert cli("record", "--", "python", "shop.py", how).stdout == "paid 5 Denied\n"


@pytest.mark.slow
def test_it_reaches_a_worker_that_is_older_than_the_run(write, monkeypatch):
    write("runback.toml", GATE)
    monkeypatch.syspath_prepend(write("pooled_shop.py", MARKED_SHOP).parent)
    attempt = __import__("pooled_shop").attempt
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(attempt, 900).result() == "paid 900"
        agent = runback.agent(lambda: list(pool.map(attempt, [5, 900])))
        assert agent() == ["paid 5", "Denied"]
        assert pool.submit(attempt, 900).result() == "paid 900"
    del sys.modules["pooled_shop"]


def test_it_reaches_a_thread_that_is_older_than_the_run(write):
    write("runback.toml", '[tools.pay]\napproval = "value > 100"')
    world, jobs, results = World(), queue.Queue(), queue.Queue()
    pay = world.effect("pay")

    def work():
        for value in iter(jobs.get, None):
            try:
                results.put(pay(value))
            except runback.Denied:
                results.put("denied")

    def have_paid(value):
        jobs.put(value)
        return results.get()

    threading.Thread(target=work, daemon=True).start()
    assert runback.agent(lambda: [have_paid(5), have_paid(900)])() == [5, "denied"]
    assert have_paid(900) == 900
    jobs.put(None)


def test_the_settings_beside_the_script_hold_from_the_parent_folder(journal, write):
    write("proj/runback.toml", GATE + "[tools.refund_all]\napproval = true")
    write("proj/agent.py", MARKED_SHOP + "\n    print(refund(900))")
    command = [sys.executable, "proj/agent.py"]
    assert journal.record(command).status == "waiting"
    write("runback.toml", "")
    with pytest.raises(runback.Error, match=r"proj.runback\.toml has a policy"):
        journal.record(command)


def test_a_dangling_settings_file_stops_the_run(tmp_path):
    (tmp_path / "runback.toml").symlink_to("moved.toml")
    with pytest.raises(runback.Error, match=r"is a link to moved\.toml, which does not exist"):
        runback.agent(lambda: 1)()


@pytest.mark.parametrize(
    ("rule", "tool"),
    [("repay", "issue_repay"), ("repay", "issueRepays"), ("send_payout", "payout")],
)
def test_a_name_that_has_the_words_of_a_rule_is_a_near_miss(write, rule, tool):
    write("runback.toml", f"[tools.{rule}]\napproval = true")
    world = World()
    with pytest.raises(runback.Waiting, match=f"Did you mean {tool}"):
        runback.agent(lambda: world.effect(tool)())()
    assert world.log == []


def test_a_rule_that_matched_no_tool_is_named_when_the_run_ends(write, cli):
    write("runback.toml", "[tools.imburse]\napproval = true\n[tools.wire]\napproval = true")
    world = World()
    world.effect("wire")
    with pytest.warns(UserWarning) as warned:
        assert runback.agent(lambda: world.effect("reimburse")(1))() == 1
    assert ["[tools.imburse] matched no tool" in str(each.message) for each in warned] == [True]
    assert "[tools.imburse] matched no tool" in cli("record", "--", "python", "-c", "pass").stderr


@dataclass
class Order:
    lines: list


def meddled_with(call):
    """An agent whose other task raises the amount once the body has begun."""

    @runback.agent
    async def agent():
        order, has_begun = {"lines": [{"cents": 20000}]}, asyncio.Event()

        async def meddle():
            await has_begun.wait()
            order["lines"][0]["cents"] = 999999

        async def body(order, note=""):
            has_begun.set()
            await meddler
            return order["lines"][0]["cents"]

        meddler = asyncio.create_task(meddle())
        return await call(body, order)

    return agent.with_options(id="r")


def decorated(body, order):
    return runback.effect(name="pay")(body)(order, "late")


def through_langchain(body, order):
    tools = pytest.importorskip("langchain_core.tools")

    async def pay(order: dict, note: str):
        """Pays."""
        return await body(order)

    return tools.tool(pay).ainvoke({"order": order, "note": "late"})


@pytest.mark.parametrize("call", [decorated, through_langchain])
def test_an_approved_call_has_its_own_copy_of_its_arguments(journal, write, call):
    write("runback.toml", "[tools.pay]\napproval = true")
    agent = meddled_with(call)
    with pytest.raises(runback.Waiting):
        asyncio.run(agent())
    journal.approve("r", "pay", by="ops", args={"note": "on time"})
    assert asyncio.run(agent()) == 20000


def test_so_has_one_that_a_condition_let_through(write):
    write("runback.toml", '[tools.pay]\napproval = "order.lines[0].cents > 50000"')
    assert asyncio.run(meddled_with(decorated)()) == 20000


def test_the_caller_still_sees_what_the_tool_did_to_its_argument(journal, write):
    write("runback.toml", '[tools.pay]\napproval = "cents > 100"')

    @runback.effect
    def pay(cents, order):
        order.lines.append(cents)

    @runback.agent
    def agent():
        lines = []
        pay(5, Order(lines))
        return lines

    assert agent() == [5]
    assert journal.replay("last", agent=agent).verdict == "match"


@pytest.mark.slow
def test_an_adapters_tool_is_denied_in_a_child(cli, write):
    pytest.importorskip("langchain_core")
    write("runback.toml", GATE)
    described = SHOP.replace("(cents):\n", '(cents):\n        "Pays."\n', 1)
    as_a_tool = """
    from langchain_core.tools import tool
    refund = lambda cents, tool=tool(refund): tool.invoke({"cents": cents})
    print(attempt(5), attempt(900))
    """
    write("shop.py", described + as_a_tool)
    parent = "import subprocess, sys; subprocess.run([sys.executable, 'shop.py'])"
    assert cli("record", "--", "python", "-c", parent).stdout == "paid 5 Denied\n"


@pytest.mark.parametrize("is_marked", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_the_policy_reaches_a_python_under_a_wrapper(cli, write, is_marked):
    write("runback.toml", GATE if is_marked else GATE + 'function = "shop:refund"')
    write("shop.py", MARKED_SHOP if is_marked else SHOP)
    write("agent.py", "import shop\nprint(shop.attempt(5), shop.attempt(900))")
    recorded = cli("record", "--proxy", "--", "env", "X=1", sys.executable, "agent.py")
    assert recorded.stdout == "paid 5 Denied\n"
    assert "matched no tool" not in recorded.stderr
    assert "record that Python itself" in " ".join(recorded.stderr.split())


class Bill:
    def __init__(self, cents):
        self.cents = cents


class RegisteredBill(Bill):
    pass


runback.register(RegisteredBill, encode=lambda bill: bill.cents, decode=RegisteredBill)


@pytest.mark.parametrize(
    ("cls", "is_method"), [(Bill, False), (RegisteredBill, False), (Bill, True)]
)
def test_a_gated_call_has_its_own_copy_of_a_data_object(write, cls, is_method):
    write("runback.toml", '[tools.pay]\napproval = "cents > 100"')
    original = cls(20000)

    def function(bill, cents):
        original.cents = 999999
        return bill.cents

    def method(self, cents):
        original.cents = 999999
        return self.cents

    pay = runback.effect(name="pay")(method if is_method else function)
    assert runback.agent(lambda: pay(original, 5))() == 20000
    assert original.cents == 999999


def test_edits_reach_the_callers_object_and_a_client_is_shared(write):
    write("runback.toml", '[tools.pay]\napproval = "cents > 100"')
    account, bill, client = Bill(0), Bill(1), Bill(threading.Lock())

    @runback.effect
    def pay(self, bill, through, cents):
        self.cents += cents
        bill.cents += cents
        return through is client

    assert runback.agent(lambda: pay(account, bill, client, 5))() is True
    assert (account.cents, bill.cents) == (5, 6)
