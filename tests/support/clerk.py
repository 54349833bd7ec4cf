"""An agent that writes files and a database outside its steps, in all the usual ways.

It kills itself with SIGKILL at the point that KILL_AT names, or when it passes that many points.
"""

import csv
import json
import os
import signal
import sqlite3
import tempfile
import threading
from pathlib import Path

import runback

KILL_AT = os.environ.get("KILL_AT", "")
# A counter would be the agent's memory, which a resume restores. This one starts anew each time.
_points_left = threading.Semaphore(int(KILL_AT) - 1 if KILL_AT.isdigit() else 10**6)


def point(name):
    if name == KILL_AT or not _points_left.acquire(blocking=False):
        os.kill(os.getpid(), signal.SIGKILL)


counter = Path("counter.txt")
started = int(counter.read_text()) + 1 if counter.exists() else 1
counter.write_text(str(started))
point("counted")

database = sqlite3.connect("ledger.db")
database.execute("CREATE TABLE entries (id INTEGER PRIMARY KEY, name TEXT UNIQUE)")
database.execute("CREATE TABLE IF NOT EXISTS payments (name TEXT)")
uncommitted = sqlite3.connect("batch.db")
uncommitted.execute("CREATE TABLE IF NOT EXISTS turns (turn INTEGER)")

held = open("held.txt", "a")  # noqa: SIM115
held.write("start\n")
output = open("output.csv", "w", newline="")  # noqa: SIM115
table = csv.writer(output)
table.writerow(["turn", "paid"])
os.mkdir("notes")
scratch = tempfile.mkdtemp()
point("opened")


@runback.step
def think(turn, paid, run, folder):
    point(f"think {turn}")
    Path(folder, f"thought-{turn}").touch()
    return f"order {turn}"


@runback.effect(idempotent=True)
def pay(name):
    point(f"pay {name}")
    database.execute("INSERT INTO payments VALUES (?)", (name,))
    database.commit()
    held.write(f"paid {name}\n")


ids = []
for turn in range(3):
    [(paid,)] = database.execute("SELECT count(*) FROM payments")
    name = think(turn, paid, started, scratch)
    if not database.execute("SELECT name FROM payments WHERE name = ?", (name,)).fetchall():
        pay(name)
    point(f"paid {turn}")
    with open("ledger.txt", "a") as ledger:
        ledger.write(f"{name}\n")
    point(f"appended {turn}")
    with database:
        ids.append(database.execute("INSERT INTO entries (name) VALUES (?)", (name,)).lastrowid)
        point(f"inserted {turn}")
    point(f"committed {turn}")
    uncommitted.execute("INSERT INTO turns VALUES (?)", (turn,))
    print("turn", turn, file=held, flush=True)
    point(f"flushed {turn}")
    table.writerow([turn, paid])
    Path("notes/next.json").write_text(json.dumps(ids))
    point(f"drafted {turn}")
    os.replace("notes/next.json", "notes/ids.json")
    point(f"done {turn}")

uncommitted.commit()
point("finished")
Path("thoughts.txt").write_text(" ".join(sorted(os.listdir(scratch))))
held.close()
output.close()
