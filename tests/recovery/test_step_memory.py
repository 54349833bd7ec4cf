"""A resume leaves the agent's memory as an uninterrupted run would, or stops before any effect."""

import asyncio
import itertools
import threading
from pathlib import Path

import httpx
import pytest

import runback
from tests.support.scripted import model_that
from tests.support.world import World

SHOP = """
import runback

account = "default"

class Desk:
    def __init__(self):
        self.cart = []

    @runback.effect
    def add(self, item):
        self.cart.append(item)

def log_in(name):
    global account
    account = name

def counter():
    count = 0
    @runback.step
    def bump():
        nonlocal count
        count += 1
        yield count
    return bump, lambda: count

@runback.effect
def refund():
    open("paid", "a").write(f"{account} {desk.cart} {count()}")

desk = Desk()
bump, count = counter()
log_in("alice")
desk.add("hat")
desk.add("bag")
list(bump())
refund()
"""


@pytest.mark.slow
def test_globals_objects_and_closures_are_whole_after_a_resume(cli, write, journal):
    write("shop.py", SHOP)
    rules = '[tools.log_in]\nfunction = "shop:log_in"\n[tools.refund]\napproval = "true"'
    write("runback.toml", rules)
    cli("record", "python", "shop.py", code=75)
    journal.approve("last", "refund", by="ops")
    assert journal.resume("last").status == "ok"
    assert Path("paid").read_text() == "alice ['hat', 'bag'] 1"


@pytest.mark.slow
def test_a_change_that_cannot_be_stored_stops_a_resume_until_it_is_accepted(cli, write, journal):
    program = SHOP.replace("self.cart.append(item)", "next(numbers)")
    write("shop.py", f"numbers = iter(range(9))\n{program}")
    write("runback.toml", '[tools.refund]\napproval = "true"')
    cli("record", "python", "shop.py", code=75)
    journal.approve("last", "refund", by="ops")
    assert "__main__:numbers, which cannot be stored" in cli("resume", "last", code=3).stderr
    assert not Path("paid").exists()
    cli("resume", "last", "--yes")
    assert Path("paid").exists()


class Payee:
    def __init__(self, name):
        self.name, self.payments = name, 0
        self.lock, self._cache = threading.Lock(), {"rate": next(RATES)}

    @runback.effect
    def pay(self, cents):
        with self.lock, open("paid", "a") as ledger:
            self.payments += 1
            ledger.write(f"{self.name} ")
            return cents + 0 * self._cache["rate"]


RATES = itertools.count()


def paying(payees):
    pause = World(cut="pause").read("pause")

    @runback.agent
    def agent():
        first, second = payees()
        first.pay(5)
        pause()
        second.pay(5)
        return first.payments, second.payments

    return agent


def test_a_result_is_not_served_for_another_object(journal, cut_short):
    names = ["alice", "bob"]
    cut_short(paying(lambda: [Payee(name) for name in names]))
    names.reverse()
    with pytest.raises(runback.Error, match=r"self\.name"):
        journal.resume("run")
    assert Path("paid").read_text() == "alice "
    names.reverse()
    assert journal.resume("run").outcome["value"] == (1, 1)
    assert Path("paid").read_text() == "alice bob "
    assert journal.replay("run").verdict == "match"


def test_an_object_that_outlives_the_run_neither_drifts_nor_changes_twice(journal, cut_short):
    payees = [Payee("alice"), Payee("bob")]
    cut_short(paying(lambda: payees))
    assert journal.resume("run").status == "ok"
    assert journal.replay("run").verdict == "match"
    assert [payee.payments for payee in payees] == [1, 1]


def test_parallel_steps_fill_one_list_once(journal):
    @runback.agent
    async def agent():
        cart = []

        @runback.effect
        async def add(item, seconds):
            cart.append(item)
            await asyncio.sleep(seconds)

        await asyncio.gather(add("hat", 0.02), add("bag", 0))
        return cart

    assert asyncio.run(agent()) == ["hat", "bag"]
    assert journal.replay("last").verdict == "match"


