"""Tells whether the checks by which a run was accepted have changed since its sign-off."""

from __future__ import annotations

import datetime as dt
import os
from collections.abc import Iterator, Sequence

import msgspec

from runback.core.errors import Error
from runback.core.scores import Score
from runback.core.values.hashing import digest_of
from runback.reports.contents import Contents
from runback.runtime.base.configuration import find_settings

NamedChecks = tuple[tuple[str, str], ...]


def named_checks(contents: Contents) -> NamedChecks | None:
    """Returns the name and hash of each check that the agent's settings hold now.

    Only hashes are kept, because a command may contain a secret. Returns None if the settings
    cannot be read here, as on another machine than the agent's.
    """
    launch = contents.launch
    if launch is None or contents.recording.is_foreign:
        return None
    directory = os.getcwd() if launch.imported else launch.directory
    if not os.path.isdir(directory):
        return None
    try:
        checks = find_settings(directory, launch.policy).checks
    except Error:
        return None
    hashes = []
    for name, check in checks.items():
        meaning = [check.expression, check.judge, check.command, check.model]
        hashes.append((name, digest_of(msgspec.json.encode(meaning)).hex()[:12]))
    return tuple(hashes)


def changes_in_settings(signed: NamedChecks, current: NamedChecks) -> Iterator[str]:
    """A check that was added may be meant for an experiment, and so is no change."""
    now = dict(current)
    for name, digest in signed:
        if name not in now:
            yield f"the check {name} is no longer in the settings"
        elif now[name] != digest:
            yield f"the check {name} has been changed in the settings"


def changes_in_scores(
    run: str, signed_at: dt.datetime, scores: Sequence[Score]
) -> Iterator[tuple[str, str]]:
    """Yields each run that another check has scored since, under the name of a signed-off score."""
    accepted: dict[str, str] = {}
    for score in sorted(scores, key=lambda score: score.time):
        if score.source not in ("check", "model"):
            continue
        if score.time <= signed_at:
            if score.run == run:
                accepted[score.name] = score.by
        elif accepted.get(score.name, score.by) != score.by:
            before = accepted[score.name]
            yield score.run, f"{score.name} is scored by {score.by}, and was scored by {before}"
