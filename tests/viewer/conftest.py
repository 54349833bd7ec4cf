import shutil
import sys
from pathlib import Path

import pytest

from runback.viewer.app import create_app
from tests.support import browser
from tests.viewer.reading import TOKEN, Visitor


@pytest.fixture(scope="module")
def chromium():
    """One browser for a file's tests. Playwright's event loop would disturb other files' tests."""
    if not browser.CHROMIUM:
        pytest.skip("chromium is not on the PATH")
    from playwright.sync_api import expect

    expect.set_options(timeout=30_000)
    with browser.chromium() as running:
        yield running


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
