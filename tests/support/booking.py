"""A loopback stand-in for a booking service, and ways to kill the agent that uses it."""

import json
import os
import signal
import sys
from collections import Counter
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"
KINDS = ["flight", "hotel", "payment", "email"]


class Service:
    """Only flights, payments and cancellations honour a key. Anything else happens each time."""

    def __init__(self):
        self.log = []

    def __call__(self, request):
        from tests.support.server import Reply

        _, kind, *rest = request.path.split("/")
        if kind == "quotes":
            return {"cents": 900}
        if kind == "bookings":
            made = [kind for kind, key, _ in self.log if key == rest[0]]
            return {"kind": made[0]} if made else Reply({}, 404)
        self.log.append((kind, request.headers["idempotency-key"], request.json.get("of")))
        return {"kind": kind}

    def made(self):
        """Each effect as often as it really took place."""
        unique = Counter(self.log)
        keyed = ("flight", "payment", "cancel")
        return [entry for entry, n in unique.items() for _ in range(1 if entry[0] in keyed else n)]

    def cancelled(self):
        kinds = {key: kind for kind, key, _ in self.log}
        return [kinds[of] for kind, _, of in self.made() if kind == "cancel" and of in kinds]


def die_at(boundary):
    """`kill -9` just before or just after a write to the store, counting both from 1. Every request
    to the service lies between two of those."""
    from runback.store.sqlite import SQLite

    write, passed = SQLite.write, iter(range(1, 10**6))

    def pass_one():
        if next(passed) == boundary:
            os.kill(os.getpid(), signal.SIGKILL)

    def counted(database, statements):
        pass_one()
        write(database, statements)
        pass_one()

    SQLite.write = counted


def serve():
    """Does each order on standard input in a process of its own, forked to save the imports."""
    import booking

    import runback

    # Without its look-up, an interrupted email has to be settled by a person.
    booking.send_email = runback.effect(booking.send_email.__wrapped__)
    runback.agent(store="warm")(lambda: None)()
    journal = runback.Journal()
    for line in sys.stdin:
        action, run, boundary = json.loads(line)
        if child := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
            continue
        code = 1
        try:
            die_at(boundary)
            if action == "run":
                booking.trip.with_options(id=run)("Lisbon")
            else:
                journal.rollback(run, to="quoted", partial=True)
            code = 0
        except runback.Waiting:
            code = 75
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(code)


if __name__ == "__main__":
    sys.path[0] = str(EXAMPLES)
    serve()
