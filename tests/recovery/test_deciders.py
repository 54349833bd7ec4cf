"""Who is recorded for a decision, and taking an approval back."""

import os
import pwd
import threading

import pytest

import runback
from runback.cli.approve import command as approve_command
from runback.core.identity import Authenticated, Outdated
from runback.journal.recovery import resume_run
from runback.query.status import head_hash
from runback.runtime.base.specs import ResumeSpec
from tests.support.postgres import connect
from tests.viewer import payments
from tests.viewer.payments import ask_for_refund, ledger


def test_every_decision_keeps_an_identity_that_no_variable_sets(any_store, journal, monkeypatch):
    for name in ("USER", "LOGNAME"):
        monkeypatch.setenv(name, "somebody-else")
    expected = Authenticated(pwd.getpwuid(os.getuid()).pw_name, "system")
    if any_store.startswith("postgres"):
        with connect(any_store.rpartition("schema=")[0][:-1]) as connection:
            expected = Authenticated(connection.info.user, "database")

    ask_for_refund()
    assert journal.approve("ticket", 1, by="Ada").approval.authenticated == expected
    ask_for_refund()
    assert journal.rollback("ticket", to=0, partial=True).authenticated == expected
    journal.close_leftover("ticket", 1, undone=False)
    journal.note("ticket", by="Ada", wrong="a", found="b", change="c")
    journal.signoff("ticket", owner="Ada", version="1", fallback="none")
    review = journal.review("ticket")
    assert [each.decision for each in review.decisions] == ["approved", "kept"]
    recorded = [*review.decisions, *review.notes, *review.signoffs]
    assert [each.authenticated for each in recorded] == [expected] * 4


def test_a_withdrawn_approval_does_not_run_and_a_used_one_stays(any_store, journal):
    ask_for_refund()
    with pytest.raises(runback.Error, match="waits for an approval"):
        journal.withdraw_approval("ticket", 1, by="Bob")
    journal.approve("ticket", 1, by="Ada", args={"cents": 500})
    approve_command.main(["ticket", "refund", "--by", "Bob", "--withdraw"], standalone_mode=False)
    ask_for_refund()
    (request,) = journal.inbox()
    assert (request.input["cents"], request.earlier_approval.input["cents"]) == (24900, 500)
    assert ledger() == []

    journal.approve("ticket", 1, by="Ada")
    ask_for_refund()
    with pytest.raises(runback.Error, match="has been used"):
        journal.withdraw_approval("ticket", 1, by="Bob")
    assert ledger() == ["refunded 24900 sorry"]


def test_an_approval_is_not_taken_back_from_under_the_run(any_store, journal, monkeypatch):
    ask_for_refund()
    journal.approve("ticket", 1, by="Ada")
    refund, is_resumed, may_call = payments.refund, threading.Event(), threading.Event()

    def refund_later(*args, **keywords):
        is_resumed.set()
        may_call.wait(60)
        return refund(*args, **keywords)

    monkeypatch.setattr(payments, "refund", refund_later)
    resuming = threading.Thread(target=ask_for_refund)
    resuming.start()
    try:
        is_resumed.wait(60)
        with pytest.raises(runback.Error, match="in use"):
            journal.withdraw_approval("ticket", 1, by="Bob")
    finally:
        may_call.set()
        resuming.join()
    assert [each.decision for each in journal.review("ticket").decisions] == ["approved"]
    assert len(ledger()) == 1


def test_a_resume_runs_only_the_approval_that_was_shown(journal):
    ask_for_refund()
    journal.approve("ticket", 1, by="Ada", args={"cents": 500})
    seen = head_hash(journal.show("ticket")).hex()
    journal.withdraw_approval("ticket", 1, by="Bob")
    journal.approve("ticket", 1, by="Bob")
    with pytest.raises(Outdated):
        spec = ResumeSpec(store=journal.url, source="ticket")
        resume_run(spec, payments.support, None, yes=False, seen=seen)
    assert ledger() == []
