import asyncio
import dataclasses
import datetime
import logging
import pickle
import random
import secrets
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from random import choice
from time import monotonic
from uuid import uuid4

import httpx
import openai
import pydantic
import pytest

import runback
from runback.capture.stdlib import time_and_random
from tests.support.server import Reply, completion

send = runback.step(name="send")(lambda value: None)


@dataclasses.dataclass
class Ticket:
    id: uuid.UUID = dataclasses.field(default_factory=uuid4)


class Event(pydantic.BaseModel):
    at: datetime.datetime = pydantic.Field(default_factory=lambda: datetime.datetime.now())
    id: uuid.UUID = pydantic.Field(default_factory=uuid4)


def readings():
    deck = list(range(20))
    random.shuffle(deck)
    return [
        *(time.time(), time.time_ns(), monotonic(), time.perf_counter()),
        *(datetime.datetime.now(), datetime.datetime.now(datetime.UTC), datetime.datetime.today()),
        *(random.random(), random.randint(0, 10**9), choice(range(10**9)), deck, random.gauss()),
        *(random.Random().random(), secrets.token_hex(), uuid4(), uuid.uuid1(), Ticket(), Event()),
    ]


def test_clock_and_chance_are_as_they_were_and_take_no_step_numbers(journal):
    agent = runback.agent(lambda: send(readings()))
    agent()
    assert len(journal.show("last").steps) == 1
    assert journal.replay("last").first_mismatch is None
    fork = journal.fork("last", at=1, result=1)
    assert journal.show(fork.id, 1).input == journal.show("last", 1).input
    assert journal.replay(fork.id).verdict == "match"


def test_the_date_is_the_recorded_one_however_it_is_asked_for(journal, monkeypatch):
    dates = lambda: [str(date.today()), time.strftime("%Y"), time.gmtime().tm_year]  # noqa: E731
    runback.agent(lambda: None)()
    with monkeypatch.context() as then:
        then.setattr(time.time, "_original", lambda: 1e9)
        then.setattr(time_and_random, "_time", lambda: 1e9)
        assert runback.agent(dates)()[1:] == ["2001", 2001]
    assert journal.replay("last").outcome["value"][0].startswith("2001-09")


def test_outside_a_run_nothing_has_changed():
    runback.agent(lambda: None)()
    assert type(datetime.datetime.now()) is datetime.datetime
    assert abs(datetime.datetime.now().timestamp() - time.time()) < 60
    assert logging.Formatter("%(asctime)s").format(logging.makeLogRecord({})).startswith("2")
    assert random.Random(1).random() == 0.13436424411240122
    for function in (time.time, time.sleep, random.random):
        assert pickle.loads(pickle.dumps(function)) is function


@pytest.mark.parametrize("logs", [(True, False), (False, True)])
def test_a_logger_that_draws_ids_does_not_shift_the_agents(journal, logs):
    def log():
        return uuid4()

    def agent(logs):
        return runback.agent(lambda: [(logs and log(), send(uuid4()))[1] for _ in range(3)])

    agent(logs[0])()
    assert journal.replay("last", agent=agent(logs[1])).verdict == "match"


def test_each_task_gets_its_own_readings(journal):
    @runback.agent
    def agent():
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(lambda _: (time.sleep(0.001), uuid4()), range(12)))

    agent()
    assert journal.replay("last").verdict == "match"


def test_timers_still_fire_while_the_clock_is_the_recorded_one(journal):
    @runback.agent
    async def agent():
        start = time.time()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.sleep(60), 0.01)
        return time.time() - start

    asyncio.run(agent())
    assert journal.replay("last").verdict == "match"


def test_past_its_last_reading_a_clock_runs_on_from_there(journal, monkeypatch):
    def agent(extra):
        return runback.agent(lambda: [time.monotonic() for _ in range(1 + extra)])

    runback.agent(lambda: None)()
    with monkeypatch.context() as then:
        then.setattr(time.monotonic, "_original", lambda: -5000.0)
        agent(0)()
    first, second = journal.replay("last", agent=agent(1)).outcome["value"]
    assert first == -5000 <= second < -4000


@pytest.mark.slow
def test_what_was_typed_or_piped_is_a_step(cli, write, journal):
    write("ask.py", "import sys\nprint(input('Name? ').upper(), sys.stdin.read())")
    assert cli("record", "python", "ask.py", input="a\nb").stdout == "Name? A b\n"
    steps = journal.show("last").steps
    assert [(step.kind, step.output) for step in steps] == [("human", "a"), ("human", "b")]
    assert cli("replay", "last", "--strict", input="").stdout == "Name? A b\n"
    assert cli("fork", "last", "--at", "input", "--result", '"z"', input="").stdout == "Z b\n"


@pytest.mark.parametrize("is_async", [False, True])
def test_a_retry_replays_without_its_wait(journal, server, is_async):
    replies = iter([Reply({}, 503), completion("hi")])
    server.answer = lambda request: next(replies)
    pause = [0]
    ask = {"model": "m", "messages": [{"role": "user", "content": "hi"}]}

    def agent():
        while httpx.post(f"{server.url}/chat/completions", json=ask).is_error:
            time.sleep(pause[0])

    async def async_agent():
        async with openai.AsyncOpenAI(base_url=server.url, api_key="k") as client:
            client._calculate_retry_timeout = lambda *_, **__: pause[0]
            await client.chat.completions.create(**ask)

    asyncio.run(runback.agent(async_agent)()) if is_async else runback.agent(agent)()
    pause[0] = 10**7  # Months: the test ends only if the wait is skipped.
    assert journal.replay("last").verdict == "match"


@pytest.mark.parametrize("read", ["list(sys.stdin)", "sys.stdin.buffer.read()"])
def test_standard_input_is_recorded_however_it_is_read(cli, write, read):
    write("ask.py", f"import sys\nprint({read})")
    printed = cli("record", "python", "ask.py", input="a\nb").stdout
    assert "b" in printed
    assert cli("replay", "last", "--strict", input="").stdout == printed


def test_runback_keeps_its_own_reads_of_the_clock_to_itself(journal):
    runback.agent(lambda: runback.step(int)("1"))()
    assert journal.show("last")._recording.readings == []
    fork = journal.show(journal.fork("last", at=1, result=2).id)
    assert fork.steps[0].started > fork.started
