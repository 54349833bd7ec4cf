"""Everything that can be done to a run, in random order and under crashes, against the promises.

A comment gives the number of the promise that an assertion holds:

 1. What the agent was handed is on disk, and so is the intent of each effect that started.
 2. A replay runs no step's body.
 3. A changed, extra or missing step is reported.
 4. A fork performs no effect.
 5. An effect is repeated only under its key, or once settled.
 6. History is append-only, and the chain can be verified after pruning.
 7. A writer that was superseded starts no other step.
 8. An approval covers one step with exactly those arguments, once.
 9. Reading executes nothing, and a run from a bundle needs a typed command.
10. The agent is handed what the step returned.

RUNBACK_PROMISE_SEEDS sets how many orders are tried on each store.
"""

import os
import random
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

import runback

POLICY = "[tools.pay]\napproval = true\n"
SEEDS = int(os.environ.get("RUNBACK_PROMISE_SEEDS", 2))


class Shop:
    """A stand-in for the world, which remembers each effect under its key. Only `book` and the
    undos honour a key: a second `pay` is a second payment."""

    def __init__(self):
        self.reads, self.made, self.undone = 0, [], set()
        self.handed, self.edit, self.meanwhile = set(), None, []

        @runback.step
        def quote():
            self.reads += 1
            return self.reads

        def act(name, amount):
            made = runback.current().id, name, runback.current().key, amount
            self.made += [made] * (name == "pay" or made not in self.made)
            while self.meanwhile:
                self.meanwhile.pop()(runback.current().id)
            return amount

        def undo(call):
            self.undone.add(call.key)

        book = runback.effect(name="book", idempotent=True, undo=undo)(lambda n: act("book", n))
        pay = runback.effect(name="pay", undo=undo)(lambda amount: act("pay", amount))

        def take(step, *arguments):
            reads, answer = self.reads, step(*arguments)
            assert self.reads == reads or step is not quote or answer == self.reads  # 10
            self.handed.add((runback.current().id, answer))
            return answer

        @runback.agent
        def trip():
            price = take(quote)
            if self.edit != "missing":
                take(book, price + (self.edit == "changed"))
            runback.checkpoint("booked", [price])
            with suppress(runback.Denied):
                take(pay, price)
            if self.edit == "extra":
                take(book, price)
            return take(quote)

        self.trip = trip

    def state(self):
        return self.reads, list(self.made), set(self.undone)

    def standing(self, run):
        return [name for of, name, key, _ in self.made if of == run and key not in self.undone]


