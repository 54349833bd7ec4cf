"""Checks the arguments of prune and erase, and carries them out."""

from __future__ import annotations

import os
import shlex
from typing import TYPE_CHECKING

from runback.core.errors import Error
from runback.core.log.retention import ERASED
from runback.core.records import Run
from runback.core.settings import Retention
from runback.core.settings_file import check_retention
from runback.runtime.base.configuration import find_settings
from runback.store import Store

if TYPE_CHECKING:
    from runback.maintenance.pruning import Prune


def prune_expired(store: Store, content: str | None, hashes: str | None, *, dry_run: bool) -> Prune:
    from runback.maintenance.pruning import prune

    configured = find_settings(os.getcwd()).retention
    check_retention(Retention(content, hashes), lambda key, _: f"`{key}`")
    rules = Retention(
        content or configured.content, hashes or configured.hashes, configured.effects
    )
    return prune(store, rules, (), dry_run=dry_run)


def erase(store: Store, runs: list[Run], *, by_tag: bool, forks: bool, dry_run: bool) -> Prune:
    from runback.maintenance.pruning import prune, to_erase

    if not runs:
        raise _nothing_to_erase(store, by_tag)
    chosen = to_erase(store, [run.id for run in runs], with_forks=forks)
    return prune(store, Retention(), chosen, dry_run=dry_run)


def _nothing_to_erase(store: Store, by_tag: bool) -> Error:
    cause = "No run has those tags." if by_tag else "No run is named."
    hint = "List the runs with: runback runs"
    erased = next((row for row in store.runs({}) if row.stage == ERASED), None)
    if erased:
        hint += (
            "\nAn erased run has no tags. If an erasure was left unfinished, finish it "
            f"with: runback prune --erase {shlex.quote(erased.id)}"
        )
    return Error(f"{cause} Nothing was erased.", hint)
