"""Says how far a check can be trusted: whether it is too weak, and whether people agree with it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

import msgspec

from runback.core.codec import Tree
from runback.core.scores import Score, is_failing
from runback.core.settings import CheckSpec
from runback.core.values.nodes import tag_of
from runback.experiments.checks.judging import estimate, judge
from runback.experiments.checks.model_judge import score_name
from runback.experiments.checks.parsing import Check, parse
from runback.experiments.checks.run_data import Described, effect_steps
from runback.experiments.defaults import CHECK_SECONDS
from runback.query.cost import Spending, total
from runback.query.description import describe_run
from runback.query.intervals import Rate, rate
from runback.query.scores import scores_by_run
from runback.store import Store
from runback.store.reader import find_run

_RUNS_FOR_AN_EXPRESSION = 3
_RUNS_SEARCHED = 50


class Weakness(msgspec.Struct, frozen=True):
    """What a check made of passing runs whose effects were altered on purpose.

    Attributes:
        too_weak: Whether the check still passed one of them.
        missed: The alterations that it passed: `dropped`, `doubled` or `changed`.
        runs: The runs that were altered. Their recordings stay as they are.
        spent: What a judge used for this.
    """

    too_weak: bool
    missed: tuple[str, ...]
    runs: tuple[str, ...]
    spent: Spending = Spending()

    @property
    def warning(self) -> str | None:
        if not self.too_weak:
            return None
        how = ", or ".join(_ALTERATIONS[name][0] for name in self.missed)
        return f"The check is too weak: it also passes a run {how}."


class Agreement(msgspec.Struct, frozen=True):
    """How often a judge said what people said of the same runs.

    Attributes:
        agreed: How many runs got the same verdict from both, with an interval for that rate.
        too_lenient: The runs that the judge passed and a person failed.
        too_strict: The runs that the judge failed and people passed.
        scores: The names of the people's scores that were compared.
    """

    agreed: Rate
    too_lenient: tuple[str, ...]
    too_strict: tuple[str, ...]
    scores: tuple[str, ...]

    @property
    def summary(self) -> str:
        agreed = self.agreed
        return (
            f"The judge agrees with people's scores ({', '.join(self.scores)}) on {agreed.count} "
            f"of {agreed.of} runs (95% interval {agreed.low:.0%} to {agreed.high:.0%})."
        )


def estimate_weakness(check: Check | None, store: Store, run: str) -> Spending:
    """Estimates what `weakness` costs with a run like this one."""
    return total([estimate(check, store, run)] * len(_ALTERATIONS))


def weakness(
    check: Check,
    store: Store,
    passing: Iterable[str],
    seconds: float = CHECK_SECONDS,
    stop: threading.Event | None = None,
) -> Weakness | None:
    """Tries the check on altered copies of runs that it passed. Returns None if none has an effect.

    A check that may be slow or cost money is asked about one run, and so at most three times.
    """
    parsed = parse(check)
    is_free = isinstance(parsed, CheckSpec) and parsed.kind == "expression"
    described = (
        describe_run(find_run(store, run), store) for run in islice(passing, _RUNS_SEARCHED)
    )
    runs = list(islice(filter(effect_steps, described), _RUNS_FOR_AN_EXPRESSION if is_free else 1))
    missed = []
    spent = Spending()
    for name, (_, alter) in _ALTERATIONS.items():
        for run in runs:
            altered = _with_effects(run, alter)
            if altered == run:
                continue
            found = judge(parsed, altered, seconds, stop, store=store, is_altered=True)
            spent += found.spent
            if found.verdict == "pass":
                missed.append(name)
                break
    if not runs:
        return None
    return Weakness(bool(missed), tuple(missed), tuple(run["id"] for run in runs), spent)


_Alteration = Callable[[Described, str], list[Described]]
"""Gets a call and the key of its arguments, and returns the calls that take its place."""


def _changed(value: Tree) -> Tree:
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return abs(value) * 1000 + 1
    if isinstance(value, str):
        return "".join(chr(ord("q") + ord(letter) % 10) for letter in value[:12]) + "0"
    if isinstance(value, list):
        return list(map(_changed, value))
    if tag_of(value) == "decimal":
        return {**value, "value": str(_changed(float(value["value"])))}
    if tag_of(value):
        return {**value, "value": _changed(value.get("value"))}
    if isinstance(value, dict):
        return {key: _changed(item) for key, item in value.items()}
    return value


_ALTERATIONS: dict[str, tuple[str, _Alteration]] = {
    "dropped": ("without its effects", lambda call, key: []),
    "doubled": ("with each effect done twice", lambda call, key: [call, call]),
    "changed": (
        "with other arguments to its effects",
        lambda call, key: [{**call, key: _changed(call[key])}],
    ),
}


def _with_effects(run: Described, alter: _Alteration) -> Described:
    """Alters every effect at once, in its step and in the reply that asked for it.

    So a check that looks at any one effect has its chance to notice.
    """
    effects = {step["number"]: step["name"] for step in effect_steps(run)}
    names = set(effects.values())
    dropped: set[int] = set()
    steps: list[Described] = []
    for step in run["steps"]:
        replacements = [step]
        if step["parent"] in dropped:
            replacements = []
        elif step["number"] in effects:
            replacements = alter(step, "input")
        elif step.get("reply"):
            calls = list(_altered_calls(step["reply"]["tool_calls"], names, alter))
            if calls != list(step["reply"]["tool_calls"]):
                replacements = [{**step, "reply": {**step["reply"], "tool_calls": calls}}]
        if not replacements:
            dropped.add(step["number"])
        steps += replacements
    return {**run, "steps": steps}


def _altered_calls(
    calls: Iterable[Described], names: set[str], alter: _Alteration
) -> Iterator[Described]:
    for call in calls:
        yield from alter(call, "arguments") if call["name"] in names else [call]


def agreement(check: Check | None, store: Store, runs: Sequence[str]) -> Agreement | None:
    """Compares a judge's stored answers with people's scores. Returns None if no run has both.

    A person's score with the judge's name counts before any other.
    """
    if not (isinstance(check, CheckSpec) and check.judge):
        return None
    name = score_name(check)
    compared: dict[str, tuple[bool, bool]] = {}
    names: set[str] = set()
    for run, scores in scores_by_run(store, runs).items():
        verdicts = [score for score in scores if score.step is None and _is_verdict(score)]
        judged = [each for each in verdicts if (each.source, each.name) == ("model", name)]
        people = [score for score in verdicts if score.source == "person"]
        people = [score for score in people if score.name == name] or people
        if judged and people:
            latest = max(judged, key=lambda score: score.time)
            compared[run] = (latest.is_failing, any(score.is_failing for score in people))
            names.update(score.name for score in people)
    if not compared:
        return None
    lenient = tuple(run for run, failed in compared.items() if failed == (False, True))
    strict = tuple(run for run, failed in compared.items() if failed == (True, False))
    agreed = rate(len(compared) - len(lenient) - len(strict), len(compared))
    return Agreement(agreed, lenient, strict, tuple(sorted(names)))


def _is_verdict(score: Score) -> bool:
    """Whether the score says pass or fail, as a rating of 3 does not."""
    if isinstance(score.value, bool) or score.is_failing:
        return True
    return score.value == 1 and is_failing(score.name, 0.0, None)
