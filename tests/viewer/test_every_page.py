"""Every page in a browser: in light and dark, at phone width, and under an accessibility check."""

import re
from collections import defaultdict

import pytest

from tests.viewer.examples import NOT_PAGES, PAGES, endpoint_of, fill
from tests.viewer.reading import Page
from tests.viewer.test_team import ask, client_of

WIDE, PHONE = {"width": 1280, "height": 800}, {"width": 360, "height": 740}
RULES_OF_COLOUR = ["color-contrast", "link-in-text-block"]
RULES_OF_LAYOUT = ["scrollable-region-focusable", "link-name", "button-name"]
CHECK = """async (rules) => {
  const options = { resultTypes: ["violations"], preload: false, ...(rules && { runOnly: rules }) };
  const { violations } = await axe.run(options);
  return violations.map(({ id, nodes: [node] }) => `${id}: ${node.target} ${node.failureSummary}`);
}"""
OVERFLOW = """() => {
  const edge = document.documentElement.clientWidth + 1;
  if (document.documentElement.scrollWidth > edge) return ["the page scrolls sideways"];
  return [...document.querySelectorAll("main :is(button, input, select, textarea)")]
    .filter((each) => each.checkVisibility() && each.getBoundingClientRect().right > edge)
    .map((each) => `cut off: ${each.outerHTML}`);
}"""


def test_every_page_has_an_example(visitor):
    rules = visitor.app.url_map.iter_rules()
    endpoints = {rule.endpoint for rule in rules if "GET" in rule.methods}
    names = defaultdict(lambda: "1", group="/triage")
    examples = {endpoint_of(visitor.app, path.format_map(names)) for path in PAGES}
    assert endpoints - examples == NOT_PAGES, "Add an example to tests/viewer/examples.py."


@pytest.mark.slow
def test_every_page_is_accessible_in_both_themes_and_on_a_phone(
    page, journal, visitor, write, tmp_path
):
    axe = pytest.importorskip("axe_playwright_python.base").AXE_SCRIPT
    names = fill(journal, visitor, write)
    faults = {}
    for example in PAGES:
        path = example.format_map(names)
        page.emulate_media(color_scheme="light")
        page.set_viewport_size(WIDE)
        if "/export" in path:
            file = tmp_path / "export.html"
            file.write_text(visitor.get(path).html)
            page.goto(file.as_uri())
        else:
            assert page.goto(path).status == (404 if "forgotten" in path else 200), path
        page.evaluate("document.querySelectorAll('details').forEach((each) => each.open = true)")
        page.evaluate(axe)
        found = page.evaluate(CHECK, None) + page.evaluate(OVERFLOW)
        page.emulate_media(color_scheme="dark")
        page.set_viewport_size(PHONE)
        found += page.evaluate(CHECK, RULES_OF_COLOUR + RULES_OF_LAYOUT) + page.evaluate(OVERFLOW)
        if found:
            faults[example] = found
    assert not faults, "\n".join(f"{path}: {each}" for path in faults for each in faults[path])


@pytest.mark.usefixtures("any_store")
@pytest.mark.slow
def test_every_page_is_served_from_each_store_and_offers_a_reader_no_action(
    journal, visitor, write
):
    names = fill(journal, visitor, write)
    for example in PAGES:
        found = visitor.get(example.format_map(names), 404 if "forgotten" in example else 200)
        assert ("h1", {}) in found.elements

    reader = client_of(journal)
    for example in PAGES:
        shown = Page(ask(reader, example.format_map(names), user="bob").text)
        assert ("h1", {}) in shown.elements
        posts = [tag["action"] for _, tag in shown.elements if tag.get("method") == "post"]
        # Triage only reads runs.
        assert [each for each in posts if "/triage" not in each] == [], example
        starts = [link for link in shown.links if re.search(r"/(fork|resume|new/\w+)(\?|$)", link)]
        assert starts == [], example
