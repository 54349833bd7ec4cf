"""Plain functions become tool steps, however the program gets from the tool's name to them."""

import asyncio
import datetime as dt
import enum
import functools
import importlib
import inspect
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pydantic
import pytest

import runback
from runback.runtime.base import interception
from runback.runtime.base.fingerprints import source_of
from tests.support.tool_loop import async_loop, loop, script, tool_steps


def ran(*what):
    """Counts a call where Runback does not take it for the agent's memory."""
    sys.calls_in_test.append(what)
    return f"paid {what}"


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    monkeypatch.setattr(sys, "calls_in_test", [], raising=False)
    return sys.calls_in_test


def by_table():
    def send_money(order, cents):
        return ran(order, cents)

    table = {"pay_out": send_money}
    return lambda name, arguments: table[name](**arguments)


def by_getattr():
    class Shop:
        def pay_out(self, order, cents, note="none"):
            return ran(order, cents)

    shop = Shop()
    return lambda name, arguments: getattr(shop, name)(**arguments)


def by_partial():
    def send(account, order, *, cents):
        return ran(order, cents)

    table = {"pay_out": functools.partial(send, "main")}
    return lambda name, arguments: table[name](**arguments)


def by_position():
    def pay_out(order_id, amount):
        return ran(order_id, amount)

    return lambda name, arguments: pay_out(*arguments.values())


def by_lambda_with_a_dict():
    table = {"pay_out": lambda given: ran(given["order"], given["cents"])}
    return lambda name, arguments: table[name](arguments)


def by_tool_objects_that_share_a_method():
    class Tool:
        def __init__(self, name):
            self.name = name

        def execute(self, **given):
            return ran(*given.values())

    tools = [Tool("look_up"), Tool("pay_out")]
    return lambda name, arguments: next(t for t in tools if t.name == name).execute(**arguments)


def by_tool_class():
    class Payer:
        name = "pay_out"

        def run(self, order, cents):
            return ran(order, cents)

    return lambda name, arguments: Payer().run(**arguments)


def by_decorated_function():
    def logged(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return function(*args, **kwargs)

        return wrapper

    @logged
    def pay_out(order, cents):
        return ran(order, cents)

    return lambda name, arguments: pay_out(**arguments)


def by_branch_with_another_name():
    def issue_payment(order, cents):
        return ran(order, cents)

    def dispatch(name, arguments):
        if name == "pay_out":
            return issue_payment(arguments["order"], arguments["cents"])

    return dispatch


def by_model_class():
    class Payment(pydantic.BaseModel):
        order: str
        cents: int

    def pay_out(payment):
        return ran(payment.order, payment.cents)

    return lambda name, arguments: pay_out(Payment(**arguments))


def by_closure_made_for_the_call():
    def dispatch(name, arguments):
        account = name

        def pay_out(order, cents):
            return account and ran(order, cents)

        return pay_out(**arguments)

    return dispatch


SOURCE = "def pay_out(order, cents):\n    return ran(order, cents)\n"


def by_exec():
    namespace = {"ran": ran}
    exec(SOURCE, namespace)
    return lambda name, arguments: namespace[name](**arguments)


def by_exec_after_the_answer():
    def dispatch(name, arguments):
        namespace = {"ran": ran}
        exec(SOURCE, namespace)
        return namespace[name](**arguments)

    return dispatch


WAYS = [way for name, way in list(globals().items()) if name.startswith("by_")]


@pytest.fixture
def alone(write, monkeypatch, tmp_path):
    """Gives the agent's dispatcher from a module that holds no other way to the same tool."""

    def load(way):
        source = inspect.getsource(way).replace("pay_out", f"pay_{way.__name__}")
        head = f"import functools, sys, pydantic\nSOURCE = {SOURCE!r}\n{inspect.getsource(ran)}\n"
        write(f"{way.__name__}.py", head.replace("pay_out", f"pay_{way.__name__}") + source)
        monkeypatch.syspath_prepend(tmp_path)
        return getattr(importlib.import_module(way.__name__), way.__name__)

    return load


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS, ids=lambda way: way.__name__)
def test_a_tool_is_found_served_and_forked(way, alone, journal, server, calls):
    name, make = f"pay_{way.__name__}", alone(way)
    arguments = {"order": "A-17", "cents": 1200}
    script(server, (name, arguments), (name, arguments | {"cents": 5}))
    agent = runback.agent(lambda: loop(server, make()))

    assert agent() == "paid ('A-17', 1200) | paid ('A-17', 5)"
    first, second = tool_steps(journal)
    assert (first.name, first.input, first.output) == (name, arguments, "paid ('A-17', 1200)")
    assert first.facts["function"] == second.facts["function"]
    assert not {"inferred", "guessed", "rerun"} & {*first.facts, *second.facts}

    assert journal.replay("last", agent=agent).verdict == "match"
    fork = journal.fork("last", agent=agent, at=name, result="declined")
    assert journal.show(fork.id).outcome["value"] == "declined | paid ('A-17', 5)"
    assert calls == [("A-17", 1200), ("A-17", 5)]


