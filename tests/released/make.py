"""Writes the fixtures that the installed Runback's format does not have yet, beside this file.

    python -m tests.released.make

Run it with the released version of Runback installed, and with PostgreSQL's programs. It makes:

    format-N/           a SQLite store and a bundle of ordinary runs
    format-N/errors/    the same, of runs that hold Runback's own exceptions, and of the demo
    format-N/postgres/  a dump of a PostgreSQL store that holds both sets of runs
    format-N/judged/    from format 2 on, a store and a bundle with scores, a sweep and a gate
"""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import chdir, contextmanager
from pathlib import Path

import runback
from runback.store import open_store
from runback.store.schema import MIGRATIONS
from tests.released.contents import DUMPED_SCHEMA, contents
from tests.support import postgres
from tests.support.server import Reply, Server, completion

HERE = Path(__file__).parent.resolve()
PLACE = Path("/tmp/shop")
"""Runs record their folder, so it has a name that says nothing about the machine."""

SETTINGS = """
[tools.close_account]
approval = true
"""
LIMITED_SCOPES = """
[authority]
scopes = ["orders:*"]
"""
TRACE = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Good day"}]


def answer(request):
    if request.json["messages"][0]["content"] == "Take your time":
        time.sleep(1)
    if not request.json.get("stream"):
        return completion(f"Answer {len(request.json['messages'])}")
    deltas = ({"choices": [{"index": 0, "delta": {"content": word}}]} for word in ("Good", " day"))
    events = [f"data: {data}\n\n".encode() for data in (*map(json.dumps, deltas), "[DONE]")]
    return Reply(iter(events), headers={"content-type": "text/event-stream"})


class Shop:
    """Runs `runback` commands on one store, with none of this machine's environment."""

    def __init__(self, store, model_url):
        self.store = store
        self.journal = runback.Journal(store)
        self._environment = {
            "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.defpath]),
            "OPENAI_BASE_URL": model_url,
            "SHOP_API_KEY": "made-up-key-0001",
            "RUNBACK_STORE": store,
        }

    def run(self, *words, **variables):
        command = [sys.executable, "-m", "runback", *words]
        subprocess.run(command, env=self._environment | variables, stdin=subprocess.DEVNULL)

    def record(self, id, agent, *options, **variables):
        self.run("record", "--id", id, *options, "--", "python", "agents.py", agent, **variables)


@contextmanager
def open_shop(store=str(PLACE / ".runback")):
    (PLACE / "work").mkdir(parents=True)
    try:
        with chdir(PLACE), Server() as model:
            shutil.copy(HERE / "agents.py", ".")
            Path("trace.json").write_text(json.dumps(TRACE))
            Path("work/notes.txt").write_text("first\n")
            model.answer = answer
            yield Shop(store, model.url)
    finally:
        shutil.rmtree(PLACE)


def add_ordinary_runs(shop):
    Path("runback.toml").write_text(SETTINGS)
    for agent in ("values", "stream", "race"):
        shop.record(agent, agent)
    for id in ("support", "rolled-back", "erased"):
        shop.record(id, "support", "--tag", f"ticket={id}", "--identity", "support-bot")
    change = "--at", "get_policy", "--result", '{"days": 30}'
    shop.run("fork", "support", *change)
    shop.run("cohort", "--tag", "ticket=support", *change, "--check", "true", "--yes")
    shop.run("rollback", "rolled-back", "--to", "known", "--yes")
    shop.run("resume", "rolled-back")
    shop.record("cut-stream", "stream", CRASH="1")
    for id in ("crashed", "resumed"):
        shop.record(id, "pay", CRASH="1")
    shop.run("resume", "resumed")
    for id in ("waiting", "approved"):
        shop.record(id, "close")
    shop.run("approve", "approved", "close_account", "--by", "on-call")
    shop.run("resume", "approved")
    shop.record("edit", "edit", "--workspace", "work")
    shop.record("order", "order", "--group", "order-17")
    shop.record("ship", "ship")
    shop.run("import", "trace.json")

    journal = shop.journal
    journal.note("support", by="on-call", wrong="14 days", found="a fork", change="the policy")
    journal.pin("support")
    journal.erase(["erased"])


