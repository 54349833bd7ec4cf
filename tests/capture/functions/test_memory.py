"""A cart that one tool fills and a later tool pays for is whole after a resume and in a fork."""

import asyncio
import importlib
import json
import socket
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import runback
from runback.core.codec import decode, encode
from runback.runtime.extensions.memory import changes
from runback.runtime.extensions.memory.snapshot import MemorySnapshot
from tests.support.tool_loop import async_loop, fail_once_at, loop, script, tool_steps

STORED = {
    "global list": """
        cart = []
        def add(item): cart.append(item)
        def contents(): return cart
    """,
    "rebound global": """
        cart = ()
        def add(item):
            global cart
            cart += (item,)
        def contents(): return list(cart)
    """,
    "closure": """
        def make():
            text = ""
            def add(item):
                nonlocal text
                text += f" {item}"
            return add, lambda: text.split()
        add, contents = make()
    """,
    "object with plain classes": """
        class Line:
            def __init__(self, item): self.item = item
        class Cart:
            def __init__(self): self.lines = {}
            def add(self, item): self.lines[len(self.lines)] = Line(item)
        cart = Cart()
        def add(item): cart.add(item)
        def contents(): return [line.item for line in cart.lines.values()]
    """,
    "class attribute": """
        class Cart:
            items = []
        def add(item): Cart().items.append(item)
        def contents(): return Cart.items
    """,
    "pydantic model": """
        import pydantic
        class Cart(pydantic.BaseModel):
            items: list[str] = []
        cart = Cart()
        def add(item): cart.items = [*cart.items, item]
        def contents(): return cart.model_dump(exclude_unset=True)["items"]
    """,
    "library object": """
        import queue
        cart = queue.Queue()
        def add(item): cart.put(item)
        def contents(): return list(cart.queue)
    """,
    "counter": """
        import itertools
        ids, cart = itertools.count(1), {}
        def add(item): cart[next(ids)] = item
        def contents(): return list(cart.values())[: next(ids) - 1]
    """,
    "mutable default": """
        def store(items=[]): return items
        def add(item): store().append(item)
        def contents(): return store()
    """,
    "one object in two places": """
        by_name, lines = {}, []
        def add(item):
            by_name[item] = line = {"item": None}
            lines.append(line)
        def contents():
            for item, line in by_name.items():
                line["item"] = item
            return [line["item"] for line in lines]
    """,
}
RUN_AGAIN = {
    "buffer": """
        import io
        cart = io.StringIO()
        def add(item): print(item, file=cart)
        def contents(): return cart.getvalue().split()
    """,
    "database in memory": """
        import sqlite3
        db = sqlite3.connect(":memory:")
        db.execute("CREATE TABLE cart (item)")
        def add(item): db.execute("INSERT INTO cart VALUES (?)", [item])
        def contents(): return [item for item, in db.execute("SELECT * FROM cart")]
    """,
    "generator": """
        cart = []
        def collect():
            while True: cart.append((yield))
        collector = collect()
        next(collector)
        def add(item): collector.send(item)
        def contents(): return cart
    """,
    "cached singleton": """
        import functools
        @functools.cache
        def cart(): return []
        def add(item): cart().append(item)
        def contents(): return cart()
    """,
    "functions": """
        cart = []
        def add(item): cart.append(lambda: item)
        def contents(): return [get() for get in cart]
    """,
    "large data": """
        shop = {"catalogue": ["x" * 1000] * 200, "cart": []}
        def add(item): shop["cart"].append(item)
        def contents(): return shop["cart"]
    """,
}
TOOLS = """
import sys

def put_in_cart(item):
    sys.calls_in_test.append(item)
    add(item)
    return "added"

def pay_for_cart():
    return f"paid for {contents()}"
"""
ADD_HAT, ADD_CAP = ("put_in_cart", {"item": "hat"}), ("put_in_cart", {"item": "cap"})
PAY = "pay_for_cart", {}
WHOLE = "added | added | paid for ['hat', 'cap']"


@pytest.fixture
def calls(monkeypatch):
    monkeypatch.setattr(sys, "calls_in_test", [], raising=False)
    return sys.calls_in_test


@pytest.fixture
def shop(write, monkeypatch, tmp_path, calls, request):
    """Gives a function that loads the shop afresh, as a new process would."""
    name = f"shop_{abs(hash(request.node.name))}"

    def prepare(source, tools=TOOLS):
        write(f"{name}.py", textwrap.dedent(source) + textwrap.dedent(tools))
        monkeypatch.syspath_prepend(tmp_path)

        def load():
            if earlier := sys.modules.pop(name, None):
                vars(earlier).clear()
            module = importlib.import_module(name)
            return lambda tool, arguments: getattr(module, tool)(**arguments)

        return load

    yield prepare
    if module := sys.modules.pop(name, None):
        vars(module).clear()


