"""The `recorded` fixture, which makes a regression test of a recorded run."""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import chdir, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import pytest

from runback.cli import gate_report
from runback.cli.terminal import text
from runback.core.errors import Error
from runback.core.replay.verdict import Replay
from runback.experiments.fork import Fork
from runback.experiments.gate.results import GateReport
from runback.experiments.sweep.report import FINDING_KINDS, Sweep
from runback.journal import Journal
from runback.pytest_plugin import calls, failures
from runback.query import formatting
from runback.store import open_store
from runback.store.sqlite import FILE, SQLite

T = TypeVar("T")
Place = str | os.PathLike[str]

_DEFAULT_STORE = "recordings"
_NOTHING_TO_RUN = (
    "A test has to say what to run, since the recorded command may lead to another checkout.\n"
    "Give command=['python', 'agent.py'], or agent=function."
)
_NO_BASE = (
    "A gate needs the code before the change.\n"
    "Give base='origin/main', or run: pytest --runback-base origin/main"
)
_HOW_TO_START = ("command", "agent", "yes")
_SUGGESTED_COMMAND = re.compile(r"with: runback .*$")

__tracebackhide__ = True


class Recorded:
    """The runs in a store or a bundle beside the tests. Each test works on a copy of its own."""

    def __init__(self, request: pytest.FixtureRequest, folders: pytest.TempPathFactory) -> None:
        self._request = request
        self._folders = folders
        self._here = request.path.parent
        self._journals: dict[Path, Journal] = {}
        self._outdated: list[Journal] = []
        """The copies of bundles that have been rewritten since."""

    def replay(
        self,
        run: str = "last",
        *,
        store: Place | None = None,
        directory: Place | None = None,
        **options: Any,
    ) -> Replay:
        """Replays a run, and fails the test unless the verdict is `match`.

        Args:
            run: The run's id, a unique prefix of it, or `"last"`.
            store: A store's folder or a bundle, relative to the test file. The default comes from
                the `runback` marker or the `runback_store` setting, or is `recordings`.
            directory: The folder in which the command starts, relative to the test file.
            **options: The options of `Journal.replay`. Either `command` or `agent` is required.

        Returns:
            The replay's report.

        Raises:
            pytest.fail.Exception: The verdict is not `match`, or the replay could not be run.
        """
        replay = self._call(calls.replay, store, run, directory, options)
        if replay.verdict == "drift" and self._request.config.getoption("runback_accept"):
            starting = {name: options[name] for name in _HOW_TO_START if name in options}
            self.gate(replay.run, base="HEAD", store=store, directory=directory, **starting)
            replay = self._call(calls.replay, store, replay.run, directory, options)
        if replay.verdict != "match":
            matched = f"{replay.matched} of {formatting.count(replay.steps, 'step')} matched"
            title = f"Replay of {replay.run}: {replay.verdict} ({matched})"
            report = failures.of_mismatch(title, replay.first_mismatch, replay.gaps)
            if line := replay.volatile_line:
                report += f"\nIf that field differs on every run, add this to runback.toml:\n{line}"
            pytest.fail(report, pytrace=False)
        return replay

    def gate(
        self,
        *runs: str,
        base: str | Callable[..., Any] | None = None,
        store: Place | None = None,
        directory: Place | None = None,
        **options: Any,
    ) -> GateReport:
        """Tests the current code against the runs, and fails the test unless the gate passes.

        With `--runback-accept`, it rewrites the bundle, and fails only for a run that it could not
        replace.

        Args:
            *runs: The runs to test. The default is all of them.
            base: The code before the change. `--runback-base` takes the place of a commit.
            store, directory: As for `replay`.
            **options: The options of `Journal.gate`, and `judge` and `judge_model` as on the
                command line. Either `command` or `agent` is required.

        Returns:
            The gate's report.

        Raises:
            pytest.fail.Exception: The verdict is `fail` or `inconclusive`.
        """
        config = self._request.config
        if not callable(base):
            base = config.getoption("runback_base") or base
        if base is None:
            pytest.fail(_NO_BASE, pytrace=False)
        source = self._locate(store)
        bundle = source if config.getoption("runback_accept") else None
        action = partial(calls.gate, bundle=bundle, base=base)
        report = self._call(action, store, runs, directory, options)
        message = gate_report.as_text(report)
        if report.accepted is None:
            if report.verdict == "fail" and source.is_file():
                message += "\nIf the change is intended: pytest --runback-accept"
            has_passed = report.verdict == "pass"
        else:
            self._outdated.append(self._journals.pop(source))
            has_passed = not any(each.reason for each in report.accepted)
        if not has_passed:
            pytest.fail(message, pytrace=False)
        if report.accepted:
            self._request.node.add_report_section("call", "runback", message)
        elif report.unreached or report.untested_tools:
            self._request.node.add_report_section("call", "runback", report.reason)
        return report

    def rerun(
        self,
        run: str = "last",
        *,
        store: Place | None = None,
        directory: Place | None = None,
        **options: Any,
    ) -> Fork:
        """Runs the agent afresh on a run's input, or on an imported conversation, with live models.

        This is one sample with no control, so a model that varies can fail it by chance.

        Args:
            run, store, directory: As for `replay`.
            **options: The options of `Journal.fork`, and `judge` and `judge_model` as on the
                command line. Either `command` or `agent` is required.

        Returns:
            The fork's report.

        Raises:
            pytest.fail.Exception: The check does not pass, or with no check, the effects differ
                from the recording's or could not be compared.
        """
        fork, failure = self._call(calls.rerun, store, run, directory, options)
        if failure:
            pytest.fail(failure, pytrace=False)
        return fork

    def fork(
        self,
        run: str = "last",
        *,
        store: Place | None = None,
        directory: Place | None = None,
        **options: Any,
    ) -> Fork:
        """Forks a run. A withheld effect does not fail the test, which can assert on it.

        Args:
            run, store, directory: As for `replay`.
            **options: As for `rerun`.

        Returns:
            The fork's report.

        Raises:
            pytest.fail.Exception: The agent diverged before the step, or the recording lacks
                something that the fork needs.
        """
        fork = self._call(calls.fork, store, run, directory, options)
        if fork.first_mismatch or (fork.gaps and fork.status == "stopped" and not fork.withheld):
            verdict = "drift" if fork.first_mismatch else "unverifiable"
            title = f"Fork of {fork.parent} at step {fork.at}: {verdict}"
            pytest.fail(failures.of_mismatch(title, fork.first_mismatch, fork.gaps), pytrace=False)
        return fork

    def sweep(
        self,
        run: str = "last",
        *,
        kinds: Collection[str] | None = None,
        store: Place | None = None,
        directory: Place | None = None,
        **options: Any,
    ) -> Sweep:
        """Sweeps a run, and fails the test if the agent mishandles a fault.

        Args:
            run, store, directory: As for `replay`.
            kinds: Fail only for findings of these kinds, such as `["repeated_effect"]`.
            **options: The options of `Journal.sweep`. Either `command` or `agent` is required.

        Returns:
            The sweep's report.

        Raises:
            pytest.fail.Exception: There is such a finding, or a fault could not be given at all.
        """
        if unknown := set(kinds or ()).difference(FINDING_KINDS):
            known = ", ".join(FINDING_KINDS)
            pytest.fail(f"{min(unknown)!r} is no kind of finding. Use: {known}.", pytrace=False)
        sweep = self._call(calls.sweep, store, run, directory, options)
        if failure := failures.of_sweep(sweep, kinds):
            pytest.fail(failure, pytrace=False)
        return sweep

    def journal(self, store: Place | None = None) -> Journal:
        """Opens this test's copy of a store.

        Args:
            store: As for `replay`.

        Returns:
            The copy, which includes the forks that the test has made.

        Raises:
            pytest.fail.Exception: There is no store or bundle there.
        """
        source = self._locate(store)
        if source not in self._journals and source.is_file():
            self._journals[source] = self._imported(source)
        if source not in self._journals:
            if not (source / FILE).is_file():
                pytest.fail(
                    f"There is no store at {source}.\n"
                    "Name a store's folder, or a bundle from: runback export RUN -o FILE\n"
                    "If it exists on another machine, a .gitignore in it kept it out of git.",
                    pytrace=False,
                )
            copy = self._folders.mktemp("runback")
            # Permissions are not copied, since the original may be read-only. The write-ahead log
            # holds the latest entries.
            for name in (FILE, f"{FILE}-wal"):
                if (source / name).exists():
                    shutil.copyfile(source / name, copy / name)
            self._journals[source] = Journal(copy)
        return self._journals[source]

    def _imported(self, file: Path) -> Journal:
        journal = Journal(self._folders.mktemp("runback"))
        try:
            journal.import_(file)
        except Error as error:
            report = text(error).plain
        else:
            return journal
        pytest.fail(report, pytrace=False)

    def _close(self) -> None:
        for journal in (*self._journals.values(), *self._outdated):
            if isinstance(database := open_store(journal.url).database, SQLite):
                database.close()

    def _locate(self, store: Place | None) -> Path:
        config = self._request.config
        marker = self._request.node.get_closest_marker("runback")
        if store is None and marker:
            given = [*marker.args, *marker.kwargs.values()]
            if len(given) != 1 or marker.kwargs.keys() - {"store"}:
                pytest.fail('The marker takes one store: runback(store="folder").', pytrace=False)
            store = given[0]
        configured = config.getini("runback_store")
        if store is None and configured:
            store = (config.inipath.parent if config.inipath else config.rootpath) / configured
        bundle = self._here / f"{_DEFAULT_STORE}.runback"
        if store is None and bundle.is_file():
            store = bundle
        return (self._here / (store or _DEFAULT_STORE)).resolve()

    def _call(
        self,
        action: Callable[..., T],
        store: Place | None,
        run: str | Sequence[str],
        directory: Place | None,
        options: dict[str, Any],
    ) -> T:
        journal = self.journal(store)
        command = options.get("command")
        if not (command or options.get("agent")):
            pytest.fail(_NOTHING_TO_RUN, pytrace=False)
        if command and not isinstance(command, str) and command[0] == "python":
            options["command"] = [sys.executable, *command[1:]]
        # A command must mean the same wherever pytest was started.
        place = (self._here / (directory or "")).resolve() if command or directory else None
        if place and not place.is_dir():
            pytest.fail(f"There is no folder {place} to run the agent in.", pytrace=False)
        try:
            with chdir(place) if place else nullcontext():
                return action(journal, run, **options)
        except Error as error:
            message = error.message.replace(journal.url, str(self._locate(store)))
            # Only the copy has this test's forks.
            hint = _SUGGESTED_COMMAND.sub(
                lambda command: " ".join([command[0], "--store", journal.url]), error.hint
            )
            if message.startswith("There is no file") and not directory:
                hint += " It starts in the test's folder, unless directory= names another."
            report = text(f"{message}\n{hint}").plain.rstrip()
        # Outside the handler, or pytest would print the error a second time as the context.
        pytest.fail(report, pytrace=False)