def test_an_undo_takes_back_its_effects_change_in_a_replay_too(journal):
    @runback.agent
    def agent():
        cart = []
        add = runback.effect(name="add", undo=lambda call: cart.remove(call.args[0]))(
            lambda item: cart.append(item)
        )
        add("hat")
        try:
            with runback.attempt():
                add("bag")
                raise ValueError
        except ValueError:
            return cart

    assert agent() == ["hat"]
    assert journal.replay("last").verdict == "match"


class Account:
    def __init__(self):
        self.name = "default"


def with_openai_agents(url, refund):
    from agents import Agent, OpenAIChatCompletionsModel, RunContextWrapper, Runner, function_tool
    from openai import AsyncOpenAI

    @function_tool
    def choose(ctx: RunContextWrapper) -> str:
        ctx.context.name = "alice"
        ctx.usage.requests += 100
        return "chosen"

    @function_tool
    async def pay_out(ctx: RunContextWrapper) -> str:
        return refund(ctx.context.name, ctx.usage.requests > 100)

    model = OpenAIChatCompletionsModel("m", AsyncOpenAI(base_url=url, api_key="made-up"))
    agent = Agent("desk", model=model, tools=[choose, pay_out])
    asyncio.run(Runner.run(agent, "go", context=Account()))


def with_pydantic_ai(url, refund):
    from pydantic_ai import Agent, RunContext
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    def choose(ctx: RunContext) -> str:
        ctx.deps["name"] = "alice"
        ctx.usage.input_tokens += 10_000
        return "chosen"

    def pay_out(ctx: RunContext) -> str:
        return refund(ctx.deps["name"], ctx.usage.input_tokens > 9_999)

    model = OpenAIChatModel("m", provider=OpenAIProvider(base_url=url, api_key="made-up"))
    asyncio.run(Agent(model, tools=[choose, pay_out]).run("go", deps={"name": "default"}))


def with_langchain(url, refund):
    from langchain_core.runnables import RunnableConfig
    from langchain_core.tools import tool

    @tool
    def choose(config: RunnableConfig) -> str:
        """Chooses the account."""
        config["configurable"]["account"].name = "alice"
        return "chosen"

    @tool
    def pay_out(config: RunnableConfig) -> str:
        """Pays."""
        return refund(config["configurable"]["account"].name, True)

    config = {"configurable": {"account": Account()}}
    choose.invoke({}, config)
    pay_out.invoke({}, config)


def choose_then_pay(prompt):
    told = sum(message.role == "tool" for message in prompt.messages)
    if told == 2:
        return "Done."
    return {"tool_calls": [{"name": ("choose", "pay_out")[told], "arguments": {}}]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("package", "run"),
    [
        ("agents", with_openai_agents),
        ("pydantic_ai", with_pydantic_ai),
        ("langchain_core", with_langchain),
    ],
)
def test_a_frameworks_context_is_whole_after_an_approval(package, run, journal, server, write):
    pytest.importorskip(package)
    server.answer, paid = model_that(choose_then_pay), []
    write("runback.toml", '[tools.pay_out]\napproval = "true"')
    refund = lambda *details: paid.append(details) or "paid"  # noqa: E731
    agent = runback.agent(lambda: run(f"{server.url}/v1", refund)).with_options(id="run")
    with pytest.raises(runback.Waiting):
        agent()
    journal.approve("run", "pay_out", by="ops")
    agent()
    assert paid == [("alice", True)]
    assert journal.replay("run").verdict == "match"


OLD_AGENT = """
import runback
import agents.tool

open("ran", "a").write("x")
runback.effect(name="later")(lambda: None)()
"""


@pytest.mark.parametrize(("rule", "runs"), [('approval = "true"', ""), ("effect = true", "x")])
def test_without_its_adapter_no_gated_tool_runs_and_no_run_resumes(rule, runs, cli, write):
    """The package stands in for a version of the SDK that has none of the hooked names."""
    write("agents/__init__.py", "")
    write("agents/tool.py", "class FunctionTool: pass")
    write("agent.py", f"{OLD_AGENT}\nraise SystemExit(1)")
    write("runback.toml", f"[tools.refund]\n{rule}")
    write("ran", "")
    assert "cannot be recorded" in cli("record", "python", "agent.py", code=1 if runs else 2).stderr
    if runs:
        assert "could repeat calls" in cli("resume", "last", code=2).stderr
    assert Path("ran").read_text() == runs


