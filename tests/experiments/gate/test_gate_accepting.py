"""Accepting a change into a bundle, with agents in this process and a stand-in for their model."""

import itertools
import zipfile

import pytest

import runback
from tests.experiments.gate.test_gate_verdicts import Shop, counts, refunds


@pytest.fixture
def shop(server):
    return Shop(server)


@pytest.fixture
def bundle(shop, journal, tmp_path):
    for run in ("one", "two"):
        shop.agent().with_options(id=run, tags={"queue": "refunds"})(run)
    journal.score("one", "reward", 1)
    journal.export(["one", "two"], tmp_path / "runs.runback")
    shop.paid.clear()
    return tmp_path / "runs.runback"


def opened(bundle):
    journal = runback.Journal(bundle.with_name("opened"))
    journal.import_(bundle)
    return journal


def test_a_new_wording_keeps_ids_tags_and_scores_and_then_costs_nothing(shop, journal, bundle):
    new = shop.agent("Please help.")
    report = journal.gate(bundle, base=shop.agent(), agent=new, accept=True)
    assert [(each.run, each.reason) for each in report.accepted] == [("two", None), ("one", None)]
    shop.server.received.clear()
    assert counts(journal.gate(bundle, base=new, agent=new)) == ("pass", 2, 0, 0, 0)
    assert (shop.server.received, shop.paid) == ([], [])
    accepted = opened(bundle)
    assert [(run.id, run.parent) for run in accepted.runs()] == [("two", None), ("one", None)]
    assert set(accepted.show("one").tags) == {"queue", "gate_accepted"}
    [score] = accepted.scores("one")
    assert (score.value, "earlier recording" in score.reason) == (1, True)


def test_a_changed_effect_is_accepted_unperformed_and_is_then_guarded(shop, journal, bundle):
    new = shop.agent(factor=2)
    [accepted] = journal.gate(
        bundle, base=shop.agent(), agent=new, runs=["one"], accept=True
    ).accepted
    assert (accepted.ends_at, accepted.scores_dropped, shop.paid) == ("refund", 1, [])
    copy = opened(bundle)
    verdicts = [copy.replay(run, agent=new).verdict for run in ("one", "two")]
    assert (verdicts, copy.scores("one")) == (["match", "drift"], [])

    def gate(**edits):
        return journal.gate(bundle, base=new, agent=shop.agent(**edits), runs=["one"])

    assert gate(factor=2).rows[0].ends_at == "refund"
    assert counts(gate(factor=2, prompt="Hi.")) == ("pass", 0, 1, 0, 0)
    assert [gate(factor=3).verdict, gate(refunds=0).verdict] == ["fail", "fail"]
    assert shop.paid == []


def test_a_slip_of_the_model_is_not_what_is_accepted(shop, journal, bundle):
    shop.slips = itertools.chain([True], itertools.repeat(False))
    new = shop.agent("Hi.")
    [accepted] = journal.gate(
        bundle, base=shop.agent(), agent=new, runs=["one"], accept=True
    ).accepted
    assert (accepted.reason, accepted.differences) == (None, ())


@pytest.mark.parametrize(
    ("edit", "check", "reason"),
    [({"crashes": True}, None, "crashes"), ({"factor": 2}, refunds(200), "fails the check")],
)
def test_a_broken_agent_leaves_the_bundle_alone(shop, journal, bundle, edit, check, reason):
    before = bundle.read_bytes()
    new = shop.agent(**edit)
    report = journal.gate(bundle, base=shop.agent(), agent=new, check=check, accept=True)
    assert [reason in each.reason for each in report.accepted] == [True, True]
    assert bundle.read_bytes() == before


def test_a_secret_in_the_new_prompt_stays_out(shop, journal, bundle, monkeypatch):
    secret = "sk-proj-" + "k7Qx" * 10
    monkeypatch.setenv("SHOP_API_KEY", secret)
    new = shop.agent(f"Use {secret}.")
    report = journal.gate(bundle, base=shop.agent(), agent=new, accept=True)
    assert [each.reason for each in report.accepted] == [None, None]
    described = str(opened(bundle).describe("one"))
    assert ("Use " in described, secret in described) == (True, False)
    with zipfile.ZipFile(bundle) as archive:
        assert not any(secret.encode() in archive.read(name) for name in archive.namelist())


def test_only_a_bundle_can_be_rewritten(shop, journal, bundle):
    with pytest.raises(runback.Error, match="rewrites a bundle"):
        journal.gate(base=shop.agent(), accept=True)
