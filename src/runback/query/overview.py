"""What is said of a whole run: in its line of a list, and at the head of its page."""

from __future__ import annotations

import os
import time
from functools import lru_cache
from typing import Any, NamedTuple

from runback.core.codec import parse
from runback.core.errors import Error
from runback.core.log.diagnostics import ContainedWrite
from runback.core.log.recording import Recording
from runback.core.log.usage import usage_of
from runback.core.records import Run, Step
from runback.core.replay.outcomes import waits_of
from runback.core.values.hashing import Ref
from runback.query import formatting
from runback.query.excerpts import Shown, stored
from runback.query.summaries import agent_of, models_of
from runback.store import Store
from runback.store.reader import load

_SECONDS_FOR_A_LIST = 0.4
"""Of the processor, so that a busy machine shows a list late and not in part."""


class Figures(NamedTuple):
    """What takes reading a run's journal to know."""

    steps: int | None = None
    tokens: int | None = None
    at: int | None = None
    changes: tuple[str, ...] = ()
    """A fork's, and `at` is its position."""
    is_damaged: bool = False


class Figuring:
    """Reads the runs of one list until its time is up. Those that are over are remembered, so the
    list is whole after a few of its refreshes."""

    def __init__(self, store: Store) -> None:
        self._store, self._deadline = store, time.thread_time() + _SECONDS_FOR_A_LIST
        self.is_incomplete = False

    def __call__(self, run: Run) -> Figures:
        memory = _memory(self._store, run.id, run.started, run.ended, run.status, run.kept)
        if time.thread_time() > self._deadline:
            self.is_incomplete |= not memory
        elif not memory or run.status == "running":
            memory[:] = [_figures(self._store, run.id)]
        return memory[0] if memory else Figures(run.step_count)


@lru_cache(maxsize=10_000)
def _memory(*standing: object) -> list[Figures]:
    return []


def _figures(store: Store, run: str) -> Figures:
    try:
        recording = load(store, run)
        steps, branch = recording.every_step, recording.opening.branch
        at = branch.at if branch else None
        return Figures(len(steps), tokens_of(usage_of(steps)), at, changes_of(recording))
    except Error:
        return Figures(is_damaged=True)


def tokens_of(usage: dict[str, Any]) -> int | None:
    counts = [n for n in (usage["input_tokens"], usage["output_tokens"]) if n is not None]
    return sum(counts) if counts else None


def changes_of(recording: Recording) -> tuple[str, ...]:
    if recording.opening.branch is None:
        return ()
    return tuple(map(formatting.change, parse(recording.launch.change or "{}").values()))


def took(run: Run) -> str | None:
    """A run that was imported without times ends when it starts."""
    if run.ended is None or run.ended == run.started:
        return None
    return formatting.duration((run.ended - run.started).total_seconds())


def obstacle_to_running(recording: Recording) -> str | None:
    """Why the page may not start this run's agent, not even for a fork."""
    if recording.is_foreign:
        return "This run came in a bundle, so the viewer never starts it."
    if recording.pruning:
        return "The content of this run has expired, so it cannot be run again."
    if recording.launch.is_proxied:
        return (
            "This run was recorded through the proxy, so running it again runs its tools for real."
            " That takes the command line."
        )
    return None


class Head(NamedTuple):
    agent: str
    steps: int
    usage: dict[str, Any]
    models: list[str]
    source: dict[str, Any] | None
    """Where it was imported from."""
    workspace: str | None
    at: int | None
    changes: tuple[str, ...]
    outcome: str | None
    waits: int
    obstacle: str | None
    can_resume: bool
    can_roll_back: bool


def head_of(run: Run) -> Head:
    recording = run._recording
    launch, branch = recording.launch, recording.opening.branch
    obstacle, waits = obstacle_to_running(recording), len(waits_of(recording))
    is_ours = not (obstacle or launch.imported or branch or run.status == "running")
    return Head(
        agent=agent_of(run),
        steps=len(run.steps),
        usage=usage_of(recording.every_step),
        models=models_of(run),
        source=run.conditions.get("source"),
        workspace=os.fsdecode(recording.workspace.root) if recording.workspace else None,
        at=branch.at if branch else None,
        changes=changes_of(recording),
        outcome=_outcome(recording),
        waits=waits,
        obstacle=obstacle,
        can_resume=is_ours and run.status != "ok" and not waits,
        can_roll_back=is_ours,
    )


def ends_of(recording: Recording) -> dict[str, Ref]:
    """The run's `input` and `outcome`, where it has them."""
    closing = recording.closing
    ends = {"input": recording.opening.input, "outcome": closing.outcome if closing else None}
    return {part: ref for part, ref in ends.items() if ref}


def shown_ends(recording: Recording) -> dict[str, Shown]:
    return {part: stored(recording, ref) for part, ref in ends_of(recording).items()}


def landmarks_of(run: Run) -> dict[str, list[Step]]:
    """Where to start reading."""
    return {
        "Steps that did not end well": [step for step in run.steps if step.status != "ok"],
        "Effects": [step for step in run.steps if step.effect and step.kind != "undo"],
        "Checkpoints": [step for step in run.steps if step.kind == "checkpoint"],
    }


def _outcome(recording: Recording) -> str | None:
    if recording.pruning:
        return "expired"
    outcome = recording.outcome
    return formatting.outcome(outcome) if outcome else None


def contained_of(run: Run) -> list[ContainedWrite]:
    """For a fork: what it changed in its private copy of the files."""
    found = []
    for item in run._recording.noted("contained"):
        match item:
            case [str(path), str(change)]:
                found.append(ContainedWrite(path, change))
    return found


def guards_of(run: Run) -> tuple[str | None, str | None]:
    """For a fork: the levels at which it was kept from the network and from real files."""
    match run._recording.noted("guards"):
        case [*_, [str(network), str(files)]]:
            return network, files
    return None, None
