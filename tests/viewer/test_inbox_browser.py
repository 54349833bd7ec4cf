"""The inbox, the review and the rollback in Chromium."""

import json
import sys
import threading
from pathlib import Path

import pytest

import runback
from runback.viewer import team
from runback.viewer.app import create_app
from tests.support import browser
from tests.viewer import payments
from tests.viewer.payments import ask_for_refund, ledger
from tests.viewer.reading import TOKEN
from tests.viewer.sign_in_proxy import SignInProxy

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.slow

LOWERED = '{"cents": 500, "note": "sorry"}'


def refresh(page):
    """Does what the page's timer does every two seconds."""
    page.evaluate("refresh()")


def edit(page, arguments):
    page.get_by_text("Edit and approve").click()
    page.get_by_label("The arguments").fill(arguments)


def confirm(page, button="Confirm"):
    page.locator("form", has=page.get_by_role("button", name=button)).get_by_label(
        "Your name"
    ).fill("Ada")
    page.get_by_role("button", name=button).click()


def test_a_refused_edit_is_kept_on_the_next_page_and_after_going_back(page, journal):
    ask_for_refund()
    page.goto("/inbox")
    typed = '{"cents": "five", "note": "sorry"}'
    edit(page, typed)
    confirm(page)
    field = page.get_by_label("The arguments")
    expect(page.locator(".field-error")).to_contain_text("does not fit")
    expect(field).to_be_focused()
    expect(field).to_have_value(typed)

    page.go_back()
    ask_for_refund("other")
    refresh(page)
    expect(page.locator(".request")).to_have_count(2)
    expect(page.locator("#edit-ticket-1")).to_be_checked()
    expect(field.first).to_have_value(typed)
    assert journal.show("ticket", 1).decision == "undecided"


def test_what_is_shown_is_what_runs(page, journal):
    ask_for_refund()
    page.goto("/inbox")
    edit(page, '{"note": "sorry"}')
    confirm(page)
    expect(page.locator(".field-error")).to_contain_text("You removed cents")
    assert journal.show("ticket", 1).decision == "undecided"

    edit(page, '{"cents": 500}')
    confirm(page)
    expect(page.locator(".changed-arguments")).to_contain_text("note: left out")
    shown = json.loads(page.locator(".decided .value").inner_text())
    assert shown == journal.show("ticket", 1).input == {"cents": 500}
    ask_for_refund()
    assert journal.show("ticket", 1).input == {"cents": 500, "note": ""}
    assert ledger() == ["refunded 500 "]


def test_a_touched_inbox_stays_live_and_a_stale_form_is_refused(page, journal):
    ask_for_refund()
    page.goto("/inbox")
    edit(page, LOWERED)
    ask_for_refund("other")
    # This is the one test that waits for the timer itself.
    expect(page.locator(".request")).to_have_count(2)
    expect(page.get_by_label("The arguments").first).to_be_focused()

    journal.reject("other", 1, by="Bob", reason="no")
    journal.approve("ticket", 1, by="Bob")
    refresh(page)
    expect(page.locator(".request [data-outdated]")).to_be_visible()
    confirm(page)
    expect(page.get_by_role("alert")).to_contain_text("has changed since you opened it")
    expect(page.locator("#decided")).to_contain_text("by Bob")
    expect(page.locator("main")).to_contain_text(LOWERED)
    assert journal.show("ticket", 1).approval.by == "Bob"


def test_a_live_run_updates_while_a_step_number_is_typed(page):
    has_begun, may_end = threading.Event(), threading.Event()

    @runback.agent
    def long():
        for _ in range(201):
            runback.step(name="read")(lambda: None)()
        runback.step(name="last")(lambda: (has_begun.set(), may_end.wait(60)))()

    thread = threading.Thread(target=long.with_options(id="long"))
    thread.start()
    try:
        has_begun.wait(60)
        page.goto("/runs/long?page=2")
        page.get_by_label("Go to step").fill("7")
    finally:
        may_end.set()
        thread.join()
    refresh(page)
    expect(page.locator("#outcome")).to_be_visible()
    expect(page.get_by_label("Go to step")).to_have_value("7")


def test_a_request_that_is_asked_again_starts_from_the_lowered_amount(page, journal):
    ask_for_refund()
    journal.approve("ticket", 1, by="Bob", args={"cents": 500})
    ask_for_refund(rule='approval = "cents > 100"')
    page.goto("/inbox")
    expect(page.locator(".request")).to_contain_text("Bob approved this call before, with changes")
    expect(page.locator(".changed-arguments")).to_have_text("cents: 500 instead of 24900")
    confirm(page)
    expect(page.locator("#decided")).to_contain_text("Approved with changes")
    assert journal.show("ticket", 1).input["cents"] == 500


