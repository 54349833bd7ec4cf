"""Repeats a fork, to separate the effect of a change from the model's own randomness."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from runback.core.compare.difference import first_difference
from runback.core.errors import Error
from runback.core.log.recording import Recording
from runback.core.replay.changes import Change
from runback.core.replay.verdict import outcome_difference
from runback.experiments import checks
from runback.experiments.fork import Fork, gist
from runback.experiments.runner import ExperimentRunner, Trial
from runback.providers.recorded import outline_of, requests_of
from runback.query.intervals import Rate, Shift, rate, shift
from runback.runtime.base.specs import new_id


class Measure(msgspec.Struct, frozen=True):
    changed: Rate
    control: Rate
    difference: Shift


def sample(runner: ExperimentRunner, parent: Recording, change: Change, count: int) -> Fork:
    """Returns the first changed fork, with the figures for all the forks as its `samples`."""
    if count < 1:
        raise Error(f"A fork cannot be sampled {count} times.", "Use `samples=2` or more.")
    # Otherwise a request that the change leaves as it was would get its recorded result.
    changed = replace(change, resample=True, is_sampled=not change.resample)
    control = Change(change.at, resample=True, allow_effects=change.allow_effects, is_sampled=True)
    # A change that applies to no step is an error, so one fork is tried before the others.
    first = runner.fork(parent, changed, new_id())
    if first.first_mismatch:
        return first
    control_runner = runner.runner_for_control(parent, change)
    has_control = control_runner is not None
    # The arms alternate, so that a model whose behaviour drifts over time affects both alike.
    each_round = [partial(runner.trial, parent, changed)]
    if control_runner:
        each_round.append(partial(control_runner.trial, parent, control))
    remaining = (each_round * count)[1:]
    trials = [runner.judged(first), *runner.map(lambda make: make(), remaining)]
    if has_control:
        arms = {"changed": trials[::2], "control": trials[1::2]}
    else:
        arms = {"changed": trials, "control": []}
    prompts = (outline_of(provider, request) for _, provider, request in requests_of(parent))
    has_tools = any(prompt.tools for prompt in prompts)

    def measure(differs: Callable[[Trial], bool]) -> Measure:
        judged = [[t for t in arm if t.verdict != "unverifiable"] for arm in arms.values()]
        one, other = (rate(sum(map(differs, arm)), len(arm)) for arm in judged)
        return Measure(one, other, shift(one, other))

    figures: dict[str, Any] = {
        "count": count,
        "decision": measure(lambda trial: _decision_differs(trial, has_tools)),
        "outcome": measure(_outcome_differs),
        "passes": measure(lambda trial: trial.verdict == "pass") if runner.check else None,
        "runs": {name: [trial.id for trial in arm] for name, arm in arms.items()},
        "unverifiable": dict(Counter(trial.reason for trial in trials if trial.reason)),
        "no_control": None if has_control else runner.why_no_control(parent),
    }
    measures = [figures[name] for name in ("decision", "outcome", "passes") if figures[name]]
    is_clear = any(each.difference.verdict != "inconclusive" for each in measures)
    figures["verdict"] = "differs" if is_clear else "inconclusive"
    label = checks.label(runner.check) if runner.check else None
    return replace(first, samples=msgspec.to_builtins(figures), checked_with=label)


def _decision_differs(trial: Trial, has_tools: bool) -> bool:
    """A model that has tools and calls none has made the same decision, whatever its wording."""
    assert trial.fork
    sides = [gist(trial.fork.next_decision.before), gist(trial.fork.next_decision.after)]
    if has_tools and all(side and side.get("tool_calls") == [] for side in sides):
        return False
    return first_difference(*sides) is not None


def _outcome_differs(trial: Trial) -> bool:
    """Printed output counts only if nothing else shows how the process ended."""
    assert trial.fork
    outcome = trial.fork.outcome
    effects = trial.fork.effects
    if effects.changed or outcome_difference(outcome.before, outcome.after):
        return True
    return outcome.changed and "exit_code" in outcome.before and not effects.before
