import asyncio
import dataclasses
from contextlib import suppress

import pytest

import runback
from tests.support.world import World


@dataclasses.dataclass
class Plan:
    legs: list


def test_a_block_that_raises_or_is_abandoned_is_taken_back(journal):
    world = World()

    @runback.agent
    def agent():
        state = Plan(legs := ["start"])
        with runback.attempt(state):
            legs.append(world.undoable("kept")())
            with pytest.raises(KeyError), runback.attempt(state):
                legs.append(world.undoable("a")())
                with runback.attempt(state) as inner:
                    legs.append(world.undoable("b")())
                    inner.abandon()
                legs.append(world.undoable("c")())
                raise KeyError
        assert state.legs is legs
        return legs

    assert agent() == ["start", "kept"]
    assert world.log == ["kept", "a", "b", "undo b", "c", "undo c", "undo a"]
    assert (journal.replay("last").verdict, len(world.log)) == ("match", 7)
    assert [effect.name for effect in journal.rollback("last", to=0).effects] == ["kept"]


def test_a_cancelled_block_is_taken_back_whatever_cancels_it_again():
    log = []

    async def cancel(call):
        main.cancel()
        await asyncio.sleep(0.01)
        log.append(call.result)

    @runback.effect(undo=cancel)
    async def book(name):
        return name

    @runback.agent
    async def agent():
        nonlocal main
        main = asyncio.current_task()
        async with runback.attempt():
            await asyncio.gather(book("a"), book("b"))
            main.cancel()
            await asyncio.sleep(60)

    main = None
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(agent())
    assert log == ["b", "a"]


@pytest.mark.parametrize("cut", ["b", "undo b", "undo a", "after"])
def test_a_resumed_run_finishes_going_back_and_repeats_no_finished_undo(journal, cut_short, cut):
    world = World(cut=cut)

    @runback.agent
    def agent():
        with runback.attempt() as attempt:
            for name in "ab":
                world.effect(name, undo=world.undo, idempotent=True)()
            attempt.abandon()
        return world.read("after")()

    assert journal.resume(cut_short(agent)).status == "ok"
    whole = ["a", "b", "undo b", "undo a", "after"]
    assert world.log == [*whole[: whole.index(cut) + 1], *whole[whole.index(cut) :]]
    assert len(set(world.keys)) == 5
    assert journal.replay("run").verdict == "match"


def test_what_an_attempt_could_not_undo_is_not_done_again_without_a_person(journal):
    world = World()

    @runback.agent
    def agent():
        with runback.attempt() as attempt:
            world.effect("mail")("one")
            attempt.abandon()
        return attempt.left, world.effect("mail")("two")

    with pytest.raises(runback.Waiting, match="may repeat step 2"):
        agent.with_options(id="run")()
    assert journal.resume("run").status == "waiting"
    journal.approve("run", "mail", by="ops")
    assert (journal.resume("run").outcome["value"], len(world.log)) == ((("mail",), "two"), 2)


def test_a_call_that_failed_can_be_tried_again():
    @runback.effect
    def book(hotel):
        return {"b": "booked"}[hotel]

    @runback.agent
    def agent():
        for hotel in "ab":
            with suppress(KeyError), runback.attempt():
                return book(hotel)

    assert agent() == "booked"


@pytest.mark.parametrize("allow_effects", [False, True])
def test_a_fork_undoes_only_what_it_did_itself(journal, allow_effects):
    world = World()

    @runback.agent
    def agent():
        with runback.attempt() as attempt:
            world.undoable("a")()
            if world.read("check")() == "bad":
                world.effect("b", undo=world.undo, simulate=lambda: "b")()
                attempt.abandon()

    agent()
    fork = journal.fork("last", at="check", result="bad", allow_effects=allow_effects)
    assert (fork.status, world.log[2:]) == ("ok", ["b", "undo b"] * allow_effects)
    assert journal.replay(fork.id).verdict == "match"


def test_a_sub_agent_that_asks_to_be_rolled_back_is_an_attempt():
    world = World()
    inner = runback.agent(rollback=True)(lambda: (world.undoable("a")(), 1 / 0))
    with pytest.raises(ZeroDivisionError):
        runback.agent(lambda: (world.undoable("kept")(), inner()))()
    assert world.log == ["kept", "a", "undo a"]


def test_outside_a_run_it_puts_the_state_back():
    state = {"n": [1]}
    with runback.attempt(state) as attempt:
        state["n"].append(2)
        attempt.abandon()
    assert state == {"n": [1]}


@pytest.mark.parametrize(("state", "message"), [("text", "in place"), ({"f": print}, "state.f")])
def test_state_that_cannot_be_put_back_is_refused_at_the_start(state, message):
    with pytest.raises(runback.Error, match=message), runback.attempt(state):
        pytest.fail("the block ran")


@pytest.mark.parametrize("rolls_back", [False, True])
def test_an_attempt_that_took_the_run_down_is_made_afresh(journal, rolls_back):
    world, errors = World(), [ConnectionError()]

    @runback.agent
    def agent():
        world.effect("before")()
        with runback.attempt():
            world.undoable("a")(), world.undoable("b")()
            if errors:
                raise errors.pop()

    with pytest.raises(ConnectionError):
        agent.with_options(id="run")()
    if rolls_back:
        errors.append(ConnectionError())
        with pytest.raises(runback.Error, match="`to=2`"):
            journal.rollback("run", to="b")
        assert journal.rollback("run").at == 2
        errors.clear()
    assert journal.resume("run").status == "ok"
    assert world.log == ["before", "a", "b", "undo b", "undo a", "a", "b"]
    assert (len(set(world.keys)), journal.replay("run").verdict) == (7, "match")
