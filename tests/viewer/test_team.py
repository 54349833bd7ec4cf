"""The viewer behind a sign-in proxy."""

import pytest

import runback
from runback.core.identity import Authenticated
from runback.viewer import team
from runback.viewer.app import create_app
from tests.viewer.payments import ask_for_refund
from tests.viewer.reading import TOKEN, Page

ORIGIN = "https://tools.test"
DECISION = "/runback/runs/ticket/steps/1/decision"


def client_of(journal, readers=()):
    sign_in = team.sign_in(
        "X-Forwarded-Email", "X-Forwarded-Groups", ["10.0.4.0/24"], ["ada", "group:money"], readers
    )
    app = create_app(journal, TOKEN, url=team.public_url(f"{ORIGIN}:443/runback/"), sign_in=sign_in)
    return app.test_client()


def ask(client, path, user="ada", groups="", peer="10.0.4.7", form=None, **headers):
    """Sends a request to the app in this process, as the proxy would pass it on."""
    signed_in = {"X-Forwarded-Email": user, "X-Forwarded-Groups": groups, "Origin": ORIGIN}
    return client.open(
        path,
        method="GET" if form is None else "POST",
        data=form,
        headers={"Host": "tools.test", **signed_in, **headers},
        environ_base={"REMOTE_ADDR": peer},
    )


@pytest.mark.parametrize(
    ("request_", "status"),
    [
        ({}, 200),
        ({"user": "bob", "groups": "staff"}, 200),
        ({"user": "bob"}, 403),
        ({"user": "group:money"}, 403),
        ({"user": ""}, 401),
        ({"user": "ada, bob", "groups": "staff"}, 403),
        ({"peer": "127.0.0.1"}, 403),
        ({"peer": "127.0.0.1", "X-Forwarded-For": "10.0.4.7"}, 403),
        ({"Host": "other.test"}, 403),
        ({"Origin": "http://tools.test"}, 403),
    ],
)
def test_only_the_proxy_says_who_a_user_is_and_the_token_is_no_way_in(journal, request_, status):
    client = client_of(journal, readers=["group:staff"])
    assert ask(client, f"/runback/inbox?token={TOKEN}", **request_).status_code == status


def test_the_header_means_nothing_unless_it_is_asked_for(journal):
    client = create_app(journal, TOKEN).test_client()
    assert client.get("/", headers={"X-Forwarded-Email": "ada"}).status_code == 401


def test_a_reader_is_refused_by_every_route_that_changes_something(journal):
    client = client_of(journal)
    url_map = client.application.url_map
    posts = [rule for rule in url_map.iter_rules() if "POST" in rule.methods]
    assert posts
    # Triage only reads runs.
    for rule in (rule for rule in posts if rule.rule != "/triage"):
        values = {name: "cohort" if name == "kind" else 1 for name in rule.arguments}
        path = url_map.bind("localhost").build(rule.endpoint, values, "POST")
        answer = ask(client, f"/runback{path}", user="bob", form={})
        assert (answer.status_code, "may only read" in answer.text) == (403, True), path


@pytest.mark.parametrize("prefix", ["/runback", ""], ids=["kept", "removed by the proxy"])
def test_every_address_on_a_page_is_under_the_prefix(journal, prefix):
    ask_for_refund()
    client = client_of(journal)
    tabs = [f"/runs/ticket{tab}" for tab in ("", "/review", "/conversation")]
    for path in ("/", "/triage", "/inbox", "/scorecard", *tabs, "/runs/no"):
        page = Page(ask(client, prefix + path).text)
        found = [
            tag.get(name, "") for _, tag in page.elements for name in ("href", "src", "action")
        ]
        paths = [address for address in found if address.startswith("/")]
        assert paths and all(address.startswith("/runback/") for address in paths), path


def test_a_score_is_given_under_the_signed_in_name_and_a_reader_has_no_form(any_store, journal):
    ask_for_refund()
    client = client_of(journal)
    path = "/runback/runs/ticket/conversation"
    assert "Save the score" in ask(client, path).text
    assert "Save the score" not in ask(client, path, user="bob").text
    seen = Page(ask(client, path).text).seen_by(f"{path}?page=1#score")
    form = {"name": "correct", "value": "pass", "by": "The boss", "seen": seen}
    answer = ask(client, path, form=form)
    assert answer.location == path
    assert [(score.by, str(score.authenticated)) for score in journal.scores("ticket")] == [
        ("ada", "signed in as ada")
    ]


@pytest.mark.slow
def test_a_resume_keeps_the_signed_in_user(journal, desk):
    desk("question")
    journal.answer("question", 1, "Home", by="Bob")
    client = client_of(journal)
    action = "/runback/runs/question/resume"
    seen = Page(ask(client, "/runback/inbox").text).seen_by(action)
    task = ask(client, action, form={"seen": seen}).location
    while "Refresh" in ask(client, task).headers:
        continue
    assert journal.describe("question")["resumed_by"] == [{"name": "ada", "source": "proxy"}]
    assert "Last resumed signed in as ada" in Page(ask(client, "/runback/runs/question").text).text


def test_a_decision_keeps_the_signed_in_user_and_a_double_click_decides_once(any_store, journal):
    ask_for_refund()
    client = client_of(journal)
    seen = Page(ask(client, "/runback/inbox").text).seen_by(DECISION)
    form = {"decision": "approve", "by": "The boss", "seen": seen, "back": "inbox"}
    for seconds in ("12.5", "12.6"):
        answer = ask(client, DECISION, "eve", "staff, money", form={**form, "seconds": seconds})
        assert answer.location == "/runback/inbox?run=ticket&step=1"
    assert "The boss (signed in as eve)" in Page(ask(client, answer.location).text).text
    assert ask(client, DECISION, form=form).status_code == 409
    (made,) = journal.review("ticket").decisions
    assert (made.by, made.authenticated) == ("The boss", Authenticated("eve", "proxy"))

    journal.withdraw_approval("ticket", 1, by="eve")
    assert journal.review("ticket").decisions[-1].authenticated.source != "proxy"
    card = journal.scorecard()
    assert (card.deciding_time, card.correcting_time) == (12.5, None)
    assert card.basis["deciding_time"].endswith("timed: 1 of 2")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("--approver", "ada"), "--user-header"),
        (("--user-header", "X-User"), "--trusted-proxy"),
        (("--user-header", "X_User"), "not a header's name"),
        (("--user-header", "X-User", "--trusted-proxy", "0.0.0.0/0"), "every address"),
        (("--user-header", "X-User", "--trusted-proxy", "proxy"), "not an IP address"),
        (("--user-header", "X-User", "--trusted-proxy", "::1"), "its address"),
        (("--user-header", "U", "--trusted-proxy", "::1", "--reader", "group:a"), "which groups"),
        (("--url", "tools.test/runback"), "not an address"),
        (("--url", "https://tools.test/inbox"), "address of a page"),
    ],
)
def test_an_unsafe_or_incomplete_set_up_does_not_start(words, message):
    from runback.cli.ui import command

    with pytest.raises(runback.Error) as refusal:
        command.main([*words, "--no-browser"], standalone_mode=False)
    assert message in f"{refusal.value.message} {refusal.value.hint}"
