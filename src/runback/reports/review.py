"""Builds the review of a run."""

from __future__ import annotations

import datetime as dt
from collections.abc import Iterable
from typing import Any

import msgspec

from runback.core.codec import Tree
from runback.core.log.diagnostics import Gap
from runback.core.policy.decisions import HumanDecision, decisions_of
from runback.core.records import Run
from runback.reports.actions import Action, Actions, FilesOfStep
from runback.reports.contents import Contents
from runback.reports.flags import Flag, flags_of
from runback.reports.signoffs import (
    Correction,
    Signoff,
    corrections_of,
    count_expired,
    signoffs_of,
)
from runback.store import Store


class Review(msgspec.Struct, frozen=True):
    """The actions of a run and what to look at first, as `Journal.review` returns them.

    Attributes:
        run: The id of the run.
        agent: The name of the agent.
        status: The status of the run.
        started: When the run started.
        identity: Who the agent acted as, if that was given.
        policy: The version of the policy. None if the run had no policy.
        outcome: How the run ended. None if it has not ended, or its outcome is not available.
        flags: What a reviewer should look at first.
        actions: Each effect, and each call that the policy held or denied.
        gaps: What the agent did outside any step, and so appears in no action.
        notes: The correction notes that people have added.
        signoffs: The sign-offs, each marked as stale if the agent has changed since.
        expired_remarks: How many more notes and sign-offs there were, whose text has expired.
        decisions: What people decided about steps, including approvals that no longer hold.
    """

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
    notes: tuple[Correction, ...]
    signoffs: tuple[Signoff, ...]
    expired_remarks: int
    decisions: tuple[HumanDecision, ...] = ()

    def to_json(self) -> dict[str, Any]:
        """Returns the report as `runback review --json` prints it."""
        return dict(msgspec.json.decode(msgspec.json.encode(self)))


def review(store: Store, run: Run, files: FilesOfStep, later: Iterable[Run]) -> Review:
    """`later` holds the agent's later runs, and is read only if this one is signed off."""
    recording = run._recording
    contents = Contents(recording)
    return Review(
        run=run.id,
        agent=run.name,
        status=run.status,
        started=run.started,
        identity=run.identity,
        policy=contents.settings.policy_version if contents.settings else None,
        outcome=recording.tree_or_none(recording.closing.outcome) if recording.closing else None,
        flags=tuple(flags_of(contents)),
        actions=tuple(Actions(contents, files)),
        gaps=tuple(contents.gaps),
        notes=tuple(corrections_of(contents)),
        signoffs=tuple(signoffs_of(store, contents, later)),
        expired_remarks=count_expired(contents),
        decisions=tuple(decisions_of(recording.entries)),
    )
