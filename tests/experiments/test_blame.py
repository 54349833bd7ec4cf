import itertools
import json
import math
import random
import shlex
import sys
from functools import partial

import httpx
import pytest

import runback
from tests.support.scripted import model_that
from tests.support.server import Reply

PRICES = {"tea": 3, "jam": 4, "oats": 5}
ASK_JAM, READ_JAM, READ_OATS, READ_TEA, ASK_TOTAL = 3, 4, 6, 2, 7


class Till:
    """A model names each item in turn, is told its price, and then charges the sum. It is a
    function, unless there is a `server` to ask."""

    def __init__(self, server=None, *, simulate=lambda cents: cents, stream=False):
        self.charged, self.stale, self.slips = [], {}, lambda turn: False
        ask = runback.step(kind="model", name="ask")(lambda said: self._decide(said))
        if server:
            server.answer = model_that(lambda p: self._decide([m.text for m in p.messages[1:]]))
            ask = partial(ask_over_http, httpx.Client(base_url=server.url), stream)
        price = runback.step(name="price")(lambda item: self.stale.get(item, PRICES.get(item, 0)))
        charge = runback.effect(name="charge", simulate=simulate)(
            lambda cents: self.charged.append(cents) or cents
        )

        @runback.agent
        def till():
            said = []
            while not (answer := ask(said)).isdigit():
                said = [*said, answer, str(price(answer))]
            return charge(int(answer))

        self.agent = till

    def record(self, id="bad", slips=(), **stale):
        self.stale, self.slips = stale, lambda turn: turn in slips
        self.agent.with_options(id=id)()
        self.stale, self.slips, self.charged = {}, lambda turn: False, []
        return self

    def _decide(self, said):
        prices = [int(text) for text in said[1::2]]
        slips = self.slips(turn := len(prices))
        if turn < len(PRICES):
            return "caviar" if slips else list(PRICES)[turn]
        return str(sum(prices) + 100 * slips)


def ask_over_http(client, stream, said):
    turns = zip(itertools.cycle(["user", "assistant"]), ["Charge me.", *said])
    messages = [{"role": role, "content": text} for role, text in turns]
    request = {"model": "small", "messages": messages, "stream": stream}
    response = client.post("/v1/chat/completions", json=request).raise_for_status()
    if not stream:
        return response.json()["choices"][0]["message"]["content"]
    events = [json.loads(line[5:]) for line in response.text.splitlines() if "{" in line]
    return "".join(c["delta"].get("content") or "" for e in events for c in e["choices"])


def is_right(run):
    return run["outcome"].get("value") == sum(PRICES.values())


@pytest.mark.slow
def test_a_stale_read_is_named_with_its_evidence_and_nothing_is_performed(journal):
    till = Till().record(jam=9)
    blame = journal.blame("bad", check=is_right)
    assert isinstance(blame, runback.Blame)
    assert (blame.verdict, blame.step, blame.name) == ("found", READ_JAM, "price")
    assert (blame.causes[0].recorded, blame.causes[0].instead) == (9, 4)
    assert blame.probes == len(blame.positions) <= math.log2(8) + 3
    assert all(bool(each.passes.count) == (each.step <= READ_JAM) for each in blame.positions)
    assert (blame.confirmation.alone, blame.confirmation.passes.share) == ((READ_JAM,), 1)
    forks = [id for each in (*blame.positions, blame.confirmation) for id in each.forks]
    assert sorted(forks) == sorted(run.id for run in journal.runs(tags={"blame": "bad"}))
    assert (blame.samples, till.charged) == (len(forks), [])


@pytest.mark.slow
@pytest.mark.parametrize(("turn", "step"), [(0, 1), (3, ASK_TOTAL)])
def test_one_bad_model_answer_is_named(journal, turn, step):
    Till().record(slips=[turn])
    assert journal.blame("bad", check=is_right).step == step


@pytest.mark.slow
def test_a_slip_that_comes_back_half_the_time_is_named(journal):
    till, chance = Till().record(slips=[1]), random.Random(1)
    till.slips = lambda turn: turn == 1 and chance.random() < 0.5
    assert journal.blame("bad", check=is_right, jobs=1).step == ASK_JAM


@pytest.mark.slow
@pytest.mark.parametrize(
    ("faults", "steps"),
    [
        ({"tea": 9, "oats": 9}, [READ_TEA, READ_OATS]),
        ({"tea": 9, "slips": [3]}, [READ_TEA, ASK_TOTAL]),
    ],
    ids=["two reads", "a read and a model answer"],
)
def test_two_causes_are_both_reported_and_neither_is_blamed(journal, faults, steps):
    Till().record(**faults)
    blame = journal.blame("bad", check=is_right)
    assert (blame.verdict, blame.step) == ("several", None)
    assert [cause.step for cause in blame.causes] == steps


@pytest.mark.slow
def test_a_harmless_slip_is_no_second_cause(journal):
    Till().record(jam=9, slips=[3])
    blame = journal.blame("bad", check=lambda run: run["steps"][READ_JAM - 1]["output"] == 4)
    assert (blame.step, [each.kept for each in blame.other_tests]) == (READ_JAM, [ASK_TOTAL])


