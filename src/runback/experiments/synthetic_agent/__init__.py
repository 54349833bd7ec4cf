"""Forks an imported run. Such a run has no code, so a generic tool loop takes its agent's place."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from runback.core.errors import Error
from runback.core.log.diagnostics import Gap, RunDiagnostics
from runback.core.log.recording import Recording
from runback.experiments.synthetic_agent.agent import SyntheticAgent
from runback.experiments.synthetic_agent.calls import NO_ENDPOINT, base_url
from runback.experiments.synthetic_agent.turns import turns_from
from runback.launch.inprocess import call_agent
from runback.runtime.base.specs import ForkSpec, RerunSpec, RunReport
from runback.sdk.bootstrap import start_again


def run(
    spec: RerunSpec, recording: Recording, functions: Mapping[str, Callable[..., Any]]
) -> RunReport:
    """Makes a fork. For any other kind of rerun, returns a report that says why there is none."""
    if not isinstance(spec, ForkSpec):
        reason = "the run was imported, so there is no code to run against it. It can be forked"
        gaps = [Gap(None, None, reason)]
        return RunReport(RunDiagnostics(gaps=gaps, stopped=reason, guard="none", file_guard="none"))
    change = spec.change
    options_that_need_code = {
        "`refresh=`": change.refresh,
        "`fresh=True`": change.fresh,
        "`code=True`": change.code,
        "`allow_effects=True`": change.allow_effects,
    }
    given = [name for name, value in options_that_need_code.items() if value]
    if given:
        raise Error(
            f"Run {recording.id} was imported, so it has no code, and cannot take {given[0]}.",
            "Change `model=`, `instructions=` or `set=`, or give `result=` or `tool=`. To test "
            "your own agent on its conversation, give `command=`.",
        )
    turns = turns_from(recording, change)
    # If the user gives the model's reply, the recording may be enough for the rest of the fork.
    is_reply_given = change.result is not None and turns[0].step.number == change.at
    asks_a_model = turns[-1].step.number >= change.at and not (is_reply_given or change.policy)
    if asks_a_model and base_url(change) is None:
        raise Error(*NO_ENDPOINT)
    run = start_again(spec, recording, functions)
    return call_agent(run, SyntheticAgent(run, turns).run)
