import asyncio
import json
import uuid
from pathlib import Path

import httpx
import pytest

import runback
from tests.support.world import World


def fates(report):
    return [(effect.name, effect.status) for effect in report.effects]


def record(*steps):
    runback.agent(lambda: [step() for step in steps]).with_options(id="run")()


def test_effects_are_undone_latest_first_and_stay_in_the_history(journal):
    world = World()
    inner = runback.agent(name="inner")(lambda: world.undoable("b")())
    record(world.undoable("a"), inner, world.read("look"), world.undoable("c"))
    plan = journal.rollback("run", to=1, dry_run=True)
    assert (plan.status, len(world.log), journal.show("run").status) == ("planned", 4, "ok")
    report = journal.rollback("run", to=1)
    assert (report.status, world.log[4:]) == ("done", ["undo c", "undo b", "undo a"])
    run = journal.show("run")
    assert run.status == "rolled_back"
    assert [(s.status, s.undone_by) for s in run.steps if s.name == "a"] == [
        ("ok", 8),
        ("ok", None),
    ]
    assert journal.rollback("run").effects == ()
    assert (len(world.log), journal.replay("run").verdict) == (7, "match")


def test_resuming_goes_live_from_there_with_fresh_keys_and_fresh_ids(journal):
    world, route = World(), ["b"]

    @runback.agent
    def agent():
        first = world.undoable("a")(str(uuid.uuid4()))
        return first, world.undoable(route[0])(str(uuid.uuid4())), runback.current().key

    then = agent.with_options(id="run")()
    journal.rollback("run", to="b")
    now = journal.resume("run").outcome["value"]
    assert [one == other for one, other in zip(then, now, strict=True)] == [True, False, False]
    assert len(set(world.keys)) == len(world.keys) == 4
    journal.rollback("run", to="b")
    route[0] = "c"
    run = journal.resume("run")
    assert [(s.name, s.epoch, s.is_lapsed) for s in run.steps if s.kind == "tool"] == [
        *(("a", 0, False), ("b", 0, True), ("b", 1, True), ("c", 2, False)),
    ]
    assert journal.replay(run).verdict == "match"
    assert journal.fork(run, at="c", result="z").outcome.after["value"]["value"][1] == "z"
    with pytest.raises(runback.Error, match="cannot be used, because it was rolled back"):
        journal.fork(run, at=2, result="z")


def test_going_back_into_a_sub_agent_opens_it_again(journal):
    world, values = World(), iter("xyz")
    draw = runback.step(name="draw")(lambda: next(values))
    record(runback.agent(name="inner")(lambda: [draw(), world.undoable("b")(draw())]))
    journal.rollback("run", to="draw#2")
    assert journal.resume("run").outcome["value"] == [["x", "z"]]
    assert journal.replay("run").verdict == "match"


@pytest.mark.parametrize(
    ("has_own", "checkpoint", "undone"), [(True, "ready", "cb"), (False, "before-c", "c")]
)
def test_it_goes_to_the_latest_viable_checkpoint(journal, has_own, checkpoint, undone):
    world = World()
    mark = (lambda: runback.checkpoint("ready")) if has_own else dict
    with pytest.raises(ZeroDivisionError):
        record(world.undoable("a"), mark, world.undoable("b"), world.undoable("c"), lambda: 1 / 0)
    report = journal.rollback("run")
    assert (report.checkpoint, fates(report)) == (checkpoint, [(n, "undone") for n in undone])
    assert (report.failure.kind, report.failure.reason) == (
        *("agent", "its own code raised ZeroDivisionError"),
    )


@pytest.mark.parametrize(
    ("error", "kind"),
    [(TimeoutError, "transient"), (KeyError, "tool"), (KeyboardInterrupt, "crash")],
)
def test_the_failure_is_classified(journal, error, kind):
    @runback.step
    def look():
        raise error

    with pytest.raises(error):
        record(look)
    assert journal.rollback("run", dry_run=True).failure.kind == kind


def test_a_plan_with_an_irreversible_effect_is_refused_unless_partial(journal):
    world = World()
    record(world.undoable("a"), world.effect("mail"), world.undoable("c"))
    link = journal.show("run")._recording.link
    assert journal.rollback("run", to=1).status == "refused"
    assert (len(world.log), journal.show("run")._recording.link) == (3, link)
    report = journal.rollback("run", to=1, partial=True)
    assert report.status == "incomplete"
    assert fates(report) == [("c", "undone"), ("mail", "irreversible"), ("a", "undone")]


def test_an_undo_is_retried_under_one_key_and_its_failure_hides_no_other(journal):
    world, keys, failures = World(), [], [4]

    def flaky(call):
        keys.append(runback.current().key)
        failures[0] -= 1
        if failures[0] >= 0:
            raise ConnectionError("down")

    record(world.undoable("a"), world.effect("b", undo=flaky))
    report = journal.rollback("run", to=1)
    assert (report.status, fates(report)) == ("incomplete", [("b", "failed"), ("a", "undone")])
    assert "ConnectionError" in report.effects[0].reason
    assert fates(journal.rollback("run")) == [("b", "undone")]
    assert (len(keys), len(set(keys)), world.log.count("undo a")) == (5, 1, 1)
    assert journal.resume("run").status == "ok"


