import asyncio
import dataclasses
import inspect
import subprocess
import sys
import threading

import pytest

import runback
from runback.runtime.base.context import unrecorded


@runback.step(version="2")
def find(order_id: str, *, detailed: bool = False) -> dict:
    """Finds an order."""
    return {"id": order_id}


def test_outside_a_run_a_step_is_the_plain_function(journal):
    assert find("A") == {"id": "A"}
    assert (find.__name__, find.__doc__) == ("find", "Finds an order.")
    assert list(inspect.signature(find).parameters) == ["order_id", "detailed"]
    assert runback.current().key != runback.current().key
    assert journal.runs() == []


def test_a_run_has_its_steps_options_outcome_and_conditions(journal):
    @runback.agent(tags={"team": "support"})
    def support(ticket):
        print("looking")
        now = runback.current()
        return find(ticket), now.id, now.identity

    support.with_options(id="ticket-1", tags={"tier": "gold"}, identity="bot")("A")
    run = journal.show("tick")
    assert (run.status, run.tags) == ("ok", {"team": "support", "tier": "gold"})
    assert run.input == {"ticket": "A"}
    assert run.outcome == {"value": ({"id": "A"}, "ticket-1", "bot"), "stdout": "looking\n"}
    (step,) = run.steps
    assert (step.number, step.kind, step.name, step.version) == (1, "tool", "find", "2")
    assert (step.status, step.origin, step.effect) == ("ok", "live", False)
    assert (step.input, step.output) == ({"order_id": "A", "detailed": False}, {"id": "A"})
    assert step.input_hash.startswith("blake3:")
    assert run.conditions["packages"]["pytest"] == pytest.__version__
    assert journal.runs(tags={"tier": "gold"}, status="ok") == [run]
    assert journal.runs(tags={"tier": "tin"}) == journal.runs(status="failed") == []
    with pytest.raises(dataclasses.FrozenInstanceError):
        step.status = "error"


def test_an_effects_intent_is_on_disk_before_it_starts_and_an_answer_before_it_is_handed(journal):
    @unrecorded()
    def on_disk():
        code = "import runback; print([s.status for s in runback.Journal().show('last').steps])"
        return subprocess.check_output([sys.executable, "-c", code], text=True).strip()

    seen = []
    pay = runback.effect(name="pay")(lambda: seen.append(on_disk()))

    @runback.agent
    def agent():
        pay()
        seen.append(on_disk())

    agent()
    assert seen == ["['unknown']", "['ok']"]


def test_the_agent_gets_the_very_object_or_exception(journal):
    value, error = [threading.Lock()], StopIteration("spent")

    @runback.step
    def give(fail):
        if fail:
            raise error
        return value

    @runback.agent
    def agent():
        assert give(False) is value
        give(True)

    with pytest.raises(StopIteration) as caught:
        agent()
    assert caught.value is error
    run = journal.show("last")
    assert (run.status, [step.status for step in run.steps]) == ("failed", ["ok", "error"])


def test_a_retry_is_marked_and_keeps_its_key(journal):
    keys = []

    @runback.effect
    def pay(cents):
        keys.append(runback.current().key)
        if len(keys) == 1:
            raise TimeoutError

    @runback.agent
    def agent():
        with pytest.raises(TimeoutError):
            pay(5)
        pay(5)
        pay(5)

    agent()
    assert [step.retry_of for step in journal.show("last").steps] == [None, 1, None]
    assert keys[0] == keys[1] != keys[2]


def test_methods_are_steps_and_agents(journal):
    class Shop:
        lock = threading.Lock()

        @runback.step
        def price(self, item):
            return len(item)

        @runback.step
        @staticmethod
        def tax(cents):
            return cents * 2

        @runback.agent
        async def quote(self, item):
            return self.tax(self.price(item))

    assert inspect.iscoroutinefunction(Shop().quote)
    assert asyncio.run(Shop().quote.with_options(id="q")("pen")) == 6
    assert [step.input for step in journal.show("q").steps] == [{"item": "pen"}, {"cents": 3}]
    assert journal.replay("q", agent=Shop().quote).verdict == "match"
    with pytest.raises(runback.Error, match="is a method"):
        journal.replay("q")


def test_simultaneous_runs_keep_their_own_steps(journal):
    @runback.agent
    async def agent(name):
        for turn in range(5):
            await asyncio.to_thread(find, f"{name}{turn}")

    async def both():
        await asyncio.gather(*(agent.with_options(id=name)(name) for name in "ab"))

    asyncio.run(both())
    for name in "ab":
        inputs = [step.input["order_id"] for step in journal.show(name).steps]
        assert inputs == [f"{name}{turn}" for turn in range(5)]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: runback.step(kind="tol"), "not a kind"),
        (lambda: runback.step("search"), "by keyword"),
        (lambda: runback.effect(simulate=3), "must be a function"),
        (lambda: runback.step(version=2), "line of text"),
        (lambda: runback.agent(print).with_options(id="last"), "cannot be a run's id"),
        (lambda: runback.agent(tags={"a": None}), "tag 'a'"),
    ],
)
def test_options_are_checked_early(mistake, message):
    with pytest.raises(runback.Error, match=message):
        mistake()


def test_a_second_call_under_one_id_does_not_run():
    calls = []
    agent = runback.agent(lambda: calls.append(1)).with_options(id="once")
    agent()
    agent()
    assert calls == [1]


def test_importing_runback_loads_no_cli_web_or_framework_code():
    heavy = "click", "rich", "httpx", "httpx2", "asyncio", "pydantic", "runback.cli", "pickle"
    code = f"import runback, sys; print([m for m in {heavy} if m in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_runbacks_own_work_does_not_take_a_thread_out_from_under_a_policy(write):
    write("runback.toml", "[tools.pay]\napproval = true\n")
    pay, may_go, outcomes = runback.effect(name="pay")(lambda: "paid"), threading.Event(), []

    def work():
        with unrecorded():
            pass
        may_go.wait(60)
        try:
            outcomes.append(pay())
        except runback.Denied:
            outcomes.append("denied")

    older = threading.Thread(target=work)
    older.start()
    runback.agent(lambda: [may_go.set(), older.join()])()
    assert outcomes == ["denied"]
