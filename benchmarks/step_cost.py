"""The processor's work for one step, in two measures that a busy machine does not change.

`python benchmarks/step_cost.py` counts the Python calls of a step. With `effects N` or `turns N`
it only records that many, for an instruction counter such as callgrind.
"""

import os
import sys
import tempfile

import runback


@runback.effect
def refund(order, cents):
    return {"ok": True, "order": order}


@runback.step(kind="model")
def ask(messages):
    return {"role": "assistant", "content": "word " * 40 + str(len(messages))}


@runback.step
def look(n):
    return {"n": n, "text": "x" * 300}


@runback.agent
def effects(count):
    for n in range(count):
        refund(f"A{n}", n)


@runback.agent
def turns(count):
    messages = []
    for n in range(count):
        messages += [ask(messages), {"role": "tool", "content": str(look(n))}]


def calls_in_third(take_step):
    """Calls into libraries count, and so does each resumption of a coroutine or a generator."""
    calls = []

    def count(frame, event, _):
        if event == "call":
            calls.append(frame.f_code)

    take_step(1)
    take_step(2)
    sys.setprofile(count)
    take_step(3)
    sys.setprofile(None)
    return len(calls)


def count_calls():
    messages = [{"role": "user", "content": f"{n} {'word ' * 100}"} for n in range(10)]

    @runback.agent
    def agent():
        history = list(messages)
        model = calls_in_third(lambda n: history.append(ask(history)))
        effect = calls_in_third(lambda n: refund(f"A{n}", n))
        counts.append((model, effect))

    counts = []
    agent()
    runback.Journal().replay("last").require_match()
    for way, (model, effect) in zip(("recorded", "replayed"), counts, strict=True):
        print(f"a {way} model step: {model} calls")
        print(f"a {way} effect: {effect} calls")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["RUNBACK_STORE"] = folder
        if len(sys.argv) == 3:
            {"effects": effects, "turns": turns}[sys.argv[1]](int(sys.argv[2]))
        else:
            count_calls()
