"""The gate with agents in this process, and a loopback stand-in for their model."""

import itertools

import httpx
import pytest

import runback
from tests.support.server import Reply, completion


class Shop:
    """The stand-in refunds 200 cents, or 400 if the prompt says "generous" or if it slips."""

    def __init__(self, server):
        self.server = server
        self.paid, self.looked_up = [], []
        self.slips = itertools.repeat(False)
        self.client = httpx.Client(base_url=server.url, verify=False)
        server.answer = self.answer

    def answer(self, request):
        is_generous = "generous" in request.json["messages"][0]["content"]
        return completion("400" if next(self.slips) or is_generous else "200")

    def agent(self, prompt="Help.", factor=1, refunds=1, crashes=False, simulate=None):
        paid, client = self.paid.append, self.client.post

        @runback.effect(name="refund", simulate=simulate)
        def refund(order, cents):
            paid(cents)

        @runback.agent(name="desk")
        def desk(order="A"):
            messages = [{"role": "user", "content": f"{prompt} {order}"}]
            reply = client("/chat/completions", json={"model": "m", "messages": messages})
            for _ in range(refunds):
                refund(order, factor * int(reply.json()["choices"][0]["message"]["content"]))
            if crashes:
                raise ValueError("oops")
            return prompt

        return desk

    def gate(self, runs=2, check=None, options=None, **edits):
        old = self.agent()
        for number in range(runs):
            old(f"O-{number}")
        self.server.received.clear()
        self.paid.clear()
        new = self.agent(**edits)
        report = runback.Journal().gate(base=old, agent=new, check=check, **(options or {}))
        assert self.paid == []
        return report


@pytest.fixture
def shop(server):
    return Shop(server)


def counts(report):
    return report.verdict, report.identical, report.equivalent, report.changed, report.unverifiable


def refunds(cents):
    return lambda run: any(step["input"].get("cents") == cents for step in run["steps"])


def test_an_unchanged_agent_is_identical_and_calls_no_model(shop, journal):
    report = shop.gate()
    assert (counts(report), shop.server.received) == (("pass", 2, 0, 0, 0), [])
    assert journal.experiments() == [report]


def test_another_wording_is_equivalent(shop):
    report = shop.gate(prompt="Please help.")
    assert counts(report) == ("pass", 0, 2, 0, 0)
    prompts = sorted(each.json["messages"][0]["content"] for each in shop.server.received)
    assert prompts == ["Help. O-0", "Help. O-1", "Please help. O-0", "Please help. O-1"]
    assert report.spent.model_calls == 4


@pytest.mark.parametrize(
    ("edit", "kind"),
    [
        ({"factor": 2}, "changed"),
        ({"refunds": 0}, "missing"),
        ({"refunds": 2}, "added"),
        ({"crashes": True}, "crash"),
    ],
)
def test_one_difference_without_a_live_model_fails(shop, edit, kind):
    report = shop.gate(runs=1, **edit)
    assert (counts(report), shop.server.received) == (("fail", 0, 0, 1, 0), [])
    assert [change.kind for change in report.effects] == [kind]


def test_one_run_that_keeps_differing_is_decided_by_more_samples(shop):
    report = shop.gate(runs=1, prompt="Be generous.")
    assert counts(report) == ("fail", 0, 0, 1, 0)
    [change] = report.effects
    assert (change.name, change.path, change.before, change.after) == ("refund", "cents", 200, 400)
    assert report.pairs == {"total": 8, "worse": 8, "better": 0}


def test_a_slip_is_sampled_again_and_does_not_fail(shop):
    shop.slips = itertools.chain([False, True], itertools.repeat(False))
    report = shop.gate(runs=1, prompt="Please help.")
    assert (counts(report), report.pairs["total"]) == (("pass", 0, 1, 0, 0), 2)


def test_a_model_that_never_repeats_the_recording_is_inconclusive(shop):
    shop.slips = itertools.chain([False], itertools.repeat(True))
    report = shop.gate(runs=1, prompt="Please help.")
    assert (report.verdict, report.effects[0].in_control) == ("inconclusive", 1)