def test_outcomes_differ_and_an_approval_is_taken_back(page, journal):
    ask_for_refund()
    page.goto("/inbox")
    page.get_by_label("Your name").fill("Ada")
    page.get_by_role("button", name="Confirm").dblclick()
    expect(page.locator("#decided.good")).to_contain_text("Approved.")
    page.get_by_role("button", name="Take back the approval").press("Enter")
    expect(page.locator("#decided.warn")).to_contain_text("Approval taken back")

    page.locator("#approve-ticket-1").focus()
    for key in ("ArrowRight", "ArrowRight", "Tab", "n", "o", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#decided.bad")).to_contain_text("Rejected")
    expect(page.locator(".decided")).to_contain_text("Ada rejected refund: no")
    made = journal.review("ticket").decisions
    assert [each.decision for each in made] == ["approved", "withdrawn", "rejected"]
    assert made[0].seconds is not None


def test_an_email_is_settled_without_json(page, journal, desk):
    desk("crash")
    page.goto("/inbox")
    expect(page.locator(".keys")).to_contain_text(journal.show("crash", 1).facts["key"])
    page.get_by_label("What it returned").fill("{sent")
    page.get_by_label("Read it as JSON").check()
    confirm(page)
    expect(page.locator(".field:has([name=result]) .field-error")).to_contain_text("not valid JSON")
    page.get_by_label("What it returned").fill("")
    confirm(page)
    expect(page.locator("#decided")).to_contain_text("Settled: it happened")
    expect(page.get_by_role("button", name="Resume")).to_be_visible()
    assert journal.show("crash", 1).status == "ok"


def test_a_rollback_report_outlasts_the_viewer_and_resume_asks_first(page, journal, write):
    journal.record([sys.executable, write("hotel.py", Path(payments.__file__).read_text())], id="a")
    page.goto("/runs/a")
    page.get_by_role("button", name="Roll back…").click()
    page.get_by_role("button", name="Roll it back").click()
    page.wait_for_url("**/runs/a/rollback")

    with browser.serving(create_app(journal, TOKEN)) as restarted:
        page.goto(f"{restarted}/runs/a/rollback?token={TOKEN}")
        expect(page.locator(".finding")).to_contain_text('book(room="double")')
        page.get_by_role("link", name="See the run").click()
        page.get_by_role("link", name="Resume…").click()
        expect(page.locator(".finding")).to_contain_text('book(room="double")')
        page.get_by_role("button", name="Resume").click()
        expect(page.locator(".field-error")).to_be_visible()
        assert ledger() == ["booked", "cancelled"]
        page.get_by_label("perform 1 effect again").check()
        page.get_by_role("button", name="Resume").click()
        page.wait_for_url("**/runs/a")
    assert ledger() == ["booked", "cancelled", "booked"]


def test_a_team_decides_and_signs_off_behind_a_proxy(chromium, journal):
    ask_for_refund()
    sign_in = team.sign_in(
        "X-Forwarded-Email", "X-Forwarded-Groups", ["127.0.0.1"], approvers=["group:finance"]
    )
    with SignInProxy() as proxy, chromium.new_context() as context:
        url = team.public_url(f"{proxy.origin}/tools/runback")
        page, failed = context.new_page(), []
        page.on("response", lambda answer: answer.status < 400 or failed.append(answer.url))
        with browser.serving(create_app(journal, TOKEN, url=url, sign_in=sign_in)) as upstream:
            proxy.upstream = upstream
            proxy.user, proxy.groups = "bob@example.com", "support"
            page.goto(f"{proxy.origin}/tools/runback/inbox")
            expect(page.get_by_text("Only an approver can decide")).to_be_visible()

            proxy.user, proxy.groups = "ada@example.com", "support,finance"
            page.reload()
            confirm(page)
            expect(page.locator("#decided")).to_contain_text("Ada (signed in as ada@example.com)")
            page.get_by_role("link", name="ticket").click()
            page.get_by_role("link", name="Review").click()
            page.get_by_label("The version").fill("1.4")
            page.get_by_label("What to do if").fill("Refund by hand")
            page.get_by_role("button", name="Sign off").click()
            expect(page.locator("#signoffs")).to_contain_text("current Ada (signed in as ada@")
    assert failed == []
    assert journal.review("ticket").signoffs[0].authenticated.name == "ada@example.com"
    assert journal.scorecard().deciding_time is not None
