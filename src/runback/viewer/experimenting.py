"""The experiments that a page may start, what they would cost, and how each is carried out.

A request has no field for a command, a function, an address or consent. A check is an expression,
a question for a judge, or a name that `runback.toml` defines.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from runback.core.errors import Error
from runback.core.records import Run
from runback.core.replay.changes import Change
from runback.core.settings import CheckSpec
from runback.experiments import checks
from runback.experiments.changing import change_of
from runback.experiments.cohort import Cohort
from runback.experiments.defaults import BLAME_SAMPLES
from runback.experiments.inheritance import inherit
from runback.experiments.plans import Plan, ids_of_kind, read_plan
from runback.experiments.suspects import require_blamable
from runback.experiments.synthetic_agent.calls import has_model
from runback.journal import Journal, store_of
from runback.journal.experiments import start_cohort
from runback.query import status
from runback.query.cost import Budget, Spending, from_position, total
from runback.query.overview import obstacle_to_running
from runback.runtime.base.configuration import find_settings
from runback.viewer.edits import ForkEdits


class PageCheck(msgspec.Struct, frozen=True):
    expression: str | None = None
    judge: str | None = None
    model: str | None = None
    name: str | None = None

    def parsed(self) -> CheckSpec:
        spec = CheckSpec(expression=self.expression, judge=self.judge, model=self.model)
        if self.name:
            named = find_settings(os.getcwd()).checks
            if self.name not in named:
                raise Error(f"runback.toml has no check {self.name}.", "Pick another check.")
            spec = named[self.name]
        parsed = checks.parse(spec, commands=False)
        assert isinstance(parsed, CheckSpec)
        return parsed


class Experiment(msgspec.Struct, frozen=True):
    kind: str
    """`cohort`, `blame` or `sweep`."""
    runs: tuple[str, ...]
    check: PageCheck | None = None
    at: str | None = None
    edits: ForkEdits = ForkEdits()
    budget: float | None = None
    max_samples: int = BLAME_SAMPLES
    against: str | None = None
    asks_model: bool = False
    continues: str | None = None
    """The id of a cohort whose runs without a verdict are to be tried."""


class Estimate(NamedTuple):
    size: int
    """The runs of a cohort, the most forks of a blame, or the cases of a sweep."""
    spending: Spending
    check: str | None


class Progress(msgspec.Struct, tag=True):
    done: int = 0
    total: int = 0
    experiment: str | None = None
    """The id under which results are being stored."""


def obstacle_to_continuing(plan: Plan) -> str | None:
    """Returns why a page may not continue a cohort, if the cohort has more than a page can ask."""
    change = plan.change
    named = find_settings(os.getcwd()).checks.values()
    check = plan.check
    if not isinstance(check, CheckSpec):
        return "Its check is a command or a function."
    if check.command and check not in named:
        return "Its check is a command that runback.toml does not name."
    if change.edit.endpoint or (check not in named and "//" in (check.model or "")):
        return "It names a model's address."
    if plan.command or plan.base or change.tools or change.policy or change.allow_effects:
        return "It has options that only the command line takes."
    return None


def estimate(journal: Journal, wanted: Experiment) -> Estimate:
    """Checks an experiment and estimates it. This starts no agent and asks no model."""
    runs = _runnable(journal, wanted)
    check = wanted.check.parsed() if wanted.check else None
    label = check.label if check else None
    store = store_of(journal)
    change, _ = change_of(**wanted.edits.as_keywords())
    for recording in map(status.recording_of, runs):
        needs_model = recording.launch.imported and wanted.kind != "sweep"
        if needs_model and not (wanted.continues or has_model(recording, change)):
            raise Error(
                f"Run {recording.id} was imported, and there is no model to ask about it.",
                "The viewer has to be started with OPENAI_BASE_URL set. "
                "If the trace names no model, name one here.",
            )
    if wanted.kind == "cohort":
        report = _cohort(journal, wanted, runs, dry_run=True)
        if not report.pending:
            raise Error("Every run of this cohort has a verdict already.")
        return Estimate(report.pending, report.estimate or Spending(), label or report.checked_with)
    judging = checks.estimate(check, store, runs[0].id)
    if wanted.kind == "blame":
        recording = status.recording_of(runs[0])
        require_blamable(recording, change, ())
        fork = from_position(recording, 1, find_settings(os.getcwd()).prices, change.edit)
        return Estimate(wanted.max_samples, total([fork + judging] * wanted.max_samples), label)
    sweep = journal.sweep(runs, at=wanted.at, check=check, dry_run=True)
    spending = total([judging] * len(sweep.planned))
    if wanted.asks_model:
        spending += sweep.estimate
    Budget(wanted.budget, None).require_known(spending + sweep.estimate)
    return Estimate(len(sweep.planned), spending, label)


def carry_out(journal: Journal, wanted: Experiment, tell: Callable[[Progress], object]) -> None:
    """Runs the experiment, and stores its result. `tell` gets the progress whenever it changes."""
    runs = _runnable(journal, wanted)
    check = wanted.check.parsed() if wanted.check else None
    state = Progress()
    store = store_of(journal)
    earlier = set(ids_of_kind(store, "sweep"))

    def advance(done: int, of: int) -> None:
        state.done, state.total = done, of
        if wanted.kind == "sweep" and not state.experiment:
            new = (id for id in ids_of_kind(store, "sweep") if id not in earlier)
            own = (id for id in new if read_plan(store, id).runs == wanted.runs)
            state.experiment = next(own, None)
        tell(state)

    def note_id(report: Cohort) -> None:
        state.experiment = report.id

    if wanted.kind == "cohort":
        state.experiment = _cohort(journal, wanted, runs, confirm=note_id, progress=advance).id
    elif wanted.kind == "sweep":
        state.experiment = journal.sweep(
            runs,
            at=wanted.at,
            check=check,
            offline=not wanted.asks_model,
            budget=wanted.budget,
            confirm=lambda so_far: wanted.asks_model,
            progress=advance,
        ).id
    else:
        assert check
        found = journal.blame(
            runs[0],
            check=check,
            against=wanted.against,
            model=wanted.edits.model,
            max_samples=wanted.max_samples,
            progress=advance,
        )
        if not found.samples:
            raise Error(found.reason, f"The check was: {found.checked_with}")
    tell(state)


def _runnable(journal: Journal, wanted: Experiment) -> list[Run]:
    """Returns the experiment's runs, or raises an error if a page may not start one of them."""
    runs = [journal.show(id) for id in wanted.runs]
    others = [journal.show(wanted.against)] if wanted.against else []
    for run in (*runs, *others):
        if obstacle := obstacle_to_running(run):
            raise Error(f"Run {run.id} cannot be used.", obstacle)
        inherited, _ = inherit(status.recording_of(run), Change(at=1))
        if inherited.tools:
            raise Error(
                f"Run {run.id} is a fork with a replaced tool, which would run even for an effect.",
                "Use the original run.",
            )
    return runs


def _cohort(journal: Journal, wanted: Experiment, runs: list[Run], **options: Any) -> Cohort:
    store = store_of(journal)
    if wanted.continues:
        if obstacle := obstacle_to_continuing(read_plan(store, wanted.continues, "cohort")):
            hint = f"Continue it with: runback cohort --resume {wanted.continues}"
            raise Error(f"A page cannot continue this cohort. {obstacle}", hint)
        return journal.resume_cohort(wanted.continues, retry=True, budget=wanted.budget, **options)
    assert wanted.check
    given: Any = {**wanted.edits.as_keywords(), **options, "budget": wanted.budget}
    check = wanted.check.parsed()
    return start_cohort(
        store, runs, given, at=wanted.at, check=check, command=(), from_checkpoint=False, base=None
    )