@pytest.mark.parametrize("edit", [{"factor": 2}, {"prompt": "Be generous."}])
def test_a_run_that_now_passes_the_check_is_an_improvement(shop, edit):
    report = shop.gate(check=refunds(400), **edit)
    assert (counts(report), report.improved) == (("pass", 0, 0, 2, 0), 2)


def test_a_run_that_now_fails_the_check_fails_although_its_effects_are_the_same(shop):
    report = shop.gate(runs=1, prompt="Hi.", check=lambda run: run["outcome"]["value"] == "Help.")
    assert (report.verdict, report.effects[0].kind) == ("fail", "check")


def test_a_model_that_is_down_is_never_a_pass(shop, journal):
    old = shop.agent()
    old()
    shop.server.answer = lambda request: Reply({"error": "down"}, status=500)
    report = journal.gate(base=old, agent=shop.agent("Hi."))
    assert counts(report) == ("inconclusive", 0, 0, 0, 1)
    assert "500" in report.rows[0].reason


def test_a_difference_that_the_base_has_too_is_not_held_against_the_change(shop, journal):
    shop.agent()()
    same = journal.gate(base=shop.agent(factor=2), agent=shop.agent(factor=2))
    assert counts(same) == ("inconclusive", 0, 0, 0, 1)
    assert journal.gate(base=shop.agent(factor=2), agent=shop.agent(factor=3)).verdict == "fail"


def test_a_gate_that_runs_out_of_budget_is_resumed(shop, journal):
    report = shop.gate(runs=2, prompt="Hi.", options={"max_tokens": 1})
    assert (report.verdict, report.pending, shop.server.received) == ("inconclusive", 2, [])
    assert report.reason.endswith("the budget ran out")
    resumed = journal.resume_gate("last", base=shop.agent(), agent=shop.agent("Hi."))
    assert (resumed.id, counts(resumed)) == (report.id, ("pass", 0, 2, 0, 0))


def test_a_read_gets_the_answer_that_followed_the_same_effects(journal):
    world = {"state": "paid", "reads": 0}
    look = world.get

    def agent_that(*actions):
        @runback.step(name="status")
        def status():
            return look("state")

        @runback.effect(name="refund")
        def refund():
            update(state="refunded")

        @runback.agent(name="desk")
        def desk():
            return [{"status": status, "refund": refund}[name]() for name in actions]

        return desk

    update = world.update
    old = agent_that("status", "refund", "status")
    old()
    world["state"] = "asked live"
    for actions, answers in {
        ("refund", "status"): [None, "refunded"],
        ("status", "status", "refund", "status"): ["paid", "paid", None, "refunded"],
    }.items():
        report = journal.gate(base=old, agent=agent_that(*actions))
        assert counts(report) == ("pass", 0, 1, 0, 0)
        assert journal.show(report.rows[0].forks[0]).outcome["value"] == answers


def test_erasing_a_run_removes_what_the_gate_quoted_from_it(shop, journal):
    report = shop.gate(factor=2)
    journal.erase(report.rows[0].run)
    assert journal.experiment("last").rows == report.rows[1:]


def test_a_fork_of_the_code_takes_a_new_prompt_from_outside_the_source(shop, journal):
    shop.agent()()
    with pytest.raises(runback.Error, match="the code is as it was"):
        journal.fork("last", at=1, code=True, agent=shop.agent())
    fork = journal.fork("last", at=1, code=True, agent=shop.agent("Be generous."))
    assert fork.effects.after[-1]["input"]["cents"] == 400


def test_a_model_that_cannot_be_reached_is_reported_with_the_error(shop, journal):
    old = shop.agent()
    old()

    def refuse(request):
        raise httpx.ConnectError("refused")

    shop.client._transport = httpx.MockTransport(refuse)
    [row] = journal.gate(base=old, agent=shop.agent("Please help.")).rows
    assert row.result == "unverifiable"
    assert "ConnectError" in row.reason
