import asyncio
import queue
import random
import threading
import time
from concurrent import futures
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, as_completed, wait

import pytest

import runback
from runback.core.replay import order

world = random.Random()
ran = []


def delay():
    ran.append(1)
    return world.choice([0, 0, 0.0005, 0.001, 0.003])


@runback.step
def draw(*_):
    time.sleep(delay())
    return world.randrange(1000)


@runback.step
async def draw_async(*_):
    await asyncio.sleep(delay())
    return world.randrange(1000)


async def branch(name, log):
    first = await draw_async()
    log.append((name, first))
    log.append((name, await draw_async(name, first)))
    return name


async def gathered():
    log = []
    return await asyncio.gather(*(branch(name, log) for name in "abc")), log


async def in_finishing_order():
    tasks = [asyncio.create_task(branch(name, [])) for name in "abc"]
    return [await done for done in asyncio.as_completed(tasks)]


async def raced():
    log = []
    tasks = [asyncio.create_task(branch(name, log)) for name in "abc"]
    done, losers = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in losers:
        task.cancel()
    winners = sorted(task.result() for task in done)
    await asyncio.gather(*losers, return_exceptions=True)
    return winners, log, await draw_async(winners)


async def timed_out():
    async def hurried(name):
        try:
            return await asyncio.wait_for(draw_async(name), 0.001)
        except TimeoutError:
            return None

    return await asyncio.gather(*map(hurried, "abc"))


async def through_threads():
    return await asyncio.gather(*(asyncio.to_thread(two_draws, name) for name in "abc"))


def two_draws(name):
    return name, draw(name, draw())


def pooled():
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(two_draws, "abcd"))


def pooled_in_finishing_order():
    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(two_draws, name) for name in "abc"]
        return [future.result() for future in as_completed(futures)]


def pooled_race():
    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(two_draws, name) for name in "abc"]
        winners = sorted(future.result() for future in wait(futures, None, FIRST_COMPLETED).done)
        return draw(winners)


def threaded():
    log = []
    threads = [threading.Thread(target=lambda n=n: log.append(two_draws(n))) for n in "abc"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return sorted(log)


def workers_on_a_queue():
    jobs, results = queue.SimpleQueue(), {}
    for job in [*"abcde", None, None]:
        jobs.put(job)

    def work():
        while job := jobs.get():
            results[job] = draw(job)

    with ThreadPoolExecutor(2) as pool:
        for _ in range(2):
            pool.submit(work)
    return results


SHAPES = [
    *(gathered, in_finishing_order, raced, timed_out, through_threads),
    *(pooled, pooled_in_finishing_order, pooled_race, threaded, workers_on_a_queue),
]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("seeds", [range(10), pytest.param(range(10, 30), marks=pytest.mark.slow)])
def test_seeded_schedules_replay_with_the_same_result(journal, shape, seeds):
    agent, drifted = runback.agent(shape), {}
    for seed in seeds:
        world.seed(seed)
        if asyncio.iscoroutine(result := agent()):
            asyncio.run(result)
        ran.clear()
        replay = journal.replay("last")
        if replay.verdict != "match" or ran:
            drifted[seed] = replay.first_mismatch, replay.gaps
    assert drifted == {}


def test_a_wait_that_can_never_end_is_reported_as_a_reordering(journal, monkeypatch):
    monkeypatch.setattr(order, "GRACE", 0.2)

    def in_turn(names):
        @runback.agent
        async def agent():
            idle = asyncio.create_task(asyncio.Event().wait())
            for name in names:
                await asyncio.create_task(draw_async(name))
            idle.cancel()

        return agent

    asyncio.run(in_turn("ab")())
    mismatch = journal.replay("last", agent=in_turn("ba")).first_mismatch
    assert (mismatch.step, mismatch.reason) == (1, "reordered")


def test_true_divergence_in_one_branch_stops_once_with_its_field(journal):
    def with_names(names):
        @runback.agent
        async def agent():
            await asyncio.gather(*(branch(name, []) for name in names), return_exceptions=True)

        return agent

    asyncio.run(with_names("abc")())
    mismatch = journal.replay("last", agent=with_names("axc")).first_mismatch
    assert (mismatch.reason, mismatch.expected, mismatch.got) == ("changed", "b", "x")


def test_a_thread_that_was_found_unfinished_is_found_so_again(journal):
    release = threading.Event()
    slow = runback.step(name="slow")(lambda: release.wait(30))

    @runback.agent
    def agent():
        thread = threading.Thread(target=slow)
        thread.start()
        with ThreadPoolExecutor() as pool:
            job = pool.submit(slow)
            with pytest.raises(TimeoutError):
                job.result(timeout=0.2)
            seen = job.done(), thread.is_alive()
            release.set()
            thread.join()
            return seen, job.result(timeout=30), job.done(), thread.is_alive()

    assert agent() == ((False, True), True, True, False)
    assert journal.replay("last").verdict == "match"


def test_the_set_that_wait_gives_keeps_its_order(journal):
    @runback.step
    async def echo(number):
        return number

    @runback.agent
    async def agent():
        done, _ = await asyncio.wait([asyncio.create_task(echo(n)) for n in range(9)])
        with ThreadPoolExecutor() as pool:
            jobs, _ = futures.wait([pool.submit(int, n) for n in range(9)])
        return [each.result() for each in (done.pop(), *done, *jobs)]

    assert asyncio.run(agent()) == [*range(9)] * 2
    assert journal.replay("last").verdict == "match"
