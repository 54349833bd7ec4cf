"""Runback: a flight recorder and a save button for AI agents."""

import importlib as _importlib
from typing import TYPE_CHECKING as _TYPE_CHECKING

if _TYPE_CHECKING:
    from runback.core.codec import register
    from runback.core.errors import Denied, Diverged, Error, Undone, Waiting
    from runback.core.log.rollbacks import Rollback
    from runback.core.policy.inbox import Pending
    from runback.core.records import Run, Step
    from runback.core.replay.verdict import Replay
    from runback.experiments.blame import Blame
    from runback.experiments.cohort import Cohort
    from runback.experiments.diff.steps import Diff
    from runback.experiments.fork import Fork
    from runback.interop.exporting import Export
    from runback.interop.importing import Import
    from runback.journal import Journal
    from runback.maintenance.checking import Check
    from runback.maintenance.pruning import Prune
    from runback.reports.audit import Audit
    from runback.reports.claims import Claims
    from runback.reports.review import Review
    from runback.reports.scorecard import Scorecard
    from runback.runtime.extensions.rollback.compensation import NOT_DONE, EffectCall
    from runback.runtime.state.task import current
    from runback.sdk.agents import agent
    from runback.sdk.ask import ask
    from runback.sdk.attempts import Attempt, attempt
    from runback.sdk.checkpoints import Saved, checkpoint, restore
    from runback.sdk.claims import claim
    from runback.sdk.decorators import effect, step

__all__ = [
    "NOT_DONE",
    "Attempt",
    "Audit",
    "Blame",
    "Check",
    "Claims",
    "Cohort",
    "Denied",
    "Diff",
    "Diverged",
    "EffectCall",
    "Error",
    "Export",
    "Fork",
    "Import",
    "Journal",
    "Pending",
    "Prune",
    "Replay",
    "Review",
    "Rollback",
    "Run",
    "Saved",
    "Scorecard",
    "Step",
    "Undone",
    "Waiting",
    "agent",
    "ask",
    "attempt",
    "checkpoint",
    "claim",
    "current",
    "effect",
    "register",
    "restore",
    "step",
]


_HOMES = {
    "Attempt": "sdk.attempts",
    "Audit": "reports.audit",
    "Blame": "experiments.blame",
    "Check": "maintenance.checking",
    "Claims": "reports.claims",
    "Cohort": "experiments.cohort",
    "Denied": "core.errors",
    "Diff": "experiments.diff.steps",
    "Diverged": "core.errors",
    "EffectCall": "runtime.extensions.rollback.compensation",
    "Error": "core.errors",
    "Export": "interop.exporting",
    "Fork": "experiments.fork",
    "Import": "interop.importing",
    "Journal": "journal",
    "NOT_DONE": "runtime.extensions.rollback.compensation",
    "Pending": "core.policy.inbox",
    "Prune": "maintenance.pruning",
    "Replay": "core.replay.verdict",
    "Review": "reports.review",
    "Rollback": "core.log.rollbacks",
    "Run": "core.records",
    "Saved": "sdk.checkpoints",
    "Scorecard": "reports.scorecard",
    "Step": "core.records",
    "Undone": "core.errors",
    "Waiting": "core.errors",
    "agent": "sdk.agents",
    "ask": "sdk.ask",
    "attempt": "sdk.attempts",
    "checkpoint": "sdk.checkpoints",
    "claim": "sdk.claims",
    "current": "runtime.state.task",
    "effect": "sdk.decorators",
    "register": "core.codec",
    "restore": "sdk.checkpoints",
    "step": "sdk.decorators",
}


def __getattr__(name: str) -> object:
    """An agent that only records does not load what reads recordings, nor the other way round."""
    if name not in _HOMES:
        raise AttributeError(f"module 'runback' has no attribute {name!r}")
    globals()[name] = found = getattr(_importlib.import_module(f"runback.{_HOMES[name]}"), name)
    return found


def __dir__() -> list[str]:
    return __all__
