"""Tells what a change does from what asking the model again does by itself."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import replace

from runback.core.compare.difference import first_difference
from runback.core.errors import Error
from runback.core.log.recording import Recording
from runback.core.log.usage import model_calls
from runback.core.replay.changes import Change
from runback.core.replay.verdict import outcome_difference
from runback.experiments.fork import Fork, gist
from runback.experiments.runner import NO_CONTROL, ExperimentRunner, Trial
from runback.query.conversations import prompt_of
from runback.query.intervals import Rate, Shift, rate, shift
from runback.runtime.base.specs import new_id


class Measure(msgspec.Struct, frozen=True):
    changed: Rate
    control: Rate
    difference: Shift


def sample(lab: ExperimentRunner, parent: Recording, change: Change, count: int) -> Fork:
    """Gives the first fork of the changed arm, with the figures of all as its `samples`."""
    if count < 1:
        raise Error(f"{count} samples show nothing.", "Give --samples 2 or more.")
    # Otherwise a request that the change leaves as it was would get its recorded answer.
    changed = replace(change, resample=True, is_sampled=not change.resample)
    control = Change(change.at, resample=True, allow_effects=change.allow_effects, is_sampled=True)
    # A change that cannot take hold is an error, and should not cost every sample first.
    first = lab.fork(parent, changed, new_id())
    if first.first_mismatch:
        return first
    controls = [control] * lab.has_control(parent, change)
    wanted = [*controls, *[changed, *controls] * (count - 1)]
    trials = [lab.judged(first), *lab.map(lambda each: lab.trial(parent, each), wanted)]
    arms = {"changed": trials[:: 1 + len(controls)], "control": trials[1::2] if controls else []}
    has_tools = any(
        (prompt := prompt_of(parent, step)) and prompt.tools for step in model_calls(parent.records)
    )

    def measure(differs: Callable[[Trial], bool]) -> Measure:
        judged = [[t for t in arm if t.verdict != "unverifiable"] for arm in arms.values()]
        one, other = (rate(sum(map(differs, arm)), len(arm)) for arm in judged)
        return Measure(one, other, shift(one, other))

    figures: dict[str, Any] = {
        "count": count,
        "decision": measure(lambda trial: _decision_differs(trial, has_tools)),
        "outcome": measure(_outcome_differs),
        "passes": measure(lambda trial: trial.verdict == "pass") if lab.check else None,
        "runs": {name: [trial.id for trial in arm] for name, arm in arms.items()},
        "unverifiable": dict(Counter(trial.reason for trial in trials if trial.reason)),
        "no_control": None if controls else NO_CONTROL,
    }
    measures = filter(None, (figures[name] for name in ("decision", "outcome", "passes")))
    is_clear = any(each.difference.verdict != "inconclusive" for each in measures)
    figures["verdict"] = "differs" if is_clear else "inconclusive"
    return replace(first, samples=msgspec.to_builtins(figures))


def _decision_differs(trial: Trial, has_tools: bool) -> bool:
    """A model that has tools and calls none has made one decision, however it words it."""
    assert trial.fork
    sides = [gist(trial.fork.next_decision.before), gist(trial.fork.next_decision.after)]
    if has_tools and all(side and side.get("tool_calls") == [] for side in sides):
        return False
    return first_difference(*sides) is not None


def _outcome_differs(trial: Trial) -> bool:
    """What a process printed counts only where nothing else tells how it ended."""
    assert trial.fork
    outcome, effects = trial.fork.outcome, trial.fork.effects
    if effects.changed or outcome_difference(outcome.before, outcome.after):
        return True
    return outcome.changed and "exit_code" in outcome.before and not effects.before
