import re
import subprocess
import sys

import pytest

from docs import reference, transcripts
from docs.transcripts import PAGES, ROOT
from runback.core.settings import Settings
from runback.runtime.base.configuration import find_settings


def name_of(page):
    return str(page.relative_to(ROOT))


def prose_of(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.S | re.M)


def links_of(page):
    """Yields the file and the anchor of each link that stays inside the repository."""
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", prose_of(page)):
        yield (page.parent / (path or page.name)).resolve(), anchor


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


EXAMPLES = {
    f"{name_of(page)}-{index}": source
    for page in PAGES
    for index, source in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs(write, name):
    done = subprocess.run(
        [sys.executable, write("example.py", EXAMPLES[name])], capture_output=True
    )
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.parametrize("page", transcripts.pages_with_sessions(), ids=name_of)
def test_a_shell_session_prints_what_the_page_shows(page):
    shown = page.read_text()
    assert transcripts.refreshed(shown) == shown, "Run: python -m docs.transcripts"


def test_a_shell_session_may_differ_in_ids_and_times_but_not_in_words():
    page = "```console\n$ echo paid 80 in 7 ms, run 0123456789ab\n{}\n```\n"
    same = page.format("paid 80 in 1.2 s, run ba9876543210")
    assert transcripts.refreshed(same) == same
    different = page.format("paid 40 in 7 ms, run 0123456789ab")
    assert transcripts.refreshed(different) == page.format("paid 80 in 7 ms, run 0123456789ab")


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links_of(page)
        if not file.exists() or (anchor and anchor not in anchors_of(file))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    linked = {file for file, _ in links_of(ROOT / "README.md")}
    assert set(ROOT.glob("docs/**/*.md")) - linked == set()


def test_the_pages_that_the_code_names_exist():
    files = [*ROOT.glob("src/**/*.py"), *ROOT.glob("examples/**/*.py")]
    named = {page for file in files for page in re.findall(r"docs/[\w/-]+\.md", file.read_text())}
    assert [page for page in named if not (ROOT / page).exists()] == []


def test_the_paths_and_functions_that_the_contributors_guide_names_exist():
    text = (ROOT / "CONTRIBUTING.md").read_text()
    paths = re.findall(r"`((?:src|tests|docs|examples|\.ci)/[\w./-]*)`", text)
    assert [path for path in paths if not (ROOT / path).exists()] == []
    source = "".join(file.read_text() for file in ROOT.glob("src/**/*.py"))
    functions = re.findall(r"`(\w+)\(", text)
    assert [name for name in functions if f"def {name}(" not in source] == []


def test_every_guarantee_names_tests_that_exist():
    guarantees = (ROOT / "docs/reference/guarantees.md").read_text().split("\n### ")[1:]
    assert guarantees
    missing = []
    for guarantee in guarantees:
        named = re.findall(r"`([\w/]+\.py)::(\w+)`", guarantee)
        assert named, guarantee
        for name, test in named:
            file = ROOT / "tests" / name
            if not file.exists() or f"def {test}(" not in file.read_text():
                missing.append(f"{name}::{test}")
    assert missing == []


def test_the_settings_that_the_docs_show_can_be_read(tmp_path):
    for page in PAGES:
        for text in re.findall(r"```toml.*?\n(.*?)```", page.read_text(), re.S):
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
