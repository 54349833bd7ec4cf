"""The entry point of Runback's pytest plugin.

Pytest loads this in every run of every project in the environment. It stands outside the package
so that only a test that asks for the fixture pays for `import runback`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from runback.pytest_plugin import Recorded


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("runback_store", "The store for the `recorded` fixture, relative to this file.")
    group = parser.getgroup("runback")
    group.addoption(
        "--runback-base", metavar="REF", help="Compare `recorded.gate` with this commit's code."
    )
    group.addoption(
        "--runback-accept",
        action="store_true",
        help="Accept the change: rewrite the bundles that `recorded.gate` and `replay` test.",
    )


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("runback_accept") and config.getoption("numprocesses", None):
        raise pytest.UsageError("Parallel tests would rewrite one bundle at once. Add: -n 0")
    config.addinivalue_line(
        "markers", "runback(store): the store for `recorded`, relative to the test's file."
    )


def pytest_terminal_summary(terminalreporter: Any) -> None:
    """Shows what was accepted or not tested, which pytest hides because those tests pass."""
    for report in terminalreporter.getreports("passed"):
        for title, content in report.sections:
            if title == "Captured runback call":
                terminalreporter.write_sep("-", f"runback: {report.nodeid}")
                terminalreporter.write_line(content)


@pytest.fixture
def recorded(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Recorded]:
    """Replays, forks and gates runs from a store that is checked in beside the tests."""
    from runback.pytest_plugin import Recorded

    runs = Recorded(request, tmp_path_factory)
    yield runs
    runs._close()
