"""The latest blame of each run, kept for as long as the run and its forks have their content."""

from __future__ import annotations

from collections.abc import Container

import msgspec

from runback.core.redaction import Redactor
from runback.experiments.blame import Blame
from runback.store import Store, experiments
from runback.store.database import Damaged

_SHELF = "blame"
"""In place of an experiment's id, which is always hexadecimal."""


def keep_blame(store: Store, blame: Blame, redactor: Redactor) -> None:
    if blame.samples:
        stored = redactor.redact_data(msgspec.json.encode(blame))
        experiments.add_row(store, _SHELF, blame.run, stored)


def blame_of(store: Store, run: str) -> Blame | None:
    stored = experiments.row_of(store, _SHELF, run)
    try:
        return None if stored is None else msgspec.json.decode(stored, type=Blame)
    except msgspec.MsgspecError as problem:
        raise Damaged(store.place, f"the blame of run {run} cannot be read ({problem})") from None


def blamed_runs(store: Store) -> list[str]:
    return experiments.runs_of(store, _SHELF)


def forget_blames(store: Store, whole: Container[str]) -> None:
    """A report quotes the run, its forks, and the run whose answers they were given."""
    for run in blamed_runs(store):
        if blame := blame_of(store, run):
            probes = *blame.positions, *blame.other_tests, *filter(None, [blame.confirmation])
            quoted = run, blame.against or run, *(fork for each in probes for fork in each.forks)
            if any(each not in whole and store.run(each) for each in quoted):
                experiments.delete_row(store, _SHELF, run)
