import asyncio
import random
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress

import pytest

import runback
from tests.support.world import World


def test_finished_steps_are_served_and_the_rest_run(journal, cut_short):
    world = World(cut="b")
    steps = world.effect("a"), world.read("b"), world.effect("c")
    agent = runback.agent(lambda: [step() for step in steps])
    run = journal.resume(cut_short(agent))
    assert (run.status, run.outcome["value"], world.log) == ("ok", [*"abc"], [*"abbc"])
    assert [(step.number, step.status) for step in run.steps] == [(n, "ok") for n in (1, 2, 3)]
    assert journal.replay(run).verdict == "match"


def test_calling_the_agent_under_an_id_that_exists_resumes_it_or_gives_its_result(cut_short):
    world = World(cut="b")
    agent = runback.agent(lambda text: (world.effect("a")(text), world.read("b")()))
    cut_short(agent, "x")
    again = agent.with_options(id="run")
    assert again("x") == again("x") == ("x", "b")
    assert world.log == [*"abb"]
    with pytest.raises(runback.Error, match="already a run with the id run, with another text"):
        again("y")


def test_an_idempotent_effect_is_retried_under_the_same_key(journal, cut_short):
    world = World(cut="pay")
    journal.resume(cut_short(runback.agent(lambda: world.effect("pay", idempotent=True)())))
    assert (world.log, len(set(world.keys))) == (["pay", "pay"], 1)


def test_an_effect_that_was_declared_idempotent_only_later_is_not_retried(journal, cut_short):
    world, options = World(cut="pay"), {}
    cut_short(runback.agent(lambda: world.effect("pay", **options)()))
    options["idempotent"] = True
    assert (journal.resume("run").status, world.log) == ("waiting", ["pay"])


async def found_later(call):
    return f"found {call.args[0]}"


@pytest.mark.parametrize(
    ("settle", "status", "value", "runs"),
    [
        (lambda call: f"found {call.input['value']}", "ok", "found 5", 1),
        (found_later, "ok", "found 5", 1),
        (lambda call: runback.NOT_DONE, "ok", 5, 2),
        (lambda call: 1 / 0, "waiting", None, 1),
    ],
)
def test_a_settle_function_says_whether_it_took_place(
    journal, cut_short, settle, status, value, runs
):
    world = World(cut="pay")
    run = journal.resume(cut_short(runback.agent(lambda: world.effect("pay", settle=settle)(5))))
    assert (run.status, run.outcome["value"], len(world.log)) == (status, value, runs)
    assert journal.replay(run).verdict == ("match" if status == "ok" else "unverifiable")


@pytest.mark.parametrize(("result", "value", "runs"), [(7, 7, 1), (runback.NOT_DONE, "pay", 2)])
def test_any_other_effect_in_doubt_waits_for_a_person(journal, cut_short, result, value, runs):
    world = World(cut="pay")

    @runback.agent
    def agent():
        for _ in range(3):
            try:
                return world.effect("pay")()
            except BaseException as error:
                if isinstance(error, KeyboardInterrupt):
                    raise

    cut_short(agent)
    with pytest.raises(runback.Waiting, match="runback settle run 1 --not-done"):
        agent.with_options(id="run")()
    assert (journal.show("run").status, world.log) == ("waiting", ["pay"])
    journal.settle("run", "pay", result)
    assert (agent.with_options(id="run")(), len(world.log)) == (value, runs)
    assert journal.replay("run").verdict == "match"


def test_only_an_effect_in_doubt_can_be_settled(journal):
    runback.agent(lambda: World().effect("pay")())()
    with pytest.raises(runback.Error, match="not an effect whose outcome is unknown: it is ok"):
        journal.settle("last", 1, runback.NOT_DONE)


def test_a_result_that_could_not_be_stored_is_not_paid_for_again(journal, cut_short):
    world = World(cut="b")
    pay = runback.effect(name="pay")(lambda: world.do("pay", threading.Lock()))
    cut_short(runback.agent(lambda: (bool(pay()), world.read("b")())))
    with pytest.raises(runback.Diverged, match="step 1"):
        journal.resume("run")
    journal.settle("run", 1, 1)
    assert (journal.resume("run").status, world.log) == ("ok", ["pay", "b", "b"])


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(
    ("today", "reason"), [([11, "b"], "changed"), (["x", 10, "b"], "extra"), ([], "missing")]
)
def test_code_that_no_longer_matches_stops_and_changes_nothing(
    journal, cut_short, today, reason, is_nested
):
    world, plan = World(cut="b"), [10, "b"]

    def work():
        for each in plan:
            world.effect("pay")(each) if isinstance(each, int) else world.read(each)()

    cut_short(runback.agent(lambda: (runback.agent(work) if is_nested else work)()))
    before = journal.show("run")._recording.link
    plan[:] = today
    with pytest.raises(runback.Diverged) as stop:
        journal.resume("run")
    assert (stop.value.mismatch.reason, stop.value.mismatch.step) == (reason, 1 + is_nested)
    assert (journal.show("run")._recording.link, world.log) == (before, ["pay", "b"])
    plan[:] = [10, "b"]
    assert journal.resume("run").status == "ok"


