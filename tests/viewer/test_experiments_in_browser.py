"""Forks and experiments from their forms, in Chromium. The model is a loopback stand-in."""

import json
import os
import select
import shutil
import socket
import sys
import threading
from pathlib import Path

import pytest

from runback.experiments.plans import read_plan
from runback.journal import store_of
from tests.support.desk import Desk, pays
from tests.support.server import Reply, completion
from tests.viewer.test_every_page import CHECK, OVERFLOW, PHONE, WIDE

pytestmark = pytest.mark.slow

HALF = 'called("refund", {"cents": 50})'
ORDER = {"id": "A-1", "notes": "An old lamp. " * 40, "price": 1.5, "status": "pending"}


@pytest.fixture
def expect(page):
    from playwright.sync_api import expect

    return expect


@pytest.fixture
def model(server, monkeypatch):
    """It refunds the policy's share, or half if its instructions say so."""

    def answer(request):
        instructions, *_, last = (each["content"] for each in request.json["messages"])
        percent = json.loads(last).get("percent") if last.startswith("{") else last
        return completion("50" if "half" in instructions else str(percent))

    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    server.answer = answer
    return server


@pytest.fixture
def record(journal, model):
    shutil.copy(Path(__file__).with_name("refunds.py"), "refunds.py")
    return lambda id: journal.record([sys.executable, "refunds.py", id], id=id)


