"""Lets a fork run the effects that it can contain: unlabelled tools, and commands.

Like all of a fork's writes, theirs go to its private copy or its scratch workspace. So this module
only has to keep them off the network. The guard withholds a contained tool at its first connection,
and a command is started in a way that lets it make no connection.
"""

from __future__ import annotations

import subprocess
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from runback.core.log.entries import StepRecord
from runback.core.replay.divergence import FILES_PARTED
from runback.core.replay.modes.fork import ForkMode
from runback.core.replay.sandbox import CONTAINED, Sandbox
from runback.runtime.base.context import unrecorded
from runback.runtime.extensions.workspace.observer import workspace_of
from runback.runtime.state.run import RunContext
from runback.runtime.state.step import StepState

unwatched_clients: list[Callable[[], str | None]] = []
"""Each function returns the name of a library in use whose connections the guard cannot see."""


class ForkSandbox(Sandbox):
    def __init__(self, run: RunContext) -> None:
        self._run = run
        self._processes: dict[int, subprocess.Popen[Any]] = {}
        self._files_have_diverged = False

    @property
    def has_workspace(self) -> bool:  # type: ignore[override]
        return workspace_of(self._run) is not None

    def obstacle_to_tools(self) -> str | None:
        for find in unwatched_clients:
            if client := find():
                return could_use(client)
        return None

    def obstacle_to_commands(self) -> str | None:
        from runback.isolation import offline

        if not self.has_workspace:
            return "a fork runs commands only in a run that was recorded with a workspace"
        if not offline.is_available():
            return "the kernel cannot contain a process here"
        return None

    def start(self, process: subprocess.Popen[Any], begin: Callable[[], object]) -> bool:
        """Calls `begin` to start the process without a network. Returns False if that fails."""
        from runback.isolation import offline

        if self.obstacle_to_commands() or not offline.start(unrecorded()(begin)):
            return False
        self._processes[process.pid] = process
        return True

    def has_started(self, pid: int) -> bool:
        return pid in self._processes

    def end_commands(self) -> None:
        """Kills the commands that still run, because their folder is about to be removed."""
        with unrecorded():
            for process in self._processes.values():
                if process.returncode is None:
                    with suppress(OSError):
                        subprocess.Popen.kill(process)

    def catch_up(self) -> None:
        if workspace := workspace_of(self._run):
            workspace.catch_up()

    def files_that_differ(self, step: StepRecord, number: int) -> set[str]:
        workspace = workspace_of(self._run)
        if workspace is None:
            return set()
        paths = workspace.paths_that_differ(step)
        if paths and not self._files_have_diverged:
            self._files_have_diverged = True
            self._run.recorder.note(FILES_PARTED, number)
        return paths

    def files_changed_by(self, step: StepRecord) -> set[str]:
        workspace = workspace_of(self._run)
        return workspace.changed_by(step) if workspace else set()


def could_use(client: str) -> str:
    return f"could use {client}, whose connections Runback cannot see"


def is_contained(step: StepState) -> bool:
    return CONTAINED in step.notes.facts


def sandbox_of(run: RunContext) -> ForkSandbox | None:
    mode = run.mode
    if isinstance(mode, ForkMode) and isinstance(mode.sandbox, ForkSandbox):
        return mode.sandbox
    return None


def withhold(run: RunContext, step: StepState, cause: str) -> NoReturn:
    """Stops the fork, because this contained step is about to act outside the sandbox."""
    assert isinstance(run.mode, ForkMode)
    with run.control.lock:
        run.mode.withhold_contained(step.number, cause)
    run.control.stop()
