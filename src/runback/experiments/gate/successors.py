"""Chooses the fork that is to take a run's place when a change is accepted."""

from __future__ import annotations

from collections import Counter

from runback.core.errors import Error
from runback.core.log.recording import Recording
from runback.core.replay.changes import Change
from runback.experiments.conversations import first_step
from runback.experiments.gate.results import Arm, GateRow
from runback.experiments.runner import ExperimentRunner
from runback.store.reader import load

_RECORD_AGAIN = "Record and export the run again."


def needs_successor(run: Recording, row: GateRow | None) -> bool:
    """Whether the run would still be reported once the change is the base."""
    if row is None or row.result == "unverifiable":
        return True
    if run.launch.imported:
        return row.result == "changed" and not row.is_improved
    return row.first_difference is not None


def successor(runner: ExperimentRunner, run: Recording, row: GateRow | None) -> Recording:
    """Returns a fork that shares no step with the run, and does what most of its samples did.

    Raises:
        Error: No fork of the run is fit to be a recording.
    """
    if row is None:
        raise Error("The gate stopped before it tried this run.", "Raise the budget.")
    if run.launch.imported:
        raise Error("An imported conversation is never rewritten.", "Judge it with `check=`.")
    if run.timeline.snapshots:
        raise Error("It has a workspace, whose files cannot be redacted.", _RECORD_AGAIN)
    fork = run
    arm = _typical_arm(row)
    if arm and arm.fork:
        kinds = {difference.kind for difference in arm.differences}
        if "check" in kinds:
            raise Error("It now fails the check.", "Change the check if that is intended.")
        fork = load(runner.store, arm.fork)
    elif row.reason:
        raise Error(f"It could not be judged: {row.reason}.", _RECORD_AGAIN)
    branch = fork.opening.branch
    if not branch or branch.at > first_step(run):
        # Every call of a sample is replayed here, so this asks no model again.
        change = Change(first_step(fork), follows_drift=True)
        trial = runner.trial(fork, change, must_apply=False)
        if trial.reason:
            raise Error(f"It could not be run again: {trial.reason}.", _RECORD_AGAIN)
        fork = load(runner.store, trial.id)
    if _has_crashed(fork) and not _has_crashed(run):
        raise Error("The agent now crashes.", "Fix that first.")
    return fork


def _typical_arm(row: GateRow) -> Arm | None:
    """A rare slip of the model must not become the recording."""
    arms = [sample.changed for sample in row.samples if not sample.changed.reason]

    def keys(arm: Arm) -> frozenset[tuple[str, str, str]]:
        return frozenset(difference.key for difference in arm.differences)

    by_keys = Counter(map(keys, arms))
    by_values = Counter(repr(arm.differences) for arm in arms)
    return max(
        arms,
        key=lambda arm: (by_keys[keys(arm)], -arm.severity, by_values[repr(arm.differences)]),
        default=None,
    )


def _has_crashed(run: Recording) -> bool:
    return run.closing is not None and run.closing.status == "failed"
