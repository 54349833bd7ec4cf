"""Checks the arguments of a gate, and opens the bundle that it is given."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from runback.core.errors import Error
from runback.core.replay.changes import Change
from runback.experiments import base_code, checks
from runback.experiments.checks import Check
from runback.experiments.gate.results import GateReport
from runback.experiments.loop import Options, require_known_options, require_same_directory
from runback.experiments.plans import Plan, read_plan, with_secrets
from runback.isolation.temporary_folder import swept_folder
from runback.journal import transfer
from runback.query.selection import FilterOptions, RunFilter, filter_of, select
from runback.runtime.base.clock import now
from runback.runtime.base.redacting import redactor_for
from runback.runtime.base.specs import new_id
from runback.store import Store, open_store
from runback.store.reader import find_run


class GateKeywords(Options, FilterOptions, total=False):
    """The keywords of a gate: its limits, and the runs that it selects."""


def start_gate(
    store: Store,
    bundle: str | os.PathLike[str] | None,
    options: Any,
    *,
    base: str | Callable[..., Any],
    check: Check | None,
    command: tuple[str, ...],
    keep: bool,
    sweep: bool,
    runs: Sequence[str],
    accept: bool,
) -> GateReport:
    from runback.experiments.gate.running import run_gate

    conditions = FilterOptions.__annotations__.keys() & options.keys()
    run_filter = filter_of({name: options.pop(name) for name in conditions})
    require_known_options(options, "gate")
    if check is not None:
        checks.parse(check)
    if bundle is not None and not Path(bundle).expanduser().exists():
        raise Error(
            f"There is no file {os.fspath(bundle)}.",
            "Name a bundle, or leave it out to test the store's runs, which a filter can narrow.",
        )
    if bundle is not None and not (command or options.get("agent")):
        raise Error(
            "The command that a bundle names is never run.",
            "Give the command that runs the agent with `command=`.",
        )
    content = _content_to_replace(bundle, options) if accept else b""
    commit = base_code.resolve(base) if isinstance(base, str) else None
    base_agent = None if isinstance(base, str) else base
    with _selected(store, bundle, run_filter, keep=keep) as (store, selected):
        if runs:
            selected = _among(store, [runs] if isinstance(runs, str) else runs, selected)
        plan = Plan(
            id=new_id(),
            started=now(),
            runs=tuple(selected),
            at="the first difference",
            change=Change(0, follows_drift=True),
            check=None if check is None else checks.storable(check),
            directory=os.getcwd(),
            command=command,
            kind="gate",
            base=commit,
            details={"has_check": check is not None, "sweeps": sweep},
        )
        report = run_gate(store, plan, check, base_agent, options)
        if not (accept and bundle):
            return report
        from runback.interop import accepting

        file = Path(bundle).expanduser()
        accepted = accepting.accept(store, file, content, plan, report, options)
        return replace(report, accepted=accepted)


def _content_to_replace(bundle: str | os.PathLike[str] | None, options: Options) -> bytes:
    from runback.interop.bundles import is_zip

    if options.get("dry_run"):
        raise Error("A dry run makes no fork that could be accepted.", "Leave `dry_run=True` out.")
    if bundle is None or not is_zip(Path(bundle).expanduser()):
        raise Error(
            "`accept=True` rewrites a bundle, and the gate was given none.",
            "Name a file that this command wrote: runback export RUN -o FILE",
        )
    return Path(bundle).expanduser().read_bytes()


def _among(store: Store, names: Sequence[str], selected: Sequence[str]) -> list[str]:
    named = list(dict.fromkeys(find_run(store, name).id for name in names))
    for run in named:
        if run not in selected:
            raise Error(f"Run {run} is a fork, or the filter leaves it out.", "Name another run.")
    return named


def resume_gate(
    store: Store,
    id: str,
    options: Options,
    *,
    base: Callable[..., Any] | None,
    check: Check | None,
    retry: bool,
) -> GateReport:
    from runback.experiments.gate.running import run_gate

    require_known_options(options, "gate")
    plan = with_secrets(read_plan(store, id, "gate"), redactor_for())
    require_same_directory(plan)
    check = check or plan.check
    if (plan.details["has_check"] and check is None) or not (plan.base or base):
        hint = "Resume from Python, with: Journal().resume_gate(id, check=..., base=...)"
        raise Error(f"The check or the base of experiment {plan.id} was a function.", hint)
    return run_gate(store, plan, check, base, options, retry=retry)


@contextmanager
def _selected(
    store: Store, bundle: str | os.PathLike[str] | None, run_filter: RunFilter, *, keep: bool
) -> Iterator[tuple[Store, list[str]]]:
    """Yields the store to work in and the runs to test. A bundle gets a temporary store."""
    if bundle is None:
        yield store, [run.id for run in select(store, run_filter)]
        return
    with swept_folder() as folder:
        temporary = open_store(folder / "store")
        with closing(temporary.database):
            transfer.import_traces(temporary, bundle, {}, None)
            try:
                runs = [run.id for run in select(temporary, run_filter)]
            except Error as error:
                message = error.message.replace(temporary.place, os.fspath(bundle))
                raise Error(message, "Check the filter.") from None
            if not keep:
                yield temporary, runs
                return
    transfer.import_traces(store, bundle, {}, None)
    yield store, runs