class Speed(enum.Enum):
    FAST = "fast"


@pytest.mark.slow
def test_converted_values_and_calls_without_arguments_are_found(journal, server, calls):
    def ship_parcel(day, speed, count):
        return ran(day.day, speed.name, count)

    def list_parcels():
        return ran()

    def dispatch(name, given):
        if name == "list_parcels":
            return list_parcels()
        day, speed = dt.date.fromisoformat(given["day"]), Speed(given["speed"])
        return ship_parcel(day, speed, int(given["count"]))

    asked = {"day": "2026-03-04", "speed": "fast", "count": "2"}
    script(server, ("ship_parcel", asked), ("list_parcels", {}))
    agent = runback.agent(lambda: loop(server, dispatch))
    agent()
    assert [step.input for step in tool_steps(journal)] == [asked, {}]
    assert journal.replay("last", agent=agent).verdict == "match"
    assert calls == [(4, "FAST", 2), ()]


def test_a_tool_that_the_program_gives_other_values_has_those_as_its_input(journal, server):
    def capped_refund(cents):
        return ran(cents)

    script(server, ("capped_refund", {"cents": 900}))
    runback.agent(lambda: loop(server, lambda _, given: capped_refund(min(given["cents"], 50))))()
    assert [step.input for step in tool_steps(journal)] == [{"cents": 50}]


def test_parallel_calls_in_threads_are_one_step_each(journal, server, calls):
    def weigh(item):
        return ran(item)

    def agent():
        with ThreadPoolExecutor(3) as pool:
            return loop(server, lambda name, given: weigh(**given), each=pool.map)

    script(server, [("weigh", {"item": item}) for item in "abca"])
    agent = runback.agent(agent)
    agent()
    assert sorted(step.input["item"] for step in tool_steps(journal)) == list("aabc")
    assert journal.replay("last", agent=agent).verdict == "match"
    assert len(calls) == 4


def test_async_tools_and_tools_sent_to_a_thread_are_found(journal, server, calls):
    async def fetch_price(item):
        await asyncio.sleep(0.001)
        return ran(item)

    def fetch_stock(item):
        return ran(item, "stock")

    async def dispatch(name, given):
        if name == "fetch_price":
            return await fetch_price(**given)
        return await asyncio.to_thread(fetch_stock, **given)

    @runback.agent
    async def agent():
        return await async_loop(server, dispatch)

    price, stock = ("fetch_price", {"item": "hat"}), ("fetch_stock", {"item": "hat"})
    script(server, [price, stock, ("fetch_price", {"item": "cap"})])
    asyncio.run(agent())
    assert sorted(s.name for s in tool_steps(journal)) == ["fetch_price"] * 2 + ["fetch_stock"]
    assert journal.replay("last", agent=agent).verdict == "match"
    assert len(calls) == 3


def test_a_tool_that_is_imported_after_the_answer_is_found(journal, server, write, monkeypatch):
    write("late_tool.py", "def run(parcel):\n    return f'sent {parcel}'\n")
    monkeypatch.syspath_prepend(os.getcwd())
    script(server, ("late_tool", {"parcel": 3}))
    runback.agent(lambda: loop(server, lambda n, a: importlib.import_module(n).run(**a)))()
    [step] = tool_steps(journal)
    assert (step.facts["function"], step.output) == ("late_tool:run", "sent 3")


def test_a_logger_and_a_check_with_the_tools_parameters_are_not_taken_for_it(
    journal, server, calls
):
    def write_audit(invoice, euros):
        ran("audit")

    def is_allowed(invoice, euros):
        return bool(ran("check"))

    def transfer_now(invoice, euros):
        return ran("transfer")

    def dispatch(name, given):
        write_audit(**given)
        if is_allowed(**given):
            return transfer_now(**given)

    script(server, ("settle_invoice", {"invoice": 1, "euros": 2}))
    agent = runback.agent(lambda: loop(server, dispatch))
    agent()
    [step] = tool_steps(journal)
    assert step.facts["function"].endswith("transfer_now")
    calls.clear()
    assert journal.replay("last", agent=agent).verdict == "match"
    assert calls == [("audit",), ("check",)]