class Machine:
    def __init__(self, journal, seed, folder):
        self.journal, self.chance, self.folder = journal, random.Random(seed), folder
        self.shop, self.approved, self.links, self.seen = Shop(), Counter(), {}, Counter()

    def some(self, *statuses, forks=False):
        runs = [run for run in self.journal.runs() if forks or not run.parent]
        runs = [run for run in runs if not statuses or (run.status in statuses and is_whole(run))]
        return self.chance.choice(runs) if runs else None

    @contextmanager
    def maybe_crashing(self):
        """From one write on none succeeds, and that one may have landed."""
        database, left = self.journal._store.database, [self.chance.randrange(1, 25)]
        write, lands = database.write, self.chance.random() < 0.5

        def dying(statements):
            left[0] -= 1
            if left[0] > 0 or (left[0] == 0 and lands):
                write(statements)
            if left[0] <= 0:
                raise runback.Error("crash")

        database.write = dying
        try:
            yield
        except runback.Error:
            if left[0] > 0:
                raise
        finally:
            del database.write
            self.end_leases()
            self.seen["crash"] += left[0] <= 0

    def end_leases(self):
        self.journal._store.database.write([("UPDATE runs SET expires = 0", ())])

    def record(self):
        with self.maybe_crashing(), suppress(runback.Waiting):
            self.shop.trip()

    def supersede(self):
        """Another writer takes a run over while the first is in the middle of an effect."""
        then = []

        def take_over(run):
            self.end_leases()
            with ThreadPoolExecutor() as elsewhere:
                resumed = elsewhere.submit(self.journal.resume, run, agent=self.shop.trip).result()
            then.extend([run, self.shop.state(), resumed._recording.link])

        self.shop.meanwhile.append(take_over)
        with pytest.raises(runback.Error, match=r"another process|taken over"):
            self.shop.trip()
        run, *state = then
        assert state == [self.shop.state(), self.journal.show(run)._recording.link]  # 7
        self.seen["superseded"] += 1

    def resume(self):
        run = self.some("waiting", "interrupted", "stopped", "rolled_back")
        if run and not run._recording.timeline.is_rolling_back:
            with self.maybe_crashing():
                resumed = self.journal.resume(run, agent=self.shop.trip)
                assert resumed.status in ("ok", "waiting")
                self.seen[f"resumed {resumed.status}"] += 1

    def settle(self, step):
        made = [amount for *_, key, amount in self.shop.made if key == step.facts["key"]]
        self.journal.settle(step.run, step.number, made[0] if made else runback.NOT_DONE)
        self.seen["settled"] += 1

    def decide(self):
        for request in self.journal.inbox()[:1]:
            step = self.journal.show(request.run, request.step)
            if request.needs == "settle":
                self.settle(step)
            elif request.needs == "undo":
                assert self.journal.rollback(step.run, agent=self.shop.trip).status == "done"
            elif self.chance.random() < 0.2:
                self.journal.reject(step.run, step.number, by="on-call", reason="no")
                self.seen["rejected"] += 1
            else:
                amount = self.chance.choice([step.input["amount"], -1])
                self.journal.approve(step.run, step.number, by="on-call", args={"amount": amount})
                self.approved[step.run, amount] += 1
                self.seen["approved"] += 1

    def roll_back(self):
        if run := self.some("ok", "waiting", "interrupted"):
            with self.maybe_crashing():
                report = self.journal.rollback(run, to=0, agent=self.shop.trip)
                if doubts := [fate for fate in report.effects if fate.status == "unknown"]:
                    assert (report.status, doubts[0].name) == ("incomplete", "pay")
                    self.settle(self.journal.show(run.id, doubts[0].step))
                    report = self.journal.rollback(run, agent=self.shop.trip)
                assert (report.status, self.shop.standing(run.id)) == ("done", [])
                self.seen["rolled back"] += 1

    def replay(self):
        if run := self.some(forks=True):
            before = self.shop.state()
            verdict = self.journal.replay(run, agent=self.shop.trip).verdict
            assert self.shop.state() == before  # 2
            if run._recording.timeline.rollback:
                assert verdict != "drift", summary(run)
            else:
                is_complete = run.status == "ok" and is_whole(run)
                assert verdict == ("match" if is_complete else "unverifiable"), summary(run)
            self.seen[verdict] += 1

    def replay_edited(self):
        runs = [run for run in self.journal.runs() if run.status == "ok" and is_whole(run)]
        if runs := [run for run in runs if not run.parent]:
            before, self.shop.edit = self.shop.state(), self.chance.choice(EDITS)
            replay = self.journal.replay(self.chance.choice(runs), agent=self.shop.trip)
            assert (replay.verdict, replay.first_mismatch.reason) == ("drift", self.shop.edit)  # 3
            assert self.shop.state() == before  # 2
            self.shop.edit = None
            self.seen["drift"] += 1

    def fork(self):
        if run := self.some("ok", forks=True):
            before = self.shop.state()
            step = self.chance.choice(
                [s for s in run.steps if s.name == "quote" and not s.is_lapsed]
            )
            with self.maybe_crashing():
                fork = self.journal.fork(run, at=step.number, result=-7, agent=self.shop.trip)
                assert fork.first_mismatch is None
                self.seen["forked"] += 1
            assert self.shop.state()[1:] == before[1:]  # 4

    def prune(self):
        if run := self.some(forks=True):
            with self.maybe_crashing():
                if self.chance.random() < 0.8:
                    self.journal.erase(run)
                else:
                    self.journal.prune(content="0s")
                self.seen["pruned"] += 1

    def export(self):
        if run := self.some(forks=True):
            other = runback.Journal(self.folder / f"other-{self.chance.random()}")
            before = self.shop.state()
            self.journal.export(run, self.folder / "run.runback")
            other.import_(self.folder / "run.runback")
            if is_whole(run):
                assert other.describe(run.id)["steps"] == self.journal.describe(run)["steps"]
            else:
                # What a pruned run still holds for its forks stays behind.
                ours, theirs = ([s.status for s in r.steps] for r in (run, other.show(run.id)))
                assert ours == theirs
            with suppress(runback.Error):
                assert other.replay(run.id).verdict == "unverifiable"  # 9
            assert self.shop.state() == before  # 9
            other._store.database.close()
            self.seen["exported"] += 1

    def verify(self):
        paid = Counter((run, amount) for run, name, _, amount in self.shop.made if name == "pay")
        assert paid <= self.approved  # 8
        assert len(self.shop.made) == len({key for _, _, key, _ in self.shop.made})  # 5
        store = self.journal._store
        for run in self.journal.runs():
            if run.kept in ("content", "hashes"):
                links = [row.link for row in store.entries(store.run(run.id).key)]
                assert links[: len(earlier := self.links.get(run.id, []))] == earlier  # 6
                self.links[run.id] = links
                keys = {key for of, _, key, _ in self.shop.made if of == run.id}
                assert keys <= {step.facts.get("key") for step in run.steps}  # 1
            if is_whole(run):
                handed = {answer for of, answer in self.shop.handed if of == run.id}
                assert all(answer in [step.output for step in run.steps] for answer in handed)  # 1
            if run.status == "ok" and not run.parent:
                assert self.shop.standing(run.id) in (["book"], ["book", "pay"])


def summary(run):
    return run.status, run.kept, run.parent, [(step.name, step.status) for step in run.steps]


def is_whole(run):
    return run.kept == "content"


WEIGHTS = {
    "record": 3,
    "supersede": 1,
    "resume": 9,
    "decide": 7,
    "roll_back": 2,
    "replay": 3,
    "replay_edited": 1,
    "fork": 2,
    "prune": 1,
    "export": 1,
}
EDITS = ("changed", "extra", "missing")
EVENTS = {
    *("crash", "superseded", "resumed ok", "approved", "rolled back"),
    *("match", "drift", "forked", "pruned", "exported"),
}


@pytest.mark.parametrize("seed", range(SEEDS))
def test_no_order_of_events_breaks_a_promise(any_store, journal, write, tmp_path, seed):
    write("runback.toml", POLICY)
    machine = Machine(journal, f"{seed} {any_store.startswith('postgres')}", tmp_path)
    with warnings.catch_warnings(action="error", category=UserWarning):
        actions = machine.chance.choices([*WEIGHTS], [*WEIGHTS.values()], k=600)
        for count, action in enumerate(actions):
            if count >= 80 and set(+machine.seen) >= EVENTS:
                break
            getattr(machine, action)()
            machine.verify()
    assert journal.check().ok  # 6
    assert set(+machine.seen) >= EVENTS
