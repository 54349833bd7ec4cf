"""Installs the hooks that make steps of unmodified code, and attaches them to each run."""

from __future__ import annotations

from functools import partial
from importlib import import_module
from typing import Any

from runback.capture import adapters, guard, missing_hooks, outside, processes
from runback.capture.functions import instrument
from runback.capture.processes import contained
from runback.capture.stdlib import races, retry_sleep, stdin, tasks, time_and_random
from runback.runtime.base import log, patching, signals
from runback.runtime.base.context import unrecorded
from runback.runtime.base.specs import RerunSpec
from runback.runtime.state.run import RunContext

_to_install = [
    tasks,
    signals,
    time_and_random,
    races,
    retry_sleep,
    stdin,
    processes,
    guard,
    outside,
]


def install() -> None:
    """Installs the hooks once for the process. Outside a run they do nothing."""
    with patching.lock:
        is_first = bool(_to_install)
        while _to_install:
            _to_install.pop(0).install()
        if is_first:
            for library, adapter in adapters.ADAPTERS:
                add_adapter(library, adapter)
        patching.update_references()


def add_adapter(library: str, adapter: str) -> None:
    """Acts on one line of the registry: the adapter hooks the library as soon as it is imported."""
    patching.when_imported(library, partial(_hook_library, adapter))


def _hook_library(adapter: str, library: Any) -> None:
    module, _, function = adapter.partition(":")
    try:
        getattr(import_module(f"runback.capture.{module}"), function or "hook")(library)
    except Exception as problem:
        missing_hooks.report_missing_hook(library.__name__, problem)
    else:
        log.debug("adapter %s hooked %s", adapter, library.__name__)


def contain_rerun(run: RunContext, spec: RerunSpec) -> None:
    """Sends a rerun's writes to its private copy. Call this before the workspace is opened."""
    with unrecorded():
        # A process that only records has no use for this module.
        from runback.capture.guard import reruns
    reruns.contain(run, spec)


def observe_run(run: RunContext) -> None:
    """Adds capture's observers to a run. Raises `Error` if a hook that the run needs is missing."""
    missing_hooks.require_hooks(run)
    run.extensions.at_agent_end(partial(instrument.report_lost_functions, run))
    run.extensions.at_agent_end(partial(contained.end_commands, run))
    run.extensions.at_agent_end(partial(guard.report, run))
    outside.observe_run(run)
    run.extensions.at_agent_end(partial(_tell_adapters_of_end, run))
    if run.replayer:
        from runback.capture.guard import reruns

        run.extensions.at_agent_end(partial(reruns.report_writes, run))


def _tell_adapters_of_end(run: RunContext) -> None:
    for callback in adapters.at_agent_end:
        callback(run)