@pytest.mark.slow
def test_a_wrong_guess_skips_no_code_and_its_step_says_what_the_model_was_told(
    journal, server, calls
):
    def find_booking(booking):
        ran("look-up")
        return {"nights": 3}

    def dispatch(name, given):
        found = find_booking(**given)
        return f"Cancelled {found['nights']} nights."

    script(server, ("cancel_stay", {"booking": 7}))
    agent = runback.agent(lambda: loop(server, dispatch))
    agent()
    run, [step] = journal.show("last"), tool_steps(journal)
    assert (step.name, step.output) == ("cancel_stay", "Cancelled 3 nights.")
    assert step.facts["inferred"]

    assert journal.replay(run.id, agent=agent).verdict == "match"
    assert len(calls) == 2
    fork = journal.fork(run.id, agent=agent, at="cancel_stay", result="Too late.")
    assert journal.show(fork.id).outcome["value"] == "Too late."
    assert journal.replay(fork.id, agent=agent).verdict == "match"


def test_a_label_in_a_table_under_the_tools_name_is_not_taken_for_the_tool(journal, server):
    labels = {"find_flights": lambda city: f"Looking for flights to {city}"}

    def dispatch(name, given):
        ran(labels[name](**given))
        return "none left"

    script(server, ("find_flights", {"city": "Oslo"}))
    agent = runback.agent(lambda: loop(server, dispatch))
    agent()
    assert [step.output for step in tool_steps(journal)] == ["none left"]
    fork = journal.fork("last", agent=agent, at="find_flights", result="two seats")
    assert journal.show(fork.id).outcome["value"] == "two seats"


def test_a_replay_is_no_match_if_the_agent_gives_a_tool_other_data(journal, server):
    basket, factor = {}, [1]

    def charge_basket():
        return f"charged {basket['cents']}"

    @runback.agent
    def agent():
        basket["cents"] = 100 * factor[0]
        return loop(server, lambda name, given: charge_basket())

    script(server, ("charge_basket", {}))
    agent()
    assert journal.replay("last", agent=agent).verdict == "match"
    factor[0] = 100
    assert journal.replay("last", agent=agent).first_mismatch.got == "charged 10000"


@pytest.mark.parametrize("step_name", ["charge_card", "bank_request"])
def test_a_call_that_is_a_step_already_stays_one_step(step_name, journal, server):
    @runback.effect(name=step_name)
    def decorated(cents):
        return ran(cents)

    def charge_card(cents):
        return decorated(cents)

    script(server, ("charge_card", {"cents": 3}))
    runback.agent(lambda: loop(server, lambda name, given: charge_card(**given)))()
    assert [step.name for step in tool_steps(journal)] == [step_name]


def test_each_try_of_a_tool_that_fails_is_a_step(journal, server, calls):
    def flaky_lookup(key):
        ran(key)
        if len(sys.calls_in_test) < 2:
            raise TimeoutError("slow")
        return "found"

    def dispatch(name, given):
        try:
            return flaky_lookup(**given)
        except TimeoutError:
            return flaky_lookup(**given)

    script(server, ("flaky_lookup", {"key": 1}))
    agent = runback.agent(lambda: loop(server, dispatch))
    agent()
    assert [step.status for step in tool_steps(journal)] == ["error", "ok"]
    assert journal.replay("last", agent=agent).verdict == "match"
    assert len(calls) == 2


@pytest.mark.slow
def test_a_tool_that_calls_a_model_runs_again_so_that_an_edit_to_it_is_drift(journal, server):
    def ask_expert(topic):
        import httpx

        request = {"model": sys.calls_in_test[0], "messages": [{"role": "assistant"}]}
        return httpx.post(f"{server.url}/chat/completions", json=request).status_code

    script(server, ("ask_expert", {"topic": "tax"}))
    agent = runback.agent(lambda: loop(server, lambda name, given: ask_expert(**given)))
    sys.calls_in_test.append("small")
    agent()
    assert journal.replay("last", agent=agent).verdict == "match"
    sys.calls_in_test[0] = "large"
    assert journal.replay("last", agent=agent).verdict == "drift"


def test_a_functions_fingerprint_is_the_same_while_it_is_intercepted():
    def refund():
        return 1

    code, fingerprint = refund.__code__, source_of(refund)
    interception.intercept(refund, code, print)
    try:
        assert source_of(refund) == fingerprint
    finally:
        interception.release(refund, code, print)
