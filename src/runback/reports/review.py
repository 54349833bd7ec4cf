"""The packet for a reviewer."""

from __future__ import annotations

import datetime as dt
from collections.abc import Iterable
from typing import Any

import msgspec

from runback.core.codec import Tree
from runback.core.log.diagnostics import Gap
from runback.core.records import Run
from runback.reports.actions import Action, Actions, FilesOfStep
from runback.reports.contents import Contents
from runback.reports.flags import Flag, flags_of
from runback.reports.signoffs import (
    Correction,
    Signoff,
    corrections_of,
    expired_remarks,
    signoffs_of,
)


class Review(msgspec.Struct, frozen=True):
    """What a run did that matters, what to look at first, and what people have said of it."""

    run: str
    agent: str
    status: str
    started: dt.datetime
    identity: str | None
    policy: str | None
    outcome: dict[str, Tree] | None
    flags: tuple[Flag, ...]
    actions: tuple[Action, ...]
    gaps: tuple[Gap, ...]
    """What was done outside any step, and so is in no action."""
    notes: tuple[Correction, ...]
    signoffs: tuple[Signoff, ...]
    expired_remarks: int
    """How many more notes and sign-offs there were, whose text has expired."""

    def to_json(self) -> dict[str, Any]:
        return dict(msgspec.json.decode(msgspec.json.encode(self)))


def review(run: Run, files: FilesOfStep, later: Iterable[Run]) -> Review:
    """`later` holds the agent's later runs, and is read only if this one is signed off."""
    recording, contents = run._recording, Contents(run._recording)
    return Review(
        run=run.id,
        agent=run.name,
        status=run.status,
        started=run.started,
        identity=run.identity,
        policy=contents.settings.policy_version if contents.settings else None,
        outcome=recording.glance(recording.closing.outcome) if recording.closing else None,
        flags=tuple(flags_of(contents)),
        actions=tuple(Actions(contents, files)),
        gaps=tuple(contents.gaps),
        notes=tuple(corrections_of(contents)),
        signoffs=tuple(signoffs_of(contents, later)),
        expired_remarks=expired_remarks(contents),
    )
