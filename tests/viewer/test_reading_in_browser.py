"""Finding and reading runs in Chromium."""

import re
import shlex
import sys
import threading

import pytest

import runback
from tests.viewer import chats

pytestmark = pytest.mark.slow
expect = pytest.importorskip("playwright.sync_api").expect

SCROLL_BOXES = """() => [...document.querySelectorAll("main *")].filter(
  (each) => /auto|scroll/.test(getComputedStyle(each).overflowY)).length"""


@runback.step
def echo(value):
    return value


@runback.agent
def echoes(*said):
    for each in said:
        echo(each)


def test_a_triage_group_is_read_and_scored_by_keyboard(page, journal):
    chats.ticket(journal, "Refund the lamp.")
    for item in ("kettle", "chair"):
        chats.ticket(journal, f"Refund the {item}.", is_refunded=False)
    first, second = journal.triage().groups[0].runs

    def press(keys, then):
        for key in keys.split():
            page.keyboard.press(key)
        page.wait_for_url(re.compile(then))

    page.goto("/")
    press("g t", "/triage$")
    page.locator("a.group").first.wait_for()
    press("j Enter", "group=")
    press("j Enter", f"/runs/{first.run}/steps/{first.step}")
    press("c", f"/runs/{first.run}/conversation")
    expect(page.locator(".message").first).to_contain_text("Refund the")
    expect(page.locator("#talk details[open]")).to_have_count(0)

    press("j j j Enter", "conversation")
    expect(page.locator("#step-2 .value").last).to_contain_text('"tier": "gold"')
    expect(page.locator("#step-2 .value").last).to_be_visible()
    assert page.evaluate(SCROLL_BOXES) == 0
    press("s ArrowRight Enter", "#step-2$")
    expect(page.locator("#step-2")).to_contain_text("correct=fail")
    press("n", f"/runs/{second.run}/conversation")
    press("p", f"/runs/{first.run}/conversation")
    press("u", "/triage.*group=")
    assert [score.step for score in journal.scores(first.run) if score.name == "correct"] == [2]


def test_a_filter_matches_a_fork_and_its_fork_but_not_the_original(page, journal):
    echoes.with_options(id="original")("one", "two")
    fork = journal.fork("original", at=1, result="zither").id
    again = journal.fork(fork, at=2, result="harp").id
    page.goto("/")
    page.get_by_role("searchbox").fill("zither")
    page.keyboard.press("Enter")
    page.wait_for_url("/?q=zither")
    expect(page.locator(".what > .id")).to_have_text([again, fork])


def test_two_ticked_runs_can_be_compared_again_after_going_back(page):
    for id in ("older", "newer"):
        echoes.with_options(id=id)(id)
    page.goto("/")
    for box in page.locator("[data-pick]").all():
        box.check()
    for _ in range(2):
        page.get_by_role("button", name="Compare").click()
        page.wait_for_url("/compare?a=older&b=newer")
        page.go_back()
        expect(page.locator("[data-pick]:checked")).to_have_count(2)


def test_the_current_step_of_a_healthy_run_is_running_and_not_failed(page):
    has_begun, may_end = threading.Event(), threading.Event()

    @runback.effect
    def slow():
        has_begun.set()
        may_end.wait(60)

    thread = threading.Thread(target=runback.agent(lambda: slow()).with_options(id="healthy"))
    thread.start()
    try:
        has_begun.wait(60)
        page.goto("/runs/healthy")
        expect(page.locator("#pane")).to_contain_text(re.compile(r"Running now\s+Step 1"))
        expect(page.locator("main")).not_to_contain_text(re.compile("did not succeed|unknown"))
    finally:
        may_end.set()
        thread.join()
    page.evaluate("refresh()")
    expect(page.locator("#pane")).not_to_contain_text("Running now")


def test_the_page_follows_a_resume_from_a_terminal(page, journal, write, cli):
    source = """
        import os, pathlib, runback

        runback.step(name="first")(lambda: 1)()
        if not pathlib.Path("mended").exists():
            os.kill(os.getpid(), 9)
        runback.step(name="second")(lambda: 2)()
    """
    journal.record([sys.executable, str(write("agent.py", source))], id="cut")
    page.goto("/runs/cut")
    expect(page.locator("h1")).to_contain_text("interrupted")
    write("mended", "")
    cli("resume", "cut")
    page.evaluate("refresh()")
    expect(page.locator("h1")).to_have_text("cut ok")
    expect(page.locator("#timeline")).to_contain_text("second")


def test_a_tall_step_at_the_end_keeps_its_title_and_its_button_in_view(page):
    echoes.with_options(id="long")(*range(40), list(range(300)))
    page.goto("/runs/long")
    page.locator("#step-41").click()
    expect(page.locator("#pane h2")).to_contain_text("Step 41")
    page.evaluate("scrollTo(0, document.body.scrollHeight)")
    expect(page.locator("#pane h2")).to_be_in_viewport(ratio=1)
    expect(page.get_by_role("link", name="Fork from here")).to_be_in_viewport(ratio=1)


def test_an_export_names_the_command_that_prints_a_long_value(page, visitor, cli, tmp_path):
    value = "word " * 5000 + "end"
    runback.agent(lambda: [echo(1), len(echo(value))]).with_options(id="my run")()
    file = tmp_path / "export.html"
    file.write_text(visitor.get("/runs/my run/export").html)
    page.goto(file.as_uri())
    command = page.locator("#step-2 .hint code").last.text_content()
    assert command == "runback show 'my run' 2 --json"
    assert value in cli(*shlex.split(command)[1:]).stdout
