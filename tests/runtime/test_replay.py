import asyncio
import contextlib
import dataclasses
import functools
import inspect
import queue
import threading
from decimal import Decimal

import pytest

import runback
from tests.core.test_codec import Refused, order

ran = []


def tool(name):
    return runback.step(name=name)(lambda *args: ran.append(name) or len(ran))


a, b, c, x = map(tool, "abcx")


@pytest.fixture
def replay(journal):
    """Records one function, and replays another against it."""

    def replay(recorded, today=None, **options):
        result = runback.agent(recorded)()
        if inspect.isgenerator(result):
            list(result)
        ran.clear()
        result = journal.replay("last", agent=runback.agent(today or recorded), **options)
        assert ran == []
        return result

    return replay


def test_polling_gets_its_answers_in_order(replay):
    result = replay(lambda: [a(), a(), b(), a()])
    assert (result.verdict, result.first_mismatch, result.matched) == ("match", None, 4)
    result.require_match()


@pytest.mark.parametrize(
    ("today", "step", "reason", "path"),
    [
        (lambda: (a(1), b({"k": [1, 9]}), c(3), None)[-1], 2, "changed", "args[0].k[1]"),
        (lambda: (x(0), a(1), b({"k": [1, 2]}), c(3), None)[-1], 1, "extra", None),
        (lambda: (a(1), a(1), b({"k": [1, 2]}), c(3), None)[-1], 2, "extra", None),
        (lambda: (a(1), b({"k": [1, 2]}), c(3), c(3), None)[-1], 4, "extra", None),
        (lambda: (a(1), c(3), None)[-1], 2, "missing", None),
        (lambda: (a(1), c(4), None)[-1], 2, "missing", None),
        (lambda: (a(1), b({"k": [1, 2]}), None)[-1], 3, "missing", None),
        (lambda: (a(1), c(3), b({"k": [1, 2]}), None)[-1], 2, "reordered", None),
        (lambda: (a(1), b({"k": [1, 2]}), c(3), 5)[-1], None, "outcome", "value"),
        (lambda: (a(1), b({"k": [1, 2]}), c(3), 1 / 0), None, "outcome", "error"),
    ],
)
def test_drift_is_named(replay, today, step, reason, path):
    result = replay(lambda: (a(1), b({"k": [1, 2]}), c(3), None)[-1], today)
    mismatch = result.first_mismatch
    assert (result.verdict, mismatch.step, mismatch.reason, mismatch.path) == (
        *("drift", step, reason, path),
    )
    with pytest.raises(runback.Diverged):
        result.require_match()


@pytest.mark.parametrize(
    ("recorded", "today", "reason"),
    [
        (lambda: [a(1), b(), a(2)], lambda: [a(2), b("new")], "changed"),
        (lambda: [a(1), a(2)], lambda: [a(2), a(2)], "changed"),
        (lambda: [a(1), a(2)], lambda: [a(2)], "missing"),
        (lambda: [a(1), a(2)], lambda: [a(2), a(1)], "reordered"),
    ],
)
def test_an_argument_that_equals_a_later_calls_is_told_apart(replay, recorded, today, reason):
    mismatch = replay(recorded, today).first_mismatch
    assert (mismatch.step, mismatch.reason) == (1, reason)


def test_keys_in_another_order_match(replay):
    assert replay(lambda: a({"p": 1, "q": 2}), lambda: a({"q": 2, "p": 1})).verdict == "match"


def test_swallowing_the_stop_changes_nothing(replay):
    def today():
        with contextlib.suppress(BaseException):
            x()
        with contextlib.suppress(BaseException):
            a()

    result = replay(lambda: a() and None, today)
    assert (result.verdict, result.matched) == ("drift", 0)


def test_added_output_is_shown_and_is_drift_only_when_strict(replay):
    result = replay(lambda: print("at 1"), lambda: print("at 2\nat 1"))
    assert (result.verdict, result.stdout.expected, result.stdout.got) == (
        "match",
        "at 1\n",
        "at 2\n",
    )
    assert (
        replay(lambda: print("at 1"), lambda: print("at 2\nat 1"), strict=True).verdict == "drift"
    )


def test_a_served_step_skips_its_children_and_prints_again(replay, capsys):
    outer = runback.step(name="outer")(lambda: print("inside") or a())
    result = replay(lambda: outer(), strict=True)
    assert (result.verdict, result.matched) == ("match", 2)
    assert capsys.readouterr().out == "inside\n" * 2


