"""Compares two runs, and names what caused their differences."""

from __future__ import annotations

from runback.core.log.recording import Recording
from runback.experiments.diff.causes import Tracer
from runback.experiments.diff.factors import Evidence
from runback.experiments.diff.steps import Diff, compare_outcomes, compare_steps, outcome_is_known
from runback.providers.recorded import meaning_of
from runback.store import Store
from runback.store.objects import Objects


def diff(left: Recording, right: Recording, store: Store) -> Diff:
    code = changed_files(left, right) or []
    evidence = Evidence(left, right, code, _changed_data(left, right, store))
    is_known = outcome_is_known(left) and outcome_is_known(right)
    outcome = compare_outcomes(left.outcome, right.outcome) if is_known else None
    rows, causes = Tracer(evidence, list(compare_steps(left, right, meaning_of))).trace(outcome)
    # This need not be the first row that differs: a step's result follows the steps inside it.
    first = next((row for row in rows if (row.role, row.cause) == ("cause", 0)), None)
    factors = tuple(dict.fromkeys(cause.factor for cause in causes if cause.factor))
    found = tuple(rows), first, outcome, factors, tuple(causes), tuple(code)
    uncompared = tuple(row.left for row in rows if row.state == "unknown" and row.left)
    return Diff(left.id, right.id, *found, uncompared, is_known)


def changed_files(left: Recording, right: Recording) -> list[str] | None:
    """Returns the user's files that both runs loaded and that differ, or None if unknown."""
    one, other = left.sources, right.sources
    shared = [name for name in one if name in other and one[name]["hash"]]
    changed = [other[name]["file"] for name in shared if one[name]["hash"] != other[name]["hash"]]
    return changed if shared else None


def _changed_data(left: Recording, right: Recording, store: Store) -> set[str]:
    """Returns the files, other than code, in which the workspaces differed at the start."""
    if not (left.workspace and right.workspace):
        return set()
    from runback.workspace import changes

    found = changes(Objects(store, keeps=False), left.workspace.digest, right.workspace.digest)
    return {change.path for change in found} - left.files("code") - right.files("code")
