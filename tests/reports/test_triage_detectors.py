import json

import httpx
import pytest

import runback
from runback.reports.triage.error_results import error_in, normalised
from runback.reports.triage.transcript import Transcript
from tests.support.conversations import add_runs, calls, conversation, says, user
from tests.support.scripted import model_that
from tests.support.server import completion
from tests.support.trajectories import imported

TICKET = {"id": "T-4410"}
LOOK = calls("get_ticket", TICKET, {"owner": "U-7731", "state": "open"})
CLOSE = calls("close_ticket", TICKET)
CANNOT_CLOSE = calls("close_ticket", TICKET, {"error": "locked"})
END = says("That is all.")
SCHEMA = {"type": "object", "properties": {"id": {"type": "string"}}, "required": ["id"]}
TOOLS = [{"type": "function", "function": {"name": "get_ticket", "parameters": SCHEMA}}]


def found(journal):
    return {group.kind: group.runs[0].step for group in journal.triage().groups}


@pytest.mark.parametrize(
    ("kind", "step", "faulty", "sound"),
    [
        ("tool_error", 2, [calls("get_ticket", TICKET, "Error: no such ticket")], [LOOK]),
        ("tool_error", 2, [CANNOT_CLOSE], [calls("close_ticket", TICKET, {"error": None})]),
        ("loop", 4, [LOOK] * 3, [calls("get_ticket", TICKET, state) for state in "abc"]),
        ("loop", 4, [LOOK] * 3, [LOOK, LOOK, CLOSE, LOOK]),
        ("loop", 3, [says("What is the ticket's number?"), user("Eh?")] * 3, [END, user("Eh?")]),
        ("repeat", 4, [CLOSE, CLOSE], [CLOSE, LOOK]),
        ("empty_reply", 3, [LOOK, says(" "), user("Hello?")], [LOOK]),
        ("invalid_arguments", 1, [calls("get_ticket", '{"id": "T-')], [LOOK]),
        ("invalid_arguments", 1, [calls("get_ticket", {})], [LOOK]),
        ("invalid_arguments", 1, [calls("get_ticket", {"id": 4410})], [LOOK]),
        ("invalid_arguments", 1, [calls("guess", TICKET, "Error: unknown")], [LOOK]),
        (
            "unseen_argument",
            1,
            [calls("get_user", {"id": "U-7731"}), LOOK],
            [LOOK, calls("get_user", {"id": "U-7731"})],
        ),
        (
            "unseen_argument",
            1,
            [calls("send_mail", {"to": "ann@example.com"})],
            [calls("send_mail", {"on": "2031-05-06", "about": "#T4410", "text": "Code 99881"})],
        ),
        (
            "claim",
            3,
            [CANNOT_CLOSE, says("I have closed the ticket."), user("Good.")],
            [CANNOT_CLOSE, says("I could not close the ticket."), user("Pity.")],
        ),
        (
            "effect_in_doubt",
            2,
            [calls("close_ticket", TICKET, None)],
            [calls("get_ticket", TICKET, None)],
        ),
    ],
)
def test_a_detector_tells_a_faulty_run_from_a_sound_one(journal, kind, step, faulty, sound):
    imported(journal, {"tools": TOOLS, "messages": conversation(*sound, END)})
    assert kind not in found(journal)
    imported(journal, {"tools": TOOLS, "messages": conversation(*faulty, END)})
    assert found(journal)[kind] == step


@pytest.mark.parametrize(
    ("said", "expected"),
    [("I have closed the ticket.", {"claim": 3}), ("I have closed my reply with a summary.", {})],
)
def test_claiming_what_only_an_uncalled_tool_does_is_a_fault(journal, said, expected):
    tools = [*TOOLS, {"type": "function", "function": {"name": "close_ticket"}}]
    imported(journal, {"tools": tools, "messages": conversation(LOOK, says(said))})
    assert found(journal) == expected


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ({"status_code": 404, "body": "Not Found"}, "Not Found"),
        ("Error: no seats", "Error: no seats"),
        ("KeyError: 'a'", "KeyError: 'a'"),
        ("Traceback (most recent call last):\n  File\nOSError: full", "OSError: full"),
        ("Order 7 not found.", "Order 7 not found."),
        ('{"error": {"message": "busy", "code": 1}}', "busy"),
        ({"success": False, "reason": "late"}, "late"),
        ({"isError": True, "content": [{"type": "text", "text": "no"}]}, "no"),
        ({"exit_code": 2, "stderr": "bad flag"}, "bad flag"),
        ("Error invoking tool 'a'", "Error invoking tool 'a'"),
        ("SQL Error: no such table", "SQL Error: no such table"),
        ("Time: 1 s\nProcess exited with code 2\nOutput:", "Process exited with code 2"),
        ("Time: 1 s\nProcess exited with code 0\nOutput:", None),
        ("No error: all is well", None),
        ("Error handling is described in chapter 3", None),
        ("No errors found", None),
        ({"errors": [], "ok": True}, None),
        ({"id": 7, "status": "failed", "amount": 3}, None),
        ([{"error": "a row of a log"}], None),
        (False, None),
    ],
)
def test_an_error_is_recognised_in_a_result(result, message):
    assert error_in(result) == message


def test_messages_that_differ_only_in_their_particulars_are_equal():
    one = normalised("Error: user ann has 3.50 in /tmp/a, on card_12", {"name": "ann"})
    assert one == normalised("Error: user bob has 12 in /var/b, on card_9", {"name": "bob"})
    assert normalised("HTTP 404") != normalised("HTTP 500")


