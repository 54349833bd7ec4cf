import json
from pathlib import Path

import pytest

from tests.support import trajectories as story
from tests.support.trajectories import imported

CUT_IN_A_CHARACTER = '{"type": "user", "content": "Zoë'.encode()[:-1]
LOGS = {
    "claude code": (story.claude_code(), 6),
    "codex": (story.codex(), 12),
    "messages": (story.openai(), 5),
}


def saved(lines, index, damaged):
    encoded = [json.dumps(line).encode() for line in lines]
    encoded[index : index + 1] = [damaged]
    Path("a.jsonl").write_bytes(b"\n".join(encoded))
    return "a.jsonl"


@pytest.mark.parametrize("damaged", [b'{"type": "us', b'{"a": [', CUT_IN_A_CHARACTER, b"\0\0"])
@pytest.mark.parametrize("log", LOGS)
def test_calls_after_a_damaged_line_are_partial(journal, log, damaged):
    lines, index = LOGS[log]
    report = journal.import_(saved(lines, index, damaged))
    run = journal.show(*report.runs)
    assert f"line {index + 1}," in report.incomplete[0].reason
    assert (run.step(1).facts["fidelity"], run.step("refund").output) == ("replayable", "ok")
    assert f"line {index + 1} " in run.steps[-1].facts["fidelity_reason"]


@pytest.mark.parametrize("lines", [*(lines for lines, _ in LOGS.values()), story.codex_exec()])
def test_a_log_whose_last_line_is_damaged_did_not_finish(journal, lines):
    whole = imported(journal, lines, "whole.jsonl")
    [found] = journal.import_(saved(lines, len(lines), CUT_IN_A_CHARACTER)).found
    run = journal.show(found.id)
    assert (whole.status, run.status, len(run.steps)) == ("ok", "interrupted", len(whole.steps))
    assert f"line {len(lines) + 1}," in found.warnings[-1]


@pytest.mark.parametrize("lines", [*(lines for lines, _ in LOGS.values()), story.codex_exec()])
@pytest.mark.parametrize("damaged", [b'{"type": "us', b'ser"}'])
def test_a_log_is_recognised_without_its_first_line(journal, lines, damaged):
    report = journal.import_(saved(lines, 0, damaged))
    assert journal.show(*report.runs).outcome == {"value": story.DONE}


def test_a_record_that_follows_on_the_damaged_line_is_kept(journal):
    lines = story.claude_code()
    report = journal.import_(saved(lines, 9, CUT_IN_A_CHARACTER + json.dumps(lines[9]).encode()))
    run = journal.show(*report.runs)
    assert (run.status, run.outcome) == ("ok", {"value": story.DONE})
    assert "line 10" in report.incomplete[0].reason


def test_a_damaged_record_does_not_affect_the_other_runs(cli, journal):
    file = saved([story.tau(task) for task in range(3)], 1, b'{"task_id": 1, "traj": [')
    assert "a.jsonl: It is damaged at line 2" in cli("import", file).stderr
    runs = [journal.show(run.id) for run in journal.runs()]
    assert [run.steps[-1].facts["fidelity"] for run in runs] == ["replayable"] * 2