@pytest.mark.parametrize("mark", [runback.agent, runback.step])
def test_an_edit_to_a_sub_agent_cannot_match(replay, mark):
    model = runback.step(kind="model", name="model")(lambda prompt: ran.append(1) or "hi")

    def with_helper(body):
        helper = mark(name="helper")(body)
        return lambda: helper() and None

    recorded = with_helper(lambda: model("old"))
    assert replay(recorded).verdict == "match"
    mismatch = replay(recorded, with_helper(lambda: model("new"))).first_mismatch
    assert (mismatch.step, mismatch.path) == (2, "prompt")
    mismatch = replay(recorded, with_helper(lambda: model("old") + "!")).first_mismatch
    assert (mismatch.step, mismatch.path, mismatch.got) == (1, "output", "hi!")


def test_typed_values_and_errors_are_served_as_they_were(replay):
    @runback.step
    def fetch(fail):
        ran.append(1)
        if fail:
            raise Refused(status=429, retry_after=3)
        return order()

    def agent():
        try:
            fetch(True)
        except Refused as error:
            assert fetch(False) == order()
            return error.status

    assert replay(agent).outcome["value"] == 429


def test_a_renamed_class_is_named_with_step_and_field(journal):
    @dataclasses.dataclass
    class Parcel:
        weight: int

    weigh = runback.step(name="weigh")(lambda: {"parcel": Parcel(1)})
    runback.agent(lambda: weigh() and None)()
    Parcel.__qualname__ = "Box"
    result = journal.replay("last")
    assert (result.verdict, result.gaps[0].step, result.gaps[0].path) == (
        *("unverifiable", 1, "output.parcel"),
    )
    assert journal.show("last", 1).output["parcel"]["value"] == {"weight": 1}


def test_an_unstorable_result_still_marks_the_effect_done(replay, journal):
    connect = runback.effect(name="connect")(lambda: ran.append(1) or {"lock": threading.Lock()})
    result = replay(lambda: connect() and None)
    assert (result.verdict, result.gaps[0].path) == ("unverifiable", "output.lock")
    step = journal.describe("last", 1)
    assert (step["status"], step["availability"]["output"]) == ("ok", "capture_failed")


@pytest.mark.parametrize("agent", [lambda: a(threading.Lock()), lambda: threading.Lock()])
def test_what_could_not_be_compared_is_never_a_match(replay, agent):
    result = replay(agent)
    assert (result.verdict, result.first_mismatch) == ("unverifiable", None)


def test_an_argument_edited_in_place_is_edited_again(replay):
    @runback.step
    def annotate(messages, basket):
        ran.append(1)
        messages[0]["seen"] = True
        messages.append({"n": 99})
        basket.total = 7

    def agent():
        messages, basket = [{"n": n} for n in range(20)], order()
        first = messages[0]
        annotate(messages, basket)
        return [first, len(messages), basket.total]

    assert replay(agent).outcome["value"] == [{"n": 0, "seen": True}, 21, 7]


def test_an_interrupted_run_is_unverifiable(journal):
    @runback.step
    def slow():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        runback.agent(lambda: (a(), slow()))()
    run = journal.show("last")
    assert (run.status, run.steps[1].status) == ("interrupted", "cancelled")
    assert journal.replay(run).verdict == "unverifiable"


@runback.step
def count(fail=False):
    ran.append(1)
    part = []
    for n in range(3):
        part.append(n)
        yield part
    if fail:
        raise ConnectionError("cut")
    return "done"


@runback.step
async def count_async(fail=False):
    for part in count.__wrapped__(fail):
        yield part


def test_a_generator_replays_its_parts_and_its_ending(replay):
    def agent():
        seen = [(len(part), a()) for part in count()]
        with pytest.raises(ConnectionError):
            seen += [len(part) for part in count(fail=True)]
        seen.append(next(count()))
        seen.append((yield from count()))
        yield seen

    result = replay(agent)
    assert result.verdict == "match"
    assert result.outcome["value"][-1][-2:] == [[0], "done"]


def test_an_async_generator_replays_too(replay):
    async def agent():
        seen = [len(part) async for part in count_async()]
        with pytest.raises(ConnectionError):
            async for part in count_async(fail=True):
                seen.append(len(part))
        return [*seen, await anext(count_async())]

    asyncio.run(runback.agent(agent)())
    ran.clear()
    result = runback.Journal().replay("last")
    assert (result.verdict, result.outcome["value"], ran) == ("match", [1, 2, 3, 1, 2, 3, [0]], [])


