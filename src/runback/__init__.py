"""Runback: a flight recorder and a save button for AI agents.

Each public name is imported on first use, so an agent that only records does not load the code that
reads recordings. Type checkers cannot follow that, and read the first branch instead.
"""

from typing import TYPE_CHECKING as _TYPE_CHECKING

if _TYPE_CHECKING:
    from runback.core.codec import register as register
    from runback.core.errors import Denied as Denied
    from runback.core.errors import Diverged as Diverged
    from runback.core.errors import Error as Error
    from runback.core.errors import Undone as Undone
    from runback.core.errors import Waiting as Waiting
    from runback.core.log.rollbacks import Rollback as Rollback
    from runback.core.records import Run as Run
    from runback.core.records import Step as Step
    from runback.core.replay.inbox import Pending as Pending
    from runback.core.replay.verdict import Replay as Replay
    from runback.core.scores import Score as Score
    from runback.core.settings import CheckSpec as CheckSpec
    from runback.experiments.blame import Blame as Blame
    from runback.experiments.cohort import Cohort as Cohort
    from runback.experiments.diff.steps import Diff as Diff
    from runback.experiments.fork import Fork as Fork
    from runback.experiments.gate.results import GateReport as GateReport
    from runback.experiments.sweep.report import Sweep as Sweep
    from runback.interop.exporting import Export as Export
    from runback.interop.importing import Import as Import
    from runback.journal import Journal as Journal
    from runback.maintenance.checking import Check as Check
    from runback.maintenance.pruning import Prune as Prune
    from runback.reports.audit import Audit as Audit
    from runback.reports.claims import Claims as Claims
    from runback.reports.review import Review as Review
    from runback.reports.scorecard import Scorecard as Scorecard
    from runback.reports.triage.report import Triage as Triage
    from runback.runtime.extensions.rollback.compensation import NOT_DONE as NOT_DONE
    from runback.runtime.extensions.rollback.compensation import EffectCall as EffectCall
    from runback.sdk.agents import agent as agent
    from runback.sdk.ask import ask as ask
    from runback.sdk.attempts import Attempt as Attempt
    from runback.sdk.attempts import attempt as attempt
    from runback.sdk.checkpoints import Saved as Saved
    from runback.sdk.checkpoints import checkpoint as checkpoint
    from runback.sdk.checkpoints import restore as restore
    from runback.sdk.claims import claim as claim
    from runback.sdk.current import current as current
    from runback.sdk.decorators import effect as effect
    from runback.sdk.decorators import step as step
    from runback.sdk.scores import score as score
else:
    import importlib as _importlib

    _EXPORTS = {
        "runback.core.codec": ["register"],
        "runback.core.errors": ["Denied", "Diverged", "Error", "Undone", "Waiting"],
        "runback.core.log.rollbacks": ["Rollback"],
        "runback.core.replay.inbox": ["Pending"],
        "runback.core.records": ["Run", "Step"],
        "runback.core.scores": ["Score"],
        "runback.core.replay.verdict": ["Replay"],
        "runback.core.settings": ["CheckSpec"],
        "runback.experiments.blame": ["Blame"],
        "runback.experiments.cohort": ["Cohort"],
        "runback.experiments.diff.steps": ["Diff"],
        "runback.experiments.fork": ["Fork"],
        "runback.experiments.gate.results": ["GateReport"],
        "runback.experiments.sweep.report": ["Sweep"],
        "runback.interop.exporting": ["Export"],
        "runback.interop.importing": ["Import"],
        "runback.journal": ["Journal"],
        "runback.maintenance.checking": ["Check"],
        "runback.maintenance.pruning": ["Prune"],
        "runback.reports.audit": ["Audit"],
        "runback.reports.claims": ["Claims"],
        "runback.reports.review": ["Review"],
        "runback.reports.scorecard": ["Scorecard"],
        "runback.reports.triage.report": ["Triage"],
        "runback.runtime.extensions.rollback.compensation": ["NOT_DONE", "EffectCall"],
        "runback.sdk.current": ["current"],
        "runback.sdk.agents": ["agent"],
        "runback.sdk.ask": ["ask"],
        "runback.sdk.attempts": ["Attempt", "attempt"],
        "runback.sdk.checkpoints": ["Saved", "checkpoint", "restore"],
        "runback.sdk.claims": ["claim"],
        "runback.sdk.decorators": ["effect", "step"],
        "runback.sdk.scores": ["score"],
    }
    _MODULES = {name: module for module, names in _EXPORTS.items() for name in names}
    __all__ = sorted(_MODULES)

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'runback' has no attribute {name!r}")
        value = getattr(_importlib.import_module(_MODULES[name]), name)
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return __all__
