"""Compares a run with the passing trials of the same task.

Trials may read in any order and still agree, so their successful writes and hand-offs are compared
first. Passing runs are compared with each other in the same way, which shows how much trials differ
when nothing is wrong.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from runback.reports.triage.signals import Signal, Strength
from runback.reports.triage.summary import CallSummary, Summary

MAX_TRIALS = 10
"""How many passing trials one run is compared with."""


def differences(runs: Sequence[Summary]) -> Iterator[tuple[Summary, Signal]]:
    """`runs` are those of one agent. Yields the first difference of each run that has one."""
    passing: dict[object, list[Summary]] = defaultdict(list)
    for run in runs:
        if run.verdict == "passing" and run.task is not None and run.calls is not None:
            passing[run.task].append(run)
    for run in runs:
        trials = [each for each in passing.get(run.task, [])[: MAX_TRIALS + 1] if each is not run]
        if not trials or run.calls is None:
            continue
        signal = _first_difference(run, trials, are_actions=True)
        signal = signal or _other_result(run, trials)
        signal = signal or _first_difference(run, trials, are_actions=False)
        if signal:
            yield run, signal


def _calls(run: Summary, *, are_actions: bool) -> list[CallSummary]:
    return [
        call for call in run.calls or () if call.is_action == are_actions and call.has_succeeded
    ]


def _request(call: CallSummary) -> object:
    return call.name, frozenset((key, value[0]) for key, value in call.arguments.items())


def _first_difference(run: Summary, trials: list[Summary], *, are_actions: bool) -> Signal | None:
    strength: Strength = "problem" if are_actions else "behaviour"
    weight = 0.8 if are_actions else 0.25
    own = _calls(run, are_actions=are_actions)
    made = set(map(_request, own))
    theirs = [(trial, call) for trial in trials for call in _calls(trial, are_actions=are_actions)]
    known = {_request(call) for _, call in theirs}
    unmade = [(trial, call) for trial, call in theirs if _request(call) not in made]
    for call in own:
        if _request(call) in known:
            continue
        alike = [pair for pair in unmade if pair[1].name == call.name]
        if not alike:
            title = f"Calls {call.name} where passing runs of the same task do not"
            reason = f"no passing run of this task makes this call (compare {trials[0].run})"
            return Signal("trial", title, call.decided_in, reason, weight, strength)
        trial, other = min(alike, key=lambda pair: len(_differing(call, pair[1])))
        key = _differing(call, other)[0]
        title = f"Calls {call.name} with other arguments than passing runs of the same task"
        reason = (
            f"it gives {key}={_shown(call, key)}, where the passing run {trial.run} "
            f"gives {_shown(other, key)}"
        )
        return Signal("trial", title, call.decided_in, reason, weight, strength, other.reply)
    makers: dict[object, set[Summary]] = defaultdict(set)
    for trial, call in unmade:
        makers[_request(call)].add(trial)
    for trial, call in unmade:
        step = _where_it_stops(run)
        if step and len(makers[_request(call)]) == len(trials):
            title = f"Does not call {call.name} where passing runs of the same task do"
            reason = f"the passing run {trial.run} calls {call.name} at its step {call.step}"
            return Signal("trial", title, step, reason, weight / 2, strength, call.reply)
    return None


def _differing(one: CallSummary, other: CallSummary) -> list[str]:
    def digest(call: CallSummary, key: str) -> int | None:
        return call.arguments[key][0] if key in call.arguments else None

    keys = one.arguments | other.arguments
    return [key for key in keys if digest(one, key) != digest(other, key)]


def _shown(call: CallSummary, key: str) -> str:
    return call.arguments[key][1] if key in call.arguments else "(nothing)"


def _where_it_stops(run: Summary) -> int | None:
    """A missing call has no step. It is put where the agent first declines, or else at the end."""
    steps = [each.step for each in run.signals if each.kind in ("give_up", "hand_off", "end")]
    return min(steps, default=None)


def _other_result(run: Summary, trials: list[Summary]) -> Signal | None:
    results: dict[object, set[int]] = defaultdict(set)
    for trial in trials:
        for call in _calls(trial, are_actions=False):
            results[_request(call)].add(call.result)
    for call in _calls(run, are_actions=False):
        usual = results.get(_request(call), set())
        if call.arguments and len(usual) == 1 and call.result not in usual:
            title = f"{call.name} returns something else than in passing runs of the same task"
            reason = f"the same call has another result in a passing run, such as {trials[0].run}"
            return Signal("trial", title, call.step, reason, 0.4, "behaviour")
    return None
