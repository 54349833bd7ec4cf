"""A sign-off goes stale with a new data source or a changed check."""

import sys
import urllib.request

import pytest

import runback
from runback.core.identity import Decider
from runback.reports import acceptance_checks
from tests.support.server import Server

CHECK = "[checks.accepted]\nexpression = \"status == 'ok'\"\n"


@runback.agent
def looks_up(*urls):
    for url in urls:
        urllib.request.urlopen(url).close()


def sign(journal):
    journal.signoff("signed", owner="Ada", version="1", fallback="By hand")


def changes(journal):
    (signoff,) = journal.review("signed").signoffs
    assert signoff.is_stale == bool(signoff.differs)
    return [(each.aspect, each.run) for each in signoff.differs]


def test_another_service_is_a_change_and_another_path_is_not(journal, server):
    looks_up.with_options(id="signed")(f"{server.url}/orders/1")
    sign(journal)
    looks_up(f"{server.url}/orders/2")
    assert changes(journal) == []
    with Server() as other:
        looks_up.with_options(id="moved")(f"{other.url}/orders/2")
    assert changes(journal) == [("data_sources", "moved")]


@pytest.mark.slow
def test_another_file_is_a_change_unless_it_is_the_task(journal, write, monkeypatch):
    source = "import os, sys; open(sys.argv[1]).read(); open(os.environ['PRICES']).read()"
    agent = write("agent.py", source)

    def record(id, prices):
        monkeypatch.setenv("PRICES", str(write(prices, "1")))
        journal.record([sys.executable, agent, write(f"{id}.txt", "task")], id=id)

    record("signed", "prices.csv")
    sign(journal)
    record("same", "prices.csv")
    assert changes(journal) == []
    record("moved", "other.csv")
    assert changes(journal) == [("data_sources", "moved")]


def test_a_changed_check_is_a_change_and_an_added_one_is_not(journal, write):
    write("runback.toml", CHECK)
    looks_up.with_options(id="signed")()
    sign(journal)
    write("runback.toml", CHECK + 'timeout = 5\n[checks.other]\ncommand = "true"\n')
    assert changes(journal) == []
    write("runback.toml", CHECK.replace("==", "!="))
    assert changes(journal) == [("check", "signed")]
    write("runback.toml", "")
    assert changes(journal) == [("check", "signed")]


def test_a_later_run_that_another_check_scores_is_a_change(journal):
    looks_up.with_options(id="signed")()
    journal.score_runs(["signed"], check="status == 'ok'")
    sign(journal)
    looks_up.with_options(id="later")()
    journal.score_runs(["later"], check="status == 'ok'")
    assert changes(journal) == []
    journal.score_runs(["later"], check="status != 'failed'")
    assert changes(journal) == [("check", "later")]


def test_an_old_signoff_is_not_stale_for_what_was_not_recorded(journal, server, write, monkeypatch):
    looks_up.with_options(id="signed")()
    with monkeypatch.context() as as_before:
        as_before.setattr(Decider, "details", {})
        as_before.setattr(acceptance_checks, "named_checks", lambda contents: None)
        sign(journal)
    write("runback.toml", CHECK)
    looks_up(server.url)
    assert changes(journal) == []
