import pytest

import runback
from tests.support import trajectories as story
from tests.support.trajectories import claude_answer as answer
from tests.support.trajectories import claude_call as call
from tests.support.trajectories import claude_line as line
from tests.support.trajectories import claude_result as result
from tests.support.trajectories import imported, prompt, save, tokens

OPENING = [line("user", "u1", None, "One"), answer("a1", "u1", "1")]


def session(journal, *lines):
    return imported(journal, lines, "a.jsonl")


def kinds(run):
    return [step.kind for step in run.steps]


def test_an_answer_of_several_lines_is_one_call_and_counts_once(journal):
    run = session(journal, *story.claude_code())
    assert kinds(run) == ["model", "tool", "model", "human", "model", "tool", "model"]
    assert (run.status, run.input, run.outcome) == ("ok", story.ASKED, {"value": story.DONE})
    assert tokens(journal, run) == (40, 8)
    assert "Look it up." in str(run._recording.noted("source"))
    other = story.claude_code()
    other[4] = result("r1", "a2", "t1", "no such order")
    assert journal.diff(run, session(journal, *other)).first_difference["step"] == 2


def test_parallel_calls_whose_results_come_between_them_are_one_answer(journal):
    run = session(
        journal,
        OPENING[0],
        answer("a1", "u1", call("Read", {"path": "a"}, "t1"), id="m"),
        result("r1", "a1", "t1", "text of a"),
        answer("a2", "a1", call("Bash", {"command": "b"}, "t2"), id="m"),
        {"type": "progress", "uuid": "p", "parentUuid": "a2"},
        result("r2", "a2", "t2", "no b", is_error=True),
        answer("a3", "r1", "Done"),
    )
    assert [(s.status, s.effect) for s in run.steps[1:3]] == [("ok", False), ("error", True)]
    assert prompt(run.step(4)) == ["One", None, "text of a", "no b"]
    assert tokens(journal, run) == (20, 4)


def test_a_rewound_branch_counts_but_is_in_no_later_prompt(journal):
    wrong = [line("user", "u2", "a1", "Wrong"), answer("a2", "u2", "w")]
    run = session(
        journal, *OPENING, *wrong, line("user", "u3", "a1", "Two"), answer("a3", "u3", "2")
    )
    assert prompt(run.step(3)) == ["One", "1", "Wrong"]
    assert prompt(run.step(5)) == ["One", "1", "Two"]
    assert tokens(journal, run) == (30, 6)


@pytest.mark.parametrize(
    ("segment", "kept"), [(None, []), ({"headUuid": "a1", "tailUuid": "a1"}, ["1"])]
)
def test_after_a_compaction_the_prompt_starts_with_the_summary(journal, segment, kept):
    boundary = {"type": "system", "subtype": "compact_boundary", "uuid": "b", "parentUuid": None}
    run = session(
        journal,
        *OPENING,
        {**boundary, "logicalParentUuid": "a1", "compactMetadata": {"preservedSegment": segment}},
        line("user", "s", "b", "Summary", isCompactSummary=True),
        answer("a2", "s", "2"),
    )
    assert (kinds(run), prompt(run.step(2))) == (["model", "model"], ["Summary", *kept])


@pytest.mark.parametrize("agent", [{}, {"agentId": "x"}])
@pytest.mark.parametrize("is_inline", [True, False])
def test_a_sub_agent_is_a_run_of_its_own(journal, is_inline, agent):
    inner = [
        line("user", "s1", None, "Look", isSidechain=True, **agent),
        answer("s2", "s1", "Seen", isSidechain=True, **agent),
    ]
    before = [OPENING[0], answer("a1", "u1", call("Task", {"prompt": "Look"}, "t"))]
    after = [result("r", "a1", "t", "Seen"), answer("a2", "r", "Done")]
    if is_inline:
        save("project/a.jsonl", before + inner + after)
    else:
        save("project/a.jsonl", before + after)
        save("project/a/subagents/agent-x.jsonl", inner)
    main, sub_agent = map(journal.show, journal.import_("project").runs)
    assert (tokens(journal, main), tokens(journal, sub_agent)) == ((20, 4), (10, 2))
    assert sub_agent.tags["parent_session"] == main.tags["session"]
    assert len(journal.runs(thread="session-1")) == 2
    assert (sub_agent.input, prompt(main.step(3))) == ("Look", ["One", None, "Seen"])


@pytest.mark.parametrize(
    "mark",
    [{}, {"sessionId": "later"}, {"sessionId": "later", "forkedFrom": {"sessionId": "session-1"}}],
)
def test_a_resumed_session_does_not_count_the_lines_that_it_repeats(journal, mark):
    own = [line("user", "u2", "a1", "Two"), answer("a2", "u2", "2")]
    copies = [{**each, **mark} for each in OPENING]
    save("project/a.jsonl", copies + [{**each, "sessionId": "later"} for each in own])
    save("project/b.jsonl", OPENING + OPENING)
    later, first = map(journal.show, journal.import_("project").runs)
    assert (tokens(journal, first), tokens(journal, later)) == ((10, 2), (10, 2))
    assert prompt(later.steps[-1]) == ["One", "1", "Two"]
    assert journal.import_("project").added == journal.import_("project/a.jsonl").added == []


def test_a_resumed_session_is_compared_with_those_that_were_imported_earlier(journal):
    first = session(journal, *OPENING)
    lines = [*OPENING, line("user", "u2", "a1", "Two"), answer("a2", "u2", "2")]
    later = session(journal, *({**each, "sessionId": "later"} for each in lines))
    assert (tokens(journal, first), tokens(journal, later)) == ((10, 2), (10, 2))
    assert session(journal, *OPENING).id == first.id


def test_what_claude_code_writes_as_the_user_is_no_persons_step(journal):
    image = {"type": "image", "source": {"media_type": "image/png", "data": "AA=="}}
    run = session(
        journal,
        *OPENING,
        line("user", "m", "a1", "Caveat", isMeta=True),
        line("user", "c", "m", "<command-name>/model</command-name>"),
        line("user", "o", "c", "<local-command-stdout>Set</local-command-stdout>"),
        line("user", "u2", "o", [image]),
        answer("a2", "u2", "2"),
    )
    assert kinds(run) == ["model", "human", "model"]
    assert prompt(run.step(3))[-1][0]["image_url"] == {"url": "data:image/png;base64,AA=="}


def test_an_error_of_the_api_is_a_failed_call_and_no_answer(journal):
    failure = answer("e", "u1", "API Error: 529", isApiErrorMessage=True)
    failed = session(journal, OPENING[0], failure)
    assert (failed.status, failed.step(1).status) == ("failed", "error")
    assert tokens(journal, failed) == (None, None)
    retried = session(journal, OPENING[0], failure, answer("a1", "e", "1"))
    assert (retried.status, prompt(retried.step(2))) == ("ok", ["One"])


def test_a_file_without_a_step_is_never_a_silent_success(cli, journal):
    save("project/empty.jsonl", story.claude_code()[:1])
    with pytest.raises(runback.Error, match="no model call and no tool call"):
        journal.import_("project/empty.jsonl")
    save("project/a.jsonl", OPENING)
    assert "empty.jsonl: Conversations with no model call" in cli("import", "project").stderr
    assert len(journal.runs()) == 1