@pytest.mark.parametrize(
    ("options", "fate"),
    [
        ({}, "unknown"),
        ({"undo": lambda call: call.error.args[0]}, "unknown"),
        ({"undo": lambda call: call.error.args[0], "idempotent": True}, "undone"),
        ({"undo": lambda call: call.result["id"], "idempotent": True}, "unknown"),
        ({"undo": lambda call: 1 / 0, "settle": lambda call: {"id": 1}}, "failed"),
        ({"undo": lambda call: call.result["id"], "settle": lambda call: {"id": 1}}, "undone"),
        ({"settle": lambda call: runback.NOT_DONE}, "undone"),
        ({"settle": lambda call: {"id": 1}}, "irreversible"),
    ],
)
def test_an_effect_that_raised_may_still_have_acted(journal, options, fate):
    @runback.effect(**options)
    def pay():
        raise TimeoutError("no answer")

    with pytest.raises(TimeoutError):
        record(pay)
    report = journal.rollback("run")
    assert (fates(report), report.status == "done") == ([("pay", fate)], fate == "undone")


@pytest.mark.parametrize("is_approved", [True, False])
def test_after_an_effect_could_not_be_undone_its_tool_waits_for_a_person(journal, is_approved):
    world, words = World(), iter(["Hello", "Hi", "Hey"])
    word = runback.step(name="word")(lambda: next(words))

    @runback.agent
    def agent():
        try:
            return world.effect("mail")(word()), world.effect("mail")("Bye")
        except runback.Denied as denial:
            return denial.message

    agent.with_options(id="run")()
    journal.rollback("run", to=1, partial=True)
    for _ in range(2):
        run = journal.resume("run")
        assert (run.status, run.steps[-1].status, len(world.log)) == ("waiting", "waiting", 2)
    if not is_approved:
        journal.reject("run", "mail", by="ops", reason="sent already")
        assert journal.resume("run").outcome["value"] == "ops rejected mail: sent already"
        assert (len(world.log), journal.replay("run").verdict) == (2, "match")
        return
    journal.approve("run", "mail", by="ops")
    with pytest.raises(runback.Error, match="already approved"):
        journal.approve("run", run.steps[-1].number, by="ops")
    assert (journal.resume("run").status, len(world.log)) == ("waiting", 3)
    journal.approve("run", "mail", by="ops")
    assert (journal.resume("run").outcome["value"], len(world.log)) == (("Hi", "Bye"), 4)
    journal.rollback("run", to="word", partial=True)
    assert (journal.resume("run").status, len(world.log)) == ("waiting", 4)


def test_an_undo_gets_the_arguments_as_they_were_passed_then(journal):
    seen = []

    class Shop:
        @runback.effect(undo=seen.append)
        def order(self, items, *, note):
            return {"id": 7}

    shop = Shop()

    @runback.agent
    def agent():
        items = ["pen"]
        shop.order(items, note="fast")
        items.clear()
        shop.order(items, note="")

    agent()
    journal.rollback("last", to=1)
    call = seen[1]
    assert (call.args, call.kwargs, call.result) == ((shop, ["pen"]), {"note": "fast"}, {"id": 7})
    assert call.key == journal.show("last", 1).facts["key"]


def test_an_async_undo_runs_while_the_agents_client_is_open(journal, server):
    @runback.agent
    async def agent():
        async with httpx.AsyncClient(base_url=server.url) as client:

            async def cancel(call):
                await client.post(f"/cancel/{call.args[0]}")

            @runback.effect(undo=cancel)
            async def book(name):
                await client.post(f"/book/{name}")

            await asyncio.gather(book("a"), book("b"))

    asyncio.run(agent())
    assert journal.rollback("last", to=0).status == "done"
    assert [request.path for request in server.received[2:]] == ["/cancel/b", "/cancel/a"]
    with pytest.raises(runback.Error, match="already being rolled back"):
        journal.rollback("last", to=2)


def test_a_finished_effects_undo_answers_for_what_is_inside_it(journal):
    world = World()
    whole = runback.effect(name="trip", undo=world.undo)(lambda: world.undoable("leg")() and "trip")
    part = runback.effect(name="part", undo=lambda call: Path("undone").touch())(lambda: None)
    bare = runback.effect(name="bare")(lambda: part())
    record(whole, bare)
    with pytest.raises(runback.Error, match="inside the effect trip"):
        journal.rollback("run", to="leg")
    report = journal.rollback("run", to=1, partial=True)
    assert fates(report) == [("part", "undone"), ("bare", "irreversible"), ("trip", "undone")]
    assert (world.log[1:], Path("undone").exists()) == (["undo trip"], True)


SCRIPT = """
    import runback

    def note(text):
        with open("log", "a") as log:
            print(text, file=log)

    @runback.effect(undo=lambda call: note(f"undo {call.args} {call.kwargs}"))
    def early(name, size):
        note(name)

    early(FIRST, size=1)

    @runback.effect(undo=lambda call: note("undo late"))
    def late():
        note("late")

    late()
"""


