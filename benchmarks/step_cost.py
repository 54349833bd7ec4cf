"""The processor's work for one step, in two measures that a busy machine does not change.

`python benchmarks/step_cost.py` counts the Python calls into Runback. With `effects N` or `turns N`
it only records that many, for an instruction counter such as callgrind.
"""

import http.server
import os
import sys
import tempfile
import threading

import runback

PACKAGE = os.path.dirname(runback.__file__)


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


class StandIn(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("content-length", "2")
        self.end_headers()
        self.wfile.write(b"{}")

    def log_message(self, *_):
        pass


def calls_in_third(take_step):
    """Each resumption of a coroutine or a generator counts as a call."""
    calls = []

    def count(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(PACKAGE):
            calls.append(frame.f_code)

    take_step(1)
    take_step(2)
    sys.setprofile(count)
    take_step(3)
    sys.setprofile(None)
    return len(calls)


def count_calls():
    import httpx

    server = http.server.HTTPServer(("127.0.0.1", 0), StandIn)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    counts = {}

    def recorded():
        counts["a recorded effect"] = calls_in_third(lambda n: refund(f"A{n}", n))

    def replayed():
        with httpx.Client(base_url=f"http://127.0.0.1:{server.server_port}") as client:
            counts["a replayed GET"] = calls_in_third(lambda n: client.get(f"/{n}"))

    runback.agent(recorded)()
    runback.agent(replayed)()
    runback.Journal().replay("last").require_match()
    for name, count in counts.items():
        print(f"{name}: {count} calls")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["RUNBACK_STORE"] = folder
        if len(sys.argv) == 3:
            {"effects": effects, "turns": turns}[sys.argv[1]](int(sys.argv[2]))
        else:
            count_calls()
