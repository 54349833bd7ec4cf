"""Carries out the `Journal` calls that give faults to an agent: a sweep, and a fork with one."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from runback.core.errors import Error
from runback.core.log.recording import Recording
from runback.core.records import Run
from runback.core.replay.changes import Change
from runback.core.replay.faults.kinds import parse_fault
from runback.experiments import checks
from runback.experiments.fork import Fork
from runback.experiments.loop import Options, require_known_options
from runback.experiments.plans import Plan, read_plan
from runback.experiments.sweep.findings import ForkAnalysis
from runback.experiments.sweep.planning import FaultPlanner, require_sweepable
from runback.experiments.sweep.regression import bundle_beside, source_of_tests
from runback.experiments.sweep.report import Sweep
from runback.experiments.sweep.running import run_sweep
from runback.experiments.sweep.trials import RunSweep
from runback.journal.transfer import export_runs, import_traces
from runback.runtime.base.clock import now
from runback.runtime.base.configuration import find_settings
from runback.runtime.base.redacting import redactor_for
from runback.runtime.base.specs import new_id
from runback.store import Store
from runback.store.reader import find_run, load

_GOOD = ("ok", "asked")


def sweep(
    store: Store,
    runs: Sequence[Run],
    *,
    faults: str | Sequence[str],
    at: int | str | None,
    check: checks.Check | None,
    offline: bool,
    command: tuple[str, ...],
    options: Options,
) -> Sweep:
    require_known_options(options, "sweep")
    labels = faults.split(",") if isinstance(faults, str) else faults
    wanted = list(dict.fromkeys(map(parse_fault, labels)))
    by_id = {run.id: run for run in runs}
    if not by_id:
        raise Error("A sweep needs a run.", "Name one, as in: runback sweep last")
    prices = find_settings(os.getcwd()).prices
    sweeps = []
    for run in by_id.values():
        require_sweepable(run._recording)
        if run.status not in _GOOD:
            raise Error(
                f"Run {run.id} has the status {run.status}, and a sweep starts from a good run.",
                "Find one with: runback runs --status ok",
            )
        step = None if at is None else run._step_on_path(at).number
        sweeps.append(RunSweep(run._recording, wanted, step, prices))
    plan = Plan(
        id=new_id(),
        started=now(),
        runs=tuple(by_id),
        at="" if at is None else str(at),
        change=Change(at=0),
        check=checks.storable(check),
        directory=os.getcwd(),
        command=command,
        kind="sweep",
        checked_with=redactor_for().redact_text(checks.label(check)) if check else None,
    )
    return run_sweep(store, plan, sweeps, check, options, offline=offline)


def with_bundles_imported(store: Store, runs: Run | str | Iterable[Run | str]) -> list[Run | str]:
    """Imports each bundle among the names, and puts its good runs in its place."""
    from runback.interop.bundles import is_zip

    named: list[Run | str] = []
    for name in [runs] if isinstance(runs, Run | str) else runs:
        if not (isinstance(name, str) and is_zip(Path(name))):
            named.append(name)
            continue
        found = (find_run(store, each.id) for each in import_traces(store, name, {}, None).found)
        good = [run for run in found if run.status in _GOOD and not run._recording.parent]
        if not good:
            hint = "Export a run whose status is ok, and which is not a fork."
            raise Error(f"{name} has no good run to start a sweep from.", hint)
        named += good
    return named


def write_tests(store: Store, found: Sweep, name: str | os.PathLike[str]) -> None:
    file = Path(name)
    if not found.findings:
        raise Error(f"Sweep {found.id} has no finding to write a test for.")
    bundle = bundle_beside(file)
    runs = {finding.run: find_run(store, finding.run) for finding in found.findings}
    launches = [(finding, runs[finding.run]._recording.launch) for finding in found.findings]
    source = source_of_tests(file, read_plan(store, found.id, "sweep"), launches)
    has_files = any(run._recording.workspace for run in runs.values())
    file.parent.mkdir(parents=True, exist_ok=True)
    export_runs(
        store, [*runs.values()], bundle, format=None, endpoint=None, content=False, files=has_files
    )
    file.write_text(source, "utf-8")


def with_fault(parent: Recording, change: Change, label: str) -> Change:
    """Adds a fault to the change for a fork, whose position is the step that is to get it."""
    require_sweepable(parent)
    planner = FaultPlanner(parent)
    fault = planner.aim(parse_fault(label), parent.timeline.steps[change.at])
    return replace(change, at=planner.change_for(fault).at, fault=fault)


def with_ledger(store: Store, parent: Recording, change: Change, made: Fork) -> Fork:
    """Adds to a fork's report what its fault has shown."""
    assert change.fault
    analysis = ForkAnalysis(parent, load(store, made.id), change.fault)
    return replace(made, fault=msgspec.to_builtins(analysis.describe(made)))
