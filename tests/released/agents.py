"""The agents whose runs are checked in. Add to them, and change none: their runs must replay.

python agents.py NAME
"""

import asyncio
import dataclasses
import datetime
import decimal
import enum
import os
import random
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

import httpx

import runback


class Tier(enum.Enum):
    GOLD = "gold"


@dataclasses.dataclass
class Order:
    id: str
    total: decimal.Decimal
    tier: Tier
    placed: datetime.datetime


@runback.step
def find_order(id):
    if id != "A-1":
        raise KeyError(id)
    placed = datetime.datetime(2026, 3, 1, 9, 30, tzinfo=datetime.UTC)
    return Order(id, decimal.Decimal("249.00"), Tier.GOLD, placed)


@runback.step
def get_policy():
    return {"days": 14}


@runback.step
def echo(value):
    return value


@runback.effect(undo=lambda call: print("taken back"), simulate=lambda cents: {"refunded": cents})
def refund(cents):
    return {"refunded": cents}


@runback.effect
def close_account(id):
    return f"closed {id}"


@runback.effect(idempotent=True)
def charge(cents):
    if os.environ.get("CRASH"):
        os.kill(os.getpid(), signal.SIGKILL)
    return cents


def completions():
    return f"{os.environ['OPENAI_BASE_URL']}/chat/completions"


def ask(messages):
    answer = httpx.post(completions(), json={"model": "stand-in-1", "messages": messages})
    messages.append(answer.json()["choices"][0]["message"])


def support():
    messages = [{"role": "user", "content": f"Refund A-1. It is {time.time():.0f}."}]
    ask(messages)
    try:
        find_order("B-2")
    except KeyError:
        order = find_order("A-1")
    days = runback.checkpoint("known", get_policy())["days"]
    messages.append({"role": "user", "content": f"{order.tier.value}, {order.total}, {days} days"})
    ask(messages)
    print(refund(int(order.total) * days), uuid.uuid4(), random.random())


def values():
    odd = (2**80, float("inf"), 1j, b"\x00\xff", {(1, 2): frozenset({3})}, "é\ud800", Path("a/b"))
    assert echo(odd) == odd
    assert len(echo("large " * 60_000)) == 360_000
    echo({"key": os.environ.get("SHOP_API_KEY")})
    history = []
    for turn in range(12):
        history.append(f"turn {turn} " * 2500)
        echo(history)
    print(subprocess.run(["echo", "hello"], capture_output=True, check=True).stdout)


def stream():
    body = {"model": "stand-in-1", "messages": [{"role": "user", "content": "Hi"}], "stream": True}
    with httpx.stream("POST", completions(), json=body) as answer:
        for line in answer.iter_lines():
            print(line)
            if os.environ.get("CRASH"):
                os.kill(os.getpid(), signal.SIGKILL)


def race():
    @runback.step(name="wait")
    async def wait(seconds):
        return await asyncio.sleep(seconds, seconds)

    async def main():
        for next_done in asyncio.as_completed([asyncio.create_task(wait(s)) for s in (0.3, 0.01)]):
            print(await next_done)

    asyncio.run(main())


def pay():
    print(charge(get_policy()["days"]))


def close():
    print(close_account(find_order("A-1").id))


def edit():
    @runback.effect(name="append", undo="workspace")
    def append(text):
        Path("work/notes.txt").write_text(Path("work/notes.txt").read_text() + text)

    append("second\n")
    print(Path("work/notes.txt").read_text())


def order():
    @runback.effect(name="send", undo=lambda call: None)
    def send():
        Path("queue").write_text(runback.current().give())

    send()


def ship():
    @runback.step(name="receive")
    def receive():
        runback.current().take(Path("queue").read_text())

    receive()
    refund(1)


@runback.effect(scope="accounts:delete")
def delete_account(id):
    return f"deleted {id}"


def cancel_booking(call):
    if os.environ.get("HOTEL_IS_DOWN"):
        raise ConnectionError("the hotel does not answer")


@runback.effect(undo=cancel_booking)
def book(room):
    return f"booked {room}"


@runback.effect(settle=lambda call: "sent")
def send_letter():
    raise TimeoutError("the post office does not answer")


def denied():
    try:
        delete_account("A-1")
    except runback.Denied:
        print("denied")
    runback.checkpoint("denied")
    refund(1)
    if os.environ.get("PAY"):
        print(charge(1))


def rejected():
    try:
        close_account("A-1")
    except runback.Denied as denial:
        print("rejected:", "the account is in use" in str(denial))


def impatient():
    """Runs behind the proxy, and gives up on its first request."""
    body = {"model": "stand-in-1", "messages": [{"role": "user", "content": "Take your time"}]}
    try:
        httpx.post(completions(), json=body, timeout=0.5)
    except httpx.ReadTimeout:
        print("gave up")
        time.sleep(1)
    ask([{"role": "user", "content": "Be quick"}])


def hotel():
    book("suite")


def letter():
    try:
        send_letter()
    except TimeoutError:
        print("no word of the letter")


def abandoned():
    with runback.attempt() as attempt:
        hotel()
        letter()
        attempt.abandon()
    print(attempt.left)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
