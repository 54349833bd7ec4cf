"""Which sleeps a rerun skips. The tests count the sleeps that really happen, and time nothing."""

import asyncio
import sys
import threading
import time

import pytest

import runback

NAP = 0.0625


@runback.step
def look(at):
    return at


@runback.effect
def pay():
    time.sleep(NAP / 2)


@pytest.fixture
def slept(monkeypatch):
    runback.agent(lambda: None)()
    slept, sleep, call_later = [], time.sleep._sleep, asyncio.BaseEventLoop.call_later

    def sleeping(seconds):
        slept.extend([seconds] if seconds else [])
        sleep(seconds)

    def timer(loop, seconds, *args, **kwargs):
        if sys._getframe(1).f_code.co_name == "sleep":
            slept.append(seconds)
        return call_later(loop, seconds, *args, **kwargs)

    monkeypatch.setattr(time.sleep, "_sleep", sleeping)
    monkeypatch.setattr(asyncio.BaseEventLoop, "call_later", timer)
    return slept


async def napping():
    await asyncio.sleep(NAP)


@pytest.mark.parametrize("nap", [lambda: time.sleep(NAP), lambda: asyncio.run(napping())])
def test_a_resume_sleeps_only_what_is_new_and_a_replay_nothing(journal, write, slept, nap):
    write("runback.toml", "[tools.pay]\napproval = true")

    @runback.agent
    def agent():
        start = time.monotonic()
        nap()
        look(1)
        nap()
        pay()
        time.sleep(NAP / 4)
        return time.monotonic() - start >= 2 * NAP

    with pytest.raises(runback.Waiting):
        agent.with_options(id="r")()
    assert slept == [NAP, NAP]
    journal.approve("r", "pay", by="ann")
    slept.clear()
    assert agent.with_options(id="r")() is True
    assert slept == [NAP / 2, NAP / 4]
    slept.clear()
    assert journal.replay("r", agent=agent).verdict == "match"
    assert slept == []


def against_a_timeout():
    async def race():
        try:
            async with asyncio.timeout(NAP / 8):
                await asyncio.sleep(NAP)
        except TimeoutError:
            # The recording thus has room for the sleep.
            threading.Event().wait(NAP)
            return "timed out"

    return asyncio.run(race())


def against_a_thread():
    rang = threading.Event()
    timer = threading.Timer(60, rang.set)
    timer.start()
    time.sleep(NAP)
    timer.cancel()
    timer.join()
    return rang.is_set()


@pytest.mark.parametrize("race", [against_a_timeout, against_a_thread])
def test_a_sleep_that_may_decide_a_race_is_kept(journal, slept, race):
    agent = runback.agent(lambda: look(race()))
    agent()
    assert journal.replay("last", agent=agent).verdict == "match"
    assert slept == [NAP, NAP]
