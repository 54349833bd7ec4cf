"""Runs that take from each other, in one process."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import runback
from runback.core.log.groups import Token
from runback.recovery import group_rollback
from runback.runtime.base.context import unrecorded
from runback.store import groups
from runback.store.sqlite import SQLite
from tests.support.world import World


class Team:
    """Each agent follows a script: `+name` sends a message, `-name` takes it, else an effect."""

    def __init__(self, world=None):
        self.world, self.queue = world or World(), {}

        @runback.effect(undo=self.world.undo)
        def send(name):
            self.queue[name] = runback.current().give()
            return self.world.do(name)

        @runback.step
        def receive(name):
            runback.current().take(self.queue[name])
            return name

        @runback.agent(group="team")
        def member(script):
            for word in script.split():
                if word[0] in "+-":
                    (send if word[0] == "+" else receive)(word[1:])
                else:
                    self.world.effect(word)() if "!" in word else self.world.undoable(word)()

        self.send, self.receive, self.member = send, receive, member

    def run(self, **scripts):
        for run, script in scripts.items():
            self.member.with_options(id=run)(script)
        self.world.log.clear()
        return self

    @property
    def undone(self):
        return [entry[5:] for entry in self.world.log if entry.startswith("undo ")]


def test_only_what_consumed_undone_work_goes_back(any_store, journal):
    team = Team().run(a="+early a1 +late a2", b="b0 -late b1 +on", c="-on c1", d="-early d1")
    plan = journal.rollback("a", to="a1", dry_run=True)
    assert (plan.status, plan.group, team.undone) == ("planned", "team", [])
    assert [(o.run, o.at, o.cause) for o in plan.others] == [
        ("b", 2, "step 3 of run a"),
        ("c", 1, "step 4 of run b"),
    ]
    report = journal.rollback("a", to="a1")
    assert (report.status, report.order) == ("done", plan.order)
    assert team.undone == ["c1", "on", "b1", "a2", "late", "a1"]
    assert [journal.show(run).status for run in "abcd"] == [*["rolled_back"] * 3, "ok"]
    assert journal.check().damage == ()


def test_after_a_rollback_the_old_token_is_refused_and_the_new_one_names_its_epoch(journal):
    team = Team().run(a="+m", b="-m b1")
    old = team.queue["m"]
    journal.rollback("a", to=0)
    with pytest.raises(runback.Undone, match="step 1 of run a, in its epoch 0"):
        team.run(late="-m never")
    assert (journal.replay("late").verdict, team.world.log) == ("match", ["undo b1", "undo m"])
    assert [journal.resume(run).status for run in "ab"] == ["ok", "ok"]
    assert (Token.parse(old).epoch, Token.parse(team.queue["m"]).epoch) == (0, 1)
    assert [link["is_undone"] for link in journal.describe("b")["links"]] == [True, False]
    assert [other.run for other in journal.rollback("a", to=0).others] == ["b"]


def test_a_taker_that_went_back_by_itself_is_not_taken_back_again(journal):
    Team().run(a="+m", b="b0 -m")
    assert journal.rollback("b", to="receive").others == ()
    assert journal.rollback("a", to=0).others == ()


def test_a_token_is_the_same_on_resume_and_forks_and_replays_join_nothing(journal):
    world, tokens = World(cut="send"), []

    @runback.effect(idempotent=True)
    def send():
        tokens.append(runback.current().give())
        return world.do("send")

    agent = runback.agent(group="team")(lambda: [world.read("look")(), send()])
    with pytest.raises(KeyboardInterrupt):
        agent.with_options(id="a")()
    journal.resume("a")
    assert journal.replay("a").verdict == "match"
    forked = runback.effect(name="send")(lambda: tokens.append(runback.current().give()))
    fork = journal.fork("a", at="send", tool={"send": forked.__wrapped__})
    assert tokens == [tokens[0], tokens[0], None] and tokens[0]
    assert (journal.describe(fork.id)["group"], journal.describe("a")["members"]) == (None, ["a"])


def test_taking_a_token_joins_its_group_and_brings_ones_own_along(any_store, journal):
    team = Team().run(a="+m")
    team.member.with_options(id="b", group="other")("+n")
    team.member.with_options(id="c", group="other")("-m")

    @runback.agent
    def handle(token):
        runback.current().take(token)
        team.world.undoable("handled")()

    handle.with_options(id="d")(team.queue["m"])
    handle.with_options(id="alone")(None)
    assert journal.describe("b")["members"] == ["a", "b", "c", "d"]
    assert journal.describe("alone")["group"] is None
    assert [other.run for other in journal.rollback("a", to=0).others] == ["c", "d"]
    assert journal.describe("d")["next"] == []
    with pytest.raises(runback.Undone, match="was started by step 1 of run a"):
        journal.resume("d")


def test_mistakes_with_tokens_are_named(tmp_path):
    team = Team().run(a="+m")
    token, take = team.queue["m"], lambda token: runback.current().take(token)
    mistakes = {
        "outside an effect": lambda: runback.current().give(),
        "outside a step": lambda: [team.world.read("look")(), take(token)],
        "is not a token": lambda: take("hello"),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(runback.Error, match=message):
            runback.agent(mistake)()
    Team().member.with_options(id="a", store=tmp_path / "other")("+m")
    with pytest.raises(runback.Error, match="in no group"):
        team.member.with_options(store=tmp_path / "other")("-m")
    with pytest.raises(runback.Error, match="cannot be a group's name"):
        team.member.with_options(group=" ")
    assert (runback.current().give(), take(token)) == (None, None)


def test_one_members_irreversible_effect_refuses_all_and_changes_nothing(journal):
    team = Team().run(a="+m a1", b="-m mail! b1")
    assert (journal.rollback("a", to=0).status, team.undone) == ("refused", [])
    assert [journal.show(run).status for run in "ab"] == ["ok", "ok"]
    team.run(c="-m")
    report = journal.rollback("a", to=0, partial=True)
    assert (report.status, team.undone) == ("incomplete", ["b1", "a1", "m"])


def test_running_it_again_retries_another_members_failed_undo(journal, monkeypatch):
    monkeypatch.setattr("runback.runtime.extensions.rollback.undo._PAUSES", (0,))
    team = Team().run(a="+m", b="-m b1")
    with monkeypatch.context() as broken:
        broken.setattr(team.world, "do", lambda name: name == "undo m" or 1 / 0)
        assert journal.rollback("a", to=0).status == "incomplete"
    assert (journal.rollback("a").status, team.undone) == ("done", ["b1"])


@pytest.mark.parametrize("move", ["link", "journal"])
def test_a_decision_fails_if_anything_moved_since_it_was_read(
    any_store, journal, monkeypatch, move
):
    team, decide, outcomes = Team().run(a="+m", b="-m b1"), groups.decide, []

    def late(store, *given):
        if not outcomes and move == "link":
            runback.agent(runback.current().take).with_options(id="c")(team.queue["m"])
        elif not outcomes:
            journal.note("b", by="ada", wrong="b1", found="by eye", change="less")
        outcomes.append("conflict")
        decide(store, *given)
        outcomes[-1] = "decided"

    monkeypatch.setattr(groups, "decide", late)
    report = journal.rollback("a", to=0)
    assert outcomes == ["conflict", "decided"]
    assert [other.run for other in report.others] == ["b", "c"][: 1 + (move == "link")]


@pytest.mark.slow
def test_stopped_at_every_write_any_member_finishes_it_with_each_undo_once(journal, monkeypatch):
    write, left = SQLite.write, [0]

    def mortal(database, statements):
        left[0] -= 1
        if left[0] == 0:
            raise KeyboardInterrupt
        write(database, statements)

    monkeypatch.setattr(SQLite, "write", mortal)
    for boundary in range(2, 100):
        a, b, c = (f"{run}{boundary}" for run in "abc")
        team = Team().run(**{a: "+m a1", b: "-m b1", c: "c1"})
        left[0] = boundary
        try:
            journal.rollback(a, to=0)
            break
        except KeyboardInterrupt:
            pass
        if groups.group_of(journal._store, c).decision:
            with pytest.raises(runback.Error, match=r"under way|was interrupted"):
                journal.resume(b)
            assert journal.rollback(c).run == a
        else:
            journal.rollback(a, to=0)
        undos = zip(team.undone, team.world.keys[-len(team.undone) :], strict=True)
        assert [name for name, _ in dict.fromkeys(undos)] == ["b1", "a1", "m"]
        assert [journal.show(run).status for run in (a, b, c)] == [*["rolled_back"] * 2, "ok"]
    assert boundary > 12


@pytest.mark.parametrize("is_cut_short", [False, True])
def test_a_member_outside_the_cut_takes_no_step_meanwhile(journal, monkeypatch, is_cut_short):
    monkeypatch.setattr("runback.runtime.extensions.groups.gate._SECONDS_UNATTENDED", 0.2)
    team, begun, may_go_on = Team().run(a="+m"), threading.Event(), threading.Event()
    do = team.world.do

    @runback.agent(group="team")
    def bystander():
        begun.set()
        may_go_on.wait(30)
        team.world.undoable("next")()

    def slowly(name, value=None):
        if name == "undo m" and not may_go_on.is_set():
            may_go_on.set()
            threading.Event().wait(0.3)
            if is_cut_short:
                raise KeyboardInterrupt
        return do(name, value)

    team.world.do = slowly
    with ThreadPoolExecutor() as pool:
        going = pool.submit(bystander.with_options(id="c"))
        assert begun.wait(30)
        if is_cut_short:
            with pytest.raises(KeyboardInterrupt):
                journal.rollback("a", to=0)
            assert isinstance(going.exception(30), runback.Waiting)
            with pytest.raises(runback.Error, match="under way"):
                journal.resume("c")
            with pytest.raises(runback.Error, match="under way"):
                journal.rollback("c", to=0)
        assert journal.rollback("a", to=0).status == "done"
    assert (journal.resume("c").status, team.world.log) == ("ok", ["undo m", "next"])


def test_a_coordinator_that_was_superseded_between_turns_cannot_act(journal, monkeypatch):
    team, undo = Team().run(a="+m", b="-m b1"), group_rollback.undo

    def frozen(target, request, agent, lease):
        if lease.run == "a" and not request.dry_run:
            monkeypatch.setattr(group_rollback, "undo", undo)
            journal._store.extend([(run, lease.token) for run in "ab"], 0)
            journal.rollback("b")
            journal.resume("a")
        return undo(target, request, agent, lease)

    monkeypatch.setattr(group_rollback, "undo", frozen)
    with pytest.raises(runback.Error, match="taken over"):
        journal.rollback("a", to=0)
    assert (team.world.log, journal.show("a").status) == (["undo b1", "undo m", "m"], "ok")


def test_a_failed_member_takes_itself_back_only_if_nobody_took_from_it(journal):
    team = Team()

    @runback.agent(group="team", rollback=True)
    def failing(name, is_taken):
        team.send(name)
        if is_taken:
            with unrecorded():
                team.member.with_options(id="b")(f"-{name}")
        raise ValueError

    with pytest.raises(
        ValueError, match=r"Run b depends on run \w+, and has to be rolled back too"
    ):
        failing("taken", True)
    with pytest.raises(ValueError, match="is done"):
        failing("untaken", False)
    assert team.undone == ["untaken"]
    with pytest.raises(runback.Undone):
        team.run(c="-untaken")


def test_a_rollback_reaches_through_an_erased_member(any_store, journal):
    team = Team().run(a="+m", b="-m +n", c="-n c1")
    journal.erase("b")
    assert (journal.describe("a")["members"], journal.check().ok) == (["a", "c"], True)
    assert journal.rollback("a", to=0).status == "refused"
    report = journal.rollback("a", to=0, partial=True)
    assert (report.status, team.undone) == ("incomplete", ["c1", "m"])
    assert report.others[0].effects[0].reason == "the run's content has expired"
    journal.erase(["a", "c"])
    assert journal._store.database.read("SELECT name FROM run_groups") == []


def test_a_rollback_reaches_through_a_chain_of_erased_members(any_store, journal):
    team = Team().run(a="+m", b="-m +n", c="-n +o", d="-o +p", e="-p e1")
    journal.erase(["b", "c", "d"])
    journal.rollback("a", to=0, partial=True)
    assert team.undone == ["e1", "m"]


def test_a_rollback_that_was_cut_short_is_finished_though_its_target_is_erased(journal):
    team = Team(World(cut="undo b1")).run(a="+m", b="-m b1")
    with pytest.raises(KeyboardInterrupt):
        journal.rollback("a", to=0)
    journal.erase("a")
    assert journal.rollback("b").status == "incomplete"
    assert (journal.show("b").status, "m" in team.undone) == ("rolled_back", False)


def test_a_member_whose_code_is_out_of_reach_is_named(journal, monkeypatch):
    team, undo = Team().run(a="+m", b="-m b1"), group_rollback.undo

    def without_b(target, request, agent, lease):
        if lease.run == "b":
            raise runback.Error("There is no file b.py.", "Check the command.")
        return undo(target, request, agent, lease)

    monkeypatch.setattr(group_rollback, "undo", without_b)
    with pytest.raises(runback.Error, match=r"(?s)Run b has to be rolled back too.*runback show b"):
        journal.rollback("a", to=0)
    assert team.undone == []


def test_a_member_travels_in_a_bundle_without_its_group(journal, tmp_path):
    team = Team().run(a="+m", b="-m b1")
    journal.export("b", tmp_path / "b.runback")
    elsewhere = runback.Journal(tmp_path / "elsewhere")
    elsewhere.import_([tmp_path / "b.runback"])
    assert elsewhere.replay("b", agent=team.member).verdict == "match"
    assert elsewhere.describe("b")["group"] is None
