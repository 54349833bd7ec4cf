import shutil
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from runback.viewer.app import create_app
from tests.support import browser
from tests.viewer.reading import TOKEN, Visitor

_BROWSER = pytest.StashKey[tuple]()


def _uses_browser(item):
    return "chromium" in getattr(item, "fixturenames", ()) and item.path.is_relative_to(
        Path(__file__).parent
    )


def pytest_collection_modifyitems(items):
    """Puts the tests that use the browser next to each other, so that it is started once."""
    places = [index for index, item in enumerate(items) if _uses_browser(item)]
    if places:
        items[places[0] :] = sorted(items[places[0] :], key=lambda item: not _uses_browser(item))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    """Ends the browser before any other test, which Playwright's event loop would disturb."""
    try:
        return (yield)
    finally:
        if _BROWSER in item.config.stash and not _uses_browser(nextitem):
            closing, _ = item.config.stash[_BROWSER]
            del item.config.stash[_BROWSER]
            closing.close()


@pytest.fixture
def chromium(pytestconfig):
    """One browser for all the tests in a row that use it."""
    if not browser.CHROMIUM:
        pytest.skip("chromium is not on the PATH")
    if _BROWSER not in pytestconfig.stash:
        from playwright.sync_api import expect

        expect.set_options(timeout=60_000)
        closing = ExitStack()
        pytestconfig.stash[_BROWSER] = closing, closing.enter_context(browser.chromium())
    return pytestconfig.stash[_BROWSER][1]


@pytest.fixture
def page(chromium, journal):
    """A tab that has the token of a viewer over `journal`, and takes paths: `page.goto("/")`.

    The test fails if a script raises an error, or if a page breaks the content policy.
    """
    faults = []

    def note(message):
        if "Content Security Policy" in message.text:
            faults.append(message.text)

    with browser.serving(create_app(journal, TOKEN)) as origin:
        context = chromium.new_context(base_url=origin)
        context.set_default_timeout(60_000)
        context.request.get(f"/static/icon.svg?token={TOKEN}")
        tab = context.new_page()
        tab.on("console", note)
        tab.on("pageerror", faults.append)
        yield tab
        context.close()
    assert faults == []


@pytest.fixture
def visitor(journal):
    return Visitor(journal)


@pytest.fixture
def desk(journal, write):
    """Records the desk's agent, whose refunds need approval, under the name of its story."""
    shutil.copy(Path(__file__).with_name("desk.py"), "desk.py")
    write("runback.toml", "[tools.refund]\napproval = true\n")
    Path("files").mkdir()
    return lambda story: journal.record(
        [sys.executable, "desk.py", story], id=story, workspace="files"
    )
