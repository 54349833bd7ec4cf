import json
import re
from pathlib import Path

import pytest

from tests.support.server import completion
from tests.support.trajectories import atif


def given(journal, run):
    return [(s.name, s.value, s.step) for s in journal.scores(run) if s.source != "import"]


def test_a_score_by_hand_appears_wherever_runs_are_shown(journal, command, pair):
    run = pair[1]
    said = command(
        "score", run, "correct=fail", "--step", "refund", "--by", "qa", "--reason", "No."
    )
    assert said == f"Step 6 of run {run} has the score correct=fail, so the run counts as failed.\n"
    command("score", run, "margin", "-1.5")
    assert given(journal, run) == [("correct", False, 6), ("margin", -1.5, None)]
    for words in (["show", run], ["show", run, "6"]):
        assert "correct=fail at step 6 (qa)  No." in command(*words)
    assert "correct=fail  reward=1  margin=-1.5" in command("runs")
    assert "margin=-1.5" in command("score", run)
    described = json.loads(command("show", run, "--json"))
    assert (described["status"], described["failed"], len(described["scores"])) == ("ok", True, 3)
    assert [each["name"] for each in journal.describe(run, 6)["scores"]] == ["correct"]
    assert json.loads(command("runs", "--json"))[0]["scores"] == described["scores"]


def test_the_scorecard_counts_failing_scores(journal, command, pair):
    assert "nothing failed" not in command("scorecard", "--tag", "reward=0", "--json")
    assert "runs that crashed or have a failing score: 1 of 2" in command("scorecard")
    [reward] = journal.scorecard().scores
    assert (reward.name, reward.runs, reward.failing, reward.mean) == ("reward", 2, 1, 0.5)
    assert journal.scorecard(tags={"reward": "1"}).failed == 0


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], "Give a run and one score"),
        (["last", "reward"], "Give a run and one score"),
        (["last", "a=1", "b=2"], "Give a run and one score"),
        (["last", "reward=nan"], "finite number"),
        (["last", "a=1", "--step", "99"], "no step '99'"),
        (["last", "a=1", "--stpe", "1"], "--stpe"),
        (["last", "a=1", "--failed"], "Add --check"),
        (["--file", "absent.csv"], "cannot be read"),
    ],
)
def test_a_mistake_is_explained(command, pair, words, said):
    assert said in command("score", *words, code=2)


@pytest.mark.parametrize(
    "content",
    [
        "\ufeffRun ID, Name ,VALUE,Step,Other\r\n\r\n{0},tone,0.5,,x\r\n{1},done,FAIL,2\r\n,,,\r\n",
        "run;tone;done;step\n{0};0,5;;\n{1};;false;2.0\n",
        '{{"run": "{0}", "tone": 0.5}}\r\n\n'
        '{{"Run": "{1}", "name": "done", "value": false, "step": 2}}',
    ],
)
def test_a_file_is_read_as_people_save_it(journal, command, pair, content):
    Path("scores.txt").write_bytes(content.format(pair[0], pair[1][:8]).encode())
    assert command("score", "--file", "scores.txt") == "Added 2 scores to 2 runs.\n"
    assert given(journal, pair[0]) == [("tone", 0.5, None)]
    assert given(journal, pair[1]) == [("done", False, 2)]


def test_a_file_may_name_a_run_by_its_id_in_the_source(journal, imported):
    [run] = imported({**atif(), "session_id": "s-1"})
    Path("scores.csv").write_text("trace_id,value\ns-1,3\n")
    journal.score_file("scores.csv", name="stars")
    assert given(journal, run) == [("stars", 3, None)]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("no-such-run,a,1", "There is no run"),
        ("{0:.2},a,1", "at least 6 characters"),
        (",a,1", "names no run"),
        ("{0},,1", "has no name"),
        ("{0},a,nan", "finite"),
        ("{0},a,1,2", "more cells"),
        ('{0},a,"1', "not CSV"),
    ],
)
def test_a_bad_line_is_named_and_nothing_is_added(journal, command, pair, line, said):
    Path("scores.csv").write_text(f"run,name,value\n{pair[0]},a,1\n\n{line.format(pair[0])}\n")
    printed = command("score", "--file", "scores.csv", code=2)
    assert "scores.csv, line 4: " in printed
    assert said in printed
    assert given(journal, pair[0]) == []


def test_a_check_scores_the_selected_runs_and_a_corrected_check_replaces_it(journal, command, pair):
    said = command("score", "--check", "exit 1", "--name", "done", "--tag", "task=2")
    assert "Gave 1 run the score done: 0 passed and 1 failed." in said
    assert [given(journal, run) for run in pair] == [[], [("done", False, None)]]
    command("score", "--check", "exit 0", "--name", "done")
    assert [given(journal, run) for run in pair] == [[("done", True, None)]] * 2


def test_a_check_that_crashes_gives_no_score(journal, command, pair):
    assert "2 runs got no score" in command("score", "--check", "exit 7", code=3)
    report = journal.score_runs(pair, check=lambda run: 1 / float(run["tags"]["reward"]) > 0)
    assert [each.verdict for each in report.runs] == ["unverifiable", "pass"]
    assert [given(journal, run) for run in pair] == [[], [("check", True, None)]]


def test_a_judge_gives_one_model_labelled_score(journal, command, pair, server):
    def stand_in(request):
        code = re.search(r"Your code is (\w+)", request.body.decode())[1]
        reply = {"answer": "no", "steps": [6], "reason": "It paid too soon.", "code": code}
        return completion(json.dumps(reply))

    server.answer = stand_in
    judge = "--judge", "Was it right?", "--judge-model", f"stand-in@{server.url}/v1"
    assert "0 passed and 1 failed" in command("score", pair[1], *judge, "--name", "right")
    [_, score] = journal.scores(pair[1], history=True)
    assert (score.name, score.value, score.source, score.cited) == ("right", False, "model", (6,))
    assert "right=fail (model-labelled: stand-in)" in command("show", pair[1])
