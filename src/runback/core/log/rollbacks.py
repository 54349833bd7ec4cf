"""A rollback: what is asked, and what came of it."""

from __future__ import annotations

from typing import Any

import msgspec

from runback.core.reports import Reportable

UNDER_WAY = "under way"
GROUP = "group"
"""In place of an undo function: the step was another run, whose own rollback undoes it."""


class Failure(msgspec.Struct, frozen=True):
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
    """The first step to take back."""
    dry_run: bool = False
    partial: bool = False
    decided: tuple[UndoResult, ...] = ()
    """What an earlier pass through the agent has dealt with."""
    is_last_pass: bool = False
    floor: int = 0
    """In a group, the effects before this step have to wait for other runs' undos."""
    handed: dict[int, tuple[str, ...]] = {}
    """The steps whose work other runs did, and those runs."""


class Restoring(Reportable, frozen=True):
    """The files in a rollback or a restore."""

    root: str
    changes: tuple[dict[str, Any], ...]
    """`path`, `change`, and whether it `is_foreign`: changed while the run was not going."""
    skipped: tuple[dict[str, str], ...]
    """`path` and `reason` of what could not be put back."""
    kept: tuple[str, ...]
    """What stays as it is today: the agent's own code and settings, and the changes of others."""
    saved: str
    """The snapshot of what was replaced."""
    commits: tuple[str | None, str | None]
    """The repository's HEAD when the run began, and now. It is never moved."""


class Rollback(Reportable, frozen=True):
    """The report of a rollback."""

    run: str
    status: str
    """`done`, `incomplete`, `refused`, or for a dry run that would go ahead, `planned`."""
    failure: Failure
    at: int
    """The first step that is taken back."""
    checkpoint: str | None
    effects: tuple[UndoResult, ...]
    files: Restoring | None
    group: str | None = None
    cause: str | None = None
    """The undone work that this run took from another."""
    others: tuple[Rollback, ...] = ()
    """The other members that go back. `status` is the worst of all."""
    order: tuple[tuple[str, int], ...] = ()
    """In a group: the run and step of every effect, in the order of their undos."""
    guard: str | None = None
    file_guard: str | None = None
    """The levels at which the replay that reached the undo functions was contained, if one ran."""
    staying: tuple[UndoResult, ...] = ()
    """The effects from before the position, which this rollback leaves in place."""