def value_of(journal, run):
    return journal.show(run).outcome["value"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*STORED, *RUN_AGAIN])
def test_the_cart_is_whole_after_a_resume_and_in_a_fork(kind, shop, journal, server, calls):
    load = shop({**STORED, **RUN_AGAIN}[kind])
    agent = runback.agent(lambda: loop(server, load()))
    script(server, ADD_HAT, ADD_CAP, PAY)
    fail_once_at(server, 2)
    with pytest.raises(httpx.HTTPStatusError):
        agent()
    run = journal.resume("last", agent=agent)
    assert run.outcome["value"] == WHOLE
    assert calls == ["hat", "cap"] * (1 if kind in STORED else 2)
    assert journal.replay(run.id, agent=agent).verdict == "match"

    fork = journal.fork(run.id, agent=agent, at=2, result="done", refresh=["pay_for_cart"])
    assert value_of(journal, fork.id) == WHOLE.replace("added", "done", 1)
    assert journal.replay(fork.id, agent=agent).verdict == "match"


def test_a_cart_that_is_imported_inside_the_tools_is_whole_after_a_resume(
    shop, journal, server, write
):
    write("late_cart.py", "cart = []")
    source = """
        def add(item):
            from late_cart import cart
            cart.append(item)
        def contents():
            import late_cart
            return late_cart.cart
    """
    load = shop(source)

    @runback.agent
    def agent():
        try:
            return loop(server, load())
        finally:
            sys.modules.pop("late_cart", None)

    script(server, ADD_HAT, ADD_CAP, PAY)
    fail_once_at(server, 2)
    with pytest.raises(httpx.HTTPStatusError):
        agent()
    assert journal.resume("last", agent=agent).outcome["value"] == WHOLE


def test_a_fork_with_another_cart_is_not_served_the_recorded_payment(shop, journal, server):
    load = shop(STORED["global list"])
    agent = runback.agent(lambda: loop(server, load()))
    script(server, ADD_HAT, ADD_CAP, PAY)
    agent()
    other = {"tool_calls": [{"name": "put_in_cart", "arguments": {"item": "boot"}}]}
    fork = journal.fork("last", agent=agent, at=3, result=other)
    assert value_of(journal, fork.id) == "added | added | paid for ['hat', 'boot']"


@pytest.mark.parametrize("in_threads", [False, True])
def test_parallel_tools_that_fill_one_cart_add_each_item_once(in_threads, shop, journal, server):
    tools = """
        import asyncio, time
        cart = []
        async def put_later(item):
            cart.append(item)
            await asyncio.sleep(0.02 if item == "hat" else 0)
        def put_slowly(item):
            cart.append(item)
            time.sleep(0.02)
        async def count_later(): return sorted(cart)
        def count_slowly(): return sorted(cart)
    """
    load, manner = shop("", tools), "slowly" if in_threads else "later"

    @runback.agent
    def agent():
        if not in_threads:
            return asyncio.run(async_loop(server, load()))
        with ThreadPoolExecutor(2) as pool:
            return loop(server, load(), each=pool.map)

    puts = [(f"put_{manner}", {"item": item}) for item in ("hat", "cap")]
    script(server, puts, (f"count_{manner}", {}))
    fail_once_at(server, 1)
    with pytest.raises(httpx.HTTPStatusError):
        agent()
    assert journal.resume("last", agent=agent).outcome["value"] == 'null | null | ["cap", "hat"]'


def test_a_result_that_cannot_be_stored_is_made_again_from_its_recorded_requests(journal, server):
    class Page:
        def __init__(self, text):
            self.text = text

    def fetch_page(path):
        import uuid

        return Page(f"{httpx.get(server.url + path).json()} {uuid.uuid4()}")

    script(server, ("fetch_page", {"path": "/news"}))
    model = server.answer
    server.answer = lambda request: model(request) if request.body else {"news": "none"}
    agent = runback.agent(lambda: loop(server, lambda name, given: fetch_page(**given).text))
    agent()
    asked = len(server.received)
    replay = journal.replay("last", agent=agent)
    assert (replay.verdict, replay.matched, len(server.received)) == ("match", 4, asked)