@pytest.mark.slow
def test_a_changed_call_in_a_task_of_another_name_does_not_pass_for_a_new_one(journal, cut_short):
    world, cents = World(cut="b"), [10]

    @runback.agent
    def agent():
        def pay():
            world.effect("pay")(cents[0])

        pay.__qualname__ = f"pay {cents[0]}"
        with ThreadPoolExecutor() as pool:
            pool.submit(pay).result()
        world.read("b")()

    cut_short(agent)
    cents[0] = 900
    with pytest.raises(runback.Diverged, match="changed"):
        journal.resume("run")
    assert world.log == ["pay", "b"]


def test_an_effect_in_a_sub_agent_happens_once_at_any_depth(journal, cut_short):
    world = World(cut="b")
    inner = runback.agent(name="inner")(lambda: (world.effect("mail")(), world.read("b")()))
    middle = runback.agent(name="middle")(lambda: inner())
    run = journal.resume(cut_short(runback.agent(lambda: middle())))
    assert (run.status, world.log) == ("ok", ["mail", "b", "b"])
    assert [(step.parent, step.status) for step in run.steps] == [
        (parent, "ok") for parent in (None, 1, 2, 2)
    ]
    assert journal.replay(run).verdict == "match"


def test_a_failed_run_asks_again_what_it_failed_on_unless_that_is_an_effect(journal):
    answers = iter([TimeoutError(), "fine", ValueError()])

    def answer():
        if isinstance(given := next(answers), Exception):
            raise given
        return given

    look, pay = runback.step(name="look")(answer), runback.effect(name="pay")(answer)
    agent = runback.agent(lambda: runback.agent(lambda: (look(), pay()))()).with_options(id="run")
    for error in (TimeoutError, ValueError, ValueError):
        with pytest.raises(error):
            agent()
    steps = journal.show("run").steps[1:]
    assert [(s.name, s.status, s.retry_of, s.is_lapsed) for s in steps] == [
        *(("look", "error", None, True), ("look", "ok", 2, False), ("pay", "error", None, False)),
    ]
    assert journal.replay("run").verdict == "match"


def test_ids_drawn_earlier_are_kept_and_the_clock_is_todays(journal, cut_short, monkeypatch):
    world = World(cut="b")

    @runback.agent
    def agent():
        then = world.effect("a")([str(uuid.uuid4()), time.time()])
        world.read("b")()
        return then, [str(uuid.uuid4()), time.time()]

    runback.agent(lambda: None)()
    with monkeypatch.context() as past:
        past.setattr(time.time, "_original", lambda: time.time_ns._original() / 1e9 - 10)
        cut_short(agent)
    then, now = journal.resume("run").outcome["value"]
    assert (then[0] != now[0], now[1] - then[1] >= 10) == (True, True)
    assert journal.replay("run").verdict == "match"


def test_while_one_task_waits_the_effects_of_the_others_finish(journal):
    log = []

    @runback.effect
    async def slow(name):
        log.append(name)
        journal.pause("run")
        await asyncio.sleep(0.2)
        return name

    @runback.agent
    async def agent():
        return await asyncio.gather(slow("a"), slow("b"), return_exceptions=True)

    with pytest.raises(runback.Waiting, match="paused"):
        asyncio.run(agent.with_options(id="run")())
    assert [(step.input, step.status) for step in journal.show("run").steps] == [
        ({"name": "a"}, "ok")
    ]
    assert (journal.resume("run").outcome["value"], log) == (["a", "b"], ["a", "b"])


@pytest.mark.parametrize("seed", range(12))
def test_parallel_branches_resume_from_wherever_they_were(journal, seed):
    chance, log = random.Random(seed), []
    pauses = {(b, n): chance.random() / 200 for b in range(3) for n in range(3)}
    cut = [chance.randrange(1, 9)]

    @runback.effect(idempotent=True)
    async def act(branch, number):
        log.append((branch, number, runback.current().key))
        if len(log) == cut[0]:
            main.cancel()
        await asyncio.sleep(pauses[branch, number])
        return number

    async def branch(name):
        return [await act(name, number) for number in range(3)]

    @runback.agent
    async def agent():
        nonlocal main
        main = asyncio.current_task()
        return await asyncio.gather(*map(branch, range(3)))

    main = None
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(agent.with_options(id="run")())
    assert journal.resume("run").outcome["value"] == [[0, 1, 2]] * 3
    assert len(set(log)) == 9
    assert journal.replay("run").verdict == "match"


