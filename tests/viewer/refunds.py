"""An agent that looks up a policy, asks a model what to refund, and retries: refunds.py ORDER"""

import json
import os
import signal
import sys
from pathlib import Path
from urllib.request import Request, urlopen

import runback


@runback.step
def policy(order):
    return {"percent": 100}


@runback.effect(simulate=lambda cents: "refunded")
def refund(cents):
    with open("ledger", "a") as ledger:
        print(cents, file=ledger)
    return "refunded"


def ask(order):
    messages = [
        {"role": "system", "content": "Refund what is due.\n"},
        {"role": "user", "content": json.dumps({"order": order, **policy(order)})},
    ]
    body = json.dumps({"model": "small", "messages": messages}).encode()
    address = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
    with urlopen(Request(address, body, {"content-type": "application/json"})) as reply:
        return int(json.load(reply)["choices"][0]["message"]["content"])


if __name__ == "__main__":
    if Path("stubborn").exists():
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    cents = ask(sys.argv[1])
    for _ in range(2):
        try:
            print(refund(cents), cents)
            break
        except TimeoutError:
            continue
