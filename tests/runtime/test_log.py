import os
import re
import subprocess
import sys
import threading

from runback.runtime.base.workers import workers

AGENT = """
import logging, sys, runback
if "everything" in sys.argv:
    logging.basicConfig(level=logging.DEBUG)
if "runback" in sys.argv:
    logging.basicConfig(filename="agent.log")
    logging.getLogger("runback").setLevel(logging.DEBUG)

@runback.effect
def refund(order):
    return "the-result"

@runback.step
def look():
    raise KeyError("the-message")

@runback.effect
def close_account():
    pass

@runback.agent
def agent():
    refund("the-argument")
    try:
        look()
    except KeyError:
        pass
    if "close" in sys.argv:
        close_account()

try:
    agent()
except runback.Waiting:
    pass
"""


def errors_of(write, *words, **variables):
    command = [sys.executable, str(write("agent.py", AGENT)), *words]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


def test_the_log_tells_decisions_gates_commits_and_hooks_but_no_values(journal, write):
    write("runback.toml", "[tools.close_account]\napproval = true\n")
    log = errors_of(write, "close", RUNBACK_LOG="debug")

    assert "hook on Popen.__init__" in log
    assert "step 2 (tool 'look'): RECORDED status=error" in log
    assert "step 3 (tool 'close_account'): WAITING gate=APPROVAL" in log
    first_step = log[log.index("step 1 ") : log.index("step 2 ")]
    events = re.findall(r"commit|(?<=\): )[A-Z]+", first_step)
    assert events == ["DECIDED", "commit", "RUNNING", "RECORDED", "commit", "CLOSED"]
    assert not re.search("the-(argument|result|message)", log)


def test_the_log_is_silent_even_for_an_agent_that_logs_everything(journal, write):
    assert errors_of(write) == ""
    assert errors_of(write, "everything") == ""


def test_the_agents_own_handlers_can_take_the_log_without_changing_the_run(
    journal, write, tmp_path
):
    assert errors_of(write, "runback") == ""
    assert "step 1 (tool 'refund'): RUNNING" in (tmp_path / "agent.log").read_text()
    run = journal.show("last")
    assert [step.name for step in run.steps] == ["refund", "look"]
    assert journal.replay("last").verdict == "match"


def test_an_error_in_a_background_job_is_printed(monkeypatch):
    printed, done = [], threading.Event()
    monkeypatch.setattr("traceback.print_exception", lambda e: (printed.append(e), done.set()))
    workers.start(lambda: 1 / 0)
    assert done.wait(30)
    assert isinstance(printed[0], ZeroDivisionError)