def test_reading_past_an_abandoned_stream_is_not_invented(replay):
    result = replay(lambda: next(count()) and None, lambda: list(count()) and None)
    assert "reads further" in result.gaps[0].reason


def test_a_read_that_has_since_been_marked_an_effect_is_not_re_entered(replay, journal):
    model = runback.step(kind="model", name="model")(lambda: "hi")

    def agent(mark):
        mail = mark(name="mail")(lambda: ran.append("sent") or model())
        return lambda: [mail(), a()]

    assert replay(agent(runback.step), agent(runback.effect)).verdict == "match"
    journal.fork("last", at=3, result=1, agent=runback.agent(agent(runback.effect)))
    with pytest.raises(runback.Error, match="applied to no step"):
        journal.fork("last", at=2, result=1, agent=runback.agent(agent(runback.effect)))
    assert ran == []


def test_an_effect_on_a_thread_older_than_the_run_is_noted_and_refused(replay, journal):
    pay = runback.effect(name="pay")(lambda: ran.append("paid"))
    jobs, results = queue.SimpleQueue(), queue.SimpleQueue()

    def work():
        while job := jobs.get():
            with contextlib.suppress(BaseException):
                job()
            results.put(None)

    threading.Thread(target=work).start()
    result = replay(lambda: jobs.put(pay) or results.get())
    jobs.put(None)
    assert result.verdict == "unverifiable"
    assert "started before the run" in journal.show("last").gaps[0].reason


def test_the_agents_own_edit_during_a_step_is_not_taken_for_the_steps(replay):
    @runback.step
    async def slow(basket):
        await asyncio.sleep(0.01)

    def agent(cents):
        async def run():
            basket = {"cents": 0}
            task = asyncio.create_task(slow(basket))
            await asyncio.sleep(0)
            basket["cents"] = cents
            await task
            return a(basket)

        return lambda: asyncio.run(run())

    assert replay(agent(100)).verdict == "match"
    assert replay(agent(100), agent(999)).first_mismatch.got == 999


def test_parallel_steps_that_edit_one_list_edit_it_again_in_order(replay):
    @runback.step
    async def add(found, n):
        await asyncio.sleep(0.003 * n)
        found.append(n)

    async def run():
        found = []
        await asyncio.gather(add(found, 2), add(found, 1))
        return found

    result = replay(lambda: asyncio.run(run()))
    assert (result.verdict, sorted(result.outcome["value"])) == ("match", [1, 2])


def test_a_generators_edit_to_its_argument_is_reported(replay):
    @runback.step
    def tally(counter):
        counter["n"] = 1
        yield

    assert replay(lambda: list(tally({}))).gaps[0].path == "edited"


def test_a_step_that_returns_its_argument_returns_it_again(replay):
    same = runback.step(name="same")(lambda state: state)
    state = {}
    assert replay(lambda: same(state) is state).outcome["value"] is True


def test_a_changed_default_is_a_changed_argument(replay):
    def agent(default):
        return runback.effect(name="pay")(lambda cents=default: None)

    five, many = agent(Decimal(5)), agent(Decimal(500))
    assert replay(lambda: five(), lambda: many()).first_mismatch.path == "cents"


def test_a_plain_wrapper_around_a_coroutine_function_is_awaited(journal):
    def logged(function):
        return functools.wraps(function)(lambda *args: function(*args))

    @runback.effect(simulate=lambda cents: -cents)
    @logged
    async def pay(cents):
        return ran.append(1) or cents

    @runback.agent
    @logged
    async def agent():
        return await pay(a())

    ran.clear()
    assert asyncio.run(agent()) == 1
    assert journal.replay("last").verdict == "match"
    assert journal.fork("last", at=1, result=7).outcome.after["value"] == -7
    assert len(ran) == 2


def test_neither_recording_nor_reading_runs_a_finaliser(journal):
    dropped, kept = [], []

    @dataclasses.dataclass
    class Scratch:
        name: str

        def __del__(self):
            dropped.append(self.name)

    make = runback.step(name="make")(lambda: Scratch("a"))
    runback.agent(lambda: kept.append(make()))()
    assert (journal.show("last", 1).output["value"], dropped) == ({"name": "a"}, [])
