import json
import shlex
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import runback

AGENT = """
import time, uuid
import runback

@runback.effect
def refund(order, **options):
    with open("refunds.txt", "a") as refunds:
        print(order, file=refunds)

key = str(uuid.uuid4())
for _ in range(3):
    try:
        refund("A1")
        break
    except TimeoutError:
        time.sleep(600)
"""


@pytest.mark.slow
def test_a_finding_becomes_a_test_that_passes_once_it_is_fixed(cli, write, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    write("agent.py", AGENT)
    cli("record", "--id", "good", "--", "python", "agent.py")
    told = cli("sweep", "good", "--faults", "lost_answer", code=1).stdout
    assert "repeated_effect" in told
    assert "agent.py:13" in told
    command = told.partition("test it")[2].splitlines()[0]
    written = cli(*shlex.split(command)[1:], "--json", code=1)
    assert json.loads(written.stdout)["findings"][0]["fault"] == "lost_answer"

    pytest_run = [sys.executable, "-m", "pytest", "-q", "-p", "pytest_runback", "tests"]
    failed = subprocess.run(pytest_run, capture_output=True, text=True)
    assert "refund would take place twice" in failed.stdout
    write("agent.py", AGENT.replace('refund("A1")', 'refund("A1", idempotency_key=key)'))
    passed = subprocess.run(pytest_run, capture_output=True, text=True)
    assert "1 passed" in passed.stdout, passed.stdout
    assert Path("refunds.txt").read_text() == "A1\n"


@pytest.fixture
def run(record):
    pay = runback.effect(name="pay")(lambda: "paid")
    return record(lambda: pay())[0]


def test_a_sweep_is_stored_and_a_dry_run_is_not(journal, run):
    planned = journal.sweep(run, dry_run=True)
    assert "lost_answer" in [case.fault for case in planned.planned]
    assert (len(journal.runs()), journal.experiments()) == (1, [])
    found = journal.sweep(run, faults=["die_after"])
    assert journal.experiments() == [found]
    assert [finding.kind for finding in found.findings] == ["resume_fails"]


def test_a_bundle_stands_for_its_runs_without_their_forks(journal, record, tmp_path):
    pay = runback.effect(name="pay")(lambda: "paid")
    run, agent = record(lambda: pay())
    fork = journal.fork(run, at=1, fault="error").id
    journal.export([run, fork], tmp_path / "good.runback")
    elsewhere = runback.Journal(tmp_path / "elsewhere")
    found = elsewhere.sweep(str(tmp_path / "good.runback"), faults="die_after", agent=agent)
    assert [(each.run, each.kind) for each in found.findings] == [(run, "resume_fails")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fault": "flood"}, "There is no fault 'flood'"),
        ({"fault": "lost_answer:persistent"}, "happens only once"),
        ({"fault": "429"}, "does not fit step 1"),
        ({"fault": "error", "allow_effects": True}, "changes nothing else"),
    ],
)
def test_a_fault_that_cannot_be_given_is_refused(journal, run, options, message):
    with pytest.raises(runback.Error, match=message):
        journal.fork(run, at=1, **options)


@pytest.mark.parametrize(("tries", "verdict"), [(1, "pass"), (2, "fail")])
def test_a_gate_fails_if_the_change_adds_a_finding(journal, tries, verdict):
    pay = runback.effect(name="pay")(lambda: None)

    def agent_with(tries):
        def desk():
            for _ in range(tries):
                with suppress(TimeoutError):
                    return pay()
            raise TimeoutError

        return runback.agent(desk)

    old = agent_with(1)
    old()
    report = journal.gate(base=old, agent=agent_with(tries), sweep=True)
    added = [difference.name for difference in report.rows[0].differences]
    assert (report.verdict, added) == (verdict, ["repeated_effect"] if verdict == "fail" else [])