def test_a_file_that_a_tool_writes_for_the_agents_own_code_is_there_in_a_replay(journal, server):
    def write_report(title):
        with open("report.json", "w") as file:
            json.dump({"title": title}, file)
        return "written"

    @runback.agent
    def agent():
        import os

        loop(server, lambda name, given: write_report(**given))
        with open("report.json") as file:
            os.remove("report.json")
            return json.load(file)

    script(server, ("write_report", {"title": "May"}))
    assert agent() == {"title": "May"}
    assert journal.replay("last", agent=agent).verdict == "match"


def test_where_memory_cannot_be_restored_the_step_has_a_gap_and_a_resume_stops(
    shop, journal, server, calls
):
    with socket.create_server(("127.0.0.1", 0)) as warehouse:
        source = RUN_AGAIN["buffer"].replace(
            "def add(item): ",
            f"def add(item): __import__('socket').create_connection({warehouse.getsockname()})"
            ".close(); ",
        )
        load = shop(source)
        agent = runback.agent(lambda: loop(server, load()))
        script(server, ADD_HAT, PAY)
        fail_once_at(server, 1)
        with pytest.raises(httpx.HTTPStatusError):
            agent()
        assert any(gap.step == 2 and "cart" in gap.reason for gap in journal.show("last").gaps)
        with pytest.raises(runback.Error):
            journal.resume("last", agent=agent)
        assert [step.name for step in tool_steps(journal)] == ["put_in_cart"]
        warehouse.settimeout(0)
        warehouse.accept()[0].close()
        with pytest.raises(BlockingIOError):
            warehouse.accept()


def test_a_resume_stops_if_a_tool_that_runs_again_for_its_memory_gives_another_result(
    shop, journal, server, calls
):
    load = shop(RUN_AGAIN["buffer"], TOOLS.replace('"added"', "len(sys.calls_in_test)"))
    agent = runback.agent(lambda: loop(server, load()))
    script(server, ADD_HAT, PAY)
    fail_once_at(server, 1)
    with pytest.raises(httpx.HTTPStatusError):
        agent()
    with pytest.raises(runback.Error, match="memory may be wrong"):
        journal.resume("last", agent=agent)
    assert [step.name for step in tool_steps(journal)] == ["put_in_cart"]


def test_a_resume_stops_if_a_call_that_fills_the_cart_was_settled_as_done(
    shop, journal, server, calls
):
    interrupted = TOOLS.replace(
        "    add(item)", "    if item == 'cap': raise KeyboardInterrupt\n    add(item)"
    )
    load = shop(STORED["global list"], interrupted)
    agent = runback.agent(lambda: loop(server, load()))
    script(server, ADD_HAT, ADD_CAP, PAY)
    with pytest.raises(KeyboardInterrupt):
        agent()
    journal.settle("last", 4, "added")
    with pytest.raises(runback.Error, match="memory may be wrong"):
        journal.resume("last", agent=agent)
    assert journal.resume("last", agent=agent, yes=True).status == "ok"


SCALARS = st.none() | st.integers(0, 3) | st.sampled_from(["a", "b"])
DATA = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("xyz"), inner),
    max_leaves=8,
)
EDITS = st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9), st.integers(0, 3), DATA))


def containers(root):
    found = [root]
    for each in found:
        for member in each.values() if isinstance(each, dict) else each:
            if isinstance(member, dict | list) and not any(member is old for old in found):
                found.append(member)
    return found


def shape(root):
    """The data with each container numbered, so that sharing and cycles count."""
    found = containers(root)
    numbers = {id(each): f"#{number}" for number, each in enumerate(found)}
    return [
        [(key, numbers.get(id(member), member)) for key, member in members]
        for members in (e.items() if isinstance(e, dict) else enumerate(e) for e in found)
    ]


@pytest.mark.slow
@given(st.lists(DATA, max_size=4), EDITS)
def test_stored_changes_give_the_same_data_with_the_same_sharing(start, edits):
    def tool(root):
        for target, other, action, new in decode(encode(edits).data):
            found = containers(root)
            target = found[target % len(found)]
            member = found[other % len(found)] if action == 0 else new
            if action == 1 and target:
                del target[next(iter(target)) if isinstance(target, dict) else 0]
            elif isinstance(target, dict):
                target["xyzw"[other % 4]] = member
            else:
                target.insert(other % (len(target) + 1), member)

    recorded, replayed = decode(encode(start).data), decode(encode(start).data)
    before = MemorySnapshot(containers, {}, {"root": recorded})
    tool(recorded)
    found = changes.MemoryChanges(before, None)
    assert found.unrepeatable is None
    stored = decode(encode(found.entries).data)
    changes.apply(stored, MemorySnapshot(containers, {}, {"root": replayed}), None)
    assert shape(replayed) == shape(recorded)
