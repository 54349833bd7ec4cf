import json
import shlex

import pytest

import runback
from runback.cli import main
from runback.reports.triage import triaging
from tests.support.conversations import add_runs, calls, conversation, says, user
from tests.support.scripted import model_that

END = says("That is all.")
LOOK = calls("get_ticket", {"id": "T-4410"}, "open")
SLOW = calls("get_notes", {"id": "T-4410"}, "Error: timed out after 30 s")
UNEXPLAINED = "Unexplained: failed runs in which triage found no pattern"


def locked(number):
    return calls("get_ticket", {"id": "T-4410"}, f"Error: locked by job {number}")


def assigns(team):
    return conversation(LOOK, calls("assign_ticket", {"team": team}), END)


def counts(report):
    return [(group.title, group.failing, group.passing) for group in report.groups]


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs a command as it is printed, with no model set up, and returns what it prints."""
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)

    def run(line, code=0):
        with pytest.raises(SystemExit) as ending:
            main(shlex.split(line)[1:])
        printed = capsys.readouterr()
        assert ending.value.code == code, printed
        return printed.out or printed.err

    return run


@pytest.fixture
def mixed(journal):
    """Every run has one error. Another is in three failing runs only."""
    runs = [(n, 0, conversation(SLOW, locked(n), END)) for n in range(3)]
    runs += [(n, int(n > 3), conversation(SLOW, LOOK, END)) for n in range(3, 8)]
    return add_runs(journal, *runs)


@pytest.mark.parametrize("conditions", [{}, {"failed": True}, {"tags": {"reward": "0"}}])
def test_only_what_sets_failing_runs_apart_is_a_finding(journal, mixed, conditions):
    report = journal.triage(**conditions)
    assert counts(report) == [("get_ticket fails: locked by job …", 3, 0), (UNEXPLAINED, 1, 0)]
    assert {(each.run, each.step) for each in report.groups[0].runs} == {(n, 4) for n in mixed[:3]}
    assert [each.run for each in report.groups[1].runs] == [mixed[3]]


def test_without_scores_faults_are_ranked_by_how_often_they_occur(journal):
    parts = [(SLOW, locked(1)), (SLOW,), (LOOK,)]
    add_runs(journal, *[(n, None, conversation(*some, END)) for n, some in enumerate(parts)])
    report = journal.triage()
    assert [(group.title[:9], group.unscored) for group in report.groups] == [
        ("get_notes", 2),
        ("get_ticke", 1),
    ]
    assert "No run has a passing score" in report.notes[0]


@pytest.mark.parametrize(("size", "title"), [(2, UNEXPLAINED), (8, "Calls guess")])
def test_a_behaviour_needs_enough_runs(journal, size, title):
    failing = [(n, 0, conversation(calls("guess", {}), END)) for n in range(size)]
    add_runs(journal, *failing, *[(-n - 1, 1, conversation(LOOK, END)) for n in range(size)])
    assert counts(journal.triage()) == [(title, size, 0)]


@pytest.mark.parametrize("has_errors", [True, False])
def test_giving_up_is_a_finding_only_if_it_follows_no_fault(journal, has_errors):
    tools = ["get_ticket", "get_notes"] * 4
    result = "Error: locked" if has_errors else "open"
    sorry = says("Sorry, I could not do that.")
    failing = [conversation(calls(tool, {}, result), sorry) for tool in tools]
    passing = [conversation(calls(tool, {}, "open"), END) for tool in tools]
    add_runs(journal, *[(n, int(n >= 8), each) for n, each in enumerate(failing + passing)])
    kinds = [group.kind for group in journal.triage().groups]
    assert kinds == (["tool_error", "tool_error"] if has_errors else ["give_up"])


@pytest.mark.parametrize(("faulty", "expected"), [(6, [(6, 1)]), (1, [])])
def test_one_passing_run_does_not_hide_a_fault_of_many_runs_with_no_score(
    journal, faulty, expected
):
    passing = [(n, 1, conversation(LOOK if n else SLOW, END)) for n in range(6)]
    others = [(6 + n, None, conversation(SLOW if n < faulty else LOOK, END)) for n in range(6)]
    add_runs(journal, *passing, *others)
    assert [(group.unscored, group.passing) for group in journal.triage().groups] == expected


def test_the_tools_of_an_agent_that_fails_more_often_are_no_finding(journal):
    hard = conversation(calls("guess", {}), END, system="You solve riddles.")
    runs = [(n, int(n == 0), hard) for n in range(10)]
    add_runs(journal, *runs, *[(n, int(n > 10), conversation(END)) for n in range(10, 20)])
    assert counts(journal.triage()) == [(UNEXPLAINED, 10, 0)]


@pytest.mark.parametrize(
    ("messages", "title", "step"),
    [
        (assigns("sales"), "Calls assign_ticket with other arguments", 3),
        (conversation(calls("delete_ticket", {}), END), "Calls delete_ticket where passing", 1),
        (conversation(LOOK, END), "Does not call assign_ticket", 3),
        (conversation(calls("assign_ticket", {"team": "billing"}), LOOK, END), "Unexplained", 1),
    ],
)
def test_a_run_is_contrasted_with_a_passing_trial(journal, messages, title, step):
    bad, _ = add_runs(journal, (1, 0, messages), (1, 1, assigns("billing")))
    [group] = journal.triage().groups
    assert group.title.startswith(title)
    assert group.runs[0].step == journal.triage(bad).suspects[0].step == step


def test_runs_of_other_tasks_are_no_trials(journal):
    add_runs(journal, (1, 0, assigns("sales")), (2, 1, assigns("billing")))
    assert counts(journal.triage()) == [(UNEXPLAINED, 1, 0)]


@pytest.mark.parametrize(("request_", "kind"), [("same", "trial"), ("other", "unexplained")])
def test_recorded_runs_with_the_same_input_are_trials(journal, request_, kind):
    pay = runback.effect(name="pay")(lambda cents: None)
    amounts = iter((5, 50))

    @runback.agent
    def agent(request):
        cents = next(amounts)
        pay(cents)
        runback.score("correct", cents == 5)

    agent("same")
    agent(request_)
    assert [group.kind for group in journal.triage().groups] == [kind]


def test_only_the_newest_runs_are_read_and_the_report_says_so(journal, mixed, monkeypatch):
    monkeypatch.setattr(triaging, "NEWEST", 5)
    report = journal.triage()
    assert report.failing + report.passing == 5
    assert "Only the newest 5 runs" in report.notes[0]
    assert journal.triage(limit=8).failing == 4


def test_json_has_the_documented_keys(command, mixed):
    group = json.loads(command("runback triage --json"))["groups"][0]
    assert group.keys() == {"title", "failing", "passing", "runs"}
    assert group["runs"][0].keys() == {"run", "step"}
    suspect = json.loads(command(f"runback triage {mixed[0]} --json"))["suspects"][0]
    assert (suspect.keys(), suspect["step"]) == ({"step", "reason"}, 4)
    assert "not both" in command(f"runback triage {mixed[0]} --failed", code=2)


@pytest.mark.parametrize("messages", [assigns("it's"), conversation(locked(1), END)])
def test_the_printed_commands_lead_to_a_fork_with_no_model(journal, command, messages):
    bad, _ = add_runs(journal, (1, 0, messages), (1, 1, assigns("billing")))

    def printed(output, start):
        return next(line[line.index(start) :] for line in output.splitlines() if start in line)

    suspects = command(printed(command("runback triage"), "runback triage"))
    assert bad in command(printed(suspects, "runback show"))
    assert f"of {bad}, at step" in command(printed(suspects, "runback fork"))


def assigns_billing(run):
    return any(step["input"] == {"team": "billing"} for step in run["steps"])


def test_blame_finds_the_step_of_an_imported_run_with_a_named_model(journal, server, monkeypatch):
    def stand_in(prompt):
        roles = [message.role for message in prompt.messages]
        if "tool" not in roles:
            return {"tool_calls": [{"name": "get_ticket", "arguments": {"id": "T-4410"}}]}
        if roles.count("tool") == 1:
            return {"tool_calls": [{"name": "assign_ticket", "arguments": {"team": "billing"}}]}
        return "That is all."

    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    server.answer = model_that(stand_in)
    [bad] = add_runs(journal, (1, 0, [*assigns("sales"), *user("Thanks.")]))
    with pytest.raises(runback.Error, match="none is named"):
        journal.blame(bad, check=assigns_billing)
    assert len(journal.runs()) == 1

    blame = journal.blame(bad, check=assigns_billing, model=f"small@{server.url}/v1")
    assert (blame.verdict, blame.step) == ("found", 3)
    assert {request.json["model"] for request in server.received} == {"small"}
