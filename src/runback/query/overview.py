"""Sums up a whole run, for its line in a list and for the head of its page."""

from __future__ import annotations

import os
import time
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from runback.core.errors import Error
from runback.core.log.usage import usage_of
from runback.core.records import Run, Step
from runback.core.values.hashing import Ref
from runback.query import formatting
from runback.store import Store
from runback.store.reader import load

if TYPE_CHECKING:
    from runback.core.log.diagnostics import ContainedWrite
    from runback.core.log.recording import Recording
    from runback.query.excerpts import Shown

_SECONDS_FOR_A_LIST = 0.4
"""This is processor time, so that a busy machine shows a list late, but shows all of it."""


class Figures(NamedTuple):
    """The figures of a run that are known only after its log has been read."""

    steps: int | None = None
    tokens: int | None = None
    at: int | None = None
    changes: tuple[str, ...] = ()
    """What a fork changed at the step `at`."""
    is_damaged: bool = False


class FigureReader:
    """Reads the figures for one list of runs, until its time is up.

    The figures of finished runs are cached, so a long list is complete after a few refreshes.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._deadline = time.thread_time() + _SECONDS_FOR_A_LIST
        self.is_incomplete = False

    def __call__(self, run: Run) -> Figures:
        cached = _cache_slot(self._store, run.id, run.started, run.ended, run.status, run.kept)
        if time.thread_time() > self._deadline:
            self.is_incomplete |= not cached
        elif not cached or run.status == "running":
            cached[:] = [_figures(self._store, run.id)]
        return cached[0] if cached else Figures(run.step_count)


@lru_cache(maxsize=10_000)
def _cache_slot(*key: object) -> list[Figures]:
    """Returns the same list for the same key. The list holds the figures once they are read."""
    return []


def _figures(store: Store, run: str) -> Figures:
    try:
        recording = load(store, run)
        steps = recording.every_step
        branch = recording.opening.branch
        at = branch.at if branch else None
        return Figures(len(steps), tokens_of(usage_of(steps)), at, _changes(recording))
    except Error:
        return Figures(is_damaged=True)


def tokens_of(usage: dict[str, Any]) -> int | None:
    counts = [n for n in (usage["input_tokens"], usage["output_tokens"]) if n is not None]
    return sum(counts) if counts else None


def _changes(recording: Recording) -> tuple[str, ...]:
    from runback.core.codec import parse

    if recording.opening.branch is None:
        return ()
    return tuple(map(formatting.change, parse(recording.launch.change or "{}").values()))


def fork_changes(run: Run) -> tuple[str, ...]:
    """Returns in words what a fork changed."""
    return _changes(run._recording)


def fork_point(run: Run) -> int | None:
    """Returns the number of the step at which a fork begins, or None for any other run."""
    branch = run._recording.opening.branch
    return branch.at if branch else None


def stale_steps(run: Run) -> list[int]:
    """Returns the steps whose results a fork took from the recording after it had diverged."""
    from runback.core.replay.divergence import original_world

    return original_world(run._recording)


def took(run: Run) -> str | None:
    """Returns the duration, or None if the run has not ended or was imported without times."""
    if run.ended is None or run.ended == run.started:
        return None
    return formatting.duration((run.ended - run.started).total_seconds())


def obstacle_to_running(run: Run) -> str | None:
    """Returns the reason why the viewer may not start this run's agent, if there is one."""
    recording = run._recording
    if recording.is_foreign:
        return "This run came in a bundle, so the viewer never starts it."
    if recording.pruning:
        return "The content of this run has expired, so it cannot be run again."
    if recording.launch.is_proxied:
        return (
            "This run was recorded through the proxy, so running it again runs its tools for real."
            " Use the command line for that."
        )
    return None


class Head(NamedTuple):
    agent: str
    steps: int
    usage: dict[str, Any]
    models: list[str]
    source: dict[str, Any] | None
    """Where the run was imported from."""
    workspace: str | None
    at: int | None
    changes: tuple[str, ...]
    outcome: str | None
    waits: int
    obstacle: str | None
    can_resume: bool
    can_roll_back: bool


def head_of(run: Run) -> Head:
    from runback.core.replay.outcomes import waits_of
    from runback.query.summaries import agent_of, models_of

    recording = run._recording
    branch = recording.opening.branch
    obstacle = obstacle_to_running(run)
    waits = len(waits_of(recording))
    can_continue = not (obstacle or recording.launch.imported or branch or run.status == "running")
    return Head(
        agent=agent_of(run),
        steps=len(run.steps),
        usage=usage_of(recording.every_step),
        models=models_of(run),
        source=run.conditions.get("source"),
        workspace=os.fsdecode(recording.workspace.root) if recording.workspace else None,
        at=branch.at if branch else None,
        changes=_changes(recording),
        outcome=_outcome(recording),
        waits=waits,
        obstacle=obstacle,
        can_resume=can_continue and run.status not in ("ok", "asked") and not waits,
        can_roll_back=can_continue,
    )


def shown_ends(run: Run) -> dict[str, Shown]:
    """Returns excerpts of the run's `input` and `outcome`, where it has them."""
    from runback.query.excerpts import stored

    return {part: stored(run._recording, ref) for part, ref in _ends(run).items()}


def read_end(run: Run, part: str) -> bytes | None:
    """Returns the whole `input` or `outcome` as JSON, or None if the run has none."""
    ref = _ends(run).get(part)
    return run._recording.read(ref) if ref else None


def _ends(run: Run) -> dict[str, Ref]:
    closing = run._recording.closing
    ends = {"input": run._recording.opening.input, "outcome": closing.outcome if closing else None}
    return {part: ref for part, ref in ends.items() if ref}


def workspace_of(run: Run, store: Store) -> dict[str, Any] | None:
    from runback.query.files import WorkspaceFiles

    return WorkspaceFiles(run._recording, store).of_run()


def running_steps(run: Run) -> set[int]:
    """Returns the numbers of the steps that have no outcome only because they are still running."""
    if run.status != "running":
        return set()
    return {step.number for step in run.steps if step.status == "unknown" and not step.is_lapsed}


def landmarks_of(run: Run) -> dict[str, list[Step]]:
    """Returns the steps that are worth reading first, under headings."""
    running = running_steps(run)
    fine = ("ok", "asked", "waiting")
    return {
        "Running now": [step for step in run.steps if step.number in running],
        "Steps that did not succeed": [
            step for step in run.steps if step.status not in fine and step.number not in running
        ],
        "Effects": [step for step in run.steps if step.effect and step.kind != "undo"],
        "Checkpoints": [step for step in run.steps if step.kind == "checkpoint"],
    }


def _outcome(recording: Recording) -> str | None:
    if recording.pruning:
        return "expired"
    outcome = recording.outcome
    return formatting.outcome(outcome) if outcome else None


def contained_of(run: Run) -> list[ContainedWrite]:
    """Returns what a fork changed in its private copy of the files."""
    from runback.core.log.diagnostics import ContainedWrite

    found = []
    for item in run._recording.noted("contained"):
        match item:
            case [str(path), str(change)]:
                found.append(ContainedWrite(path, change))
    return found


def guards_of(run: Run) -> tuple[str | None, str | None]:
    """Returns the levels at which a fork was kept from the network and from real files."""
    match run._recording.noted("guards"):
        case [*_, [str(network), str(files)]]:
            return network, files
    return None, None
