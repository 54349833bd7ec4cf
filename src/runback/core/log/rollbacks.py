"""The request for a rollback, and the report of one."""

from __future__ import annotations

from typing import Any

import msgspec

from runback.core.identity import Authenticated
from runback.core.reports import Reportable

UNDER_WAY = "under way"
GROUP = "group"
"""In place of an undo function: the step was another run, whose own rollback undoes it."""


class Failure(msgspec.Struct, frozen=True):
    """How a run went wrong."""

    kind: str
    """`crash`, `transient`, `model`, `tool`, `denied`, `agent`, `stopped`, or `none`."""
    step: int | None
    reason: str


class UndoResult(msgspec.Struct, frozen=True):
    """One effect in a rollback."""

    step: int
    name: str
    status: str
    """`undone`, `failed`, `unknown` or `irreversible`; `planned` until it is tried. An effect
    from before the position is `staying`."""
    by: str | None = None
    """The undo function, `workspace`, or `group`."""
    reason: str | None = None
    covers: tuple[int, ...] = ()
    """Its own step, and the effects inside it that go with it."""
    input: Any = None
    """The effect's arguments, as `show --json` prints them."""


class RollbackRequest(msgspec.Struct, frozen=True):
    at: int
    """The first step to undo."""
    dry_run: bool = False
    partial: bool = False
    decided: tuple[UndoResult, ...] = ()
    """The effects that an earlier replay of the agent has already dealt with."""
    is_last_pass: bool = False
    floor: int = 0
    """In a group, the effects before this step have to wait for other runs' undos."""
    handed: dict[int, tuple[str, ...]] = {}
    """The steps whose work other runs did, and those runs."""


class Restoring(Reportable, frozen=True):
    """The files in a rollback or a restore."""

    root: str
    changes: tuple[dict[str, Any], ...]
    """`path`, `change`, and `is_foreign`, which means that it changed while the run was stopped."""
    skipped: tuple[dict[str, str], ...]
    """`path` and `reason` of each file that could not be restored."""
    kept: tuple[str, ...]
    """The files that are left alone: the agent's own code and settings, and others' changes."""
    saved: str
    """The snapshot of what was replaced."""
    commits: tuple[str | None, str | None]
    """The repository's HEAD when the run began, and now. It is never moved."""


class Rollback(Reportable, frozen=True):
    """The report of a rollback.

    Attributes:
        run: The run's id.
        status: `done`, `incomplete` or `refused`, or `planned` for a dry run that would go ahead.
            In a group it is the worst status of any member.
        failure: How the run had gone wrong.
        at: The first step that is rolled back.
        checkpoint: The name of the checkpoint at that position, if there is one.
        effects: Each effect to undo, with the result of its undo.
        files: What was restored in the workspace, if the run has one.
        group: The group that the run belongs to, if any.
        cause: The undone work of another run that this run had consumed.
        others: The reports of the other members that are rolled back.
        order: In a group, the run and step of every effect, in the order of their undos.
        guard: What kept the agent off the network, if it was replayed to reach its undo functions.
        file_guard: What kept the agent from changing real files in that replay.
        staying: The effects from before the position, which this rollback leaves in place.
        authenticated: Who carried the rollback out. None for a plan.
    """

    run: str
    status: str
    failure: Failure
    at: int
    checkpoint: str | None
    effects: tuple[UndoResult, ...]
    files: Restoring | None
    group: str | None = None
    cause: str | None = None
    others: tuple[Rollback, ...] = ()
    order: tuple[tuple[str, int], ...] = ()
    guard: str | None = None
    file_guard: str | None = None
    staying: tuple[UndoResult, ...] = ()
    authenticated: Authenticated | None = None
