"""What the forms accept, and where they say why they do not."""

import contextlib
import json
import sys

import pytest

import runback
from tests.support.server import completion
from tests.viewer import chats
from tests.viewer.payments import ask_for_refund

DECISION = "/runs/ticket/steps/1/decision"

PLAIN_AGENT = """
    import json, sys
    from urllib.request import Request, urlopen

    def refund(cents, note="none"):
        return f"{cents} {note}"

    schema = {"properties": {"cents": {}, "note": {}}, "required": ["cents"]}
    tools = [{"type": "function", "function": {"name": "refund", "parameters": schema}}]
    body = {"model": "small", "messages": [{"role": "user", "content": "Hello"}], "tools": tools}
    request = Request(sys.argv[1], json.dumps(body).encode(), {"content-type": "application/json"})
    (call,) = json.load(urlopen(request))["choices"][0]["message"]["tool_calls"]
    given = json.loads(call["function"]["arguments"])
    print(%s)
"""


def edit(visitor, arguments, status=200, path=DECISION):
    return visitor.send(path, path, status, decision="edit", arguments=arguments, by="Ada")


def invalid_fields(page):
    return [tag["name"] for _, tag in page.elements if "aria-invalid" in tag]


@pytest.mark.parametrize("by_position", [True, False])
def test_a_deleted_argument_reaches_neither_the_effect_nor_its_undo(
    visitor, journal, write, by_position
):
    write("runback.toml", "[tools.refund]\napproval = true\n")
    done, undone = [], []

    @runback.effect(undo=undone.append)
    def refund(cents, account="own", note=""):
        done.append((cents, account, note))

    @runback.agent
    def agent():
        return refund(5, "other", "sorry") if by_position else refund(5, account="other", note="x")

    with contextlib.suppress(runback.Waiting):
        agent.with_options(id="ticket")()
    assert "account: left out" in edit(visitor, '{"cents": 5, "note": "kept"}').text
    agent.with_options(id="ticket")()
    assert done == [(5, "own", "kept")]
    assert journal.show("ticket", 1).input == {"cents": 5, "account": "own", "note": "kept"}
    assert journal.describe("ticket")["resumed_by"][0]["source"] == "system"
    assert journal.replay("ticket", agent=agent).verdict == "match"

    journal.rollback("ticket", to=0, agent=agent)
    (call,) = undone
    assert call.input == {"cents": 5, "account": "own", "note": "kept"}
    assert "other" not in (*call.args, *call.kwargs.values())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("calling", "printed"),
    [("refund(**given)", "5 none"), ("given", "{'cents': 5}")],
    ids=["a plain function", "no function"],
)
def test_an_undecorated_agent_runs_without_a_deleted_argument(
    visitor, journal, write, server, calling, printed
):
    write("runback.toml", "[tools.refund]\napproval = true\n")
    (reply, _) = chats.call("refund", "", cents=5, note="sorry")
    server.answer = lambda request: completion(reply)
    script = write("agent.py", PLAIN_AGENT % calling)
    journal.record([sys.executable, script, f"{server.url}/v1/chat/completions"], id="ticket")
    path = "/runs/ticket/steps/2/decision"
    assert "You removed cents" in edit(visitor, '{"note": "sorry"}', 400, path).text
    edit(visitor, '{"cents": 5}', path=path)
    journal.resume("ticket")
    assert journal.describe("ticket")["outcome"]["stdout"].strip() == printed
    assert journal.show("ticket", 2).input == {"cents": 5}


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ('{"note": "sorry"}', "You removed cents"),
        ('{"cents": 5, "note": "", "cents": 9000}', "'cents' is given 2 times"),
        ("[5]", "have to be a JSON object"),
    ],
)
def test_an_edit_that_cannot_run_as_shown_is_refused(visitor, journal, typed, words):
    ask_for_refund()
    page = edit(visitor, typed, 400)
    assert words in page.text
    assert invalid_fields(page) == ["arguments"]
    assert journal.show("ticket", 1).decision == "undecided"


def test_a_score_from_a_stale_page_is_refused(visitor, journal):
    ask_for_refund()
    path = "/runs/ticket/conversation"

    def save(page, status):
        state = {"seen": page.seen_by(f"{path}?page=1#score"), "known": page.value_of("known")}
        return visitor.post(path, status, name="correct", value="pass", by="Ada", **state)

    page = visitor.get(path)
    journal.approve("ticket", 1, by="Bob")
    page = save(page, 409)
    assert "This run has changed" in page.text
    journal.score("ticket", "correct", "fail", by="Ada")
    page = save(page, 409)
    assert "Ada has given correct=fail" in page.text

    journal.score("ticket", "correct", "fail", by="Bob")
    save(page, 200)
    assert {each.by: each.value for each in journal.scores("ticket")} == {"Ada": True, "Bob": False}


def test_a_mistake_in_an_experiment_stands_beside_its_field(visitor):
    runback.agent(lambda: runback.step(name="rate")(lambda: 1)()).with_options(id="a")()
    good = {"run": "a", "at": "rate", "change": "result", "result": "2", "max_samples": "3"}
    good |= {"check": "expression", "expression": "true"}
    for kind, wrong, field in [
        ("cohort", {"at": "nowhere"}, "at"),
        ("cohort", {"change": "model", "result": "{"}, "result"),
        ("cohort", {"expression": "called("}, "expression"),
        ("cohort", {"budget": "-1"}, "budget"),
        ("blame", {"run": "nothing"}, "run"),
        ("blame", {"against": "nothing"}, "against"),
        ("blame", {"max_samples": "0"}, "max_samples"),
        ("sweep", {"check": "judge", "question": "Is it right?"}, "judge_model"),
    ]:
        page = visitor.post(f"/experiments/new/{kind}", 400, **good | wrong)
        assert invalid_fields(page) == [field]
        if field == "result":
            ticked = [tag["id"] for _, tag in page.elements if "checked" in tag]
            assert "change-result" in ticked


def test_a_search_says_why_each_run_matches_and_counts_as_the_command_line_does(
    visitor, journal, cli
):
    chats.ticket(journal, "Refund my gold ring.")
    chats.ticket(journal, "Refund my lamp.", tags={"tier": "goldfish"})
    chats.ticket(journal, "Refund my kettle.", is_refunded=False)
    for search in ("gold", "refund my", '"gift card"', "LAMP refund", "A-1"):
        count = len(json.loads(cli("runs", "--search", search, "--json").stdout))
        assert f"in the content of {count} run" in visitor.get(f"/?q={search}").text
    assert "Found in the tag tier=goldfish" in visitor.get("/?q=goldf").text
    assert "Found in the tag" not in visitor.get("/?q=lamp").text


def test_triage_gives_advice_that_a_page_can_follow(visitor, journal):
    chats.ticket(journal, "Refund my kettle.", is_refunded=False)
    text = visitor.settled("/triage").text
    assert "score a run on its Conversation tab" in text
    assert "--" not in text