@pytest.mark.slow
def test_code_that_no_longer_gets_there_uses_the_definitions_seen_by_then(cli, write, tmp_path):
    write("a.py", SCRIPT.replace("FIRST", "'a'"))
    cli("record", "python", "a.py")
    write("a.py", SCRIPT.replace("FIRST", "'changed'"))
    assert (
        "cannot be found in the current code"
        in cli("rollback", "last", "--to", "1", "--yes", code=1).stdout
    )
    assert "--yes" in cli("rollback", "last", "--to", "1", "--partial", code=2).stderr
    report = cli("rollback", "last", "--to", "1", "--yes", "--partial", "--json", code=1).stdout
    assert [each["status"] for each in json.loads(report)["effects"]] == ["failed", "undone"]
    assert (tmp_path / "log").read_text().splitlines() == ["a", "late", "undo ('a',) {'size': 1}"]


def test_an_unmodified_agent_gets_its_undo_from_the_settings(cli, write, tmp_path):
    write("shop.py", "def refund(order): return order\nif __name__ == '__main__': refund('A')")
    write("fixes.py", "def take_back(call): open('log', 'w').write(call.result)")
    write("runback.toml", '[tools.refund]\nfunction = "shop:refund"')
    cli("record", "python", "shop.py")
    write("runback.toml", '[tools.refund]\nundo = "fixes:take_back"')
    assert "by take_back" in cli("rollback", "last", "--yes").stdout
    assert (tmp_path / "log").read_text() == "A"


@pytest.mark.parametrize("is_async", [False, True])
def test_an_agent_can_ask_to_be_rolled_back_when_it_fails(journal, is_async):
    world, failures = World(), [ValueError("no")]

    def plain():
        world.undoable("a")(), world.undoable("b")()
        if failures:
            raise failures.pop()

    async def awaited():
        plain()

    agent = runback.agent(rollback=True)(awaited if is_async else plain).with_options(id="run")
    call = (lambda: asyncio.run(agent())) if is_async else agent
    with pytest.raises(ValueError, match="rollback of run run is done"):
        call()
    assert (world.log, journal.show("run").status) == (
        ["a", "b", "undo b", "undo a"],
        "rolled_back",
    )
    call()
    assert (world.log[4:], journal.show("run").status) == (["a", "b"], "ok")


def test_rolling_a_fork_back_undoes_only_what_it_performed(journal):
    world = World()
    book = world.effect("book", undo=world.undo, simulate=str)
    runback.agent(lambda: (book(world.read("pick")()), book("z")))()
    for allow_effects, undone in ((False, []), (True, ["book", "undo b"])):
        fork = journal.fork("last", at="pick", result="b", allow_effects=allow_effects)
        assert (journal.rollback(fork.id, to=0).status, world.log[3:]) == ("done", undone)


def test_a_closure_is_never_taken_for_another_of_its_name(journal):
    log, first = [], ["a"]

    def charger(account):
        return runback.effect(name="charge", undo=lambda call: log.append(account))(lambda: None)

    ann, bob = charger("ann"), charger("bob")
    record(lambda: World().read("look")(first[0]), ann, bob)
    first[0] = "changed"
    assert (journal.rollback("run", to=0).status, log) == ("refused", [])


@pytest.mark.parametrize("is_nested", [False, True])
def test_an_undo_waits_for_its_effect_and_no_other_begins(is_nested):
    log = []

    @runback.effect(undo=lambda call: log.append(f"undo {call.result}"))
    async def book(name, seconds):
        await asyncio.sleep(seconds)
        log.append(name)
        return name

    async def branch():
        await book("hotel", 0.1)
        await book("car", 0)

    async def fail():
        raise ValueError

    @runback.agent(rollback=True)
    async def trip():
        await asyncio.gather(branch(), fail())

    async def outer():
        await trip()

    with pytest.raises(ValueError, match=None if is_nested else "is done"):
        asyncio.run(runback.agent(outer)() if is_nested else trip())
    assert log == ["hotel", "undo hotel"]


def test_an_async_undo_gets_the_agents_loop_even_if_the_last_effect_is_sync(journal):
    world, loops = World(), []

    @runback.agent
    async def agent():
        loop = asyncio.get_running_loop()

        async def cancel(call):
            loops.append(asyncio.get_running_loop() is loop)

        await runback.effect(name="book", undo=cancel)(asyncio.sleep)(0)
        world.undoable("note")()

    asyncio.run(agent())
    assert fates(journal.rollback("last", to=0)) == [("note", "undone"), ("book", "undone")]
    assert (loops, world.log) == ([True], ["note", "undo note"])


def test_a_dry_run_does_not_let_the_agent_write_its_files_again(journal):
    world = World()
    record(lambda: Path("report").write_text("the agent's"), world.undoable("a"))
    Path("report").write_text("edited")
    plan = journal.rollback("run", dry_run=True)
    assert (fates(plan), Path("report").read_text()) == ([("a", "planned")], "edited")
