import re
import subprocess
import sys
from pathlib import Path

import pytest

from docs import reference
from runback.core.settings import Settings
from runback.runtime.base.configuration import find_settings

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
EXAMPLES = {
    f"{page.name}-{index}": source
    for page in PAGES
    for index, source in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs(write, name):
    done = subprocess.run(
        [sys.executable, write("example.py", EXAMPLES[name])], capture_output=True
    )
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_guarantee_names_tests_that_exist():
    rows = (ROOT / "docs/reference/guarantees.md").read_text().splitlines()[6:]
    for row in rows:
        named = re.findall(r"`([\w/]+\.py)::(\w+)`", row)
        assert named
        for file, test in named:
            assert f"def {test}(" in (ROOT / "tests" / file).read_text()


def test_the_settings_that_the_docs_show_can_be_read(tmp_path):
    for page in PAGES:
        for text in re.findall(r"```toml\n(.*?)```", page.read_text(), re.S):
            (tmp_path / "runback.toml").write_text(text)
            assert find_settings(str(tmp_path)) != Settings()


def test_the_reference_is_up_to_date():
    assert reference.PAGE.read_text().split() == reference.page().split(), (
        "Run: python -m docs.reference"
    )


def test_every_commands_help_has_an_example_of_it():
    assert [
        n for n, text in reference.commands() if f" runback {n}" not in text.partition("Example")[2]
    ] == []
