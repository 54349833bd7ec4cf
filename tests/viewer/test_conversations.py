"""A run as one conversation, and scoring it there."""

import re
from functools import partial

import httpx2
import pytest

import runback
from runback.query import excerpts
from runback.reports.conversation import entries_of, places_of, steps_to_read
from tests.viewer import chats
from tests.viewer.chats import call, say

replies = []


@runback.step(kind="model")
def model(messages):
    return replies.pop(0)


def exchange(run, start=0):
    """Returns each entry as its depth in dashes, its kind, and its text, name or count."""
    steps = steps_to_read(run)
    return [
        f"{'-' * each.depth}{each.kind} {each.text or each.dropped or each.step.name}"
        for each in entries_of(steps, start, len(steps))
    ]


def test_an_imported_run_has_each_message_once_from_the_opening_on(journal):
    messages = [
        *(say("system", "Be brief."), say("user", "yes"), say("assistant", "Sure?")),
        *(say("user", "yes"), *call("refund", "done"), say("assistant", "Sure?")),
        say("user", "yes"),
    ]
    run = journal.show(chats.import_chat(journal, messages))
    assert exchange(run) == [
        *("system Be brief.", "user yes", "assistant Sure?", "user yes"),
        *("step refund", "assistant Sure?", "user yes"),
    ]
    assert exchange(run, start=2) == ["step refund", "assistant Sure?", "user yes"]
    steps = steps_to_read(run)
    places = places_of(entries_of(steps, 0, len(steps)))
    assert [sorted(numbers) for numbers in places.values()] == [[1], [2], [3, 4], [5], [6]]


def test_a_sub_agent_and_a_compaction_repeat_nothing(journal):
    @runback.agent
    def researcher():
        return model([say("system", "Research."), say("user", "Plan a trip.")])

    @runback.agent
    def planner():
        talk = [say("system", "Plan."), say("user", "Plan a trip.")]
        talk += [say("assistant", model(talk).upper()), say("user", researcher())]
        talk += [say("assistant", model(talk)), say("user", "Go on.")]
        model([talk[0], say("user", "In short: Rome."), *talk[-2:]])

    replies[:] = ["I will ask.", "Rome.", "Rome it is.", "Booked."]
    planner()
    assert exchange(journal.show("last")) == [
        *("system Plan.", "user Plan a trip.", "assistant I will ask.", "step researcher"),
        *("-system Research.", "-user Plan a trip.", "-assistant Rome."),
        *("user Rome.", "assistant Rome it is."),
        *("gap 3", "user In short: Rome.", "user Go on.", "assistant Booked."),
    ]


def test_a_call_without_a_step_has_the_result_that_the_model_was_told(journal, visitor):
    asking, result = call("look_up", '{"cents": 5}', order="A-1")
    replies[:] = [asking, "Five."]

    @runback.agent
    def agent():
        model([say("user", "How much?")])
        model([say("user", "How much?"), asking, result])

    agent()
    run = journal.show("last")
    assert exchange(run) == ["user How much?", "call look_up", "assistant Five."]
    page = visitor.get(f"/runs/{run.id}/conversation")
    assert 'as the model was told { "cents": 5 }' in page.text


def test_a_provider_that_keeps_the_history_shows_no_gap_and_loses_no_message(journal, server):
    text = {"type": "output_text", "text": "Sure?"}
    reply = {"type": "message", "role": "assistant", "content": [text]}
    server.answer = lambda request: {"id": "r", "status": "completed", "output": [reply]}

    @runback.agent
    def agent():
        for earlier in ({}, {"previous_response_id": "r"}, {"previous_response_id": "r"}):
            body = {"model": "m", "input": "yes", **earlier}
            httpx2.post(f"{server.url}/v1/responses", json=body)

    agent()
    assert exchange(journal.show("last")) == ["user yes", "assistant Sure?"] * 3


def test_a_run_without_messages_shows_its_input_and_outcome(visitor):
    double = runback.step(name="double")(lambda number: 2 * number)
    runback.agent(lambda number: double(number) + 1).with_options(id="sum")(20)
    text = visitor.get("/runs/sum/conversation").text
    assert text.index("The run's input") < text.index("double(number=20)") < text.index("41")


def test_a_long_conversation_is_paged_and_a_link_lands_on_its_step(visitor, journal, monkeypatch):
    monkeypatch.setattr("runback.viewer.pages.conversations._STEPS_SHOWN", 20)
    roles = ["user", "assistant"] * 30
    run = chats.import_chat(journal, [say(role, f"<{n}>") for n, role in enumerate(roles)])
    page = visitor.get(f"/runs/{run}/conversation?step=45")
    shown = [n for n in range(60) for _ in range(page.text.count(f"<{n}>"))]
    assert shown == list(range(41, 60))


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (' {"a": "[1]"}', '{\n  "a": JSON text[\n    1\n  ]\n}'),
        ('"{\\"a\\": 1}"', '{\n  "a": 1\n}'),
        ({"a": "x\ny\\n"}, '{\n  "a": "x\ny\\\\n"\n}'),
        ('"quoted"', '"quoted"'),
        ("[not JSON]", "[not JSON]"),
        ("[1.50]", "[\n  1.5\n]"),
        ('{"cents": 9000, "cents": 1}', '{"cents": 9000, "cents": 1}'),
        ("[12345678901234567890.5]", "[12345678901234567890.5]"),
    ],
)
def test_json_is_formatted_inside_strings_too(value, text):
    assert "".join(piece for _, piece in excerpts.shown(value).pieces) == text


@pytest.mark.usefixtures("any_store")
def test_a_person_scores_a_run_and_a_step(visitor, journal):
    run = chats.ticket(journal, "Refund my lamp.")
    path = f"/runs/{run}/conversation"
    send = partial(visitor.send, path, f"{path}?page=1#score")
    send(name="correct", value="fail", by="Ada", reason="Wrong card.")
    page = send(name="tone", value="other", other="curt", step="5", by="Ada")
    assert re.search(r"correct=fail Ada \((system user|database role) \S+\) Wrong card.", page.text)
    assert page.value_of("name") == "tone"
    given = [(s.name, s.value, s.step, s.by) for s in journal.scores(run) if s.source == "person"]
    assert given == [("correct", False, None, "Ada"), ("tone", "curt", 5, "Ada")]

    for wrong, words in [
        ({"name": "tone"}, "has no value"),
        ({"name": "a=b", "value": "pass"}, "cannot be"),
        ({"name": "tone", "value": "pass", "step": "99"}, "has no step"),
    ]:
        page = send(400, reason="Kept.", **wrong)
        assert words in page.text
        assert page.value_of("reason") == "Kept."
    assert len(journal.scores(run)) == 3