class Wallet:
    def __init__(self, owner):
        self.owner = owner

    def send_money(self):
        Path("paid").write_text(self.owner)
        return "sent"


def test_a_found_tools_result_is_not_served_for_another_object(journal, server, cut_short):
    call = {"tool_calls": [{"name": "send_money", "arguments": {}}]}
    server.answer = model_that(lambda _: call)
    owners, pause = ["alice"], World(cut="pause").read("pause")

    @runback.agent
    def agent():
        wallet = Wallet(owners[0])
        tools = [{"type": "function", "function": {"name": "send_money", "parameters": {}}}]
        asked = {"model": "m", "messages": [{"role": "user", "content": "go"}], "tools": tools}
        httpx.post(f"{server.url}/v1/chat/completions", json=asked)
        return wallet.send_money(), pause()

    cut_short(agent)
    owners[0] = "bob"
    with pytest.raises(runback.Error, match=r"self\.owner"):
        journal.resume("run")
    owners[0] = "alice"
    assert journal.resume("run").status == "ok"


PAYROLL = """
import os, tempfile, httpx, runback

class Plain:
    def __init__(self, account): self.account, self.status = account, "new"

class Bot:
    def __init__(self, names):
        self.dir, self.worker = tempfile.mkdtemp(), f"pid-{os.getpid()}"
        self.todo, self.key = [names["todo"], "last"], names["key"]
        self.http = httpx.Client(base_url=f"http://{names['url']}.invalid", verify=False)

    @runback.effect
    def pay_next(self):
        assert self.dir and self.worker and self.key and self.http
        self.todo.pop(0)
        os.rmdir(self.dir)

def payer(account):
    @runback.effect
    def pay(payee):
        assert account and payee.account
        payee.status = "paid"
    return pay

names = dict.fromkeys(["todo", "key", "url", "closure", "argument"], "ann")
names[os.environ.get("OTHER")] = "bob"
Bot(names).pay_next()
payee = Plain(names["argument"])
payer(names["closure"])(payee)
payer(names["closure"])(payee)
runback.effect(name="refund")(lambda: open("paid", "a").write("x"))()
"""
GATE = '[tools.refund]\napproval = "true"\n'


@pytest.mark.slow
def test_a_temporary_folder_and_a_process_id_are_not_identity(cli, write):
    write("payroll.py", PAYROLL.partition("payee = ")[0])
    cli("record", "python", "payroll.py")
    cli("replay", "last")


@pytest.mark.slow
def test_a_resume_in_another_process_stops_for_another_recipient(cli, write, journal, monkeypatch):
    write("payroll.py", PAYROLL)
    write("runback.toml", GATE)
    cli("record", "python", "payroll.py", code=75)
    journal.approve("last", "refund", by="ops")
    for other, field in [
        ("key", "pay_next: self.key"),
        ("url", "pay_next: self.http.base_url"),
        ("closure", "pay: account"),
        ("argument", "pay: payee.account"),
        ("todo", "pay_next: self.todo"),
    ]:
        monkeypatch.setenv("OTHER", other)
        line = f'[volatile."{field}"]'
        assert line in cli("resume", "last", code=1).stderr
        assert not Path("paid").exists()
    write("runback.toml", GATE + line)
    cli("resume", "last")
    assert Path("paid").read_text() == "x"


@pytest.mark.parametrize("cell", [1, "text", ["list"]])
def test_an_edit_to_a_frame_is_noticed_and_a_read_is_not(cell, journal):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"cents": [100], "other": [cell]})

    @runback.step
    def discount(is_due):
        if is_due:
            frame["cents"] = frame["cents"] // 2
        return int(frame["cents"].sum())

    runback.agent(lambda: (discount(False), discount(True))).with_options(id="run")()
    steps = journal.show("run").steps
    assert ["unstored_memory" in step.facts for step in steps] == [False, True]