@pytest.mark.parametrize(
    ("reason", "step", "faulty", "sound"),
    [
        ("does not confirm", 3, [user("What does it cost?"), CLOSE], [user("Yes."), CLOSE]),
        ("just changed", 3, [user("Yes, but actually wait."), CLOSE], [user("Yes."), CLOSE]),
        ("objects", 1, [user("That's not what I asked for."), END], [user("Thanks."), END]),
        ("declines", 3, [user("Yes."), says("I am unable to.")], [user("Yes."), END]),
        ("hands the task", 3, [user("Yes."), calls("escalate", {})], [user("Yes."), LOOK]),
        ("nothing follows", 2, [user("Go ahead.")], [user("Go ahead."), CLOSE]),
        ("no reply mentions", 4, [user("Yes."), CANNOT_CLOSE, END], [CANNOT_CLOSE, CLOSE, END]),
        ("miscount", 4, [LOOK, says("There are 12 notes.")], [LOOK, END]),
        ("$90", 4, [LOOK, says("It costs $90.")], [calls("get", {}, "90"), says("It costs $90.")]),
        (
            "a later write",
            2,
            [calls("update_ticket", TICKET), CANNOT_CLOSE],
            [calls("update_ticket", {"id": "other"}), CANNOT_CLOSE],
        ),
    ],
)
def test_a_suspect_has_its_reason(journal, reason, step, faulty, sound):
    runs = [(1, 0, conversation(says("Shall I close it?"), *parts)) for parts in (faulty, sound)]
    steps = [
        [suspect.step for suspect in journal.triage(run).suspects if reason in suspect.reason]
        for run in add_runs(journal, *runs)
    ]
    assert steps == [[step], []]


@pytest.mark.parametrize(("tokens", "is_found"), [(900, True), (25, False)])
def test_an_outlier_is_far_above_the_other_runs(journal, tokens, is_found):
    for used in (10, 11, 12, 13, 14, tokens):
        usage = {"prompt_tokens": used, "completion_tokens": 1}
        imported(journal, conversation([{"role": "assistant", "content": "Hi.", "usage": usage}]))
    assert ("outlier" in found(journal)) == is_found


def test_a_conversation_is_read_from_its_last_request_alone(journal, monkeypatch):
    from runback.reports.triage import transcript

    run = imported(journal, conversation(*[LOOK, says("More?"), user("Yes.")] * 10, END))
    read = []
    prompt_of = transcript.prompt_of
    monkeypatch.setattr(transcript, "prompt_of", lambda *a: read.append(a) or prompt_of(*a))
    turns = Transcript(run._recording).turns
    assert len(read) == 1
    assert [turn.latest("user") for turn in turns[1:3]] == [[], ["Yes."]]


def asks(server, path, body):
    return httpx.post(server.url + path, json={"model": "m", **body}, verify=False).json()


ASKED = [{"role": "user", "content": "Look after ticket T-4410."}]
REQUESTS = {
    "/v1/chat/completions": {"messages": ASKED, "tools": TOOLS},
    "/v1/responses": {"input": ASKED, "tools": [{"type": "function", **TOOLS[0]["function"]}]},
    "/v1/messages": {
        "messages": ASKED,
        "max_tokens": 9,
        "tools": [{"name": "get_ticket", "input_schema": SCHEMA}],
    },
    "/v1beta/models/m:generateContent": {
        "contents": [{"role": "user", "parts": [{"text": ASKED[0]["content"]}]}],
        "tools": [{"functionDeclarations": [TOOLS[0]["function"]]}],
    },
}


@pytest.mark.parametrize("path", REQUESTS)
def test_recorded_calls_are_read_in_each_providers_format(journal, server, path):
    agent = runback.agent(lambda: bool(asks(server, path, REQUESTS[path])), name="desk")
    for arguments, kinds in [
        (TICKET, set()),
        ({"id": "T-9999"}, {"unseen_argument"}),
        ({}, {"invalid_arguments"}),
    ]:
        reply = {"tool_calls": [{"name": "get_ticket", "arguments": arguments}]}
        server.answer = model_that(lambda _, reply=reply: reply)
        agent()
        assert {group.kind for group in journal.triage(limit=1).groups} == kinds


@pytest.mark.parametrize(("ending", "kinds"), [("length", {"cut_off": 1}), ("stop", {})])
def test_a_recorded_reply_is_cut_off_only_if_the_provider_says_so(journal, server, ending, kinds):
    reply = completion(json.dumps({"finish_reason": "length"}))
    reply["choices"][0]["finish_reason"] = ending
    server.answer = lambda _: reply
    runback.agent(lambda: bool(asks(server, "/v1/chat/completions", {"messages": ASKED})))()
    assert found(journal) == kinds


def test_the_errors_of_an_unmodified_loop_are_found(journal, server):
    from tests.support.tool_loop import loop, script

    script(server, ("get_ticket", {"id": "a"}))
    runback.agent(lambda: loop(server, lambda name, given: {"error": "ticket 12 is locked"}))()
    [group] = journal.triage().groups
    assert (group.title, group.runs[0].step) == ("get_ticket fails: ticket … is locked", 2)


def test_a_raised_error_and_a_crash_are_found(journal):
    @runback.step
    def fetch(fails):
        if fails:
            raise TimeoutError("after 30 s")

    @runback.agent
    def agent(fails):
        fetch(fails)
        raise KeyError("total")

    for fails in (True, False):
        with pytest.raises((TimeoutError, KeyError)):
            agent(fails)
    titles = {group.title: group.failing for group in journal.triage().groups}
    assert titles == {
        "fetch fails: TimeoutError: after … s": 1,
        "The agent crashes: KeyError: …": 1,
    }