@pytest.mark.slow
def test_a_read_that_is_still_wrong_takes_a_passing_run_to_find(journal):
    till = Till().record("good").record(jam=9)
    till.stale = {"jam": 9}
    alone = journal.blame("bad", check=is_right)
    assert (alone.verdict, alone.step) == ("reliably_wrong", None)
    blame = journal.blame("bad", check=is_right, against="good")
    assert (blame.step, blame.against) == (READ_JAM, "good")
    with pytest.raises(runback.Error, match="does not pass the check"):
        journal.blame("bad", check=is_right, against="bad")


@pytest.mark.slow
def test_a_passing_runs_streamed_answer_is_swapped_in(journal, server):
    till = Till(server, stream=True).record("good").record(slips=[1])
    till.slips = lambda turn: turn == 1
    assert journal.blame("bad", check=is_right, against="good").step == ASK_JAM


def test_too_few_samples_name_no_step(journal):
    Till().record(jam=9)
    blame = journal.blame("bad", check=is_right, max_samples=5)
    assert (blame.verdict, blame.step, blame.samples) == ("inconclusive", None, 5)
    assert READ_JAM in blame.suspects
    assert "`max_samples=`" in blame.reason


def test_nothing_is_forked_unless_the_failure_can_be_repeated(journal):
    Till().record("good").record(jam=9)
    other = runback.agent(lambda: 0)
    blames = {
        "passes the check": journal.blame("good", check=is_right),
        "ZeroDivisionError": journal.blame("bad", check=lambda run: 1 / 0),
        "does not reproduce": journal.blame("bad", check=is_right, agent=other),
    }
    for words, blame in blames.items():
        assert (blame.step, blame.samples, words in blame.reason) == (None, 0, True)


@pytest.mark.slow
def test_a_check_that_breaks_on_forks_is_no_failure(journal):
    Till().record(jam=9)
    blame = journal.blame("bad", check=lambda run: False if run["fork"] is None else 1 / 0)
    assert (blame.verdict, sum(blame.unverifiable.values())) == ("inconclusive", blame.samples)
    assert not any(each.passes.of for each in blame.positions)


@pytest.mark.slow
def test_a_model_that_is_down_does_not_make_the_agent_reliably_wrong(journal, server):
    Till(server).record(jam=9)
    server.answer = lambda request: Reply({"error": "no key"}, 401)
    blame = journal.blame("bad", check=is_right)
    assert blame.verdict == "inconclusive"
    assert list(blame.unverifiable) == ["the last model call failed with status 401"]


@pytest.mark.slow
def test_a_check_that_passes_for_reasons_of_its_own_blames_no_step(journal):
    Till().record(jam=9)
    every_other = itertools.cycle([False, True])
    flaky = journal.blame("bad", check=lambda run: next(every_other), max_samples=12)
    assert (flaky.step, "both passes and fails" in flaky.reason) == (None, True)
    blind = journal.blame("bad", check=lambda run: run["fork"] is not None)
    assert (blind.step, "not recorded" in blind.reason) == (None, True)


@pytest.mark.slow
def test_a_new_effect_is_withheld_unless_allowed(journal):
    till = Till(simulate=None).record(jam=9)
    blame = journal.blame("bad", check=is_right)
    assert (blame.verdict, till.charged) == ("inconclusive", [])
    assert blame.withheld
    assert "`allow_effects=True`" in blame.reason
    assert journal.blame("bad", check=is_right, allow_effects=True).step == READ_JAM
    assert set(till.charged) == {12}


@pytest.mark.slow
def test_a_read_inside_a_sub_agent_is_named_and_not_the_sub_agent(journal):
    world = {"a": 1, "b": 0}
    look = runback.step(name="look")(lambda key: world[key])
    inner = runback.agent(lambda: look("a") + look("b"))

    @runback.agent
    def outer():
        return inner() + look("a")

    outer.with_options(id="nested")()
    world["b"] = 1
    blame = journal.blame("nested", check=lambda run: run["outcome"]["value"] == 3)
    assert blame.causes[0].input == {"key": "b"}


def test_a_run_of_effects_alone_has_nothing_to_try(journal):
    agent = runback.agent(lambda: runback.effect(name="pay")(lambda: 1)())
    agent.with_options(id="paid")()
    assert journal.blame("paid", check=lambda run: False).verdict == "inconclusive"


@pytest.mark.slow
def test_the_command_names_the_step_or_exits_with_3(cli, write):
    write("rate.txt", "0")
    write(
        "agent.py",
        """
        import pathlib, runback
        read = runback.step(name="read")(lambda name: pathlib.Path(name).read_text())
        read("agent.py")
        print("rate", read("rate.txt"))
        """,
    )
    cli("record", "--", "python", "agent.py")
    write("rate.txt", "7")
    source = "import json, sys; sys.exit('7' not in json.load(sys.stdin)['outcome']['stdout'])"
    blame = "blame", "last", "--check", shlex.join([sys.executable, "-Sc", source])
    shown = cli(*blame).stdout
    assert all(part in shown for part in ("step 2 (read)", 'recorded  "0"', 'instead   "7"'))
    report = json.loads(cli(*blame, "--max-samples", 1, "--json", code=3).stdout)
    assert (report["step"], report["probes"], report["samples"]) == (None, 1, 1)
    assert "--check" in cli("blame", "last", code=2).stderr
