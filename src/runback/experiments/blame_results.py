"""Stores the latest blame of each run, for as long as the run and its forks keep their content."""

from __future__ import annotations

from collections.abc import Container

import msgspec

from runback.core.redaction import Redactor
from runback.experiments.blame import Blame
from runback.store import Store, experiments
from runback.store.database import Damaged

_EXPERIMENT_ID = "blame"
"""Blames are stored as rows of this experiment. Real ids are hexadecimal, so none can clash."""


def keep_blame(store: Store, blame: Blame, redactor: Redactor) -> None:
    if blame.samples:
        stored = redactor.redact_data(msgspec.json.encode(blame))
        experiments.add_row(store, _EXPERIMENT_ID, blame.run, stored)


def blame_of(store: Store, run: str) -> Blame | None:
    stored = experiments.row_of(store, _EXPERIMENT_ID, run)
    try:
        return None if stored is None else msgspec.json.decode(stored, type=Blame)
    except msgspec.MsgspecError as problem:
        raise Damaged(store.place, f"the blame of run {run} cannot be read ({problem})") from None


def blamed_runs(store: Store) -> list[str]:
    return experiments.runs_of(store, _EXPERIMENT_ID)


def forget_blames(store: Store, whole: Container[str]) -> None:
    """Deletes each report that quotes a run which is not in `whole`. A report quotes its run, the
    forks, and the passing run."""
    for run in blamed_runs(store):
        blame = blame_of(store, run)
        if blame is None:
            continue
        probes = [*blame.positions, *blame.other_tests]
        if blame.confirmation:
            probes.append(blame.confirmation)
        quoted = run, blame.against or run, *(fork for each in probes for fork in each.forks)
        if any(each not in whole and store.run(each) for each in quoted):
            experiments.delete_row(store, _EXPERIMENT_ID, run)