@pytest.fixture
def imported(journal, write, model):
    call = {"id": "c", "function": {"name": "get_order", "arguments": "{}"}}
    messages = [
        {"role": "system", "content": "\nBe brief.\r\n"},
        {"role": "user", "content": "Where is my lamp?"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": json.dumps(ORDER)},
        {"role": "assistant", "content": "It is pending."},
    ]
    chat = write("chat.json", json.dumps({"model": "small", "messages": messages}))
    run = journal.show(journal.import_([chat]).runs[0])
    return f"/runs/{run.id}/steps/{run.step('get_order').number}"


def press(page, name):
    page.get_by_role("button", name=name, exact=True).press("Enter")


def tab(page, name):
    page.locator(".choices > label", has_text=name).click()


def require_accessible(page):
    page.evaluate(pytest.importorskip("axe_playwright_python.base").AXE_SCRIPT)
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size(PHONE)
    assert page.evaluate(CHECK, None) + page.evaluate(OVERFLOW) == []
    page.emulate_media(color_scheme="light")
    page.set_viewport_size(WIDE)


def test_an_edit_survives_other_tabs_other_steps_and_forking_again(
    page, expect, journal, imported, model
):
    page.goto(f"{imported}/fork")
    tab(page, "Instructions")
    press(page, "Run the fork")
    expect(page.get_by_role("alert")).to_contain_text("Nothing is changed yet")
    assert len(journal.runs()) == 1

    tab(page, "Result")
    result = page.get_by_label("What this step returns")
    assert result.input_value() == json.dumps(ORDER, indent=2)
    edited = result.input_value().replace("pending", "delivered")
    result.fill(edited)
    page.locator("#step-1").click()
    expect(result).to_be_hidden()
    page.go_back()
    expect(result).to_have_value(edited)
    page.goto(imported)
    page.keyboard.press("f")
    expect(result).to_have_value(edited)
    tab(page, "Instructions")
    expect(page.locator("[data-summary]")).to_contain_text("This changes the result.")
    press(page, "Run the fork")

    expect(page.locator("#edited mark")).to_have_text(["pending", "delivered"])
    expect(page.locator("#edited .after")).to_contain_text(ORDER["notes"])
    expect(page.get_by_text("In the result, status from")).to_be_visible()
    sent = json.dumps(ORDER | {"status": "delivered"})
    assert journal.describe(journal.runs()[0])["fork"]["changed"] == [
        {"change": "result", "to": sent}
    ]
    assert model.received[-1].json["messages"][-1]["content"] == sent
    require_accessible(page)

    page.evaluate("sessionStorage.clear()")
    page.get_by_role("link", name="Fork again").click()
    expect(result).to_have_value(edited)
    press(page, "Discard the edits")
    expect(result).to_have_value(json.dumps(ORDER, indent=2))
    result.fill('Error: no "such" order')
    press(page, "Run the fork")
    expect(page.get_by_role("alert")).to_contain_text("Plain text")
    page.get_by_label("Format").select_option("text")
    press(page, "Run the fork")
    expect(page.locator("#edited .after")).to_contain_text('Error: no "such" order')
    assert model.received[-1].json["messages"][-1]["content"] == 'Error: no "such" order'


@pytest.mark.parametrize("kind", ["recorded", "imported"])
def test_a_model_that_refuses_has_made_no_decision(page, expect, model, request, kind):
    if kind == "recorded":
        request.getfixturevalue("record")("a")
        step = "/runs/a/steps/1"
    else:
        step = request.getfixturevalue("imported")
    model.answer = lambda request: Reply({"error": {"message": "Incorrect API key"}}, 401)
    page.goto(f"{step}/fork")
    page.get_by_label("What this step returns").fill('{"percent": 50}')
    press(page, "Run the fork")
    expect(page.locator(".notice.bad")).to_contain_text("HTTP status 401")
    assert set(page.locator(".contrast .tag").all_inner_texts()) == {"unknown"}
    assert page.locator(".differing:not(.went-wrong)", has_text="401").count() == 0


def test_eight_improved_and_two_regressed_is_explained(page, expect, journal, server):
    desk = Desk(server)
    desk.percent = lambda order: 100 if order < 8 else 50
    for order in range(10):
        desk.record(f"run-{order}", order)
    desk.percent = lambda order: 50 if order < 8 else 100
    cohort = journal.cohort(at="policy", refresh="policy", check=pays(50), jobs=1)
    assert (cohort.improved, cohort.regressed, cohort.control["asked"]) == (8, 2, 10)
    assert cohort.difference.low < 0
    assert (cohort.to_json()["more_runs"], cohort.fewest_more_runs) == (5, 2)
    page.goto(f"/experiments/{cohort.id}")
    expect(page.locator("#verdict")).to_contain_text("about 5 more runs could decide")
    expect(page.get_by_text("+60 points")).to_be_visible()
    expect(page.get_by_text("-11 to +")).to_be_visible()


@pytest.mark.usefixtures("any_store")
def test_a_cohort_is_estimated_started_stopped_and_continued(page, expect, journal, record, model):
    record("a")
    record("b")
    answer, has_asked, may_answer = model.answer, threading.Event(), threading.Event()
    model.answer = lambda request: (has_asked.set(), may_answer.wait(60), answer(request))[-1]
    model.connections.clear()
    # One store is enough for the slow parts: an agent that ignores Ctrl-C, and the page's checks.
    is_thorough = "postgres" not in os.environ["RUNBACK_STORE"]
    if is_thorough:
        Path("stubborn").touch()

    page.goto("/experiments")
    page.get_by_role("link", name="New cohort").press("Enter")
    page.get_by_label("The step at which").fill("model")
    page.get_by_label("The instructions").fill("Refund half.")
    page.get_by_label("What is true").fill(HALF)
    press(page, "Estimate")
    expect(page.locator("#estimate")).to_contain_text("Model calls4")
    assert journal.experiments() == []
    if is_thorough:
        require_accessible(page)
    press(page, "Start")
    assert has_asked.wait(60)
    expect(page.get_by_role("status").get_by_text("0 of 2 runs")).to_be_visible()
    if is_thorough:
        require_accessible(page)
    press(page, "Stop")
    expect(page.locator("h1")).to_contain_text("was stopped")
    # Each fork was waiting for the model, and its connection closes when its process ends.
    for connection in model.connections:
        assert select.select([connection], [], [], 10)[0]
        assert connection.recv(1, socket.MSG_PEEK) == b""
    may_answer.set()

    page.get_by_role("link", name="See the results so far").click()
    page.get_by_role("link", name="Continue…").click()
    press(page, "Estimate")
    press(page, "Start")
    expect(page.locator("#verdict")).to_contain_text("better than its control in 2 of 2 runs")
    expect(page.get_by_text(f"Checked with {HALF}")).to_be_visible()
    (cohort,) = journal.experiments()
    assert (cohort.improved, cohort.control["asked"]) == (2, 2)
    assert not read_plan(store_of(journal), cohort.id).change.allow_effects
    assert Path("ledger").read_text().split() == ["100", "100"]


def test_blame_and_a_sweep_start_from_a_run(page, expect, journal, record, model, write):
    write("runback.toml", f"[checks.half]\nexpression = '{HALF}'\n")
    record("a")
    page.goto("/runs/a")
    page.get_by_role("link", name="Sweep…").click()
    page.get_by_label("Only this step").fill("refund")
    press(page, "Estimate")
    press(page, "Start")
    expect(page.locator("#findings")).to_contain_text("refund would take place twice")
    page.get_by_role("link", name="See the fork that shows it").first.click()
    expect(page.locator("h1")).to_contain_text(journal.experiment("last").findings[0].fork)

    model.answer = lambda request: completion("50")
    page.goto("/runs/a/blame")
    page.get_by_role("link", name="Find the step…").click()
    page.get_by_label("The most forks").fill("3")
    press(page, "Estimate")
    press(page, "Start")
    expect(page.get_by_text(f"Checked with half: {HALF}")).to_be_visible()
    expect(page.get_by_text("in 3 forks")).to_be_visible()
    assert Path("ledger").read_text().split() == ["100"]
    page.goto("/experiments")
