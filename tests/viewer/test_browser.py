"""The `runback ui` command in Chromium: the demo, a live run, and markup in every field."""

import json
import re
import sys
import threading

import pytest

import runback
from tests.support import browser
from tests.viewer.reading import crawl

pytestmark = pytest.mark.slow

MARKUP = (
    "</textarea></title></pre>'\"><img id=planted src=/planted onerror=document.title=1>"
    "<script id=planted>document.title=1</script>{{7*7}}"
)


def test_in_a_real_browser(chromium, journal, visitor, write, tmp_path):
    from playwright.sync_api import expect

    with browser.viewer(journal.url) as address, chromium.new_context() as context:
        page, faults, requests = context.new_page(), [], []
        page.set_default_timeout(60_000)
        page.on("console", lambda message: faults.append(message.text))
        page.on("pageerror", faults.append)
        page.on("request", lambda request: requests.append(request.url))
        base = address.partition("/?")[0]
        assert base.startswith("http://127.0.0.1:")

        page.goto(address)
        assert page.url == f"{base}/"
        _the_demo_is_inspected_forked_compared_and_approved(page, expect, journal, write)
        _a_running_run_updates(page, expect, base)
        for path in _pages_with_markup_in_every_field(journal, visitor, write):
            if "export" in path:
                (file := tmp_path / "export.html").write_text(visitor.get(path).html)
            page.goto(file.as_uri() if "export" in path else base + path)
            assert page.locator("#planted, img").count() == 0
            assert MARKUP[:40] in page.locator("main").text_content()
            assert page.title().endswith("Runback")
    assert faults == []
    assert [
        u for u in requests if not u.startswith((base, "file:")) or u.endswith("/planted")
    ] == []


def _the_demo_is_inspected_forked_compared_and_approved(page, expect, journal, write):
    write("runback.toml", '[tools.refund]\napproval = "cents > 20000"\n')
    expect(page.get_by_text("No runs yet")).to_be_visible()
    journal.record([sys.executable, "-m", "runback.demo.agent"], id="demo")
    page.get_by_role("link", name="demo", exact=True).click()

    pane = page.locator("#pane")
    page.locator("#step-15").click()
    expect(pane.locator(".reply")).to_contain_text('"cents": 24900')
    page.keyboard.press("k")
    expect(pane).to_contain_text("Step 14 get_refund_policy")
    assert page.url.endswith("/runs/demo/steps/14")

    page.keyboard.press("f")
    result = pane.get_by_label("What this step returns")
    policy = json.loads(result.input_value())
    result.fill(json.dumps(policy | {"full_refund_days": 30, "later_percent": 50}))
    pane.get_by_role("button", name="Run the fork").click()
    expect(page.locator("#first")).to_contain_text("output.full_refund_days")
    expect(page.locator(".contrast").first.locator("mark")).to_have_text(["24900", "12450"])
    expect(page.get_by_text("13 steps are the same")).to_be_visible()

    page.keyboard.type("gi")
    page.get_by_text("Edit and approve").click()
    arguments = page.get_by_label("The arguments")
    arguments.fill(arguments.input_value().replace("24900", "12450"))
    page.get_by_label("Your name").fill("reviewer")
    page.get_by_role("button", name="Confirm").click()
    page.get_by_role("button", name="Resume").click()
    expect(page.locator("#outcome")).to_contain_text("I have refunded $124.50")

    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.get_by_label("Light or dark").click()
    page.get_by_role("link", name="Runs", exact=True).click()
    expect(page.locator("body")).not_to_have_css("background-color", light)
    page.get_by_role("button", name="1 fork").click()
    for box in page.locator("[data-pick]").all():
        box.check()
    page.get_by_role("button", name="Compare").click()
    expect(page.get_by_text("and its fork")).to_be_visible()


def _a_running_run_updates(page, expect, base):
    has_begun, may_end = threading.Event(), threading.Event()

    @runback.agent
    def slow():
        runback.step(name="first")(has_begun.set)()
        may_end.wait(60)
        runback.step(name="second")(lambda: None)()

    (thread := threading.Thread(target=slow.with_options(id="slow"))).start()
    try:
        has_begun.wait(60)
        page.goto(f"{base}/runs/slow")
        expect(page.locator("h1")).to_contain_text("running")
    finally:
        may_end.set()
        thread.join()
    page.evaluate("refresh()")
    expect(page.locator("#step-2")).to_contain_text("second")
    expect(page.locator("h1")).to_contain_text("ok")


def _pages_with_markup_in_every_field(journal, visitor, write):
    """Checks every page as it is sent, and gives one of each kind that shows the markup."""
    earlier = [run.id for run in journal.runs()]
    _record_markup(journal, write)
    alike = [run.id for run in journal.runs() if "blame" in run.tags]
    kinds = {}
    for path, page in crawl(visitor, avoiding=[*earlier, *alike, "steps=all"]).items():
        attributes = {name for _, found in page.elements for name in found}
        assert "planted" not in [found.get("id") for _, found in page.elements], path
        assert not attributes & {"onerror", "style"}, path
        if MARKUP[:40] in page.text and not re.search("/(input|output|error|outcome)$", path):
            kinds[re.sub(r"\?.*|(?<=runs/)[^/]+|(?<=experiments/).+|\d+", "", path)] = path
    assert len(kinds) >= 12
    return kinds.values()


def _record_markup(journal, write):
    answers = [MARKUP]

    @runback.step(name=MARKUP, version=MARKUP, scope=MARKUP)
    def read(given):
        print(MARKUP)
        return {MARKUP: answers[0]}

    @runback.effect
    def fail():
        raise ValueError(MARKUP)

    @runback.agent(name=MARKUP, identity=MARKUP, tags={"note": MARKUP})
    def agent(given):
        runback.claim(MARKUP, evidence=(found := read(given)))
        runback.checkpoint(MARKUP, found)
        with pytest.raises(ValueError):
            fail()
        return found

    def passes(run):
        return run["outcome"]["value"] != {MARKUP: MARKUP}

    agent.with_options(id=MARKUP)(MARKUP)
    answers[0] = f"Other {MARKUP}"
    journal.cohort(at=1, result={MARKUP: answers[0]}, check=passes, name=MARKUP, jobs=1)
    journal.blame(MARKUP, check=passes, jobs=1, max_samples=3)
    with pytest.raises(runback.Waiting):
        runback.agent(lambda: runback.ask(MARKUP))()
    call = {"id": MARKUP, "function": {"name": MARKUP, "arguments": json.dumps({MARKUP: MARKUP})}}
    messages = [
        *({"role": role, "content": MARKUP} for role in ("system", "user")),
        {"role": "assistant", "content": MARKUP, "tool_calls": [call]},
        {"role": "tool", "content": MARKUP, "tool_call_id": MARKUP},
        {"role": "assistant", "content": f"![image](/planted) {MARKUP}"},
    ]
    journal.import_([write("chat.json", json.dumps({"model": MARKUP, "messages": messages}))])
