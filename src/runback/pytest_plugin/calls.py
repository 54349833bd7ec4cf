"""Calls the `Journal` for the fixture, which has chosen the store and the working folder."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytest

from runback.core.errors import Error
from runback.core.replay.verdict import Replay
from runback.core.settings import CheckSpec
from runback.experiments.fork import Fork
from runback.experiments.gate.results import GateReport
from runback.experiments.sweep.report import Sweep
from runback.journal import Journal
from runback.launch.launcher import recorded_environment
from runback.pytest_plugin import failures
from runback.query import status

__tracebackhide__ = True


def gate(journal: Journal, runs: Sequence[str], bundle: Path | None, **options: Any) -> GateReport:
    """With `bundle`, the change is accepted into that file."""
    return journal.gate(bundle, runs=runs, accept=bundle is not None, **_with_judge(**options))


def fork(journal: Journal, run: str, **options: Any) -> Fork:
    return journal.fork(run, **_with_judge(**options))


def rerun(journal: Journal, run: str, **options: Any) -> tuple[Fork, str | None]:
    """Returns the fork, and why it fails the test if it does."""
    made = fork(journal, run, **{"fresh": True, **options})
    parent, child = (status.recording_of(journal.show(each)) for each in (made.parent, made.id))
    return made, failures.of_rerun(made, parent, child)


def _with_judge(
    judge: str | None = None, judge_model: str | None = None, **options: Any
) -> dict[str, Any]:
    if judge is None and judge_model is None:
        return options
    if judge is None or options.get("check") is not None:
        raise Error(
            "A judge needs a question, and takes the place of `check=`.",
            "Give `judge=`, and leave `check=` out.",
        )
    return options | {"check": CheckSpec(judge=judge, model=judge_model)}


def replay(journal: Journal, run: str, **options: Any) -> Replay:
    with _placeholder_keys(journal, run, bool(options.get("agent")) and not options.get("live")):
        return journal.replay(run, **options)


def sweep(journal: Journal, run: str, **options: Any) -> Sweep:
    with _placeholder_keys(journal, run, bool(options.get("agent")) and not options.get("yes")):
        return journal.sweep(run, **options)


@contextmanager
def _placeholder_keys(journal: Journal, run: str, are_needed: bool) -> Iterator[None]:
    """Gives an agent in this process the placeholder API keys that a command would get."""
    with pytest.MonkeyPatch.context() as patch:
        if are_needed:
            absent = recorded_environment(
                status.recording_of(journal.show(run)).launch, is_offline=True
            )
            for name in absent.keys() - {"PYTHONHASHSEED"}:
                patch.setenv(name, absent[name])
        yield
