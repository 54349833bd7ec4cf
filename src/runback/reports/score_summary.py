"""Sums up the scores of many runs, name by name."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import msgspec

from runback.core.scores import Score, value_text

_LABELS_SHOWN = 5
SOURCES = {
    "person": "given by people",
    "check": "given by a check",
    "model": "model-labelled",
    "agent": "given by the agent",
    "import": "imported",
}


class ScoreSummary(msgspec.Struct, frozen=True):
    """The current scores of one name from one kind of source."""

    name: str
    source: str
    runs: int
    """How many runs have such a score."""
    failing: int
    """How many of those runs it marks as failed."""
    mean: float | None
    """The mean of the values that are numbers."""
    counts: dict[str, int]
    """How often `pass`, `fail` and each label were given, most often first."""


def summarise_scores(scores: Iterable[Score]) -> tuple[ScoreSummary, ...]:
    """Keeps sources apart, so that a model's labels are never mixed with people's."""
    groups = defaultdict(list)
    for score in scores:
        groups[score.name, score.source].append(score)
    return tuple(_summary(groups[key]) for key in sorted(groups))


def values_in_words(summary: ScoreSummary) -> str:
    values = [f"{count:,} {value}" for value, count in list(summary.counts.items())[:_LABELS_SHOWN]]
    if len(summary.counts) > _LABELS_SHOWN:
        values.append("and other labels")
    if summary.mean is not None:
        values.insert(0, f"mean {summary.mean:.4g}")
    return ", ".join(values)


def _summary(scores: Sequence[Score]) -> ScoreSummary:
    numbers = [each.value for each in scores if isinstance(each.value, float)]
    words = Counter(value_text(each.value) for each in scores if not isinstance(each.value, float))
    return ScoreSummary(
        name=scores[0].name,
        source=scores[0].source,
        runs=len({each.run for each in scores}),
        failing=len({each.run for each in scores if each.is_failing}),
        mean=statistics.mean(numbers) if numbers else None,
        counts=dict(words.most_common()),
    )
