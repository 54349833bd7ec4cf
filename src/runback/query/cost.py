"""Measures what a part of a run used: tokens, money where the price is known, and time."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping

import msgspec

from runback.core.errors import Error
from runback.core.log.entries import StepRecord, to_datetime
from runback.core.log.recording import Recording
from runback.core.log.usage import model_calls
from runback.core.replay.changes import ModelEdit
from runback.core.settings import Price
from runback.query.prices import configured_cost, listed_cost


class Spending(msgspec.Struct, frozen=True):
    """Model calls, tokens, cost and time. A figure is None if any part of it is not known."""

    model_calls: int = 0
    tokens: int | None = 0
    cost: float | None = 0.0
    seconds: float = 0.0

    def __add__(self, other: Spending) -> Spending:
        tokens = None if self.tokens is None or other.tokens is None else self.tokens + other.tokens
        cost = None if self.cost is None or other.cost is None else round(self.cost + other.cost, 9)
        seconds = round(self.seconds + other.seconds, 6)
        return Spending(self.model_calls + other.model_calls, tokens, cost, seconds)


def total(parts: Iterable[Spending]) -> Spending:
    return sum(parts, Spending())


def from_position(
    run: Recording, at: int, prices: Mapping[str, Price], edit: ModelEdit | None = None
) -> Spending:
    """Returns what the steps from `at` on would use if all were live, with `edit`'s model."""
    steps = [step for step in run.records if step.number >= at]
    earlier = {(s.name, s.input.digest): s.elapsed for s in (run.parent or run).records}
    inner = {step.number for step in steps if step.kind != "agent"}

    def live_duration(step: StepRecord) -> int:
        if step.origin == "recorded":
            return earlier.get((step.name, step.input.digest)) or 0
        return step.elapsed or 0

    # The time of a nested step is already part of its parent's.
    elapsed = sum(
        live_duration(step) for step in steps if step.kind != "agent" and step.parent not in inner
    )
    calls = (_of_call(step, prices, edit) for step in model_calls(steps))
    return total(calls) + Spending(seconds=elapsed / 1e6)


def really_spent(fork: Recording, prices: Mapping[str, Price]) -> Spending:
    """Returns what the fork's live model calls used."""
    made = (step for step in model_calls(fork.records) if step.status != "withheld")
    own = filter(fork.has_performed, made)
    return total(_of_call(s, prices, None) + Spending(seconds=(s.elapsed or 0) / 1e6) for s in own)


def _of_call(step: StepRecord, prices: Mapping[str, Price], edit: ModelEdit | None) -> Spending:
    usage = step.facts.get("usage", {})
    sent, got = usage.get("input_tokens"), usage.get("output_tokens")
    if sent is None or got is None:
        # A provider does not charge for a request that it refuses.
        is_free = step.facts.get("http_status", 0) >= 400 or step.origin == "override"
        return Spending(1) if is_free else Spending(1, None, None)
    return Spending(1, sent + got, _cost(step, prices, edit))


def _cost(step: StepRecord, prices: Mapping[str, Price], edit: ModelEdit | None) -> float | None:
    facts = step.facts
    usage = facts["usage"]
    endpoint = facts.get("endpoint") or ""
    # The request may name an alias or a deployment, and the response the model behind it.
    names = [facts[key] for key in ("model", "answered_by") if facts.get(key)]
    if edit and edit.model:
        names = [edit.model]
        endpoint = edit.endpoint or endpoint
    for name in names or [""]:
        if (cost := configured_cost(usage, name, prices)) is not None:
            return cost
    if step.name.startswith("ollama."):
        # A local model can be given any name.
        return None
    return listed_cost(usage, names[::-1], endpoint, to_datetime(step.started))


class Budget:
    """Lets a run start only if its estimate still fits. The run may then spend more than that."""

    def __init__(self, cost: float | None, tokens: int | None) -> None:
        self._limits = {"cost": cost, "tokens": tokens}
        self._used = dict.fromkeys(self._limits, 0.0)
        self._lock = threading.Lock()

    def require_known(self, expected: Spending) -> None:
        if self._limits["tokens"] is not None and expected.tokens is None:
            hint = "Limit the runs with `limit=` instead."
            raise Error("Not every model call has token counts, so no budget can be kept.", hint)
        if self._limits["cost"] is not None and expected.cost is None:
            raise Error(
                "The cost of these runs is not known, so no budget can be kept.",
                'Add input and output to [prices."MODEL"] in runback.toml, or use `max_tokens=`.',
            )

    def reserve(self, expected: Spending) -> bool:
        with self._lock:
            used = {name: self._used[name] + (getattr(expected, name) or 0) for name in self._used}
            fits = all(limit is None or used[n] <= limit for n, limit in self._limits.items())
            if fits:
                self._used = used
            return fits

    def record(self, expected: Spending, spent: Spending) -> None:
        """Replaces a run's reserved estimate with what the run really spent."""
        with self._lock:
            for name in self._used:
                if (real := getattr(spent, name)) is not None:
                    self._used[name] += real - (getattr(expected, name) or 0)
