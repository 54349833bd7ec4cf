"""An agent with all that a timeline can show: desk.py (refund | question | crash)"""

import asyncio
import itertools
import json
import os
import sys
from pathlib import Path

import runback

ATTEMPTS = itertools.count()


def write_down(line):
    with open("ledger", "a") as ledger:
        ledger.write(f"{line}\n")


@runback.step
async def look_up(source: str, seconds: float) -> dict:
    await asyncio.sleep(seconds)
    return {"source": source, "found": True}


@runback.agent
async def researcher(topic: str) -> list:
    return [await look_up(f"{topic} {part}", 0.02) for part in ("archive", "today")]


@runback.step
def get_rate() -> float:
    if next(ATTEMPTS) == 0:
        raise TimeoutError("the bank did not answer")
    return 1.1


@runback.effect(undo=lambda call: write_down("released"))
def reserve(item: str) -> str:
    write_down("reserved")
    Path("files/notes.txt").write_text(item)
    return "R-1"


@runback.effect(undo=lambda call: write_down("taken back"))
def refund(order_id: str, cents: int) -> dict:
    write_down(f"refunded {cents}")
    return {"refunded_cents": cents}


@runback.effect
def send_mail(to: str) -> str:
    os._exit(9)


async def settle_ticket():
    state = runback.checkpoint("start", {"found": [], "cents": 0})
    state["found"] = await asyncio.gather(researcher("orders"), researcher("payments"))
    try:
        get_rate()
    except TimeoutError:
        get_rate()
    state = runback.checkpoint("researched", {**state, "cents": 24900})
    reserve("headphones")
    print(json.dumps(refund("A-1042", state["cents"])))


if __name__ == "__main__":
    match sys.argv[1]:
        case "refund":
            asyncio.run(settle_ticket())
        case "question":
            print(runback.ask("Which address should the parcel go to?"))
        case "crash":
            print(send_mail("customer@example.com"))
