import pytest

from runback.core.settings import DEFAULTS
from runback.interop import trajectories
from runback.interop.identity import id_of
from runback.interop.storing import store_trace
from tests.support import trajectories as story
from tests.support.trajectories import imported, prompt, save, tokens


def uuid_at(millisecond):
    return f"019dbc03-{millisecond:04x}-7000-8000-000000000000"


def line(kind, second=0, **payload):
    return {"timestamp": f"2026-01-05T10:00:{second:02}Z", "type": kind, "payload": payload}


def says(role, text, second=0):
    content = [{"type": "input_text", "text": text}]
    return line("response_item", second, type="message", role=role, content=content)


def turn(text, count, second=0, turn_id=None):
    usage = {"input_tokens": count, "output_tokens": 1}
    return [
        line("event_msg", second, type="task_started", turn_id=turn_id),
        says("user", text, second),
        says("assistant", text.lower(), second),
        line("event_msg", second, type="token_count", info={"last_token_usage": usage}),
        line("event_msg", second, type="task_complete"),
    ]


def meta(id, **fields):
    return line("session_meta", id=id, instructions=story.POLICY, **fields)


PARENT = [meta("parent"), *turn("One", 10, turn_id=uuid_at(1))]
WITHOUT_IDS = [meta("parent"), *turn("One", 10)]
FORKS = {
    "turn ids": [meta(uuid_at(5)), *PARENT, *turn("Two", 20, turn_id=uuid_at(6))],
    "times": [meta("fork", forked_from_id="parent"), *WITHOUT_IDS, *turn("Two", 20, second=9)],
    "ordinals": [
        {**each, "ordinal": ordinal}
        for ordinal, each in enumerate(
            [meta("fork", subagent_history_start_ordinal=7), *PARENT, *turn("Two", 20)]
        )
    ],
}


@pytest.mark.parametrize("sign", FORKS)
def test_what_a_fork_copied_is_in_its_prompt_and_does_not_count(journal, sign):
    run = imported(journal, FORKS[sign], "a.jsonl")
    assert (tokens(journal, run), run.input, run.tags["forked_from"]) == ((20, 1), "Two", "parent")
    assert prompt(run.step(1)) == [story.POLICY, "One", "one", "Two"]


def test_a_fork_that_shows_no_boundary_is_compared_with_its_parent(journal):
    fork = save("a.jsonl", [meta("fork"), *WITHOUT_IDS, *turn("Two", 20)])
    report = journal.import_([fork, save("b.jsonl", WITHOUT_IDS)])
    assert [tokens(journal, run) for run in report.runs] == [(20, 1), (10, 1)]


def test_a_rewound_turn_counts_but_is_in_no_later_prompt(journal):
    aborted = says("user", "<turn_aborted>Stopped</turn_aborted>")
    rewind = line("event_msg", type="thread_rolled_back", num_turns=1)
    lines = [*PARENT, *turn("Wrong", 20), aborted, rewind, *turn("Two", 30)]
    run = imported(journal, lines, "a.jsonl")
    assert prompt(run.step(3))[1:] == ["One", "one", "Wrong"]
    assert prompt(run.steps[-1])[1:] == ["One", "one", "Two"]
    assert (tokens(journal, run), run.steps[-1].facts["fidelity"]) == ((60, 3), "replayable")


def test_a_run_that_an_earlier_version_read_otherwise_is_not_added_again(journal):
    [trace] = trajectories.read_documents(FORKS["times"])
    earlier = trace.earlier_reading
    store_trace(journal._store, id_of(earlier), earlier, {}, DEFAULTS)
    report = journal.import_(save("a.jsonl", FORKS["times"]))
    assert (report.runs, report.added) == ([id_of(earlier)], [])
    assert "earlier version" in report.incomplete[0].reason