def add_runs_with_errors(shop):
    Path("runback.toml").write_text(SETTINGS + LIMITED_SCOPES)
    shop.record("denied", "denied")
    shop.record("denied-crashed", "denied", PAY="1", CRASH="1")
    for id in ("rejected", "rejected-waiting"):
        shop.record(id, "rejected")
        reason = "--reason", "the account is in use"
        shop.run("reject", id, "close_account", "--by", "on-call", *reason)
    shop.run("resume", "rejected")
    shop.run("record", "--id", "hung-up", "--", "sh", "-c", "python agents.py impatient")
    shop.record("abandoned", "abandoned", HOTEL_IS_DOWN="1")
    shop.record("undo-failed", "hotel")
    shop.run("rollback", "undo-failed", "--yes", HOTEL_IS_DOWN="1")
    shop.record("irreversible", "letter")
    shop.run("rollback", "irreversible", "--yes", "--partial")
    shop.run("record", "--id", "demo", "--", "python", "-m", "runback.demo.agent")


def add_judged_runs(shop):
    shop.record("support", "support")
    shop.run("score", "support", "tone=curt", "--by", "on-call", "--reason", "no greeting")
    shop.run("score", "support", "correct=fail", "--by", "on-call", "--step", "refund")
    shop.run("sweep", "support", "--at", "refund", "--faults", "lost_answer,die_after")
    identity = "-c", "user.name=shop", "-c", "user.email=shop@example.com"
    for words in (["init"], ["add", "agents.py"], [*identity, "commit", "-m", "Add the agent"]):
        subprocess.run(["git", *words], check=True)
    shop.run("gate", "--base", "HEAD", "--check", 'called("refund")', "--yes")


def write_contents(shop, target):
    """Also takes this machine's name out of the leases, which have all ended."""
    database = open_store(shop.store).database
    database.write([("UPDATE runs SET owner = 'shop 1 1' WHERE owner <> ''", ())])
    database.compact(is_erasure=True)
    target.mkdir(parents=True)
    lines = (f"{json.dumps(line)}\n" for line in contents(shop.journal))
    (target / "contents.jsonl").write_text("".join(lines))


def make_store_and_bundle(target, add_runs):
    with open_shop() as shop:
        add_runs(shop)
        write_contents(shop, target)
        shop.journal.export(shop.journal.runs(), target / "runs.runback", files=True)
        open_store(shop.store).database.close()
        shutil.copytree(shop.store, target / "store", ignore=lambda *_: [".gitignore"])


def make_dump(target):
    with postgres.Cluster() as cluster:
        with open_shop(postgres.with_schema(cluster.url, DUMPED_SCHEMA)) as shop:
            add_ordinary_runs(shop)
            add_runs_with_errors(shop)
            write_contents(shop, target)
        options = "--inserts", "--no-owner", "--no-privileges", f"--schema={DUMPED_SCHEMA}"
        command = [postgres.binaries() / "pg_dump", *options, cluster.url]
        lines = subprocess.check_output(command, text=True).splitlines()
    # The comments name the server's build, and only psql understands a backslash command.
    statements = [line for line in lines if line and not line.startswith(("--", "\\"))]
    (target / "dump.sql").write_text("".join(f"{line}\n" for line in statements))


def main():
    target = HERE / f"format-{len(MIGRATIONS)}"
    if not target.exists():
        make_store_and_bundle(target, add_ordinary_runs)
    if not (target / "errors").exists():
        make_store_and_bundle(target / "errors", add_runs_with_errors)
    if not (target / "postgres").exists():
        make_dump(target / "postgres")
    if not (target / "judged").exists():
        make_store_and_bundle(target / "judged", add_judged_runs)


if __name__ == "__main__":
    main()