def test_a_stream_that_was_cut_is_asked_again(journal, cut_short):
    world = World(cut="second")

    @runback.step
    def words():
        yield world.do("first")
        yield world.do("second")

    run = journal.resume(cut_short(runback.agent(lambda: list(words()))))
    assert run.outcome["value"] == ["first", "second"]
    assert journal.replay(run).verdict == "match"


def test_a_fork_is_not_resumed(journal):
    world = World()
    runback.agent(lambda: world.effect("pay")(world.read("a")()))()
    with pytest.raises(runback.Error, match="a fork is not resumed"):
        journal.resume(journal.fork("last", at=1, result="z").id)


@pytest.mark.slow
def test_a_result_of_fifty_megabytes_is_served_and_its_tool_does_not_run_again(journal, cut_short):
    world, large = World(cut="b"), random.Random(1).randbytes(50_000_000)
    fetch = runback.effect(name="fetch")(lambda: world.do("fetch", large))
    cut_short(runback.agent(lambda: (fetch() == large, world.read("b")())))
    assert (journal.resume("run").outcome["value"], world.log) == ((True, "b"), ["fetch", "b", "b"])


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_finished_effect_inside_a_step_that_runs_again_is_not_repeated(
    journal, cut_short, is_edited
):
    world, word = World(cut="b"), ["x"]
    billing = runback.agent(name="billing")(lambda *_: world.effect("charge")())

    @runback.effect(idempotent=True)
    def order():
        billing(str(uuid.uuid4()), word[0])
        world.do("b")

    cut_short(runback.agent(lambda: order()))
    word[0] += "!" * is_edited
    with pytest.raises(runback.Diverged) if is_edited else nullcontext():
        journal.resume("run")
    assert world.log.count("charge") == 1


def test_a_key_stays_the_same_through_failures_retries_and_resumes(journal):
    errors, keys = [ValueError, TimeoutError, KeyboardInterrupt], set()

    @runback.effect(idempotent=True)
    def pay():
        keys.add(runback.current().key)
        if errors[0] is not KeyboardInterrupt:
            raise errors.pop(0)

    @runback.agent
    def agent():
        with suppress(TimeoutError):
            return pay()
        if is_first_retry:
            raise is_first_retry.pop()
        return pay()

    is_first_retry = [KeyboardInterrupt]
    for error in (ValueError, KeyboardInterrupt):
        with pytest.raises(error):
            agent.with_options(id="run")()
    assert (journal.resume("run").status, len(keys)) == ("ok", 1)


def test_the_read_that_a_pool_failed_on_is_asked_again(journal):
    world, errors = World(), {0: ConnectionError()}

    @runback.step
    def fetch(number):
        if number in errors:
            raise errors.pop(number)

    @runback.agent
    def agent():
        try:
            with ThreadPoolExecutor(1) as pool:
                jobs = [pool.submit(fetch, number) for number in range(3)]
            return [job.result() for job in jobs]
        except ConnectionError:
            world.read("report")()
            raise

    with pytest.raises(ConnectionError):
        agent.with_options(id="run")()
    assert (journal.resume("run").status, journal.replay("run").verdict) == ("ok", "match")


def test_a_failure_that_the_agent_acted_on_is_served_again(journal):
    world = World()

    @runback.agent
    def agent():
        world.effect("book")()
        try:
            runback.step(name="look")(lambda: world.do("look") + 1)()
        except TypeError:
            world.effect("cancel")()
            raise

    with pytest.raises(TypeError):
        agent.with_options(id="run")()
    with pytest.warns(match="nothing was tried again"):
        assert (journal.resume("run").status, world.log) == ("failed", ["book", "look", "cancel"])


def test_an_answer_that_was_acted_on_before_it_was_cut_is_not_paid_for_again(journal, cut_short):
    world = World(cut="second")

    @runback.step(kind="model")
    def words():
        yield world.do("first")
        yield world.do("second")

    cut_short(runback.agent(lambda: [world.effect("say")(word) for word in words()]))
    with pytest.raises(runback.Diverged, match="rollback run --to 1"):
        journal.resume("run")
    assert len(world.log) == 3
